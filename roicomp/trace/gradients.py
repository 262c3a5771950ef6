"""`vjp` and `grad`. Tracing only notes what to differentiate; `autodiff` does it, on `roi` IR."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError, GradientError
from roicomp.graph.saving import can_save, with_restores, with_saves, worth_saving
from roicomp.runtime.adapters import Runner
from roicomp.runtime.arrays import FLOATS
from roicomp.runtime.launch_cache import recall, remember, signatures_of
from roicomp.trace.aliasing import as_view
from roicomp.trace.arguments import Substitution, is_run_time, parameter_names, trace_arguments
from roicomp.trace.execution import Results, runner_for, shapes_of
from roicomp.trace.functions import Function, require_callable, unshared
from roicomp.trace.movement import as_tensor, cast, dense_layout
from roicomp.trace.options import integer
from roicomp.trace.pytorch import eager
from roicomp.trace.scope import ACTIVE, trace_of
from roicomp.trace.sizes import shapes_agree, show
from roicomp.trace.tracer import new_trace
from roicomp.trace.tracing import Tensor, Trace
from roicomp.trace.trees import map_leaves, outline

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


def _seeds(trace: Trace, output: Any, cotangent: Any, name: str) -> list[tuple[Tensor, Tensor]]:
    """Pair each float result with its cotangent."""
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
        return [
            pair for key in keys for pair in _seeds(trace, output[key], cotangent[key], f"{name}[{key!r}]")
        ]
    if not isinstance(output, Tensor) or output.element not in FLOATS:
        return []
    y, g = trace.tensor(output), as_tensor(trace, cotangent, name)
    if not shapes_agree(y.shape, g.shape):
        raise ArgumentError(f"{name} must have the result's shape {show(y.shape)}, got {show(g.shape)}")
    return [(y, cast(trace, g, y.element))]


def _traced_part(tree: Any) -> Any:
    """The tensors as they are now, whatever in-place operators follow, and None for other leaves."""
    return map_leaves(lambda leaf, _: leaf.twin() if isinstance(leaf, Tensor) else None, tree)


def _traced_vjp(
    trace: Trace, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums
) -> tuple[Any, Pull]:
    given = range(len(args)) if argnums is None else argnums if isinstance(argnums, Sequence) else (argnums,)
    chosen = [integer(k, f"argnums, with {len(args)} arguments,", -len(args), len(args) - 1) for k in given]
    chosen = [k % len(args) for k in chosen]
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
    watched = [_traced_part(args[k]) for k in chosen]
    output = map_leaves(unshared, function(*args, **kwargs))
    substitute.check()
    outputs = _traced_part(output)

    def pull(cotangent: Any) -> tuple[Any, ...]:
        gradients = {}
        if inputs:
            trace = trace_of(inputs[0])
            seeds = _seeds(trace, outputs, cotangent, "cotangent")
            operands = {
                "inputs": inputs,
                "outputs": [y for y, _ in seeds],
                "cotangents": [g for _, g in seeds],
            }
            results = [(x.shape, x.element, dense_layout(x)) for x in inputs]
            gradients = dict(zip([x.id for x in inputs], trace.emit_many("pull", results, (), (), operands)))
        return tuple(
            map_leaves(lambda x, _: None if x is None else gradients.get(x.id), tree) for tree in watched
        )

    return output, pull


@eager
def _call_eagerly(pull: Pull, cotangent: Any) -> tuple[Any, ...]:
    """Quicker than wrapping each `pull`."""
    return pull(cotangent)


class _Forward:
    """A call of `vjp` outside any trace. It runs at once, and keeps what its pulls need."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], argnums: Argnums
    ):
        with new_trace() as trace:
            args, kwargs = trace_arguments(trace, parameter_names(function), args, kwargs)
            is_traced = map_leaves(_is_traced, args)
            output, self.traced_pull = _traced_vjp(trace, function, args, kwargs, argnums)
            self.results = Results(trace, output)
        self.trace, graph = trace, trace.graph(self.results.tensors)
        on_host = all(type(x) in (np.ndarray, float) for x in trace.values) and not trace.interpreted
        self.saves = worth_saving(graph) if on_host and can_save(shapes_of(trace.values)) else {}
        self.launch = runner_for(with_saves(graph, self.saves, shared=False)[0], trace, trace.interpreted)
        # What the graph does not say: which leaves of the arguments and the result are its values.
        self.form = repr((argnums, is_traced, map_leaves(_is_traced, output)))

    def run(self) -> Any:
        arrays, count = self.launch(*self.trace.values), len(self.results.tensors)
        self.saved = arrays[count:]
        return self.results.restore(arrays[:count])

    def require_unchanged(self) -> None:
        for position, (snapshot, _) in self.trace.snapshots.items():
            if not snapshot.matches(snapshot.array):
                what = "a closed-over array" if snapshot.whole else self.trace.arguments[position][0]
                raise GradientError(f"{what} has changed since vjp ran, and pull reads it again; pass a copy")

    def pull(self, cotangent: Any) -> tuple[Any, ...]:
        """No code of the user's runs here, so calls of one form can share a trace."""
        leaves: list[Any] = []
        nesting = outline(cotangent, leaves)
        forms = signatures_of([*self.trace.values, *leaves])
        key = (self.launch, self.form, nesting, forms)
        if forms is not None and (known := recall(key)):
            launch, gradients = known
            values = [*self.trace.values, *[x for x in leaves if x is not None], *self.saved]
        else:
            launch, gradients, values = self._trace_pull(cotangent)
            if forms is not None:
                remember(key, (launch, gradients))
        return gradients.restore(launch(*values))

    def _trace_pull(self, cotangent: Any) -> tuple[Runner, Results, list[Any]]:
        with self.trace.fork() as fork:
            (cotangent,) = trace_arguments(fork, ["cotangent"], (cotangent,), {}, shared=False)[0]
            gradients = Results(fork, self.traced_pull(cotangent))
        graph = fork.graph(gradients.tensors)
        if self.saved:
            graph = with_restores(graph, self.saves)
            fork.values += self.saved
        return runner_for(graph, fork, fork.interpreted), gradients, fork.values


def _is_traced(leaf: Any, _: str) -> bool:
    return isinstance(leaf, Tensor)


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
        return _traced_vjp(outer, function, args, kwargs, argnums)
    forward = _Forward(function, args, kwargs, argnums)

    def pull(cotangent: Any) -> tuple[Any, ...]:
        forward.require_unchanged()
        if ACTIVE.get() is not None:  # pull itself is being traced
            return vjp(function, *args, argnums=argnums, **kwargs)[1](cotangent)
        return forward.pull(cotangent)

    return forward.run(), partial(_call_eagerly, pull)


class Gradient:
    """A class and no closure, so that it pickles."""

    __slots__ = ("__dict__", "__weakref__", "argnums", "function")

    def __init__(self, function: Callable[..., Any], argnums: int | Sequence[int]):
        update_wrapper(self, require_callable(function), updated=())
        self.function, self.argnums = function, tuple(argnums) if isinstance(argnums, list) else argnums

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace = ACTIVE.get()
        assert trace is not None
        output, pull = _traced_vjp(trace, self.function, args, kwargs, self.argnums)
        if not isinstance(output, Tensor) or output.shape or output.element not in FLOATS:
            raise GradientError(
                f"grad needs a function that returns one float, got {output!r}; sum it or use vjp"
            )
        gradients = pull(1.0)
        return gradients if isinstance(self.argnums, Sequence | None) else gradients[0]


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Function:
    """The gradient of a function that returns one float: for argument `argnums`, or a tuple for several."""
    return Function(Gradient(function, argnums), "inherit")
