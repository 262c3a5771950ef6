"""Non-maximum suppression. docs/images.md has the rule."""

from typing import Any

import numpy as np

from roicomp.ops.box_arguments import box_table, per_box, require_format
from roicomp.ops.run_time_sizes import checked_size, size_operand, size_tensor
from roicomp.ops.sampling import one_number
from roicomp.ops.types import ArrayLike, ArrayT, Scalar
from roicomp.trace.execution import call_op
from roicomp.trace.options import scalar
from roicomp.trace.pytorch import opaque
from roicomp.trace.scope import ACTIVE, trace_error
from roicomp.trace.sizes import Size
from roicomp.trace.tracing import Tensor, Trace

MAX_OUTPUT = 2**31 - 1


def _record(trace: Trace, operands: dict[str, Any], limit: Size | None) -> Tensor:
    boxes = box_table(trace, operands["boxes"])
    groups = {"boxes": boxes, "scores": per_box(trace, operands["scores"], "scores", boxes)}
    groups["threshold"] = one_number(trace, operands["iou_threshold"], "iou_threshold")
    if operands["classes"] is not None:
        groups["classes"] = per_box(trace, operands["classes"], "classes", boxes)
    limit = boxes.shape[0] if limit is None else size_tensor(trace, operands["size"], [limit]).shape[0]
    return trace.emit("roi.nms", ((limit,), "int64", "contiguous"), sizes=(("limit", limit),), **groups)


@opaque
def _padded_nms(boxes: Any, scores: Any, iou_threshold: Any, classes: Any, max_output: Any) -> Any:
    require_format(boxes)
    threshold = scalar(iou_threshold, "iou_threshold")
    operands = {"boxes": boxes, "scores": scores, "iou_threshold": threshold, "classes": classes}
    if max_output is not None:
        max_output = checked_size(max_output, "max_output", MAX_OUTPUT)
        operands["size"] = size_operand([max_output], boxes)
    elif ACTIVE.get():
        raise trace_error(
            "in a graph, nms needs max_output, since a result's size must follow from the arguments' shapes. "
            "Pass max_output=100, say, or boxes.shape[0]; unused entries are -1"
        )
    return call_op(_record, operands, (max_output,))


def nms(
    boxes: ArrayT,
    scores: ArrayLike,
    iou_threshold: Scalar,
    *,
    classes: ArrayLike | None = None,
    max_output: int | None = None,
) -> ArrayT:
    """Non-maximum suppression: the int64 indices of the boxes to keep, by descending score.

    A box is dropped if a kept one overlaps it by an IoU above `iou_threshold`. Of equal scores the lower
    index comes first, and a NaN score comes before all others.

    Args:
        boxes: [K, 4] rows of (x1, y1, x2, y2).
        scores: [K].
        iou_threshold: the most overlap that two kept boxes may have.
        classes: [K] numbers. Boxes of different classes never suppress each other.
        max_output: the result's length: it is cut there, or padded with -1. A graph needs this.
    """
    kept = _padded_nms(boxes, scores, iou_threshold, classes, max_output)
    if max_output is not None:
        return kept
    if type(kept) is np.ndarray:  # quicker than a mask
        found: Any = kept[: kept.argmin()] if len(kept) and kept[-1] < 0 else kept
        return found
    return kept[kept >= 0]
