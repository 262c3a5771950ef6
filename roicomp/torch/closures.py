"""Finding the tensors and numbers that a function may read besides its arguments."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor

from roicomp.frontend.functions import Compiled, Function
from roicomp.frontend.gradients import Gradient

Path = tuple[tuple[str, Any], ...]
"""Steps from an object to a value: ("attribute", name) or ("item", key)."""

LEAVES = (Tensor, int, float, str)
_LIBRARIES = ("roicomp", "numpy", "torch", "builtins")


def paths_from(root: Any) -> tuple[Path, ...]:
    """To each leaf that the code in `root` may read. Code found on the way may name more, so this repeats."""
    names = {"forward"}
    while True:
        known, paths = len(names), tuple(_paths(root, (), names, {}))
        if len(names) == known:
            return paths


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(c) for c in code.co_consts if isinstance(c, CodeType)))


def _parts(value: Any, names: set[str]) -> Iterator[Path]:
    """The steps to what a call can read through `value`. `names` gathers the names that its code uses."""
    if isinstance(value, Compiled):
        yield (("attribute", "hidden"),)
    elif isinstance(value, Function | Gradient):
        yield (("attribute", "function"),)
    elif isinstance(value, MethodType):
        yield from ((("attribute", name),) for name in ("__func__", "__self__"))
    elif isinstance(value, FunctionType):
        if (value.__module__ or "").partition(".")[0] not in _LIBRARIES:
            names |= (own := _names_in(value.__code__))
            for name in sorted(own & value.__globals__.keys()):
                yield ("attribute", "__globals__"), ("item", name)
            for position in range(len(value.__closure__ or ())):
                yield ("attribute", "__closure__"), ("item", position), ("attribute", "cell_contents")
    elif isinstance(value, list | tuple | dict):
        yield from ((("item", key),) for key in (value if isinstance(value, dict) else range(len(value))))
    elif not inspect.ismodule(value) and not inspect.isclass(value):
        for name in sorted(names):
            member = getattr(type(value), name, None)
            if isinstance(member, Function | FunctionType):
                yield ("attribute", "__class__"), ("attribute", name)
            elif isinstance(member, property):
                yield ("attribute", "__class__"), ("attribute", name), ("attribute", "fget")
            elif hasattr(value, name):
                yield (("attribute", name),)


def follow(value: Any, path: Path) -> Any:
    for kind, key in path:
        value = getattr(value, key) if kind == "attribute" else value[key]
    return value


def _paths(value: Any, path: Path, names: set[str], seen: dict[int, Any]) -> Iterator[Path]:
    if isinstance(value, LEAVES):
        yield path
    elif id(value) not in seen and not isinstance(value, np.ndarray | np.generic):
        seen[id(value)] = value
        for steps in _parts(value, names):
            yield from _paths(follow(value, steps), path + steps, names, seen)
