"""What is measured: a `Problem` describes one call, and `arrays` makes its seeded inputs."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

SPATIAL_OPS = ("spatial_softmax", "spatial_soft_argmax")
POSITION_SENSITIVE_OPS = ("ps_roi_align", "ps_roi_pool")
LEVELS = 4


@dataclass(frozen=True)
class Problem:
    shape: tuple[int, int, int, int]
    boxes: int = 0
    side: tuple[float, float] = (1, 1)
    """The range of the boxes' sides, in image pixels."""
    size: tuple[int, int] = (1, 1)
    scale: float = 1.0
    ratio: int = -1
    op: str = "roi_align"
    mode: str = "avg"
    tail: str = ""
    """The name of the tensor ops that follow in one graph."""
    backward: bool = False
    dtype: str = "float32"
    layout: str = "nchw"
    result_layout: str = "nchw"
    whole_pixels: bool = False
    interface: str = "numpy"
    """"numpy", "graph" for rc.jit, or "torch"."""
    reuse_output: bool = False
    after_torch_op: bool = False
    threads: int = 1
    seed: int = 0

    def but(self, **changes: Any) -> "Problem":
        return replace(self, **changes)

    @property
    def scales(self) -> list[float]:
        return [self.scale / 2**level for level in range(LEVELS if self.op == "multiscale_roi_align" else 1)]

    @property
    def map_shapes(self) -> list[tuple[int, ...]]:
        n, c, h, w = self.shape
        return [(n, c, -(-h // 2**level), -(-w // 2**level)) for level in range(len(self.scales))]

    @property
    def result_shape(self) -> tuple[int, ...]:
        """Of the op, before any tail."""
        if self.op in SPATIAL_OPS:
            return self.shape if self.op == "spatial_softmax" else (*self.shape[:2], 2)
        bins = self.size[0] * self.size[1] if self.op in POSITION_SENSITIVE_OPS else 1
        return (self.boxes, self.shape[1] // bins, *self.size)

    @property
    def result_dtype(self) -> str:
        return "float32" if self.dtype == "uint8" else self.dtype

    @property
    def traced(self) -> bool:
        """Whether our call is a jit function's."""
        return self.interface == "graph" or bool(self.tail)

    def __str__(self) -> str:
        """Python that rebuilds the problem."""
        given = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


@dataclass(frozen=True)
class Call(Problem):
    """A problem that is no box op, and so brings its own operands and function.

    With `backward`, a call gives the result and the gradient of every operand.
    """

    def operands(self) -> tuple[np.ndarray, ...]:
        raise NotImplementedError

    def cotangent(self) -> np.ndarray:
        raise NotImplementedError

    def function(self, *operands: Any) -> Any:
        """Through roicomp, on arrays, tensors or tracers."""
        raise NotImplementedError

    @property
    def share_read(self) -> float:
        """The least part of the first operand that any implementation reads."""
        return 1.0


WORKLOADS = {
    "box": Problem((1, 256, 200, 272), 1000, (16, 112), (7, 7), 1 / 4, 2),
    "mask": Problem((1, 256, 100, 136), 100, (112, 224), (14, 14), 1 / 8, 2),
    "c4": Problem((1, 1024, 50, 68), 300, (32, 512), (14, 14), 1 / 16),
    "pyramid": Problem((2, 256, 200, 272), 1024, (16, 700), (7, 7), 1 / 4, 2, "multiscale_roi_align"),
    "tiny": Problem((1, 256, 14, 14), 4, (32, 200), (7, 7), 1 / 16, 2),
    "sparse": Problem((1, 256, 200, 272), 4, (16, 112), (7, 7), 1 / 4, 2),
    "token": Problem((1, 512, 64, 64), 20, (32, 1000), (1, 1), 1 / 16, layout="nhwc"),
    "crop": Problem((1, 3, 720, 1280), 32, (64, 400), (256, 128), 1.0, 1),
    "target": Problem((8, 1, 800, 1200), 128, (50, 800), (28, 28)),
    "cells": Problem((1, 3, 4096, 4096), 40_000, (6, 10), (7, 7)),
    "aerial": Problem((1, 12, 1024, 1024), 20_000, (8, 32), (7, 7)),
    "rfcn": Problem((1, 21 * 49, 50, 68), 300, (32, 512), (7, 7), 1 / 16, 2, "ps_roi_align"),
    "light-head": Problem((1, 10 * 49, 50, 68), 1000, (32, 512), (7, 7), 1 / 16, 2, "ps_roi_align"),
    "heatmap": Problem((32, 17, 64, 48), op="spatial_soft_argmax"),
    "keypoints-3x3": Problem((64, 32, 3, 3), op="spatial_soft_argmax"),
    "keypoints-15x20": Problem((128, 32, 15, 20), op="spatial_soft_argmax"),
    "1x1": Problem((1, 1, 1, 1), 1, (1, 1), (1, 1), 1.0, 1),
}


def unseen(problem: Problem, seed: int) -> Problem:
    """The same kind of work at other sizes. Photographs keep their channels, and single bins stay single."""
    rng = np.random.default_rng([seed, *problem.shape])

    def near(value: int) -> int:
        return max(4, round(value * rng.uniform(0.75, 1.25))) if value > 3 else value

    n, c, h, w = problem.shape
    shape, boxes, size = (
        [near(n), near(c), near(h), near(w)],
        near(problem.boxes),
        tuple(map(near, problem.size)),
    )
    if problem.op in POSITION_SENSITIVE_OPS:
        shape[1] = near(problem.result_shape[1]) * size[0] * size[1]
    return problem.but(shape=tuple(shape), boxes=boxes, size=size, seed=seed)


class Arrays(NamedTuple):
    maps: list[np.ndarray]
    boxes: np.ndarray
    """[K, 5] in the order of their images, or the form that the op takes instead."""
    corners: np.ndarray
    grad: np.ndarray | None


@lru_cache(maxsize=6)
def noise(shape: tuple[int, ...], dtype: str, layout: str, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, *shape])
    if dtype == "uint8":
        values = rng.integers(0, 256, shape, np.uint8)
    else:
        kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
        values = rng.standard_normal(shape, np.float32).astype(kind, copy=False)
    return laid_out(values, layout)


def laid_out(values: np.ndarray, layout: str, offset: int = 0) -> np.ndarray:
    """A copy `offset` bytes past a 64-byte boundary. Frameworks allocate at 0, and NumPy mostly at 16."""
    order = (0, 2, 3, 1) if layout == "nhwc" and values.ndim == 4 else tuple(range(values.ndim))
    storage = np.empty(values.nbytes + 64, np.uint8)
    storage = storage[(offset - storage.ctypes.data) % 64 :][: values.nbytes]
    copy = storage.view(values.dtype).reshape(values.transpose(order).shape).transpose(np.argsort(order))
    copy[...] = values
    return copy


def arrays(p: Problem) -> Arrays:
    rng = np.random.default_rng(p.seed)
    n, _, h, w = p.shape
    image = np.array([w, h]) / p.scale
    side = np.exp(rng.uniform(*np.log(p.side), (p.boxes, 1)))
    extent = np.minimum(side * np.exp(rng.uniform(-0.7, 0.7, (p.boxes, 1)) * [0.5, -0.5]), image)
    start = rng.uniform(0, 1, (p.boxes, 2)) * (image - extent)
    batch = np.arange(p.boxes) * n // max(p.boxes, 1)
    corners = np.c_[batch, start, start + extent]
    boxes = corners = corners.round() if p.whole_pixels else corners
    if p.op == "roi_align_rotated":
        boxes = np.c_[batch, start + extent / 2, extent, rng.uniform(-np.pi, np.pi, p.boxes)]
    elif p.op == "crop_and_resize":
        # Peers differ by an ulp on whether a sample at exactly 1 is on the map.
        boxes = np.c_[batch, corners[:, 1:] / np.tile(image, 2) * 0.999]
    maps = [noise(shape, p.dtype, p.layout, p.seed) for shape in p.map_shapes]
    grad = noise(p.result_shape, p.result_dtype, p.result_layout, p.seed + 1) if p.backward else None
    return Arrays(maps, boxes.astype("float64" if p.dtype == "float64" else "float32"), corners, grad)
