"""A traced graph that runs on tensors. Every op, jit function and gradient is one of these."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import call
from typing import Any

import torch
from torch import Tensor

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.gpu.launch import CudaKernel, target_for
from roicomp.graph.graph import FOLD, Graph, TensorKey
from roicomp.graph.workload import shape_reader, value_types, variant_for
from roicomp.runtime.arrays import has_layout
from roicomp.runtime.kernel import Kernel, Launch
from roicomp.runtime.threads import MAX_THREADS
from roicomp.torch import openmp
from roicomp.torch.memory import allocator
from roicomp.torch.tensors import TORCH_DTYPES, describe, memory_format, to_numpy, to_tensor
from roicomp.trace.execution import kernel_for, shapes_of

Values = Sequence[Any]
"""A program's arguments, in order: tensors and Python floats."""

Runner = Callable[..., list[Tensor]]

MAX_RUNNERS = 1024

_SYMBOLIC_FOLD = FOLD | {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "div": lambda a, b: torch.sym_max(a, 0) // b - torch.sym_max(-a, 0) // b,
}


class Program:
    """`kernel` is given for a function that was lowered by hand; otherwise each call's sizes choose one."""

    def __init__(
        self, graph: Graph, schedule: Any = None, interpreted: bool = False, kernel: Kernel | None = None
    ):
        self.graph, self.schedule, self.interpreted, self.kernel = graph, schedule, interpreted, kernel
        types = value_types(graph)
        self.outputs: list[TensorKey] = [types[id] for id in graph.outputs]
        self._runners: dict[Any, Runner] = {}

    def check(self, values: Values) -> torch.device:
        """Return the call's device. An exported program can meet other tensors than it was traced with."""
        devices = {}
        for (name, key), value in zip(self.graph.arguments, values):
            if key is None:
                continue
            (sizes, element, _), found = key, describe(value, name)[1]
            if found != element:
                raise ArgumentTypeError(f"{name} must hold {element}, as when it was traced; got {found}")
            if len(sizes) != value.ndim or any(type(a) is int and a != b for a, b in zip(sizes, value.shape)):
                wanted = ", ".join(str(size) if type(size) is int else "?" for size in sizes)
                raise ArgumentError(f"{name} must have shape [{wanted}], got {list(value.shape)}")
            if not _goes_anywhere(value):
                devices[value.device] = name
        if len(devices) > 1:
            places = " and ".join(f"{name} on {device}" for device, name in devices.items())
            raise ArgumentTypeError(f"all tensors must be on one device, got {places}")
        return next(iter(devices), torch.device("cpu"))

    def empty_results(self, values: Values) -> list[Tensor]:
        """Results of the right types, for tensors that have no data and may have symbolic sizes."""
        device, shape_of = self.check(values), shape_reader(self.graph, shapes_of(values), _SYMBOLIC_FOLD)
        return [
            torch.empty(
                shape_of(key), dtype=TORCH_DTYPES[key[1]], device=device, memory_format=_dense_format(key)
            )
            for key in self.outputs
        ]

    def writes_in_place(self, values: Values, out: Tensor) -> bool:
        """Whether `out` has the first result's type, device, shape and layout."""
        key, device = self.outputs[0], self.check(values)
        shape = tuple(shape_reader(self.graph, shapes_of(values))(key))
        same = (out.dtype, out.device, out.shape) == (TORCH_DTYPES[key[1]], device, shape)
        return same and out.is_contiguous(memory_format=_dense_format(key))

    def execute(self, values: Values, out: Tensor | None = None) -> list[Tensor]:
        """Run on tensors that have data, with no autograd. `out` must pass `writes_in_place`."""
        return self.runner(values)(values, out)

    def runner(self, values: Values) -> Runner:
        """`execute`, prepared for tensors with these ones' shapes, strides, types and device."""
        key = tuple([(x.shape, x.stride(), x.dtype, x.device) for x in values if type(x) is not float])
        runner = self._runners.get(key)
        if runner is None:
            if len(self._runners) >= MAX_RUNNERS:
                self._runners.clear()
            runner = self._runners[key] = self._prepare(values)
        return runner

    def _prepare(self, values: Values) -> Runner:
        device = self.check(values)
        if self.interpreted:
            return self._interpret
        misfits = {
            position: memory_format(key[2])
            for position, ((_, key), x) in enumerate(zip(self.graph.arguments, values))
            if key is not None and not has_layout(x.shape, x.stride(), key[2])
        }
        if misfits:
            return lambda values, out: self.execute(
                [x.clone(memory_format=misfits[k]) if k in misfits else x for k, x in enumerate(values)], out
            )
        variant, target = variant_for(self.graph, shapes_of(values)), target_for(values)
        kernel = self.kernel or kernel_for(self.graph, variant, self.schedule, target)
        if isinstance(kernel, CudaKernel):
            return kernel.bind(*values).run
        if target != "cpu":
            raise ArgumentTypeError(f"this kernel was compiled for the CPU; lower it with target={target!r}")
        return _launcher(kernel, values, device)

    def _interpret(self, values: Values, out: None) -> list[Tensor]:
        from roicomp.lowering.to_roi import build_module
        from roicomp.reference import evaluate

        arrays = evaluate(build_module(self.graph), *[x if type(x) is float else to_numpy(x) for x in values])
        return [y.copy_(to_tensor(array, "result")) for y, array in zip(self.empty_results(values), arrays)]


def _goes_anywhere(x: Tensor) -> bool:
    """A CPU scalar, as in PyTorch's ops, or a CPU tensor with no elements. A symbolic size gets no guard."""
    return x.is_cpu and (x.ndim == 0 or any([type(n) is int and n == 0 for n in x.shape]))


def _dense_format(key: TensorKey) -> torch.memory_format:
    return torch.channels_last if key[2] == "channels_last" else torch.contiguous_format


def _launcher(kernel: Kernel, examples: Values, device: torch.device) -> Runner:
    """A function that runs the kernel on tensors with the examples' shapes and strides."""
    launch = Launch(kernel, [(x.shape, x.stride()) for x in examples if type(x) is not float])
    if launch.most_threads > 1:
        # All threads or one: OpenMP ends the threads that a smaller team leaves out, and must restart them.
        launch.most_threads = MAX_THREADS
    allocators = [
        allocator(shape, spec.dtype, spec.layout, device)
        for shape, spec in zip(launch.shapes, kernel.outputs)
    ]

    def run(values: Values, out: Tensor | None) -> list[Tensor]:
        results = [*map(call, allocators)] if out is None else [out, *map(call, allocators[1:])]
        owners = [*values, *results]
        addresses = [x if type(x) is float else x.data_ptr() for x in owners]
        if 0 in addresses and any(type(x) is not float and x.numel() and not x.data_ptr() for x in owners):
            raise ArgumentError("a tensor has elements but no memory; its storage was freed or never filled")
        launch.execute(addresses, owners, torch.get_num_threads(), openmp.run_shared)
        return results

    return run


program_for = lru_cache(maxsize=1024)(Program)
"""One program for each graph, so that its launches and gradients are prepared once."""
