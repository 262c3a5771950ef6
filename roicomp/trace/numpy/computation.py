"""NumPy's ufuncs, and its other functions that compute: `where`, `clip`, `round` and the reductions."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from roicomp.runtime.arrays import FLOATS
from roicomp.trace.numpy.aliasing import as_ndarray, as_new, new_ndarray
from roicomp.trace.numpy.registry import FUNCTIONS, REMEDIES, implements
from roicomp.trace.options import integer
from roicomp.trace.primitives import arithmetic, movement, promotion, reductions
from roicomp.trace.scope import current_trace, trace_error, trace_of
from roicomp.trace.sizes import example
from roicomp.trace.tracing import Tensor
from roicomp_dialects.declarations import OPS
from roicomp_dialects.declarations.tensor import ElementwiseDef


def _ufunc(function: Callable[..., Tensor], *leading: Any) -> Callable[..., Any]:
    return lambda *inputs: as_new(function(current_trace(), *leading, *inputs), *inputs)


def _truth(value: Any) -> Any:
    return as_ndarray(value).astype(bool)


def _floats(value: Any) -> Any:
    """Most ufuncs convert integers to the smallest float type that holds them."""
    x = as_ndarray(value)
    return x if x.element in FLOATS else x.astype(promotion.promote(x.element, "float16"))


def _scaled(function: Callable[[Any], Any], factor: float, value: Any) -> Any:
    """A function times a factor, rounded once."""
    x = _floats(value)
    return (function(x if x.element == "float64" else x.astype("float32")) * factor).astype(x.element)


@implements(np.where)
def _where(condition: Any, *values: Any) -> Any:
    if len(values) != 2:
        raise trace_error(f"np.where needs three arguments here. With one, {REMEDIES['nonzero']}")
    return new_ndarray(arithmetic.where(current_trace(), condition, *values))


def _ceil(x: Any) -> Any:
    return -np.floor(-as_ndarray(x)) if x.element in FLOATS else np.floor(x)


def _sign(value: Any) -> Any:
    x = as_ndarray(value)
    return _where(x > 0, 1, x if x.element[0] == "u" else _where(x < 0, -1, x + 0))[()]


FUNCTIONS |= {
    getattr(np, op.ufunc): _ufunc(arithmetic.elementwise, op)
    for op in OPS.values()
    if isinstance(op, ElementwiseDef) and op.ufunc
}
_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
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
    np.invert: lambda x: ~as_ndarray(x),
    np.isnan: lambda x: np.not_equal(x, x),
    np.isinf: lambda x: abs(_floats(x)) == math.inf,
    np.isfinite: lambda x: abs(_floats(x)) < math.inf,
    np.power: _ufunc(arithmetic.power),
    np.square: lambda x: np.power(x, 2),
    np.exp2: lambda x: np.power(2.0, _floats(x)),
    np.log10: partial(_scaled, np.log2, math.log10(2)),
    np.absolute: lambda x: as_new(arithmetic.absolute(current_trace(), as_ndarray(x)), x),
    np.positive: lambda x: +as_ndarray(x),
    np.sign: _sign,
    np.ceil: _ceil,
    np.trunc: lambda x: _where(np.less(x, 0), np.ceil(x), np.floor(x))[()],
    np.divmod: lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    **dict.fromkeys((np.deg2rad, np.radians), partial(_scaled, operator.pos, math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), partial(_scaled, operator.pos, 180 / math.pi)),
}
FUNCTIONS.update(_UFUNCS.items())


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    return as_new(arithmetic.clip(current_trace(), a, *bounds), a)


@implements(np.round, np.around)
def _round(a: Any, decimals: Any = 0) -> Any:
    places = integer(decimals, "decimals", -308, 308)
    if a.element == "bool" or (places < 0 and a.element not in FLOATS) or (places and a.kind == "torch"):
        raise trace_error(f"{a.element} cannot be rounded so; scale it as a float, and round to 0 decimals")
    if places == 0 or a.element not in FLOATS:
        return np.rint(a) if a.element in FLOATS else +a.copy()
    factor, x = 10.0 ** abs(places), as_ndarray(a)
    return np.rint(x * factor) / factor if places > 0 else np.rint(x / factor) * factor


def reduce(name: str, a: Tensor, axis: Any = None, *, keepdims: Any = False) -> Any:
    """`np.sum(a)` calls `a.sum()`, so on a tensor it has PyTorch's meaning."""
    is_logic = name in ("any", "all")
    if a.kind == "torch" and isinstance(axis, tuple | list) and not axis and not is_logic:
        axis = None  # PyTorch takes no axes to mean all
    if not a.shape and type(axis) is int and axis in (0, -1):
        axis = None  # both libraries allow these for a scalar
    trace = trace_of(a)
    y = as_new(reductions.BY_NAME[name](trace, movement.as_typed(trace, a), axis, keepdims), a)
    return y.astype("uint8") if is_logic and (a.kind, a.element) == ("torch", "uint8") else y


FUNCTIONS |= {getattr(np, name): partial(reduce, name) for name in reductions.BY_NAME}
FUNCTIONS |= {
    np.amax: FUNCTIONS[np.max],
    np.amin: FUNCTIONS[np.min],
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: _truth(a).sum(axis, keepdims=keepdims),
}


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_ndarray(x) if x.element in FLOATS else as_ndarray(x).astype("float64")
    count = x.ndim if axis is None else len(movement.normalize_axes(axis, x.ndim))
    if ord is None or (ord, count) in ((2, 1), ("fro", 2)):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if count != 1 or ord not in (1, math.inf):
        raise trace_error(
            f"np.linalg.norm with ord={ord!r} over {count} axes cannot be traced; write its sum"
        )
    is_empty = example(x.shape[movement.normalize_axes(axis or 0, x.ndim)[0]]) == 0  # then every norm is 0
    return (np.sum if ord == 1 or is_empty else np.max)(abs(x), axis, keepdims=keepdims)
