"""A user's op or pass that changes never gets the kernel of its earlier self."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from xdsl.dialects import arith
from xdsl.dialects.builtin import DenseArrayBase, FloatAttr
from xdsl.irdl import attr_def, irdl_op_definition
from xdsl.passes import ModulePass

import roicomp as rc
from roicomp import extend

X = np.array([1, 2, 3], "float32")
BOXES = np.array([[0, 0, 0, 3, 2]], "float32")


def corner_op():
    @irdl_op_definition
    class CornerOp(extend.BoxOp):
        name = "test.corner"

    return CornerOp


def define(op, weight):
    @extend.geometry_of(op)
    class Corner(extend.Separable):
        def along(self, span, p, u):
            return extend.Sample(1, [(p * 0, span.start * 0 + weight())])

    @extend.reference_of(op)
    def corner(box):
        yield extend.Taps(p=0, q=0, y=0, x=0, weight=weight() ** 2)


@pytest.mark.parametrize("way", ["eager", "jit", "interpret", "pull", "tensors", "autograd"])
def test_an_op_that_is_defined_again_or_changed_is_compiled_again(request, way):
    op, x, weights = corner_op(), np.ones((1, 1, 2, 2), "float32"), [2.0]

    def pool(x):
        return extend.apply_box_op(op, x, BOXES, 1)

    def call():
        if way == "pull":
            return rc.vjp(pool, x)[1](x[..., :1, :1].copy())[0].sum()
        if way in ("tensors", "autograd"):
            tensor = request.getfixturevalue("torch").tensor(x, requires_grad=way == "autograd")
            y = pool(tensor).sum()
            return y if way == "tensors" else y.backward() or tensor.grad.sum()
        return (pool if way == "eager" else getattr(rc, way)(pool))(x).sum()

    define(op, lambda: 1.0)
    assert call() == 1
    define(op, lambda: weights[0])
    assert call() == 4
    weights[0] = 1.0
    assert call() == 1


def test_large_attributes_that_differ_in_the_middle_are_told_apart():
    @irdl_op_definition
    class TableOp(extend.BoxOp):
        name = "test.table"
        table = attr_def(DenseArrayBase)

    @extend.geometry_of(TableOp)
    class Table(extend.Separable):
        def along(self, span, p, u):
            return extend.Sample(1, [(p * 0, span.start * 0 + float(self.op.option("table")[500]))])

    table, x = np.ones(2000, "int64"), np.ones((1, 1, 2, 2), "float32")
    for weight in (1, 2):
        table[500] = weight
        assert extend.apply_box_op(TableOp, x, BOXES, 1, table=table).item() == weight**2


@pytest.mark.parametrize("on_tensors", [False, True])
def test_a_pass_that_changes_runs_again(request, on_tensors):
    runs = []

    @dataclass(frozen=True)
    class SetConstants(ModulePass):
        name = "set-constants"
        stage = "roi"
        settings: dict

        def apply(self, ctx, module):
            runs.append(1)
            for op in module.walk():
                if isinstance(op, arith.ConstantOp) and isinstance(op.value, FloatAttr):
                    op.value = FloatAttr(self.settings["value"], op.value.type)

    settings, x = {}, request.getfixturevalue("torch").tensor(X) if on_tensors else X
    f = rc.jit(lambda x: x * 2.0, schedule=rc.Schedule().then(SetConstants(settings)))
    for value in (3.0, 3.0, 5.0, 5.0):
        settings["value"] = value
        assert_array_equal(f(x), value * X)
    assert len(runs) == 2
