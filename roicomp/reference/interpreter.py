"""Walks a `roi` function, one op at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import Operation, SSAValue

from roicomp.errors import ArgumentError, ArgumentTypeError, IRError
from roicomp.reference import nms, rows, spatial, tensors
from roicomp.reference.values import check_shape, convert, dtype_of
from roicomp.runtime.arrays import CHANNELS_LAST, as_array
from roicomp_dialects.declarations.sizes import SIZE_OPS_IN_IR
from roicomp_dialects.roi.base import TensorOp
from roicomp_dialects.roi.box_ops import BoxOp
from roicomp_dialects.roi.nms import NmsOp
from roicomp_dialects.roi.spatial_ops import SpatialOp
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import from_attribute, shape_of


def evaluate(module: ModuleOp, *args: Any) -> tuple[np.ndarray, ...]:
    """Run the module's one function. Tensor arguments are arrays, and f64 arguments are floats."""
    functions = [op for op in module.ops if isinstance(op, func.FuncOp)]
    if len(functions) != 1:
        raise IRError(f"the module must hold one func.func, got {len(functions)}")
    block = functions[0].body.block
    if len(args) != len(block.args):
        raise ArgumentTypeError(f"the function takes {len(block.args)} arguments, got {len(args)}")
    values: dict[SSAValue, Any] = {
        parameter: _argument(parameter, arg, f"argument {position}")
        for position, (parameter, arg) in enumerate(zip(block.args, args))
    }
    *body, returned = block.ops
    with np.errstate(all="ignore"):  # NaN and infinity are results like any other
        for op in body:
            for result, value in zip(op.results, _run(op, [values[operand] for operand in op.operands])):
                values[result] = _result(result, value, f"the result of {op.name}")
    return tuple(_in_layout(values[result], layout_of(result)) for result in returned.operands)


def _run(op: Operation, operands: list[Any]) -> Sequence[Any]:
    """The op's results, in any precision: `_result` does the one rounding."""
    match op:
        case arith.ConstantOp():
            return [from_attribute(op.value)]
        case BoxOp():
            return rows.evaluate(op, dict(zip(op.operands, operands)))
        case SpatialOp():
            return spatial.evaluate(op, *operands[:3])  # saved values only spare work
        case NmsOp():
            corners, scores, threshold, *classes, limit = operands
            return [nms.evaluate(corners, scores, threshold, classes[0] if classes else None, limit)]
        case TensorOp():
            return [tensors.evaluate(op, *operands)]
    if op.name not in SIZE_OPS_IN_IR:
        raise IRError(f"the interpreter runs the roi dialect and arithmetic on sizes; got {op.name}")
    if isinstance(op, arith.DivSIOp) and operands[1] == 0:
        raise ArgumentError(f"cannot divide the size {operands[0]} by a size of 0")
    return [SIZE_OPS_IN_IR[op.name].fold(*operands)]


def _argument(parameter: SSAValue, arg: Any, name: str) -> Any:
    if not isinstance(parameter.type, TensorType):
        return float(arg)
    array = as_array(arg, name)
    if array.dtype != dtype_of(parameter):
        raise ArgumentTypeError(f"{name} must hold {dtype_of(parameter)}, got {array.dtype}")
    check_shape(array, shape_of(parameter), name)
    return array


def _result(result: SSAValue, value: Any, name: str) -> Any:
    if not isinstance(result.type, TensorType):
        return value
    array = convert(np.asarray(value), dtype_of(result))
    check_shape(array, shape_of(result), name)
    return array


def _in_layout(array: np.ndarray, layout: str) -> np.ndarray:
    """Always a copy, so that no result aliases an argument or another result."""
    if layout == "channels_last":
        return array.transpose(CHANNELS_LAST).copy().transpose(np.argsort(CHANNELS_LAST))
    return array.copy()
