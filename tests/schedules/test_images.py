"""The recipes whose vectors go down the columns: warps that are not turned, and crops with two taps."""

from functools import partial

import numpy as np
import pytest

import roicomp as rc
from tests.ops.test_image_kernels import assert_matches, image_of, views_of

ZOOMS = [3.137, 1.013, 0.617, 0.293, 0.139, 0.047, -0.911]
"""So that a vector's pixels span each size of window, and more than any. The last is a mirror."""
FAR_OUT = 0.05
"""Levels of 255. A thousand pixels into a box, float32 places a tap only to within 0.0001."""


def axis_aligned(height, width, size):
    """Matrices that put the image's middle near the result's. One is turned, so that both versions run."""
    matrices = [
        [[zoom, 0, (size[1] - zoom * width) / 2 + 0.3], [0, abs(zoom), (size[0] - abs(zoom) * height) / 2]]
        for zoom in ZOOMS
    ]
    return np.float32([*matrices, [[1, 0.113, 0], [0, 1, 0]], [[1, 0, size[1] - width], [0, 1, 0]]])


def boxes_at_every_scale(height, width, size):
    """They start at the image's left edge or end at its right one, and some reach beyond the other."""
    sides = size[1] / np.abs(ZOOMS)[:, None]
    return np.float32(
        [*([0, 1.5, 0, height] + sides * [0, 0, 1, 0]), *([width, -3, width, 9] - sides * [1, 0, 0, 0])]
    )


def test_warps_that_are_not_turned():
    image, size = image_of((21, 300, 3)), (35, 53)
    assert_matches(partial(rc.warp, output_size=size), image, axis_aligned(21, 300, size))


@pytest.mark.slow
def test_warps_of_any_view_that_are_not_turned():
    for image in views_of(image_of((21, 300, 3))):
        for size in [(35, 53), (3, 290)]:
            assert_matches(partial(rc.warp, output_size=size), image, axis_aligned(*image.shape[:2], size))


KINDS = [
    ((21, 300), "uint8", {"filter": "nearest"}),
    ((21, 300, 2), "uint16", {"fill": (7, 9)}),
    ((3, 21, 300), "float16", {"layout": "CHW", "dtype": "float32"}),
    ((21, 300, 3), "float32", {"fill": np.nan}),
    ((21, 300), "float64", {}),
]


@pytest.mark.slow
@pytest.mark.parametrize("border", ["constant", "reflect"])
@pytest.mark.parametrize(
    ("shape", "dtype", "options"), [*KINDS, ((21, 300), "float32", {"filter": "bicubic"})]
)
def test_warps_of_other_kinds_that_are_not_turned(shape, dtype, options, border):
    f = partial(rc.warp, output_size=(35, 53), border=border, **options)
    assert_matches(f, image_of(shape, dtype), axis_aligned(21, 300, (35, 53)))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dtype", "options"), [*KINDS, ((21, 300, 7), "uint8", {})])
def test_crops_at_every_scale(shape, dtype, options):
    f = partial(rc.resized_crop, output_size=(35, 53), antialias=False, **options)
    assert_matches(f, image_of(shape, dtype), boxes_at_every_scale(21, 300, (35, 53)), tolerance=FAR_OUT)


@pytest.mark.parametrize(
    ("f", "rows"),
    [(rc.warp, axis_aligned), (partial(rc.resized_crop, antialias=False), boxes_at_every_scale)],
)
def test_a_nan_reaches_only_the_bins_that_tap_it(f, rows):
    """A window holds many pixels that no lane picks. The view's strides are known only at run time."""
    image = image_of((21, 300, 3), "float32")[:, ::-1, ::-1]
    image[5::7, 3::37] = np.nan
    assert_matches(lambda x, y: f(x, y, (35, 53)), image, rows(21, 300, (35, 53)), tolerance=FAR_OUT)
