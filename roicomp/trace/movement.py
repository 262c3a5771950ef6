"""Tracing the ops that move elements without computing on them: casts, reshapes, slices and joins."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.runtime.arrays import FLOATS, result_layout
from roicomp.trace.options import integer
from roicomp.trace.promotion import common_element
from roicomp.trace.scope import trace_error
from roicomp.trace.sizes import (
    Dim,
    Shape,
    Size,
    agree,
    as_size,
    combine,
    example,
    examples,
    minus_one_if_negative,
    pin,
    product,
    show,
    static,
)
from roicomp.trace.tracing import Tensor, Trace

MAX_STEP = 2**31 - 1
MAX_BOUND = 2**61  # keeps sums of slice bounds within 64 bits


def dense_layout(x: Tensor) -> str:
    return result_layout(x.layout)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def axis_of(x: Tensor, axis: Any) -> int:
    rank = len(x.shape)
    if type(axis) is int and -rank <= axis < rank:  # spares building the message
        return axis % rank
    return integer(axis, f"an axis of a tensor of shape {show(x.shape)}", -rank, rank - 1) % rank


def holds_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_traced, value))
    return isinstance(value, (Tensor, Dim))


def as_tensor(trace: Trace, value: Any, name: str = "operand") -> Tensor:
    """Like `Trace.tensor`, and also stacks a list that holds traced values."""
    if isinstance(value, (list, tuple)) and holds_traced(value):
        return stack(trace, value)
    return trace.tensor(value, name)


def cast(trace: Trace, x: Tensor, element: str) -> Tensor:
    if x.element == element:
        return x
    if element == "bool":  # anything but 0 is true, NaN too
        x = x if x.element in FLOATS else cast(trace, x, "float32")
        zero, one = (trace.full(number, (1,) * len(x.shape), x.element) for number in (0, 1))
        result = (x.shape, x.element, dense_layout(x))
        x = trace.emit("roi.select", result, (("predicate", "eq"),), inputs=[x, zero, zero, one])
    return copied(trace, x, element)


def copied(trace: Trace, x: Tensor, element: str) -> Tensor:
    return trace.emit("roi.cast", (x.shape, element, dense_layout(x)), input=x)


def reshaped(trace: Trace, x: Tensor, shape: Shape) -> Tensor:
    """For a shape that is known to fit."""
    if len(shape) == len(x.shape) and all(a is b for a, b in zip(shape, x.shape)):
        return x
    return trace.emit("roi.reshape", (shape, x.element, "contiguous"), input=x)


def pinned(trace: Trace, x: Tensor, axis: int, name: str, value: int | None = None) -> Tensor:
    """`x` with a static size on `axis`: `value`, or this call's. The kernel refuses any other."""
    size = x.shape[axis]
    if static(size) is not None:
        return x
    value = example(size) if value is None else value
    if value is None:
        raise ArgumentError(
            f"{name} needs a static size on axis {axis}, got {show(x.shape)}; put it in the Spec"
        )
    # Pinning what a computed size depends on would cost a kernel for each N or K; a reshape checks it.
    return x if pin(size, value) else reshaped(trace, x, with_size(x.shape, axis, value))


def _count(shape: Sequence[Size]) -> Size | None:
    sizes = examples(shape)
    return None if None in sizes else product(sizes)


def _missing_size(whole: Shape, others: Sequence[Size]) -> Size | None:
    """Shared sizes cancel, so that [K, C, P, Q] to [K, -1] gives a static size and works for K = 0."""
    above, below = list(whole), []
    for size in others:
        position = next((k for k, other in enumerate(above) if other is size), None)
        if position is None:
            below.append(size)
        else:
            del above[position]
    if _count(below) == 0:
        return None
    factor: Any = product(size for size in above if static(size) is not None)
    divisor = product(below)
    if isinstance(divisor, int) and factor % divisor == 0:
        return product(size for size in above if static(size) is None) * (factor // divisor)
    return combine("div", product(above), divisor)


def reshape(trace: Trace, x: Tensor, shape: Any) -> Tensor:
    shape = shape if isinstance(shape, list | tuple) else (shape,)
    if not all(isinstance(size, (int, Dim, Integral)) for size in shape):
        raise ArgumentTypeError(f"reshape takes ints and sizes from .shape, got {shape}")
    sizes: list[Any] = [as_size(size) for size in shape]
    asked = sizes.copy()

    def refusal(reason: str) -> ArgumentError:
        return ArgumentError(f"cannot reshape {show(x.shape)} to {show(asked)}: {reason}")

    negative = [axis for axis, size in enumerate(examples(sizes)) if size is not None and size < 0]
    if negative:
        axis = negative[0]
        if len(negative) > 1 or static(sizes[axis]) != -1:
            raise refusal("sizes must be 0 or more, with at most one -1")
        sizes[axis] = _missing_size(x.shape, sizes[:axis] + sizes[axis + 1 :])
        if sizes[axis] is None:
            raise refusal("-1 is ambiguous beside a size of 0")
    if len({_count(x.shape), _count(sizes)} - {None}) > 1:
        raise refusal("the number of elements differs")
    return reshaped(trace, x, tuple(sizes))


def transpose(trace: Trace, x: Tensor, axes: Sequence[Any] | None = None) -> Tensor:
    unchanged = tuple(range(len(x.shape)))
    order = unchanged[::-1] if axes is None else tuple([axis_of(x, axis) for axis in axes])
    if tuple(sorted(order)) != unchanged:
        raise ArgumentError(f"transpose needs each axis of {show(x.shape)} once, got {axes}")
    if order == unchanged:
        return x
    # NHWC to NCHW moves nothing if the result is channels-last.
    layout = "channels_last" if order == (0, 3, 1, 2) and x.layout == "contiguous" else "contiguous"
    result = (tuple([x.shape[axis] for axis in order]), x.element, layout)
    return trace.emit("roi.transpose", result, (("axes", order),), input=x)


def concatenate(trace: Trace, parts: Sequence[Any], axis: Any = 0) -> Tensor:
    tensors = [as_tensor(trace, part, "part") for part in parts]
    first = tensors[0]
    axis = axis_of(first, axis)
    for x in tensors:
        fits = len(x.shape) == len(first.shape)
        if not fits or not all(
            agree(a, b) for k, (a, b) in enumerate(zip(first.shape, x.shape)) if k != axis
        ):
            raise ArgumentError(
                f"cannot concatenate {show(first.shape)} and {show(x.shape)} along axis {axis}"
            )
    element = common_element(tensors)
    shape = with_size(first.shape, axis, sum(x.shape[axis] for x in tensors))
    inputs = [cast(trace, x, element) for x in tensors]
    return trace.emit(
        "roi.concatenate", (shape, element, dense_layout(first)), (("axis", axis),), inputs=inputs
    )


def _part(trace: Trace, value: Any) -> Tensor:
    """Where NumPy makes an array of a Python number, the number has a type."""
    if isinstance(value, (int, np.integer, Dim)):
        return typed_integer(trace, value)
    return as_tensor(trace, value, "part")


def typed_integer(trace: Trace, value: Any) -> Tensor:
    element = (value.element or "int64") if isinstance(value, Dim) else np.asarray(value).dtype.name
    if element == "object":
        raise trace_error(f"{value} does not fit in 64 bits")
    x = trace.full(value, (), element)
    x.kind = "scalar"
    return x


def stack(trace: Trace, parts: Sequence[Any], axis: Any = 0) -> Tensor:
    tensors = [_part(trace, part) for part in parts]
    rank = len(tensors[0].shape) + 1
    axis = integer(axis, "axis", -rank, rank - 1) % rank
    return concatenate(
        trace, [reshaped(trace, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in tensors], axis
    )


def sliced(trace: Trace, x: Tensor, axis: int, start: Size, size: Size, step: int = 1) -> Tensor:
    """For a range that is known to fit."""
    result = (with_size(x.shape, axis, size), x.element, dense_layout(x))
    return trace.emit("roi.slice", result, (("axis", axis), ("step", step)), (("start", start),), input=x)


def _position(index: Any, length: Size) -> Size:
    """Negative indices count from the end."""
    if not isinstance(index, (int, Dim, Integral)) or isinstance(index, bool):
        raise trace_error(
            f"a traced tensor takes ints, slices of ints, None and ... as indices, got {type(index).__name__}"
        )
    index = as_size(index)
    if isinstance(index, int):
        index = max(-MAX_BOUND, min(index, MAX_BOUND))
        return index + length if index < 0 else index
    return index - length * minus_one_if_negative(index)


def _slice(trace: Trace, x: Tensor, axis: int, index: slice) -> Tensor:
    length = x.shape[axis]
    step = 1 if index.step is None else integer(index.step, "a slice's step", -MAX_STEP, MAX_STEP)
    if step == 0:
        raise ArgumentError("a slice's step must not be 0")
    if index.start is None and index.stop is None and abs(step) == 1:
        return x if step == 1 else sliced(trace, x, axis, combine("max", length - 1, 0), length, step)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def bound(given: Any, default: Size) -> Size:
        return (
            default if given is None else combine("min", combine("max", _position(given, length), low), high)
        )

    if step > 0:
        start = bound(index.start, low)
        span = bound(index.stop, high) - start
    else:
        start = bound(index.start, high)
        span = start - bound(index.stop, low)
        start = combine("max", start, 0)
    size = combine("div", combine("max", span + (abs(step) - 1), 0), abs(step))
    return sliced(trace, x, axis, start, size, step)


def index(trace: Trace, x: Tensor, key: Any) -> Tensor:
    """NumPy's basic indexing."""
    items = key if isinstance(key, tuple) else (key,)
    dots = [position for position, item in enumerate(items) if item is ...]
    spare = len(x.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(dots) > 1:
        raise ArgumentError(f"too many indices for a tensor of shape {show(x.shape)}")
    at = dots[0] if dots else len(items)
    shape: list[Size] = []
    axis = 0
    for item in (*items[:at], *[slice(None)] * spare, *items[at + 1 :]):
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, slice):
            x = _slice(trace, x, axis, item)
            shape.append(x.shape[axis])
        else:
            start = _position(item, x.shape[axis])
            position, length = example(start), example(x.shape[axis])
            if position is not None and length is not None and not 0 <= position < length:
                raise ArgumentError(f"index {item} is outside axis {axis}, which has size {length}")
            x = sliced(trace, x, axis, start, 1)
        axis += 1
    return reshaped(trace, x, tuple(shape))
