"""Check that roicomp agrees with its peers, then time them, and print Markdown tables.

Method. Every figure is a median from the Python call to the result, through the public calls with default
schedules, on one thread unless the table says otherwise. The contenders take turns of 20 ms, or of one call
if that is longer, so a change in the machine's speed reaches them all. A slow one sits out some rounds. The
ratio is the fastest rival's time over ours. Results are compared first: with each rival that computes the
same thing, or else with the NumPy interpreter on the first boxes. A row that disagrees is not timed.

The floor is NumPy reading the part of the input that the boxes cover, and filling an output. roicomp
recycles the memory of dead results, so in a loop it pays no page faults, like onnxruntime and OpenVINO and
unlike torchvision. The floor is therefore given both ways: with a fresh output and with a reused one.

A filter selects sections by a part of their names, or rows by a part of their labels: `nchw box`, `c4`,
`pyramid backward`. The exit status is 1 if a row failed, but not for a missed target.
"""

import argparse
import json
import platform
import random
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

from benchmarks.compare import Section, Settings
from benchmarks.sections import SECTIONS
from benchmarks.timing import FULL, QUICK
from benchmarks.workloads import unseen

LIBRARIES = ("roicomp", "numpy", "llvmlite", "torch", "torchvision", "onnxruntime", "openvino", "kornia")


def select(sections: Sequence[Section], filters: Sequence[str]) -> list[Section]:
    """A word that could be either picks rows if the sections named before it have such rows."""
    named: set[str] = set()
    words = []
    for word in filters:
        names = {s.name for s in sections if word == s.name} or {s.name for s in sections if word in s.name}
        if not names or any(word in case.label for s in sections if s.name in named for case in s.cases):
            words.append(word)
        else:
            named |= names
    chosen = []
    for section in sections:
        cases = [case for case in section.cases if not words or any(word in case.label for word in words)]
        if cases and (not named or section.name in named):
            whole = len(cases) == len(section.cases)
            chosen.append(replace(section, cases=cases, mean_target=section.mean_target if whole else None))
    return chosen


def machine() -> str:
    import llvmlite.binding as llvm

    found = [f"{name} {d.version}" for name in LIBRARIES for d in list(metadata.distributions(name=name))[:1]]
    return ", ".join(
        [llvm.get_host_cpu_name(), platform.system(), f"Python {platform.python_version()}", *found]
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"sections: {' '.join(section.name for section in SECTIONS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("filters", nargs="*")
    parser.add_argument("--quick", action="store_true", help="fewer repeats")
    parser.add_argument("--no-peers", action="store_true", help="time only roicomp, on NumPy arrays")
    parser.add_argument("--unseen", action="store_true", help="perturb every shape and seed")
    parser.add_argument("--seed", type=int, help="repeat an --unseen run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows")
    args = parser.parse_intermixed_args(argv)
    if not (sections := select(SECTIONS, args.filters)):
        parser.error(f"nothing matches {' '.join(args.filters)}; {parser.epilog}")
    seed = random.randrange(1, 10**6) if args.unseen and args.seed is None else args.seed
    settings = Settings(QUICK if args.quick else FULL, peers=not args.no_peers)
    header = machine() + ("" if seed is None else f"; unseen shapes, --seed {seed}")
    print(header, flush=True)
    rows = []
    for section in sections:
        cases = [case for case in section.cases if settings.peers or case.problem.interface != "torch"]
        if seed is not None:
            cases = [replace(case, problem=unseen(case.problem, seed)) for case in cases]
        if measured := [section.run(case, settings) for case in cases]:
            print(
                f"\n### {section.title} (`{section.name}`)\n\n{section.show(measured, section.mean_target)}",
                flush=True,
            )
        rows += measured
        if args.json:
            saved = {"machine": header, "rows": [asdict(row) | {"ratio": row.ratio} for row in rows]}
            args.json.write_text(json.dumps(saved, indent=1), "utf-8")
    judged = [row.ratio >= row.target for row in rows if row.ratio and row.target]
    failed = sum(bool(row.error) for row in rows)
    print(f"\n{sum(judged)} of {len(judged)} rows meet their targets; {failed} failed.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
