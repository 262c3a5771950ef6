"""Precise RoI pooling: the exact mean of the bilinear surface over each bin."""

from roicomp.lowering.builder import INDEX
from roicomp.lowering.dsl import Value, ceil, clamp, maximum, minimum, where
from roicomp.lowering.dual import plain
from roicomp.lowering.geometry import Number, Sample, Separable, Span, geometry_of
from roicomp_dialects.roi.box_ops import PrecisePoolOp


def hat_integral(low: Number, high: Number) -> Number:
    """Of max(0, 1 - |t|), as width times mean height on each side, so that thin bins lose no precision."""
    a, b = clamp(low, -1, 0), clamp(high, -1, 0)
    c, d = clamp(low, 0, 1), clamp(high, 0, 1)
    return (b - a) * (1 + (a + b) * 0.5) + (d - c) * (1 - (c + d) * 0.5)


@geometry_of(PrecisePoolOp)
class Precise(Separable):
    def along(self, span: Span, p: Value, u: Value) -> Sample:
        width = maximum(span.end - span.start, 0) / span.bins
        left = span.start + p.to(width.type) * width
        right = left + width
        first = maximum(left.floor().to(INDEX), 0)
        stop = minimum(ceil(right).to(INDEX) + 1, span.size)
        pixel = (first + u).to(width.type)
        count = where(plain(width) > 0, maximum(stop - first, 0), 0)
        return Sample(count, [(first + u, hat_integral(left - pixel, right - pixel) / width)])
