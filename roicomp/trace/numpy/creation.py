"""NumPy's functions that make an array.

NumPy hands most of them to a tracer only if it is given as `like=`. Otherwise NumPy makes a plain array from
this call's sizes, and the graph takes that as a closed-over array.
"""

import math
from numbers import Integral
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.runtime.arrays import FLOATS
from roicomp.trace.numpy.aliasing import as_ndarray, new_ndarray
from roicomp.trace.numpy.registry import FUNCTIONS, implements
from roicomp.trace.options import integer
from roicomp.trace.primitives import arithmetic, movement, promotion
from roicomp.trace.scope import current_trace, trace_error
from roicomp.trace.sizes import Dim, Shape, as_size, combine, example, show


def as_shape(shape: Any, name: str = "a shape") -> Shape:
    given = movement.as_sequence(shape)
    sizes = tuple(
        [as_size(n) if isinstance(n, Dim) else integer(n, name, -math.inf, math.inf) for n in given]
    )
    if any((example(size) or 0) < 0 for size in sizes):
        raise ArgumentError(f"{name} must hold sizes of 0 or more, got {show(sizes)}")
    return sizes


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Any:
    if type(fill_value) in (int, float) and dtype is not None:
        element = promotion.element_named(dtype)
        if element in FLOATS or (element != "bool" and arithmetic.fits(fill_value, element)):
            return current_trace().full(fill_value, as_shape(shape), element)
        fill_value = np.full((), fill_value, element)  # NumPy's own cast, or its error
    return new_ndarray(movement.broadcast_to(current_trace(), as_ndarray(fill_value, dtype), as_shape(shape)))


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return full(a.shape if shape is None else shape, fill_value, a.element if dtype is None else dtype)


FUNCTIONS |= {
    np.zeros: lambda shape, dtype=None, order="C": full(shape, 0.0, dtype),
    np.ones: lambda shape, dtype=None, order="C", *, device=None: full(shape, 1.0, dtype),
    np.zeros_like: lambda a, dtype=None, *, shape=None: _full_like(a, 0, dtype, shape=shape),
    np.ones_like: lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape),
}


@implements(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(x, Integral | Dim) for x in (start, stop, step)) or not step:
        raise trace_error("np.arange with like= takes ints and sizes, and no step of 0; scale its result")
    start, stop, step = as_size(start), as_size(stop), int(step)
    count = combine("max", ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step), 0)
    return as_ndarray(new_ndarray(movement.iota(current_trace(), count)) * step + start, dtype)


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, axis: Any = 0) -> Any:
    trace, (count,) = current_trace(), as_shape(num, "num")
    element = promotion.numpy_element([*(arithmetic.as_operand(trace, x) for x in (start, stop)), 1.0])
    start, stop = as_ndarray(start, element), as_ndarray(stop, element)
    delta = stop - start
    positions = new_ndarray(movement.iota(trace, count, delta.ndim))
    y = positions.astype(delta.element) * (delta / combine("max", count - bool(endpoint), 1)) + start
    last = combine("max", count - 1, 1)
    return np.moveaxis(np.where(positions == last, stop, y) if endpoint else y, 0, axis)


@implements(np.asarray)
def _asarray(a: Any, dtype: Any = None) -> Any:
    """As in NumPy, the result shares memory with `a`, so `a` must not change while it is in use."""
    return as_ndarray(current_trace().exposed_tensor(a, "a") if isinstance(a, np.ndarray) else a, dtype)
