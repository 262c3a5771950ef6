"""Checks of options and scalars. Each returns its value in the one form that graphs hold."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError, Error
from roicomp.graph.graph import Exact
from roicomp.trace.pytorch import concrete
from roicomp.trace.scope import trace_error, trace_of
from roicomp.trace.sizes import Dim
from roicomp.trace.tracing import Tensor, to_float
from roicomp.trace.trees import rebuild
from roicomp_dialects.declarations import base as declared


def _wrong_type(value: Any, name: str, wanted: str) -> Error:
    if isinstance(value, Tensor | Dim):
        return trace_error(f"{name} must be {wanted} that is known while tracing, got a run-time value")
    return ArgumentTypeError(f"{name} must be {wanted}, got {value!r}")


def as_python(value: Any) -> Any:
    """The numbers of an array of any library, as a number or in lists. Other values pass through."""
    return value if isinstance(value, (Tensor, Dim)) or not hasattr(type(value), "tolist") else value.tolist()


def integer(value: Any, name: str, low: float, high: float) -> int:
    if type(value) is not int:
        value = concrete(as_python(value.read() if isinstance(value, Dim) else value))
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise _wrong_type(value, name, "an int")
        value = int(value)
    if not low <= value <= high:
        allowed = f"at most {high}" if low == -math.inf else f"from {low} to {high}"
        raise ArgumentError(f"{name} must be {allowed}, got {value}")
    return value


def pair(value: Any, name: str) -> Sequence[Any]:
    """A height and a width, or one number for both."""
    sides = as_python(value)
    sides = sides if isinstance(sides, (tuple, list)) else (sides, sides)
    if len(sides) != 2:
        raise ArgumentError(f"{name} must be an int or (height, width), got {value!r}")
    return sides


def flag(value: Any, name: str) -> bool:
    if type(value) is bool:
        return value
    if isinstance(number := as_python(value), int) and number in (0, 1):
        return bool(number)
    raise _wrong_type(value, name, "True or False")


def choice(value: Any, name: str, choices: Sequence[str]) -> str:
    if isinstance(value, str) and value in choices:
        return str(value)
    raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def constant(value: Any, name: str, above: float) -> float:
    """A float that the kernel is compiled for, unlike a `scalar`."""
    if not isinstance(concrete(value), Real):
        raise _wrong_type(value, name, "a number")
    return scalar(value, name, above)


def _plain(value: Any, name: str) -> Any:
    """A copy with lists in place of arrays. Its repr is a cache key, and an array's may omit elements."""
    if isinstance(value, Tensor | Dim):
        raise trace_error(f"{name} is an attribute, so it must be known while tracing; got a run-time value")
    if isinstance(value, list | tuple):
        return rebuild(value, [_plain(item, name) for item in value])
    return as_python(value)


def checked(option: declared.Option, value: Any) -> Any:
    """The value of a declared option. One with no declared type is left to the op's verifier."""
    name = option.keyword
    match option:
        case declared.Flag():
            return flag(value, name)
        case declared.Choice():
            return choice(value, name, option.choices)
        case declared.Integer():
            return max(
                integer(value, name, -math.inf if option.saturates else option.low, option.high), option.low
            )
        case declared.Real():
            return constant(value, name, 0 if option.positive else -math.inf)
        case declared.Integers():
            items = _plain(value, name)
            if not isinstance(items, list | tuple) or not 1 <= len(items) <= option.most:
                raise ArgumentError(f"{name} must hold 1 to {option.most} ints, got {value!r}")
            return tuple([integer(item, name, option.low, option.high) for item in items])
    return Exact(_plain(value, name))


def check(require: Callable[..., None], *values: Any) -> None:
    """Call `require` on values that are floats or float arguments. A lowered kernel repeats the check."""
    numbers = [x.number if isinstance(x, Tensor) else x for x in values]
    if all([type(x) is float for x in numbers]):
        require(*numbers)
        if traced := [x for x in values if type(x) is not float]:
            trace_of(traced[0]).checks.append((require, [x if type(x) is float else ~x.id for x in values]))


def _require_above(name: str, low: float, number: float) -> None:
    if not low < number < math.inf:
        raise ArgumentError(f"{name} must be {'finite and positive' if low == 0 else 'finite'}, got {number}")


def scalar(value: Any, name: str, above: float | None = -math.inf) -> Any:
    """A run-time scalar: a number comes back as a float, and an array or a traced value as it is.

    Unless `above` is None, a number must be finite and greater than it.
    """
    if type(value) is not float:
        value = concrete(value)
        if isinstance(value, (bool, np.bool_, str, complex)) or value is None:
            raise _wrong_type(value, name, "a real number")
        if isinstance(value, Real):
            value = to_float(value)
    elif above is None or above < value < math.inf:
        return value
    if above is not None:
        check(partial(_require_above, name, above), value)
    return value
