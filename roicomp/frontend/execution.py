"""From a trace to its results: finding or compiling its kernel, and remembering how to launch it."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from roicomp.errors import ArgumentTypeError
from roicomp.frontend.graph import Graph
from roicomp.frontend.pytorch import concrete, is_torch_tensor
from roicomp.frontend.scope import ACTIVE, trace_error, trace_of
from roicomp.frontend.sizes import Dim
from roicomp.frontend.tracer import new_trace
from roicomp.frontend.tracing import Tensor, Trace, host_array, is_number, is_ready, to_float
from roicomp.frontend.trees import flatten, unflatten
from roicomp.frontend.workload import Shapes, variant_for
from roicomp.runtime.arrays import Spec, as_array
from roicomp.runtime.cuda_arrays import place_of
from roicomp.runtime.locking import compiling

if TYPE_CHECKING:
    from roicomp.compiler import Lowered

MAX_LAUNCHES = 4096
_launches: dict[Hashable, Any] = {}


def is_array(value: Any) -> bool:
    """Whether the value is an array of any library, or one of NumPy's floats."""
    if isinstance(value, (np.ndarray, np.floating)):
        return True
    if isinstance(value, np.generic):
        return value.dtype.name == "bfloat16"
    return not isinstance(value, type | Tensor) and (
        hasattr(value, "__dlpack__") or hasattr(value, "__array__")
    )


def shapes_of(values: Sequence[Any]) -> Shapes:
    return [getattr(value, "shape", ()) for value in values]


def lower(graph: Graph, variant: str, schedule: Any = None, **options: Any) -> "Lowered":
    from roicomp.compiler import Lowered  # xDSL is slow to import, and a warm call does without it
    from roicomp.frontend.to_ir import build_module

    return Lowered(build_module(graph), schedule=schedule, variant=variant, **options)


@lru_cache(maxsize=1024)
def kernel_for(graph: Graph, variant: str, schedule: Any, target: str = "cpu") -> Any:
    with compiling:
        if schedule is not None or any(isinstance(node.op, type) for node in graph.nodes):
            # Users' passes and ops can change while the graph stays the same, so their IR is the key.
            return lower(graph, variant, schedule, target=target).compile()
        from roicomp.runtime.cache import load_kernel

        kernel = load_kernel(
            f"{target} {variant} {graph!r}", lambda: lower(graph, variant, target=target).binary()
        )
        return kernel if target == "cpu" else _cuda().CudaKernel(kernel)


@cache
def _cuda() -> Any:
    with compiling:  # this loads LLVM, and a fork must not catch it half imported
        return import_module("roicomp.runtime.cuda")


@cache
def _torch_calls() -> Any:
    """Quicker than an import statement, which would be a tenth of a small call."""
    return import_module("roicomp.torch.calls")


def _bind(key: Hashable, trace: Trace, graph: Graph, schedule: Any = None) -> Any:
    variant = variant_for(graph, shapes_of(trace.values))
    kernel = kernel_for(graph, variant, schedule, _cuda().target_for(trace.values))
    return remember(key, kernel.bind(*trace.values))


def remember(key: Hashable, launch: Any) -> Any:
    """Keep a launch, or a tuple that starts with one, for calls that repeat this one."""
    if len(_launches) >= MAX_LAUNCHES:
        _launches.clear()  # one step, so it needs no lock; the kernels stay
    _launches[key] = launch
    return launch


class Results:
    """What a traced function returned: the tensors that a kernel must compute, and how they nest."""

    def __init__(self, trace: Trace, returned: Any):
        self.leaves, self.nesting = flatten(returned)
        self.tensors: list[Tensor] = []
        self.launch: Any = None
        """Once `run` has computed them with a kernel."""
        for position, leaf in enumerate(self.leaves):
            if isinstance(leaf, Dim):
                leaf = trace.full(leaf, (), "int64")
            if isinstance(leaf, Tensor) or is_array(leaf):
                self.leaves[position] = trace.tensor(leaf, "result")
                self.tensors.append(self.leaves[position])
            elif not isinstance(leaf, int | float | str | list | np.generic | None):
                kind = type(leaf).__name__
                raise trace_error(f"a traced function returns arrays, in tuples, lists or dicts; got {kind}")

    def restore(self, arrays: Sequence[Any]) -> Any:
        if self.nesting is None and arrays:
            return arrays[0]
        remaining = iter(arrays)
        return unflatten([next(remaining) if isinstance(x, Tensor) else x for x in self.leaves], self.nesting)


def recall(key: Hashable) -> Any:
    return _launches.get(key)


def run(trace: Trace, results: Results, interpreted: bool, schedule: Any = None) -> Any:
    """Compute the results of a finished trace, on the arguments that it was traced with."""
    if any([isinstance(value, Spec) for value in trace.values]):
        raise ArgumentTypeError("a Spec holds no data, so only .lower() takes one; pass an array")
    if not results.tensors:
        return results.restore(())
    graph = trace.graph(results.tensors)
    if trace.on_torch:
        return results.restore(_torch_calls().run_graph(graph, schedule, interpreted, trace.values))
    if interpreted:
        from roicomp.frontend.to_ir import build_module
        from roicomp.reference import evaluate

        values = [x if type(x) is float else as_array(x, "an interpreted argument") for x in trace.values]
        return results.restore(evaluate(build_module(graph), *values))
    arrays = [x for x in trace.values if type(x) is not float]
    forms: list[Any] = [(x.shape, x.strides, type(x) is np.ndarray or place_of(x)) for x in arrays]
    key = (graph, schedule, *forms)
    results.launch = _launches.get(key) or _bind(key, trace, graph, schedule)
    return results.restore(results.launch(*trace.values))


def host_operand(value: Any, name: str) -> Any:
    """An eager op's operand as a float or a NumPy array."""
    if isinstance(value, Tensor | Dim):
        trace_of(value)
    value = concrete(value)
    return to_float(value) if is_number(value) else host_array(value, name)


def trace_op(
    body: Callable[..., Any], operands: dict[str, Any], options: tuple[Any, ...]
) -> tuple[Trace, Graph]:
    with new_trace() as trace:
        traced = {name: x if x is None else trace.argument(x, name) for name, x in operands.items()}
        returned = body(trace, traced, *options)
    return trace, trace.graph(returned if type(returned) is tuple else (returned,))


def call_op(
    body: Callable[..., Any], operands: dict[str, Any], options: tuple[Any, ...], out: Any = None
) -> Any:
    """Record `body(trace, operands, *options)` in the active trace, or else run it as a graph of its own.

    Operands are arrays, run-time floats or None. `body` must decide everything from the options and the
    arrays' shapes and types: a call that repeats those goes straight to the kernel.
    """
    trace = ACTIVE.get()
    if trace is not None:
        if out is not None:
            raise trace_error("out= cannot be traced; return the result instead")
        return body(trace, operands, *options)
    parts: list[Any] = [body, repr(options)]  # unlike ==, repr tells 7 from 7.0
    values = []
    for name, value in operands.items():
        if value is None:
            parts.append(None)
            continue
        if type(value) is not float and not is_ready(value):
            if is_torch_tensor(value):
                return _torch_calls().call_op(body, operands, options, out)
            value = operands[name] = host_operand(value, name)
            if place := place_of(value):
                parts.append(place)
        parts.append(float if type(value) is float else (value.shape, value.strides, value.dtype))
        values.append(value)
    key = tuple(parts)
    launch = _launches.get(key) or _bind(key, *trace_op(body, operands, options))
    arrays = launch(*values, out=out)
    return arrays[0] if len(arrays) == 1 else tuple(arrays)
