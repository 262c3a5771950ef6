"""Time and scratch memory at ten times the usual sizes: `python -m benchmarks.growth`."""

import sys

from benchmarks.compare import Case
from benchmarks.processes import workspace_size
from benchmarks.report import Row, amount, markdown, times
from benchmarks.sweep import SECTION, SETTINGS
from benchmarks.workloads import WORKLOADS

SCALED = {
    "mask": WORKLOADS["mask"],
    "mask backward": WORKLOADS["mask"].but(backward=True),
    "mask channels-last": WORKLOADS["mask"].but(layout="nhwc", result_layout="nhwc"),
    "mask roi_pool": WORKLOADS["mask"].but(op="roi_pool"),
    "crop": WORKLOADS["crop"],
    "heatmap": WORKLOADS["heatmap"],
}


def growth() -> tuple[list[Row], str]:
    """Ten times the work may take ten times as long, or more if the floor does too, by leaving a cache."""
    rows, lines = [], []
    for name, p in SCALED.items():
        n, c, h, w = p.shape
        larger = {
            "boxes": p.but(boxes=10 * p.boxes) if p.boxes else None,
            "channels": p.but(shape=(n, 10 * c, h, w)),
            "map area": p.but(shape=(n, c, int(h * 10**0.5), int(w * 10**0.5))),
        }
        rows.append(usual := SECTION.run(Case(name, p), SETTINGS))
        for axis, big in larger.items():
            if big is None:
                continue
            rows.append(row := SECTION.run(Case(name, big), SETTINGS))
            if error := usual.error or row.error:
                lines.append([name, axis, "", "", "", f"**failed**: {error}"])
                continue
            time, floor = row.ours / usual.ours, row.beside["floor, reused"] / usual.beside["floor, reused"]
            before, after = workspace_size(p), workspace_size(big)
            met = time <= max(10, floor) and after <= 10 * before
            workspace = f"{amount(before, 'B')} to {amount(after, 'B')}"
            lines.append([name, axis, times(time), times(floor), workspace, "yes" if met else "**no**"])
    return rows, markdown(["workload", "ten times the", "time", "floor", "workspace", "met"], lines)


if __name__ == "__main__":
    rows, text = growth()
    print(text)
    sys.exit(any(row.error for row in rows))
