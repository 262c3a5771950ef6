"""The public elementwise functions and `concatenate`. They take traced tensors, arrays and numbers."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from roicomp.errors import ArgumentTypeError
from roicomp.ops.types import ArrayLike, ArrayT
from roicomp.runtime.arrays import FLOATS, as_numpy
from roicomp.trace.execution import call_op
from roicomp.trace.functions import jit
from roicomp.trace.primitives import arithmetic, movement
from roicomp.trace.primitives.promotion import promote
from roicomp.trace.pytorch import opaque
from roicomp.trace.scope import ACTIVE
from roicomp.trace.tracing import Tensor, Trace, is_bool
from roicomp_dialects.declarations import tensor_ops as ops
from roicomp_dialects.declarations.tensor import ElementwiseDef


def _elementwise(trace: Trace, operands: dict[str, Any], op: ElementwiseDef) -> Tensor:
    values = [arithmetic.as_operand(trace, x) for x in operands.values()]
    if op.elements == "float" and isinstance(x := values[0], Tensor) and x.element not in FLOATS:
        values[0] = movement.cast(trace, x, promote(x.element, "float32"))  # where NumPy would take float16
    return arithmetic.elementwise(trace, op, *values)


def _call(body: Callable[..., Tensor], operands: dict[str, Any], option: Any) -> Any:
    """`call_op` is quick, but it passes ints as floats and bools as uint8.

    Beside a float array that changes nothing. Otherwise the call goes through `jit`, which keeps their types.
    """
    if ACTIVE.get() is not None:
        return call_op(body, operands, (option,))
    has_floats = False
    for name, x in operands.items():
        if isinstance(x, np.generic):  # it has a type of its own
            operands[name] = np.asarray(x)
        has_floats = has_floats or _is_float(getattr(x, "dtype", None))
    if has_floats or not any([isinstance(x, (int, list, tuple)) or is_bool(x) for x in operands.values()]):
        return call_op(body, operands, (option,))
    # A list is one operand here, where `jit` would take it apart.
    arrays = {name: as_numpy(x, name) if isinstance(x, list | tuple) else x for name, x in operands.items()}
    return jit(lambda arrays: body(ACTIVE.get(), arrays, option))(arrays)


@cache
def _is_float(dtype: Any) -> bool:
    return "float" in str(dtype)


def _concatenate(trace: Trace, operands: dict[str, Any], axis: Any) -> Tensor:
    return movement.concatenate(trace, list(operands.values()), axis)


@opaque
def relu(x: ArrayT) -> ArrayT:
    """max(x, 0) of each element. NaN propagates, and the slope at 0 is 0."""
    return _call(_elementwise, {"x": x}, ops.RELU)


@opaque
def sigmoid(x: ArrayT) -> ArrayT:
    """1 / (1 + exp(-x)) of each element."""
    return _call(_elementwise, {"x": x}, ops.SIGMOID)


@opaque
def exp(x: ArrayT) -> ArrayT:
    """e to the power of each element."""
    return _call(_elementwise, {"x": x}, ops.EXP)


@opaque
def sqrt(x: ArrayT) -> ArrayT:
    """The square root of each element."""
    return _call(_elementwise, {"x": x}, ops.SQRT)


@opaque
def minimum(a: ArrayT | float, b: ArrayT | ArrayLike | float) -> ArrayT:
    """The smaller of each pair, with broadcasting. NaN propagates, and `a` gets the gradient of a tie."""
    return _call(_elementwise, {"a": a, "b": b}, ops.MINIMUM)


@opaque
def maximum(a: ArrayT | float, b: ArrayT | ArrayLike | float) -> ArrayT:
    """The larger of each pair, with broadcasting. NaN propagates, and `a` gets the gradient of a tie."""
    return _call(_elementwise, {"a": a, "b": b}, ops.MAXIMUM)


@opaque
def concatenate(arrays: Sequence[ArrayT], axis: int = 0) -> ArrayT:
    """Join arrays whose shapes differ only along `axis`. Mixed types are promoted as in NumPy."""
    if not isinstance(arrays, list | tuple) or not arrays:
        raise ArgumentTypeError(f"arrays must be a list of one or more arrays, got {arrays!r}")
    return _call(_concatenate, {f"arrays[{position}]": x for position, x in enumerate(arrays)}, axis)
