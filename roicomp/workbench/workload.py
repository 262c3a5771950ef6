"""A program with the arguments to try it on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from roicomp.compiler.driver import Lowered
from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.graph.variants import variant_for
from roicomp.lowering.to_roi import build_module
from roicomp.runtime import memory
from roicomp.runtime.adapters import adapter_of
from roicomp.runtime.arrays import HOST, Spec
from roicomp.runtime.kernel import Kernel
from roicomp.schedules.schedule import Schedule
from roicomp.trace.execution import shapes_of
from roicomp.trace.functions import Function, jit, require_callable

POISON = 0x7F
"""Bytes of this make a NaN or a huge number in every element type."""


@dataclass(frozen=True)
class Workload:
    module: ModuleOp
    values: list[Any]
    variant: str = "dense"

    @classmethod
    def trace(cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Workload":
        trace, results = jit(require_callable(function)).trace(args, kwargs)
        if not results.tensors:
            raise ArgumentError("the function returns no array, so there is nothing to run")
        if any(isinstance(value, Spec) for value in trace.values):
            raise ArgumentTypeError("a Spec holds no data to run on; pass an array")
        graph = trace.graph(results.tensors)
        values = [_on_host(value, name) for value, (name, _) in zip(trace.values, graph.arguments)]
        return cls(build_module(graph), values, variant_for(graph, shapes_of(values)))

    def __reduce__(self) -> Any:
        """A child process gets machine code to run on the values, and IR does not pickle."""
        return Workload, (None, self.values, self.variant)

    def lower(self, schedule: Schedule | None) -> Lowered:
        return Lowered(self.module, schedule, variant=self.variant)

    def bind(self, kernel: Kernel) -> Callable[[], Any]:
        """A call with none of the costs that schedules share: tracing and checking arguments."""
        values = kernel.arguments(self.values)
        values = kernel.bind(values).converted(values)
        return partial(kernel.bind(values), *values)

    def results(self, kernel: Kernel) -> list[np.ndarray]:
        """Recycled memory may hold the right answer from an earlier call, and hide a missing store."""
        launch = kernel.bind(values := kernel.arguments(self.values))
        memory.release_memory()
        launch.allocators = [partial(_poisoned, allocate) for allocate in launch.allocators]
        return launch(*values)


def _poisoned(allocate: Callable[[], np.ndarray]) -> np.ndarray:
    result = allocate()
    result.ravel("K").view(np.uint8)[:] = POISON
    return result


def _on_host(value: Any, name: str) -> Any:
    """A tensor becomes a NumPy view, so parameters and bfloat16 work too."""
    adapter = adapter_of(value)
    if adapter.device(value) != HOST:
        raise ArgumentTypeError(
            f"verify, benchmark, profile and tune are for CPUs, so {name} must be in host memory"
        )
    return value if type(value) is float else adapter.to_numpy(value, name)


def own_schedule(function: Any) -> Schedule | None:
    """What `rc.jit(f, schedule=...)` was given."""
    return function.schedule if isinstance(function, Function) else None


def require_positive(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 < float(value) <= 1e6:
        raise ArgumentError(f"{name} must be a number above 0, and at most 1e6; got {value!r}")
