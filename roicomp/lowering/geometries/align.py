"""RoIAlign: a regular grid of bilinear samples in each bin. Coordinates match torchvision's exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import f64

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, ceil, clamp, constant, index, maximum, minimum, sqrt, where
from roicomp.ir.dual import Dual, plain
from roicomp.lowering.geometry import COORDINATE_LIMIT, Number, Sample, Separable, Span, geometry_of
from roicomp_dialects.declarations.sampling_ops import (
    ALIGN,
    ALIGN_ANY_SIZE,
    DEFORM_POOL,
    MULTISCALE_ALIGN,
    PS_ALIGN,
)

MARGIN = 4.0
"""Pixels. Covers the rounding of coordinates up to 2^22 when samples far off the map are skipped."""


def linear_taps(t: Number, size: Value, heading: Value | None = None) -> list[tuple[Value, Number]]:
    """The two pixels around coordinate t, each with its weight. The border repeats outwards.

    A `heading` with the sign of all t's slopes lets the directions of a gradient share their pixels.
    """
    last = (size - 1).to(t.type)
    low = clamp(t if heading is None else Dual(plain(t), heading), 0, last).floor()
    t = clamp(t, 0, last)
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
        cls, start: Number, extent: Number, bins: int | Value, p: Value, ratio: int, near: tuple[Value, Value]
    ) -> "Grid":
        """With an adaptive ratio, leaves out samples far from the interval `near`, but for one each side."""
        width = extent / index(bins).to(extent.type)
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


@geometry_of(ALIGN, ALIGN_ANY_SIZE, PS_ALIGN)
class Align(Separable):
    def along(self, span: Span, p: Value, u: Value) -> Sample:
        aligned = self.op.options.get("aligned", True)
        return self.on_grid(sample_grid(span, p, self.op.option("ratio"), aligned), span, u, span.scalar)

    def on_grid(self, grid: Grid, span: Span, u: Value, heading: Value | None) -> Sample:
        t = grid.position(u)
        taps = linear_taps(t, span.size, heading if self.op.form == "geometry" else None)
        if self.op.combiner() == "sum":
            taps = [(pixel, weight * (1 / grid.total)) for pixel, weight in taps]
        return Sample(grid.count, taps, is_inside(t, span.size))


@geometry_of(MULTISCALE_ALIGN)
class PyramidAlign(Align):
    def level(self, box: Sequence[Value], scalars: Sequence[Value]) -> tuple[Value, Value]:
        """The rule of the Feature Pyramid Network paper, with torchvision's rounding."""
        area = (box[2] - box[0]) * (box[3] - box[1])
        unit = 2.0 ** self.op.option("canonical_level") / self.op.option("canonical_scale")
        side, level = sqrt(area).to(f64) * unit, constant(0)
        for k, scale in enumerate(scalars):
            level = where(side * scale.to(f64) >= 2**-1e-6, k, level)
        return level, area >= 0


@geometry_of(DEFORM_POOL)
class DeformedAlign(Align):
    """Each bin samples as if its box had moved by an offset of its own."""

    per_bin = True

    def scaled(self, box: Sequence[Number], scalar: Value) -> list[Number]:
        """The corners come twice, since a bad offset along either axis spoils the whole bin."""
        return super().scaled(box, scalar) * 2

    def along(self, span: Span, p: Value, u: Value) -> Sample:
        starts, extents = [], []
        for k in (0, 1):
            start = span.extra[k] - 0.5
            extents.append(span.extra[k + 2] - 0.5 - start)
            start = start + self.op.option("gamma") * extents[k] * self.read("offset", k, limit=None)
            starts.append(self.valid_if(abs(plain(start)) <= COORDINATE_LIMIT, start))
        k, near = 1 - span.axis, (constant(-1, span.start.type), span.length)
        grid = Grid.of_bin(starts[k], extents[k], span.bins, p, self.op.option("ratio"), near)
        if grid.count.known is None:  # an invalid bin needs one sample to carry its NaN
            grid = replace(grid, count=where(self.site.valid, grid.count, 1))
        return self.on_grid(grid, span, u, self.op.option("gamma") * extents[k])
