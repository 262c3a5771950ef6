"""What tracing and launching need from an array library, and which library a value belongs to."""

import ctypes
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.runtime import memory
from roicomp.runtime.arrays import (
    DTYPE_NAMES,
    HOST,
    ArrayInfo,
    as_array,
    element_strides,
    layout_of,
    numpy_dtype,
)

Runner = Callable[..., Sequence[Any]]
"""`runner(*values, out=None)` gives a graph's results for its arrays and floats. `out` receives the first."""

_word_at = ctypes.c_size_t.from_address
_DATA = object.__basicsize__
"""NumPy's C interface puts an array's address right after its object header. `array.ctypes` takes 1 µs."""


class Adapter:
    """NumPy's adapter, which also takes lists and whatever else converts. Other libraries subclass it."""

    name, array_name = "NumPy", "a NumPy array"
    array_type: Any = np.ndarray
    thread_pool: ModuleType | None = None
    """The library's own threads, with the interface of `runtime.threads`."""

    def accept(self, value: Any, name: str) -> Any:
        """The value as an array that the other methods take."""
        return as_array(value, name)

    def signature(self, x: Any) -> Hashable | None:
        """Equal for arrays that can share a launch. None if the value must be converted, or holds no data."""
        if type(x) is np.ndarray and x.dtype in DTYPE_NAMES and x.flags.aligned:
            return x.shape, x.strides, x.dtype
        return None

    def describe(self, x: Any, name: str) -> tuple[tuple[Any, ...], str, str]:
        """For tracing: the shape, the element type as it is stored, and the most specific layout."""
        return x.shape, DTYPE_NAMES[x.dtype], layout_of(x)

    def info(self, x: Any, name: str) -> ArrayInfo:
        return ArrayInfo(
            x.shape, element_strides(x), DTYPE_NAMES.get(x.dtype) or x.dtype.name, self.device(x)
        )

    def is_channels_last(self, x: Any) -> bool:
        return isinstance(x, self.array_type) and not x.flags.c_contiguous and x.strides[1] == x.itemsize

    def device(self, x: Any) -> str:
        return HOST

    @staticmethod
    def address(x: Any) -> int:
        return _word_at(id(x) + _DATA).value

    def allocator(self, shape: Sequence[int], dtype: str, layout: str, device: str) -> Callable[[], Any]:
        """A function that makes dense arrays of one type."""
        return memory.allocator(shape, numpy_dtype(dtype), layout)

    def copy(self, source: Any, target: Any) -> None:
        target[...] = source

    def begin_write(self, out: Any) -> bool:
        """Raise if the array may not be written. Otherwise say whether a kernel can write at its address."""
        if not out.flags.writeable:
            raise ArgumentError("out must be writable, got a read-only array")
        return out.dtype.isnative and out.flags.aligned

    def dispatch(self, program: Any, examples: Sequence[Any]) -> Runner:
        """How to run a `Program` on such values. A framework's autograd and transforms take over here."""
        return program.bind(examples)

    def records(self, values: Sequence[Any]) -> bool:
        """Whether the framework may keep a call on these values, and run it again on other sizes."""
        return False

    def untracked(self, x: Any) -> Any:
        """The array for a kernel that has no graph. It raises if the framework would need one."""
        return x

    def to_numpy(self, x: Any, name: str) -> np.ndarray:
        return as_array(x, name)

    def state(self, x: Any, thorough: bool) -> tuple[Any, np.ndarray | None]:
        """What shows that an array has changed: a version, its elements, or both."""
        return None, x

    def as_bool(self, x: Any) -> Any:
        return x.view(np.bool_)

    def as_bytes(self, x: Any) -> Any:
        return x.view(np.uint8)

    def shape_only(self, shape: Sequence[Any], like: Any) -> Any:
        """An array with no elements, which takes a shape to a kernel."""
        return np.empty((*shape, 0), np.uint8)

    def join_images(self, images: dict[int, Any]) -> tuple[Any, Any]:
        """The boxes of the numbered images as one table, and each row's image."""
        tables = list(images.values())
        if len({table.dtype for table in tables}) > 1:
            tables = [table.astype(np.float64) for table in tables]
        return np.concatenate(tables), np.array(list(images)).repeat([*map(len, tables)])


NUMPY = Adapter()

LIBRARIES: dict[tuple[str, str], Callable[[], Adapter]] = {}
"""By the module and name of an array class, a function that imports its adapter. `plugins.py` fills it."""


@lru_cache(maxsize=256)
def adapter_of_type(kind: type) -> Adapter:
    for (module, name), load in LIBRARIES.items():
        # A library that the caller has not imported has no arrays.
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return load()
    return NUMPY


def adapter_of(value: Any) -> Adapter:
    return adapter_of_type(type(value))  # type: ignore[arg-type]


def adapter_for(values: Iterable[Any]) -> Adapter:
    """Of a call: NumPy's arrays may stand beside another library's, and the results are then that one's."""
    for x in values:
        if (adapter := adapter_of_type(type(x))) is not NUMPY:  # type: ignore[arg-type]
            return adapter
    return NUMPY
