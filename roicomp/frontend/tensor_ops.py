"""The public elementwise functions and `concatenate`. They take traced tensors, arrays and numbers."""

from collections.abc import Sequence
from typing import Any

from roicomp.errors import ArgumentTypeError
from roicomp.frontend import arithmetic, movement
from roicomp.frontend.execution import call_op
from roicomp.frontend.pytorch import opaque
from roicomp.frontend.tracing import Tensor, Trace


def _elementwise(trace: Trace, operands: dict[str, Any], op: str) -> Tensor:
    return arithmetic.elementwise(trace, op, *operands.values())


def _concatenate(trace: Trace, operands: dict[str, Any], axis: Any) -> Tensor:
    return movement.concatenate(trace, list(operands.values()), axis)


@opaque
def relu(x: Any) -> Any:
    """max(x, 0) of each element. NaN propagates, and the slope at 0 is 0."""
    return call_op(_elementwise, {"x": x}, ("roi.relu",))


@opaque
def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x)) of each element."""
    return call_op(_elementwise, {"x": x}, ("roi.sigmoid",))


@opaque
def exp(x: Any) -> Any:
    """e to the power of each element."""
    return call_op(_elementwise, {"x": x}, ("roi.exp",))


@opaque
def sqrt(x: Any) -> Any:
    """The square root of each element."""
    return call_op(_elementwise, {"x": x}, ("roi.sqrt",))


@opaque
def minimum(a: Any, b: Any) -> Any:
    """The smaller of each pair, with broadcasting. NaN propagates, and `a` gets the gradient of a tie."""
    return call_op(_elementwise, {"a": a, "b": b}, ("roi.minimum",))


@opaque
def maximum(a: Any, b: Any) -> Any:
    """The larger of each pair, with broadcasting. NaN propagates, and `a` gets the gradient of a tie."""
    return call_op(_elementwise, {"a": a, "b": b}, ("roi.maximum",))


@opaque
def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays whose shapes differ only along `axis`. Mixed types are converted as in arithmetic."""
    if not isinstance(arrays, list | tuple) or not arrays:
        raise ArgumentTypeError(f"arrays must be a list of one or more arrays, got {arrays!r}")
    return call_op(_concatenate, {f"arrays[{position}]": x for position, x in enumerate(arrays)}, (axis,))
