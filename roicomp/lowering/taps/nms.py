"""Non-maximum suppression: sort by score, then test each box against those of its class that were kept."""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects.builtin import f64, i1, i32, i64
from xdsl.ir import Attribute, SSAValue

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import (
    Value,
    arithmetic_type,
    bitcast,
    branch,
    ceil_div,
    constant,
    fori_loop,
    loop,
    maximum,
    minimum,
    require,
    where,
)
from roicomp.ir.tensors import Tensor, generate, same_size, serial
from roicomp.lowering.taps.sorting import argsort, sort_key
from roicomp_dialects.roi.nms import NmsOp

BLOCK = 128
"""A box is tested against this many kept ones at a time, and no further once one suppresses it."""


def lower_nms(op: NmsOp, tensors: dict[SSAValue, Tensor]) -> Tensor:
    boxes, scores, limit = tensors[op.boxes], tensors[op.scores], Value(op.limit)
    same_size(boxes.sizes[1], constant(4), "nms: box columns")
    count = same_size(boxes.sizes[0], scores.sizes[0], "nms: the numbers of boxes and of scores")
    require(count < 2**31, "nms takes fewer than 2^31 boxes, got {0}", count)
    require(limit >= 0, "max_output cannot be negative, got {0}", limit)
    starts = None
    if op.classes is not None:
        same_size(count, tensors[op.classes].sizes[0], "nms: the numbers of boxes and of classes")
        starts = _class_starts(tensors[op.classes])
    order = argsort(generate("rank", [count], lambda k: ~sort_key(scores[k])))
    return serial("nms", i64, [limit], partial(_suppress, boxes, order, starts, tensors[op.threshold], limit))


def _suppress(
    boxes: Tensor, order: Tensor, starts: Tensor | None, iou: Tensor, limit: Value, result: Buffer
) -> None:
    """Visit the boxes in `order`, and list the first `limit` that are kept."""
    (count,), real = order.sizes, arithmetic_type(boxes.element)
    threshold = _rounded_down(iou[()].to(f64), real)
    # The kept boxes' corners and areas. Each class has a run of them, whose length is at its start.
    kept = Buffer.allocate("kept", real, [5, count])
    lengths = Buffer.allocate("lengths", i32, [count])
    with loop("clear", "parallel", count) as k:
        lengths[k] = constant(0)

    def visit(rank: Value, total: Value) -> list[Value]:
        row = order[rank].to(INDEX)
        x1, y1, x2, y2 = (boxes[row, column].to(real) for column in range(4))
        box = [x1, y1, x2, y2, (x2 - x1) * (y2 - y1)]
        start = starts[row].to(INDEX) if starts else constant(0)
        length = lengths[start].to(INDEX)

        def keep() -> list[Value]:
            for column, number in enumerate(box):
                kept[column, start + length] = number
            lengths[start], result[total] = length + 1, row
            return [total + 1]

        return branch(_is_suppressed(box, kept, start, length, threshold), lambda: [total], keep)

    def visit_until_full(rank: Value, total: Value) -> list[Value]:
        return branch(total < limit, lambda: visit(rank, total), lambda: [total])

    (total,) = fori_loop("r", "ordered", count, [constant(0)], visit_until_full)
    with loop("padding", "parallel", limit - total) as k:
        result[total + k] = constant(-1)


def _is_suppressed(
    box: Sequence[Value], kept: Buffer, start: Value, length: Value, threshold: Value
) -> Value:
    def search_block(block: Value, found: Value) -> list[Value]:
        def search(k: Value, found: Value) -> list[Value]:
            other = [kept[column, start + block * BLOCK + k] for column in range(5)]
            return [found | (_iou(other, box) > threshold)]

        size = minimum(length - block * BLOCK, BLOCK)
        return branch(found, lambda: [found], lambda: fori_loop("kept", "reduce", size, [never], search))

    never = constant(False, i1)
    return fori_loop("block", "ordered", ceil_div(length, BLOCK), [never], search_block)[0]


def _iou(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Of two boxes, each as its corners and its area. A NaN corner makes an area NaN, and so the result."""
    width, height = (maximum(minimum(a[k + 2], b[k + 2]) - maximum(a[k], b[k]), 0) for k in (0, 1))
    return width * height / (a[4] + b[4] - width * height)


def _rounded_down(threshold: Value, real: Attribute) -> Value:
    """A float32 exceeds a float64 exactly when it exceeds that number rounded down to float32."""
    if real == f64:
        return threshold
    nearest = threshold.to(real)
    below = bitcast(bitcast(nearest, i32) + where(nearest > 0, -1, 1).to(i32), real)
    return where(nearest.to(f64) > threshold, below, nearest)


def _class_starts(classes: Tensor) -> Tensor:
    """For each box, how many boxes have a lower class."""
    keys = generate("class", classes.sizes, lambda k: sort_key(classes[k]))
    order = argsort(keys)

    def find_starts(starts: Buffer) -> None:
        def visit(rank: Value, start: Value) -> list[Value]:
            row, before = order[rank].to(INDEX), order[maximum(rank - 1, 0)].to(INDEX)
            starts[row] = start = where(keys[row].equals(keys[before]), start, rank)
            return [start]

        fori_loop("k", "ordered", classes.sizes[0], [constant(0)], visit)

    return serial("class_starts", i32, classes.sizes, find_starts)
