"""NumPy's functions that rearrange, join, cut and pad arrays."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.runtime.arrays import FLOATS
from roicomp.trace.numpy.aliasing import as_ndarray, as_new, as_view, new_ndarray
from roicomp.trace.numpy.creation import as_shape, full
from roicomp.trace.numpy.registry import FUNCTIONS, implements
from roicomp.trace.options import integer
from roicomp.trace.primitives import arithmetic, indexing, movement
from roicomp.trace.scope import current_trace, trace_error
from roicomp.trace.sizes import Dim, Size, combine, example, product, show


def _with_axis(value: Any, axis: Any) -> tuple[Any, int]:
    """The array and its axis, for the functions where `axis=None` means the flattened array."""
    x = as_ndarray(value)
    x = x.reshape(-1) if axis is None or not x.ndim else x
    return x, movement.normalize_axis(axis or 0, x.ndim)


def _along(x: Any, axis: int, start: Any = None, stop: Any = None, step: int | None = None) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


FUNCTIONS |= {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: (
        a.size if axis is None else product(a.shape[k] for k in movement.as_sequence(axis))
    ),
    np.copy: lambda a: as_ndarray(a).copy(),
    np.astype: lambda x, dtype: x.astype(dtype),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: as_ndarray(a).reshape(-1),
    np.squeeze: lambda a, axis=None: a.squeeze(axis),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.fliplr: lambda m: as_ndarray(m)[:, ::-1],
    np.flipud: lambda m: as_ndarray(m)[::-1],
    np.stack: lambda arrays, axis=0: new_ndarray(movement.stack(current_trace(), arrays, axis)),
}


@implements(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: Any = 0) -> Any:
    parts = [as_ndarray(x).reshape(-1) for x in arrays] if axis is None else arrays
    return new_ndarray(movement.concatenate(current_trace(), parts, axis or 0))


@implements(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    rank = a.ndim + len(movement.as_sequence(axis))
    axes = movement.normalize_axes(axis, rank)
    return as_ndarray(a)[(*[None if k in axes else slice(None) for k in range(rank)], ...)]


@implements(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    sources, places = movement.normalize_axes(source, a.ndim), movement.normalize_axes(destination, a.ndim)
    if len(sources) != len(places):
        raise ArgumentError(f"source and destination must be equally long, got {source} and {destination}")
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return as_ndarray(a).transpose(order)


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else movement.normalize_axes(axis, m.ndim)
    return as_ndarray(m)[tuple([slice(None, None, -1 if k in axes else 1) for k in range(m.ndim)])]


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Any:
    x = as_ndarray(array)
    return as_view(movement.broadcast_to(current_trace(), x, as_shape(shape)), x)


def _split(ary: Any, indices_or_sections: Any, axis: Any = 0, *, equal: bool) -> list[Any]:
    x, (axis,) = as_ndarray(ary), movement.normalize_axes(axis, ary.ndim)
    length, given = x.shape[axis], indices_or_sections
    if not np.iterable(given):
        count = integer(given, "the number of sections", 1, math.inf)
        if equal and length % count:
            raise ArgumentError(f"axis {axis} of {show(x.shape)} does not split into {count} equal parts")
        given = [length // count * k + combine("min", length % count, k) for k in range(1, count)]
    return [_along(x, axis, *bounds) for bounds in pairwise([None, *given, None])]


FUNCTIONS |= {
    np.split: partial(_split, equal=True),
    np.array_split: partial(_split, equal=False),
    np.hsplit: lambda ary, indices_or_sections: np.split(ary, indices_or_sections, min(ary.ndim - 1, 1)),
    np.vsplit: lambda ary, indices_or_sections: np.split(ary, indices_or_sections, 0),
}


@implements(np.hstack)
def _hstack(tup: Sequence[Any]) -> Any:
    parts = [x if x.ndim else x[None] for x in map(as_ndarray, tup)]
    return np.concatenate(parts, min(parts[0].ndim - 1, 1))


@implements(np.vstack)
def _vstack(tup: Sequence[Any]) -> Any:
    return np.concatenate([x[(*[None] * (2 - x.ndim), ...)] for x in map(as_ndarray, tup)])


@implements(np.dstack)
def _dstack(tup: Sequence[Any]) -> Any:
    added = {0: (None, None, None), 1: (None, ..., None), 2: (..., None)}
    return np.concatenate([x[added.get(x.ndim, ...)] for x in map(as_ndarray, tup)], 2)


@implements(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Any:
    return np.concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(as_ndarray, tup)], 1)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x, axis = _with_axis(a, axis)
    if _is_sequence(repeats):
        return _take(x, np.repeat(np.arange(int(x.shape[axis])), repeats), axis)
    count = repeats if isinstance(repeats, Dim) else integer(repeats, "repeats", 0, math.inf)
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = _broadcast_to(np.expand_dims(x, axis + 1), (*before, count, *after))
    return spread.copy().reshape(movement.with_size(x.shape, axis, x.shape[axis] * count))


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    (x, axis), trace = _with_axis(a, axis), current_trace()
    return as_new(indexing.take(trace, x, [axis], [indexing.as_indices(trace, indices)], axis))


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    (x, axis), trace = _with_axis(arr, axis), current_trace()
    given = indexing.as_indices(trace, indices)
    if len(given.shape) != x.ndim:
        raise ArgumentError(f"indices must have {x.ndim} axes, like the array; got {show(given.shape)}")
    every = [given if k == axis else movement.iota(trace, n, x.ndim - 1 - k) for k, n in enumerate(x.shape)]
    return new_ndarray(indexing.take(trace, x, range(x.ndim), every, 0))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _pairs(value: Any, rank: int, name: str) -> list[Any]:
    """One of `np.pad`'s arguments, as a (before, after) pair for each axis."""

    def spread(items: Any, count: int) -> list[Any]:
        items = list(movement.as_sequence(items))
        if len(items) not in (1, count):
            raise ArgumentError(f"{name} must be a number, a pair, or a pair for each of {rank} axes")
        return items * count if len(items) == 1 else items

    by_axis = _is_sequence(value) and len(value) and _is_sequence(value[0])
    return [spread(pair, 2) for pair in (spread(value, rank) if by_axis else [value] * rank)]


def _margin(x: Any, axis: int, width: Size, after: bool, mode: str, fill: Any) -> Any:
    """What `np.pad` adds on one side of one axis."""
    shape, length = movement.with_size(x.shape, axis, width), x.shape[axis]
    if mode == "constant":
        if type(fill) in (int, float) and x.element not in FLOATS and not arithmetic.fits(fill, x.element):
            fill = np.pad(np.empty(0, x.element), 1, constant_values=fill)[0]  # np.pad wraps, np.full raises
        return full(shape, fill, x.element)
    if mode == "edge":
        return _broadcast_to(_along(x, axis, -1) if after else _along(x, axis, 0, 1), shape)
    skip = int(mode == "reflect")
    if (example(width + skip - length) or 0) > 0:
        raise trace_error(
            f"np.pad with mode {mode!r} cannot go further than axis {axis} is long; use np.take"
        )
    start = length - skip - width if after != (mode == "wrap") else skip
    part: Any = movement.sliced(current_trace(), x, axis, start, width)
    return part if mode == "wrap" else _along(part, axis, step=-1)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise trace_error(
            f"np.pad traces the modes constant, edge, reflect, symmetric and wrap; got {mode!r}"
        )
    x, fills = as_ndarray(array), _pairs(constant_values, array.ndim, "constant_values")
    for axis, widths in enumerate(_pairs(pad_width, x.ndim, "pad_width")):
        before, after = (
            [] if type(width) is int and width == 0 else [_margin(x, axis, width, side == 1, mode, fill)]
            for side, (width, fill) in enumerate(zip(as_shape(widths, "pad_width"), fills[axis]))
        )
        x = (
            new_ndarray(movement.concatenate(current_trace(), [*before, x, *after], axis))
            if before or after
            else x
        )
    return x.copy() if x.id == array.id else x
