"""Arithmetic, reductions and data movement. Floats are computed in float64, and integers as they are."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, IRError
from roicomp.reference.values import check_shape
from roicomp_dialects.roi import tensor_ops as ops
from roicomp_dialects.syntax import shape_of

_ELEMENTWISE: dict[type[ops.TensorOp], Callable[..., np.ndarray]] = {
    ops.NegOp: np.negative,
    ops.ExpOp: np.exp,
    ops.SqrtOp: np.sqrt,
    ops.ReluOp: lambda x: np.maximum(x, 0),
    ops.SigmoidOp: lambda x: 1 / (1 + np.exp(-x)),
    ops.AddOp: np.add,
    ops.SubOp: np.subtract,
    ops.MulOp: np.multiply,
    ops.DivOp: np.divide,
    ops.MinimumOp: np.minimum,
    ops.MaximumOp: np.maximum,
}
_PREDICATES = {"gt": np.greater, "ge": np.greater_equal, "eq": np.equal}


def evaluate(op: ops.TensorOp, *operands: Any) -> Any:
    first, *rest = operands
    match op:
        case ops.DimOp():
            return first.shape[op.option("axis")]
        case ops.CastOp():
            return first
        case ops.TransposeOp():
            return first.transpose(op.option("axes"))
        case ops.ConcatenateOp():
            return _concatenate(operands, op.option("axis"))
        case ops.SizedOp():
            return _resize(op, first, _result_shape(op, rest))
        case ops.StridedOp():
            return _slice(op, *operands)
        case ops.AxesOp():
            return _reduce(op, _widened(first))
        case ops.SelectOp():
            a, b, x, y = _broadcast(op, operands)
            return np.where(_PREDICATES[op.option("predicate")](a, b), x, y)
    if type(op) not in _ELEMENTWISE:
        raise IRError(f"the interpreter has no reference for {op.name}")
    return _ELEMENTWISE[type(op)](*_broadcast(op, operands))


def _widened(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.kind in "iu" else array.astype(np.float64)


def _broadcast(op: ops.TensorOp, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Unlike in NumPy, a dynamic size that turns out to be 1 does not stretch."""
    for axis in range(operands[0].ndim):
        sizes = {a.shape[axis] for a, value in zip(operands, op.operands) if shape_of(value)[axis] != 1}
        if len(sizes) > 1:
            shapes = " and ".join(str(list(array.shape)) for array in operands)
            raise ArgumentError(f"the operands of {op.name} must agree on axis {axis}, got shapes {shapes}")
    return list(map(_widened, operands))


def _concatenate(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    expected = tuple(None if k == axis else size for k, size in enumerate(parts[0].shape))
    for part in parts:
        check_shape(part, expected, "each array to concatenate")
    return np.concatenate(parts, axis)


def _result_shape(op: ops.SizedOp, dynamic_sizes: Sequence[int]) -> tuple[int, ...]:
    sizes = iter(dynamic_sizes)
    shape = tuple(next(sizes) if size is None else size for size in shape_of(op.results[0]))
    if any(size < 0 for size in shape):
        raise ArgumentError(f"{op.name} needs sizes of 0 or more, got {list(shape)}")
    return shape


def _resize(op: ops.SizedOp, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(op, ops.ReshapeOp):
        if value.size != math.prod(shape):
            raise ArgumentError(f"cannot reshape {list(value.shape)} to {list(shape)}: the sizes differ")
        return value.reshape(shape)
    if isinstance(op, ops.BroadcastOp):
        expected = tuple(1 if static == 1 else size for static, size in zip(shape_of(op.input), shape))
        check_shape(value, expected, "the array to broadcast")
    return np.broadcast_to(value, shape)


def _slice(op: ops.StridedOp, array: np.ndarray, start: int, size: int) -> np.ndarray:
    axis, step = op.option("axis"), op.option("step")
    part, whole = (size, array.shape[axis]) if isinstance(op, ops.SliceOp) else (array.shape[axis], size)
    last = start + (part - 1) * step
    if size < 0 or (part and not (0 <= start < whole and 0 <= last < whole)):
        raise ArgumentError(
            f"{part} positions from {start} in steps of {step} do not fit in a size of {whole}"
        )
    index = (*[slice(None)] * axis, start + step * np.arange(part))
    if isinstance(op, ops.SliceOp):
        return array[index]
    result = np.zeros((*array.shape[:axis], whole, *array.shape[axis + 1 :]), array.dtype)
    result[index] = array
    return result


def _reduce(op: ops.AxesOp, array: np.ndarray) -> np.ndarray:
    axes = op.option("axes")
    count = math.prod(array.shape[axis] for axis in axes)
    if isinstance(op, ops.SumOp):
        return array.sum(axes)
    if isinstance(op, ops.MeanOp):
        return array.sum(axes) / count
    if count == 0:
        raise ArgumentError(f"max needs at least one element on axes {list(axes)}, got {list(array.shape)}")
    if isinstance(op, ops.MaxOp):
        return array.max(axes)
    leading = range(len(axes))
    moved = np.moveaxis(array, axes, leading)
    first = moved.reshape(count, -1).argmax(axis=0)  # argmax takes the first maximum, or the first NaN
    return np.moveaxis((np.arange(count)[:, None] == first).reshape(moved.shape), leading, axes)
