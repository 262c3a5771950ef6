"""Tracing `x[key]`: ints and slices, then arrays of indices."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.runtime.arrays import FLOATS
from roicomp.trace.options import integer
from roicomp.trace.primitives.movement import (
    as_typed,
    broadcast,
    cast,
    holds_traced,
    pin_colours,
    reshaped,
    sliced,
    transpose,
)
from roicomp.trace.pytorch import is_torch_tensor
from roicomp.trace.scope import trace_error
from roicomp.trace.sizes import Dim, Size, as_size, combine, example, minus_one_if_negative, show
from roicomp.trace.tracing import Tensor, Trace
from roicomp_dialects.declarations.tensor_ops import TAKE
from roicomp_dialects.limits import MAX_STEP

MAX_BOUND = 2**61  # keeps sums of slice bounds within 64 bits

NO_MASKS = (
    "a traced mask cannot be an index, since the result's size would depend on the data. "
    "Keep the size with np.where(mask, x, 0), or take the indices from rc.nms with max_output"
)


def is_basic(item: Any) -> bool:
    """Whether an item of a key leaves the result a view."""
    return (
        item is None
        or item is ...
        or (isinstance(item, (int, slice, Dim, Integral)) and type(item) is not bool)
    )


def _position(index: Any, length: Size) -> Size:
    """Negative indices count from the end."""
    if not isinstance(index, (int, Dim, Integral)):
        raise trace_error(
            f"a slice's bounds must be ints or sizes, got {type(index).__name__}. For a window that starts "
            "at a traced position, index with start + np.arange(size)"
        )
    index = as_size(index)
    if isinstance(index, int):
        index = max(-MAX_BOUND, min(index, MAX_BOUND))
        return combine("add", length, index) if index < 0 else index
    return index - length * minus_one_if_negative(index)


def _slice(trace: Trace, x: Tensor, axis: int, index: slice) -> Tensor:
    length = x.shape[axis]
    step = 1 if index.step is None else integer(index.step, "a slice's step", -MAX_STEP, MAX_STEP)
    if step == 0:
        raise ArgumentError("a slice's step must not be 0")
    if index.start is None and index.stop is None and abs(step) == 1:
        return x if step == 1 else sliced(trace, x, axis, combine("max", length - 1, 0), length, step)
    low, high = (0, length) if step > 0 else (-1, combine("sub", length, 1))

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        position = _position(given, length)
        if type(given) is int:  # its sign is known, so it needs clamping on one side only
            return combine("max", position, low) if given < 0 else combine("min", position, high)
        return combine("min", combine("max", position, low), high)

    if step > 0:
        start = bound(index.start, low)
        span = combine("sub", bound(index.stop, high), start)
    else:
        start = bound(index.start, high)
        span = combine("sub", start, bound(index.stop, low))
        start = combine("max", start, 0)
    size = combine("div", combine("max", combine("add", span, abs(step) - 1), 0), abs(step))
    return sliced(trace, x, axis, start, size, step)


def _element_at(trace: Trace, x: Tensor, axis: int, index: Any) -> Tensor:
    start = _position(index, x.shape[axis])
    position, length = example(start), example(x.shape[axis])
    if position is not None and length is not None and not 0 <= position < length:
        raise ArgumentError(f"index {example(index)} is outside axis {axis}, which has size {length}")
    return sliced(trace, x, axis, start, 1)


def as_indices(trace: Trace, value: Any) -> Tensor:
    if isinstance(value, (list, tuple, range)) and not holds_traced(value):
        value = np.array(value, None if len(value) else np.int64)
    x = as_typed(trace, value, "indices")
    if x.element == "bool" or (x.element == "uint8" and x.kind == "torch"):
        raise trace_error(NO_MASKS)
    if x.element in FLOATS:
        raise trace_error(f"indices must be integers, got {x.element}; convert them with astype")
    return cast(trace, x, "int64")


def take(trace: Trace, x: Tensor, axes: Sequence[int], indices: Sequence[Tensor], place: int) -> Tensor:
    """Index each of `axes` by an array. The arrays' common shape starts at axis `place` of the result."""
    indices, taken = broadcast(trace, indices)
    pin_colours(x.shape)
    if list(axes) == [len(x.shape) - 1] != [0]:  # a few columns or colours, as in boxes[:, [1, 0, 3, 2]]
        pin_colours((1, 1, *taken))
    x = transpose(trace, x, [*axes, *(axis for axis in range(len(x.shape)) if axis not in axes)])
    shape = (*taken, *x.shape[len(axes) :])
    y = trace.emit(TAKE.name, (shape, x.element, "contiguous"), inputs=[x, *indices])
    rest = range(len(taken), len(shape))
    return transpose(trace, y, [*rest[:place], *range(len(taken)), *rest[place:]])


def _array_items(trace: Trace, x: Tensor, item: Any) -> list[Any]:
    """An item that is no int or slice, as one (indices, required length) for each axis that it indexes."""
    if isinstance(item, (bool, np.bool_, float, str)):
        raise trace_error(f"a traced tensor cannot take a {type(item).__name__} as an index")
    if not holds_traced(item) and not is_torch_tensor(item):
        array = np.asarray(item)
        if x.kind == "torch" and array.ndim > 1 and array is not item:
            raise trace_error("PyTorch reads nested lists as several indices; make them a tensor first")
        if array.dtype.kind == "b" and array.ndim:
            return [(as_indices(trace, k), length) for k, length in zip(array.nonzero(), array.shape)]
    return [(as_indices(trace, item), None)]


def index(trace: Trace, x: Tensor, key: tuple[Any, ...]) -> Tensor:
    items = [each for item in key for each in ([item] if is_basic(item) else _array_items(trace, x, item))]
    dots = [position for position, item in enumerate(items) if item is ...]
    spare = len(x.shape) - sum([item is not None and item is not ... for item in items])
    if spare < 0 or len(dots) > 1:
        raise ArgumentError(f"too many indices for a tensor of shape {show(x.shape)}")
    if not dots:
        items.append(...)
    shape: list[Size] = []
    indices: dict[int, Tensor] = {}
    axis = 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if item is ...:
            shape += x.shape[axis : axis + spare]
        elif type(item) is slice:
            x = _slice(trace, x, axis, item)
            shape.append(x.shape[axis])
        elif type(item) is tuple:
            indices[len(shape)], length = item
            if length is not None and x.shape[axis] != length:
                raise ArgumentError(f"a mask of size {length} does not fit axis {axis} of {show(x.shape)}")
            shape.append(x.shape[axis])
        else:
            x = _element_at(trace, x, axis, item)
        axis += spare if item is ... else 1
    x = reshaped(trace, x, tuple(shape))
    if not indices:
        return x
    return take(trace, x, list(indices), list(indices.values()), _place(items, indices, x.kind == "torch"))


def _place(items: Sequence[Any], indices: dict[int, Tensor], by_torch: bool) -> int:
    """Where the index arrays' axes go: in place of the indexed axes if those are adjacent, and else first.

    For this rule NumPy counts an int as an array. PyTorch does not, nor a tensor with no axes.
    """
    if by_torch:
        axes = [axis for axis, x in indices.items() if x.shape] or [0]
        scalars = [axis for axis in indices if axis not in axes]
        together = all(axis in indices for axis in range(axes[0], axes[-1]))
        return axes[0] - sum(axis < axes[0] for axis in scalars) if together else 0
    found = [k for k, item in enumerate(items) if not (item is None or item is ... or type(item) is slice)]
    return min(indices) if found[-1] - found[0] < len(found) else 0
