"""What a kernel asks of its arguments and of `out=`, whatever their library."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.runtime.adapters import Adapter, adapter_of
from roicomp.runtime.arrays import FLOATS, HOST, ArrayInfo, Spec, is_broadcast, numpy_dtype, stored_as


def to_argument(value: Any, name: str, spec: Spec | None) -> Any:
    """A caller's value as an array, or as a float where there is no `spec`."""
    if spec is None and type(value) is float:
        return value
    array = adapter_of(value).accept(value, name)
    if spec is None:
        if len(array.shape):
            raise ArgumentTypeError(f"{name} must be a number, got an array of shape {tuple(array.shape)}")
        return float(array)
    row: Any = spec.shape[1:]
    if type(array) is np.ndarray and array.shape == (0,) and row and None not in row:  # `[]` is no boxes
        return np.empty((0, *row), numpy_dtype(spec.dtype))
    if isinstance(value, list | tuple) and spec.dtype in FLOATS:  # Python's numbers have no type of their own
        return array.astype(numpy_dtype(spec.dtype))
    return array


def check_arguments(
    names: Sequence[str], specs: Sequence[Spec | None], values: Sequence[Any]
) -> tuple[dict[int, ArrayInfo], str]:
    """Check types, shapes and devices. Gives each array's description by its position, and their device."""
    arrays: dict[int, ArrayInfo] = {}
    places: dict[tuple[str, str], str] = {}
    for position, (name, spec, x) in enumerate(zip(names, specs, values)):
        if spec is None:
            continue
        adapter = adapter_of(x)
        shape, _, dtype, device = arrays[position] = adapter.info(x, name)
        if stored_as(dtype) != spec.dtype:
            raise ArgumentTypeError(f"{name} must hold {spec.dtype}, got {dtype}")
        if len(shape) != len(spec.shape) or any(
            [a is not None and a != b for a, b in zip(spec.shape, shape)]
        ):
            raise ArgumentError(f"{name} must be {spec}, got shape {shape}")
        if device != HOST:
            places.setdefault((device, f"on {device} ({adapter.name})"), name)
        elif not _goes_anywhere(shape):
            places.setdefault((device, "in host memory"), name)
    if len(places) > 1:
        found = " and ".join(f"{name} {place}" for (_, place), name in places.items())
        raise ArgumentTypeError(f"all arrays must be on one device, and there of one library; got {found}")
    return arrays, next(iter(places), [HOST])[0]


def _goes_anywhere(shape: Sequence[Any]) -> bool:
    """A scalar or an empty array in host memory may join a call on a GPU. A symbolic size gets no guard."""
    return not shape or any([type(n) is int and n == 0 for n in shape])


def check_out(adapter: Adapter, out: Any, result: ArrayInfo) -> ArrayInfo:
    """Check that `out` can stand for this result of a call on the adapter's arrays, and describe it."""
    if not isinstance(out, adapter.array_type):
        raise ArgumentTypeError(
            f"out must be {adapter.array_name}, like the result; got {type(out).__name__}"
        )
    found = adapter.info(out, "out")
    if found == result:
        return found
    if (found.dtype, found.device) != (result.dtype, result.device):
        raise ArgumentTypeError(
            f"out must hold {result.dtype} on {result.device}, got {found.dtype} on {found.device}"
        )
    if found.shape != result.shape:
        raise ArgumentError(f"out must have shape {result.shape}, got {found.shape}")
    if is_broadcast(found.shape, found.strides):
        raise ArgumentError("out must be writable, with memory for each element; got a broadcast array")
    return found
