"""Draw the speed-ups that `python -m benchmarks --json FILE` measured, as a bar chart."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import amount, times

BARS = {
    ("nchw", "box"): "roi_align, box head",
    ("nchw", "mask"): "roi_align, mask head",
    ("backward", "box backward"): "roi_align backward, box head",
    ("pyramid", "pyramid"): "multiscale_roi_align",
    ("pyramid", "pyramid backward"): "multiscale_roi_align backward",
    ("channels-last", "box"): "roi_align, channels-last",
    ("pool", "box roi_pool"): "roi_pool",
    ("position-sensitive", "rfcn ps_roi_align"): "ps_roi_align",
    ("crop", "crop"): "crops of a photograph",
    ("crop", "crop uint8 normalise"): "uint8 crops, normalised",
    ("soft-argmax", "heatmap"): "spatial_soft_argmax",
}
"""The rows to draw, by section and label."""
STYLE = {"font.size": 9, "svg.hashsalt": "roicomp", "axes.edgecolor": "#999999"}


def draw(results: dict, path: Path) -> None:
    found = {(row["section"], row["label"]): row for row in results["rows"] if row["ratio"]}
    bars = sorted(
        ((name, found[key]) for key, name in BARS.items() if key in found), key=lambda bar: bar[1]["ratio"]
    )
    if not bars:
        raise SystemExit(
            "the file has none of the chart's rows: run `python -m benchmarks --json FILE` with peers"
        )
    ratios = [row["ratio"] for _, row in bars]
    notes = [
        f"{times(row['ratio'])} {min(row['rivals'], key=row['rivals'].get)} "
        f"({amount(min(row['rivals'].values()))} → {amount(row['ours'])})"
        for _, row in bars
    ]
    with matplotlib.rc_context(STYLE):
        figure = Figure((8, 0.55 + 0.27 * len(bars)), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(axes.barh([name for name, _ in bars], ratios, 0.65, color="#2b6cb0"), notes, padding=4)
        axes.set(xticks=[], xlim=(0, max(ratios)), ymargin=0.02)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        cpu = results["machine"].partition(",")[0]
        axes.set_title(f"Speed-up on one CPU thread ({cpu})", loc="left", fontweight="bold")
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args(argv)
    draw(json.loads(args.results.read_text("utf-8")), args.picture)


if __name__ == "__main__":
    main()
