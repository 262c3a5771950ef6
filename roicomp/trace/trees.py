"""Arguments and results that nest in tuples, lists and dicts, or in subclasses of those."""

import copy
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


def is_branch(value: Any) -> bool:
    return isinstance(value, (tuple, list, dict)) and not (type(value) is list and is_table(value))


def items_of(branch: Any) -> list[Any]:
    return list(branch.values() if isinstance(branch, dict) else branch)


def rebuild(branch: Any, items: list[Any]) -> Any:
    """A container of the same type and with the same keys, around other items."""
    kind = type(branch)
    if kind is tuple or kind is list:
        return kind(items)
    if kind is dict:
        return dict(zip(branch, items))
    if isinstance(branch, tuple):
        return _rebuild_tuple(branch, items)
    other = copy.copy(branch)  # keeps what else a subclass holds, such as a defaultdict's factory
    for key, item in zip(branch if isinstance(branch, dict) else range(len(items)), items):
        other[key] = item
    return other


def _rebuild_tuple(branch: Any, items: list[Any]) -> Any:
    try:
        other = tuple.__new__(type(branch), items)
    except TypeError:  # written in C: a named tuple such as torch.max's, or torch.Size, which holds only ints
        return type(branch)(items) if hasattr(branch, "n_fields") else tuple(items)
    if hasattr(branch, "__dict__"):
        vars(other).update(vars(branch))
    return other


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not is_branch(value):
        return function(value)
    return rebuild(value, [map_leaves(function, item) for item in items_of(value)])


def flatten(value: Any) -> tuple[list[Any], Any]:
    """The leaves, and the nesting with None for each."""
    leaves: list[Any] = []
    return leaves, map_leaves(leaves.append, value)


def unflatten(leaves: Iterator[Any], nesting: Any) -> Any:
    return map_leaves(lambda _: next(leaves), nesting)


def outline(value: Any, leaves: list[Any]) -> Any:
    """The nesting in a form that compares equal for a container and its subclasses. It fills `leaves`."""
    if not is_branch(value):
        leaves.append(value)
        return None
    if isinstance(value, dict):
        return tuple(value), *[outline(item, leaves) for item in value.values()]
    return isinstance(value, list), *[outline(item, leaves) for item in value]
