"""The `roicomp` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from roicomp.backend.targets import TARGETS
from roicomp.compiler import TEXT_STAGES, Lowered, parse
from roicomp.errors import ArgumentError, Error
from roicomp.lowering.program import stage_of
from roicomp.runtime import cache, threads
from roicomp.runtime.variants import VARIANTS
from roicomp.schedules.schedule import Schedule
from roicomp.workbench import npy
from roicomp.workbench.checking import verify_workload
from roicomp.workbench.files import write_files
from roicomp.workbench.opt import Opt
from roicomp.workbench.workload import Workload

EMITS = (*TEXT_STAGES, "nest", "schedule", "report", "object")
SUFFIXES = {".ll": "llvm", ".s": "asm", ".html": "report", ".o": "object", ".h": "object"}


def _lower(args: argparse.Namespace, target: str = "cpu") -> Lowered:
    name, text = (
        ("stdin", sys.stdin.buffer.read()) if args.file == "-" else (args.file, Path(args.file).read_bytes())
    )
    schedule = None if args.passes is None else Schedule.parse(args.passes)
    return parse(text, schedule=schedule, target=target, variant=args.variant, name=name)


def _compile(args: argparse.Namespace) -> None:
    emit = args.emit or SUFFIXES.get(args.output and args.output.suffix, "loops")
    if emit == "object" and args.output is None:
        raise ArgumentError("an object file and its header need a path: add -o NAME.o")
    lowered = _lower(args, args.target)
    if emit == "object":
        lowered.export(args.output, args.name)
        return
    views = {"nest": lowered.loop_nest, "schedule": lambda: lowered.schedule, "report": lowered.report}
    text = f"{views[emit]() if emit in views else lowered.as_text(emit)}".rstrip("\n") + "\n"
    if args.output is None:
        sys.stdout.buffer.write(text.encode())
    else:
        write_files({args.output: text.encode()})


def _run(args: argparse.Namespace) -> None:
    if args.threads is not None:
        threads.set_num_threads(args.threads)
    lowered = _lower(args)
    kernel = lowered.compile()
    if len(args.inputs) != len(kernel.inputs):
        raise ArgumentError(f"{kernel!r} takes {len(kernel.inputs)} inputs, got {len(args.inputs)}")
    if args.output and len(set(args.output)) != len(kernel.outputs):
        raise ArgumentError(f"{kernel!r} needs a different -o for each of its {len(kernel.outputs)} results")
    values = kernel.checked(list(map(npy.load, args.inputs, kernel.signature.names, kernel.inputs)))
    if args.check:
        if (stage := stage_of(lowered.source)) != "roi":
            raise ArgumentError(f"--check needs roi text for the interpreter, but {args.file} holds {stage}")
        workload = Workload(lowered.source, values, args.variant)
        print(verify_workload(workload, workload.lower, lowered.schedule))
    results = kernel.bind(*values)(*values)
    write_files({path: npy.to_bytes(result) for path, result in zip(args.output, results)})
    for k, result in enumerate(results):
        print(
            f"result {k}: {result.dtype}{list(result.shape)}",
            f"in {args.output[k]}" if args.output else f"\n{result}",
        )


def _cache(args: argparse.Namespace) -> None:
    entries = cache.entries()
    size = sum(path.stat().st_size for path in entries)
    summary = f"{len(entries)} kernels, {size / 2**20:.1f} MiB"
    if args.action == "clear":
        for path in entries:
            path.unlink(missing_ok=True)
        print(f"{cache.cache_directory()}: removed {summary}")
    else:
        print(f"{cache.cache_directory()}: {summary} of at most {cache.MOST_BYTES // 2**20} MiB")


def _arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("roicomp", description="Inspect, compile and run region-of-interest IR.")
    parser.add_argument("--version", action="version", version=f"roicomp {version('roicomp')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("opt", help="apply passes to IR text, with xDSL's driver")

    program = argparse.ArgumentParser(add_help=False)
    program.add_argument("file", help="roi, taps or loops text; - for standard input")
    program.add_argument(
        "-p", "--passes", help="a pipeline in place of the default schedule; '' for the plain nest"
    )
    program.add_argument("--variant", choices=VARIANTS, default="dense", help="which default schedule")

    command = commands.add_parser(
        "compile", parents=[program], help="emit a stage, a report or an object file"
    )
    command.add_argument(
        "--emit", choices=EMITS, help="by default what the output's suffix implies, or loops"
    )
    command.add_argument("-o", "--output", type=Path, help="by default standard output")
    command.add_argument("--target", choices=TARGETS, default="cpu")
    command.add_argument("--name", help="the prefix of an export's C names; by default the output's name")
    command.set_defaults(command=_compile)

    command = commands.add_parser("run", parents=[program], help="run IR on .npy files")
    command.add_argument("inputs", nargs="*", help="a .npy file or a number for each argument")
    command.add_argument(
        "-o", "--output", type=Path, action="append", default=[], help="once for each result"
    )
    command.add_argument("--check", action="store_true", help="compare with the interpreter")
    command.add_argument("--threads", type=int)
    command.set_defaults(command=_run)

    command = commands.add_parser("cache", help="describe or empty the kernel cache")
    command.add_argument("action", choices=("info", "clear"), nargs="?", default="info")
    command.set_defaults(command=_cache)
    if words[:1] == ["run"]:  # only this way may options stand between the file and its inputs
        return commands.choices["run"].parse_intermixed_args(words[1:])
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["opt"]:  # it has a parser of its own
            Opt(words[1:]).run()
        else:
            args = _arguments(words)
            args.command(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `roicomp ... | head`. Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
