"""`jit` and `interpret`: functions that are traced, and then run as one graph."""

import sys
from collections.abc import Callable
from functools import partial, reduce, update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, Literal, overload

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.graph.graph import Graph
from roicomp.graph.workload import variant_for
from roicomp.runtime.adapters import adapter_of
from roicomp.runtime.launch_cache import cached, recall, signatures_of
from roicomp.trace import pytorch
from roicomp.trace.aliasing import as_view
from roicomp.trace.arguments import Arguments, Substitution, parameter_names, trace_arguments
from roicomp.trace.execution import Results, is_array, lower, program_for, runner_for, shapes_of
from roicomp.trace.fingerprints import version_of
from roicomp.trace.pytorch import dynamo_is_tracing, opaque
from roicomp.trace.scope import ACTIVE
from roicomp.trace.tracer import new_trace
from roicomp.trace.tracing import Tensor, Trace, check_again, is_bool
from roicomp.trace.trees import map_leaves

if TYPE_CHECKING:
    from roicomp.compiler.driver import Lowered
    from roicomp.runtime.kernel import Kernel
    from roicomp.schedules.schedule import Schedule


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

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], lowering: bool = False
    ) -> tuple[Trace, Results]:
        with new_trace() as trace:
            if lowering:
                trace.reused, trace.lines = True, []
            if self.schedule is not None:
                trace.depend_on(version_of(self.schedule))
            args, kwargs = trace_arguments(trace, self._parameters(), args, kwargs, shared=not lowering)
            return trace, Results(trace, self.function(*args, **kwargs))

    def _inline(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function gets tracers for arrays, as it would if it were called on its own."""
        trace.interpreted |= self.engine == "interpret"
        substitute = Substitution(lambda x, _: trace.exposed_tensor(x, "captured") if is_array(x) else x)
        result = self.function(*substitute(args, "args"), **substitute(kwargs, "kwargs"))
        substitute.check()
        return map_leaves(unshared, result)

    def _parameters(self) -> list[str]:
        if self._names is None:
            self._names = parameter_names(self.function)
        return self._names

    @opaque
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = ACTIVE.get()
        if outer is not None:
            return self._inline(outer, args, kwargs)
        trace, results = self._trace(args, kwargs)
        interpreted = trace.interpreted if self.engine == "inherit" else self.engine == "interpret"
        runner = runner_for(trace.graph(results.tensors), trace, interpreted, self.schedule)
        return results.restore(runner(*trace.values))

    def lower(
        self, /, *args: Any, schedule: "Schedule | None" = None, target: str = "cpu", **kwargs: Any
    ) -> "Lowered[Compiled]":
        """Trace for these arguments, where a `Spec` may stand for an array, to inspect or compile."""
        arguments = Arguments(self.function, args, kwargs)
        trace, results = self._trace(args, kwargs, lowering=True)
        if not results.tensors:
            raise ArgumentError("the function returns no array, so there is nothing to compile")
        schedule = self.schedule if schedule is None else _checked(schedule)
        graph = trace.graph(results.tensors)
        wrap = partial(Compiled, arguments, trace, results, graph)
        variant = variant_for(graph, shapes_of(trace.values))
        return lower(graph, variant, schedule, trace.lines or (), target=target, wrap=wrap, all_variants=True)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if dynamo_is_tracing():
            return partial(pytorch.load_dynamo().record_method, self, instance)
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


def unshared(leaf: Any, _: str) -> Any:
    """Called on its own, a function would give a copy where it returns an argument, or one array twice.

    As a view of what was returned, an in-place operator on it either means the same both ways or is refused.
    """
    if not isinstance(leaf, Tensor) or leaf.weak or leaf.kind == "scalar":
        return leaf
    return as_view(leaf, leaf)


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


class Compiled:
    """A kernel that is called like the function it came from. It holds that function's closed-over arrays."""

    def __init__(self, arguments: Arguments, trace: Trace, results: Results, graph: Graph, kernel: "Kernel"):
        self.kernel, self._arguments, self._results, self._graph = kernel, arguments, results, graph
        self.hidden = trace.values[arguments.run_time_count :]
        self.inputs = kernel.inputs[: arguments.run_time_count]
        self.outputs, self.options = kernel.outputs, kernel.options
        self._checks = trace.checks
        types = [type and type[1] for _, type in trace.arguments[: arguments.run_time_count]]
        self._bytes = {k: element for k, element in enumerate(types) if element in ("bool", "uint8")}
        self._flat = arguments.nesting == (False, *[None] * arguments.run_time_count)
        """Whether it takes only arrays and floats, by position. Signatures then say all about a call."""
        self._dispatch = program_for(graph, None, False, kernel).dispatch

    def _values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._arguments.run_time_values(args, kwargs) + self.hidden

    def _check_floats(self, values: list[Any]) -> None:
        """What tracing asked of the float arguments, such as a positive temperature."""
        try:
            numbers = [x if spec else float(x) for x, spec in zip(values, self.inputs)]
        except (TypeError, ValueError):
            return  # the kernel names the argument that is no number
        check_again(self._checks, numbers)

    def _check_bools(self, values: list[Any]) -> None:
        """The kernel takes both as bytes, but a uint8 need not be 0 or 1, and adds up differently."""
        for position, element in self._bytes.items():
            if hasattr(x := values[position], "dtype") and is_bool(x) != (element == "bool"):
                name = self._graph.arguments[position][0]
                raise ArgumentTypeError(f"{name} must hold {element}, got {x.dtype}")

    @opaque
    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Run the kernel. `out` receives the first result."""
        flat = self._flat and not kwargs and len(args) == len(self.inputs)
        values = [*args, *self.hidden] if flat else self._values(args, kwargs)
        if self._checks:
            self._check_floats(values)
        if self._bytes:
            self._check_bools(values)
        target = out if out is None or self._results.tensors[0].element != "bool" else _as_bytes(out)
        runner = recall((self._dispatch, signatures_of(values)))
        if runner is None:
            values = self.kernel.arguments(self._values(args, kwargs))
            runner = cached(self._dispatch, values)
        return self._results.restore(runner(*values, out=target), out)

    def workspace_size(self, /, *args: Any, **kwargs: Any) -> int:
        """The bytes of scratch memory that a call with these arguments uses."""
        return self.kernel.workspace_size(*self._values(args, kwargs))


def _as_bytes(out: Any) -> Any:
    if not is_bool(out):
        raise ArgumentTypeError(f"out must hold bool, got {getattr(out, 'dtype', type(out).__name__)}")
    return adapter_of(out).as_bytes(out)


@overload
def jit(function: Callable[..., Any], /, *, schedule: "Schedule | None" = None) -> Function: ...
@overload
def jit(*, schedule: "Schedule | None" = None) -> Callable[[Callable[..., Any]], Function]: ...
def jit(function: Callable[..., Any] | None = None, /, *, schedule: "Schedule | None" = None) -> Any:
    """Compile a function of arrays into one kernel: `@jit`, `@jit(schedule=s)` or `jit(f, schedule=s)`.

    Arrays, floats and closed-over arrays are read at run time, so new values and sizes reuse the kernel.
    Ints, bools, strings and floats written in the function are constants of the kernel.
    """
    return partial(jit, schedule=schedule) if function is None else Function(function, "compile", schedule)


def interpret(function: Callable[..., Any]) -> Function:
    """Run any traceable function on the NumPy interpreter: slow, and independent of the compiler."""
    return Function(function, "interpret")
