"""Where the frontend sends a call that has a tensor among its arrays."""

from collections.abc import Iterable, Sequence
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _dispatch_keys

from roicomp.errors import ArgumentError, ArgumentTypeError, GradientError
from roicomp.graph.graph import Graph
from roicomp.runtime.arrays import is_broadcast, is_ready
from roicomp.runtime.kernel import Kernel
from roicomp.torch.dispatch import are_ordinary, is_direct, needs_autograd, run, run_with_autograd
from roicomp.torch.program import Program, Values, program_for
from roicomp.torch.tensors import describe, overlap, shape_only, to_numpy, to_tensor
from roicomp.trace.execution import Launch

__all__ = [
    "describe",
    "join_images",
    "launch_for",
    "run_without_graph",
    "shape_only",
    "signatures_of",
    "state_of",
]


def signatures_of(values: Iterable[Any]) -> tuple[Any, ...] | None:
    """The frontend's, for values with a tensor. Also None if PyTorch must see the call, as under a mode."""
    if not is_direct(()):
        return None
    forms: list[Any] = []
    for x in values:
        if x is None or type(x) is float:
            forms.append(type(x))
        elif isinstance(x, Tensor) and are_ordinary(_dispatch_keys(x)):
            forms.append((x.shape, x.stride(), x.dtype, x.device))
        elif is_ready(x):
            forms.append((x.shape, x.strides, x.dtype))
        else:
            return None
    return tuple(forms)


def state_of(tensor: Tensor, thorough: bool) -> tuple[Any, np.ndarray | None]:
    """What shows that a tensor has changed: its version, and its elements if that may not be enough.

    An inference tensor has no version, and no version counts changes through `.data` or `.numpy()`.
    """
    version = None if tensor.is_inference() else tensor._version
    readable = (thorough or version is None) and tensor.is_cpu and is_direct([tensor])
    return version, to_numpy(tensor) if readable and tensor.data_ptr() else None


def launch_for(
    graph: Graph, schedule: Any, interpreted: bool, kernel: Kernel | None, examples: Values | None
) -> Launch:
    """With `examples`, it is only for values with their forms. `kernel` is one that was compiled by hand."""
    program = (
        program_for(graph, schedule, interpreted, kernel)
        if kernel
        else program_for(graph, schedule, interpreted)
    )

    def converted(values: Values) -> list[Any]:
        return [
            float(x) if key is None else to_tensor(x, name) for (name, key), x in zip(graph.arguments, values)
        ]

    def general(*values: Any, out: Any = None) -> Sequence[Tensor]:
        return run(program, converted(values)) if out is None else _run_into(out, program, converted(values))

    # `to_tensor` may copy an array, and only a contiguous one is sure to keep its strides.
    if examples is None or any(isinstance(x, np.ndarray) and not x.flags.c_contiguous for x in examples):
        return general
    tensors = converted(examples)
    runner, converts = program.runner(tensors), any(map(is_not, tensors, examples))

    def prepared(*given: Any, out: Any = None) -> Sequence[Tensor]:
        values = converted(given) if converts else given
        if out is not None:
            return _run_into(out, program, values)
        return run_with_autograd(program, values) if needs_autograd(values) else runner(values, None)

    return prepared


def join_images(images: dict[int, Any]) -> tuple[Tensor, Tensor]:
    """The boxes of the numbered images as one table, and each row's image."""
    tables = [x if isinstance(x, Tensor) else to_tensor(x, f"boxes[{image}]") for image, x in images.items()]
    if len({(table.device, table.dtype) for table in tables}) > 1:
        if any(table.device != tables[0].device for table in tables):
            raise ArgumentTypeError(f"boxes must be on one device, got {[str(t.device) for t in tables]}")
        tables = [table.double() for table in tables]  # PyTorch's own promotion could round to 16 bits
    joined = tables[0] if len(tables) == 1 else torch.cat(tables)
    if joined.is_cpu and is_direct([joined]):  # NumPy is several times quicker
        counts = [table.shape[0] for table in tables]
        return joined, torch.from_numpy(np.array(list(images), np.int64).repeat(counts))
    return joined, torch.cat([t.new_full(t.shape[:1], k, dtype=torch.int64) for k, t in zip(images, tables)])


def run_without_graph(kernel: Any, args: Values, out: Any) -> Any:
    if needs_autograd([x for x in (*args, out) if isinstance(x, Tensor)]):
        raise GradientError("a kernel from rc.parse has no gradient; detach its arguments, or use rc.jit")
    if isinstance(out, Tensor) and out.is_neg():
        raise ArgumentError("out must hold its own values; got a negated view")
    given = [x.resolve_neg() if isinstance(x, Tensor) else x for x in (*args, out)]
    *arrays, target = (to_numpy(x) if isinstance(x, Tensor) and x.is_cpu else x for x in given)
    returned = kernel(*arrays, out=target)
    results = [to_tensor(y, "a result") for y in (returned if isinstance(returned, tuple) else [returned])]
    if isinstance(out, Tensor):
        torch.autograd.graph.increment_version(out)
        results[0] = out
    return results[0] if len(results) == 1 else tuple(results)


def _run_into(out: Any, program: Program, values: Values) -> list[Tensor]:
    if not isinstance(out, Tensor):
        raise ArgumentTypeError(f"out must be a tensor, like the arguments; got {type(out).__name__}")
    if needs_autograd([out, *values]):
        raise GradientError("out= does not work with autograd; leave it out, or use torch.no_grad()")
    describe(out, "out")
    fits = is_direct([out, *values]) and program.writes_in_place(values, out)
    if fits and not any([overlap(x, out) for x in values if type(x) is not float]):
        torch.autograd.graph.increment_version(out)
        return program.execute(values, out)
    first, *others = run(program, values)
    if (out.dtype, out.device) != (first.dtype, first.device):
        raise ArgumentTypeError(
            f"out must hold {first.dtype} on {first.device}, got {out.dtype} on {out.device}"
        )
    if out.shape != first.shape:
        raise ArgumentError(f"out must have shape {tuple(first.shape)}, got {tuple(out.shape)}")
    if is_broadcast(out.shape, out.stride()):
        raise ArgumentError("out must have memory for each element; got an expanded tensor")
    return [out.copy_(first), *others]
