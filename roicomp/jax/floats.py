"""XLA makes its threads flush subnormal numbers to zero, and ours do not.

A kernel that ran on both kinds would give results that depend on which thread took which task.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_Environment = ctypes.c_int64 * 16
"""Room for any system's fenv_t."""

_libm.fegetenv(_usual := _Environment())


@contextmanager
def usual_arithmetic() -> Iterator[None]:
    """Give this thread the floating-point settings of the one that first passed us a JAX array."""
    _libm.fegetenv(before := _Environment())
    _libm.fesetenv(_usual)
    try:
        yield
    finally:
        _libm.fesetenv(before)
