"""`vjp` and `grad`. Tracing only notes what to differentiate; `autodiff` does it, on `roi` IR."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, update_wrapper
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError, GradientError
from roicomp.graph.vjp import Cotangent, can_save, split_vjp
from roicomp.runtime.adapters import adapter_of
from roicomp.runtime.arrays import FLOATS
from roicomp.runtime.launch_cache import cached
from roicomp.trace.arguments import Substitution, is_run_time, parameter_names, trace_arguments
from roicomp.trace.execution import Program, Results, program_for, shapes_of
from roicomp.trace.functions import Function, require_callable, unshared
from roicomp.trace.numpy.aliasing import as_view
from roicomp.trace.numpy.tracer import new_trace
from roicomp.trace.options import integer
from roicomp.trace.primitives.movement import as_tensor, cast, dense_layout
from roicomp.trace.pytorch import eager
from roicomp.trace.scope import ACTIVE, current_trace, trace_of
from roicomp.trace.sizes import Shape, examples, shapes_agree, show
from roicomp.trace.tracing import Tensor, Trace
from roicomp.trace.trees import map_leaves

Argnums = int | Sequence[int] | None
Pull = Callable[[Any], tuple[Any, ...]]


def _watch(trace: Trace, leaf: Any, name: str, required: bool) -> Tensor | None:
    """A copy of a float argument, so that its gradient leaves out other uses of the same array."""
    x = trace.exposed_tensor(leaf, name) if isinstance(leaf, Tensor) or is_run_time(leaf) else None
    if x is not None and x.element in FLOATS:
        copy = trace.emit("watch", (x.shape, x.element, x.layout), input=x)
        copy.weak, copy.kind = x.weak, x.kind
        return as_view(copy, x)
    if required:
        kind = type(leaf).__name__ if x is None else x.element
        raise GradientError(f"only floats have gradients, but {name} is {kind}; convert it or change argnums")
    return None


def _seeds(output: Any, cotangent: Any, name: str = "cotangent") -> list[tuple[Tensor, Any, str]]:
    """Each float result, with its cotangent and that one's name."""
    if cotangent is None:
        return []
    if isinstance(output, tuple | list | dict):
        keys = list(output) if isinstance(output, dict) else list(range(len(output)))
        if isinstance(output, dict):
            fits = isinstance(cotangent, dict) and set(cotangent) == set(output)
        else:
            fits = isinstance(cotangent, tuple | list) and len(cotangent) == len(output)
        if not fits:
            raise ArgumentTypeError(
                f"{name} must be a {type(output).__name__} like the result, with keys {keys}"
            )
        return [seed for key in keys for seed in _seeds(output[key], cotangent[key], f"{name}[{key!r}]")]
    varies = isinstance(output, Tensor) and output.element in FLOATS and output.number is None
    return [(output, cotangent, name)] if varies else []


def _wrong_shape(y: Tensor, shape: Shape, name: str) -> ArgumentError:
    return ArgumentError(f"{name} must have the result's shape {show(y.shape)}, got {show(shape)}")


def _traced_part(tree: Any) -> Any:
    """The tree's tensors, safe from later in-place operators. Its other leaves become None."""
    return map_leaves(lambda leaf: leaf.twin() if isinstance(leaf, Tensor) else None, tree)


class _TracedCall:
    """A call of a function within a trace, whose arguments are watched."""

    def __init__(
        self,
        trace: Trace,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Argnums,
    ):
        count = len(args)
        given = range(count) if argnums is None else argnums if isinstance(argnums, Sequence) else (argnums,)
        chosen = [integer(k, f"argnums, with {count} arguments,", -count, count - 1) % count for k in given]
        args = list(args)
        inputs: list[Tensor] = []

        def watch(leaf: Any, name: str) -> Any:
            copy = _watch(trace, leaf, name, required=argnums is not None)
            if copy is None:
                return leaf
            inputs.append(copy.twin())
            return copy

        substitute = Substitution(watch, shared=False)
        for k in sorted(set(chosen)):
            args[k] = substitute(args[k], f"argument {k}")
        self.inputs, self._watched = inputs, tuple([_traced_part(args[k]) for k in chosen])
        self.result = map_leaves(unshared, function(*args, **kwargs))
        substitute.check()
        self.outputs = _traced_part(self.result)

    def nested(self, gradients: Sequence[Any]) -> tuple[Any, ...]:
        """One gradient for each of `inputs`, nested like the arguments."""
        by_id = {x.id: gradient for x, gradient in zip(self.inputs, gradients)}
        return map_leaves(lambda x: None if x is None else by_id.get(x.id), self._watched)

    def pull(self, cotangent: Any) -> tuple[Any, ...]:
        if not self.inputs:
            return self.nested(())
        trace = trace_of(self.inputs[0])
        operands: dict[str, Any] = {"inputs": self.inputs, "outputs": [], "cotangents": []}
        for y, value, name in _seeds(self.outputs, cotangent):
            g = as_tensor(trace, value, name)
            if not shapes_agree(y.shape, g.shape):
                raise _wrong_shape(y, g.shape, name)
            operands["outputs"].append(trace.tensor(y))
            operands["cotangents"].append(cast(trace, g, y.element))
        results = [(x.shape, x.element, dense_layout(x)) for x in self.inputs]
        return self.nested(trace.emit_many("pull", results, (), (), operands))


class SplitProgram:
    """The forward and backward programs that give the gradients of `program` for the values `inputs`."""

    def __init__(self, program: Program, inputs: tuple[int, ...], save: bool, share: bool = False):
        # Saving residuals changes the graph, which the user's schedule or kernel would then not fit.
        save = save and program.schedule is None and not (program.interpreted or program.kernel)
        split = split_vjp(program.graph, inputs, save, share)
        self.program, self.inputs, self.unread = program, inputs, split.unread
        self._positions = list(split.residuals.values())
        self.forward = program_for(split.forward, None, False) if split.residuals else program
        self.backward: Callable[[tuple[Cotangent, ...]], Program] = cache(
            lambda cotangents: program_for(split.backward(cotangents), None, program.interpreted)
        )

    def residuals_in(self, results: Sequence[Any]) -> list[Any]:
        return [results[position] for position in self._positions]


split_program = lru_cache(maxsize=1024)(SplitProgram)


class _EagerCall:
    """A call of `vjp` outside any trace. It runs at once, and keeps what its pulls need."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], argnums: Argnums
    ):
        with new_trace(function) as trace:
            args, kwargs = trace_arguments(trace, parameter_names(function), args, kwargs)
            self.call = _TracedCall(trace, function, args, kwargs, argnums)
            self.results = Results(trace, self.call.result)
        program = program_for(trace.graph(self.results.tensors), None, trace.interpreted)
        on_host = all([type(x) in (np.ndarray, float) for x in trace.values])
        inputs = tuple([x.id for x in self.call.inputs])
        self.trace = trace
        self.split = split_program(program, inputs, on_host and can_save(shapes_of(trace.values)))

    def run(self) -> Any:
        arrays = cached(self.split.forward.dispatch, self.trace.values)(*self.trace.values)
        self.residuals = self.split.residuals_in(arrays)
        return self.results.restore(arrays[: len(self.results.tensors)])

    def require_unchanged(self) -> None:
        for snapshot in self.trace.snapshots.values():
            if not snapshot.matches(snapshot.array):
                raise GradientError(
                    f"{snapshot} has changed since vjp ran, and pull reads it again; pass a copy"
                )

    def pull(self, cotangent: Any) -> tuple[Any, ...]:
        if not self.call.inputs:
            return self.call.nested(())
        values, cotangents = list(self.trace.values), []
        for y, value, name in _seeds(self.call.outputs, cotangent):
            adapter = adapter_of(value)
            values.append(adapter.accept(value, name))
            shape, element, layout = adapter.describe(values[-1], name)
            if list(shape) != examples(y.shape):
                raise _wrong_shape(y, shape, name)
            cotangents.append((y.id, element, layout))
        values += self.residuals
        return self.call.nested(cached(self.split.backward(tuple(cotangents)).dispatch, values)(*values))


@eager
def _call_eagerly(pull: Pull, cotangent: Any) -> tuple[Any, ...]:
    """A partial of this is quicker to make than `eager(pull)`."""
    return pull(cotangent)


@eager
def vjp(
    function: Callable[..., Any], /, *args: Any, argnums: Argnums = None, **kwargs: Any
) -> tuple[Any, Pull]:
    """The result of `function(*args, **kwargs)`, and a function `pull` that gives its gradients.

    `pull(g)` takes a cotangent shaped like the result, where None means zeros. It returns a tuple with one
    gradient for each positional argument, or for each in `argnums`. Without `argnums`, what is not a float
    gets None. A gradient that does not exist raises `GradientError`. `pull` reads the arguments' arrays
    again, and raises `GradientError` if it finds them changed.
    """
    require_callable(function)
    outer = ACTIVE.get()
    if outer is not None:
        call = _TracedCall(outer, function, args, kwargs, argnums)
        return call.result, call.pull
    forward = _EagerCall(function, args, kwargs, argnums)

    def pull(cotangent: Any) -> tuple[Any, ...]:
        forward.require_unchanged()
        if ACTIVE.get() is not None:  # pull itself is being traced
            return vjp(function, *args, argnums=argnums, **kwargs)[1](cotangent)
        return forward.pull(cotangent)

    return forward.run(), partial(_call_eagerly, pull)


class Gradient:
    """What `grad` traces. It is a class, because a closure would not pickle."""

    __slots__ = ("__dict__", "__weakref__", "argnums", "function")

    def __init__(self, function: Callable[..., Any], argnums: int | Sequence[int]):
        update_wrapper(self, require_callable(function), updated=())
        self.function, self.argnums = function, tuple(argnums) if isinstance(argnums, list) else argnums

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _TracedCall(current_trace(), self.function, args, kwargs, self.argnums)
        output = call.result
        if not isinstance(output, Tensor) or output.shape or output.element not in FLOATS:
            raise GradientError(
                f"grad needs a function that returns one float, got {output!r}; sum it or use vjp"
            )
        gradients = call.pull(1.0)
        return gradients if isinstance(self.argnums, Sequence | None) else gradients[0]


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Function:
    """The gradient of a function that returns one float: for argument `argnums`, or a tuple for several."""
    return Function(Gradient(function, argnums), "inherit")
