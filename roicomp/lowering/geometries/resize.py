"""resized_crop: each bin weighs a run of pixels along each axis, as Pillow or OpenCV would in the crop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import f32, f64, i1

from roicomp.ir.dsl import Value, ceil, choose, clamp, constant, fori_loop, maximum, minimum, where
from roicomp.lowering.geometries.filters import cubic, keys_far, keys_near, linear, to_index
from roicomp.lowering.geometry import Number, Sample, Separable, Span, geometry_of
from roicomp_dialects.declarations.base import resolve
from roicomp_dialects.declarations.image_ops import RESIZED_CROP
from roicomp_dialects.roi.box_ops import BoxOp

SUPPORT = {"area": 0.5, "bilinear": 1, "bicubic": 2}
"""How far each filter reaches on either side: in pixels, or in bins where those are larger."""


@dataclass(frozen=True)
class Crop:
    """A box along one axis. It touches `length` pixels from `origin`, and `start` counts from there."""

    origin: Value
    length: Value
    start: Value
    extent: Value
    bins: Value


@dataclass(frozen=True)
class Run:
    """The pixels of a crop that one bin taps: `count` of them from `first`, as floats."""

    first: Value
    count: Value
    weight: Callable[[Value], Value]
    """Of a pixel, before any normalisation."""


def _pillow(filter: str, crop: Crop, p: Value) -> Run:
    scale = crop.extent / crop.bins
    centre, stretch = crop.start + (p + 0.5) * scale, maximum(scale, 1)
    if filter == "nearest":
        return _single(centre.floor())

    def weight(pixel: Value) -> Value:
        d = (pixel - centre + 0.5) * (1 / stretch)
        if filter == "area":
            return where((d > -0.5) & (d <= 0.5), constant(1, d.type), 0)
        d = abs(d)
        if filter == "bilinear":
            return maximum(1 - d, 0)
        return where(d < 1, keys_near(d, -0.5), where(d < 2, keys_far(d, -0.5), 0))

    first = maximum((centre - SUPPORT[filter] * stretch + 0.5).floor(), 0)
    return Run(
        first, minimum((centre + SUPPORT[filter] * stretch + 0.5).floor(), crop.length) - first, weight
    )


def _opencv(filter: str, crop: Crop, p: Value) -> Run:
    if filter == "nearest":
        return _single((crop.start + p * (1 / (crop.bins / crop.extent))).floor())
    t = crop.start + (p + 0.5) * (crop.extent / crop.bins) - 0.5
    taps = linear(t) if filter == "bilinear" else cubic(t)
    first = taps[0][0]
    return Run(first, constant(len(taps), t.type), lambda pixel: choose(pixel - first, [w for _, w in taps]))


def _opencv_area(crop: Crop, p: Value, shrinks: Value) -> Run:
    """Pixels weigh their overlap with the bin. If either axis grows, OpenCV takes just two along both."""
    zoom = crop.bins / crop.extent
    low, high = crop.start + p * (1 / zoom), crop.start + (p + 1) * (1 / zoom)
    first = low.floor()
    second = maximum((p + 1 - (first + 1 - crop.start) * zoom).to(f32), 0).to(low.type)
    second = second - second.floor()

    def weight(pixel: Value) -> Value:
        overlap = minimum(pixel + 1, high) - maximum(pixel, low)
        return where(shrinks, overlap, where(pixel > first, second, 1 - second))

    return Run(first, minimum(where(shrinks, ceil(high), first + 2), crop.length) - first, weight)


def _single(pixel: Value) -> Run:
    return Run(pixel, constant(1, pixel.type), lambda _: constant(1, pixel.type))


def _total(run: Run, first: Value, count: Value) -> Value:
    def add(k: Value, total: Value) -> list[Value]:
        return [total + run.weight(first + k.to(first.type))]

    return fori_loop("b_w", "reduce", to_index(count), [constant(0, first.type)], add)[0]


@geometry_of(RESIZED_CROP)
class ResizedCrop(Separable):
    def __init__(self, op: BoxOp):
        super().__init__(op)
        self.taps = resolve(op.definition.samples, op.options)
        """Along one axis, unless the filter widens with the bins."""
        self.overlap = int(2 * SUPPORT.get(op.option("filter"), 0.5))

    def scaled(self, box: Sequence[Number], scalar: Value) -> list[Number]:
        """The corners, then the same again, so that each axis can see the other."""
        x, y, a, b = box
        if self.op.option("box_format") == "cxcywh":
            return [x - a / 2, y - b / 2, x + a / 2, y + b / 2] * 2
        return ([x, y, a, b] if self.op.option("box_format") == "xyxy" else [x, y, x + a, y + b]) * 2

    def run(self, span: Span, p: Value) -> tuple[Crop, Run, Value]:
        """Also says whether the box has any area."""
        filter = self.op.option("filter")
        # These two filters jump at a tie, so only the peers' own float64 picks the same pixels.
        real = f64 if filter in ("nearest", "area") else span.start.type
        x1, y1, x2, y2 = (corner.to(real) for corner in span.extra)
        has_area = (x2 > x1) & (y2 > y1)
        start, end = (x1, x2) if span.axis else (y1, y2)
        end, origin = where(has_area, end, start + 1), start.floor()
        crop = Crop(origin, ceil(end) - origin, start - origin, end - start, span.bins.to(real))
        if self.op.option("antialias"):
            return crop, _pillow(filter, crop, p.to(real)), has_area
        if filter != "area":
            return crop, _opencv(filter, crop, p.to(real)), has_area
        shrinks = (y2 - y1 >= self.size("P").to(real)) & (x2 - x1 >= self.size("Q").to(real))
        return crop, _opencv_area(crop, p.to(real), shrinks), has_area

    def along(self, span: Span, p: Value, u: Value) -> Sample:
        crop, run, has_area = self.run(span, p)
        real = run.first.type
        last = span.size.to(real) - 1
        if self.taps:  # the crop's border repeats
            pixel = crop.origin + clamp(run.first + u.to(real), 0, crop.length - 1)
            weight = run.weight(run.first + u.to(real)).to(span.start.type)
            inside = has_area & (pixel >= 0) & (pixel <= last)
            return Sample(self.taps, [(to_index(clamp(pixel, 0, last)), weight)], inside)
        first, count, scale = self.on_image(span, p)
        weight = (run.weight(first + u.to(real)) * scale).to(span.start.type)
        pixel = clamp(crop.origin + first + u.to(real), 0, last)
        return Sample(to_index(count), [(to_index(pixel), weight)], constant(True, i1))

    def on_image(self, span: Span, p: Value) -> tuple[Value, Value, Value]:
        """The first pixel and the count of a run's part on the image, and what normalises the run."""
        crop, run, has_area = self.run(span, p)
        first = maximum(run.first, -crop.origin)
        stop = minimum(run.first + run.count, span.size.to(first.type) - crop.origin)
        count = where(has_area, maximum(stop - first, 0), 0)
        total = _total(run, run.first, where(count > 0, run.count, 0))
        return first, count, where(total.differs(0), 1 / total, 1)

    def coverage(self, span: Span, p: Value) -> Value:
        """The share of a bin's weight that is on the image, which is exactly 1 if all of it is."""
        if self.taps:
            total, whole = constant(0, span.start.type), constant(True, i1)
            for sample in (self.along(span, p, constant(u)) for u in range(self.taps)):
                assert isinstance(sample.inside, Value)
                total, whole = total + where(sample.inside, sample.taps[0][1], 0), whole & sample.inside
            return where(whole, 1, total)
        (_, run, _), (first, count, scale) = self.run(span, p), self.on_image(span, p)
        whole = (count > 0) & count.equals(run.count)
        return where(whole, 1, _total(run, first, where(whole, 0, count)) * scale).to(span.start.type)
