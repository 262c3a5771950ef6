"""Crops, warps, mask pasting and NMS against OpenCV, Pillow, torch and torchvision.

A normalised result is a contiguous float32 NCHW batch, less a mean and over a deviation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

import roicomp as rc
from benchmarks.compare import Case, Section
from benchmarks.timing import Contender
from benchmarks.workloads import Call

MEAN, STD = np.float32([124, 116, 104]), np.float32(58)


@dataclass(frozen=True)
class Picture(Call):
    """`side` bounds the boxes' heights. For pasting, `size` is that of a mask."""

    op: str = "resized_crop"
    dtype: str = "uint8"
    antialias: bool = True
    perspective: bool = False
    letterbox: bool = False
    """Whether a warp fits the whole frame into its result, with bars."""
    normalised: bool = False
    bgr: bool = False
    objects: float = 0.0
    """For NMS: how many objects the boxes crowd round, as a share of their number."""
    classes: int = 0

    @property
    def traced(self) -> bool:
        return self.interface == "graph" or self.normalised

    def operands(self) -> tuple[np.ndarray, ...]:
        if self.op == "nms":
            return detections_of(self)
        if self.op == "paste_masks":
            return masks_of(self), boxes_of(self)
        return frame_of(self), matrices_of(self) if self.op == "warp" else boxes_of(self)

    def function(self, first: Any, second: Any, classes: Any = None) -> Any:
        if self.op == "nms":
            return rc.nms(first, second, 0.6, classes=classes, max_output=self.boxes if self.traced else None)
        if self.op == "paste_masks":
            return rc.paste_masks(
                first, second, self.shape[2:], threshold=0.5 if self.dtype == "bool" else None
            )
        if self.op == "warp":
            batch = rc.warp(first, second, self.size)
        else:
            batch = rc.resized_crop(first, second, self.size, antialias=self.antialias)
        return ((batch - MEAN) / STD).transpose(0, 3, 1, 2) if self.normalised else batch

    @property
    def share_read(self) -> float:
        if self.op in ("nms", "paste_masks"):
            return 1.0
        covered = np.zeros(self.shape[2:], bool)
        for x1, y1, x2, y2 in boxes_of(self).astype(int):
            covered[y1:y2, x1:x2] = True
        reads_all = self.op == "resized_crop" and self.antialias
        return min(covered.mean(), 1 if reads_all else self.boxes * math.prod(self.size) / covered.size)


@lru_cache(1)
def frame_of(p: Picture) -> np.ndarray:
    _, channels, height, width = p.shape
    frame = np.random.default_rng(p.seed).integers(0, 256, (height, width, channels)).astype(p.dtype)
    return frame[..., 0] if channels == 1 else frame[..., ::-1] if p.bgr else frame


def boxes_of(p: Picture, count: int | None = None) -> np.ndarray:
    """On whole pixels and on the frame, and roughly of the result's shape."""
    rng, frame = np.random.default_rng([p.seed, 1]), np.array(p.shape[:1:-1])
    heights = rng.uniform(*p.side, count or p.boxes)
    widths = heights * p.size[1] / p.size[0] * rng.uniform(0.7, 1.3, len(heights))
    sides = np.clip(np.c_[widths, heights], 2, frame)
    starts = rng.uniform(0, frame - sides)
    return np.c_[starts, starts + sides].astype(int).astype(np.float32)


def matrices_of(p: Picture) -> np.ndarray:
    """Each takes a box, turned by up to 30 degrees, to the result."""
    rng, boxes, middle = np.random.default_rng([p.seed, 2]), boxes_of(p), np.array(p.size[::-1]) / 2
    if p.letterbox:
        frame = np.array(p.shape[:1:-1])
        zoom = min(2 * middle / frame)
        return np.c_[zoom * np.eye(2), middle - zoom * frame / 2][None]
    turn = np.exp(1j * rng.uniform(-0.52, 0.52, p.boxes)) * p.size[0] / (boxes[:, 3] - boxes[:, 1])
    shift = middle @ [1, 1j] - turn * ((boxes[:, :2] + boxes[:, 2:]) / 2 @ [1, 1j])
    rows = np.stack([turn, 1j * turn, shift], axis=-1)
    matrices = np.stack([rows.real, rows.imag, np.broadcast_to([0, 0, 1], rows.shape)], axis=1)
    tilt = np.eye(3) + rng.normal(size=matrices.shape) * [[0, 0, 0], [0, 0, 0], [3e-4, 3e-4, 0]]
    return tilt @ matrices if p.perspective else matrices[:, :2].copy()


def detections_of(p: Picture) -> tuple[np.ndarray, ...]:
    rng, objects = np.random.default_rng([p.seed, 3]), max(round(p.boxes * p.objects), 1)
    owners = rng.integers(objects, size=p.boxes)
    boxes = boxes_of(p, objects)[owners] + rng.normal(0, 2.5, (p.boxes, 4)).astype(np.float32)
    scores = (rng.permutation(p.boxes) / p.boxes).astype(np.float32)
    return boxes.clip(0), scores, *[rng.integers(p.classes or 1, size=objects)[owners]] * bool(p.classes)


def masks_of(p: Picture) -> np.ndarray:
    return np.random.default_rng([p.seed, 4]).random((p.boxes, *p.size), np.float32)


def _rival(name: str, p: Picture, call: Callable[[], Any], **options: Any) -> Contender:
    """It may be one level of 255 off."""
    return Contender(name, call, tolerance=0.004, scale=255 / STD if p.normalised else 255, **options)


def opencv(p: Picture) -> Contender | None:
    if p.op == "resized_crop" and p.antialias:
        return None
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

    def __init__(self, patches: list[Any], as_array: Callable[[Any], np.ndarray] = np.asarray):
        self.patches, self.as_array = patches, as_array

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(list(map(self.as_array, self.patches)), dtype)


def pillow(p: Picture) -> Contender | None:
    if p.op == "warp" or not p.antialias or p.dtype != "uint8":
        return None
    from PIL import Image

    image, boxes = Image.fromarray(frame_of(p)), boxes_of(p).astype(int).tolist()

    def call() -> Any:
        crops = [image.crop(box).resize(p.size[::-1], Image.Resampling.BILINEAR) for box in boxes]
        if not p.normalised:
            return _Batch(crops)
        batch = np.stack(crops).transpose(0, 3, 1, 2).astype(np.float32, order="C")
        batch -= MEAN[:, None, None]
        batch /= STD
        return batch

    return _rival("Pillow", p, call)


def torch(p: Picture) -> Contender | None:
    if p.op == "warp":
        return None
    import torch

    frame = torch.from_numpy(np.atleast_3d(frame_of(p)).copy()).permute(2, 0, 1)[None]
    crops = [frame[..., y1:y2, x1:x2] for x1, y1, x2, y2 in boxes_of(p).astype(int)]
    mean, batch = torch.from_numpy(MEAN)[:, None, None], torch.empty(p.boxes, 3, *p.size)
    resize = partial(torch.nn.functional.interpolate, size=p.size, mode="bilinear", antialias=p.antialias)

    def call() -> Any:
        if not p.normalised:
            return _Batch(list(map(resize, crops)), lambda crop: crop[0].permute(1, 2, 0).squeeze(2).numpy())
        for crop, slot in zip(crops, batch):  # while the crop is in the cache, and into memory that is reused
            slot.copy_(resize(crop)[0]).sub_(mean).div_(float(STD))
        return batch

    return _rival("torch", p, call, enter=partial(torch.set_num_threads, p.threads))


def torch_alone(p: Picture) -> Contender:
    return replace(torch(p.but(normalised=False)), name="torch, resizing alone", comparable=False)


def torchvision(p: Picture) -> Contender:
    import torch
    from torchvision import ops
    from torchvision.models.detection.roi_heads import paste_masks_in_image

    enter = partial(torch.set_num_threads, p.threads)
    if p.op == "nms":
        call = partial(
            ops.batched_nms if p.classes else ops.nms, *map(torch.from_numpy, detections_of(p)), 0.6
        )
        # A graph pads its result.
        return Contender(
            "torchvision", call, tolerance=0, region=slice(len(call())) if p.traced else ..., enter=enter
        )
    masks, boxes = torch.from_numpy(masks_of(p))[:, None], torch.from_numpy(boxes_of(p))
    # It pads the masks and truncates the boxes, so its pixels differ.
    return Contender(
        "torchvision", partial(paste_masks_in_image, masks, boxes, p.shape[2:]), False, enter=enter
    )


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
    "letterbox": Picture(FRAME, 1, (300, 500), (640, 640), op="warp", letterbox=True),
}
PASTES = {
    "100 masks": Picture((1, 1, 800, 1216), 100, (20, 400), (28, 28), op="paste_masks"),
    "20 masks": Picture((1, 1, 480, 640), 20, (20, 400), (28, 28), op="paste_masks"),
}
DETECTIONS = Picture((1, 1, 800, 1216), side=(20, 160), op="nms")


def _with_variants(workloads: dict[str, Picture], *names: str) -> dict[str, Picture]:
    changes = {"grey": {"shape": (1, 1, *FRAME[2:])}, "float32": {"dtype": "float32"}}
    return workloads | {f"{name}, {k}": workloads[name].but(**changes[k]) for name in names for k in changes}


def _normalised(workloads: dict[str, Picture], first: str) -> dict[str, Picture]:
    both = workloads | {f"{first}, from BGR": workloads[first].but(bgr=True)}
    return {name: p.but(normalised=True) for name, p in both.items()}


SECTIONS = [
    Section(name, title, cases)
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
                for k, p in _with_variants(CROPS, "people", "thumbnails").items()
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
            [Case(k, p, [opencv], 1) for k, p in _with_variants(WARPS, "poses", "letterbox").items()],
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
