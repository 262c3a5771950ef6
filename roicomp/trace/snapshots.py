"""Noticing that a function changed an array while it was traced, since the kernel reads arrays only later.

A closed-over array is copied, and a small argument is compared byte for byte. Reading all of a large argument
would often take longer than its kernel. So it gets a checksum until the function has once been seen to leave
it alone, and after that only a sample of it is compared.
"""

import inspect
from typing import Any

import numpy as np

from roicomp.runtime.adapters import adapter_of
from roicomp.trace.scope import trace_error

SMALL_BYTES = 2**17
MOST_SUMMED_BYTES = 2**28
"""A larger array may well be a mapped file, of which the kernel reads only a little."""
SAMPLES = 61

_left_alone: set[int] = set()
"""The hash of a function's code and an argument's name, once a checksum has shown no change."""


class Snapshot:
    """The state of `array`, which the trace converted from the caller's value `source`."""

    key: int | None = None
    """Its entry for `_left_alone`, if it has a checksum."""

    def __init__(self, source: Any, array: Any, name: str, closed_over: bool, function: Any):
        self.source, self.array, self.name, self.closed_over = source, array, name, closed_over
        self.replaceable = closed_over and isinstance(array, np.ndarray)
        """Whether the graph may read `copy` in place of the array."""
        self.state, elements = self._read(array)
        if elements is None:
            return
        if closed_over:
            self.copy = elements.copy("K")
        elif SMALL_BYTES < elements.nbytes <= MOST_SUMMED_BYTES:
            key = hash((getattr(inspect.unwrap(function), "__code__", type(function)), name))
            if key not in _left_alone:
                self.key, self.checksum = key, _bits(elements).sum(dtype=np.uint64)

    def _read(self, array: Any) -> tuple[Any, np.ndarray | None]:
        """What is cheap to compare, and the elements if they can be read without waiting for a GPU."""
        version = None
        if type(array) is not np.ndarray:
            version, array = adapter_of(array).state(array, self.closed_over)
            if array is None:
                return version, None
        seen = array.ravel("K") if array.nbytes <= SMALL_BYTES else array.flat[:: array.size // SAMPLES | 1]
        return (version, array.shape, array.dtype, seen.tobytes()), array

    def matches(self, array: Any) -> bool:
        state, elements = self._read(array)
        if state != self.state or elements is None or elements.nbytes <= SMALL_BYTES:
            return state == self.state
        if self.closed_over:
            return np.array_equal(_bits(elements), _bits(self.copy))
        return self.key is None or _bits(elements).sum(dtype=np.uint64) == self.checksum

    def is_current(self) -> bool:
        source = self.source
        return self.matches(source if source is self.array else adapter_of(source).accept(source, self.name))

    def require_current(self) -> None:
        if not self.is_current():
            raise trace_error(
                f"{self} changed while the function was traced, and the graph would read only its last "
                "value. Change a copy of it instead"
            )
        if self.key is not None:
            _left_alone.add(self.key)
            self.key = None  # a later `pull` should not read all of it each time

    def __str__(self) -> str:
        return "a closed-over array" if self.closed_over else f"the argument {self.name}"


def _bits(array: np.ndarray) -> np.ndarray:
    """Values would mislead: NaN differs from itself, and 0 equals -0."""
    return array.view(f"u{array.itemsize}")
