from collections.abc import Sequence

from roicomp.ir.buffers import CACHE_LINE_BITS, Buffer
from roicomp.ir.dsl import Value, maximum, where


class CacheLines:
    """How `count` elements from `origin` fall into cache lines.

    The first line holds `skipped` others before them. Then come `whole` lines from element `first`, and a
    partial one from `tail`.
    """

    def __init__(self, buffer: Buffer, origin: Sequence[Value], count: Value):
        self.lanes = lanes = CACHE_LINE_BITS // buffer.element.bitwidth
        self.skipped = buffer.line_offset(origin)
        self.first = where(self.skipped > 0, lanes - self.skipped, 0)
        self.whole = maximum(count - self.first, 0) // lanes
        self.tail = self.first + self.whole * lanes
