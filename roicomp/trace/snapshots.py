"""Noticing that a function changed an array while it was traced, since the kernel reads arrays only later."""

from typing import Any

import numpy as np

from roicomp.runtime.adapters import adapter_of

SMALL_BYTES = 2**17
"""A larger argument is compared at `SAMPLES` elements, since copying it would take longer than its kernel."""
SAMPLES = 61


class Snapshot:
    """An array as it is now: a `copy` if it must be `whole`, and else its bytes or a sample of them."""

    __slots__ = ("array", "copy", "state", "whole")

    def __init__(self, array: Any, whole: bool):
        self.array, self.whole = array, whole
        self.state, elements = _read(array, whole)
        self.copy = None if elements is None else elements.copy("K")

    def matches(self, array: Any) -> bool:
        state, elements = _read(array, self.whole)
        if state != self.state or elements is None or self.copy is None:
            return state == self.state
        # Bits, not values: NaN differs from itself, and 0 equals -0.
        if elements.nbytes <= SMALL_BYTES:
            return elements.tobytes() == self.copy.tobytes()
        bits = f"u{elements.itemsize}"
        return np.array_equal(elements.view(bits), self.copy.view(bits))


def _read(array: Any, whole: bool) -> tuple[Any, np.ndarray | None]:
    """What describes the array, and any elements to compare. Those on a GPU would need a synchronisation."""
    version = None
    if type(array) is not np.ndarray:
        version, array = adapter_of(array).state(array, whole)
        if array is None:
            return version, None
    if whole:
        return (version, array.shape, array.dtype), array
    seen = array if array.nbytes <= SMALL_BYTES else array.flat[:: array.size // SAMPLES | 1]
    return (version, array.shape, array.dtype, seen.tobytes()), None
