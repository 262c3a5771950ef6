"""Memory for results. It is PyTorch's own, so that they can be resized, shared and freed like any tensor.

Fresh pages cost more than most ops, so a pool keeps the storages of large results, and uses one again once
nothing else refers to it.
"""

import ctypes
import math
import mmap
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from roicomp.runtime import memory
from roicomp.runtime.arrays import HOST, dense_strides
from roicomp.torch.tensors import TORCH_DTYPES

POOLED_BYTES = 2**20
HUGE_PAGE_BYTES = 2**22
"""Huge pages cost a tenth as much as fresh small ones. This size is sure to span one."""

if _HUGE_PAGES := getattr(mmap, "MADV_HUGEPAGE", None):
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Pooled:
    """A storage of exactly its result's size, since torch.save writes a storage whole."""

    def __init__(self, size: int):
        self.size, self.storage = size, _new_storage(size)
        self.address, self.own_references = self.storage.data_ptr(), self.references()

    def references(self) -> tuple[int, int]:
        """Every tensor, NumPy view and DLPack capsule adds to the first, and Python's names to the second."""
        return torch._C._storage_Use_Count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self.references() == self.own_references

    def is_intact(self) -> bool:
        """False after `resize_`, `share_memory_` or `numpy()`. Asking for the address ends copy-on-write."""
        storage = self.storage
        same = (storage.data_ptr(), storage.nbytes()) == (self.address, self.size)
        return same and storage.resizable() and not (storage.is_shared() or weakref.getweakrefcount(storage))


_pool: dict[_Pooled, bool] = {}
"""The oldest first. A thread claims an entry by taking it out, which is atomic."""
memory.POOLS.append(_pool)


def allocator(shape: Sequence[int], dtype: str, layout: str, device: str) -> Callable[[], Tensor]:
    """A function that makes results of one type, with the strides that `torch.empty` would give them."""
    strides, element = dense_strides(shape, layout), TORCH_DTYPES[dtype]
    empty = partial(torch.empty_strided, shape, strides, dtype=element, device=torch.device(device))
    size = math.prod(shape) * element.itemsize
    if device != HOST or size < POOLED_BYTES:
        return empty

    def allocate() -> Tensor:
        # Autograd adds two gradients in place only if the first has its storage to itself.
        if size > memory.MOST_IDLE_BYTES or torch._C._current_graph_task_id() >= 0:
            result = empty()
            _advise_huge_pages(result.data_ptr(), size)
            return result
        entry = _claim(size) or _make_room(size)
        result = torch.empty(0, dtype=element, device=HOST).set_(entry.storage, 0, shape, strides)
        _pool[entry] = True
        return result

    return allocate


def _claim(size: int) -> _Pooled | None:
    for entry in reversed(_pool.copy()):
        if entry.size == size and entry.is_idle() and _pool.pop(entry, False):
            if not entry.is_idle():  # another thread has used it in between
                _pool[entry] = True
            elif entry.is_intact():
                return entry
    return None


def _make_room(size: int) -> _Pooled:
    total = size
    for count, entry in enumerate(reversed(_pool.copy()), 2):
        total += entry.storage.nbytes()
        if total > memory.MOST_IDLE_BYTES or count > memory.MOST_IDLE_BLOCKS or entry.storage.is_shared():
            _pool.pop(entry, None)
    return _Pooled(size)


def _new_storage(size: int) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(size, device=HOST)
    _advise_huge_pages(storage.data_ptr(), size)
    return storage


def _advise_huge_pages(address: int, size: int) -> None:
    if _HUGE_PAGES and size >= HUGE_PAGE_BYTES:
        before = -address % mmap.PAGESIZE
        _madvise(address + before, size - before, _HUGE_PAGES)
