"""Tracing reductions. The IR has sums, means and maxima, and the others are made of those."""

from typing import Any

from roicomp.errors import ArgumentError
from roicomp.runtime.arrays import FLOATS
from roicomp.trace.options import flag
from roicomp.trace.primitives.arithmetic import compare, elementwise, invert, where
from roicomp.trace.primitives.movement import (
    cast,
    iota,
    normalize_axes,
    normalize_axis,
    pin_colours,
    reshape,
    reshaped,
)
from roicomp.trace.sizes import example, show
from roicomp.trace.tracing import Tensor, Trace
from roicomp_dialects.declarations import tensor_ops as ops
from roicomp_dialects.declarations.tensor import ReductionDef


def _reduce(trace: Trace, op: ReductionDef, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    axes = tuple(range(len(x.shape)) if axis is None else sorted(normalize_axes(axis, len(x.shape))))
    if op.needs_element and any(example(x.shape[one]) == 0 for one in axes):
        raise ArgumentError(f"axes {axes} of shape {show(x.shape)} have no element to take")
    pin_colours(x.shape)
    result = (op.shape({"axes": axes}, x.shape), x.element, "contiguous")
    y = trace.emit(op.name, result, (("axes", axes),), input=x) if axes else x
    if keepdims is not False and flag(keepdims, "keepdims"):
        return reshaped(trace, y, tuple([1 if one in axes else size for one, size in enumerate(x.shape)]))
    return y


def _reversed(trace: Trace, x: Tensor) -> Tensor:
    """Turns minima into maxima, with no overflow. Applying it twice gives `x` back."""
    return elementwise(trace, ops.NEG, x) if x.element in FLOATS else invert(trace, x)


def reduce_sum(trace: Trace, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    if x.element not in FLOATS:
        x = cast(trace, x, "uint64" if x.element.startswith("uint") and x.kind != "torch" else "int64")
    return _reduce(trace, ops.SUM, x, axis, keepdims)


def reduce_mean(trace: Trace, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    return _reduce(trace, ops.MEAN, x if x.element in FLOATS else cast(trace, x, "float64"), axis, keepdims)


def reduce_max(trace: Trace, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    return _reduce(trace, ops.MAX, x, axis, keepdims)


def reduce_min(trace: Trace, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    return _reversed(trace, reduce_max(trace, _reversed(trace, x), axis, keepdims))


def reduce_any(trace: Trace, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    return compare(trace, "gt", reduce_sum(trace, cast(trace, x, "bool"), axis, keepdims), 0)


def reduce_all(trace: Trace, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    return compare(trace, "eq", reduce_sum(trace, compare(trace, "eq", x, 0), axis, keepdims), 0)


def argmax(trace: Trace, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    """The first position that holds the maximum or a NaN. Two reductions vectorise, unlike one scan."""
    if axis is None:
        y = argmax(trace, reshape(trace, x, -1), 0, False)
        return reshaped(trace, y, (1,) * len(x.shape)) if flag(keepdims, "keepdims") else y
    axis = normalize_axis(axis, len(x.shape))
    missed = compare(trace, "ne", x, reduce_max(trace, x, axis, True))
    if x.element in FLOATS:
        missed = elementwise(trace, ops.AND, missed, compare(trace, "eq", x, x))
    positions = where(trace, missed, 2**53, iota(trace, x.shape[axis], len(x.shape) - 1 - axis))
    return reduce_min(trace, positions, axis, keepdims)


def argmin(trace: Trace, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    return argmax(trace, _reversed(trace, x), axis, keepdims)


BY_NAME = {
    "sum": reduce_sum,
    "mean": reduce_mean,
    "max": reduce_max,
    "min": reduce_min,
    "any": reduce_any,
    "all": reduce_all,
    "argmax": argmax,
    "argmin": argmin,
}
