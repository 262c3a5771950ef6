"""The channels-last recipe shapes its loops by where the arrays lie. Its results must not depend on that."""

from dataclasses import replace

import numpy as np
import pytest

import roicomp as rc
from roicomp.passes.memory.stream import Stream
from tests.support import assert_close, noise, random_corners

UNTOUCHED = 7.0


def placed(values, offset):
    """A channels-last copy that starts so many elements into a cache line, and the memory around it."""
    n, c, h, w = values.shape
    memory = np.full(values.size + 64, UNTOUCHED, values.dtype)
    start = -memory.ctypes.data % 64 // values.itemsize + 16 + offset
    copy = memory[start : start + values.size].reshape(n, h, w, c).transpose(0, 3, 1, 2)
    copy[...] = values
    return copy, [memory[:start], memory[start + values.size :]]


@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(64, "float32"), (67, "float32"), (75, "float16"), pytest.param(40, "float64", marks=pytest.mark.slow)],
)
def test_any_alignment_gives_the_same_bits(rng, channels, dtype):
    def align(x, boxes):
        return rc.roi_align(
            x, boxes, (3, 2), sampling_ratio=2 if dtype == "float16" else 0, channels_last=True
        )

    values = noise(rng, (2, channels, 13, 11)).astype(dtype)
    boxes = random_corners(rng, 40, values.shape).astype(dtype)
    x, _ = placed(values, 0)
    default = rc.jit(align).lower(x, boxes).schedule
    assert "roi-sort-rows" in str(default) and ("roi-peel" in str(default)) == (dtype != "float16")
    streaming = [replace(each, megabytes=0) if isinstance(each, Stream) else each for each in default]
    kernel = rc.jit(align).lower(x, boxes, schedule=rc.Schedule().then(*streaming)).compile()
    expected = kernel(x, boxes)
    assert_close(expected, rc.interpret(align)(x, boxes))
    for maps_offset in (0, 1, 4, 12, 15):
        for result_offset in (0, 3, 4, 8):
            out, beside = placed(np.zeros_like(expected), result_offset)
            kernel(placed(values, maps_offset)[0], boxes, out=out)
            np.testing.assert_array_equal(out, expected)
            assert all((part == UNTOUCHED).all() for part in beside)


@pytest.mark.slow
def test_a_position_sensitive_gradient_of_a_few_boxes(rng):
    def gradient(x, boxes, cotangent):
        return rc.vjp(lambda x: rc.ps_roi_pool(x, boxes, (2, 3)), x)[1](cotangent)[0]

    x, _ = placed(noise(rng, (2, 6 * 37, 13, 11)), 0)
    arrays = x, random_corners(rng, 5, x.shape).astype("float32"), noise(rng, (5, 37, 2, 3))
    assert '"i","j","c_i"' in str(rc.jit(gradient).lower(*arrays).schedule)
    assert_close(rc.jit(gradient)(*arrays), rc.interpret(gradient)(*arrays))
