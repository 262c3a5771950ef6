"""`vjp` and `grad`. Tracing only notes what to differentiate; `autodiff` does it, on `roi` IR."""

from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any

from roicomp.errors import ArgumentError, ArgumentTypeError, GradientError
from roicomp.frontend.execution import Results, recall, remember, run
from roicomp.frontend.functions import (
    Function,
    is_run_time,
    parameter_names,
    require_callable,
    trace_arguments,
)
from roicomp.frontend.movement import as_tensor, cast, dense_layout
from roicomp.frontend.options import integer
from roicomp.frontend.pytorch import eager
from roicomp.frontend.scope import ACTIVE, trace_of
from roicomp.frontend.sizes import shapes_agree, show
from roicomp.frontend.tracer import new_trace
from roicomp.frontend.tracing import Tensor, Trace, is_ready
from roicomp.frontend.trees import map_leaves, unflatten
from roicomp.runtime.arrays import FLOATS

Argnums = int | Sequence[int] | None
Pull = Callable[[Any], tuple[Any, ...]]


def _watch(trace: Trace, leaf: Any, name: str, required: bool) -> Tensor | None:
    """A copy of a float argument, so that its gradient leaves out other uses of the same array."""
    x = trace.tensor(leaf, name) if isinstance(leaf, Tensor) or is_run_time(leaf) else None
    if x is not None and x.element in FLOATS:
        copy = trace.emit("watch", (x.shape, x.element, x.layout), input=x)
        copy.weak = x.weak
        return copy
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
        inputs.append(copy)
        return copy

    for k in sorted(set(chosen)):
        args[k] = map_leaves(watch, args[k], f"argument {k}")
    watched = [map_leaves(lambda leaf, _: leaf, args[k]) for k in chosen]  # the function may change its lists
    output = function(*args, **kwargs)

    def pull(cotangent: Any) -> tuple[Any, ...]:
        gradients = {}
        if inputs:
            trace = trace_of(inputs[0])
            seeds = _seeds(trace, output, cotangent, "cotangent")
            operands = {
                "inputs": inputs,
                "outputs": [y for y, _ in seeds],
                "cotangents": [g for _, g in seeds],
            }
            results = [(x.shape, x.element, dense_layout(x)) for x in inputs]
            gradients = dict(zip(map(id, inputs), trace.emit_many("pull", results, (), (), operands)))
        return tuple(map_leaves(lambda leaf, _: gradients.get(id(leaf)), tree) for tree in watched)

    return output, pull


@eager
def vjp(
    function: Callable[..., Any], /, *args: Any, argnums: Argnums = None, **kwargs: Any
) -> tuple[Any, Pull]:
    """The result of `function(*args, **kwargs)`, and a function `pull` that gives its gradients.

    `pull(g)` takes a cotangent shaped like the result, where None means zeros. It returns a tuple with one
    gradient for each positional argument, or for each in `argnums`. Without `argnums`, what is not a float
    gets None. A gradient that does not exist raises `GradientError`. `pull` reads the arguments' arrays
    again, so do not change them in between.
    """
    require_callable(function)
    outer = ACTIVE.get()
    if outer is not None:
        return _traced_vjp(outer, function, args, kwargs, argnums)
    with new_trace() as trace:
        traced = trace_arguments(trace, parameter_names(function), args, kwargs)
        output, traced_pull = _traced_vjp(trace, function, *traced, argnums)
        results = Results(trace, output)
    form = repr((argnums, map_leaves(lambda leaf, _: isinstance(leaf, Tensor), traced[0])))

    def pull(cotangent: Any) -> tuple[Any, ...]:
        if ACTIVE.get() is not None:  # pull itself is being traced
            return vjp(function, *args, argnums=argnums, **kwargs)[1](cotangent)
        call = None
        if results.launch and results.nesting is None and is_ready(cotangent):
            # The forward launch stands for its graph and shapes, and so for the backward's.
            call = (results.launch, form, cotangent.shape, cotangent.strides, cotangent.dtype)
            if known := recall(call):
                return unflatten(known[0](*trace.values, cotangent), known[1])
        with trace.fork() as fork:
            (cotangent,), _ = trace_arguments(fork, ["cotangent"], (cotangent,), {})
            gradients = Results(fork, traced_pull(cotangent))
        returned = run(fork, gradients, trace.interpreted)
        if call and gradients.launch and len(gradients.tensors) == len(gradients.leaves):
            remember(call, (gradients.launch, gradients.nesting))
        return returned

    return run(trace, results, trace.interpreted), eager(pull)


class Gradient:
    """A class and no closure, so that it pickles."""

    def __init__(self, function: Callable[..., Any], argnums: int | Sequence[int]):
        update_wrapper(self, require_callable(function), updated=())
        self.function, self.argnums = function, argnums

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
