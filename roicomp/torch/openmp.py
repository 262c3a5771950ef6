"""Sharing a kernel among PyTorch's OpenMP threads. They spin between ops, and would slow a second pool."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from roicomp.runtime import threads

ALL_OR_ONE = True
"""OpenMP ends the threads that a smaller region leaves out, and must then start them again."""
get_num_threads = torch.get_num_threads

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC, in the flags of /proc/self/stat."""


def _find_openmp() -> Any:
    """The function that starts a parallel region, or None where that is missing or not safe."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        start = ctypes.CDLL(None).GOMP_parallel  # PyTorch loads its OpenMP globally
    except (AttributeError, OSError):
        return None
    # A forked child would wait for ever on its parent's threads, also if it imports roicomp after the fork.
    if flags & _FORKED_WITHOUT_EXEC or not torch.backends.openmp.is_available():
        return None
    start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    os.register_at_fork(after_in_child=_forget_openmp)
    return start


def _forget_openmp() -> None:
    global _start_region
    _start_region = None


_start_region = _find_openmp()


def run_shared(entry: Callable[[Any], None], call: Any, count: int, memory: list[Any]) -> None:
    if _start_region is None:
        threads.run_shared(entry, call, count, memory)
    else:
        _start_region(entry, call, count, 0)
