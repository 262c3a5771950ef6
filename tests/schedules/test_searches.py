"""`roi_pool`'s gradient in a graph has no saved argmax, and searches in a way that suits its channels."""

import numpy as np
import pytest

import roicomp as rc
from tests.support import assert_close, in_layout, interpreted, noise, random_corners

SIZE = (2, 3)


def pool_gradient(x, boxes, cotangent):
    return rc.vjp(lambda x: rc.roi_pool(x, boxes, SIZE, padded=True), x)[1](cotangent)[0]


@pytest.mark.parametrize(
    ("channels", "dtype", "layout", "count", "variant"),
    [
        (1, "float32", "contiguous", 40, "dense"),
        pytest.param(3, "float32", "contiguous", 40, "dense", marks=pytest.mark.slow),
        pytest.param(1, "float64", "strided", 40, "dense", marks=pytest.mark.slow),
        pytest.param(5, "float16", "channels_last", 40, "dense", marks=pytest.mark.slow),
        pytest.param(2, "float32", "contiguous", 1, "sparse", marks=pytest.mark.slow),
    ],
)
def test_the_first_maximum_or_nan_wins(rng, channels, dtype, layout, count, variant):
    x = rng.integers(0, 9, (2, channels, 39, 57)).astype(dtype)  # many ties
    x[rng.random(x.shape) < 0.01] = np.nan
    x[1, :, :20, :30] = -np.inf
    x[1, :, 8, 25] = np.inf
    special = [
        [0, np.nan, 1, 4, 5],
        [1, 70, 1, 80, 5],
        [1, 0, 0, 28, 18],
        [0, 3, 3, 3, 3],
        [1, 20, 5, 29, 12],
    ]
    boxes = np.r_[random_corners(rng, count, x.shape), np.array(special)[: count - 1]].astype("float32")
    arrays = in_layout(x, layout), boxes, noise(rng, (len(boxes), channels, *SIZE), dtype)
    lowered = rc.jit(pool_gradient).lower(*arrays)
    assert lowered.variant == variant
    assert_close(rc.jit(pool_gradient)(*arrays), interpreted(pool_gradient, *arrays))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [2, 19])
def test_crowded_maps_are_summed_in_float64(rng, channels):
    x = noise(rng, (1, channels, 2, 3))
    boxes = np.tile(np.float32([[0, 0, 0, 2, 1], [0, 1, 0, 1, 1]]), (200, 1))
    arrays = x, boxes, noise(rng, (len(boxes), channels, *SIZE))
    lowered = rc.jit(pool_gradient).lower(*arrays)
    assert lowered.variant == "crowded" and "roi-widen-sums" in str(lowered.schedule)
    assert_close(lowered.compile()(*arrays), interpreted(pool_gradient, *arrays))
