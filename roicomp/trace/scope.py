"""Which trace is recording, and errors that point at the traced line."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from roicomp.errors import ArgumentTypeError, TraceError
from roicomp.trace.pytorch import is_torch_tensor

if TYPE_CHECKING:
    from roicomp.trace.tracing import Trace

ACTIVE: "ContextVar[Trace | None]" = ContextVar("roicomp_trace", default=None)

_REFLECTIONS = {
    **{name: f"__r{name}__" for name in ("add", "sub", "mul", "pow")},
    **{f"__{name}__": f"__r{name}__" for name in ("and", "or", "xor", "floordiv")},
    **{
        a: f"__{b}__"
        for a, b in zip(("lt", "le", "gt", "ge", "eq", "ne"), ("gt", "ge", "lt", "le", "eq", "ne"))
    },
    "div": "__rtruediv__",
    "remainder": "__rmod__",
}
"""By the name under which PyTorch passes on an operator: the method of its right operand."""


class Overwritten(NamedTuple):
    """Takes the place of a tensor's owner once its memory was changed through another view."""

    line: str


def user_place() -> tuple[str, int]:
    """The file and line of the innermost caller outside roicomp and NumPy."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("roicomp", "numpy"):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def user_line() -> str:
    return "{}:{}".format(*user_place())


def trace_error(message: str, line: str | None = None) -> TraceError:
    """An error that starts with the user's line.

    The trace ends in it even if it is caught, since the plain function would not have entered the handler.
    """
    message = f"{line or user_line()}: {message}"
    if trace := ACTIVE.get():
        trace.refusal = trace.refusal or message
    return TraceError(message)


def as_numpy(function: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Call our form of one of NumPy's functions. A type that it refuses may well be one that NumPy takes."""
    try:
        return function(*args, **named)
    except ArgumentTypeError as error:
        raise trace_error(str(error)) from None


def torch_operator(function: Any, args: Any, kwargs: Any) -> Any:
    """`tensor * traced` and its like. PyTorch would quietly turn `tensor *= traced` into that, too."""
    name = getattr(function, "__name__", "")
    if name in _REFLECTIONS and len(args) == 2 and not kwargs and is_torch_tensor(args[0]):
        return getattr(args[1], _REFLECTIONS[name])(args[0])
    raise trace_error(f"PyTorch's {name} cannot take a traced value; use operators and roicomp's functions")


def current_trace() -> "Trace":
    """For code that runs only while one is recording."""
    trace = ACTIVE.get()
    assert trace is not None
    return trace


def trace_of(value: Any) -> "Trace":
    """The recording trace, which the traced tensor or size must belong to."""
    trace = ACTIVE.get()
    if trace is not None and trace.owner is value.owner:
        return trace
    if isinstance(value.owner, Overwritten):
        raise trace_error(
            f"this in-place operator changes memory that another view may share, and {user_line()} uses that "
            "view. Write `y = y + 1` for `y += 1`, or work on a .copy()",
            value.owner.line,
        )
    raise trace_error(
        "this traced value has leaked from the call that traced it, and holds no data. "
        "Return it from the function instead of storing it or passing it to another thread"
    )
