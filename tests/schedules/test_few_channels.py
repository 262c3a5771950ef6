"""Box ops on few channels take the recipe of a resize, where bins are wide or channels interleaved."""

import numpy as np
import pytest

import roicomp as rc
from tests.support import OPS, assert_close, interpreted, random_corners, random_map

SLOW = [("precise", 1, "float64", False), ("align", 4, "uint8", True), ("crop", 3, "float16", True)]


@pytest.mark.parametrize(
    ("name", "channels", "dtype", "interleaved"),
    [("align", 3, "float32", False), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)],
)
def test_boxes_on_and_off_maps_of_any_width(rng, name, channels, dtype, interleaved):
    op = OPS[name]
    f = op.bind((19, 50), padded=True)
    spec = rc.Spec((None, channels, None, None), dtype, "channels_last" if interleaved else "contiguous")
    lowered = rc.jit(f).lower(spec, rc.Spec((None, 5)))
    assert "roi-separate-transposed" in str(lowered.schedule)
    kernel = lowered.compile()
    special = [
        [0, np.nan, 1, 4, 5],
        [-1, 1, 1, 4, 5],
        [1, 400, 1, 430, 5],
        [0, -9, -9, 400, 99],
        [0, 7, 6, 2, 1],
    ]
    for height, width in [(1, 1), (9, 5), (70, 301)]:
        shape = (2, channels, height, width)
        x = (40 * abs(random_map(rng, shape))).astype(dtype)
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) if interleaved else x
        boxes = op.boxes(np.r_[random_corners(rng, 3, shape), special], shape)
        assert_close(kernel(x, boxes), interpreted(f, x, boxes))
