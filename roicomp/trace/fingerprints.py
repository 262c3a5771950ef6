"""Keys that tell values apart exactly: the options of an op, and the definitions of users' ops and passes."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import count
from types import FunctionType
from typing import Any

import numpy as np

MAX_VERSIONS = 1024

_PLAIN = {int, bool, str, type(None)}
_LIBRARIES = {"roicomp", "roicomp_dialects", "xdsl", "numpy", "torch", "builtins", "abc", "typing"}
_versions: dict[Hashable, int] = {}
_numbers = count()


class _Identity:
    """Equal only for one object, which it keeps alive so that no other takes its id."""

    __slots__ = ("value",)

    def __init__(self, value: Any):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def fingerprint(value: Any) -> Any:
    """A key for the value. `==` would confuse 1, 1.0 and True, and `repr` shortens a large array."""
    kind = type(value)
    if isinstance(value, (tuple, list)):
        parts: list[Any] = [kind]
        for item in value:
            kind = type(item)
            parts.append(
                item if kind is int or kind is str else (kind, item if kind in _PLAIN else fingerprint(item))
            )
        return tuple(parts)
    if kind in _PLAIN:
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, dict):
        return fingerprint(list(value.items()))
    return fingerprint([value.tolist()]) if hasattr(kind, "tolist") else _Identity(value)


def _is_users(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] not in _LIBRARIES


def _parts(value: Any) -> Iterator[Any]:
    """What a user's class or function is made of: its members, or the variables that it names."""
    if isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, type) and _is_users(value):
        yield from (*value.__bases__, *vars(value).values())
    elif isinstance(value, FunctionType) and _is_users(value):
        codes = [value.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, type(code))]
            yield from map(value.__globals__.get, code.co_names)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                yield cell.cell_contents


def _definition(subject: Any) -> Hashable:
    """A key for all the user's code and data that a schedule's passes, or an op and its geometry, reach."""
    if isinstance(subject, type):
        from roicomp.lowering.geometry import GEOMETRIES

        found: list[Any] = [subject, *[GEOMETRIES.get(base) for base in subject.__mro__]]
    else:
        passes = [each for each in subject if _is_users(type(each))]
        found = [part for each in passes for part in (type(each), *vars(each).values())]
    seen = set()
    for value in found:
        if id(value) not in seen:
            seen.add(id(value))
            found += _parts(value)
    return fingerprint(found) if found else None


def version_of(subject: Any) -> int | None:
    """A number that changes when a user's op or schedule does. None for a schedule of our own passes."""
    definition = _definition(subject)
    if definition is None:
        return None
    if len(_versions) >= MAX_VERSIONS:
        _versions.clear()
    return _versions.setdefault(definition, next(_numbers))


def keep_version(subject: Any, version: int | None) -> None:
    """Call this after a compile. A pass that counts its own runs would otherwise look new at every call."""
    if version is not None:
        _versions[_definition(subject)] = version
