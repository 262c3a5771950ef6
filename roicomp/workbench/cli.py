"""The `roicomp` command."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from roicomp.backend.export import LIBRARY_SUFFIXES
from roicomp.backend.targets import TARGETS
from roicomp.compiler.driver import TEXT_STAGES, Lowered, parse
from roicomp.compiler.files import write_files
from roicomp.errors import ArgumentError, Error
from roicomp.ir.program import stage_of
from roicomp.runtime import cache, threads
from roicomp.schedules.schedule import Schedule
from roicomp.workbench import npy
from roicomp.workbench.checking import verify_workload
from roicomp.workbench.extensions import add_load_option, list_passes, load
from roicomp.workbench.opt import Opt
from roicomp.workbench.workload import Workload
from roicomp_dialects.declarations.size_classes import VARIANTS

EMITS = (*TEXT_STAGES, "nest", "pseudocode", "schedule", "report", "object")
SUFFIXES = {
    ".mlir": "loops",
    ".ll": "llvm",
    ".s": "asm",
    ".ptx": "asm",
    ".html": "report",
    ".o": "object",
    ".h": "object",
    **dict.fromkeys(LIBRARY_SUFFIXES, "object"),
}
STANDARD_STREAM = Path("-")
NEGATIVE_NUMBER = re.compile(r"-(\.?\d|inf)")
"""argparse takes -1e-3 for an option, unless a space comes first."""


def _lower(args: argparse.Namespace, target: str = "cpu") -> Lowered:
    name = "stdin" if args.file == "-" else args.file
    text = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    schedule = None if args.passes is None else Schedule.parse(args.passes)
    return parse(text, schedule=schedule, target=target, variant=args.variant, name=name)


def _implied_by(output: Path | None) -> str:
    if output is None or not output.suffix:
        return "loops"
    if (suffix := output.suffix.lower()) not in SUFFIXES:
        raise ArgumentError(f"say what {output} is to hold with --emit, or end it in {', '.join(SUFFIXES)}")
    return SUFFIXES[suffix]


def _compile(args: argparse.Namespace) -> None:
    output = None if args.output == "-" else Path(args.output)
    if output and output.exists() and args.file != "-" and output.samefile(args.file):
        raise ArgumentError(f"writing {output} would overwrite the program; choose another output")
    emit = args.emit or _implied_by(output)
    if args.nest is not None and emit in ("schedule", "report", "object"):
        raise ArgumentError(f"--nest is for taps, loops, nest and pseudocode, not for {emit}")
    if emit == "object":
        if output is None:
            raise ArgumentError("an object file and its header need a path: add -o NAME.o")
        _lower(args, args.target).export(output, args.name)
        return
    lowered = _lower(args, args.target)
    views: dict[str, Callable[[], object]] = {
        "nest": lambda: lowered.loop_nest(args.nest),
        "pseudocode": lambda: lowered.pseudocode(args.nest),
        "schedule": lambda: lowered.schedule,
        "report": lowered.report,
    }
    view = views[emit]() if emit in views else lowered.as_text(emit, nest=args.nest, locations=args.locations)
    text = str(view).rstrip("\n") + "\n"
    if output is None:
        sys.stdout.buffer.write(text.encode())
    else:
        write_files({output: text.encode()})


def _run(args: argparse.Namespace) -> None:
    if [args.file, *args.inputs].count("-") > 1:
        raise ArgumentError("only one of the program and its inputs can come from standard input")
    if args.threads is not None:
        threads.set_num_threads(args.threads)
    lowered = _lower(args)
    kernel = lowered.compile()
    if len(args.inputs) != len(kernel.inputs):
        raise ArgumentError(f"{kernel!r} takes {len(kernel.inputs)} inputs, got {len(args.inputs)}")
    if args.output and not len(set(args.output)) == len(args.output) == len(kernel.outputs):
        raise ArgumentError(f"{kernel!r} needs a different -o for each of its {len(kernel.outputs)} results")
    values = kernel.arguments(list(map(npy.load, args.inputs, kernel.signature.names, kernel.inputs)))
    launch = kernel.bind(values)
    notes = sys.stderr if STANDARD_STREAM in args.output else sys.stdout
    if args.check:
        if (stage := stage_of(lowered.source)) != "roi":
            raise ArgumentError(f"--check needs roi text for the interpreter, but {args.file} holds {stage}")
        variant = lowered.variant if (chosen := launch.variant()) is None else VARIANTS[chosen]
        schedule = None if args.passes is None else lowered.schedule
        print(verify_workload(Workload(lowered.source, values, variant), schedule), file=notes)
    results = launch(*values)
    files = {path: npy.to_bytes(result) for path, result in zip(args.output, results)}
    piped = files.pop(STANDARD_STREAM, b"")
    write_files(files)
    sys.stdout.flush()
    sys.stdout.buffer.write(piped)
    for k, result in enumerate(results):
        content = f" in {args.output[k]}" if args.output else f"\n{result}"
        print(f"result {k}: {result.dtype}{list(result.shape)}{content}", file=notes)


def _onnx(args: argparse.Namespace) -> None:
    if args.output == "-":
        raise ArgumentError("the new model needs a path and not -, since its library is written beside it")
    try:
        from roicomp.onnx import optimize
    except ModuleNotFoundError as error:
        raise Error(f"this command needs {error.name}: pip install 'roicomp[onnx]'") from error
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "stdin") if args.model == "-" else args.model
        if args.model == "-":
            model.write_bytes(sys.stdin.buffer.read())
        print(optimize(model, args.output, target=args.target))


def _cache(args: argparse.Namespace) -> None:
    if cache.cache_directory() is None:
        print("no kernels are kept, since this user has no home folder; set ROICOMP_CACHE_DIR to keep them")
        return
    entries = cache.entries()
    size = sum(path.stat().st_size for path in entries)
    summary = f"{len(entries)} kernels, {size / 2**20:.1f} MiB"
    if args.action == "clear":
        for path in entries:
            path.unlink(missing_ok=True)
        print(f"{cache.cache_directory()}: removed {summary}")
    else:
        print(f"{cache.cache_directory()}: {summary} of at most {cache.MOST_BYTES // 2**20} MiB")


def _program_options(add: Callable[..., Any]) -> None:
    add("file", help="roi, taps or loops text; - for standard input")
    add("-p", "--passes", help="a pipeline in place of the default schedule; '' for the plain nest")
    add("--variant", choices=VARIANTS, help="one default schedule, in place of all that suit roi text")


def _compile_options(add: Callable[..., Any]) -> None:
    _program_options(add)
    add("--emit", choices=EMITS, help="by default what the output's suffix implies, or else loops")
    add("-o", "--output", default="-", help="by default standard output")
    add("--nest", metavar="LABEL", help="show only this nest, in taps, loops, nest or pseudocode")
    add("--locations", action="store_true", help="show where each op came from")
    add("--target", choices=TARGETS, default="cpu", metavar="TARGET", help="one of %(choices)s")
    add("--name", help="the prefix of an export's C names; by default the output's name")


def _run_options(add: Callable[..., Any]) -> None:
    _program_options(add)
    add(
        "inputs",
        nargs="*",
        help="for each argument, a .npy file or -, a number, or a shape such as 1x8x50x68",
    )
    add(
        "-o",
        "--output",
        type=Path,
        action="append",
        default=[],
        help="a .npy file or -, once for each result",
    )
    add("--check", action="store_true", help="compare with the interpreter")
    add("--threads", type=int, help="the most threads to use")


def _onnx_options(add: Callable[..., Any]) -> None:
    add("model", help="an ONNX file, which is never changed; - for standard input")
    add("-o", "--output", required=True, help="the new model; its library goes beside it, as a .so file")
    targets = [target for target in TARGETS if target.startswith("cpu")]
    add("--target", choices=targets, default="cpu", metavar="TARGET", help="one of %(choices)s")


def _cache_options(add: Callable[..., Any]) -> None:
    add("action", choices=("info", "clear"), nargs="?", default="info")


def _arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("roicomp", description="Inspect, compile and run region-of-interest IR.")
    parser.add_argument("--version", action="version", version=f"roicomp {version('roicomp')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("opt", help="apply passes to IR text, with xDSL's driver")
    for name, purpose, add_options, command in (
        ("compile", "emit a stage, a report or an object file", _compile_options, _compile),
        ("run", "run IR on .npy files", _run_options, _run),
        ("onnx", "put our kernels in a model, for onnxruntime", _onnx_options, _onnx),
        ("cache", "describe or empty the kernel cache", _cache_options, _cache),
    ):
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(command=command)
        add_options(subparser.add_argument)
        add_load_option(subparser)
        if name in ("compile", "run"):
            list_passes(subparser)
    if words[:1] == ["run"]:  # only this way may options stand between the file and its inputs
        words = [f" {word}" if NEGATIVE_NUMBER.match(word) else word for word in words]
        return commands.choices["run"].parse_intermixed_args(words[1:])
    return parser.parse_args(words or ["--help"])


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["opt"]:  # it has a parser of its own
            Opt(words[1:]).run()
        else:
            args = _arguments(words)
            load(args.load)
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
