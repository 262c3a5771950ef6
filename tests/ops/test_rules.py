"""The rules that every box op follows for odd boxes, bad rows and odd pixels."""

from dataclasses import dataclass

import numpy as np
import pytest

import roicomp as rc
from tests.support import (
    BOX_OPS,
    SIZE,
    BoxOp,
    assert_close,
    assert_identical_for_any_thread_count,
    assert_matches_interpreter,
    gradient,
    noise,
    random_corners,
    random_map,
)


@dataclass
class Case:
    """Every test here uses the same few kernels, so `padded` is always on."""

    op: BoxOp
    channels: int
    rng: np.random.Generator

    def __post_init__(self):
        self.f = self.op.bind(padded=True)
        self.argnums = [0, 1] if self.op.box_gradient else [0]
        self.x = self.map(2, 9, 17)

    def map(self, images, height, width):
        return random_map(self.rng, self.op.shape(images, self.channels, height, width))

    def boxes(self, corners, **options):
        return self.op.boxes(corners, self.x.shape, **options)

    def random_boxes(self, count):
        return self.boxes(random_corners(self.rng, count, self.x.shape))

    def cotangent(self, boxes):
        return noise(self.rng, (len(boxes), self.channels, *SIZE))

    def results(self, run, boxes, cotangent):
        """The result, the map's gradient and, if the op has one, the boxes' gradient."""
        gradients = [gradient(run, self.f, (self.x, boxes), cotangent, argnum) for argnum in self.argnums]
        return run(self.f, self.x, boxes), *gradients


def pytest_generate_tests(metafunc):
    """Few and many channels get different schedules. Without --exhaustive, ops after the first take turns."""
    exhaustive = metafunc.config.getoption("--exhaustive")
    cases = [
        (op, channels)
        for i, op in enumerate(BOX_OPS)
        for j, channels in enumerate((3, 19))
        if exhaustive or i == 0 or i % 2 == j
    ]
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", cases, ids=lambda p: f"{p[0]}-{p[1]}", indirect=True)


@pytest.fixture
def case(request, rng):
    return Case(*request.param, rng)


def assert_rows_are_left_out(run, case, boxes, rows, value):
    """`rows` give `value`, in the result and the box gradient, and change nothing else."""
    cotangent = case.cotangent(boxes)
    cotangent[rows] = np.nan
    y, dx, *dboxes = case.results(run, boxes, cotangent)
    other_y, other_dx, *other_dboxes = case.results(run, boxes[~rows], cotangent[~rows])
    np.testing.assert_array_equal(y[rows], value)
    assert_close(y[~rows], other_y)
    assert_close(dx, other_dx)
    assert np.isfinite(dx).all()
    for actual, expected in zip(dboxes, other_dboxes):
        np.testing.assert_array_equal(actual[rows, 1:], value)
        np.testing.assert_array_equal(actual[:, 0], 0)
        assert_close(actual[~rows], expected, slack=10)


@pytest.mark.slow
def test_a_box_that_is_not_finite_gives_nan_and_harms_no_other(run, case):
    boxes = case.random_boxes(26)
    rows = np.zeros(len(boxes), bool)
    wild = [(column, v) for column in range(1, boxes.shape[1]) for v in (np.nan, np.inf, -np.inf, 2.0**24)]
    for row, (column, value) in enumerate(wild, start=2):
        boxes[row, column], rows[row] = value, True
    assert_rows_are_left_out(run, case, boxes, rows, np.nan)


def test_padded_rows_give_zeros_and_do_not_end_the_list(run, case):
    boxes = case.random_boxes(7)
    boxes[[0, 3, 4], 0] = -1
    boxes[3, 1:] = np.nan
    assert_rows_are_left_out(run, case, boxes, boxes[:, 0] == -1, 0)


@pytest.mark.parametrize("index", [2, -2, 0.5, np.nan, np.inf])
def test_a_bad_batch_index_is_an_error_that_names_the_row(run, case, index):
    boxes = case.random_boxes(15)
    boxes[13, 0] = index
    with pytest.raises(rc.ArgumentError, match=r"\b13\b"):
        run(case.f, case.x, boxes)


@pytest.mark.slow
def test_no_boxes(run, case):
    boxes = case.random_boxes(0)
    y, dx, *dboxes = case.results(run, boxes, case.cotangent(boxes))
    assert y.shape == (0, case.channels, *SIZE)
    np.testing.assert_array_equal(dx, np.zeros_like(case.x), strict=True)
    assert all(dbox.shape == boxes.shape for dbox in dboxes)


def test_a_box_off_the_map_reads_no_pixel(run, case):
    case.x[...] = np.nan
    boxes = case.boxes([[0, -90, 1, -85, 4], [1, 2, 70, 6, 75], [1, 80, 80, 99, 99], [0, 2, -70, 5, -66]])
    y, *gradients = case.results(run, boxes, case.cotangent(boxes))
    np.testing.assert_array_equal(y, 0.5 if case.op.name == "crop" else 0)
    assert not any(result.any() for result in gradients)


def test_nan_outside_the_footprint_has_no_effect(run, case):
    boxes = case.boxes([[1, 3.3, 3.2, 6.4, 5.6]], angle=0.1)
    expected = run(case.f, case.x, boxes)
    masked = np.full_like(case.x, np.nan)
    masked[1, :, 2:7, 2:8] = case.x[1, :, 2:7, 2:8]
    np.testing.assert_array_equal(run(case.f, masked, boxes), expected)
    assert np.isfinite(expected).all()


def test_compiled_nan_pixels_reach_the_same_bins(case):
    case.x[case.rng.random(case.x.shape) < 0.03] = np.nan
    corners = random_corners(case.rng, 40, case.x.shape)
    corners[::2] = corners[::2].round()  # samples exactly on pixels have taps of zero weight
    assert_matches_interpreter(case.rng, case.f, (case.x, case.boxes(corners)))


def test_compiled_empty_and_inverted_boxes(case):
    sizes = [0, -0.6, -7.3, 5.2]
    corners = [[1, 8.2, 4.4, 8.2 + width, 4.4 + height] for width in sizes for height in sizes]
    boxes = case.boxes(corners)
    assert_matches_interpreter(case.rng, case.f, (case.x, boxes), case.argnums)
    assert np.isfinite(case.f(case.x, boxes)).all()


def test_compiled_samples_on_pixels_and_borders(case):
    """Quarter-pixel boxes put samples exactly on -1, 0, L-1 and L, and on every kink between."""
    start = case.rng.integers(-12, 4 * np.array([18, 10]), (80, 2)) / 4
    extent = case.rng.integers(1, 5, (80, 2)) * np.array([3, 2])
    extent[:10] = 1
    boxes = case.boxes(np.c_[np.arange(80) % 2, start, start + extent], angle=0)
    assert_matches_interpreter(case.rng, case.f, (case.x, boxes), case.argnums)


@pytest.mark.parametrize(
    "corners", [(-3e5, -2e5, 4e5, 1e5), (2.5, -1e5, 9.5, 3e5), (-500.3, -300.1, 6.2, 4.7)]
)
def test_compiled_huge_boxes(case, corners):
    x = np.abs(case.x) + 1
    assert_matches_interpreter(case.rng, case.f, (x, case.boxes([0, *corners])), [0])


def test_a_map_with_no_pixels_is_an_error(run, case):
    with pytest.raises(rc.ArgumentError, match="1 or more"):
        run(case.f, case.map(2, 0, 5), case.random_boxes(3))


def test_compiled_map_of_one_pixel(case):
    case.x = case.map(1, 1, 1)
    boxes = case.boxes([[0, -1, -1, 2, 2], [0, 0, 0, 0.5, 0.5]])
    assert_matches_interpreter(case.rng, case.f, (case.x, boxes), [0])


def test_compiled_results_are_identical_for_any_thread_count(case):
    case.x = case.map(2, 40, 56)
    boxes = case.random_boxes(1500)
    assert_identical_for_any_thread_count(case.f, (case.x, boxes), case.cotangent(boxes), case.argnums)
