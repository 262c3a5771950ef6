"""Loops over taps have a version for a few counts, to which the others are rounded up."""

from itertools import product

import numpy as np
import pytest

import roicomp as rc
from tests.support import assert_close, noise

BINS = 3


def boxes_of_every_shape():
    """From half a pixel to eight for each bin, along each axis."""
    sides = BINS * np.r_[0.5, 1:9]
    return np.float32([[0, 1.3, 2.6, 1.3 + w, 2.6 + h] for w, h in product(sides, sides)])


def align(x, boxes):
    return rc.roi_align(x, boxes, BINS)


def pool(x, boxes):
    return rc.roi_pool(x, boxes, BINS)


def gradient(x, boxes):
    y, pull = rc.vjp(lambda x: align(x, boxes), x)
    return pull(y)[0]


@pytest.mark.parametrize(
    ("f", "long_tables"), [(align, True), (pool, True), pytest.param(gradient, False, marks=pytest.mark.slow)]
)
def test_every_pair_of_counts_matches_the_interpreter(f, long_tables, rng):
    x, boxes = noise(rng, (1, 16, 30, 30)).astype("float32"), boxes_of_every_shape()
    lowered = rc.jit(f).lower(x, boxes)
    assert "roi-unroll" in str(lowered.schedule)
    assert ("short=6" in str(lowered.schedule)) == long_tables
    assert_close(rc.jit(f, schedule=lowered.schedule)(x, boxes), rc.interpret(f)(x, boxes))


def test_padding_reads_no_pixel_that_a_bin_does_not(rng):
    x, boxes = noise(rng, (1, 16, 30, 30)).astype("float32"), boxes_of_every_shape()
    x[0, :, 9, 11] = np.nan
    schedule = rc.jit(align).lower(x, boxes).schedule
    found = rc.jit(align, schedule=schedule)(x, boxes)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(rc.interpret(align)(x, boxes)))


def test_a_loop_in_two_parts_takes_each_tap_once(rng):
    x, boxes = noise(rng, (1, 2, 30, 30)).astype("float32"), boxes_of_every_shape()
    schedule = rc.Schedule().unroll("i", factor=3).unroll("i", "j", at="q")
    assert_close(rc.jit(align, schedule=schedule)(x, boxes), rc.interpret(align)(x, boxes))


def test_a_table_needs_a_tap():
    lowered = rc.jit(align).lower(rc.Spec((1, 16, 30, 30)), rc.Spec((9, 5)), schedule=rc.Schedule())
    with pytest.raises(rc.ScheduleError, match="short must be from 1 to 6"):
        rc.parse(lowered.as_text("roi"), schedule=rc.Schedule.parse("roi-to-loops{short=0}")).as_text("loops")
