"""One compile at a time, so that threads build a kernel once, and a fork can wait its turn."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

compiling = threading.RLock()

_forking = threading.local()


def _before_fork() -> None:
    """A child has only the forking thread, so a lock that another holds would never be released there."""
    _forking.held = held = ExitStack()
    held.enter_context(compiling)
    # Any thread may be inside LLVM, if only to free something.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        held.enter_context(library._lock)


def _after_fork() -> None:
    _forking.held.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


@contextmanager
def building_a_kernel() -> Iterator[None]:
    """Python's cycle collector waits meanwhile. It would search the growing IR again and again, in vain."""
    with compiling:
        collects, is_first = gc.isenabled(), "xdsl" not in sys.modules
        gc.disable()
        try:
            yield
        finally:
            if is_first and "xdsl" in sys.modules and not gc.get_freeze_count():
                # Importing the compiler made many objects that live on. This makes them old without a search.
                gc.freeze()
                gc.unfreeze()
            if collects:
                gc.enable()
