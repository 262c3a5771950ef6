"""Tracing the ops that move elements without computing on them: casts, reshapes, slices and joins."""

from collections.abc import Sequence
from functools import reduce
from numbers import Integral
from operator import is_
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.runtime.arrays import result_layout
from roicomp.trace.options import integer
from roicomp.trace.primitives.promotion import promote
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
    pin,
    product,
    show,
    static,
)
from roicomp.trace.tracing import Tensor, Trace
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS
from roicomp_dialects.declarations.tensor_ops import TRANSPOSE


def dense_layout(x: Tensor) -> str:
    return result_layout(x.layout)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def as_sequence(value: Any) -> Sequence[Any]:
    """NumPy takes axes and sizes singly, or in any sequence."""
    if isinstance(value, list | tuple | range):
        return value
    return value.tolist() if isinstance(value, np.ndarray) and value.ndim else (value,)


def normalize_axis(axis: Any, rank: int) -> int:
    return integer(axis, "axis", -rank, rank - 1) % rank


def normalize_axes(axis: Any, rank: int) -> list[int]:
    axes = [normalize_axis(one, rank) for one in as_sequence(axis)]
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"axis must name each axis at most once, got {axis}")
    return axes


def holds_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_traced, value))
    return isinstance(value, (Tensor, Dim))


def as_tensor(trace: Trace, value: Any, name: str = "operand") -> Tensor:
    """Like `Trace.tensor`, and also stacks a list that holds traced values."""
    if isinstance(value, Tensor) and value.owner is trace.owner and value.number is None:
        return value
    if isinstance(value, (list, tuple)) and holds_traced(value):
        return stack(trace, value)
    return trace.tensor(value, name)


def cast(trace: Trace, x: Tensor, element: str) -> Tensor:
    if x.element == element:
        return x
    if element == "bool":  # anything but 0 is true, NaN too
        numbers = [
            trace.full(n, (1,) * len(x.shape), each)
            for n, each in ((0, x.element), (0, element), (1, element))
        ]
        result = (x.shape, element, dense_layout(x))
        return trace.emit("roi.select", result, (("predicate", "eq"),), inputs=[x, *numbers])
    return copied(trace, x, element)


def copied(trace: Trace, x: Tensor, element: str) -> Tensor:
    """A cast that is recorded even if the type stays the same."""
    if x.layout.startswith("strided"):
        pin_colours(x.shape)
    return trace.emit("roi.cast", (x.shape, element, dense_layout(x)), input=x)


def reshaped(trace: Trace, x: Tensor, shape: Shape) -> Tensor:
    """`reshape` without its checks."""
    if len(shape) == len(x.shape) and all(map(is_, shape, x.shape)):
        return x
    return trace.emit("roi.reshape", (shape, x.element, "contiguous"), input=x)


def pinned(trace: Trace, x: Tensor, axis: int, name: str, value: int | None = None) -> Tensor:
    """`x` with a static size on `axis`: `value`, or this call's. The kernel refuses any other."""
    size: Any = x.shape[axis]
    if static(size) is not None:
        return x
    value = example(size) if value is None else value
    if value is None:
        raise ArgumentError(
            f"{name} needs a static size on axis {axis}, got {show(x.shape)}; put it in the Spec"
        )
    if not pin(size, value):
        # The size is computed. If it comes from one size of an argument, pin that. Leave axis 0 dynamic,
        # since it counts images or boxes, and would cost a kernel for each count.
        source: Any
        source, *others = trace.sources_of([size]) or [size]
        if (
            others
            or example(size) != value
            or not isinstance(source.key, tuple)
            or source.key[1:] in ((), (0,))
        ):
            return reshaped(trace, x, with_size(x.shape, axis, value))
        source.key, size.key = source.example, value
    return x


def broadcast(trace: Trace, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Shape]:
    """Give tensors one rank, and a static 1 wherever one of them must stretch. Also give their shape."""
    first = tensors[0].shape if tensors else ()
    if len(tensors) < 2 or all([x.shape is first for x in tensors]):
        return list(tensors), first
    rank = max([len(x.shape) for x in tensors])
    ranked = [reshaped(trace, x, (1,) * (rank - len(x.shape)) + x.shape) for x in tensors]
    shape = []
    for axis, sizes in enumerate(zip(*[x.shape for x in ranked])):
        common: Size = 1
        for size in [size for size in sizes if example(size) != 1] or sizes:
            if static(common) != 1 and static(size) != 1 and not agree(common, size):
                raise ArgumentError(f"shapes {' and '.join(show(x.shape) for x in tensors)} do not broadcast")
            if static(common) == 1 or static(size) not in (None, 1):
                common = size
        for k, size in enumerate(sizes):
            if example(size) == 1 != example(common):
                ranked[k] = pinned(trace, ranked[k], axis, "an operand")
        shape.append(common)
    if rank > 2 and any([static(x.shape[-2]) == 1 != static(x.shape[-1]) for x in ranked]):
        pin_colours(*[x.shape for x in ranked])  # one has a value for each colour
    return ranked, tuple(shape)


def broadcast_to(trace: Trace, x: Tensor, shape: Shape) -> Tensor:
    ranked = reshaped(trace, x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    for axis, (size, whole) in enumerate(zip(ranked.shape, shape)):
        if example(size) == 1 and size is not whole:
            ranked = pinned(trace, ranked, axis, "an operand")
    if len(x.shape) > len(shape) or not all(
        static(a) == 1 or agree(a, b) for a, b in zip(ranked.shape, shape)
    ):
        raise ArgumentError(f"shape {show(x.shape)} does not broadcast to {show(shape)}")
    return trace.emit("roi.broadcast", (shape, x.element, "contiguous"), input=ranked)


def iota(trace: Trace, size: Size, trailing: int = 0) -> Tensor:
    """The positions along an axis, which broadcast over `trailing` further axes."""
    positions = trace.emit("roi.iota", ((size,), "int64", "contiguous"))
    return reshaped(trace, positions, (size, *[1] * trailing))


def pin_colours(*shapes: Shape) -> None:
    """Make a short last axis static, since an op that steps through pixels is vectorised only then."""
    for shape in shapes:
        if len(shape) > 2 and (count := example(shape[-1]) or 0) in range(2, FEW_CHANNELS + 1):
            pin(shape[-1], count)


def _count(shape: Sequence[Size]) -> Size | None:
    sizes = examples(shape)
    return None if None in sizes else product(sizes)


def _missing_size(whole: Shape, others: Sequence[Size]) -> Size | None:
    """The -1 of a reshape. Shared sizes cancel, so [K, C, P, Q] to [K, -1] is static and works for K = 0."""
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
    shape = as_sequence(shape)
    if not all(isinstance(size, (int, Dim, Integral)) for size in shape):
        raise ArgumentTypeError(f"reshape takes ints and sizes from .shape, got {shape}")
    sizes: list[Any] = [as_size(size) for size in shape]
    asked = sizes.copy()

    def refusal(reason: str) -> ArgumentError:
        return ArgumentError(f"cannot reshape {show(x.shape)} to {show(asked)}: {reason}")

    negative = [axis for axis, size in enumerate(examples(sizes)) if size is not None and size < 0]
    if negative:
        axis = negative[0]
        # NumPy takes any negative size for -1. Reading a dynamic one makes a lowered kernel insist on it.
        if len(negative) > 1 or (int(sizes[axis]) != -1 and x.kind == "torch"):
            raise refusal("sizes must be 0 or more, with at most one -1")
        sizes[axis] = _missing_size(x.shape, sizes[:axis] + sizes[axis + 1 :])
        if sizes[axis] is None:
            raise refusal("-1 is ambiguous beside a size of 0")
    if len({_count(x.shape), _count(sizes)} - {None}) > 1:
        raise refusal("the number of elements differs")
    return reshaped(trace, x, tuple(sizes))


def transpose(trace: Trace, x: Tensor, axes: Any = None) -> Tensor:
    unchanged = tuple(range(len(x.shape)))
    order = unchanged[::-1] if axes is None else tuple(normalize_axes(axes, len(x.shape)))
    if len(order) != len(unchanged):
        raise ArgumentError(f"transpose needs each axis of {show(x.shape)} once, got {axes}")
    if order == unchanged:
        return x
    shape: Any = TRANSPOSE.shape({"axes": order}, x.shape)
    pin_colours(x.shape, shape)
    # NHWC to NCHW moves nothing if the result is channels-last. But a computed batch of pictures costs no
    # more to store as contiguous NCHW, which is what a network wants.
    pictures = x.id >= 0 and static(x.shape[-1]) in range(FEW_CHANNELS + 1)
    stays = order == (0, 3, 1, 2) and x.layout == "contiguous" and not pictures
    layout = "channels_last" if stays else "contiguous"
    result = (shape, x.element, layout)
    return trace.emit("roi.transpose", result, (("axes", order),), input=x)


def concatenate(trace: Trace, parts: Sequence[Any], axis: Any = 0) -> Tensor:
    tensors = [as_tensor(trace, part, "part") for part in parts]
    first = tensors[0]
    axis = normalize_axis(axis, len(first.shape))
    for x in tensors:
        fits = len(x.shape) == len(first.shape)
        if not fits or not all(
            agree(a, b) for k, (a, b) in enumerate(zip(first.shape, x.shape)) if k != axis
        ):
            raise ArgumentError(
                f"cannot concatenate {show(first.shape)} and {show(x.shape)} along axis {axis}"
            )
    if axis == len(first.shape) - 1:
        pin_colours(*[x.shape for x in tensors])
    element = reduce(promote, [x.element for x in tensors])
    shape = with_size(first.shape, axis, sum(x.shape[axis] for x in tensors))
    inputs = [cast(trace, x, element) for x in tensors]
    return trace.emit(
        "roi.concatenate", (shape, element, dense_layout(first)), (("axis", axis),), inputs=inputs
    )


def as_typed(trace: Trace, value: Any, name: str = "operand") -> Tensor:
    """Like `as_tensor`, but a Python number gets the type that `np.asarray` would give it."""
    if isinstance(value, (int, np.integer, np.bool_, Dim)):
        return typed_integer(trace, value)
    x = as_tensor(trace, value, name)
    return copied(trace, x, x.element) if x.weak else x


def typed_integer(trace: Trace, value: Any) -> Tensor:
    element = (value.element or "int64") if isinstance(value, Dim) else np.asarray(value).dtype.name
    if element == "object":
        raise trace_error(f"{value} does not fit in 64 bits")
    x = trace.full(value, (), element)
    x.kind = "scalar"
    return x


def stack(trace: Trace, parts: Sequence[Any], axis: Any = 0) -> Tensor:
    tensors = [as_typed(trace, part, "part") for part in parts]
    axis = normalize_axis(axis, len(tensors[0].shape) + 1)
    return concatenate(
        trace, [reshaped(trace, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in tensors], axis
    )


def sliced(trace: Trace, x: Tensor, axis: int, start: Size, size: Size, step: int = 1) -> Tensor:
    """`size` elements from `start` on one axis. The caller has checked that they fit."""
    if step != 1 or axis == len(x.shape) - 1:
        pin_colours(x.shape)
    result = (with_size(x.shape, axis, size), x.element, dense_layout(x))
    return trace.emit("roi.slice", result, (("axis", axis), ("step", step)), (("start", start),), input=x)
