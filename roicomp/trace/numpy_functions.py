"""NumPy's functions and ufuncs on traced values. Most are respellings of a tracer's operators and methods."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.runtime.arrays import FLOATS
from roicomp.trace import arithmetic, indexing, movement, promotion, reductions
from roicomp.trace.aliasing import as_new, as_view
from roicomp.trace.options import integer
from roicomp.trace.promotion import element_named
from roicomp.trace.scope import current_trace, trace_error
from roicomp.trace.sizes import Dim, Size, as_size, combine, example, show
from roicomp.trace.tracing import Tensor
from roicomp_dialects.declarations import OPS
from roicomp_dialects.declarations.tensor import ElementwiseDef

Table = dict[Any, Callable[..., Any]]

FUNCTIONS: Table = {}
"""By NumPy's function or ufunc, one that takes as many of its arguments as graphs can."""


def _traces(*functions: Any) -> Callable[[Callable[..., Any]], Any]:
    def register(implementation: Callable[..., Any]) -> Any:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _array(value: Any) -> Any:
    """Like `np.asarray`: any operand as a tracer that has a type, and NumPy's meaning for its methods."""
    x = movement.as_typed(current_trace(), value)
    if x.kind != "array":
        x = as_view(x, x) if x.kind == "torch" else x.twin()
        x.kind = "array"
    return x


def _new(y: Tensor) -> Any:
    y.kind = "array"  # NumPy's, also from tensors, and also if it has no axes
    return y


def _axes(axis: Any, rank: int) -> list[int]:
    axes = [integer(one, "axis", -rank, rank - 1) % rank for one in movement.listed(axis)]
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"axis must name each axis at most once, got {axis}")
    return axes


def _with_axis(value: Any, axis: Any) -> tuple[Any, int]:
    """For a function that takes no axis to mean the flattened array."""
    x = _array(value)
    x = x.reshape(-1) if axis is None or not x.ndim else x
    return x, movement.axis_of(x, axis or 0)


def _along(x: Any, axis: int, start: Any = None, stop: Any = None, step: int | None = None) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def _ufunc(function: Callable[..., Tensor], *leading: Any) -> Callable[..., Any]:
    return lambda *inputs: as_new(function(current_trace(), *leading, *inputs), *inputs)


def _truth(value: Any) -> Any:
    return _array(value).astype(bool)


def _floats(value: Any) -> Any:
    """In the smallest float type that holds it, as most ufuncs take integers."""
    x = _array(value)
    return x if x.element in FLOATS else x.astype(promotion.promote(x.element, "float16"))


def _scaled(function: Callable[[Any], Any], factor: float, value: Any) -> Any:
    """A function times a factor, rounded once."""
    x = _floats(value)
    return (function(x if x.element == "float64" else x.astype("float32")) * factor).astype(x.element)


@_traces(np.where)
def _where(condition: Any, *values: Any) -> Any:
    if len(values) != 2:
        raise trace_error(f"np.where needs three arguments here. With one, {INSTEAD['nonzero']}")
    return _new(arithmetic.where(current_trace(), condition, *values))


def _ceil(x: Any) -> Any:
    return -np.floor(-_array(x)) if x.element in FLOATS else np.floor(x)


def _sign(value: Any) -> Any:
    x = _array(value)
    return _where(x > 0, 1, x if x.element[0] == "u" else _where(x < 0, -1, x + 0))[()]


FUNCTIONS |= {
    getattr(np, op.ufunc): _ufunc(arithmetic.elementwise, op)
    for op in OPS.values()
    if isinstance(op, ElementwiseDef) and op.ufunc
}
_UFUNCS: Table = {
    np.greater: _ufunc(arithmetic.compare, "gt"),
    np.greater_equal: _ufunc(arithmetic.compare, "ge"),
    np.less: _ufunc(arithmetic.compare, "lt"),
    np.less_equal: _ufunc(arithmetic.compare, "le"),
    np.equal: _ufunc(arithmetic.compare, "eq"),
    np.not_equal: _ufunc(arithmetic.compare, "ne"),
    np.logical_and: lambda a, b: _truth(a) & _truth(b),
    np.logical_or: lambda a, b: _truth(a) | _truth(b),
    np.logical_xor: lambda a, b: _truth(a) ^ _truth(b),
    np.logical_not: lambda x: ~_truth(x),
    np.invert: lambda x: ~_array(x),
    np.isnan: lambda x: np.not_equal(x, x),
    np.isinf: lambda x: abs(_floats(x)) == math.inf,
    np.isfinite: lambda x: abs(_floats(x)) < math.inf,
    np.power: _ufunc(arithmetic.power),
    np.square: lambda x: np.power(x, 2),
    np.exp2: lambda x: np.power(2.0, _floats(x)),
    np.log10: partial(_scaled, np.log2, math.log10(2)),
    np.absolute: lambda x: as_new(arithmetic.absolute(current_trace(), _array(x)), x),
    np.positive: lambda x: +_array(x),
    np.sign: _sign,
    np.ceil: _ceil,
    np.trunc: lambda x: _where(np.less(x, 0), np.ceil(x), np.floor(x))[()],
    np.divmod: lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    **dict.fromkeys((np.deg2rad, np.radians), partial(_scaled, operator.pos, math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), partial(_scaled, operator.pos, 180 / math.pi)),
}
FUNCTIONS |= _UFUNCS


@_traces(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    return as_new(arithmetic.clip(current_trace(), a, *bounds), a)


@_traces(np.round, np.around)
def _round(a: Any, decimals: Any = 0) -> Any:
    places = integer(decimals, "decimals", -308, 308)
    if a.element == "bool" or (places < 0 and a.element not in FLOATS) or (places and a.kind == "torch"):
        raise trace_error(f"{a.element} cannot be rounded so; scale it as a float, and round to 0 decimals")
    if places == 0 or a.element not in FLOATS:
        return np.rint(a) if a.element in FLOATS else +a.copy()
    factor, x = 10.0 ** abs(places), _array(a)
    return np.rint(x * factor) / factor if places > 0 else np.rint(x / factor) * factor


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: a._reduce(function, axis, keepdims)


_REDUCTIONS: Table = {
    np.sum: _reduction(reductions.total),
    np.mean: _reduction(reductions.mean),
    **dict.fromkeys((np.max, np.amax), _reduction(reductions.largest)),
    **dict.fromkeys((np.min, np.amin), _reduction(reductions.smallest)),
    np.argmax: _reduction(reductions.argmax),
    np.argmin: _reduction(reductions.argmin),
    np.any: _reduction(reductions.any_true),
    np.all: _reduction(reductions.all_true),
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: _truth(a).sum(axis, keepdims=keepdims),
}
FUNCTIONS |= _REDUCTIONS


@_traces(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = _array(x) if x.element in FLOATS else _array(x).astype("float64")
    count = x.ndim if axis is None else len(_axes(axis, x.ndim))
    if ord is None or (ord, count) in ((2, 1), ("fro", 2)):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if count != 1 or ord not in (1, math.inf):
        raise trace_error(
            f"np.linalg.norm with ord={ord!r} over {count} axes cannot be traced; write its sum"
        )
    return (np.sum if ord == 1 else np.max)(abs(x), axis, keepdims=keepdims)


FUNCTIONS |= {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.copy: lambda a: _array(a).copy(),
    np.astype: lambda x, dtype: x.astype(dtype),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: _array(a).reshape(-1),
    np.squeeze: lambda a, axis=None: a.squeeze(axis),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.fliplr: lambda m: _array(m)[:, ::-1],
    np.flipud: lambda m: _array(m)[::-1],
    np.stack: lambda arrays, axis=0: _new(movement.stack(current_trace(), arrays, axis)),
}


@_traces(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: Any = 0) -> Any:
    parts = [_array(x).reshape(-1) for x in arrays] if axis is None else arrays
    return _new(movement.concatenate(current_trace(), parts, axis or 0))


def _converted(value: Any, dtype: Any) -> Any:
    return _array(value) if dtype is None else _array(value).astype(dtype, copy=False)


@_traces(np.asarray)
def _asarray(a: Any, dtype: Any = None) -> Any:
    """NumPy comes here only with `like=`. The result shares memory with a closed-over array."""
    return _converted(current_trace().exposed_tensor(a, "a") if isinstance(a, np.ndarray) else a, dtype)


@_traces(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    rank = a.ndim + len(movement.listed(axis))
    axes = _axes(axis, rank)
    return _array(a)[(*[None if k in axes else slice(None) for k in range(rank)], ...)]


@_traces(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    sources, places = _axes(source, a.ndim), _axes(destination, a.ndim)
    if len(sources) != len(places):
        raise ArgumentError(f"source and destination must be equally long, got {source} and {destination}")
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return _array(a).transpose(order)


@_traces(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else _axes(axis, m.ndim)
    return _array(m)[tuple([slice(None, None, -1 if k in axes else 1) for k in range(m.ndim)])]


@_traces(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Any:
    x = _array(array)
    return as_view(movement.broadcast_to(current_trace(), x, _shape(shape)), x)


def _split(ary: Any, indices_or_sections: Any, axis: Any = 0, *, equal: bool) -> list[Any]:
    x, (axis,) = _array(ary), _axes(axis, ary.ndim)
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


@_traces(np.hstack)
def _hstack(tup: Sequence[Any]) -> Any:
    parts = [x if x.ndim else x[None] for x in map(_array, tup)]
    return np.concatenate(parts, min(parts[0].ndim - 1, 1))


@_traces(np.vstack)
def _vstack(tup: Sequence[Any]) -> Any:
    return np.concatenate([x[(*[None] * (2 - x.ndim), ...)] for x in map(_array, tup)])


@_traces(np.dstack)
def _dstack(tup: Sequence[Any]) -> Any:
    added = {0: (None, None, None), 1: (None, ..., None), 2: (..., None)}
    return np.concatenate([x[added.get(x.ndim, ...)] for x in map(_array, tup)], 2)


@_traces(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Any:
    return np.concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(_array, tup)], 1)


@_traces(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x, axis = _with_axis(a, axis)
    if _is_sequence(repeats):
        return _take(x, np.repeat(np.arange(int(x.shape[axis])), repeats), axis)
    count = repeats if isinstance(repeats, Dim) else integer(repeats, "repeats", 0, math.inf)
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = _broadcast_to(np.expand_dims(x, axis + 1), (*before, count, *after))
    return spread.copy().reshape(movement.with_size(x.shape, axis, x.shape[axis] * count))


@_traces(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    (x, axis), trace = _with_axis(a, axis), current_trace()
    return as_new(indexing.take(trace, x, [axis], [indexing.as_indices(trace, indices)], axis))


@_traces(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    (x, axis), trace = _with_axis(arr, axis), current_trace()
    given = indexing.as_indices(trace, indices)
    if len(given.shape) != x.ndim:
        raise ArgumentError(f"indices must have {x.ndim} axes, like the array; got {show(given.shape)}")
    every = [given if k == axis else movement.iota(trace, n, x.ndim - 1 - k) for k, n in enumerate(x.shape)]
    return _new(indexing.take(trace, x, range(x.ndim), every, 0))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _pairs(value: Any, rank: int, name: str) -> list[Any]:
    """For each axis, what goes before it and after it."""

    def spread(items: Any, count: int) -> list[Any]:
        items = list(movement.listed(items))
        if len(items) not in (1, count):
            raise ArgumentError(f"{name} must be a number, a pair, or a pair for each of {rank} axes")
        return items * count if len(items) == 1 else items

    by_axis = _is_sequence(value) and len(value) and _is_sequence(value[0])
    return [spread(pair, 2) for pair in (spread(value, rank) if by_axis else [value] * rank)]


def _margin(x: Any, axis: int, width: Size, after: bool, mode: str, fill: Any) -> Any:
    shape, length = movement.with_size(x.shape, axis, width), x.shape[axis]
    if mode == "constant":
        if type(fill) in (int, float) and x.element not in FLOATS and not arithmetic.fits(fill, x.element):
            fill = np.pad(np.empty(0, x.element), 1, constant_values=fill)[0]  # it wraps, unlike np.full's
        return _full(shape, fill, x.element)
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


@_traces(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise trace_error(
            f"np.pad traces the modes constant, edge, reflect, symmetric and wrap; got {mode!r}"
        )
    x, fills = _array(array), _pairs(constant_values, array.ndim, "constant_values")
    for axis, widths in enumerate(_pairs(pad_width, x.ndim, "pad_width")):
        before, after = (
            [] if type(width) is int and width == 0 else [_margin(x, axis, width, side == 1, mode, fill)]
            for side, (width, fill) in enumerate(zip(_shape(widths, "pad_width"), fills[axis]))
        )
        x = _new(movement.concatenate(current_trace(), [*before, x, *after], axis)) if before or after else x
    return x.copy() if x.id == array.id else x


def _shape(shape: Any, name: str = "a shape") -> tuple[Size, ...]:
    given = movement.listed(shape)
    sizes = tuple(
        [as_size(n) if isinstance(n, Dim) else integer(n, name, -math.inf, math.inf) for n in given]
    )
    if any((example(size) or 0) < 0 for size in sizes):
        raise ArgumentError(f"{name} must hold sizes of 0 or more, got {show(sizes)}")
    return sizes


@_traces(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Any:
    if type(fill_value) in (int, float) and dtype is not None:
        element = element_named(dtype)
        if element in FLOATS or (element != "bool" and arithmetic.fits(fill_value, element)):
            return current_trace().full(fill_value, _shape(shape), element)
        fill_value = np.full((), fill_value, element)  # NumPy's own cast, or its error
    return _new(movement.broadcast_to(current_trace(), _converted(fill_value, dtype), _shape(shape)))


@_traces(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _full(a.shape if shape is None else shape, fill_value, a.element if dtype is None else dtype)


FUNCTIONS |= {
    np.zeros: lambda shape, dtype=None, order="C": _full(shape, 0.0, dtype),
    np.ones: lambda shape, dtype=None, order="C", *, device=None: _full(shape, 1.0, dtype),
    np.zeros_like: lambda a, dtype=None, *, shape=None: _full_like(a, 0, dtype, shape=shape),
    np.ones_like: lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape),
}


@_traces(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """NumPy comes here only with `like=`. Without, it reads the sizes, and its array is closed over."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(x, Integral | Dim) for x in (start, stop, step)) or not step:
        raise trace_error("np.arange with like= takes ints and sizes, and no step of 0; scale its result")
    start, stop, step = as_size(start), as_size(stop), int(step)
    count = combine("max", ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step), 0)
    return _converted(_new(movement.iota(current_trace(), count)) * step + start, dtype)


@_traces(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, axis: Any = 0) -> Any:
    """NumPy comes here if an end is traced."""
    trace, (count,) = current_trace(), _shape(num, "num")
    element = promotion.numpy_element([*(arithmetic.as_operand(trace, x) for x in (start, stop)), 1.0])
    start, stop = _converted(start, element), _converted(stop, element)
    delta = stop - start
    positions = _new(movement.iota(trace, count, delta.ndim))
    y = positions.astype(delta.element) * (delta / combine("max", count - bool(endpoint), 1)) + start
    last = combine("max", count - 1, 1)
    return np.moveaxis(np.where(positions == last, stop, y) if endpoint else y, 0, axis)


_NO_SIZE = "the result's size would depend on the data. Keep the size with np.where(mask, x, 0)"

INSTEAD = {
    **dict.fromkeys(("nonzero", "flatnonzero", "argwhere", "unique", "compress", "extract"), _NO_SIZE),
    **dict.fromkeys(
        ("sort", "argsort", "partition", "argpartition", "topk"),
        "rc.nms(boxes, scores, 1.0, max_output=k) gives the k best in order, and argmax the best",
    ),
    **dict.fromkeys(
        ("matmul", "dot", "einsum", "tensordot", "inner", "outer", "vecdot"),
        "write a small product as (a[..., None] * b).sum(-2), and leave a large one to your framework",
    ),
    **dict.fromkeys(("std", "var"), "the variance is ((x - x.mean()) ** 2).mean()"),
    **dict.fromkeys(("left_shift", "right_shift"), "multiply by a power of 2, or use // with one"),
    **dict.fromkeys(("put", "fill", "place", "putmask"), "make a new array with np.where"),
    **dict.fromkeys(("item", "tolist"), "return the array, and convert it outside the function"),
    **dict.fromkeys(("tile", "meshgrid"), "use np.broadcast_to or np.repeat"),
    "tan": "write np.sin(x) / np.cos(x)",
    "hypot": "write np.sqrt(a * a + b * b)",
    "log1p": "write np.log(1 + x)",
    "expm1": "write np.exp(x) - 1",
    "reciprocal": "write 1 / x",
    "nan_to_num": "write np.where(np.isnan(x), 0, x)",
    "fix": "write np.trunc(x)",
    "fmod": "write a % b, which has the sign of b",
    "append": "use np.concatenate",
    **dict.fromkeys(("hsplit", "vsplit", "dsplit", "unstack"), "use np.split with an axis"),
    **dict.fromkeys(("atleast_1d", "atleast_2d", "atleast_3d"), "index with None"),
    "roll": "join two slices with np.concatenate",
    "unravel_index": "write divmod(index, width)",
    "rot90": "write np.flip(x, 1).swapaxes(0, 1)",
    "fabs": "use abs",
    "empty_like": "use np.zeros_like",
    "copyto": "give np.full like=x, or make a new array with np.where",
    **dict.fromkeys(("atleast_1d", "atleast_2d", "atleast_3d"), "index with None"),
    "unsqueeze": "index with None",
    "shape": "use reshape",
    "reduce": "use sum, max, min, any or all",
    "expit": "use rc.sigmoid",
}
"""What to write for what graphs leave out, by the name of the function or the method."""
