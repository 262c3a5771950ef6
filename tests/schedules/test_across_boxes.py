"""Boxes in lanes store no plan. They must give what a stored plan gives."""

import numpy as np
import pytest

import roicomp as rc
from tests.support import (
    OPS,
    assert_close,
    assert_matches_interpreter,
    interpreted,
    random_corners,
    random_map,
)

SIZE = (1, 2)
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("crop_nearest", "corner_max", "ps_align")]


@pytest.mark.parametrize("name", ["crop", "align_fixed", "ps_pool", *SLOW])
def test_boxes_on_and_off_the_map(rng, name):
    op = OPS[name]
    shape, f = op.shape(2, 3, 7, 11, SIZE), op.bind(SIZE, padded=True)
    special = [[0, np.nan, 1, 4, 5], [-1, 1, 1, 4, 5], [1, 20, 1, 30, 5], [0, 2, 3, 40, 5], [0, 7, 6, 2, 1]]
    x, boxes = random_map(rng, shape), op.boxes(np.r_[random_corners(rng, 30, shape), special], shape)
    lowered = rc.jit(f).lower(x, boxes)
    assert "computed=true" in str(lowered.schedule)
    assert_close(lowered.compile()(x, boxes), interpreted(f, x, boxes))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("ps_pool", (19, 1)), ("ps_align", (1, 21))])
def test_one_channel_on_a_line_of_bins(rng, name, size):
    op = OPS[name]
    shape, f = op.shape(2, 1, 7, 11, size), op.bind(size)
    x, boxes = random_map(rng, shape), op.boxes(random_corners(rng, 30, shape), shape)
    lowered = rc.jit(f).lower(x, boxes)
    assert "computed=true" in str(lowered.schedule)
    assert_close(lowered.compile()(x, boxes), interpreted(f, x, boxes))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "channels"), [("align_fixed", 150), ("ps_pool", 21)])
def test_channel_counts_that_take_wider_tiles(rng, name, channels):
    op = OPS[name]
    shape = op.shape(2, channels, 7, 11, (2, 3))
    arrays = random_map(rng, shape), op.boxes(random_corners(rng, 60, shape), shape)
    assert_matches_interpreter(rng, op.bind((2, 3)), arrays, [0])
