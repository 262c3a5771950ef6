"""Arrays as kernels see them: an element type, a shape and a layout."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError

FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = (*FLOATS, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
LAYOUTS = ("contiguous", "channels_last", "strided_rows", "strided_channels", "strided")
"""From the most specific to the least. The last three fix only which axis, if any, has unit stride."""

CHANNELS_LAST = (0, 2, 3, 1)
HOST = "cpu"
"""The device of arrays in host memory. Those on a GPU have one such as "cuda:0"."""

DTYPE_NAMES = {np.dtype(name): name for name in DTYPES if name != "bfloat16"}
"""The native types, as `dtype.name` takes microseconds. bfloat16 joins when an array first has it."""


def numpy_dtype(name: Any) -> np.dtype[Any]:
    if isinstance(name, str) and name == "bfloat16":
        import ml_dtypes  # slow to import, and most programs never need it

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def stored_as(element: str) -> str:
    """Kernels hold a bool as a uint8 that is 0 or 1."""
    return "uint8" if element == "bool" else element


@dataclass(frozen=True, init=False)
class Spec:
    """Describes an array without its data. A size of None is known only at run time."""

    shape: tuple[int | None, ...]
    dtype: str
    layout: str

    def __init__(self, shape: Sequence[int | None], dtype: Any = "float32", layout: str = "contiguous"):
        try:
            sizes = tuple(None if size is None else size.__index__() for size in shape)
            name = str(dtype)
            name = name.removeprefix("torch.") if name.startswith("torch.") else numpy_dtype(dtype).name
        except (AttributeError, TypeError) as error:
            raise ArgumentTypeError(f"Spec takes ints or None, then a dtype; got {shape}, {dtype}") from error
        if stored_as(name) not in DTYPES:
            raise ArgumentTypeError(f"dtype must be one of {', '.join(DTYPES)}, bool; got {name}")
        if any(size is not None and size < 0 for size in sizes):
            raise ArgumentError(f"shape must hold sizes of 0 or more, or None; got {sizes}")
        if layout not in LAYOUTS or ("channels" in layout and len(sizes) != 4):
            raise ArgumentError(f"layout must be one of {LAYOUTS}, with 4 axes for channels; got {layout!r}")
        vars(self).update(shape=sizes, dtype=name, layout=layout)

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]" + ("" if self.layout == "contiguous" else f" {self.layout}")


class ArrayInfo(NamedTuple):
    """An array of any library, as the launcher sees it. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str


def byte_range(array: ArrayInfo) -> tuple[int, int]:
    """Where the array's memory starts and ends, from the address of its first element."""
    size = numpy_dtype(array.dtype).itemsize
    reaches = [(n - 1) * stride * size for n, stride in zip(array.shape, array.strides)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + size


def is_ready(value: Any) -> bool:
    """Whether the value is a NumPy array that kernels can read as it is."""
    return type(value) is np.ndarray and value.dtype in DTYPE_NAMES and value.flags.aligned


def as_numpy(value: Any, name: str) -> np.ndarray:
    """`np.asarray`, with our errors."""
    try:
        foreign = not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__")
        array = np.from_dlpack(value) if foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} must be a rectangular array in host memory: {error}") from error
    # np.ma is imported on first use, which is slow, and which a fork could catch half done.
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ArgumentTypeError(f"{name} has masked elements; choose their values with .filled()")
    if not array.ndim and array.dtype.kind in "OSU":  # such as a file's name, or None from cv2.imread
        raise ArgumentTypeError(f"{name} must be an array, got {repr(value)[:60]}")
    return array


def as_array(value: Any, name: str) -> np.ndarray:
    """An array that kernels can read. Only lists, bools and byte-swapped or unaligned data are copied."""
    if is_ready(value):
        return value
    array = as_numpy(value, name)
    if array.dtype.kind == "b":
        return array.astype(np.uint8)
    if array.dtype not in DTYPE_NAMES:
        if array.dtype.name not in DTYPES:
            raise ArgumentTypeError(f"{name} must hold one of {', '.join(DTYPES)}; got {array.dtype}")
        DTYPE_NAMES[array.dtype.newbyteorder("=")] = array.dtype.name
    return array if is_ready(array) else array.astype(array.dtype.newbyteorder("="))


def element_strides(array: np.ndarray) -> tuple[int, ...]:
    size = array.itemsize
    return tuple([stride // size for stride in array.strides])


def dense_strides(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """Of a contiguous or channels-last array. Those of an empty one are as PyTorch has them."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(CHANNELS_LAST if layout == "channels_last" else range(len(shape))):
        strides[axis] = step
        step *= shape[axis] if layout == "channels_last" else max(shape[axis], 1)
    return tuple(strides)


def has_layout(shape: Sequence[int], strides: Sequence[int], layout: str) -> bool:
    """Strides count elements. An axis of one element has any stride, so an array can have several layouts."""
    if "channels" in layout and len(shape) != 4:
        return False
    if layout == "strided" or 0 in shape or not shape:
        return True
    if layout.startswith("strided"):
        axis = -1 if layout == "strided_rows" else 1
        return strides[axis] == 1 or shape[axis] == 1
    expected = 1
    for axis in reversed(CHANNELS_LAST if layout == "channels_last" else range(len(shape))):
        if shape[axis] != 1 and strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True


def is_broadcast(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether several elements share memory through a stride of 0."""
    return 0 not in shape and any(size > 1 and stride == 0 for size, stride in zip(shape, strides))


def layout_for(shape: Sequence[int], strides: Sequence[int]) -> str:
    """The most specific layout that these strides give."""
    # A map of one pixel has both layouts. Its strides still tell which its larger fellows have.
    if (
        tuple(shape[2:]) == (1, 1)
        and shape[1] == strides[3] > 1
        and has_layout(shape, strides, "channels_last")
    ):
        return "channels_last"
    return next(layout for layout in LAYOUTS if has_layout(shape, strides, layout))


def layout_of(array: np.ndarray) -> str:
    plain = array.flags.c_contiguous and array.shape[2:] != (1, 1)
    return "contiguous" if plain else layout_for(array.shape, element_strides(array))


def result_layout(layout: str) -> str:
    """The layout of a result that follows an operand of this one."""
    return "channels_last" if layout == "channels_last" else "contiguous"
