"""Arithmetic, reductions and data movement. Floats are computed in float64, and integers as they are."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, IRError
from roicomp.reference.values import check_shape
from roicomp_dialects.declarations import tensor_ops as declared
from roicomp_dialects.roi import tensor_ops as ops
from roicomp_dialects.syntax import shape_of

_PREDICATES = {"gt": np.greater, "ge": np.greater_equal, "eq": np.equal}
_WITHOUT_UFUNC: dict[Any, Callable[..., Any]] = {
    declared.RELU: lambda x: np.maximum(x, 0),
    declared.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    declared.SELECT: lambda a, b, x, y, predicate: np.where(_PREDICATES[predicate](a, b), x, y),
}


def evaluate(op: ops.TensorOp, *operands: Any) -> Any:
    match op:
        case ops.ElementwiseOp():
            function = _WITHOUT_UFUNC.get(op.definition) or getattr(np, op.definition.ufunc)
            _check_broadcast(op, operands)
            return function(*map(_widened, operands), **op.options)
        case ops.ReductionOp():
            return _reduce(op, _widened(operands[0]))
        case ops.DimOp():
            return operands[0].shape[op.option("axis")]
        case ops.CastOp():
            return operands[0]
        case ops.IotaOp():
            return np.arange(*_result_shape(op, operands))
        case ops.TransposeOp():
            return operands[0].transpose(op.option("axes"))
        case ops.ConcatenateOp():
            return _concatenate(operands, op.option("axis"))
        case ops.FullOp() | ops.BroadcastOp() | ops.ReshapeOp():
            return _resize(op, operands[0], _result_shape(op, operands[1:]))
        case ops.SliceOp() | ops.UnsliceOp():
            return _slice(op, *operands)
        case ops.TakeOp():
            return operands[0][_indices(op, operands[1:], operands[0].shape)]
        case ops.IndexAddOp():
            part, *indices = operands[: len(op.inputs)]
            whole = np.zeros(_result_shape(op, operands[len(op.inputs) :]))
            place = _indices(op, indices, whole.shape)
            check_shape(part, whole[place].shape, "the values to add")
            np.add.at(whole, place, _widened(part))
            return whole
    raise IRError(f"the interpreter has no reference for {op.name}")


def _indices(op: ops.TensorOp, indices: Sequence[np.ndarray], shape: tuple[int, ...]) -> tuple[Any, ...]:
    _check_broadcast(op, indices, first=1)
    indices = np.broadcast_arrays(*indices)
    for index, length in zip(indices, shape):
        if (bad := index[(index < -length) | (index >= length)]).size:
            raise ArgumentError(f"index {bad[0]} is outside an axis of size {length}")
    return tuple(index.astype(np.int64) for index in indices)


def _widened(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.kind in "iu" else array.astype(np.float64)


def _check_broadcast(op: ops.TensorOp, arrays: Sequence[np.ndarray], first: int = 0) -> None:
    """Unlike in NumPy, a dynamic size that turns out to be 1 does not stretch."""
    for axis in range(arrays[0].ndim):
        sizes = {a.shape[axis] for a, value in zip(arrays, op.operands[first:]) if shape_of(value)[axis] != 1}
        if len(sizes) > 1:
            shapes = " and ".join(str(list(array.shape)) for array in arrays)
            raise ArgumentError(f"the operands of {op.name} must agree on axis {axis}, got shapes {shapes}")


def _concatenate(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    expected = tuple(None if k == axis else size for k, size in enumerate(parts[0].shape))
    for part in parts:
        check_shape(part, expected, "each array to concatenate")
    return np.concatenate(parts, axis)


def _result_shape(op: ops.TensorOp, dynamic_sizes: Sequence[int]) -> tuple[int, ...]:
    sizes = iter(dynamic_sizes)
    shape = tuple(next(sizes) if size is None else size for size in shape_of(op.results[0]))
    if any(size < 0 for size in shape):
        raise ArgumentError(f"{op.name} needs sizes of 0 or more, got {list(shape)}")
    return shape


def _resize(op: ops.TensorOp, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(op, ops.ReshapeOp):
        if value.size != math.prod(shape):
            raise ArgumentError(f"cannot reshape {list(value.shape)} to {list(shape)}: the sizes differ")
        return value.reshape(shape)
    if isinstance(op, ops.BroadcastOp):
        expected = tuple(1 if static == 1 else size for static, size in zip(shape_of(op.input), shape))
        check_shape(value, expected, "the array to broadcast")
    return np.broadcast_to(value, shape)


def _slice(op: ops.TensorOp, array: np.ndarray, start: int, size: int) -> np.ndarray:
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


def _reduce(op: ops.TensorOp, array: np.ndarray) -> np.ndarray:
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
