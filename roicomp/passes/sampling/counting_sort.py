"""The nest that puts boxes, or their rows of bins, in order."""

from collections.abc import Callable
from typing import NamedTuple

from xdsl.dialects.builtin import i64

from roicomp.ir import buffers, dsl
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, constant


class Sorted(NamedTuple):
    order: Buffer
    starts: Buffer
    """Where in the order each key starts, and then where the last one ends."""


def counting_sort(count: Value, keys: Value, key: Callable[[Value], Value]) -> Sorted:
    """Sort the numbers below `count` by a key below `keys`. It is stable, so sums keep their order."""
    order, starts = Buffer.allocate("order", i64, [count]), Buffer.allocate("first_box", i64, [keys + 2])
    with buffers.nest("sort"):
        with dsl.loop("key", "parallel", keys + 2) as k:
            starts[k] = constant(0)
        with dsl.loop("box", "ordered", count) as box:
            slot = key(box) + 2
            starts[slot] = starts[slot] + 1
        with dsl.loop("key", "ordered", keys) as k:
            starts[k + 2] = starts[k + 2] + starts[k + 1]
        # Placing the boxes moves each key's start along, so that it ends up one slot earlier.
        with dsl.loop("box", "ordered", count) as box:
            slot = key(box) + 1
            order[starts[slot].to(INDEX)] = box
            starts[slot] = starts[slot] + 1
    return Sorted(order, starts)
