"""From a trace to its results: finding or compiling its kernel, and launching it."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from operator import ne
from typing import TYPE_CHECKING, Any

import numpy as np

from roicomp.errors import ArgumentTypeError
from roicomp.graph.graph import Graph, TensorKey, value_types
from roicomp.graph.sharing import EXACT_INDICES, AnySize, with_usual_boxes
from roicomp.graph.variants import Shapes, shape_reader, variant_for
from roicomp.runtime.adapters import NUMPY, Runner, adapter_for, adapter_of
from roicomp.runtime.arrays import HOST, Spec, as_array
from roicomp.runtime.converting import Test, bind_converting, passing
from roicomp.runtime.launch_cache import cached, recall, remember, signatures_of
from roicomp.runtime.locking import building_a_kernel
from roicomp.trace.fingerprints import fingerprint, keep_version, version_of
from roicomp.trace.numpy.tracer import new_trace
from roicomp.trace.pytorch import concrete
from roicomp.trace.scope import ACTIVE, trace_error, trace_of
from roicomp.trace.sizes import Dim
from roicomp.trace.tracing import Tensor, Trace, is_number, to_float
from roicomp.trace.trees import flatten, unflatten

if TYPE_CHECKING:
    from roicomp.compiler.driver import Lowered
    from roicomp.runtime.kernel import Kernel
    from roicomp.schedules.schedule import Schedule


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


def lower(
    graph: Graph, variant: str, schedule: Any = None, lines: Sequence[tuple[str, int]] = (), **options: Any
) -> "Lowered":
    from roicomp.compiler.driver import Lowered  # xDSL is slow to import, and a warm call does without it
    from roicomp.lowering.to_roi import build_module

    return Lowered(build_module(graph, lines), schedule=schedule, variant=variant, **options)


@lru_cache(maxsize=1024)
def kernel_for(graph: Graph, variant: str, schedule: "Schedule | None", device: str) -> "Kernel":
    with building_a_kernel():  # these imports load LLVM, and a fork must not catch it half imported
        from roicomp.runtime.cache import load_kernel
        from roicomp.runtime.kernel import Kernel

        target, kind = "cpu", Kernel
        if device != HOST:
            from roicomp.gpu.launch import CudaKernel, find_device

            target, kind = find_device(device).target, CudaKernel

        def announce(seconds: float) -> None:
            from roicomp.trace import announcing

            announcing.announce(graph, variant, schedule, target, seconds)

        subjects: list[Any] = [node.op for node in graph.nodes if isinstance(node.op, type)]
        if subjects := subjects if schedule is None else [*subjects, schedule]:
            # The version number of a user's op or pass holds only in this process, so the disk key is the IR.
            versions = list(map(version_of, subjects))
            kernel = lower(graph, variant, schedule, target=target).load(announce)
            for subject, version in zip(subjects, versions):
                keep_version(subject, version)
            return kernel
        key = f"{target} {variant} {graph!r}"
        return load_kernel(
            key, lambda: lower(graph, variant, target=target).generate(last=True).binary(), kind, announce
        )


BOUND: dict[int, list[tuple["Program", str]]] = {}
"""For each `precompile` in progress, the programs that have been bound meanwhile, with their devices."""


class Program:
    """A graph, and how to run it. Every op, jit function and gradient is one, on any library's arrays.

    `kernel` is given for a function that was lowered by hand. Otherwise each call's sizes choose one.
    """

    def __init__(
        self,
        graph: Graph,
        schedule: "Schedule | None" = None,
        interpreted: bool = False,
        kernel: "Kernel | None" = None,
    ):
        self.graph, self.schedule, self.interpreted, self.kernel = graph, schedule, interpreted, kernel

    @cached_property
    def outputs(self) -> list[TensorKey]:
        types = value_types(self.graph)
        return [types[id] for id in self.graph.outputs]

    def dispatch(self, examples: Sequence[Any]) -> Runner:
        """How to run on values like these, so that their framework sees the call."""
        if any([isinstance(value, Spec) for value in examples]):
            raise ArgumentTypeError("a Spec holds no data, so only .lower() takes one; pass an array")
        if len(libraries := {adapter_of(x).name for x in examples} - {NUMPY.name}) > 1:
            raise ArgumentTypeError(
                f"arrays must be of one library, besides NumPy; got {' and '.join(sorted(libraries))}"
            )
        return adapter_for(examples).dispatch(self, examples) if self.graph.outputs else lambda *_: ()

    def bind(self, examples: Sequence[Any]) -> Runner:
        """How to run on values like these, which hold data, below any framework."""
        if self.interpreted:
            return self.interpret
        if self.kernel:
            return self.kernel.bind(examples)
        devices = [adapter_of(x).device(x) for x in examples]
        device = next((each for each in devices if each != HOST), HOST)
        for bound in [*BOUND.values()]:
            bound.append((self, device))
        shapes = shapes_of(examples)
        if (0,) in shapes and self._shares_kernels(device):
            results = [(shape_reader(self.graph, shapes)(key), *key[1:]) for key in self.outputs]
            if all([0 in shape for shape, *_ in results]):
                return self._with_no_rows(examples, results)
        return self._bind_kernel(examples, shapes, device)

    def _with_no_rows(self, examples: Sequence[Any], results: Sequence[Any]) -> Runner:
        """`np.array([])` has a rank of its own, so a frame with no boxes would stall for a new kernel."""
        adapter = adapter_for(examples)
        allocators = [adapter.allocator(shape, element, layout, HOST) for shape, element, layout in results]

        def runner(*values: Any, out: Any = None) -> Sequence[Any]:
            if out is None:
                return [allocate() for allocate in allocators]
            return self._bind_kernel(values, shapes_of(values), HOST)(*values, out=out)

        return runner

    def _bind_kernel(self, examples: Sequence[Any], shapes: Shapes, device: str) -> Runner:
        variant = variant_for(self.graph, shapes)
        if not self._shares_kernels(device) or any([shape and shape[0] > EXACT_INDICES for shape in shapes]):
            return kernel_for(self.graph, variant, self.schedule, device).bind(examples)
        usual, tests = self._usual
        converted = [k for k, pair in enumerate(zip(self.graph.arguments, usual.arguments)) if ne(*pair)]
        if (shared := self._any_size) and shared.suits(shapes, variant):
            size = np.empty((*shared.bins[1:], 0), np.uint8)
            launch = bind_converting(
                kernel_for(shared.graph, "dense", None, HOST), examples, converted, [size]
            )
        else:
            launch = bind_converting(kernel_for(usual, variant, None, HOST), examples, converted, [])
        if not tests:
            return launch
        passes = passing(tests, examples)

        def tested(*values: Any, out: Any = None) -> Sequence[Any]:
            if passes(values):
                return launch(*values, out=out)
            return kernel_for(self.graph, variant, None, HOST).bind(values)(*values, out=out)

        return tested

    def _shares_kernels(self, device: str) -> bool:
        """A schedule is for the graph that it was written for, and on a GPU a copy costs a launch."""
        return self.schedule is None and device == HOST

    @cached_property
    def _usual(self) -> tuple[Graph, dict[int, Test]]:
        return with_usual_boxes(self.graph)

    @cached_property
    def _any_size(self) -> AnySize | None:
        return AnySize.of(self._usual[0])

    def compile_variants(self, device: str) -> None:
        """Every kernel that `bind` could ask for."""
        from roicomp.compiler.variants import chooser
        from roicomp.lowering.to_roi import build_module

        graphs = [self.graph]
        if self._shares_kernels(device):
            graphs = [self._usual[0], *([self._any_size.graph] if self._any_size else [])]
        for graph in graphs:
            for variant in chooser(build_module(graph))[1]:
                kernel_for(graph, variant, self.schedule, device)

    def interpret(self, *values: Any) -> Sequence[np.ndarray]:
        from roicomp.lowering.to_roi import build_module
        from roicomp.reference import evaluate

        arrays = [x if type(x) is float else as_array(x, "an interpreted argument") for x in values]
        return evaluate(build_module(self.graph), *arrays)


program_for = lru_cache(maxsize=1024)(Program)
"""One program for each graph, so that its launches and gradients are prepared once."""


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
                if x.is_scalar or x.element == "bool":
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
        array = adapter_of(array).as_bool(array)
    if not isinstance(array, np.ndarray):  # reading a number would break PyTorch's graph, or wait for a GPU
        return array
    return array.item() if tensor.weak else array[()] if tensor.kind == "scalar" else array


def _to_operand(value: Any, name: str) -> Any:
    """An eager op's operand as a float or an array that kernels can read."""
    if value is None or type(value) is float:
        return value
    if isinstance(value, (Tensor, Dim)):
        trace_of(value)
    value = concrete(value)
    return to_float(value) if is_number(value) else adapter_of(value).accept(value, name)


def _prepare_op(body: Callable[..., Any], operands: dict[str, Any], options: tuple[Any, ...]) -> Runner:
    with new_trace() as trace:
        traced = {name: x if x is None else trace.argument(x, name) for name, x in operands.items()}
        returned = body(trace, traced, *options)
    graph = trace.graph(returned if type(returned) is tuple else (returned,))
    return cached(program_for(graph, None, False).dispatch, trace.values)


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
    signatures = signatures_of(operands.values())
    if signatures is None:
        operands = {name: _to_operand(x, name) for name, x in operands.items()}
        signatures = signatures_of(operands.values())
    if signatures is None:
        runner = _prepare_op(body, operands, options)
    else:
        key = (body, fingerprint(options), signatures)
        runner = recall(key) or remember(key, _prepare_op(body, operands, options))
    arrays = runner(*[x for x in operands.values() if x is not None], out=out)
    return arrays[0] if len(arrays) == 1 else tuple(arrays)
