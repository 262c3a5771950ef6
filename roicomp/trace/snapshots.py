"""Noticing that a function changed an array while it was traced, since the kernel reads arrays only later."""

from typing import Any

import numpy as np

from roicomp.runtime.adapters import adapter_of

SMALL_BYTES = 2**17
"""A larger argument is compared at `SAMPLES` elements, since copying it would take longer than its kernel."""
SAMPLES = 61


class Snapshot:
    """An array as it is now. Unless it must be `whole`, a large one is only sampled."""

    __slots__ = ("array", "copy", "state", "whole")

    def __init__(self, array: Any, whole: bool):
        self.array, self.whole = array, whole
        self.state, elements = _read(array, whole)
        self.copy = None if elements is None else elements.copy("K")

    def matches(self, array: Any) -> bool:
        state, elements = _read(array, self.whole)
        if state != self.state:
            return False
        if elements is None or self.copy is None:
            return True
        # Bits, not values: NaN differs from itself, and 0 equals -0.
        if elements.nbytes <= SMALL_BYTES:
            return elements.tobytes() == self.copy.tobytes()
        bits = f"u{elements.itemsize}"
        return np.array_equal(elements.view(bits), self.copy.view(bits))


def _read(array: Any, whole: bool) -> tuple[Any, np.ndarray | None]:
    """What describes the array, and the elements to compare. Those on a GPU would need a synchronisation."""
    state = None
    if type(array) is not np.ndarray:
        state, array = adapter_of(array).state(array, whole)
        if array is None:
            return state, None
    state = state, array.shape, array.dtype
    if whole or array.nbytes <= SMALL_BYTES:
        return state, array
    return state, array.flat[:: array.size // SAMPLES | 1]
