"""Arrays that touch an unreadable page, so that one stray byte faults. Needs POSIX."""

import ctypes
import math
import mmap
from functools import partial
from types import SimpleNamespace

import numpy as np

from roicomp.runtime import launch_cache, memory
from roicomp.runtime.arrays import CHANNELS_LAST

GUARD = 256 * mmap.PAGESIZE
GARBAGE = (0xFF, 0x7F, 0x80, 0x45)
"""As floats these bytes are NaN, huge, tiny and plausible. As indices they are -1 or far out of range."""


def _mapping(size):
    """At least `size` bytes, between two guards."""
    size = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD, mmap.MAP_PRIVATE), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for start in (0, GUARD + size):
        assert protect(ctypes.c_void_p(whole.ctypes.data + start), ctypes.c_size_t(GUARD), 0) == 0
    return whole[GUARD:-GUARD]


class Guards:
    """Hands out garbage-filled memory, flush with the guard before it or the one after it."""

    def __init__(self, rng):
        self.rng, self.mappings, self.used = rng, [], []

    def recycle(self):
        """Check that nothing was written beside the arrays handed out, and take their memory back."""
        assert all((spare == garbage).all() for spare, garbage in self.used), "a write missed its buffer"
        self.used = []

    def bytes(self, size):
        slot = len(self.used)
        if slot == len(self.mappings) or len(self.mappings[slot]) < size:
            self.mappings[slot : slot + 1] = [_mapping(size)]
        mapping, draw = self.mappings[slot], int(self.rng.integers(2 * len(GARBAGE)))
        room, garbage = min(size + mmap.PAGESIZE, len(mapping)), GARBAGE[draw // 2]
        part = mapping[:room] if draw % 2 else mapping[-room:]
        part[:] = garbage
        array, spare = (part[:size], part[size:]) if draw % 2 else (part[room - size :], part[: room - size])
        self.used.append((spare, garbage))
        return array

    def empty(self, shape, dtype, layout="contiguous"):
        """Strided layouts get random gaps and directions, and their outermost elements end the memory."""
        order = list(CHANNELS_LAST if "channels" in layout else range(len(shape)))
        if layout == "strided":
            self.rng.shuffle(order)
        strides, extent = [0] * len(shape), 1
        for axis in reversed(order):
            loose = layout == "strided" or (layout.startswith("strided") and axis != order[-1])
            gap, sign = divmod(int(self.rng.integers(6)), 2) if loose else (0, 0)
            strides[axis] = (extent + gap) * (-1 if sign else 1)
            extent += abs(strides[axis]) * max(shape[axis] - 1, 0)
        if not math.prod(shape):
            return np.ndarray(shape, dtype, self.bytes(0))
        first = sum(-stride * (size - 1) for stride, size in zip(strides, shape) if stride < 0)
        step = dtype.itemsize
        return np.ndarray(shape, dtype, self.bytes(extent * step), first * step, [s * step for s in strides])

    def copy(self, array, layout="contiguous"):
        placed = self.empty(array.shape, array.dtype, layout)
        placed[...] = array
        return placed

    def install(self, monkeypatch):
        """Kernels then take their results and their workspace, at its exact size, from here."""
        monkeypatch.setattr(launch_cache, "remember", lambda key, launch: launch)
        launch_cache._launches.clear()
        monkeypatch.setattr(memory, "allocator", lambda *type: partial(self.empty, *type))
        monkeypatch.setattr(memory, "block_size", lambda size: size)
        monkeypatch.setattr(
            memory, "take", lambda size: SimpleNamespace(address=self.bytes(size).ctypes.data)
        )
        monkeypatch.setattr(memory, "give_back", lambda block: None)
