"""The threads that share a kernel. They claim tasks from counters, so a late one costs nothing."""

import operator
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from roicomp.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

MAX_THREADS = 1024

_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_pool: "tuple[ThreadPoolExecutor, int] | None" = None
"""The helpers, and how many there may be."""


def get_num_threads() -> int:
    """How many threads a call on NumPy arrays may use. By default, as many as the process has CPUs."""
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


def _forget_pool() -> None:
    global _pool
    _pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)


def _pool_of(helpers: int) -> "ThreadPoolExecutor":
    """No larger than needed: a pool with room starts a thread whenever its others are slow to wake."""
    global _pool
    pool = _pool
    if pool is None or pool[1] < helpers:
        from concurrent.futures import ThreadPoolExecutor

        _pool = pool = ThreadPoolExecutor(helpers, "roicomp"), helpers
    return pool[0]


def run_shared(entry: Callable[[Any], None], call: Any, count: int, memory: list[Any]) -> None:
    """Run a kernel on this thread and `count` - 1 others. `memory` is whatever the call block points to."""
    # If Ctrl-C stops this thread here, the helpers finish alone, and keep the memory alive until they do.
    held = [memory]
    with suppress(RuntimeError):  # no new threads, as at exit: this thread then does their share
        pool = _pool_of(count - 1)
        for _ in range(count - 1):
            pool.submit(_help, entry, call, held)
    entry(call)
    held.clear()


def _help(entry: Callable[[Any], None], call: Any, held: list[Any]) -> None:
    memory = held[:]
    if memory:
        entry(call)
