"""Box ops from outside the package, whose geometries do what no built-in one does."""

from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose
from xdsl.irdl import irdl_op_definition

import roicomp as rc
from roicomp import extend
from tests.support import assert_close, compiled, gradient, interpreted, noise, with_gradients

PLAIN = rc.Schedule().fuse()


def define(geometry, columns=4, size=2):
    @irdl_op_definition
    class CustomOp(extend.BoxOp):
        name = "test.custom"
        BOX_COLUMNS: ClassVar[int] = columns

    extend.geometry_of(CustomOp)(geometry)
    return lambda x, boxes: extend.apply_box_op(CustomOp, x, boxes, size, 0.5)


def plainly(f, *arrays):
    return rc.jit(f, schedule=PLAIN)(*arrays)


class Centres(extend.Separable):
    def position(self, span, p):
        return span.start + (span.end - span.start) * (p.to(span.start.type) + 0.5) / span.bins

    def along(self, span, p, u):
        return extend.Sample(1, extend.linear_taps(self.position(span, p), span.size))


class RowsFirst(Centres):
    def scaled(self, box, scalar):
        return super().scaled([box[1], box[0], box[3], box[2]], scalar)


class Squared(Centres):
    """Every column moves both axes."""

    def scaled(self, box, scalar):
        x1, y1, x2, y2 = super().scaled(box, scalar)
        side = extend.maximum(x2 - x1, y2 - y1).to(scalar.type)
        return [x1, y1, x1 + side, y1 + side]


class Shifted(Centres):
    """Columns 4 and 5 move the samples along the rows and the columns. Column 6 does nothing."""

    def position(self, span, p):
        return super().position(span, p) + span.extra[span.axis]


@pytest.mark.parametrize(
    ("geometry", "columns", "run"), [(RowsFirst, 4, plainly), (Squared, 4, compiled), (Shifted, 7, compiled)]
)
def test_box_gradients_follow_any_use_of_the_columns(rng, geometry, columns, run):
    f = define(geometry, columns)
    x, cotangent = noise(rng, (1, 3, 9, 11), "float64"), noise(rng, (2, 3, 2, 2), "float64")
    boxes = np.array([[1.3, 2.1, 12.2, 9.4, 0.7, -0.9, 5], [4.4, 0.6, 9.1, 13.3, -1.2, 2.2, 6]])[:, :columns]

    def slope(step):
        change = plainly(f, x, boxes + step) - plainly(f, x, boxes - step)
        return (change * cotangent).sum((1, 2, 3)) / 2e-6

    expected = np.transpose([slope(step) for step in 1e-6 * np.eye(columns)])
    assert np.abs(expected[:, :6]).max(0).min() > 1e-3
    assert_allclose(gradient(run, f, (x, boxes), cotangent, 1), expected, atol=1e-7)


def test_further_columns_reach_each_axis():
    x = np.add.outer(100 * np.arange(9.0), np.arange(11))[None, None]
    assert_allclose(plainly(define(Shifted, 6, size=1), x, np.array([[2.0, 4, 6, 8, 2, 6]])), [[[[405]]]])


def test_a_separable_geometry_needs_corners():
    with pytest.raises(rc.IRError, match="x1, y1, x2 and y2 first, got 2"):
        define(Centres, 2)(np.ones((1, 1, 4, 4)), np.ones((1, 2)))


@pytest.mark.parametrize(("weight", "factor"), [(None, 1), (0.5, 0.25)])
def test_constant_weights_count_once_and_have_no_slope(weight, factor):
    class Runs(extend.Separable):
        def along(self, span, p, u):
            return extend.Sample(p + 1, [(span.start.to(extend.INDEX) + u, weight)])

    f, arrays = define(Runs), (np.ones((1, 1, 6, 6)), np.array([[2.5, 2.5, 8, 8]]))
    y = plainly(f, *arrays)
    assert_allclose(y, factor * np.array([[[[1, 2], [2, 4]]]]))
    assert not gradient(compiled, f, arrays, y, 1).any()


class Greatest(Centres):
    def combiner(self):
        return "max"

    def along(self, span, p, u):
        return extend.Sample(2, extend.linear_taps(self.position(span, p) + u.to(span.start.type), span.size))


def test_a_maximum_has_a_gradient_for_its_map(rng):
    f, boxes = define(Greatest), np.array([[1.3, 2.1, 12.2, 9.4]])
    x, step = noise(rng, (2, 1, 3, 9, 11), "float64")
    cotangent = noise(rng, (1, 3, 2, 2), "float64")
    change = plainly(f, x + 1e-7 * step, boxes) - plainly(f, x, boxes)
    slopes = gradient(plainly, f, (x, boxes), cotangent)
    assert np.vdot(slopes, step) == pytest.approx(np.vdot(change, cotangent) / 1e-7, rel=1e-5)


@pytest.mark.parametrize("run", [compiled, interpreted])
def test_a_maximum_refuses_a_box_gradient_and_a_second_derivative(run):
    f, x, boxes, y = define(Greatest), np.ones((1, 1, 4, 4)), np.ones((1, 4)), np.ones((1, 1, 2, 2))
    with pytest.raises(rc.GradientError, match="a gradient for its boxes"):
        gradient(run, f, (x, boxes), y, 1)
    with pytest.raises(rc.GradientError, match="second derivative"):
        gradient(run, rc.grad(lambda x: (f(x, boxes) * f(x, boxes)).sum()), (x,), x)


@pytest.mark.parametrize("outside", [False, True], ids=["weighted", "outside"])
def test_a_maximum_of_lone_taps(outside):
    """Bin p has p + 1 samples along each axis. Either they weigh a half, or the second is outside."""

    class Runs(Greatest):
        def along(self, span, p, u):
            return extend.Sample(p + 1, [(u, None)], u < 1) if outside else extend.Sample(p + 1, [(u, 0.5)])

    y = plainly(define(Runs), np.full((1, 1, 4, 4), -8.0), np.ones((1, 4)))
    assert_allclose(y[0, 0], [[-8, 0], [0, 0]] if outside else -2)


@pytest.mark.parametrize("run", [plainly, compiled])
def test_the_first_sample_wins_a_tie_wherever_its_pixel_lies(run):
    class Backwards(Greatest):
        def along(self, span, p, u):
            return extend.Sample(8, [(span.size - 1 - u, None)])

    arrays = np.ones((1, 1, 8, 9), "float32"), np.ones((1, 4), "float32")
    slopes = gradient(run, define(Backwards, size=1), arrays, np.ones((1, 1, 1, 1), "float32"))
    assert np.argwhere(slopes[0, 0]).tolist() == [[7, 8]]


@pytest.mark.parametrize(("computed", "own_taps"), [("false", False), ("true", False), ("false", True)])
def test_a_bin_is_filled_only_if_all_of_its_samples_are_outside(computed, own_taps):
    class Filled(extend.Separable):
        per_bin = own_taps

        def fill(self, scalar):
            return 7.0

        def along(self, span, p, u):
            return extend.Sample(2, [(u, 1.0)], (u > 0) & (p < 1))

    schedule = rc.Schedule.parse(f"roi-to-loops{{computed={computed}}}")
    y = rc.jit(define(Filled), schedule=schedule)(np.full((1, 1, 4, 4), -8.0), np.ones((1, 4)))
    assert_allclose(y[0, 0], [[-8, 7], [7, 7]])


PROBE = extend.SamplingDef(
    "test.probe",
    (extend.Integer("column", 0, 3),),
    operands=(extend.Operand("shift", ("K", "G")), extend.Operand("gain", ())),
    channels="group",
)
"""Reads one column, at a height that each box and group of channels shifts from the box's top."""


@extend.geometry_of(PROBE)
class Probe(extend.Points):
    def at(self, box, sizes, bin, sample):
        rows, x = extend.linear_taps(box[1] + self.read("shift"), sizes[0]), self.op.option("column")
        return extend.Sample((1, 1), [((y, x), weight * self.read("gain")) for y, weight in rows])


@extend.reference_of(PROBE)
def probe_taps(box):
    low, fraction = np.divmod(box.scaled[1] + box.operands["shift"], 1)
    for y, weight in ((low, 1 - fraction), (low + 1, fraction)):
        weight = weight * box.operands["gain"]
        yield extend.Taps(0, 0, y.astype(int), box.op.option("column"), weight, group=np.arange(len(y)))


def probe(x, boxes, shift, gain, **options):
    return extend.apply_box_op(PROBE, x, boxes, 1, shift=shift, gain=gain, **{"column": 2} | options)


def test_operands_for_each_box_group_and_call_get_gradients(rng):
    x, boxes = noise(rng, (1, 6, 9, 4), "float64"), rng.uniform(2, 5, (3, 4))
    arrays = noise(rng, (3, 6, 1, 1), "float64"), x, boxes, rng.uniform(-1, 1, (3, 2)), np.array(1.5)
    f = with_gradients(probe)
    for actual, expected in zip(f(*arrays), interpreted(f, *arrays), strict=True):
        assert np.abs(expected).max() > 0
        assert_close(actual, expected, slack=1e7)  # the reference takes finite differences


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shift": np.ones((2, 2))}, r"shift must have shape \[3, 2\], got \[2, 2\]"),
        ({"shift": np.ones((3, 4))}, "a multiple of 4 channels"),
        ({"shift": None}, "test.probe needs shift"),
        ({"column": 4}, "column must be from 0 to 3"),
        ({"row": 4}, r"has the attributes \['column'\] and the operands \['shift', 'gain'\]"),
    ],
)
def test_a_declaration_gives_the_checks(changes, message):
    with pytest.raises(rc.Error, match=message):
        probe(np.ones((1, 6, 9, 4)), np.ones((3, 4)), **{"shift": np.ones((3, 2)), "gain": 1.0} | changes)
