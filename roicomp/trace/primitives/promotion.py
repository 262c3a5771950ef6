"""The element type of a result, by NumPy's rules or by PyTorch's."""

import sys
from collections.abc import Sequence
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np

from roicomp.runtime.arrays import FLOATS, Spec, numpy_dtype
from roicomp.trace.scope import trace_error
from roicomp.trace.tracing import Tensor

BOOL, INTEGER, FLOAT = range(3)


def category(element: str) -> int:
    return FLOAT if element in FLOATS else BOOL if element == "bool" else INTEGER


@lru_cache(maxsize=256)
def element_named(dtype: Any) -> str:
    """For anything that NumPy or PyTorch takes as a type."""
    element = Spec((), dtype).dtype
    if not str(dtype).startswith("torch.") and not numpy_dtype(dtype).isnative:
        raise trace_error(f"a graph holds only the machine's own byte order, got {dtype}; convert the result")
    return element


@cache
def limits_of(element: str) -> tuple[int, int]:
    return np.iinfo(element).min, np.iinfo(element).max


def _number_category(number: Any) -> int:
    """Of a Python number, a size or a tensor that stands for a number."""
    if isinstance(number, Tensor):
        return category(number.element)
    return FLOAT if isinstance(number, float) else BOOL if isinstance(number, bool) else INTEGER


@cache
def promote(a: str, b: str) -> str:
    if "bfloat16" not in (a, b):
        return np.promote_types(a, b).name
    if "float16" in (a, b):
        return "float32"
    # bfloat16 holds the same integer types as float16.
    element = promote(a.removeprefix("b") if a in FLOATS else a, b.removeprefix("b") if b in FLOATS else b)
    return "bfloat16" if element == "float16" else element


def numpy_element(operands: Sequence[Any]) -> str:
    """A Python number takes the type of the arrays, unless it is of a higher category."""
    element, numbers = None, BOOL
    for x in operands:
        if isinstance(x, Tensor) and not x.weak:
            element = x.element if element is None else promote(element, x.element)
        else:
            numbers = max(numbers, _number_category(x))
    if element is None:
        return "float64"
    return element if numbers <= category(element) else "float64" if numbers == FLOAT else "int64"


def are_torch(operands: Sequence[Any]) -> bool:
    """Whether PyTorch would run an operator on these. It leaves one with a NumPy array to NumPy."""
    kinds = {x.kind for x in operands if isinstance(x, Tensor) and not x.weak}
    return "torch" in kinds and "array" not in kinds


def torch_float() -> str:
    return str(sys.modules["torch"].get_default_dtype()).removeprefix("torch.")


def torch_element(operands: Sequence[Any]) -> str:
    """The highest category decides. Within it, tensors with axes go before those without, then numbers."""
    ranked = []
    for x in operands:
        if isinstance(x, Tensor) and x.kind == "torch":
            ranked.append(((category(x.element), 2 if x.shape else 1), x.element))
        elif isinstance(x, Tensor) and x.element == "bool":
            raise trace_error("PyTorch does not take NumPy's bool as a bool; convert it with bool()")
        else:
            kind = _number_category(x)
            ranked.append(((kind, 0), torch_float() if kind == FLOAT else "int64"))
    highest = max(ranked)[0]
    return reduce(promote, [element for rank, element in ranked if rank == highest])
