"""Every gradient is the derivative of our own forward. Checked in float64, with no other oracle."""

import numpy as np
import pytest

import roicomp as rc
from tests.support import (
    BOX_OPS,
    OPS,
    SIZE,
    SPATIAL_OPS,
    BoxOp,
    assert_close,
    gradient,
    noise,
    random_corners,
)

UNALIGNED_FIXED = BoxOp("align_unaligned_fixed", lambda *args: rc.roi_align(*args, 2))
UNALIGNED_CLOCKWISE = BoxOp(
    "rotated_unaligned_clockwise",
    lambda *args: rc.roi_align_rotated(*args, 2, False, clockwise=True),
    "rotated",
)
WITH_BOX_GRADIENT = [*(op for op in BOX_OPS if op.box_gradient), UNALIGNED_CLOCKWISE]


def problem(rng, op, corners=None, scale=0.7, **box_options):
    shape = op.shape(2, 3, 9, 17)
    corners = random_corners(rng, 12, shape) if corners is None else corners
    boxes = op.boxes(corners, shape, scale, "float64", **box_options)
    return (
        op.bind(scale=scale),
        noise(rng, shape, "float64"),
        boxes,
        noise(rng, (len(boxes), 3, *SIZE), "float64"),
    )


def assert_matches_central_difference(run, rng, f, arrays, cotangent, argnum):
    step = 1e-6 * rng.standard_normal(arrays[argnum].shape)
    ahead, behind = ([*arrays[:argnum], arrays[argnum] + s, *arrays[argnum + 1 :]] for s in (step, -step))
    change = np.vdot(run(f, *ahead) - run(f, *behind), cotangent) / 2
    assert np.vdot(gradient(run, f, arrays, cotangent, argnum), step) == pytest.approx(change, rel=1e-6)


def assert_boxes_match_difference_to_the_right(run, f, x, boxes, cotangent):
    """Boxes are independent, so one call moves a column of all of them."""
    step, y = 1e-8, run(f, x, boxes)
    expected = np.zeros_like(boxes)
    for column in range(1, boxes.shape[1]):
        moved = boxes + step * np.eye(boxes.shape[1])[column]
        expected[:, column] = ((run(f, x, moved) - y) * cotangent).sum((1, 2, 3)) / step
    np.testing.assert_allclose(gradient(run, f, (x, boxes), cotangent, 1), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in BOX_OPS if op.linear], ids=str)
def test_adjoint_identity(run, rng, op):
    f, x, boxes, cotangent = problem(rng, op)
    linear_part = run(f, x, boxes) - run(f, 0 * x, boxes)  # without a crop's fill
    dx = gradient(run, f, (x, boxes), cotangent)
    assert np.vdot(x, dx) == pytest.approx(np.vdot(linear_part, cotangent), rel=1e-11)


@pytest.mark.parametrize("op", [op for op in BOX_OPS if not op.linear], ids=str)
def test_gradient_of_a_maximum(run, rng, op):
    f, x, boxes, cotangent = problem(rng, op)
    assert_matches_central_difference(run, rng, f, (x, boxes), cotangent, 0)


@pytest.mark.slow
@pytest.mark.parametrize("op", WITH_BOX_GRADIENT, ids=str)
def test_box_gradient(run, rng, op):
    corners = random_corners(rng, 30, (2, 3, 9, 17))
    corners[:3, 3:] = corners[:3, 1:3] + [[0.4, 3.3], [2.7, -1.6], [0.7, 0.6]]  # thin, inverted, small
    assert_boxes_match_difference_to_the_right(run, *problem(rng, op, corners))


@pytest.mark.parametrize(
    ("op", "corners"),
    [
        (UNALIGNED_FIXED, [[0, 2.5, 1.3, 3.5, 4.6], [1, 2.3, 3.5, 6.4, 4.5]]),
        (
            OPS["align_fixed"],
            [[0, -0.5, -0.5, 11.5, 7.5], [1, 5.5, 1.5, 17.5, 9.5], [0, 13.5, 7.5, 1.5, -0.5]],
        ),
        (UNALIGNED_CLOCKWISE, [[0, -1, -1, 11, 7], [1, 5, 1, 17, 9], [1, 5, 1, 6, 2]]),
        (OPS["precise"], [[0, 0, 0, 6, 4], [1, -1, 5, 17, 9]]),
        (OPS["crop"], [[0, 0, 0, 8, 4], [1, 12, 6, 2, 1]]),
    ],
    ids=["extent_of_one", "align", "rotated", "precise", "crop"],
)
def test_box_gradient_at_a_kink_is_the_slope_to_the_right(run, rng, op, corners):
    assert_boxes_match_difference_to_the_right(run, *problem(rng, op, corners, scale=1.0, angle=0))


@pytest.mark.parametrize("argnum", [0, 1], ids=["input", "temperature"])
@pytest.mark.parametrize("name", [*SPATIAL_OPS, "no_softmax"])
def test_spatial_gradient(run, rng, name, argnum):
    f = SPATIAL_OPS.get(name, lambda x, t: rc.spatial_soft_argmax(x, t, softmax=False))
    arrays = noise(rng, (2, 3, 5, 7), "float64"), rng.uniform(0.5, 2, 3)
    cotangent = noise(rng, run(f, *arrays).shape, "float64")
    assert_matches_central_difference(run, rng, f, arrays, cotangent, argnum)


def test_roi_align_backward_is_the_gradient(run, rng):
    f, x, boxes, cotangent = problem(rng, OPS["align_fixed"])
    dx = run(lambda g, boxes: rc.roi_align_backward(g, boxes, x.shape, 0.7, 2, True), cotangent, boxes)
    assert_close(dx, gradient(run, f, (x, boxes), cotangent))


@pytest.mark.parametrize("op", [op for op in BOX_OPS if not op.box_gradient], ids=str)
def test_a_box_gradient_that_does_not_exist_is_an_error(run, rng, op):
    f, x, boxes, cotangent = problem(rng, op)
    with pytest.raises(rc.GradientError):
        gradient(run, f, (x, boxes), cotangent, 1)
