"""`jit` and `interpret`: functions that are traced, and then run as one graph."""

import sys
from collections.abc import Callable
from functools import partial, reduce, update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, Literal, overload

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.graph.graph import Graph
from roicomp.graph.variants import variant_for
from roicomp.runtime.adapters import adapter_of
from roicomp.runtime.launch_cache import cached, recall, signatures_of
from roicomp.trace import pytorch
from roicomp.trace.arguments import Arguments, Substitution, parameter_names, trace_arguments
from roicomp.trace.execution import Program, Results, is_array, lower, program_for, shapes_of
from roicomp.trace.fingerprints import version_of
from roicomp.trace.numpy.aliasing import as_view
from roicomp.trace.numpy.tracer import new_trace
from roicomp.trace.pytorch import dynamo_is_tracing, opaque
from roicomp.trace.scope import ACTIVE
from roicomp.trace.tracing import Tensor, Trace, is_bool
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

    def trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], lowering: bool = False
    ) -> tuple[Trace, Results]:
        with new_trace(self.function) as trace:
            if lowering:
                trace.reused, trace.lines = True, []
            if self.schedule is not None:
                trace.depend_on(version_of(self.schedule))
            args, kwargs = trace_arguments(trace, self._parameters(), args, kwargs, shared=not lowering)
            return trace, Results(trace, self.function(*args, **kwargs))

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, list[Any], Results]:
        """All of a call but running it: the program, the values to run it on, and the form of its results."""
        trace, results = self.trace(args, kwargs)
        interpreted = trace.interpreted if self.engine == "inherit" else self.engine == "interpret"
        return program_for(trace.graph(results.tensors), self.schedule, interpreted), trace.values, results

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
        program, values, results = self.prepare(args, kwargs)
        return results.restore(cached(program.dispatch, values)(*values))

    def lower(
        self, /, *args: Any, schedule: "Schedule | None" = None, target: str = "cpu", **kwargs: Any
    ) -> "Lowered[Compiled]":
        """Trace for these arguments, where a `Spec` may stand for an array, to inspect or compile."""
        arguments = Arguments(self.function, args, kwargs)
        trace, results = self.trace(args, kwargs, lowering=True)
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


def unshared(leaf: Any) -> Any:
    """A result of an inner function, which may be one of its arguments or occur twice.

    A call outside any trace would give a copy, and the plain function the same array. Marking it as a view
    refuses exactly those in-place operators that could tell the two apart.
    """
    return as_view(leaf, leaf) if isinstance(leaf, Tensor) and not leaf.is_scalar else leaf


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
        self.kernel, self._arguments, self._results = kernel, arguments, results
        self.hidden = trace.values[arguments.run_time_count :]
        self.inputs = kernel.inputs[: arguments.run_time_count]
        self.outputs, self.options = kernel.outputs, kernel.options
        self._float_checks = trace.checks
        self._byte_arguments = [
            (position, name, type[1])
            for position, (name, type) in enumerate(trace.arguments[: arguments.run_time_count])
            if type and type[1] in ("bool", "uint8")
        ]
        self._flat = arguments.nesting == (False, *[None] * arguments.run_time_count)
        """Whether it takes only arrays and floats, by position, so that there is nothing to unpack."""
        self._program = program_for(graph, None, False, kernel)

    def _values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._arguments.run_time_values(args, kwargs) + self.hidden

    def _check(self, values: list[Any]) -> None:
        """What the kernel cannot check: bool against uint8, and limits such as a positive temperature."""
        for position, name, element in self._byte_arguments:
            if hasattr(x := values[position], "dtype") and is_bool(x) != (element == "bool"):
                raise ArgumentTypeError(f"{name} must hold {element}, got {x.dtype}")
        for require, operands in self._float_checks:
            try:
                numbers = [float(values[x]) if type(x) is int else x for x in operands]
            except (TypeError, ValueError):
                return  # the kernel names the argument that is not a number
            require(*numbers)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, list[Any], Results]:
        """See `Function.prepare`."""
        self._check(values := self._values(args, kwargs))
        return self._program, values, self._results

    @opaque
    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Run the kernel. `out` receives the first result."""
        flat = self._flat and not kwargs and len(args) == len(self.inputs)
        values = [*args, *self.hidden] if flat else self._values(args, kwargs)
        if self._byte_arguments or self._float_checks:
            self._check(values)
        target = out if out is None or self._results.tensors[0].element != "bool" else _as_bytes(out)
        runner = recall((self._program.dispatch, signatures_of(values)))
        if runner is None:
            values = self.kernel.arguments(values)
            runner = cached(self._program.dispatch, values)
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
