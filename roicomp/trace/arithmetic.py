"""Tracing elementwise ops and reductions, with NumPy's broadcasting."""

from typing import Any

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.runtime.arrays import FLOATS
from roicomp.trace import promotion
from roicomp.trace.movement import as_tensor, axis_of, cast, copied, pinned, reshaped, typed_integer
from roicomp.trace.options import flag
from roicomp.trace.scope import trace_error
from roicomp.trace.sizes import Dim, Shape, agree, example, pin, show, static
from roicomp.trace.tracing import Tensor, Trace, is_number

MAX_POWER = 64

_GROUPS = {1: "input", 2: "inputs"}
_HALVES = ("float16", "bfloat16")
_ON_BOOLS = {"roi.add": "roi.maximum", "roi.sub": None, "roi.neg": None}


def _stretches(x: Tensor, shape: Shape) -> bool:
    return any(static(size) == 1 and static(whole) != 1 for size, whole in zip(x.shape, shape))


def _broadcast(trace: Trace, a: Tensor, b: Tensor) -> tuple[list[Tensor], Shape]:
    """Give two tensors one rank, and a static 1 wherever one of them must stretch."""
    if a.shape is b.shape:
        return [a, b], a.shape
    rank = max(len(a.shape), len(b.shape))
    pair = [reshaped(trace, x, (1,) * (rank - len(x.shape)) + x.shape) for x in (a, b)]
    shape = []
    for axis, (m, n) in enumerate(zip(pair[0].shape, pair[1].shape)):
        if m is n or static(n) == 1:
            shape.append(m)
        elif static(m) == 1:
            shape.append(n)
        elif (example(m) == 1) != (example(n) == 1):
            single = 0 if example(m) == 1 else 1
            pair[single] = pinned(trace, pair[single], axis, "an operand")
            shape.append(m if single else n)
        elif agree(m, n):
            shape.append(m if static(n) is None else n)
        else:
            raise ArgumentError(f"shapes {show(a.shape)} and {show(b.shape)} do not broadcast")
    return pair, tuple(shape)


def _operand(trace: Trace, value: Any) -> Any:
    """A tensor, or else a number with no type of its own."""
    if isinstance(value, (np.integer, np.bool_)) or (type(value) is Dim and value.element):
        return typed_integer(trace, value)
    if is_number(value):
        return value
    x = as_tensor(trace, value)
    if x is not value:
        # The 1s of a closed-over [1, C, 1, 1] are there to stretch, also in a call that has just one box.
        for size in x.shape:
            if example(size) == 1:
                pin(size, 1)
    return x


def _element(op: str, operands: list[Any], by_torch: bool) -> str:
    element = promotion.torch_element(operands) if by_torch else promotion.numpy_element(operands)
    if element in FLOATS:
        return element
    if op == "roi.div":
        return promotion.torch_float() if by_torch else "float64"
    return promotion.promote(element, "float32") if op in ("roi.exp", "roi.sqrt", "roi.sigmoid") else element


def _require_fit(number: Any, element: str) -> None:
    value = example(number)
    if (
        element != "bool"
        and value is not None
        and not np.iinfo(element).min <= value <= np.iinfo(element).max
    ):
        raise trace_error(f"{value} does not fit in {element}; widen the array with astype first")


def _repeats_sequence(a: Any, b: Any) -> bool:
    x, other = (a, b) if isinstance(b, (list, tuple)) else (b, a)
    return isinstance(other, (list, tuple)) and not x.shape and x.element not in FLOATS


def elementwise(trace: Trace, op: str, *values: Any, native: bool = False) -> Tensor:
    """The unary or binary `roi` op of that name, on tensors, arrays and numbers.

    A `native` op is an operator or a method: on tensors it has PyTorch's types, and on floats gives a float.
    """
    operands = [_operand(trace, value) for value in values]
    if native and op == "roi.mul" and _repeats_sequence(*values):
        raise trace_error("a list or tuple times an integer scalar repeats it; make it an array first")
    by_torch = native and trace.on_torch and promotion.are_torch(operands)
    element = computed = _element(op, operands, by_torch)
    if element == "bool":
        if (on_bools := _ON_BOOLS.get(op, op)) is None:
            raise trace_error("bools cannot be subtracted or negated; convert them with astype first")
        op = on_bools
    scales_half = by_torch and element in _HALVES and op in ("roi.mul", "roi.div")
    if scales_half and not all([isinstance(x, Tensor) and x.shape for x in operands]):
        computed = "float32"  # PyTorch does not round a scalar factor to 16 bits
    y = _emit(trace, op, operands, computed)
    y.weak = native and all([x.weak for x in operands if isinstance(x, Tensor)])
    return cast(trace, y, element)


def _emit(trace: Trace, op: str, operands: list[Any], element: str) -> Tensor:
    numbers = [not isinstance(x, Tensor) or x.number is not None for x in operands]
    tensors = [cast(trace, x, element) for x, number in zip(operands, numbers) if not number]
    shape = tensors[0].shape if tensors else ()
    if len(tensors) == 2:
        tensors, shape = _broadcast(trace, *tensors)
    layout, inputs = "contiguous", []
    for x, number in zip(operands, numbers):
        if number:
            if element not in FLOATS:
                _require_fit(x, element)
            x = trace.full(x, (1,) * len(shape), element)
        else:
            x = tensors.pop(0)
            if x.layout == "channels_last" and not _stretches(x, shape):
                layout = x.layout
        inputs.append(x)
    return trace.emit_many(op, ((shape, element, layout),), (), (), {_GROUPS[len(inputs)]: inputs})[0]


def float_function(trace: Trace, op: str, value: Any) -> Tensor:
    """NumPy's exp or sqrt, which give integers the smallest float type that holds them."""
    x = as_tensor(trace, value)
    return elementwise(
        trace, op, cast(trace, x, promotion.promote(x.element, "float16")) if x.element not in FLOATS else x
    )


def absolute(trace: Trace, x: Tensor, native: bool = False) -> Tensor:
    if x.element == "bool" or x.element.startswith("uint"):
        return x
    y = elementwise(
        trace, "roi.maximum", x, elementwise(trace, "roi.sub", 0, x, native=native), native=native
    )
    return elementwise(trace, "roi.add", y, 0, native=native)  # the sum turns -0 into 0


def power(trace: Trace, base: Any, exponent: Any, native: bool = False) -> Tensor:
    is_array = not isinstance(exponent, Tensor) and getattr(exponent, "shape", None) == ()
    number = exponent.item() if is_array else exponent
    known = isinstance(number, int | float) and abs(number) <= MAX_POWER
    if not known or (number % 1 and abs(number) != 0.5):
        raise trace_error(f"** takes ±0.5 or a constant whole exponent within ±{MAX_POWER}, got {exponent!r}")
    x = as_tensor(trace, base)
    operands = [x, _operand(trace, exponent)]
    element = _element("roi.mul", operands, native and promotion.are_torch(operands))
    if x.element == "bool" or (element not in FLOATS and number < 0):
        raise trace_error(f"{x.element} ** {number} cannot be traced; convert it to a float type first")
    wide = cast(trace, x, "float32" if element in _HALVES else element)  # so that it is rounded once
    y = cast(trace, _power(trace, wide, number), element)
    if y is not x:
        y.weak = native and x.weak and not is_array
    elif x.weak and (is_array or not native):
        y = copied(trace, x, element)
    return y


def _power(trace: Trace, x: Tensor, exponent: float) -> Tensor:
    if exponent < 0:
        return elementwise(trace, "roi.div", 1.0, _power(trace, x, -exponent))
    if exponent == 0.5:
        return elementwise(trace, "roi.sqrt", x)
    if exponent == 0:
        return trace.full(1, x.shape, x.element)
    if exponent == 1:
        return x
    half = _power(trace, x, exponent // 2)
    square = elementwise(trace, "roi.mul", half, half)
    return elementwise(trace, "roi.mul", square, x) if exponent % 2 else square


def clip(trace: Trace, value: Any, low: Any, high: Any, native: bool = False) -> Tensor:
    x = as_tensor(trace, value)
    if promotion.category(x.element) == promotion.INTEGER:  # NumPy drops a bound that the type cannot pass
        limits = np.iinfo(x.element)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    bounds = {
        op: _operand(trace, b) for op, b in (("roi.maximum", low), ("roi.minimum", high)) if b is not None
    }
    operands = [x, *bounds.values()]
    element = _element("roi.maximum", operands, native and promotion.are_torch(operands))
    x = copied(trace, x, element) if x.weak and element == x.element else cast(trace, x, element)
    for op, bound in bounds.items():
        x = _emit(trace, op, [x, bound], element)
    return x


def _reduced_element(op: str, x: Tensor) -> str:
    if x.element in FLOATS or op == "roi.max":
        return x.element
    if op == "roi.mean":
        return "float64"
    return "uint64" if x.element.startswith("uint") and x.kind != "torch" else "int64"


def reduction(trace: Trace, op: str, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    given = range(len(x.shape)) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    axes = tuple(sorted({axis_of(x, one) for one in given}))
    if len(axes) != len(given):
        raise ArgumentError(f"axis must name each axis at most once, got {axis}")
    if op == "roi.max" and any(example(x.shape[one]) == 0 for one in axes):
        raise ArgumentError(f"max over axes {axes} of shape {show(x.shape)} has no element to take")
    x = cast(trace, x, _reduced_element(op, x))
    kept = tuple([size for one, size in enumerate(x.shape) if one not in axes])
    y = trace.emit(op, (kept, x.element, "contiguous"), (("axes", axes),), input=x) if axes else x
    if flag(keepdims, "keepdims"):
        return reshaped(trace, y, tuple([1 if one in axes else size for one, size in enumerate(x.shape)]))
    return y
