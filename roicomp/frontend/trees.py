"""Arguments and results that nest in tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any


def is_table(value: list[Any]) -> bool:
    """Rows of plain numbers are an array, as they are for the ops."""
    if not value or type(value[0]) is not list:
        return False
    return all(
        type(row) is list and row and len(row) == len(value[0]) and all(type(x) in (int, float) for x in row)
        for row in value
    )


def map_leaves(function: Callable[[Any, str], Any], value: Any, name: str = "") -> Any:
    """Rebuild the nesting around `function(leaf, name of the leaf)`."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, tuple) or (isinstance(value, list) and not is_table(value)):
        items = [map_leaves(function, item, f"{name}[{position}]") for position, item in enumerate(value)]
        if hasattr(value, "_make"):
            return value._make(items)
        return items if isinstance(value, list) else tuple(items)
    return function(value, name)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """The leaves, and the nesting with None for each."""
    leaves: list[Any] = []
    return leaves, map_leaves(lambda leaf, _: leaves.append(leaf), value)


def outline(value: Any, leaves: list[Any]) -> Any:
    """The nesting in a form that hashes, with None for each leaf. The leaves go to the list."""
    if isinstance(value, dict):
        return dict, tuple(value), *[outline(item, leaves) for item in value.values()]
    if isinstance(value, tuple):
        return tuple, *[outline(item, leaves) for item in value]
    if isinstance(value, list) and not is_table(value):
        return list, *[outline(item, leaves) for item in value]
    leaves.append(value)
    return None


def unflatten(leaves: Iterator[Any], nesting: Any) -> Any:
    if nesting is None:
        return next(leaves)
    if isinstance(nesting, dict):
        return {key: unflatten(leaves, item) for key, item in nesting.items()}
    items = [unflatten(leaves, item) for item in nesting]
    return items if type(nesting) is list else tuple.__new__(type(nesting), items)
