"""torchvision's ops, on the CPU.

The ops are replaced in PyTorch's dispatcher, so this also reaches functions that were imported earlier, and
models that were scripted, exported or compiled. The multi-scale pooler is Python, and is replaced as such.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from roicomp.errors import ArgumentError, GradientError
from roicomp.ops import box_ops
from roicomp.ops.backward import Backward
from roicomp.torch.dispatch import NO_FORWARD_MODE, are_ordinary, may_save
from roicomp.torch.patches.base import (
    FLOAT_DTYPES,
    REFUSALS,
    Changes,
    are_tensors,
    disguised,
    is_being_saved,
    is_original,
)
from roicomp_dialects.declarations.sampling_ops import PS_ALIGN, PS_POOL
from roicomp_dialects.limits import MAX_LEVELS

_roi_align = inspect.unwrap(box_ops.roi_align)  # `Changes.override` already keeps torch.compile out
_PS_ALIGN_BACKWARD, _PS_POOL_BACKWARD = Backward(PS_ALIGN), Backward(PS_POOL)


def _with_channel_map(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """torchvision's position-sensitive ops also return the channel that each bin read."""
    channels = torch.arange(pooled.shape[1:].numel(), dtype=torch.int32, device=pooled.device)
    return pooled, channels.view(pooled.shape[1:]).repeat(len(pooled), 1, 1, 1)


_FORWARD: dict[str, Callable[..., Any]] = {
    "roi_align": lambda x, rois, scale, p, q, ratio, aligned: _roi_align(
        x, rois, (p, q), scale, ratio, aligned
    ),
    "roi_pool": lambda x, rois, scale, p, q: box_ops.roi_pool(x, rois, (p, q), scale, return_argmax=True),
    "ps_roi_align": lambda x, rois, scale, p, q, ratio: _with_channel_map(
        box_ops.ps_roi_align(x, rois, (p, q), scale, ratio)
    ),
    "ps_roi_pool": lambda x, rois, scale, p, q: _with_channel_map(
        box_ops.ps_roi_pool(x, rois, (p, q), scale)
    ),
}
_BACKWARD: dict[str, Callable[..., Any]] = {
    "_roi_align_backward": lambda g, rois, scale, p, q, n, c, h, w, ratio, aligned: (
        box_ops.roi_align_backward(g, rois, (n, c, h, w), scale, ratio, aligned)
    ),
    "_ps_roi_align_backward": lambda g, rois, _, scale, p, q, ratio, *shape: _PS_ALIGN_BACKWARD.apply_to(
        g, rois, shape, scale, (ratio,)
    ),
    "_ps_roi_pool_backward": lambda g, rois, _, scale, p, q, *shape: _PS_POOL_BACKWARD.apply_to(
        g, rois, shape, scale, ()
    ),
}


def _are_floats(x: Tensor, rois: Tensor) -> bool:
    return x.dtype in FLOAT_DTYPES and rois.dtype in FLOAT_DTYPES


def _needs_their_autograd(name: str, x: Tensor, rois: Tensor) -> bool:
    """Unlike ours, it takes boxes that require grad and gives them none, and it never saves the map."""
    return rois.requires_grad or (name == "roi_pool" and not may_save([x]))


def _is_safe(rois: Tensor, images: int) -> bool:
    """Whether torchvision's kernels stay within their memory on these boxes. They truncate batch indices."""
    if rois.ndim != 2 or rois.shape[1] != 5:
        return False
    return bool(rois.isfinite().all() and ((rois[:, 0] > -1) & (rois[:, 0] < images)).all())


def _override(changes: Changes, name: str, key: str, ours: Callable[..., Any]) -> None:
    names = [argument.name for argument in getattr(torch.ops.torchvision, name).default._schema.arguments][2:]
    above_autograd = key != "CPU"

    def kernel(original: Callable[..., Any], keyset: Any, x: Tensor, rois: Tensor, *options: Any) -> Any:
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise GradientError(NO_FORWARD_MODE)  # torchvision would give a derivative of zero
        # A traced graph keeps torchvision's op, so that a cached or exported one does not need roicomp.
        if not (are_ordinary(keyset) and _are_floats(x, rois)):
            return original(keyset, x, rois, *options)
        if above_autograd and torch.is_grad_enabled() and _needs_their_autograd(name, x, rois):
            return original(keyset, x, rois, *options)  # their autograd then calls our kernels
        try:
            return ours(x, rois.detach() if rois.requires_grad else rois, *options)
        except ArgumentError:  # torchvision takes more, such as an output size of 0
            if not _is_safe(rois, dict(zip(names, options)).get("batch_size", len(x))):
                raise
        return original(keyset, x, rois, *options)

    changes.override(f"torchvision::{name}", key, kernel)


def _multiscale_for(poolers: Any) -> Callable[..., Tensor]:
    original = poolers._multiscale_roi_align

    def fits(maps: list[Tensor], boxes: list[Tensor], scales: Any, mapper: Any) -> bool:
        """Whether we would choose the same levels. If not, the original loop calls the patched op."""
        if type(mapper) is not poolers.LevelMapper or mapper.eps != 1e-6 or not boxes:
            return False
        if not (is_original(original) and is_original(poolers.roi_align)):
            return False
        if torch._C._are_functorch_transforms_active():  # `functionalize` cannot take our op
            return False
        levels = range(mapper.k_min, mapper.k_max + 1)
        return (
            1 < len(maps) <= MAX_LEVELS
            and scales == [2.0**-level for level in levels]
            and are_tensors(maps)
            and all([x.dtype == maps[0].dtype for x in maps])
            and all([x.device.type == "cpu" for x in (*maps, *boxes)])
            and all([_are_floats(maps[0], table) for table in boxes])
            and not (torch.is_grad_enabled() and any([table.requires_grad for table in boxes]))
        )

    def pool(
        maps: Any, boxes: Any, output_size: Any, sampling_ratio: int, scales: Any, mapper: Any
    ) -> Tensor:
        if not is_being_saved() and fits(maps, boxes, scales, mapper):
            # Autograd must save a copy, as torchvision's does: the caller may change its boxes in place.
            tables = [boxes[0].clone()] if len(boxes) == 1 else boxes
            options = {"canonical_scale": mapper.s0, "canonical_level": mapper.lvl0}
            try:
                return box_ops.multiscale_roi_align(
                    maps, tables, output_size, scales, sampling_ratio, **options
                )
            except REFUSALS:  # torch.compile cannot trace `suppress`
                pass
        return original(maps, boxes, output_size, sampling_ratio, scales, mapper)

    return disguised(pool, original)


def install(changes: Changes, torchvision: ModuleType) -> None:
    for name, ours in (_FORWARD | _BACKWARD).items():
        _override(changes, name, "CPU", ours)
    # Taking the call before autocast avoids float32 copies. Taking it before autograd gives a gradient in
    # the map's layout.
    _override(changes, "roi_align", "AutocastCPU", _FORWARD["roi_align"])
    for name, ours in _FORWARD.items():
        _override(changes, name, "AutogradCPU", ours)
    poolers = torchvision.ops.poolers
    changes.set(poolers, "_multiscale_roi_align", _multiscale_for(poolers))
    changes.names += [f"torchvision.ops.{name}" for name in (*_FORWARD, "MultiScaleRoIAlign")]
