"""Which trace is recording, and errors that point at the traced line."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from roicomp.errors import ArgumentTypeError, TraceError
from roicomp.trace.pytorch import is_torch_tensor

if TYPE_CHECKING:
    from roicomp.trace.sizes import Dim
    from roicomp.trace.tracing import Tensor, Trace

ACTIVE: "ContextVar[Trace | None]" = ContextVar("roicomp_trace", default=None)

_REFLECTIONS = {
    **{name: f"__r{name}__" for name in ("add", "sub", "mul", "pow")},
    **{f"__{name}__": f"__r{name}__" for name in ("and", "or", "xor", "floordiv")},
    **{"lt": "__gt__", "le": "__ge__", "gt": "__lt__", "ge": "__le__", "eq": "__eq__", "ne": "__ne__"},
    "div": "__rtruediv__",
    "remainder": "__rmod__",
}
"""For each operator, by the name that `__torch_function__` sees, the method of its right operand."""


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

    The trace raises it again at its end if the function catches it: the plain function would not have failed.
    """
    message = f"{line or user_line()}: {message}"
    if trace := ACTIVE.get():
        trace.refusal = trace.refusal or message
    return TraceError(message)


def with_trace_errors(function: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Call our form of a NumPy function. NumPy may take a type that we refuse, so that is a `TraceError`."""
    try:
        return function(*args, **named)
    except ArgumentTypeError as error:
        raise trace_error(str(error)) from None


def torch_operator(function: Any, args: Any, kwargs: Any) -> Any:
    """A traced value's `__torch_function__`. It traces `tensor * traced`, and refuses `tensor *= traced`."""
    name = getattr(function, "__name__", "")
    if name in _REFLECTIONS and len(args) == 2 and not kwargs and is_torch_tensor(args[0]):
        return getattr(args[1], _REFLECTIONS[name])(args[0])
    raise trace_error(f"PyTorch's {name} cannot take a traced value; use operators and roicomp's functions")


def current_trace() -> "Trace":
    """For code that runs only while one is recording."""
    trace = ACTIVE.get()
    assert trace is not None
    return trace


def trace_of(value: "Tensor | Dim") -> "Trace":
    """The active trace. It raises unless this traced tensor or size belongs to it."""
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
