"""What torchvision's detectors do with their boxes afterwards: non-maximum suppression, and pasting masks."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from roicomp.ops.nms import nms
from roicomp.torch.patches.base import Changes, are_plain, disguised


def _suppresses(boxes: Tensor, threshold: Any, *columns: Tensor) -> bool:
    if not are_plain(boxes, *columns):
        return False
    if boxes.dtype not in (torch.float32, torch.float64) or columns[0].dtype != boxes.dtype:
        return False
    fit = boxes.shape[1:] == (4,) and all([x.shape == boxes.shape[:1] for x in columns])
    return fit and isinstance(threshold, int | float) and 0 <= threshold <= 1


def _nms(
    original: Callable[..., Tensor], keyset: Any, boxes: Tensor, scores: Tensor, threshold: float
) -> Tensor:
    if _suppresses(boxes, threshold, scores):
        return nms(boxes.detach(), scores.detach(), threshold)
    return original(keyset, boxes, scores, threshold)


def _batched_nms_for(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        if _suppresses(boxes, iou_threshold, scores, idxs):
            return nms(boxes.detach(), scores.detach(), float(iou_threshold), classes=idxs.detach())
        return original(boxes, scores, idxs, iou_threshold)

    return disguised(batched_nms, original)


def install(changes: Changes, torchvision: ModuleType) -> None:
    changes.override("torchvision::nms", "CPU", _nms)
    # `batched_nms` calls one of these two, so this also reaches code that has imported it by name.
    for name in ("_batched_nms_vanilla", "_batched_nms_coordinate_trick"):
        changes.set(torchvision.ops.boxes, name, _batched_nms_for(getattr(torchvision.ops.boxes, name)))
    changes.names += ["torchvision.ops.nms", "torchvision.ops.batched_nms"]
