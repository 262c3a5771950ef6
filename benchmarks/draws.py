"""Seeded random workloads, each with its peers. A case depends only on the seed and its number."""

import math
import random
from collections.abc import Mapping
from typing import TypeVar

from benchmarks import deformable, grids, images, peers
from benchmarks.compare import Case
from benchmarks.deformable import Attention
from benchmarks.grids import Grid
from benchmarks.images import Picture
from benchmarks.workloads import POSITION_SENSITIVE_OPS, SPATIAL_OPS, Problem

T = TypeVar("T")

FORWARD_ONLY = ("roi_align_rotated", "crop_and_resize")
DTYPES = {"float32": 6, "float16": 1, "bfloat16": 1, "float64": 1, "uint8": 1}
INTERFACES = ("numpy", "graph", "torch")
MOST_WORK = 5e7
"""Samples times channels. A peer takes about 6 ns for each."""
TARGET, OPENCV_TARGET = 2, 1
"""The second is for crops and warps that OpenCV does in one call."""


class Draws(random.Random):
    def between(self, low: float, high: float) -> int:
        """Each order of magnitude is as likely as the next."""
        return int(math.exp(self.uniform(math.log(low), math.log(high + 1))))

    def weighted(self, weights: Mapping[T, int]) -> T:
        return self.choices(list(weights), list(weights.values()))[0]

    def sides(self, least: int, most: int) -> tuple[int, int]:
        height = self.between(least, most)
        return height, max(round(height * 2 ** self.uniform(-1, 1)), least)


def _work(p: Problem) -> float:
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


def _box_sizes(rng: Draws, kind: Problem) -> Problem:
    between = rng.between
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


def _box_op(rng: Draws, op: str, interface: str, number: int) -> Case:
    dtype = rng.weighted(DTYPES)
    mode = "corner_max" if op == "roi_align" and rng.random() < 0.1 else "avg"
    has_autograd = op not in FORWARD_ONLY and mode == "avg"  # the other peers also lack float64
    dtype = "float32" if dtype == "float64" and not has_autograd else dtype
    backward = has_autograd and dtype != "uint8" and rng.random() < 0.4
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
    while _work(p := _box_sizes(rng, kind)) > MOST_WORK or p.shape[1] > 2048:
        pass
    if number % 20 == 19 and has_autograd:  # of the peers, only torchvision takes no boxes
        p = p.but(boxes=0)
    native = (op, dtype, p.result_layout, p.tail) == ("roi_align", "float32", "nhwc", "")
    return Case(str(number), p, [*peers.EVERY_PEER, *[peers.openvino_kernel] * native], TARGET)


def _grid(rng: Draws, op: str, interface: str, number: int) -> Case:
    kind = Grid(
        (1, 1, 1, 1),
        mode=rng.weighted({"bilinear": 6, "nearest": 1, "bicubic": 1}),
        padding=rng.weighted({"zeros": 4, "border": 2, "reflection": 1}),
        aligned=rng.random() < 0.5,
        scattered=rng.random() < 0.4,
        backward=rng.random() < 0.4,
        dtype=rng.weighted(DTYPES | {"uint8": 0}),
        layout=rng.choice(["nchw", "nhwc"]),
        interface=interface,
        seed=number,
    )
    while True:
        batch = rng.choice([1, rng.between(1, 64)])
        channels = rng.choice([rng.between(1, 512), 2 ** rng.randint(0, 9), 1, 3])
        sides = rng.sides(3, 1080)
        points = (rng.between(1, 20_000), rng.choice([1, rng.between(1, 16)]))
        size = points if kind.scattered else rng.choice([sides, rng.sides(3, 1080)])
        samples = (channels + 4) * math.prod(size) * (4 if kind.mode == "bicubic" else 1)
        if batch * (channels * math.prod(sides) + samples * (3 if kind.backward else 1)) < MOST_WORK:
            return Case(
                str(number), kind.but(shape=(batch, channels, *sides), size=size), grids.PEERS, TARGET
            )


def _attention(rng: Draws, op: str, interface: str, number: int) -> Case:
    backward, is_encoder = rng.random() < 0.4, rng.random() < 0.4
    dtype = rng.weighted(DTYPES | {"uint8": 0, "float64": 0})
    while True:
        p = Attention(
            (
                rng.between(1, 8),
                rng.choice([32, 2 ** rng.randint(3, 7), rng.between(4, 128)]),
                *rng.sides(4, 200),
            ),
            0 if is_encoder else rng.between(1, 2000),
            heads=rng.choice([8, rng.between(1, 16)]),
            points=(rng.choice([4, rng.between(1, 8)]),) * rng.randint(1, 5),
            backward=backward,
            dtype=dtype,
            interface=interface,
            seed=number,
        )
        samples = (p.boxes or p.pixels) * sum(p.points) * (3 if backward else 1)
        if p.shape[0] * p.heads * (p.shape[1] + 4) * (p.pixels + samples) < MOST_WORK:
            return Case(str(number), p, deformable.PEERS, TARGET)


def _crop_or_warp(rng: Draws, op: str, interface: str, number: int) -> Case:
    normalised = interface == "graph" and rng.random() < 0.7
    channels = 3 if normalised else rng.weighted({3: 6, 1: 2, 4: 1})
    kind = Picture(
        (1, 1, 1, 1),
        op=op,
        dtype=rng.weighted({"uint8": 4, "float32": 1}),
        # Pillow takes a fourth channel for alpha, and weights the others by it.
        antialias=op == "resized_crop" and channels < 4 and rng.random() < 0.5,
        perspective=op == "warp" and rng.random() < 0.4,
        normalised=normalised,
        interface=interface,
        seed=number,
    )
    while True:
        sides, size, boxes = rng.sides(64, 2160), rng.sides(8, 512), rng.between(1, 500)
        side = tuple(sorted(rng.between(8, sides[0]) for _ in range(2)))
        if boxes * channels * (math.prod(size) + kind.antialias * side[1] ** 2) < MOST_WORK:
            break
    p = kind.but(shape=(1, channels, *sides), boxes=boxes, side=side, size=size)
    target = TARGET if normalised or p.antialias else OPENCV_TARGET
    return Case(str(number), p, [images.opencv, images.torch, images.pillow], target)


def _paste(rng: Draws, op: str, interface: str, number: int) -> Case:
    dtype, size = rng.weighted({"bool": 2, "float32": 1}), rng.choice([28, rng.between(7, 112)])
    while (boxes := rng.between(1, 300)) * math.prod(sides := rng.sides(32, 1500)) > MOST_WORK:
        pass
    side = tuple(sorted(rng.between(4, sides[0]) for _ in range(2)))
    p = Picture(
        (1, 1, *sides), boxes, side, (size, size), op=op, dtype=dtype, interface=interface, seed=number
    )
    return Case(str(number), p, [images.torchvision], TARGET)


def _nms(rng: Draws, op: str, interface: str, number: int) -> Case:
    p = images.DETECTIONS.but(
        boxes=rng.between(2, 10_000),
        objects=rng.between(1, 100) / 100,
        classes=rng.choice([0, rng.between(2, 100)]),
        interface=interface,
        seed=number,
    )
    return Case(str(number), p, [images.torchvision], TARGET)


OPS = {
    "roi_align": (6, _box_op),
    "roi_pool": (2, _box_op),
    "multiscale_roi_align": (1, _box_op),
    "ps_roi_align": (1, _box_op),
    "ps_roi_pool": (1, _box_op),
    "roi_align_rotated": (1, _box_op),
    "crop_and_resize": (1, _box_op),
    "spatial_softmax": (1, _box_op),
    "spatial_soft_argmax": (2, _box_op),
    "grid_sample": (3, _grid),
    "deformable_attention": (2, _attention),
    "resized_crop": (2, _crop_or_warp),
    "warp": (2, _crop_or_warp),
    "paste_masks": (1, _paste),
    "nms": (1, _nms),
}
"""The ops that have a peer on CPUs, with how often each is drawn, and by what."""


def random_case(seed: int, number: int) -> Case:
    """Sizes are drawn again until the work fits, but not the op and types, which so keep their shares."""
    rng = Draws(f"{seed} {number}")
    op = rng.weighted({op: weight for op, (weight, _) in OPS.items()})
    return OPS[op][1](rng, op, rng.choice(INTERFACES), number)
