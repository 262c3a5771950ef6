"""Precise RoI pooling: the exact mean of the bilinear surface over each bin."""

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, ceil, clamp, maximum, minimum, where
from roicomp.ir.dual import plain
from roicomp.lowering.geometry import Number, Sample, Separable, Span, geometry_of
from roicomp_dialects.declarations.sampling_ops import PRECISE_POOL


def wide_mean(left: Number, right: Number, width: Number, pixel: Value) -> Number:
    """The mean over a bin of the pixel's hat, max(0, 1 - |t - pixel|), as a trapezium on each side."""
    a, b = clamp(left - pixel, -1, 0), clamp(right - pixel, -1, 0)
    c, d = clamp(left - pixel, 0, 1), clamp(right - pixel, 0, 1)
    return ((b - a) * (1 + (a + b) * 0.5) + (d - c) * (1 - (c + d) * 0.5)) / width


def thin_mean(left: Number, right: Number, width: Number, pixel: Value) -> Number:
    """The same for a bin narrower than a pixel, where dividing by the width would magnify the rounding.

    It is linear interpolation at the bin's middle, corrected for the part of the bin past the next pixel.
    """
    low = left.floor()
    middle = left - low + width * 0.5
    past = maximum(right - (low + 1), 0)
    bend = past * (past / width) * 0.5
    return where(pixel.equals(low), 1 - middle + bend, where(pixel.equals(low + 1), middle - 2 * bend, bend))


@geometry_of(PRECISE_POOL)
class Precise(Separable):
    def along(self, span: Span, p: Value, u: Value) -> Sample:
        width = maximum(span.end - span.start, 0) / span.bins
        # Measured from the pixel nearest the box's start, thin bins keep their edges apart.
        nearest = maximum((plain(span.start) + 0.5).floor(), -1)
        origin = nearest.to(INDEX)
        left = span.start - nearest + p.to(width.type) * width
        right = left + width
        first = maximum(origin + left.floor().to(INDEX), 0)
        stop = minimum(origin + ceil(right).to(INDEX) + 1, span.size)
        count = where(plain(width) > 0, maximum(stop - first, 0), 0)
        bin = left, right, width, (first + u - origin).to(width.type)
        return Sample(count, [(first + u, where(plain(width) < 1, thin_mean(*bin), wide_mean(*bin)))])
