"""Memory for results and workspaces. Large blocks are recycled: fresh pages cost more than most ops."""

import ctypes
import math
import mmap
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from roicomp.runtime.abi import ALIGNMENT
from roicomp.runtime.arrays import CHANNELS_LAST

SMALLEST_BLOCK = 2**17
"""The C allocator recycles anything smaller well enough."""
MOST_IDLE_BYTES = 2**29
MOST_IDLE_BLOCKS = 16
HUGE_PAGE_BYTES = 2**21
_POPULATE_WRITE = 23
"""Linux's MADV_POPULATE_WRITE. Before version 5.14 it is ignored."""

if _HUGE_PAGES := getattr(mmap, "MADV_HUGEPAGE", None):
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def advise_huge_pages(address: int, size: int) -> None:
    """Make another library's fresh memory cheap to write. Huge pages cost a tenth as much to fault in.

    The two ends fill no huge page, so their small pages are mapped in one call each rather than a fault each.
    """
    if _HUGE_PAGES and size >= 2 * HUGE_PAGE_BYTES:
        start, end = address + -address % mmap.PAGESIZE, address + size
        _madvise(start, end - start, _HUGE_PAGES)
        _madvise(start, -start % HUGE_PAGE_BYTES, _POPULATE_WRITE)
        _madvise(end - end % HUGE_PAGE_BYTES, end % HUGE_PAGE_BYTES, _POPULATE_WRITE)


class Block:
    def __init__(self, size: int):
        self.size = size
        self.storage = np.empty(size + ALIGNMENT, np.uint8)
        self.address = -(-self.storage.ctypes.data // ALIGNMENT) * ALIGNMENT


# A deque's operations are atomic, so this needs no lock, which a finaliser or a fork could find held.
# Iterating over it is not, so loops take a copy.
_idle: deque[Block] = deque(maxlen=MOST_IDLE_BLOCKS)
_size_of = attrgetter("size")

POOLS: list[Any] = [_idle]
"""What `release_memory` empties. A library whose arrays need memory of its own adds its pool."""


def block_size(least: int) -> int:
    """Eight sizes to an octave, so that calls with similar box counts share blocks."""
    if least <= SMALLEST_BLOCK:
        return SMALLEST_BLOCK
    unit = 1 << (least.bit_length() - 4)
    return -(-least // unit) * unit


def take(size: int) -> Block:
    try:
        last = _idle.pop()
    except IndexError:
        return Block(size)
    if last.size == size:
        return last
    _idle.append(last)
    for block in reversed(_idle.copy()):
        if block.size == size:
            try:
                _idle.remove(block)
            except (ValueError, IndexError):  # another thread was first
                continue
            return block
    return Block(size)


def give_back(block: Block) -> None:
    if block.size > MOST_IDLE_BYTES:
        return
    _idle.append(block)
    if block.size > SMALLEST_BLOCK:
        try:
            while sum(map(_size_of, _idle.copy())) > MOST_IDLE_BYTES:
                _idle.popleft()
        except IndexError:  # another thread was first
            pass


def release_memory() -> None:
    """Free the memory that roicomp keeps for later calls: at most 512 MiB, and as much again for tensors."""
    for pool in POOLS:
        pool.clear()


class _Lease:
    """The base of an array. When the last view of it dies, its block can be used again."""

    def __init__(self, size: int):
        self.block = take(block_size(size))
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.block.address, False),
        }

    def __del__(self, give_back: Any = give_back) -> None:
        if _idle is not None and "block" in vars(self):
            give_back(self.block)


def leased(size: int) -> np.ndarray:
    """That many bytes of a recycled block."""
    return np.asarray(_Lease(size))


def allocator(shape: Sequence[int], dtype: np.dtype[Any], layout: str) -> Callable[[], np.ndarray]:
    """A function that makes arrays of one type."""
    if layout == "channels_last":
        stored = allocator([shape[axis] for axis in CHANNELS_LAST], dtype, "contiguous")
        return lambda: stored().transpose(0, 3, 1, 2)
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_BLOCK:
        return partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, leased(size))
