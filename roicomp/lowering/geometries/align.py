"""RoIAlign: a regular grid of bilinear samples in each bin. Coordinates match torchvision's exactly."""

from dataclasses import dataclass

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, ceil, clamp, constant, maximum, minimum
from roicomp.ir.dual import plain
from roicomp.lowering.geometry import Number, Sample, Separable, Span, geometry_of
from roicomp_dialects.roi.box_ops import AlignOp, MultiscaleAlignOp, PsAlignOp

MARGIN = 4.0
"""Pixels. Covers the rounding of coordinates up to 2^22 when samples far off the map are skipped."""


def linear_taps(t: Number, size: Value) -> list[tuple[Value, Number]]:
    """The two pixels around coordinate t, each with its weight. The border repeats outwards."""
    t = clamp(t, 0, (size - 1).to(t.type))
    low = t.floor()
    pixel, fraction = low.to(INDEX), t - low
    return [(pixel, 1 - fraction), (minimum(pixel + 1, size - 1), fraction)]


def is_inside(t: Number, size: Value) -> Value:
    return (plain(t) >= -1) & (plain(t) <= size.to(t.type))


@dataclass(frozen=True)
class Grid:
    """The samples of one bin along one axis: `count` of them, from number `first` out of `total`."""

    start: Number
    width: Number
    total: Value
    first: Value
    count: Value

    @classmethod
    def of_bin(
        cls, start: Number, extent: Number, bins: int, p: Value, ratio: int, near: tuple[Value, Value]
    ) -> "Grid":
        """With an adaptive ratio, leaves out samples far from the interval `near`, but for one each side."""
        width = extent / bins
        start = start + p.to(start.type) * width
        if ratio:
            return cls(start, width, constant(ratio, start.type), constant(0), constant(ratio))
        total = maximum(ceil(plain(width)), 0)
        density = total / maximum(plain(width), 2.0**-20)
        first = clamp((near[0] - MARGIN - plain(start)) * density - 2, 0, maximum(total - 1, 0)).to(INDEX)
        stop = minimum(maximum((near[1] + MARGIN - plain(start)) * density + 2, 1), total).to(INDEX)
        return cls(start, width, maximum(total, 1), first, stop - first)

    def position(self, u: Value) -> Number:
        return self.start + ((self.first + u).to(self.start.type) + 0.5) * self.width / self.total


def sample_grid(span: Span, p: Value, ratio: int, aligned: bool) -> Grid:
    start, end = (span.start - 0.5, span.end - 0.5) if aligned else (span.start, span.end)
    extent = end - start if aligned else maximum(end - start, 1)
    return Grid.of_bin(start, extent, span.bins, p, ratio, (constant(-1, start.type), span.length))


@geometry_of(AlignOp, MultiscaleAlignOp, PsAlignOp)
class Align(Separable):
    def combiner(self) -> str:
        return {"max": "max", "corner_max": "max_tap"}.get(self.op.option("mode"), "sum")

    def along(self, span: Span, p: Value, u: Value) -> Sample:
        aligned = isinstance(self.op, PsAlignOp) or self.op.option("aligned")
        grid = sample_grid(span, p, self.op.option("ratio"), aligned)
        t = grid.position(u)
        taps = linear_taps(t, span.size)
        if self.combiner() == "sum":
            taps = [(pixel, weight * (1 / grid.total)) for pixel, weight in taps]
        return Sample(grid.count, taps, is_inside(t, span.size))
