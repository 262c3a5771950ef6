"""Deformable attention in transformers, where each model has its own copy of one of three functions."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from roicomp.ops.point_ops import deformable_attention
from roicomp.torch.dispatch import is_direct, needs_autograd
from roicomp.torch.patches.base import (
    FLOAT_DTYPES,
    REFUSALS,
    Changes,
    are_tensors,
    disguised,
    gradients,
    is_being_saved,
    is_original,
    is_within,
)
from roicomp.trace.pytorch import eager
from roicomp_dialects.limits import MAX_COORDINATE, MAX_LEVELS, MAX_POINTS

Original = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The library's own code, as a function of the value, the locations and the weights."""


def _ours(value: Any, locations: Any, weights: Any, shapes: Any, num_points: Any, method: Any) -> Any:
    return deformable_attention(value, shapes, locations, weights, num_points=num_points, method=method)


class _Attention(torch.autograd.Function):
    """Our op and its gradients. A gradient that may be differentiated again comes from the original."""

    @staticmethod
    def forward(ctx: Any, original: Original, options: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        ctx.original, ctx.options = original, options
        ctx.save_for_backward(*tensors)
        return _ours(*tensors, *options)

    @staticmethod
    @eager
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return None, None, *gradients(_ours, tensors, ctx.options, grad, needed)
        # One operand may be computed from another. With views, each gets only its own gradient.
        views = [x.view_as(x) for x in tensors[:3]]
        with torch.autocast("cpu", enabled=False):
            y = ctx.original(*[x.to(torch.promote_types(x.dtype, grad.dtype)) for x in views])
        wanted = [x for x, is_needed in zip(views, needed) if is_needed]
        found = iter(torch.autograd.grad(y, wanted, grad, create_graph=True))
        return None, None, *[next(found) if is_needed else None for is_needed in needed]


def _takes(tensors: Sequence[Tensor]) -> bool:
    if is_being_saved() or not are_tensors(tensors):
        return False
    if not all([x.device.type == "cpu" and x.dtype in FLOAT_DTYPES for x in tensors]):
        return False
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    return torch.compiler.is_dynamo_compiling() or is_direct(tensors)


def _attend(
    original: Original, shapes: Any, *tensors: Tensor, num_points: Any = None, method: str = "default"
) -> Tensor:
    if not _takes(tensors):
        return original(*tensors)
    value, locations, weights = tensors
    dtypes = [value.dtype, weights.dtype]
    if method == "discrete":
        locations = locations.detach()
    elif torch.is_autocast_enabled("cpu"):
        dtypes.append(torch.float32)  # autocast runs the original's grid_sample in that
    value = value.to(reduce(torch.promote_types, dtypes))
    levels = shapes if isinstance(shapes, Tensor) else torch.tensor([*map(tuple, shapes)], device="cpu")
    operands = value, locations, weights, levels
    if torch.compiler.is_dynamo_compiling():  # it can neither catch a refusal nor read the locations
        fits = len(levels) <= MAX_LEVELS and max(num_points or [locations.shape[-2]]) <= MAX_POINTS
        return _ours(*operands, num_points, method) if fits and method == "default" else original(*tensors)
    if method == "discrete" and not is_within(locations, MAX_COORDINATE / 2 / max(value.shape[1], 1)):
        return original(*tensors)  # it reads a border pixel where we give NaN
    with suppress(*REFUSALS):
        if needs_autograd(operands):
            # The original saves copies too, so its caller may change these, or make them in inference mode.
            return _Attention.apply(original, (num_points, method), *[x.clone() for x in operands])
        return _ours(*operands, num_points, method)
    return original(*tensors)


def _method_for(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(
        self: Any,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Any,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        def original(value: Tensor, *samples: Tensor) -> Tensor:
            levels = value_spatial_shapes, value_spatial_shapes_list, level_start_index
            return theirs(self, value, *levels, *samples, im2col_step)

        return _attend(original, value_spatial_shapes_list, value, sampling_locations, attention_weights)

    return forward


def _function_for(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def attention(
        value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
    ) -> Tensor:
        def original(value: Tensor, *samples: Tensor) -> Tensor:
            return theirs(value, value_spatial_shapes, *samples)

        return _attend(original, value_spatial_shapes, value, sampling_locations, attention_weights)

    return attention


def _function_v2_for(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def attention(
        value: Tensor,
        value_spatial_shapes: Any,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        num_points_list: list[int],
        method: str = "default",
    ) -> Tensor:
        def original(value: Tensor, *samples: Tensor) -> Tensor:
            return theirs(value, value_spatial_shapes, *samples, num_points_list, method)

        tensors = value, sampling_locations, attention_weights
        return _attend(original, value_spatial_shapes, *tensors, num_points=num_points_list, method=method)

    return attention


def _replacement(theirs: Any, make: Callable[..., Any]) -> Callable[..., Any] | None:
    """None unless the function is the library's, with the parameters that ours was written for."""

    def parameters(function: Any) -> list[inspect.Parameter]:
        return [
            each.replace(annotation=each.empty)
            for each in inspect.signature(function, follow_wrapped=False).parameters.values()
        ]

    ours = make(theirs)
    return disguised(ours, theirs) if is_original(theirs) and parameters(theirs) == parameters(ours) else None


def _install_function(path: str, make: Callable[..., Any], changes: Changes, module: ModuleType) -> None:
    owner_name, _, name = path.rpartition(".")
    owner = getattr(module, owner_name, None) if owner_name else module
    if ours := _replacement(getattr(owner, name, None), make):
        changes.set(owner, name, ours)
        changes.names.append(f"{module.__name__}.{path}")


def _install_on_instances(class_name: str, changes: Changes, module: ModuleType) -> None:
    """Each layer stores the function in an attribute. A property on its class overrides that."""
    name, theirs = "ms_deformable_attn_core", getattr(module, _V2, None)
    if hasattr(module, class_name) and (ours := _replacement(theirs, _function_v2_for)):

        def read(layer: Any) -> Any:
            stored = vars(layer)[name] if name in vars(layer) else layer.__getattr__(name)
            return ours if stored is theirs else stored

        def write(layer: Any, function: Any) -> None:
            layer.__dict__[name] = theirs if function is ours else function

        changes.set(getattr(module, class_name), name, property(read, write))
        changes.names.append(f"{module.__name__}.{class_name}.{name}")


_V2 = "multi_scale_deformable_attention_v2"
_IN_A_CLASS = partial(_install_function, "MultiScaleDeformableAttention.forward", _method_for)
_IN_A_FUNCTION = partial(_install_function, "multi_scale_deformable_attention", _function_for)
_MODELS = {
    "d_fine": partial(_install_on_instances, "DFineMultiscaleDeformableAttention"),
    "deformable_detr": _IN_A_CLASS,
    "deimv2": partial(_install_on_instances, "Deimv2MultiscaleDeformableAttention"),
    "grounding_dino": _IN_A_CLASS,
    "lw_detr": _IN_A_CLASS,
    "mask2former": _IN_A_FUNCTION,
    "mm_grounding_dino": _IN_A_CLASS,
    "omdet_turbo": _IN_A_CLASS,
    "oneformer": _IN_A_FUNCTION,
    "pp_doclayout_v2": _IN_A_CLASS,
    "pp_doclayout_v3": _IN_A_CLASS,
    "pp_doclayout_v4": _IN_A_CLASS,
    "rf_detr": _IN_A_CLASS,
    "rt_detr": _IN_A_CLASS,
    "rt_detr_v2": partial(_install_function, _V2, _function_v2_for),
}
INSTALLERS = [(f"transformers.models.{model}.modeling_{model}", each) for model, each in _MODELS.items()]
