"""Tensors as kernels see them: their types, layouts and memory, and which devices kernels can reach."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roicomp.errors import ArgumentTypeError, TraceError
from roicomp.runtime.arrays import (
    DTYPES,
    as_array,
    layout_for,
    numpy_dtype,
    stored_as,
)
from roicomp.trace.pytorch import is_exporting_onnx

DEVICES = {"cpu": "CPU", "cuda": "CUDA"}
"""The device types that have kernels, each with its dispatch key."""

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()} | {torch.bool: "bool"}
ELEMENTS = {dtype: stored_as(name) for dtype, name in DTYPE_NAMES.items()}

_layout_for = lru_cache(maxsize=1024)(layout_for)


def _examples(sizes: Sequence[Any], unknown: int | None) -> tuple[Any, ...]:
    """Symbolic sizes stay dynamic: tracing only looks at an example, and so adds no guard.

    A size that depends on data, such as a count of boxes after a filter, has no example.
    """
    hints = [n if type(n) is int else n.node.hint for n in sizes]
    return tuple([unknown if n is None else n for n in hints])


@contextmanager
def untraced() -> Iterator[None]:
    """Hide what happens inside from torch.jit's tracer, which makes sizes tensors and records each call."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def require_readable(tensor: Tensor, name: str) -> None:
    if torch.jit.is_tracing() and not is_exporting_onnx():
        raise TraceError("torch.jit.trace cannot record roicomp's ops; use torch.export or torch.compile")
    if not tensor.is_cpu and tensor.device.type not in DEVICES and not tensor.is_meta:
        raise ArgumentTypeError(f"{name} must be on {' or '.join(DEVICES)}, got {tensor.device}; move it")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentTypeError(f"{name} must be a dense tensor, got a sparse, nested or opaque one")
    if tensor.dtype not in ELEMENTS:
        raise ArgumentTypeError(f"{name} must hold one of {', '.join(DTYPES)}; got {tensor.dtype}")


def describe(tensor: Tensor, name: str) -> tuple[tuple[Any, ...], str, str]:
    """A tensor's shape, element type and most specific layout."""
    require_readable(tensor, name)
    shape, strides, element = tuple(tensor.shape), tensor.stride(), ELEMENTS[tensor.dtype]
    if {*map(type, shape + strides)} <= {int}:
        return shape, element, _layout_for(shape, strides)
    if torch.jit.is_tracing():
        with untraced():
            return describe(tensor, name)
    return _examples(shape, unknown=None), element, layout_for(_examples(shape, 2), _examples(strides, 2))


def to_tensor(value: Any, name: str) -> Tensor:
    """Another library's array, passed beside tensors. It is copied only if PyTorch could not view it."""
    if isinstance(value, Tensor):
        return value
    array = as_array(value, name)
    if not array.size:  # torch.export cannot save one that NumPy has made
        return torch.empty(array.shape, dtype=TORCH_DTYPES[array.dtype.name], device="cpu")
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy("K")
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> np.ndarray:
    bits = tensor.detach().view(TORCH_DTYPES[f"int{8 * tensor.itemsize}"])  # NumPy cannot import bfloat16
    return bits.cpu().numpy().view(numpy_dtype(ELEMENTS[tensor.dtype]))


def shape_only(shape: Sequence[Any], like: Tensor) -> Tensor:
    """A tensor with no elements, which takes a shape to a kernel."""
    return like.new_empty((*shape, 0), dtype=torch.uint8)
