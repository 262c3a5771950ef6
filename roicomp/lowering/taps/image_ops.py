"""What the ops on images add to a plain gather: a fill for each channel, integer results, and a window."""

from collections.abc import Callable
from functools import partial
from typing import Any

from xdsl.dialects.builtin import f32, i32
from xdsl.ir import Attribute, SSAValue

from roicomp.ir.dsl import Value, bitcast, branch, constant, minimum, muladd, where
from roicomp.ir.tensors import Tensor, generate
from roicomp.lowering.geometries.paste import Paste
from roicomp.lowering.geometries.resize import ResizedCrop
from roicomp.lowering.geometries.warp import Warp
from roicomp.lowering.taps.sampling_ops import SamplingLowering
from roicomp_dialects.declarations.image_ops import WARP_AFFINE
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS
from roicomp_dialects.elements import FLOATS, UINT8

BLOCK = 16
"""The side of a square of bins that a warp may skip. It is whole vectors on every target."""


def _saturated(value: Value, element: Any) -> Value:
    """Within the range of an unsigned type. NaN gives 0."""
    return minimum(where(value > 0, value, 0), 2**element.bitwidth - 1)


def _rounded(value: Value, element: Attribute) -> Value:
    """With halves to even: a float32 from 2^23 up has no fraction, and its low bits are the integer."""
    return bitcast(value.to(f32) + 2.0**23, i32).to(element)


class _FilledLowering(SamplingLowering):
    """A bin's weights add up to 1, and the share of them that is off the image goes to the fill."""

    def coverage(self, r: Value, p: Value, q: Value) -> Value:
        raise NotImplementedError

    def sample(self, plans: list[SSAValue], *at: Value) -> list[Value]:
        """What the image gives to a bin, and the share of the bin that it covers if there is a fill."""
        (value,), (r, _, p, q) = self.gather(plans, at, constant(0, self.float)), at
        return [value, self.coverage(r, p, q)] if self.op.option("filled") else [value]

    def element(self, plans: list[SSAValue], *at: Value) -> list[Value]:
        (r, c, _, _), element, (value, *covered) = at, self.op.pooled_element(), self.sample(plans, *at)
        if covered:
            missing = 1 - covered[0]
            filled = muladd(missing, self.operands["fill"][c].to(self.float), value)
            value = where(missing.equals(0), value, filled)  # the fill may be NaN
        if element in FLOATS:  # a bad box covers nothing, so it is all fill; floats can add its NaN
            return [(value + self.fill(r)).to(element)]
        # A mean of pixels stays in their range, to within far less than half a level.
        is_mean = self.op.option("filter") != "bicubic" and not self.op.option("filled")
        in_range = is_mean and self.maps[0].element == element == UINT8
        return [_rounded(value if in_range else _saturated(value, element), element)]


class _CropLowering(_FilledLowering):
    geometry: ResizedCrop

    def forward(self) -> list[Tensor]:
        def along(axis: int) -> Tensor:
            def share(r: Value, p: Value) -> Value:
                return self.geometry.coverage(self.span(self.box({"K": r}), axis), p)

            return generate("coverage", [self.count, self.sizes[2 + axis]], share)

        self.shares = [along(0), along(1)] if self.op.option("filled") else []
        return super().forward()

    def coverage(self, r: Value, p: Value, q: Value) -> Value:
        return self.shares[0][r, p] * self.shares[1][r, q]


class _WarpLowering(_FilledLowering):
    geometry: Warp

    def lower(self) -> list[Tensor]:
        if self.op.form == "geometry" and self.op.option("filled"):
            # What one tap gains in weight the fill may lose, so the slopes apply to their difference.
            (image,), fill = self.maps, self.operands["fill"]

            def difference(*at: Value) -> Value:
                level = fill[at[1]].to(self.float)
                return image[at].to(self.float) - where((level * 0).equals(0), level, 0)

            self.maps = [generate("unfilled", image.sizes, difference)]
        return super().lower()

    def sample(self, plans: list[SSAValue], *at: Value) -> list[Value]:
        """Bins far off the image, as in a letterbox, are skipped in blocks."""
        sample = partial(super().sample, plans, *at)
        plain = self.op.definition is WARP_AFFINE and self.op.option("border") == "constant"
        if not (plain and self.sizes[1].known in range(FEW_CHANNELS + 1)):
            return sample()
        (r, _, p, q), zeros = at, [constant(0, self.float)] * (1 + self.op.option("filled"))
        box, top = self.box({"K": r}), p // BLOCK * BLOCK
        first, stop = self.geometry.columns(box.coordinates, box.sizes, (top, top + BLOCK - 1))
        return branch((q >= first & -BLOCK) & (q < (stop + BLOCK - 1) & -BLOCK), sample, lambda: zeros)

    def coverage(self, r: Value, p: Value, q: Value) -> Value:
        box = self.box({"K": r})
        return where(box.live, self.geometry.coverage(box.coordinates, box.sizes, (p, q)), 0)


class _PasteLowering(SamplingLowering):
    geometry: Paste

    def element(self, plans: list[SSAValue], *at: Value) -> list[Value]:
        element, box = self.op.pooled_element(), self.box({"K": at[0]})
        windows = [self.geometry.window(self.span(box, axis)) for axis in (0, 1)]

        def within(axis: int, inside: Callable[[], list[Value]]) -> list[Value]:
            first, stop = windows[axis]
            reached = (at[2 + axis] >= first) & (at[2 + axis] < stop)
            return branch(reached, inside, lambda: [constant(0, element)])

        def sample() -> list[Value]:
            (value,) = self.gather(plans, at, constant(0, self.float))
            if self.op.option("thresholded"):
                threshold = self.operands["threshold"][()].to(self.float)
                value = value >= threshold if self.op.option("covers") == "box" else value > threshold
            return [value.to(element)]

        return within(0, lambda: within(1, sample))


LOWERINGS: dict[type | None, type[SamplingLowering]] = {
    ResizedCrop: _CropLowering,
    Warp: _WarpLowering,
    Paste: _PasteLowering,
}
"""By geometry."""
