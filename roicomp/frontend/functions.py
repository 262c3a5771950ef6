"""`jit` and `interpret`: functions that are traced, and then run as one graph."""

import inspect
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce, update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, Literal

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.frontend.execution import (
    MAX_LAUNCHES,
    Launch,
    Results,
    forms_of,
    is_array,
    launch_for,
    lower,
    shapes_of,
)
from roicomp.frontend.graph import Graph
from roicomp.frontend.pytorch import concrete, dynamo_is_tracing, is_torch_tensor, opaque, torch_calls
from roicomp.frontend.scope import ACTIVE, trace_of
from roicomp.frontend.sizes import Dim
from roicomp.frontend.tracer import new_trace
from roicomp.frontend.tracing import Tensor, Trace, check_again
from roicomp.frontend.trees import flatten, map_leaves, outline
from roicomp.frontend.workload import variant_for
from roicomp.runtime.arrays import Spec, is_ready

if TYPE_CHECKING:
    from roicomp.compiler import Lowered
    from roicomp.runtime.kernel import Kernel
    from roicomp.schedules.schedule import Schedule

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword arguments."""


def is_run_time(leaf: Any) -> bool:
    """Whether a leaf of an argument becomes an argument of the kernel. A list here is a table of numbers."""
    return type(leaf) is float or isinstance(leaf, (Spec, list)) or is_array(leaf)


def parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def trace_arguments(trace: Trace, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The arguments, with a tracer for each array and float."""

    def convert(leaf: Any, name: str) -> Any:
        if isinstance(leaf, (Tensor, Dim)):
            trace_of(leaf)
        leaf = concrete(leaf)
        return trace.argument(leaf, name) if is_run_time(leaf) else leaf

    positional = [
        map_leaves(convert, x, names[k] if k < len(names) else f"arg{k}") for k, x in enumerate(args)
    ]
    return tuple(positional), {name: map_leaves(convert, kwargs[name], name) for name in sorted(kwargs)}


class Function:
    """A function that runs as a graph. Called from another traced function, it becomes part of that graph.

    Every call traces it again, so it sees what it closes over afresh.
    The "inherit" engine interprets if the function calls one from `interpret`, and compiles otherwise.
    """

    __slots__ = ("__dict__", "__weakref__", "_names", "engine", "function", "schedule")

    def __init__(
        self,
        function: Callable[..., Any],
        engine: Literal["compile", "interpret", "inherit"],
        schedule: "Schedule | None" = None,
    ):
        update_wrapper(self, require_callable(function), updated=())
        self.function, self.engine, self.schedule = function, engine, _checked(schedule)
        self._names: list[str] | None = None

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Results]:
        with new_trace() as trace:
            args, kwargs = trace_arguments(trace, self._parameters(), args, kwargs)
            return trace, Results(trace, self.function(*args, **kwargs))

    def _parameters(self) -> list[str]:
        if self._names is None:
            self._names = parameter_names(self.function)
        return self._names

    @opaque
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = ACTIVE.get()
        if outer is not None:
            outer.interpreted |= self.engine == "interpret"
            return self.function(*map(partial(map_leaves, _captured), args), **map_leaves(_captured, kwargs))
        trace, results = self._trace(args, kwargs)
        interpreted = trace.interpreted if self.engine == "inherit" else self.engine == "interpret"
        launch = launch_for(trace.graph(results.tensors), trace, interpreted, self.schedule)
        return results.restore(launch(*trace.values))

    def lower(
        self, /, *args: Any, schedule: "Schedule | None" = None, target: str = "cpu", **kwargs: Any
    ) -> "Lowered":
        """Trace for these arguments, where a `Spec` may stand for an array, to inspect or compile."""
        trace, results = self._trace(args, kwargs)
        if not results.tensors:
            raise ArgumentError("the function returns no array, so there is nothing to compile")
        schedule = self.schedule if schedule is None else _checked(schedule)
        graph = trace.graph(results.tensors)
        wrap = partial(Compiled, Arguments(args, kwargs), trace, results, graph)
        variant = variant_for(graph, shapes_of(trace.values))
        return lower(graph, variant, schedule, target=target, wrap=wrap)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if dynamo_is_tracing():
            from roicomp.torch.dynamo import record_method

            return partial(record_method, self, instance)
        bound = object.__new__(Function)
        bound.function = MethodType(self.function, instance)
        bound.engine, bound.schedule = self.engine, self.schedule
        bound._names = self._parameters()[1:]
        bound.__dict__ = {**self.__dict__, "__wrapped__": bound.function}
        return bound

    def __reduce__(self) -> Any:
        # A decorator takes over the function's name, so pickle would not find the function under it.
        name = getattr(self, "__qualname__", "")
        module: Any = sys.modules.get(self.__module__)
        if reduce(lambda scope, part: getattr(scope, part, None), name.split("."), module) is self:
            return name
        return Function, (self.function, self.engine, self.schedule)

    def __repr__(self) -> str:
        return f"{'interpret' if self.engine == 'interpret' else 'jit'}({self.function!r})"


def _captured(leaf: Any, name: str) -> Any:
    """An inner function gets tracers for arrays, as it would if it were called on its own."""
    trace = ACTIVE.get()
    return trace.tensor(leaf, "captured") if trace and is_array(leaf) else leaf


def require_callable(function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise ArgumentTypeError(f"expected a function to trace, got {type(function).__name__}")
    return function


def _checked(schedule: Any) -> "Schedule | None":
    if schedule is not None:
        from roicomp.schedules.schedule import Schedule

        if not isinstance(schedule, Schedule):
            raise ArgumentTypeError(f"schedule must be an rc.Schedule or None, got {schedule!r}")
    return schedule


def _by_name(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in sorted(kwargs)}


class Arguments:
    """The form of a call: how its arguments nest, and the static ones' values."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]):
        leaves, self.nesting = self._flatten(args, kwargs)
        self.static = {position: leaf for position, leaf in enumerate(leaves) if not is_run_time(leaf)}
        self.run_time_count = len(leaves) - len(self.static)

    @staticmethod
    def _flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], str]:
        leaves, nesting = flatten((args, _by_name(kwargs)))
        return leaves, f"{nesting[0]} and keywords {nesting[1]}".replace("None", "_")

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any], hidden: list[Any]) -> tuple[Any, list[Any]]:
        """A key that calls share if one launch serves them, or else None; and the values to launch on."""
        leaves: list[Any] = []
        nesting = outline(args, leaves), kwargs and (tuple(kwargs), outline(_by_name(kwargs), leaves))
        if self.static:
            if len(leaves) != self.run_time_count + len(self.static) or not self._has_statics(leaves):
                return None, []
            leaves = [leaf for position, leaf in enumerate(leaves) if position not in self.static]
        leaves += hidden
        forms = forms_of(leaves)
        return None if forms is None else (nesting[0], nesting[1] or None, forms), leaves

    def _has_statics(self, leaves: list[Any]) -> bool:
        return all(
            [type(leaves[k]) is type(fixed) and leaves[k] == fixed for k, fixed in self.static.items()]
        )

    def run_time_values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The arrays and floats of another call, which must have this form."""
        leaves, nesting = self._flatten(args, kwargs)
        if nesting != self.nesting:
            raise ArgumentTypeError(f"the kernel was compiled for arguments {self.nesting}, got {nesting}")
        for position, fixed in self.static.items():
            if is_run_time(leaves[position]) or leaves[position] != fixed:
                raise ArgumentError(
                    f"the kernel was compiled for {fixed!r} where it got {leaves[position]!r}"
                )
        return [leaf for position, leaf in enumerate(leaves) if position not in self.static]


class Compiled:
    """A kernel that is called like the function it came from. It holds that function's closed-over arrays."""

    def __init__(self, arguments: Arguments, trace: Trace, results: Results, graph: Graph, kernel: "Kernel"):
        self.kernel, self._arguments, self._results, self._graph = kernel, arguments, results, graph
        self.hidden = trace.values[arguments.run_time_count :]
        self.inputs = kernel.inputs[: arguments.run_time_count]
        self.outputs, self.options = kernel.outputs, kernel.options
        self._checks = trace.checks
        self._launches: dict[Any, Launch] = {}

    def _values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._arguments.run_time_values(args, kwargs) + self.hidden

    def _check_floats(self, values: list[Any]) -> None:
        """What tracing asked of the float arguments, such as a positive temperature."""
        try:
            numbers = [x if spec else float(x) for x, spec in zip(values, self.inputs)]
        except (TypeError, ValueError):
            return  # the kernel names the argument that is no number
        check_again(self._checks, numbers)

    @opaque
    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Run the kernel. `out` receives the first result."""
        key, values = self._arguments.key(args, kwargs, self.hidden)
        if launch := self._launches.get(key):
            if self._checks:
                self._check_floats(values)
            return self._results.restore(launch(*values, out=out))
        values = self._values(args, kwargs)
        if self._checks:
            self._check_floats(values)
        if any(map(is_torch_tensor, values)):
            launch = torch_calls().launch_for(self._graph, None, False, self.kernel, values if key else None)
        elif all([type(x) is float or is_ready(x) for x in values]) and hasattr(self.kernel, "checked"):
            given, values = values, self.kernel.checked(values)
            launch = self.kernel.bind(*values)
            if not all(map(operator.is_, given, values)):  # the launch is for converted copies
                key = None
        else:
            arrays = self.kernel(*values, out=out)
            return self._results.restore(arrays if isinstance(arrays, tuple) else (arrays,))
        if key:
            if len(self._launches) >= MAX_LAUNCHES:
                self._launches.clear()
            self._launches[key] = launch
        return self._results.restore(launch(*values, out=out))

    def workspace_size(self, /, *args: Any, **kwargs: Any) -> int:
        """The bytes of scratch memory that a call with these arguments uses."""
        values = [x.detach() if is_torch_tensor(x) else x for x in self._values(args, kwargs)]
        return self.kernel.workspace_size(*values)


def jit(function: Callable[..., Any] | None = None, /, *, schedule: "Schedule | None" = None) -> Any:
    """Compile a function of arrays into one kernel: `@jit`, `@jit(schedule=s)` or `jit(f, schedule=s)`.

    Arrays, floats and closed-over arrays are read at run time, so new values and sizes reuse the kernel.
    Ints, bools, strings and floats written in the function are constants of the kernel.
    """
    return partial(jit, schedule=schedule) if function is None else Function(function, "compile", schedule)


def interpret(function: Callable[..., Any]) -> Function:
    """Run any traceable function on the NumPy interpreter: slow, and independent of the compiler."""
    return Function(function, "interpret")
