"""Finding the objects that a function may reach besides its arguments, and the path to each.

This never decides what the function reads: a trace does. It only tells torch.compile where a tensor is.
"""

import gc
from collections import deque
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from roicomp.trace.functions import Function

Path = tuple[tuple[str, str | int], ...]
"""Steps from an object to a value: ("attribute", name) or ("item", key)."""

Parts = Iterator[tuple[Path | None, Any]]
"""What an object holds, each with the steps to it, if there are any that torch.compile can follow."""

_LIBRARIES = ("roicomp", "roicomp_dialects", "xdsl", "numpy", "torch", "builtins", "sys")
_ENDS = (Tensor, np.ndarray, CodeType)


def follow(value: Any, path: Path) -> Any:
    for kind, key in path:
        value = getattr(value, key) if kind == "attribute" else value[key]  # type: ignore[arg-type]
    return value


class Reach:
    """`objects` has, by id, each object that `root` leads to and a shortest path there, or None.

    It follows a global, a method or a module's attribute only if code that it has met mentions the name.
    `names` holds those, so the search is repeated until it finds no new one.
    """

    def __init__(self, root: Any):
        self.names = {"forward"}
        self.objects: dict[int, tuple[Any, Path | None]] = {}
        known = 0
        while known < len(self.names):
            known = len(self.names)
            self._search(root)

    def _search(self, root: Any) -> None:
        self.objects = {}
        queue: deque[tuple[Any, Path | None]] = deque([(root, ())])
        pathless: deque[tuple[Any, Path | None]] = deque()
        while queue or pathless:
            value, path = entry = (queue or pathless).popleft()
            if id(value) in self.objects:
                continue
            self.objects[id(value)] = entry
            for steps, part in () if issubclass(type(value), _ENDS) else self._parts(value):
                if type(part) in (int, float, str, bool) or id(part) in self.objects:
                    continue
                if path is None or steps is None:
                    pathless.append((part, None))
                else:
                    queue.append((part, path + steps))

    def _parts(self, value: Any) -> Parts:
        kind = type(value)
        if kind is FunctionType:
            yield from self._function_parts(value)
        elif issubclass(kind, ModuleType):
            if not _is_library(vars(value).get("__name__")):
                yield from _attributes({k: v for k, v in vars(value).items() if k in self.names})
        elif issubclass(kind, type):
            for base in value.__mro__:
                if not _is_library(base.__module__):
                    yield None, base
                    yield from _attributes({k: v for k, v in vars(base).items() if self._may_use(k, v)})
        else:
            yield from _contents(value)

    def _may_use(self, name: str, member: Any) -> bool:
        is_code = isinstance(member, FunctionType | Function | property)
        return not is_code or name in self.names or (name.startswith("__") and name != "__init__")

    def _function_parts(self, function: FunctionType) -> Parts:
        if not _is_library(function.__globals__.get("__name__")):
            self.names |= (own := _names_in(function.__code__))
            for name in sorted(own & function.__globals__.keys()):
                yield (("attribute", "__globals__"), ("item", name)), function.__globals__[name]
        yield from _members(function, "__closure__", "__defaults__", "__kwdefaults__")
        yield from _attributes(vars(function))


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> set[str]:
    names = {*code.co_names, *(c for c in code.co_consts if type(c) is str)}
    return names.union(*(_names_in(c) for c in code.co_consts if isinstance(c, CodeType)))


def _attributes(values: dict[str, Any]) -> Parts:
    return (((("attribute", name),), value) for name, value in values.items())


def _members(value: Any, *names: str) -> Parts:
    for name in names:
        try:
            yield (("attribute", name),), object.__getattribute__(value, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            continue


def _contents(value: Any) -> Parts:
    """What any other object holds. This runs none of its code."""
    kind = type(value)
    if issubclass(kind, dict):
        yield from (((("item", k),), v) for k, v in dict.items(value) if type(k) in (str, int))
    elif issubclass(kind, list | tuple):
        yield from (((("item", k),), v) for k, v in enumerate(value))
    slots = [k for base in kind.__mro__ for k, v in vars(base).items() if type(v) is MemberDescriptorType]
    yield from _members(value, *slots, *(["cell_contents"] if kind is CellType else []))
    for _, attributes in _members(value, "__dict__"):
        yield None, attributes
        yield from _attributes(attributes)
    yield (("attribute", "__class__"),), kind
    yield from ((None, part) for part in gc.get_referents(value))
