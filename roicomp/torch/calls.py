"""Where the frontend sends a call that has a tensor among its arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roicomp.errors import ArgumentError, ArgumentTypeError, GradientError
from roicomp.frontend.execution import MAX_LAUNCHES, host_operand, trace_op
from roicomp.frontend.graph import Graph
from roicomp.runtime.arrays import is_broadcast
from roicomp.runtime.kernel import Kernel
from roicomp.torch.dispatch import is_direct, needs_autograd, run
from roicomp.torch.program import Program, Runner, Values, program_for
from roicomp.torch.tensors import describe, overlap, to_numpy, to_tensor

_prepared: dict[Any, tuple[Program, Runner]] = {}


def call_op(body: Callable[..., Any], operands: dict[str, Any], options: tuple[Any, ...], out: Any) -> Any:
    """Like the frontend's `call_op`: a call that repeats shapes, strides, types and options skips tracing."""
    parts: list[Any] = [body, repr(options)]
    values = []
    value: Any
    for name, value in operands.items():
        if value is None:
            parts.append(None)
            continue
        if type(value) is not float and not isinstance(value, Tensor):
            value = host_operand(value, name)
            value = operands[name] = value if type(value) is float else to_tensor(value, name)
        values.append(value)
        try:
            parts.append(
                float if type(value) is float else (value.shape, value.stride(), value.dtype, value.device)
            )
        except RuntimeError:
            describe(value, name)  # it has no strides, and this says so better
            raise
    if not is_direct(values):  # sizes may then be symbolic, and those cannot be hashed
        program = _trace(body, operands, options)
        results = run(program, values) if out is None else _run_into(out, program, values)
    else:
        key = tuple(parts)
        program, runner = _prepared.get(key) or _prepare(key, _trace(body, operands, options), values)
        if out is not None:
            results = _run_into(out, program, values)
        else:
            results = run(program, values) if needs_autograd(values) else runner(values, None)
    return results[0] if len(results) == 1 else tuple(results)


def _trace(body: Callable[..., Any], operands: dict[str, Any], options: tuple[Any, ...]) -> Program:
    return program_for(trace_op(body, operands, options)[1], None, False)


def _prepare(key: Any, program: Program, values: Values) -> tuple[Program, Runner]:
    if len(_prepared) >= MAX_LAUNCHES:
        _prepared.clear()
    _prepared[key] = entry = program, program.runner(values)
    return entry


def _as_arguments(graph: Graph, values: Values) -> list[Any]:
    return [x if key is None else to_tensor(x, name) for (name, key), x in zip(graph.arguments, values)]


def run_graph(graph: Graph, schedule: Any, interpreted: bool, values: Values) -> Sequence[Tensor]:
    return run(program_for(graph, schedule, interpreted), _as_arguments(graph, values))


def run_kernel(graph: Graph, kernel: Kernel, values: Values, out: Any) -> Sequence[Tensor]:
    """Call a kernel that was compiled from `graph` by hand."""
    values = _as_arguments(graph, values)
    values = [float(x) if key is None else x for (_, key), x in zip(graph.arguments, values)]
    program = program_for(graph, None, False, kernel)
    return run(program, values) if out is None else _run_into(out, program, values)


def run_without_graph(kernel: Kernel, args: Values, out: Any) -> Any:
    if needs_autograd([x for x in (*args, out) if isinstance(x, Tensor)]):
        raise GradientError("a kernel from rc.parse has no gradient; detach its arguments, or use rc.jit")
    *arrays, target = (to_numpy(x.resolve_neg()) if isinstance(x, Tensor) else x for x in (*args, out))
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
