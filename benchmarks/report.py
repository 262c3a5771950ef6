"""Results, and their Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass
class Row:
    section: str
    label: str
    problem: str = ""
    ours: float | None = None
    """Seconds, or whatever `unit` says. So are the rivals, and the figures only shown beside them."""
    rivals: dict[str, float] = field(default_factory=dict)
    beside: dict[str, float] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    """The passes that the schedule cannot do without."""
    unit: str = "s"
    target: float | None = None
    note: str = ""
    error: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times better we are than the best rival."""
        return min(self.rivals.values()) / self.ours if self.ours and self.rivals else None


def amount(value: float | None, unit: str = "s") -> str:
    if value is None:
        return ""
    steps = {"s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs")], "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")]}[unit]
    size, name = next((step for step in steps if value >= step[0] * 0.9995), steps[-1])
    return f"{value / size:.3g} {name}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 10 else 2}f}×"


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Padded, to read well in a terminal too. Columns with no entry are left out."""
    columns = [column for column in zip(header, *lines) if any(column[1:])]
    widths = [max(3, *map(len, column)) for column in columns]
    rows = [[cell.ljust(width) for cell, width in zip(row, widths)] for row in zip(*columns)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _verdict(ratio: float | None, target: float | None) -> list[str]:
    if ratio is None or target is None:
        return [times(ratio), "", ""]
    return [times(ratio), f"{target:.3g}×", "yes" if ratio >= target else "**no**"]


def table(rows: Sequence[Row], mean_target: float | None = None) -> str:
    others = list(
        dict.fromkeys([*(n for row in rows for n in row.rivals), *(n for row in rows for n in row.beside)])
    )
    lines = [
        [
            row.label,
            amount(row.ours, row.unit),
            *(amount((row.rivals | row.beside).get(name), row.unit) for name in others),
            *_verdict(row.ratio, row.target),
            f"**failed**: {row.error}" if row.error else row.note,
        ]
        for row in rows
    ]
    ratios = [row.ratio for row in rows if row.ratio]
    if mean_target and len(ratios) == len(rows):
        mean = statistics.geometric_mean(ratios)
        lines.append(["geometric mean", *[""] * (len(others) + 1), *_verdict(mean, mean_target), ""])
    return markdown(["workload", "roicomp", *others, "ratio", "target", "met", "note"], lines)
