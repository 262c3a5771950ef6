"""Generators and comparisons that the tests share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from filecheck.finput import FInput
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options
from filecheck.parser import Parser

import roicomp as rc
from roicomp.runtime.arrays import numpy_dtype

SIZE = (2, 3)
"""The output size of most tests: each new one costs a compile."""


def interpreted(f, *arrays):
    return rc.interpret(f)(*arrays)


def compiled(f, *arrays):
    return f(*arrays)


def gradient(run, f, arrays, cotangent, argnum=0):
    """The gradient of vdot(f(*arrays), cotangent) for one argument."""

    def pull_back(cotangent, *arrays):
        _, pull = rc.vjp(f, *arrays, argnums=(argnum,))
        return pull(cotangent)[0]

    # As one graph, since an eager vjp would compile a forward kernel too.
    return run(rc.jit(pull_back), cotangent, *arrays)


def with_gradients(f):
    """A function of (cotangent, *arrays) that gives f's result, then the gradient of each array."""

    def both(cotangent, *arrays):
        y, pull = rc.vjp(f, *arrays, argnums=tuple(range(len(arrays))))
        return y, *pull(cotangent)

    return rc.jit(both)


@dataclass(frozen=True)
class BoxOp:
    """One box op with its options, behind a signature that all of them share."""

    name: str
    call: Callable
    """(x, boxes, size, scale, **options)"""
    box_format: str = "corners"
    linear: bool = True
    box_gradient: bool = True
    position_sensitive: bool = False

    def __str__(self):
        return self.name

    def bind(self, size=SIZE, scale=1.0, **options):
        return lambda x, boxes: self.call(x, boxes, size, scale, **options)

    def shape(self, images, channels, height, width, size=SIZE):
        """Of a map that gives `channels` output channels."""
        return images, channels * (size[0] * size[1] if self.position_sensitive else 1), height, width

    def boxes(self, corners, shape, scale=1.0, dtype="float32", angle=None):
        """The op's boxes, from rows of (batch, x1, y1, x2, y2) in the pixels of a map of `shape`."""
        batch, start, end = np.split(np.reshape(corners, (-1, 5)).astype(float), [1, 3], axis=1)
        if self.box_format == "rotated":
            angles = 0.9 * np.arange(1, len(batch) + 1) if angle is None else np.full(len(batch), angle)
            return np.c_[batch, (start + end) / 2 / scale, (end - start) / scale, angles].astype(dtype)
        if self.box_format == "normalized":
            scale = np.maximum([shape[3] - 1, shape[2] - 1], 1)
        return np.c_[batch, start / scale, end / scale].astype(dtype)


def _with(function, **fixed):
    return lambda *args, **options: function(*args, **fixed, **options)


def _crop(**fixed):
    return lambda x, boxes, size, scale, **options: rc.crop_and_resize(x, boxes, size, **fixed, **options)


def _two_levels(x, boxes, size, scale, **options):
    """Boxes of 8 pixels and more are read at half their coordinates."""
    scales = [scale, scale / 2]
    return rc.multiscale_roi_align(
        [x, x], boxes, size, scales, 2, canonical_scale=4, canonical_level=0, **options
    )


_MAX = {"linear": False, "box_gradient": False}
BOX_OPS = [
    BoxOp("align", rc.roi_align),
    BoxOp("align_fixed", _with(rc.roi_align, sampling_ratio=2, aligned=True)),
    BoxOp("max", _with(rc.roi_align, aligned=True, mode="max"), **_MAX),
    BoxOp("corner_max", _with(rc.roi_align, sampling_ratio=2, mode="corner_max"), **_MAX),
    BoxOp("rotated", rc.roi_align_rotated, "rotated"),
    BoxOp("multiscale", _two_levels),
    BoxOp("ps_align", rc.ps_roi_align, position_sensitive=True),
    BoxOp("pool", rc.roi_pool, **_MAX),
    BoxOp("ps_pool", rc.ps_roi_pool, box_gradient=False, position_sensitive=True),
    BoxOp("precise", rc.precise_roi_pool),
    BoxOp("crop", _crop(fill=0.5), "normalized"),
    BoxOp("crop_nearest", _crop(method="nearest"), "normalized", box_gradient=False),
]
OPS = {op.name: op for op in BOX_OPS}

SPATIAL_OPS = {
    "softmax": rc.spatial_softmax,
    "soft_argmax": rc.spatial_soft_argmax,
    "joint_yx_pixels": _with(rc.spatial_soft_argmax, joint=True, order="yx", normalized=False),
}


WINNERS_GRADIENT = """
func.func @main(%x: tensor<1x1x2x2xf32>, %boxes: tensor<1x4xf32>, %batch: tensor<1xi32>, %scale: tensor<f32>,
    %g: tensor<1x1x1x4xf32>, %winners: tensor<1x1x1x4xi32>) -> tensor<1x1x2x2xf32> {
  %dx = roi.pool %x boxes(%boxes) batch(%batch) scalars(%scale) cotangent(%g) saved(%winners)
      {size = array<i64: 1, 4>, padded = false, argmax = false, wrt = "maps"} : tensor<1x1x2x2xf32>
  func.return %dx : tensor<1x1x2x2xf32>
}
"""


def noise(rng, shape, dtype="float32"):
    return rng.standard_normal(shape).astype(numpy_dtype(dtype))


def random_map(rng, shape, dtype="float32"):
    """Noise in which neighbours differ: between equal ones, rounding alone would pick a maximum's winner."""
    odd = np.add.outer(np.arange(shape[-2]), np.arange(shape[-1])) % 2
    if dtype == "uint8":
        return (2 * rng.integers(0, 128, shape) + odd).astype(dtype)
    values = noise(rng, shape, dtype)
    if values.itemsize == 2:
        values = (values.view(np.uint16) & 0xFFFE | odd).astype(np.uint16).view(values.dtype)
    return values


def random_corners(rng, count, shape):
    """Rows of (batch, x1, y1, x2, y2), from one pixel to the whole map in size. Many cross its border."""
    extent = np.array([shape[3], shape[2]])
    centre = rng.uniform(-0.1, 1.1, (count, 2)) * extent
    size = (extent + 1) ** rng.uniform(0, 1, (count, 2))
    return np.c_[rng.integers(0, shape[0], count), centre - size / 2, centre + size / 2]


def attention_inputs(
    rng, shapes=((5, 7), (3, 4), (1, 2)), points=2, queries=5, heads=2, depth=3, dtype="float32"
):
    """For two images. `points` is one count, for locations of rank 6, or a list, for rank 5."""
    samples = (2, queries, heads, *((len(shapes), points) if isinstance(points, int) else (sum(points),)))
    real = "float64" if dtype == "float64" else "float32"
    value = random_map(rng, (2, sum(h * w for h, w in shapes), heads, depth), dtype)
    return value, list(shapes), rng.uniform(-0.3, 1.3, (*samples, 2)).astype(real), noise(rng, samples, real)


def in_layout(x, layout):
    """The same [N, C, H, W] values, laid out differently."""
    if layout == "channels_last":
        return x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    if layout == "strided":
        n, c, h, w = x.shape
        view = np.full((n, c + 1, h + 2, 3 * w), 99, x.dtype)[:, 1:, -2:0:-1, 1::3]
        view[...] = x
        return view
    return x.copy()


def assert_close(actual, expected, slack=1, scale=0):
    """Equal within one step of a 16-bit type and a sum's error, relative to the largest value or `scale`."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    step = {"float16": 2**-10, "bfloat16": 2**-7}.get(expected.dtype.name, 0)
    error = 1e-13 if expected.dtype == np.float64 else 1e-5
    subnormal_step = 2**-24 if expected.dtype == np.float16 else 0
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected).max(initial=scale, where=np.isfinite(expected))
    np.testing.assert_allclose(actual, expected, rtol=step, atol=slack * error * largest + subnormal_step)


def assert_matches_interpreter(rng, f, arrays, argnums=(), slack=1):
    """Compiled `f` and its gradients for `argnums` agree with the interpreter's, and modify no input."""
    before = [array.tobytes() for array in arrays]
    expected = interpreted(f, *arrays)
    assert_close(compiled(f, *arrays), expected, slack)
    cotangent = noise(rng, expected.shape, expected.dtype.name)
    for argnum in argnums:
        actual, expected = (gradient(run, f, arrays, cotangent, argnum) for run in (compiled, interpreted))
        if actual.ndim == 4:
            assert_close(actual, expected, slack)
        else:  # a box's or a temperature's gradient is a long sum of terms that mostly cancel
            assert_close(actual, expected, 10 * slack, scale=1)
    assert [array.tobytes() for array in arrays] == before


def assert_identical_for_any_thread_count(f, arrays, cotangent, argnums):
    original, seen = rc.get_num_threads(), set()
    try:
        for threads in (1, 2, 5, 2):
            rc.set_num_threads(threads)
            results = [f(*arrays), *(gradient(compiled, f, arrays, cotangent, argnum) for argnum in argnums)]
            seen.add(tuple(result.tobytes() for result in results))
    finally:
        rc.set_num_threads(original)
    assert len(seen) == 1


def passes_checks(path, text):
    """Whether the text satisfies the FileCheck lines of a file."""
    options = parse_argv_options(["filecheck", str(path)])
    return Matcher(options, FInput("-", text), Parser.from_opts(options)).run() == 0
