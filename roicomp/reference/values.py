"""Element types, conversions and shape checks for the interpreter's arrays."""

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from roicomp.errors import ArgumentError
from roicomp.runtime.arrays import FLOATS, numpy_dtype
from roicomp_dialects.elements import DTYPE_NAMES
from roicomp_dialects.syntax import Shape, element_of


def dtype_of(tensor: SSAValue) -> np.dtype[Any]:
    return numpy_dtype(DTYPE_NAMES[element_of(tensor)])


def geometry_type(features: np.ndarray) -> type[np.floating]:
    """The type of coordinates, scales and temperatures."""
    return np.float64 if features.dtype == np.float64 else np.float32


def convert(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Like `astype`, but floats saturate on their way to integers, and NaN becomes 0."""
    if dtype.name in FLOATS or array.dtype.name not in FLOATS:
        return array.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    wide = np.maximum(np.nan_to_num(array.astype(np.float64)), limits.min)
    too_large = wide >= float(limits.max)  # no clip: the largest 64-bit integer is not a float64
    return np.where(too_large, dtype.type(limits.max), np.where(too_large, 0, wide).astype(dtype))


def check_shape(array: np.ndarray, expected: Shape, name: str) -> None:
    """A size of None in `expected` matches any."""
    sizes_fit = all(want in (None, got) for got, want in zip(array.shape, expected))
    if array.ndim != len(expected) or not sizes_fit:
        wanted = ", ".join("?" if size is None else str(size) for size in expected)
        raise ArgumentError(f"{name} must have shape [{wanted}], got {list(array.shape)}")
