"""Non-maximum suppression, one kept box at a time."""

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.reference.values import check_shape, geometry_type


def evaluate(
    boxes: np.ndarray, scores: np.ndarray, threshold: np.ndarray, classes: np.ndarray | None, limit: int
) -> np.ndarray:
    check_shape(scores, (len(boxes),), "scores")
    classes = np.zeros(len(boxes)) if classes is None else classes
    check_shape(classes, (len(boxes),), "classes")
    if limit < 0:
        raise ArgumentError(f"max_output cannot be negative, got {limit}")
    corners = boxes.astype(geometry_type(boxes))
    groups = np.unique(_sortable(classes), return_inverse=True)[1]
    # NumPy sorts NaN last, and ties must end up in their first order.
    waiting = (len(scores) - 1 - np.argsort(_sortable(scores)[::-1], kind="stable"))[::-1]
    kept = np.full(limit, -1)
    for slot in range(limit):
        if not len(waiting):
            break
        best, waiting = waiting[0], waiting[1:]
        overlaps = _iou(corners[best], corners[waiting]).astype(np.float64) > float(threshold)
        kept[slot], waiting = best, waiting[~(overlaps & (groups[waiting] == groups[best]))]
    return kept


def _sortable(numbers: np.ndarray) -> np.ndarray:
    """NumPy cannot order a bfloat16 NaN."""
    return numbers if numbers.dtype.kind in "iu" else numbers.astype(np.float64)


def _iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
    shared = sides.prod(axis=1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared)
