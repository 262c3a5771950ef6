"""Running a program so that autograd and PyTorch's transforms see it.

One op, `torch.ops.roicomp.run`, takes any program as a string. Plain eager calls go round the dispatcher,
which would cost more than a small kernel.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_keys,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_legacy_batchedtensor
from torch._guards import detect_fake_mode
from torch.autograd import forward_ad

from roicomp.errors import ArgumentError, GradientError
from roicomp.graph.vjp import can_save
from roicomp.runtime.arrays import result_layout
from roicomp.torch.encoding import decode, encode
from roicomp.torch.execute import Values, empty_results, execute
from roicomp.torch.tensors import DEVICES, describe, shape_only
from roicomp.trace.execution import Program
from roicomp.trace.gradients import SplitProgram
from roicomp.trace.pytorch import eager, is_exporting_onnx

Compute = Callable[[Program, Values], Sequence[Tensor]]

NO_FORWARD_MODE = "roicomp has no forward-mode derivatives (jvp, jacfwd, hessian); use backward or jacrev"

_MAX_VMAP_LEVELS = 64

_ORDINARY_KEYS = {"DispatchKeySet", "ADInplaceOrView", "BackendSelect"} | {
    prefix + key for key in DEVICES.values() for prefix in ("", "Autograd", "Autocast")
}
"""A tensor with any other dispatch key, such as a fake or a negated one, is not the values at its address."""
_verdicts: dict[int, bool] = {}


def are_ordinary(keys: torch._C.DispatchKeySet) -> bool:
    verdict = _verdicts.get(keys.raw_repr())
    if verdict is None:
        verdict = _verdicts[keys.raw_repr()] = set(re.findall(r"\w+", repr(keys))) <= _ORDINARY_KEYS
    return verdict


def is_watched() -> bool:
    """Whether a mode, tracer or transform waits to see the op."""
    if _len_torch_dispatch_stack() or _is_torch_function_mode_enabled():
        return True
    return _are_functorch_transforms_active() or _is_tracing()


def is_direct(values: Values) -> bool:
    """Whether the tensors simply hold their values, and the op may go round PyTorch's dispatcher."""
    return not is_watched() and all([are_ordinary(_dispatch_keys(x)) for x in values if type(x) is not float])


def needs_autograd(values: Values) -> bool:
    if forward_ad._current_level >= 0:  # a tensor with a tangent need not require grad
        return True
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*values)


def run(program: Program, values: Values) -> Sequence[Tensor]:
    if is_direct(values):
        return _with_autograd(execute, program, values)
    if _are_functorch_transforms_active():
        # `apply` bypasses torch function modes. Taking views shows each tensor to the mode in `recording.py`.
        return _Transformable.apply(run, program, *[x if type(x) is float else x.view_as(x) for x in values])
    if any([type(x) is not float and is_legacy_batchedtensor(x) for x in values]):
        return _run_batched(program, values)
    return _call_op(program, values)


def _run_rows(program: Program, values: Values, axes: Sequence[int | None], count: int) -> tuple[Tensor, ...]:
    """Run once for each index along the values' batch axes, and stack the results."""
    rows = [
        run(program, [x if axis is None else x.select(axis, row) for x, axis in zip(values, axes)])
        for row in range(count)
    ]
    return tuple(map(torch.stack, zip(*rows)))


def _run_batched(program: Program, values: Values) -> Sequence[Tensor]:
    """For the older vmap behind `is_grads_batched` and `vectorize=True`, which cannot loop over our op."""
    for level in range(_MAX_VMAP_LEVELS):
        # A tensor that is not batched at this level gets a batch axis of size 0.
        batches = [x if type(x) is float else torch._remove_batch_dim(x, level, 0, 0) for x in values]
        counts = [len(x) if isinstance(x, Tensor) else 0 for x in batches]
        if any(counts):
            given = [batch if count else x for x, batch, count in zip(values, batches, counts)]
            results = _run_rows(program, given, [0 if count else None for count in counts], max(counts))
            return [torch._add_batch_dim(y, 0, level) for y in results]
    raise GradientError("a batch of gradients must hold at least one")


def run_with_autograd(program: Program, values: Values) -> Sequence[Tensor]:
    """`run`, for values that are known to be direct and to need autograd."""
    return _Differentiable.apply(execute, program, *values)


def _with_autograd(compute: Compute, program: Program, values: Values) -> Sequence[Tensor]:
    if needs_autograd(values):
        return _Differentiable.apply(compute, program, *values)
    return compute(program, values)


@lru_cache(maxsize=1024)
def _split_for(program: Program, wanted: tuple[bool, ...], save: bool) -> SplitProgram:
    """Autograd notices a change to a saved result, so a residual may be one."""
    return SplitProgram(program, tuple(~k for k, needed in enumerate(wanted) if needed), save, share=True)


def _save(ctx: Any, split: SplitProgram, values: Values, results: Sequence[Tensor] = ()) -> None:
    """As with torchvision, a model may free or change the maps that a gradient does not read."""
    ctx.split, ctx.numbers, tensors = split, [], []
    for k, x in enumerate(values):
        ctx.numbers.append(x if type(x) is float else None)
        if type(x) is not float:
            tensors.append(shape_only(x.shape, x) if k in split.unread else x)
    ctx.save_for_backward(*tensors, *split.residuals_in(results))
    ctx.set_materialize_grads(False)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, program: Program, *values: Any) -> tuple[Tensor, ...]:
        split = _split_for(program, ctx.needs_input_grad[2:], True)
        if split.forward is not program and not may_save(_by_type(values)[0]):
            split = _split_for(program, ctx.needs_input_grad[2:], False)
        results = compute(split.forward, values)
        _save(ctx, split, values, results)
        return tuple(results[: len(program.outputs)])

    @staticmethod
    @eager
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        """The gradient is a program too, so it has gradients of its own and can be compiled."""
        program, wanted = ctx.split.program, ctx.needs_input_grad[2:]
        given, seeds = [], []
        for id, y, g in zip(program.graph.outputs, program.outputs, cotangents):
            if g is not None:
                given.append(g)
                seeds.append((id, y[1], _layout(g)))
        if not given:
            return (None,) * (2 + len(wanted))
        saved = iter(ctx.saved_tensors)  # the arguments' tensors, and then the residuals
        values = [next(saved) if number is None else number for number in ctx.numbers]
        gradients = iter(run(ctx.split.backward(tuple(seeds)), [*values, *given, *saved]))
        return None, None, *[next(gradients) if needed else None for needed in wanted]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise GradientError(NO_FORWARD_MODE)


class _Transformable(_Differentiable):
    """The form that torch.func needs. It is several times slower to apply, so other calls avoid it."""

    @staticmethod
    def forward(compute: Compute, program: Program, *values: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(compute(program, values))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, _split_for(inputs[1], ctx.needs_input_grad[2:], False), inputs[2:])

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], _: Compute, program: Program, *values: Any) -> Any:
        if not info.batch_size:
            raise ArgumentError(
                "vmap runs roicomp's ops in a loop, so its batch must hold at least one; got 0"
            )
        return _run_rows(program, values, axes[2:], info.batch_size), 0


def may_save(tensors: Sequence[Tensor]) -> bool:
    """A GPU's gradient has no use for winners. Symbolic sizes go by their examples, which adds no guard."""
    shapes = [x.shape if type(x) is Tensor else [n or 0 for n in describe(x, "input")[0]] for x in tensors]
    return tensors[0].is_cpu and can_save(shapes)


def _layout(g: Tensor) -> str:
    """`describe` is slow beside a small kernel, and most cotangents are plain."""
    plain = type(g) is Tensor and g.layout is torch.strided and g.is_contiguous()
    return "contiguous" if plain else result_layout(describe(g, "grad")[2])


def _by_type(values: Values) -> tuple[list[Tensor], list[float]]:
    return [x for x in values if type(x) is not float], [x for x in values if type(x) is float]


def _join(program: Program, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Any]:
    arrays, floats = iter(tensors), iter(numbers)
    return [next(floats) if key is None else next(arrays) for _, key in program.graph.arguments]


def _call_op(program: Program, values: Values) -> Sequence[Tensor]:
    # The exporter's flag is the whole process's, so another thread's real call must not heed it.
    if is_exporting_onnx() and (_is_tracing() or detect_fake_mode(values)):
        from roicomp.torch.to_onnx.graphs import in_standard_ops

        return in_standard_ops(program.graph, values)
    return torch.ops.roicomp.run.default(encode(program), *_by_type(values))


def _call_op_below_autograd(program: Program, values: Values) -> Sequence[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return _call_op(program, values)


def _op_kernel(compute: Compute) -> Callable[..., list[Tensor]]:
    @eager
    def kernel(text: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        program = decode(text)
        return list(compute(program, _join(program, tensors, numbers)))

    return kernel


def _op_autograd(program: Program, values: Values) -> Sequence[Tensor]:
    return _with_autograd(_call_op_below_autograd, program, values)


_library = torch.library.Library("roicomp", "DEF")
_library.define(
    "run(str program, Tensor[] tensors, float[] numbers) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,)
)
_library.impl("run", _op_kernel(_op_autograd), "Autograd")
for _key in DEVICES.values():
    _library.impl("run", _op_kernel(execute), _key)
torch.library.register_fake("roicomp::run", _op_kernel(empty_results), lib=_library)
