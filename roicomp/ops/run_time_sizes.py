"""Sizes that a caller gives as ints, but that must not cost a kernel each.

A kernel reads sizes from its arguments' shapes, so they travel as the shape of an array with no elements.
"""

from collections.abc import Sequence
from typing import Any

from roicomp.runtime.adapters import NUMPY, adapter_of
from roicomp.runtime.arrays import HOST, Spec
from roicomp.trace.options import integer
from roicomp.trace.scope import ACTIVE
from roicomp.trace.sizes import Dim, Size
from roicomp.trace.tracing import Tensor, Trace


def checked_size(value: Any, name: str, limit: int) -> Size:
    return value if isinstance(value, Dim) else integer(value, name, 0, limit)


def size_operand(sizes: Sequence[Size], like: Any) -> Any:
    """An empty array of shape [*sizes, 0] to pass beside `like`, or None where the sizes are compiled in."""
    if trace := ACTIVE.get():
        on_host = all([type(x) is not Spec and adapter_of(x).device(x) == HOST for x in trace.values])
        return NUMPY.shape_only(sizes, like) if on_host and Dim not in map(type, sizes) else None
    adapter = adapter_of(like)
    return adapter.shape_only(sizes, like) if adapter.device(like) == HOST else None


def size_tensor(trace: Trace, operand: Any, sizes: Sequence[Size]) -> Tensor:
    """What `size_operand` gave, in the trace."""
    return trace.full(0, (*sizes, 0), "uint8") if operand is None else trace.tensor(operand, "size")
