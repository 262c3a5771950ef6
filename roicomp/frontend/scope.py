"""Which trace is recording, and errors that point at the traced line."""

import sys
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any

from roicomp.errors import TraceError

if TYPE_CHECKING:
    from roicomp.frontend.tracing import Trace

ACTIVE: "ContextVar[Trace | None]" = ContextVar("roicomp_trace", default=None)


def trace_error(message: str) -> TraceError:
    """An error that starts with the file and line of the innermost caller outside roicomp and NumPy."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("roicomp", "numpy"):
        frame = frame.f_back
    return TraceError(f"{frame.f_code.co_filename}:{frame.f_lineno}: {message}")


def trace_of(value: Any) -> "Trace":
    """The recording trace, which the traced tensor or size must belong to."""
    trace = ACTIVE.get()
    if trace is None or trace.owner is not value.owner:
        raise trace_error(
            "this traced value has leaked from the call that traced it, and holds no data. "
            "Return it from the function instead of storing it or passing it to another thread"
        )
    return trace
