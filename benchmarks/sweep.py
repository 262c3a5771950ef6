"""Look for slow corners: seeded random workloads against the fastest peer.

The method is that of `python -m benchmarks`, with fewer repeats. The exit status is 1 if a case raised or
disagreed with a peer.

A long sweep can run in slices: give each its `--first` case and the same `--rows` file, and the summary
covers them all. `--compile` fills the kernel cache beforehand, so that only the timing needs a quiet machine.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.compare import Section, Settings
from benchmarks.draws import OPS, TARGET, random_case
from benchmarks.ours import ours
from benchmarks.report import Row, amount, markdown, table, times
from benchmarks.timing import Effort

NEVER_SLOWER_SECONDS, NOTICEABLE_SECONDS = 30e-6, 50e-6
"""Where the peer takes less, a call's fixed cost decides."""
NEAR_THE_FLOOR = 1.3

SETTINGS = Settings(Effort(3, 2, 0.2))
SECTION = Section("sweep", "Random workloads", ())


def _over(rows: Sequence[Row], seconds: float) -> list[Row]:
    return [row for row in rows if min(row.rivals.values()) > seconds]


def _is_fast(row: Row, target: float = TARGET) -> bool:
    return row.ratio >= target or row.ours <= NEAR_THE_FLOOR * row.beside["floor, reused"]


def _share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}" + (f" ({statistics.mean(flags):.0%})" if flags else "")


def _by_op(rows: Sequence[Row]) -> str:
    groups = {op: [row for row in rows if row.section == op] for op in OPS} | {"all": rows}
    lines = [
        [
            op,
            str(len(group)),
            times(statistics.geometric_mean(row.ratio for row in group)),
            _share([row.ratio < 1 for row in _over(group, NEVER_SLOWER_SECONDS)]),
            _share([_is_fast(row) for row in _over(group, NOTICEABLE_SECONDS)]),
            _share([_is_fast(row, row.target) for row in _over(group, NOTICEABLE_SECONDS)])
            * any(row.target != TARGET for row in group),
        ]
        for op, group in groups.items()
        if group
    ]
    return markdown(["op", "cases", "geometric mean", "slower", "fast", "fast, or level with OpenCV"], lines)


def _misses(rows: Sequence[Row], most: int) -> str:
    missed = [row for row in _over(rows, NOTICEABLE_SECONDS) if not _is_fast(row, row.target)]
    missed += [row for row in _over(rows, NEVER_SLOWER_SECONDS) if row.ratio < 1 and row not in missed]
    lines = [
        [
            row.label,
            times(row.ratio),
            amount(row.ours),
            f"{amount(min(row.rivals.values()))} {min(row.rivals, key=row.rivals.get)}",
            amount(row.beside["floor, reused"]),
            f"`{row.problem}`",
        ]
        for row in sorted(missed, key=lambda row: row.ratio)[:most]
    ]
    return markdown(["ID", "ratio", "roicomp", "fastest peer", "floor", "problem"], lines) if lines else ""


def summary(rows: Sequence[Row], worst: int) -> str:
    timed = [row for row in rows if row.ratio]
    slower = sum(row.ratio < 1 for row in timed)
    targets = (
        f"*Slower* counts the cases that take the peer over {amount(NEVER_SLOWER_SECONDS)}, and the target "
        f"is none. *Fast* counts those over {amount(NOTICEABLE_SECONDS)} that run {TARGET}× as fast, or "
        f"within {NEAR_THE_FLOOR}× of the floor, and the target is 95%. A crop or a warp that OpenCV does in "
        f"one call has only to match it. With the shortest calls, {slower} cases are slower."
    )
    failures = [f"- **{row.label} failed**: {row.error} `{row.problem}`" for row in rows if row.error]
    return "\n\n".join(
        filter(None, [_misses(timed, worst), timed and _by_op(timed), targets, "\n".join(failures)])
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100, metavar="N")
    parser.add_argument("--first", type=int, default=0, metavar="ID")
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS, metavar="OP", help="skip the other ops")
    parser.add_argument("--only", type=int, nargs="+", metavar="ID", help="run these, with every peer's time")
    parser.add_argument("--rows", type=Path, metavar="FILE", help="keep the rows here, and skip those it has")
    parser.add_argument("--compile", action="store_true", help="compile the cases' kernels, and time nothing")
    parser.add_argument("--worst", type=int, default=20, metavar="N", help="how many misses to list")
    args = parser.parse_args(argv)
    kept = json.loads(args.rows.read_text("utf-8")) if args.rows and args.rows.exists() else {}
    rows = [Row(**row) for row in kept.get(str(args.seed), [])]
    for number in args.only or range(args.first, args.first + args.cases):
        case = random_case(args.seed, number)
        if case.problem.op not in args.ops or any(row.label == case.label for row in rows):
            continue
        print(f"{number}: {case.problem}", file=sys.stderr, flush=True)  # first, in case of a crash
        if args.compile:
            ours(case.problem).parts()
            continue
        rows.append(row := SECTION.run(case, SETTINGS))
        row.section = case.problem.op
        print(row.error or times(row.ratio), file=sys.stderr)
        if args.rows:
            args.rows.write_text(json.dumps(kept | {str(args.seed): list(map(asdict, rows))}), "utf-8")
    if not args.compile:
        text = table(rows) if args.only else summary(rows, args.worst)
        print(f"\n### Random workloads, seed {args.seed}\n\n{text}")
    return int(any(row.error for row in rows))


if __name__ == "__main__":
    sys.exit(main())
