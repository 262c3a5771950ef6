"""paste_masks: each pixel of the image is a bin, which takes one bilinear sample of the mask."""

from collections.abc import Sequence
from functools import reduce

from roicomp.ir.dsl import Value, ceil, clamp, where
from roicomp.lowering.geometries.filters import linear, to_index, zero_padded
from roicomp.lowering.geometry import COORDINATE_LIMIT, Number, Sample, Separable, Span, geometry_of
from roicomp_dialects.declarations.image_ops import PASTE_MASKS


@geometry_of(PASTE_MASKS)
class Paste(Separable):
    def scaled(self, box: Sequence[Number], scalar: Value) -> list[Number]:
        """The mask's box in the image. One that pastes nothing gives way to one beside the image."""
        x1, y1, x2, y2 = corners = [self.read("places", k, limit=None) for k in range(4)]
        usable = reduce(Value.__and__, (abs(k) <= COORDINATE_LIMIT for k in corners), (x2 > x1) & (y2 > y1))
        return [where(usable, corner, beside) for corner, beside in zip(corners, (-2, -2, -1, -1))]

    def window(self, span: Span) -> tuple[Value, Value]:
        """The first of the image's pixels that the mask reaches, and the one after the last."""
        first, stop = ceil(span.start), ceil(span.end)
        if self.op.option("covers") == "box":  # the mask fades out half of its own pixel past the box
            skirt = (span.end - span.start) / span.length * 0.5
            first, stop = (span.start - 0.5 - skirt).floor() + 1, ceil(span.end - 0.5 + skirt)
        first, stop = (to_index(clamp(k, 0, span.bins.to(k.type))) for k in (first, stop))
        return first, stop

    def along(self, span: Span, p: Value, u: Value) -> Sample:
        """Outside the window the taps stay, with no weight, so that a stored plan is a plain table."""
        centre, last = p.to(span.start.type) + 0.5, span.length - 1
        if self.op.option("covers") == "box":
            t = clamp((centre - span.start) / (span.end - span.start) * span.length - 0.5, -1, span.length)
        else:
            t = clamp(centre * (span.length / span.bins.to(centre.type)) - 0.5, 0, last)
        first, stop = self.window(span)
        taps, reached = zero_padded(linear(t), last)[0], (p >= first) & (p < stop)
        return Sample(1, [(to_index(pixel), where(reached, weight, 0)) for pixel, weight in taps])
