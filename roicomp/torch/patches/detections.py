"""What torchvision's detectors do with their boxes afterwards: non-maximum suppression, and pasting masks."""

from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from roicomp.ops.image_ops import paste_masks
from roicomp.ops.nms import nms
from roicomp.torch.dispatch import needs_autograd
from roicomp.torch.patches.base import (
    FLOAT_DTYPES,
    REFUSALS,
    Changes,
    are_plain,
    disguised,
    is_original,
    is_within,
)
from roicomp_dialects.limits import MAX_COORDINATE


def _can_suppress(boxes: Tensor, threshold: Any, *columns: Tensor) -> bool:
    if not are_plain(boxes, *columns):
        return False
    if boxes.dtype not in (torch.float32, torch.float64) or columns[0].dtype != boxes.dtype:
        return False
    fit = boxes.shape[1:] == (4,) and all([x.shape == boxes.shape[:1] for x in columns])
    return fit and isinstance(threshold, (int, float)) and 0 <= threshold <= 1


def _nms(
    original: Callable[..., Tensor], keyset: Any, boxes: Tensor, scores: Tensor, threshold: float
) -> Tensor:
    if _can_suppress(boxes, threshold, scores):
        return nms(boxes.detach(), scores.detach(), threshold)
    return original(keyset, boxes, scores, threshold)


def _batched_nms_for(module: ModuleType, name: str, *, stable: bool) -> Callable[..., Tensor]:
    original = getattr(module, name)

    def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        if _can_suppress(boxes, iou_threshold, scores, idxs) and is_original(module.nms):
            kept = nms(boxes.detach(), scores.detach(), float(iou_threshold), classes=idxs.detach())
            return kept if stable else _sorted_unstably(kept, scores.detach())
        return original(boxes, scores, idxs, iou_threshold)

    return disguised(batched_nms, original)


def _sorted_unstably(kept: Tensor, scores: Tensor) -> Tensor:
    """Order equal scores as PyTorch's unstable sort does, since detectors keep only the first boxes."""
    by_index = kept.sort().values
    return by_index[scores[by_index].argsort(descending=True)]


def _paste_masks_for(roi_heads: Any) -> Callable[..., Tensor]:
    original = roi_heads.paste_masks_in_image

    def paste(masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1) -> Tensor:
        """torchvision pads each mask with zeros, and rounds its box. After that, its rule equals ours."""
        if _can_paste(masks, boxes, padding) and is_original(roi_heads.paste_mask_in_image):
            padded, scale = roi_heads.expand_masks(masks, padding)
            corners = roi_heads.expand_boxes(boxes.detach(), scale).long()
            corners[:, 2:] += 1
            if is_within(corners.double(), MAX_COORDINATE) and (corners[:, 2:] > corners[:, :2]).all():
                with suppress(*REFUSALS):
                    return paste_masks(padded[:, 0], corners, img_shape, threshold=None)[:, None]
        return original(masks, boxes, img_shape, padding)

    return disguised(paste, original)


def _can_paste(masks: Tensor, boxes: Tensor, padding: int) -> bool:
    if not are_plain(masks, boxes):
        return False
    fit = masks.ndim == 4 and masks.shape[1] == 1 and boxes.shape == (len(masks), 4) and padding >= 1
    return fit and masks.dtype in FLOAT_DTYPES and not needs_autograd([masks])


def install(changes: Changes, torchvision: ModuleType) -> None:
    changes.override("torchvision::nms", "CPU", _nms)
    # `batched_nms` calls one of these two, so this also reaches code that has imported it by name.
    for name, stable in ("_batched_nms_vanilla", False), ("_batched_nms_coordinate_trick", True):
        changes.set(torchvision.ops.boxes, name, _batched_nms_for(torchvision.ops.boxes, name, stable=stable))
    changes.names += ["torchvision.ops.nms", "torchvision.ops.batched_nms"]
    detection = torchvision.models.detection
    paste = _paste_masks_for(detection.roi_heads)
    modules = detection.roi_heads, detection.transform
    if all([is_original(module.paste_masks_in_image) for module in modules]):
        for module in modules:
            changes.set(module, "paste_masks_in_image", paste)
        changes.names.append("torchvision.models.detection.roi_heads.paste_masks_in_image")
