"""Crops, warps, mask pasting and NMS against OpenCV, Pillow, torch and torchvision.

A normalised result is a contiguous float32 NCHW batch, less a mean and over a deviation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import roicomp as rc
from benchmarks.compare import TINY_SECONDS, Case, Section, Settings
from benchmarks.ours import US
from benchmarks.report import Row
from benchmarks.timing import QUICK, Contender, check, medians
from benchmarks.workloads import Problem

MEAN, STD = np.float32([124, 116, 104]), np.float32(58)


@dataclass(frozen=True)
class Picture(Problem):
    """`side` bounds the boxes' heights. For pasting, `size` is that of a mask."""

    op: str = "resized_crop"
    dtype: str = "uint8"
    antialias: bool = True
    perspective: bool = False
    normalised: bool = False
    bgr: bool = False
    objects: float = 0.0
    """For NMS: how many objects the boxes crowd round, as a share of their number."""
    classes: int = 0


def frame_of(p: Picture) -> np.ndarray:
    _, channels, height, width = p.shape
    frame = np.random.default_rng(p.seed).integers(0, 256, (height, width, channels)).astype(p.dtype)
    return frame[..., 0] if channels == 1 else frame[..., ::-1] if p.bgr else frame


def boxes_of(p: Picture, count: int | None = None) -> np.ndarray:
    """On whole pixels and on the frame, and roughly of the result's shape."""
    rng, frame = np.random.default_rng([p.seed, 1]), np.array(p.shape[:1:-1])
    heights = rng.uniform(*p.side, count or p.boxes)
    widths = heights * p.size[1] / p.size[0] * rng.uniform(0.7, 1.3, len(heights))
    sides = np.minimum(np.c_[widths, heights], frame)
    starts = rng.uniform(0, frame - sides)
    return np.c_[starts, starts + sides].astype(int).astype(np.float32)


def matrices_of(p: Picture) -> np.ndarray:
    """Each takes a box, turned by up to 30 degrees, to the result."""
    rng, boxes, middle = np.random.default_rng([p.seed, 2]), boxes_of(p), np.array(p.size[::-1]) / 2
    turn = np.exp(1j * rng.uniform(-0.52, 0.52, p.boxes)) * p.size[0] / (boxes[:, 3] - boxes[:, 1])
    shift = middle @ [1, 1j] - turn * ((boxes[:, :2] + boxes[:, 2:]) / 2 @ [1, 1j])
    rows = np.stack([turn, 1j * turn, shift], axis=-1)
    matrices = np.stack([rows.real, rows.imag, np.broadcast_to([0, 0, 1], rows.shape)], axis=1)
    tilt = np.eye(3) + rng.normal(size=matrices.shape) * [[0, 0, 0], [0, 0, 0], [3e-4, 3e-4, 0]]
    return tilt @ matrices if p.perspective else matrices[:, :2].copy()


def detections_of(p: Picture) -> list[np.ndarray]:
    rng, objects = np.random.default_rng([p.seed, 3]), max(round(p.boxes * p.objects), 1)
    owners = rng.integers(objects, size=p.boxes)
    boxes = boxes_of(p, objects)[owners] + rng.normal(0, 2.5, (p.boxes, 4)).astype(np.float32)
    scores = (rng.permutation(p.boxes) / p.boxes).astype(np.float32)
    return [boxes.clip(0), scores, *[rng.integers(p.classes or 1, size=objects)[owners]] * bool(p.classes)]


def masks_of(p: Picture) -> np.ndarray:
    return np.random.default_rng([p.seed, 4]).random((p.boxes, *p.size), np.float32)


def ours(p: Picture, lowered: bool) -> Callable[[], Any]:
    if p.op == "nms":
        boxes, scores, *classes = detections_of(p)
        return partial(rc.nms, boxes, scores, 0.6, classes=classes[0] if classes else None)
    if p.op == "paste_masks":
        threshold = 0.5 if p.dtype == "bool" else None
        return partial(rc.paste_masks, masks_of(p), boxes_of(p), p.shape[2:], threshold=threshold)
    if p.op == "warp":
        sample, arrays = partial(rc.warp, output_size=p.size), (frame_of(p), matrices_of(p))
    else:
        sample = partial(rc.resized_crop, output_size=p.size, antialias=p.antialias)
        arrays = frame_of(p), boxes_of(p)
    if not p.normalised:
        return partial(sample, *arrays)
    graph = rc.jit(lambda frame, rows: ((sample(frame, rows) - MEAN) / STD).transpose(0, 3, 1, 2))
    return partial(graph.lower(*arrays).compile() if lowered else graph, *arrays)


def _rival(name: str, p: Picture, call: Callable[[], Any], **options: Any) -> Contender:
    """It may be one level of 255 off."""
    return Contender(name, call, tolerance=0.004, scale=255 / STD if p.normalised else 255, **options)


def opencv(p: Picture) -> Contender | None:
    import cv2

    frame, size = frame_of(p)[..., ::-1] if p.bgr else frame_of(p), p.size[::-1]
    if p.op == "warp":
        warp, matrices = cv2.warpPerspective if p.perspective else cv2.warpAffine, matrices_of(p)
        calls = [partial(warp, frame, matrix, size) for matrix in matrices]
    else:
        crops = [frame[y1:y2, x1:x2] for x1, y1, x2, y2 in boxes_of(p).astype(int)]
        calls = [partial(cv2.resize, crop, size) for crop in crops]

    def call() -> Any:
        patches = [each() for each in calls]
        if not p.normalised:
            return _Batch(patches)
        return cv2.dnn.blobFromImages(patches, 1 / float(STD), mean=MEAN.tolist(), swapRB=p.bgr)

    return _rival("OpenCV", p, call, enter=partial(cv2.setNumThreads, p.threads))


class _Batch:
    """Patches that are stacked only to be checked, so that the bare calls alone are timed."""

    def __init__(self, patches: list[np.ndarray]):
        self.patches = patches

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.patches, dtype)


def pillow(p: Picture) -> Contender:
    from PIL import Image

    image, boxes = Image.fromarray(frame_of(p)), boxes_of(p).astype(int).tolist()

    def call() -> np.ndarray:
        crops = np.stack([image.crop(box).resize(p.size[::-1], Image.Resampling.BILINEAR) for box in boxes])
        batch = crops.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        batch -= MEAN[:, None, None]
        batch /= STD
        return batch

    return _rival("Pillow", p, call)


def _on_torch(p: Picture, normalises: bool) -> Contender:
    import torch

    frame = torch.from_numpy(frame_of(p).copy()).permute(2, 0, 1)[None]
    crops = [frame[..., y1:y2, x1:x2] for x1, y1, x2, y2 in boxes_of(p).astype(int)]
    mean, batch = torch.from_numpy(MEAN)[:, None, None], torch.empty(p.boxes, 3, *p.size)
    resize = partial(torch.nn.functional.interpolate, size=p.size, mode="bilinear", antialias=True)

    def call() -> Any:
        for crop, slot in zip(crops, batch):
            resized = resize(crop)
            if normalises:  # while the crop is in the cache, and into memory that is reused
                slot.copy_(resized[0]).sub_(mean).div_(float(STD))
        return batch

    name = "torch" if normalises else "torch, resizing alone"
    return _rival(name, p, call, comparable=normalises, enter=partial(torch.set_num_threads, p.threads))


def torch(p: Picture) -> Contender:
    return _on_torch(p, normalises=True)


def torch_alone(p: Picture) -> Contender:
    return _on_torch(p, normalises=False)


def torchvision(p: Picture) -> Contender:
    import torch
    from torchvision import ops
    from torchvision.models.detection.roi_heads import paste_masks_in_image

    enter = partial(torch.set_num_threads, p.threads)
    if p.op == "nms":
        call = partial(
            ops.batched_nms if p.classes else ops.nms, *map(torch.from_numpy, detections_of(p)), 0.6
        )
        return Contender("torchvision", call, tolerance=0, enter=enter)
    masks, boxes = torch.from_numpy(masks_of(p))[:, None], torch.from_numpy(boxes_of(p))
    # It pads the masks and truncates the boxes, so its pixels differ.
    return Contender(
        "torchvision", partial(paste_masks_in_image, masks, boxes, p.shape[2:]), False, enter=enter
    )


def _as_floats(contender: Contender) -> Contender:
    contender = Contender(**vars(contender))
    contender.call = lambda call=contender.call: np.asarray(call(), np.float32)  # type: ignore[misc]
    return contender


def measure(case: Case, settings: Settings, row: Row) -> None:
    p: Any = case.problem
    rivals, beside = ([r(p) for r in group if settings.peers] for group in (case.rivals, case.beside))
    for rival in rivals + beside:
        rival.enter and rival.enter()
        rival.call()
    lowered = bool(rivals) and p.normalised and min(medians(rivals, QUICK).values()) < TINY_SECONDS
    us = Contender(US, ours(p, lowered), enter=partial(rc.set_num_threads, p.threads))
    us.result()
    for rival in filter(lambda rival: rival.comparable, rivals):
        check(_as_floats(us).result(), _as_floats(rival))
    seconds = medians([us, *rivals, *beside], settings.effort)
    row.ours, row.note = seconds[US], "lowered" * lowered
    row.rivals, row.beside = ({each.name: seconds[each.name] for each in group} for group in (rivals, beside))


FRAME = (1, 3, 1080, 1920)
CROPS = {
    "people": Picture(FRAME, 32, (64, 700), (256, 128)),
    "objects": Picture(FRAME, 32, (100, 1000), (224, 224)),
    "faces": Picture(FRAME, 100, (20, 150), (112, 112)),
    "thumbnails": Picture(FRAME, 32, (300, 1000), (64, 64)),
    "one box": Picture(FRAME, 1, (300, 500), (256, 128)),
}
WARPS = {
    "poses": Picture(FRAME, 16, (150, 700), (256, 192), op="warp"),
    "text lines": Picture(FRAME, 64, (20, 80), (48, 320), op="warp", perspective=True),
    "faces": Picture(FRAME, 40, (50, 300), (112, 112), op="warp"),
    "one pose": Picture(FRAME, 1, (300, 500), (256, 192), op="warp"),
}
PASTES = {
    "100 masks": Picture((1, 1, 800, 1216), 100, (20, 400), (28, 28), op="paste_masks"),
    "20 masks": Picture((1, 1, 480, 640), 20, (20, 400), (28, 28), op="paste_masks"),
}
DETECTIONS = Picture((1, 1, 800, 1216), side=(20, 160), op="nms")


def _with_variants(workloads: dict[str, Picture], first: str) -> dict[str, Picture]:
    p = workloads[first]
    return workloads | {
        f"{first}, grey": p.but(shape=(1, 1, *FRAME[2:])),
        f"{first}, float32": p.but(dtype="float32"),
    }


def _normalised(workloads: dict[str, Picture], first: str) -> dict[str, Picture]:
    both = workloads | {f"{first}, from BGR": workloads[first].but(bgr=True)}
    return {name: p.but(normalised=True) for name, p in both.items()}


SECTIONS = [
    Section(name, title, cases, measure=measure)
    for name, title, cases in [
        (
            "crops-normalised",
            "Antialiased crops of a frame, normalised",
            [
                Case(k, p, [torch, pillow], 2.5, [torch_alone])
                for k, p in _normalised(CROPS, "people").items()
            ],
        ),
        (
            "crops-plain",
            "Crops without antialiasing",
            [
                Case(k, p.but(antialias=False), [opencv], 1)
                for k, p in _with_variants(CROPS, "people").items()
            ],
        ),
        (
            "warps-normalised",
            "Warps of a frame, normalised",
            [Case(k, p, [opencv], 2.5) for k, p in _normalised(WARPS, "poses").items()],
        ),
        (
            "warps-plain",
            "Warps",
            [Case(k, p, [opencv], 1) for k, p in _with_variants(WARPS, "poses").items()],
        ),
        (
            "paste",
            "Pasting masks",
            [
                Case(f"{k}, {dtype}", p.but(dtype=dtype), [torchvision], target)
                for k, p in PASTES.items()
                for dtype, target in (("bool", 50), ("float32", 10))
            ],
        ),
        (
            "nms",
            "Non-maximum suppression",
            [
                Case("4,700 boxes, most kept", DETECTIONS.but(boxes=4700, objects=0.9), [torchvision], 30),
                Case("5,000 boxes, few kept", DETECTIONS.but(boxes=5000, objects=0.04), [torchvision], 30),
                Case("1,000 boxes", DETECTIONS.but(boxes=1000, objects=0.06), [torchvision], 5),
                Case(
                    "4,700 boxes, 80 classes",
                    DETECTIONS.but(boxes=4700, objects=0.5, classes=80),
                    [torchvision],
                ),
            ],
        ),
    ]
]
