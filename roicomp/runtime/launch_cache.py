"""Calls that repeat an earlier one's shapes, strides, types and devices go straight to its launch."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from roicomp.runtime.adapters import Runner, adapter_of_type

MAX_LAUNCHES = 4096

Entry = TypeVar("Entry")

_launches: dict[Hashable, Any] = {}
recall, forget = _launches.get, _launches.clear


def signatures_of(values: Iterable[Any]) -> tuple[Hashable, ...] | None:
    """What a launch is prepared for. None if a value must be converted first, or holds no data."""
    signatures: list[Hashable] = []
    for x in values:
        kind: Any = type(x)
        signature = kind if kind is float or x is None else adapter_of_type(kind).signature(x)
        if signature is None:
            return None
        signatures.append(signature)
    return tuple(signatures)


def remember(key: Hashable, entry: Entry) -> Entry:
    if len(_launches) >= MAX_LAUNCHES:
        _launches.clear()  # one step, so it needs no lock; the kernels stay
    _launches[key] = entry
    return entry


def cached(bind: Callable[[Sequence[Any]], Runner], values: Sequence[Any]) -> Runner:
    """`bind(values)`, or what that gave for values with the same signatures."""
    signatures = signatures_of(values)
    if signatures is None:
        return bind(values)
    return recall((bind, signatures)) or remember((bind, signatures), bind(values))
