"""crop_and_resize: one sample in each bin, from the box's first corner to its second, both included."""

from collections.abc import Sequence
from functools import reduce

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, ceil, clamp, index, maximum, require, where
from roicomp.ir.dual import plain
from roicomp.lowering.geometries.filters import round_half_away
from roicomp.lowering.geometry import Number, Sample, Separable, Span, geometry_of
from roicomp_dialects.declarations.sampling_ops import CROP_AND_RESIZE, CROP_ANY_SIZE, PIXEL_BOXES
from roicomp_dialects.elements import FLOATS
from roicomp_dialects.syntax import element_of


@geometry_of(CROP_AND_RESIZE, CROP_ANY_SIZE)
class Crop(Separable):
    def scaled(self, box: Sequence[Number], scalar: Value) -> list[Number]:
        return list(box)

    def magnitudes(self, box: Sequence[Value], height: Value, width: Value) -> list[Value]:
        return [*box, *(c * (size - 1).to(c.type) for c, size in zip(box, (width, height) * 2))]

    def check_box(self, box: Sequence[Value]) -> None:
        if self.op.boxes and element_of(self.op.boxes) not in FLOATS:
            require(reduce(maximum, box) <= 2, PIXEL_BOXES)

    def fill(self, scalar: Value) -> Value:
        return scalar

    def along(self, span: Span, p: Value, u: Value) -> Sample:
        last = (span.size - 1).to(span.start.type)
        steps = index(span.bins) - 1
        t = span.start * last + p.to(last.type) * ((span.end - span.start) * last / steps.to(last.type))
        t = where(p.equals(steps), span.end * last, t)  # rounding must not push the last sample off the map
        t = where(steps.equals(0), 0.5 * (span.start + span.end) * last, t)
        inside = (plain(t) >= 0) & (plain(t) <= last)
        t = clamp(t, 0, last)
        if self.op.option("method") == "nearest":
            return Sample(1, [(round_half_away(t).to(INDEX), None)], inside)
        low = t.floor()
        return Sample(1, [(low.to(INDEX), 1 - (t - low)), (ceil(t).to(INDEX), t - low)], inside)
