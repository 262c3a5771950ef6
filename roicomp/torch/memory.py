"""Memory for results. It is PyTorch's own, so that they can be resized, shared and freed like any tensor."""

import ctypes
import math
import mmap
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from roicomp.runtime.arrays import CHANNELS_LAST
from roicomp.torch.tensors import TORCH_DTYPES

LARGE_BYTES = 2**22
"""Fresh pages cost more than most ops, and huge pages a tenth of that. This size is sure to span one."""

if _HUGE_PAGES := getattr(mmap, "MADV_HUGEPAGE", None):
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def allocator(shape: Sequence[int], element: str, layout: str, device: torch.device) -> Callable[[], Tensor]:
    """A function that makes results of one type, with the strides that `torch.empty` would give them."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(CHANNELS_LAST if layout == "channels_last" else range(len(shape))):
        strides[axis] = step
        step *= shape[axis] if layout == "channels_last" else max(shape[axis], 1)
    dtype = TORCH_DTYPES[element]
    empty = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if math.prod(shape) * dtype.itemsize < LARGE_BYTES or not _HUGE_PAGES:
        return empty
    return lambda: _with_huge_pages(empty())


def _with_huge_pages(tensor: Tensor) -> Tensor:
    before = -tensor.data_ptr() % mmap.PAGESIZE
    _madvise(tensor.data_ptr() + before, tensor.nbytes - before, _HUGE_PAGES)
    return tensor
