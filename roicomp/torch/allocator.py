"""Memory for tensors. Fresh pages cost more than most ops, so that of large CPU tensors is recycled.

A result has PyTorch's own memory, so that it can be resized, shared and freed like any tensor. A pool keeps
its storage, and uses it again once nothing else refers to it.

Autograd adds a second gradient to the first in place only if nothing else holds that one's storage. So a
gradient cannot come from the pool. It borrows a block of `runtime.memory`, and then cannot grow.
"""

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from roicomp.runtime import memory
from roicomp.runtime.arrays import HOST, dense_strides, numpy_dtype
from roicomp.torch.tensors import TORCH_DTYPES, to_tensor

POOLED_BYTES = 2**20
gradients_may_grow = False
"""Set by `patch()`, whose gradients must be all that torchvision's are. They get fresh pages."""


class _Pooled:
    """A storage of exactly its result's size, since torch.save writes a storage whole."""

    def __init__(self, size: int):
        self.size, self.storage = size, torch.UntypedStorage(size, device=HOST)
        self.address, self.own_references = self.storage.data_ptr(), self.references()
        memory.advise_huge_pages(self.address, size)

    def references(self) -> tuple[int, int]:
        """Every tensor, NumPy view and DLPack capsule adds to the first, and Python's names to the second."""
        return torch._C._storage_Use_Count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self.references() == self.own_references

    def is_intact(self) -> bool:
        """False after `resize_`, `share_memory_` or `numpy()`. Asking for the address ends copy-on-write."""
        storage = self.storage
        if storage.nbytes() != self.size or not storage.resizable() or storage.is_shared():
            return False
        with suppress(RuntimeError):  # PyTorch fails on a copy-on-write storage that has been resized
            return storage.data_ptr() == self.address and not weakref.getweakrefcount(storage)
        return False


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

    borrow = memory.allocator(shape, numpy_dtype(dtype), layout)

    def allocate() -> Tensor:
        is_gradient = torch._C._current_graph_task_id() >= 0
        if is_gradient and not gradients_may_grow:
            return to_tensor(borrow(), "a gradient")
        if is_gradient or size > memory.MOST_IDLE_BYTES:
            result = empty()
            memory.advise_huge_pages(result.data_ptr(), size)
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
