"""What only the interpreter has: its own checks of hand-written IR, and references for users' ops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from xdsl.context import Context
from xdsl.dialects import arith, builtin, func
from xdsl.irdl import irdl_op_definition
from xdsl.parser import Parser

from roicomp import errors
from roicomp.reference import Taps, evaluate, register
from roicomp_dialects.roi import ROI
from roicomp_dialects.roi.box_ops import BoxOp


@irdl_op_definition
class AreaOp(BoxOp):
    """Pixel (0, 1) times the box's area."""

    name = "test.area"


@register(AreaOp)
def area(box):
    x1, y1, x2, y2 = box.scaled
    yield Taps(p=0, q=0, y=0, x=1, weight=(x2 - x1) * (y2 - y1))


def one_op(parameters, op, result, *args):
    context = Context()
    for dialect in (builtin.Builtin, func.Func, arith.Arith, ROI):
        context.load_dialect(dialect)
    context.load_op(AreaOp)
    text = f"func.func @f({parameters}) -> {result} {{\n {op} : {result}\n func.return %y : {result}\n}}"
    module = Parser(context, text).parse_module()
    module.verify()
    return evaluate(module, *args)[0]


@pytest.mark.parametrize(("element", "dtype"), [("ui8", "uint8"), ("i32", "int32"), ("i64", "int64")])
def test_casts_to_integers_truncate_and_saturate(element, dtype):
    x = np.array([2.9, -0.9, np.nan, 1e30, np.inf, -np.inf], np.float32)
    limits = np.iinfo(dtype)
    y = one_op("%x: tensor<?xf32>", "%y = roi.cast %x", f"tensor<?x{element}>", x)
    assert y.tolist() == [2, 0, 0, limits.max, limits.max, limits.min]


def test_a_result_has_its_layout_and_its_own_memory():
    x = np.ones((2, 4, 5, 3), np.float32).transpose(0, 3, 1, 2)
    tensor = 'tensor<?x3x?x?xf32, "channels_last">'
    y = one_op(f"%x: {tensor}", "%y = roi.cast %x", tensor, x)
    assert y.strides == x.strides and not np.shares_memory(x, y)


def test_a_dynamic_size_of_one_does_not_broadcast():
    with pytest.raises(errors.ArgumentError, match="axis 0"):
        one_op(
            "%a: tensor<?xf64>, %b: tensor<?xf64>", "%y = roi.add %a, %b", "tensor<?xf64>", [1.0], [1.0, 2]
        )


def test_a_slice_must_fit():
    op = "%n = arith.constant 2 : index\n %y = roi.slice %x start(%n) size(%n) {axis = 0, step = -2}"
    assert one_op("%x: tensor<?xf64>", op, "tensor<?xf64>", [1.0, 2, 3]).tolist() == [3, 1]
    with pytest.raises(errors.ArgumentError, match="do not fit"):
        one_op("%x: tensor<?xf64>", op, "tensor<?xf64>", [1.0, 2])


def test_a_registered_op_gets_the_rules_for_rows_and_both_gradients():
    pooled, maps, boxes = "tensor<?x1x1x1xf64>", "tensor<1x1x1x2xf64>", "tensor<?x4xf64>"
    parameters = f"%x: {maps}, %b: {boxes}, %n: tensor<?xi64>, %s: tensor<f64>, %g: {pooled}"
    args = [[[[5.0, 7]]]], [[0.0, 0, 2, 3], [np.nan] * 4, [1] * 4], [0, 0, -1], 1.0, np.ones((3, 1, 1, 1))

    def call(result, cotangent="", wrt=""):
        options = f"{{size = array<i64: 1, 1>, padded = true{wrt}}}"
        op = f"%y = test.area %x boxes(%b) batch(%n) scalars(%s) {cotangent} {options}"
        return one_op(parameters, op, result, *args)

    assert_array_equal(call(pooled).ravel(), [42, np.nan, 0])
    assert_array_equal(call(maps, "cotangent(%g)", ', wrt = "maps"').ravel(), [0, 6])
    expected = [[-21, -14, 21, 14], [np.nan] * 4, [0] * 4]
    assert_allclose(call(boxes, "cotangent(%g)", ', wrt = "boxes"'), expected, rtol=1e-6)
