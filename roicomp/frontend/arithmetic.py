"""Tracing elementwise ops and reductions, with NumPy's broadcasting."""

from typing import Any

from roicomp.errors import ArgumentError
from roicomp.frontend.movement import as_tensor, axis_of, cast, common_float, pinned, reshaped
from roicomp.frontend.options import flag
from roicomp.frontend.scope import trace_error
from roicomp.frontend.sizes import Shape, agree, example, pin, show, static
from roicomp.frontend.tracing import Tensor, Trace, is_number

MAX_POWER = 64


def _stretches(x: Tensor, shape: Shape) -> bool:
    return any(static(size) == 1 and static(whole) != 1 for size, whole in zip(x.shape, shape))


def _broadcast(trace: Trace, a: Tensor, b: Tensor) -> tuple[list[Tensor], Shape]:
    """Give two tensors one rank, and a static 1 wherever one of them must stretch."""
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


def _operand(trace: Trace, value: Any) -> Tensor:
    x = as_tensor(trace, value)
    if x is not value:
        # The 1s of a closed-over [1, C, 1, 1] are there to stretch, also in a call that has just one box.
        for size in x.shape:
            if example(size) == 1:
                pin(size, 1)
    return x


def elementwise(trace: Trace, op: str, *values: Any) -> Tensor:
    """The unary or binary `roi` op of that name, on tensors, arrays and numbers."""
    numbers = list(map(is_number, values))
    tensors = [_operand(trace, value) for value, number in zip(values, numbers) if not number]
    element, weak = common_float(tensors), all([x.weak for x in tensors])
    tensors = [cast(trace, x, element) for x in tensors]
    shape = tensors[0].shape if tensors else ()
    if len(tensors) == 2:
        tensors, shape = _broadcast(trace, *tensors)
    last = any([x.layout == "channels_last" and not _stretches(x, shape) for x in tensors])
    inputs = [
        trace.full(value, (1,) * len(shape), element) if number else tensors.pop(0)
        for value, number in zip(values, numbers)
    ]
    result = (shape, element, "channels_last" if last else "contiguous")
    y = trace.emit(op, result, input=inputs) if len(inputs) == 1 else trace.emit(op, result, inputs=inputs)
    y.weak = weak
    return y


def power(trace: Trace, base: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, int | float) and getattr(exponent, "shape", None) == ():
        exponent = exponent if isinstance(exponent, Tensor) else exponent.item()
    known = isinstance(exponent, int | float) and abs(exponent) <= MAX_POWER
    if not known or (exponent % 1 and abs(exponent) != 0.5):
        raise trace_error(f"** takes ±0.5 or a constant whole exponent within ±{MAX_POWER}, got {exponent!r}")
    if exponent < 0:
        return elementwise(trace, "roi.div", 1.0, power(trace, base, -exponent))
    if exponent == 0.5:
        return elementwise(trace, "roi.sqrt", base)
    x = as_tensor(trace, base)
    x = cast(trace, x, common_float([x]))
    if exponent == 0:
        return trace.tensor(1.0) if x.weak else trace.full(1.0, x.shape, x.element)
    if exponent == 1:
        return x
    half = power(trace, x, exponent // 2)
    square = elementwise(trace, "roi.mul", half, half)
    return elementwise(trace, "roi.mul", square, x) if exponent % 2 else square


def clip(trace: Trace, x: Any, low: Any, high: Any) -> Tensor:
    x = as_tensor(trace, x) if low is None else elementwise(trace, "roi.maximum", x, low)
    return x if high is None else elementwise(trace, "roi.minimum", x, high)


def reduction(trace: Trace, op: str, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    given = range(len(x.shape)) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    axes = tuple(sorted({axis_of(x, one) for one in given}))
    if len(axes) != len(given):
        raise ArgumentError(f"axis must name each axis at most once, got {axis}")
    if op == "roi.max" and any(example(x.shape[one]) == 0 for one in axes):
        raise ArgumentError(f"max over axes {axes} of shape {show(x.shape)} has no element to take")
    x = cast(trace, x, common_float([x]))
    kept = tuple([size for one, size in enumerate(x.shape) if one not in axes])
    y = trace.emit(op, (kept, x.element, "contiguous"), (("axes", axes),), input=x) if axes else x
    if flag(keepdims, "keepdims"):
        return reshaped(trace, y, tuple([1 if one in axes else size for one, size in enumerate(x.shape)]))
    return y
