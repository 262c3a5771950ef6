"""From a trace to its results: finding or compiling its kernel, and remembering how to launch it."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from roicomp.errors import ArgumentTypeError
from roicomp.gpu.arrays import is_cupy_array, place_of
from roicomp.graph.graph import Graph
from roicomp.graph.workload import Shapes, variant_for
from roicomp.runtime.arrays import DTYPE_NAMES, Spec, as_array
from roicomp.runtime.locking import compiling
from roicomp.trace.fingerprints import fingerprint, keep_version, version_of
from roicomp.trace.pytorch import concrete, is_torch_tensor, torch_calls
from roicomp.trace.scope import ACTIVE, trace_error, trace_of
from roicomp.trace.sizes import Dim
from roicomp.trace.tracer import new_trace
from roicomp.trace.tracing import Tensor, Trace, host_array, is_number, to_float
from roicomp.trace.trees import flatten, unflatten

if TYPE_CHECKING:
    from roicomp.compiler.driver import Lowered

MAX_LAUNCHES = 4096
_launches: dict[Hashable, Any] = {}
recall = _launches.get

Launch = Callable[..., Sequence[Any]]
"""`launch(*values)` gives a graph's results. That of an op or a kernel also takes `out=`."""


def is_array(value: Any) -> bool:
    """Whether the value is an array of any library, or one of NumPy's floats."""
    if isinstance(value, (np.ndarray, np.floating)):
        return True
    if isinstance(value, np.generic):
        return value.dtype.name == "bfloat16"
    return not isinstance(value, (type, Tensor, Dim)) and (
        hasattr(value, "__dlpack__") or hasattr(value, "__array__")
    )


def shapes_of(values: Sequence[Any]) -> Shapes:
    return [getattr(value, "shape", ()) for value in values]


def lower(graph: Graph, variant: str, schedule: Any = None, **options: Any) -> "Lowered":
    from roicomp.compiler.driver import Lowered  # xDSL is slow to import, and a warm call does without it
    from roicomp.lowering.to_roi import build_module

    return Lowered(build_module(graph), schedule=schedule, variant=variant, **options)


@lru_cache(maxsize=1024)
def kernel_for(graph: Graph, variant: str, schedule: Any, target: str = "cpu") -> Any:
    with compiling:
        subjects = [node.op for node in graph.nodes if isinstance(node.op, type)]
        if subjects := subjects if schedule is None else [*subjects, schedule]:
            # A version means nothing to another process, so on disk the IR is the key.
            versions = list(map(version_of, subjects))
            kernel = lower(graph, variant, schedule, target=target).compile()
            for subject, version in zip(subjects, versions):
                keep_version(subject, version)
            return kernel
        from roicomp.runtime.cache import load_kernel

        kernel = load_kernel(
            f"{target} {variant} {graph!r}", lambda: lower(graph, variant, target=target).binary()
        )
        return kernel if target == "cpu" else _cuda().CudaKernel(kernel)


@cache
def _cuda() -> Any:
    with compiling:  # this loads LLVM, and a fork must not catch it half imported
        from roicomp.gpu import launch as cuda

    return cuda


def signatures_of(values: Collection[Any]) -> tuple[Any, ...] | None:
    """What a launch is prepared for: shapes, strides, types and devices. None if a value needs converting."""
    forms: list[Any] = []
    for x in values:
        kind = type(x)
        if kind is np.ndarray:
            if x.dtype not in DTYPE_NAMES or not x.flags.aligned:
                return None
            forms.append((x.shape, x.strides, x.dtype))
        elif kind is float or x is None:
            forms.append(kind)
        elif is_torch_tensor(x):
            return torch_calls().signatures_of(values)
        elif is_cupy_array(x) and x.dtype in DTYPE_NAMES:
            forms.append((x.shape, x.strides, x.dtype, place_of(x)))
        else:
            return None
    return tuple(forms)


def remember(key: Hashable, launch: Any) -> Any:
    """Keep a launch, or what leads to one, for calls that repeat this one."""
    if len(_launches) >= MAX_LAUNCHES:
        _launches.clear()  # one step, so it needs no lock; the kernels stay
    _launches[key] = launch
    return launch


def _interpret(graph: Graph, *values: Any) -> Sequence[Any]:
    from roicomp.lowering.to_roi import build_module
    from roicomp.reference import evaluate

    arrays = [x if type(x) is float else as_array(x, "an interpreted argument") for x in values]
    return evaluate(build_module(graph), *arrays)


def launch_for(graph: Graph, trace: Trace, interpreted: bool = False, schedule: Any = None) -> Launch:
    """For values with the forms of those that the graph was traced with."""
    values = trace.values
    forms = signatures_of(values)
    key = (graph, schedule, interpreted, forms)
    launch = None if forms is None else recall(key)
    if launch:
        return launch
    if any([isinstance(value, Spec) for value in values]):
        raise ArgumentTypeError("a Spec holds no data, so only .lower() takes one; pass an array")
    if not graph.outputs:
        launch = _no_results
    elif trace.on_torch:
        launch = torch_calls().launch_for(graph, schedule, interpreted, None, values if forms else None)
    elif interpreted:
        launch = partial(_interpret, graph)
    else:
        variant = variant_for(graph, shapes_of(values))
        launch = kernel_for(graph, variant, schedule, _cuda().target_for(values)).bind(*values)
    return launch if forms is None else remember(key, launch)


def _no_results(*_: Any) -> Sequence[Any]:
    return ()


class Results:
    """What a traced function returned: the tensors that a kernel must compute, and how they nest."""

    def __init__(self, trace: Trace, returned: Any):
        self.leaves: list[Any]
        self.nesting: Any
        self.leaves, self.nesting = ([returned], None) if isinstance(returned, Tensor) else flatten(returned)
        self.tensors: list[Tensor] = []
        self.special: list[int] = []
        """The results that the plain function would not give as the kernel does: bools and scalars."""
        for position, leaf in enumerate(self.leaves):
            if isinstance(leaf, Dim):
                size, leaf = leaf, trace.full(leaf, (), leaf.element or "int64")
                leaf.weak, leaf.kind = not size.element, "scalar"
            if isinstance(leaf, Tensor) or is_array(leaf):
                x = self.leaves[position] = trace.tensor(leaf, "result")
                if x.weak or x.kind == "scalar" or x.element == "bool":
                    self.special.append(len(self.tensors))
                self.tensors.append(x)
            elif not isinstance(leaf, int | float | str | list | np.generic | None):
                kind = type(leaf).__name__
                raise trace_error(f"a traced function returns arrays, in tuples, lists or dicts; got {kind}")

    def restore(self, arrays: Sequence[Any], out: Any = None) -> Any:
        """`out` stands for the first result, if the caller gave one."""
        if self.special:
            arrays = list(arrays)
            for k in self.special:
                arrays[k] = out if k == 0 and out is not None else _as_plain(arrays[k], self.tensors[k])
        if self.nesting is None and arrays:
            return arrays[0]
        if len(arrays) < len(self.leaves):
            remaining = iter(arrays)
            arrays = [next(remaining) if isinstance(x, Tensor) else x for x in self.leaves]
        return unflatten(iter(arrays), self.nesting)


def _as_plain(array: Any, tensor: Tensor) -> Any:
    if tensor.element == "bool":
        array = array != 0 if is_torch_tensor(array) else array.view(np.bool_)
    if not isinstance(array, np.ndarray):  # reading a number would break PyTorch's graph, or wait for a GPU
        return array
    return array.item() if tensor.weak else array[()] if tensor.kind == "scalar" else array


def host_operand(value: Any, name: str) -> Any:
    """An eager op's operand as a float or an array that kernels can read."""
    if value is None or type(value) is float or is_torch_tensor(value):
        return value
    if isinstance(value, (Tensor, Dim)):
        trace_of(value)
    value = concrete(value)
    return to_float(value) if is_number(value) else host_array(value, name)


def _prepare_op(body: Callable[..., Any], operands: dict[str, Any], options: tuple[Any, ...]) -> Launch:
    with new_trace() as trace:
        traced = {name: x if x is None else trace.argument(x, name) for name, x in operands.items()}
        returned = body(trace, traced, *options)
    return launch_for(trace.graph(returned if type(returned) is tuple else (returned,)), trace)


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
    forms = signatures_of(operands.values())
    if forms is None:
        operands = {name: host_operand(x, name) for name, x in operands.items()}
        forms = signatures_of(operands.values())
    if forms is None:
        launch = _prepare_op(body, operands, options)
    else:
        key = (body, fingerprint(options), forms)
        launch = recall(key) or remember(key, _prepare_op(body, operands, options))
    arrays = launch(*[x for x in operands.values() if x is not None], out=out)
    return arrays[0] if len(arrays) == 1 else tuple(arrays)
