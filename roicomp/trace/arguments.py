"""A call's arguments: which of them become tracers, and what the function may do to their containers."""

import inspect
from collections.abc import Callable
from operator import is_
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.runtime.arrays import Spec
from roicomp.trace.execution import is_array
from roicomp.trace.primitives.movement import holds_traced
from roicomp.trace.pytorch import concrete
from roicomp.trace.scope import trace_error, trace_of
from roicomp.trace.sizes import Dim
from roicomp.trace.tracing import Tensor, Trace
from roicomp.trace.trees import flatten, is_branch, items_of, outline, rebuild

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword arguments."""


def is_run_time(leaf: Any) -> bool:
    """Whether a leaf of an argument becomes an argument of the kernel. A list here is a table of numbers."""
    return type(leaf) is float or isinstance(leaf, (Spec, list)) or is_array(leaf)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def parameter_names(function: Callable[..., Any]) -> list[str]:
    return [p.name for p in _parameters(function) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class Substitution:
    """Replaces the leaves of arguments by `convert(leaf, name)`.

    A container in which nothing is replaced is passed on as it is, so the caller sees any change to it. The
    others are copied, and `check` refuses a change to them, since it would not reach the caller. With
    `shared`, a container that occurs twice has one copy.
    """

    def __init__(self, convert: Callable[[Any, str], Any], shared: bool = True):
        self.convert, self.shared = convert, shared
        self.seen: dict[int, Any] = {}
        self.copied: list[tuple[str, Any, list[Any]]] = []
        self.passed: list[tuple[str, Any, list[Any]]] = []

    def __call__(self, value: Any, name: str) -> Any:
        if not is_branch(value):
            return self.convert(value, name)
        if self.shared and id(value) in self.seen:
            return self.seen[id(value)]
        old = items_of(value)
        keys = value if isinstance(value, dict) else range(len(old))
        new = [self(item, f"{name}[{key!r}]") for key, item in zip(keys, old)]
        result = self.seen[id(value)] = value if all(map(is_, old, new)) else rebuild(value, new)
        if not isinstance(value, tuple):
            if result is value:
                self.passed.append((name, value, _contents(value)))
            else:
                self.copied += [(name, x, _contents(x)) for x in (value, result)]
        return result

    def check(self) -> None:
        for name, container, before in self.copied:
            if _has_changed(container, before):
                kind = "dict" if isinstance(container, dict) else "list"
                raise trace_error(
                    f"the function changed {name}, a {kind} that holds arrays or floats, and a graph cannot "
                    f"hand that change back. Change a copy, {kind}({name}), and return it"
                )

    def check_outermost(self) -> None:
        """`check`, and also undo and refuse a change that left a tracer in a container of the caller's."""
        leaks = [x for x in self.passed if _has_changed(*x[1:]) and holds_traced(flatten(x[1])[0])]
        for _, container, before in leaks:
            container.clear()
            if isinstance(container, dict):
                container.update(zip(before, before[len(before) // 2 :]))
            else:
                container += before
        if leaks:
            raise trace_error(f"the function stored a traced value in {leaks[0][0]}; return it instead")
        self.check()


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _has_changed(container: Any, before: list[Any]) -> bool:
    now = _contents(container)
    return len(now) != len(before) or not all(map(is_, now, before))


def trace_arguments(
    trace: Trace, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any], shared: bool = True
) -> Call:
    """The arguments, with a tracer for each array and float.

    With `shared`, an array that is passed twice has one tracer. That would be wrong for a lowered kernel,
    whose later calls may pass two arrays.
    """
    tracers: dict[int, Tensor] = {}

    def convert(leaf: Any, name: str) -> Any:
        if type(leaf) is not np.ndarray:
            if isinstance(leaf, (Tensor, Dim)):
                trace_of(leaf)
            leaf = concrete(leaf)
            if not is_run_time(leaf):
                return leaf
            if isinstance(leaf, (float, np.generic, Spec)):
                return trace.argument(leaf, name)
            if isinstance(leaf, np.matrix):
                raise trace_error(f"{name} is an np.matrix, whose operators differ; pass np.asarray({name})")
        if not shared or id(leaf) not in tracers:
            tracers[id(leaf)] = trace.watched_argument(leaf, name)
            tracers[id(leaf)].is_list = type(leaf) is list
        return tracers[id(leaf)]

    if not kwargs and len(args) <= len(names) and {np.ndarray, float}.issuperset(map(type, args)):
        return (*map(convert, args, names),), kwargs  # the usual call, with no container to look into
    substitute = Substitution(convert, shared)
    positional = [substitute(x, names[k] if k < len(names) else f"arg{k}") for k, x in enumerate(args)]
    if kwargs:  # the kernel takes them by name, and the function in the caller's order
        kwargs = kwargs | {name: substitute(kwargs[name], name) for name in sorted(kwargs)}
    if substitute.seen:
        trace.on_exit.append(substitute.check_outermost)
        del substitute.convert  # a cycle through the trace would keep the caller's arrays alive
    return tuple(positional), kwargs


class Arguments:
    """The form of a call: how its arguments nest, and the static ones' values."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.named = {p.name for p in _parameters(function) if p.kind != p.VAR_KEYWORD}
        leaves: list[Any] = []
        self.nesting, self.shown = self._outline(args, kwargs, leaves), _show(args, kwargs)
        self.static = {position: leaf for position, leaf in enumerate(leaves) if not is_run_time(leaf)}
        self.run_time_count = len(leaves) - len(self.static)

    def _outline(self, args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]) -> Any:
        nesting = outline(args, leaves)
        if not kwargs:
            return nesting
        # The function can see the order of the keywords that it collects in **kwargs.
        order = [name for name in kwargs if name not in self.named]
        return nesting, outline({name: kwargs[name] for name in sorted(kwargs)}, leaves), order

    def run_time_values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The arrays and floats of another call, which must have this form."""
        leaves: list[Any] = []
        if self._outline(args, kwargs, leaves) != self.nesting:
            raise ArgumentTypeError(
                f"the kernel was compiled for arguments {self.shown}, got {_show(args, kwargs)}"
            )
        if not self.static:
            return leaves
        for position, fixed in self.static.items():
            given = leaves[position]
            if given is not fixed and (is_run_time(given) or given != fixed):
                raise ArgumentError(f"the kernel was compiled for {fixed!r} where it got {given!r}")
        return [leaf for position, leaf in enumerate(leaves) if position not in self.static]


def _show(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return f"{flatten(args)[1]} and keywords {flatten(kwargs)[1]}".replace("None", "_")
