"""Look for slow corners: seeded random workloads against the fastest peer, then ten times the usual sizes.

The method is that of `python -m benchmarks`, with fewer repeats. A case depends only on the seed and its ID.
The exit status is 1 if a case raised or disagreed with a peer.
"""

import argparse
import math
import random
import sys
from collections.abc import Sequence

from benchmarks import peers
from benchmarks.compare import Case, Section, Settings
from benchmarks.processes import workspace_size
from benchmarks.report import Row, amount, markdown, table, times
from benchmarks.timing import Effort
from benchmarks.workloads import POSITION_SENSITIVE_OPS, SPATIAL_OPS, WORKLOADS, Problem

OPS = {
    "roi_align": 6,
    "roi_pool": 2,
    "multiscale_roi_align": 1,
    "ps_roi_align": 1,
    "ps_roi_pool": 1,
    "roi_align_rotated": 1,
    "crop_and_resize": 1,
    "spatial_softmax": 1,
    "spatial_soft_argmax": 2,
}
"""The ops that have a peer, and how often each is drawn."""
FORWARD_ONLY = ("roi_align_rotated", "crop_and_resize")
DTYPES = {"float32": 6, "float16": 1, "bfloat16": 1, "float64": 1, "uint8": 1}
INTERFACES = ("numpy", "graph", "torch")
MOST_WORK = 5e7
"""Samples times channels. A peer takes about 6 ns for each."""
NOTICEABLE_SECONDS = 50e-6
SCALED = {
    "mask": WORKLOADS["mask"],
    "mask backward": WORKLOADS["mask"].but(backward=True),
    "mask channels-last": WORKLOADS["mask"].but(layout="nhwc", result_layout="nhwc"),
    "mask roi_pool": WORKLOADS["mask"].but(op="roi_pool"),
    "crop": WORKLOADS["crop"],
    "heatmap": WORKLOADS["heatmap"],
}

SETTINGS = Settings(Effort(3, 2, 0.2))
SECTION = Section("sweep", "Random workloads", ())


def work(p: Problem) -> float:
    elements = math.prod(p.shape)
    if p.op in SPATIAL_OPS:
        return 3 * elements
    pixels = [min(p.side[1] * p.scale, length) / bins for length, bins in zip(p.shape[2:], p.size)]
    samples = (
        1 if p.op == "crop_and_resize" else p.ratio**2 if p.ratio > 0 else math.prod(map(math.ceil, pixels))
    )
    _, channels, rows, columns = p.result_shape
    slowness = 50 if p.op == "roi_align_rotated" else 2.5 if p.backward else 1
    # Peers spend about as long on a sample's weights as on four channels.
    return elements + p.boxes * (channels + 4) * rows * columns * samples * slowness


def _draw(rng: random.Random, kind: Problem) -> Problem:
    def between(low: float, high: float) -> int:
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    # torchvision's pooler infers its scales from the sizes of the levels, so those must still halve.
    least = 32 if kind.op == "multiscale_roi_align" else 3
    height = between(least, 2160)
    width = min(max(round(height * 2 ** rng.uniform(-1, 1)), least), 3840)
    if kind.seed % 40 == 38:  # chance alone would hardly ever fit a 4K map
        height, width = 2160, 3840
    channels = rng.choice([between(1, 2048), between(1, 2048), 2 ** rng.randint(0, 11), 3])
    batch = rng.choice([1, between(1, 64)])
    if kind.op in SPATIAL_OPS:
        return kind.but(shape=(batch, channels, height, width), result_layout="nchw")
    rows = between(1, 256)
    size = (rows, rng.choice([rows, between(1, 256)]))
    if kind.op in POSITION_SENSITIVE_OPS:
        channels = max(channels // math.prod(size), 1) * math.prod(size)
    scale = 1 / 4 if kind.op == "multiscale_roi_align" else 1 / 2 ** rng.randint(0, 4)
    side = tuple(sorted(between(2, max(height, width)) / scale for _ in range(2)))
    boxes = between(1, 10_000)
    ratio = rng.choice([-1, -1, 1, 2, 2, 3]) if "align" in kind.op else -1
    shape = (batch, channels, height, width)
    return kind.but(shape=shape, boxes=boxes, side=side, size=size, scale=scale, ratio=ratio)


def random_case(seed: int, number: int) -> Case:
    """Sizes are drawn again until the work fits, but not the op and types, which so keep their shares."""
    rng = random.Random(f"{seed} {number}")
    op, dtype = (rng.choices(list(table), list(table.values()))[0] for table in (OPS, DTYPES))
    mode = "corner_max" if op == "roi_align" and rng.random() < 0.1 else "avg"
    has_autograd = op not in FORWARD_ONLY and mode == "avg"  # the other peers also lack float64
    dtype = "float32" if dtype == "float64" and not has_autograd else dtype
    backward, interface = has_autograd and dtype != "uint8" and rng.random() < 0.4, rng.choice(INTERFACES)
    fused = interface == "graph" and not backward and op not in (*SPATIAL_OPS, "multiscale_roi_align")
    layout = rng.choice(["nchw", "nhwc"])
    kind = Problem(
        (1, 1, 1, 1),
        op=op,
        mode=mode,
        tail=rng.choice(["", "mean", "relu-mean", "affine-relu"]) if fused else "",
        backward=backward,
        dtype=dtype,
        layout=layout,
        result_layout=rng.choice(["nchw", layout]),
        interface=interface,
        seed=number,
    )
    while work(p := _draw(rng, kind)) > MOST_WORK or p.shape[1] > 2048:
        pass
    if number % 20 == 19 and has_autograd:  # of the peers, only torchvision takes no boxes
        p = p.but(boxes=0)
    native = (op, dtype, p.result_layout, p.tail) == ("roi_align", "float32", "nhwc", "")
    return Case(str(number), p, [*peers.EVERY_PEER, *[peers.openvino_kernel] * native], 2)


def summary(rows: Sequence[Row], worst: int) -> str:
    timed = sorted((row for row in rows if row.ratio), key=lambda row: row.ratio)
    noticeable = [row for row in timed if min(row.rivals.values()) > NOTICEABLE_SECONDS]
    fast, slow = sum(row.ratio >= 2 for row in noticeable), sum(row.ratio < 1 for row in timed)
    lines = [
        [
            row.label,
            times(row.ratio),
            amount(row.ours),
            f"{amount(min(row.rivals.values()))} {min(row.rivals, key=row.rivals.get)}",
            amount(row.beside["floor, reused"]),
            f"`{row.problem}`",
        ]
        for row in timed[:worst]
    ]
    failures = [f"- **{row.label} failed**: {row.error} `{row.problem}`" for row in rows if row.error]
    return "\n".join(
        [
            markdown(["ID", "ratio", "roicomp", "fastest peer", "floor", "problem"], lines) if lines else "",
            "",
            f"- Slower than the peer: {slow} of {len(timed)} cases (target: none).",
            f"- At least 2×: {fast} of the {len(noticeable)} cases that take the peer over "
            f"{amount(NOTICEABLE_SECONDS)}, or {fast / max(len(noticeable), 1):.0%} (target: 95%).",
            *failures,
        ]
    )


def scaling() -> tuple[list[Row], str]:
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


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--cases", type=int, default=100, metavar="N", help="0 leaves only the scaling check")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--only", type=int, nargs="+", metavar="ID", help="run these cases, with every peer's time"
    )
    parser.add_argument("--worst", type=int, default=20, metavar="N", help="how many cases to list")
    parser.add_argument("--no-scaling", action="store_true")
    args = parser.parse_args(argv)
    rows = []
    for number in args.only or range(args.cases):
        case = random_case(args.seed, number)
        print(f"{number}: {case.problem}", end=" ", file=sys.stderr, flush=True)  # first, in case of a crash
        rows.append(SECTION.run(case, SETTINGS))
        print(rows[-1].error or times(rows[-1].ratio), file=sys.stderr)
    if rows:
        text = table(rows) if args.only else summary(rows, args.worst)
        print(
            f"\n### Random workloads, seed {args.seed}\n\n{text}",
            flush=True,
        )
    if not args.only and not args.no_scaling:
        scaled, text = scaling()
        rows += scaled
        print(f"\n### Growth at ten times the size\n\n{text}")
    return int(any(row.error for row in rows))


if __name__ == "__main__":
    sys.exit(main())
