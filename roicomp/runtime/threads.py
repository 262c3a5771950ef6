"""The threads that share a kernel. They claim tasks from counters, so a late one costs nothing."""

import operator
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.runtime.cpus import usable_cpus

MAX_THREADS = 1024
ALL_OR_ONE = False
"""Whether a call that is worth sharing should take every thread, however little each would get."""

_count = min(usable_cpus(), MAX_THREADS)
# Not a ThreadPoolExecutor: Ctrl-C inside its submit() can leave a lock held, and every later call would hang.
_calls: SimpleQueue[Any] = SimpleQueue()
_helpers: list[threading.Thread] = []


def get_num_threads() -> int:
    """How many threads a call on NumPy arrays may use.

    By default, as many as the process has CPUs, but at most OMP_NUM_THREADS and its container's CPU quota.
    """
    return _count


def set_num_threads(count: int) -> None:
    """Set how many threads a call on NumPy arrays may use. Results do not depend on it."""
    global _count
    try:
        count = operator.index(count)
    except TypeError:
        raise ArgumentTypeError(f"the number of threads must be an int, got {count!r}") from None
    if not 1 <= count <= MAX_THREADS:
        raise ArgumentError(f"the number of threads must be 1 to {MAX_THREADS}, got {count}")
    _count = count


def _forget_helpers() -> None:
    global _calls, _helpers
    _calls, _helpers = SimpleQueue(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)


def run_shared(entry: Callable[[Any], None], call: Any, count: int, memory: list[Any]) -> None:
    """Run a kernel on this thread and `count` - 1 others. `memory` is whatever the call block points to."""
    if len(_helpers) < count - 1:
        _start_helpers(count - 1)
    # If Ctrl-C stops this thread here, the helpers finish alone, and keep the memory alive until they do.
    held = [memory]
    for _ in _helpers[: count - 1]:
        _calls.put((entry, call, held))
    entry(call)
    held.clear()


def _start_helpers(count: int) -> None:
    with suppress(RuntimeError):  # no new threads, as at exit: the others then do their share
        while len(_helpers) < count:
            helper = threading.Thread(target=_serve, args=(_calls,), name="roicomp", daemon=True)
            helper.start()
            _helpers.append(helper)


def _serve(calls: SimpleQueue[Any]) -> None:
    while True:
        _help(*calls.get())


def _help(entry: Callable[[Any], None], call: Any, held: list[Any]) -> None:
    memory = held[:]
    if memory:
        entry(call)
