"""Deformable attention: a head's weighted points, each on its own level of a map that is one long row."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from xdsl.dialects.builtin import f64

from roicomp.ir.dsl import Value, clamp, constant, require, where
from roicomp.ir.dual import plain
from roicomp.lowering.geometries.filters import Tap, linear, to_index, zero_padded
from roicomp.lowering.geometry import COORDINATE_LIMIT, Number, Points, Sample, geometry_of
from roicomp_dialects.declarations.sampling_ops import DEFORMABLE_ATTENTION


@geometry_of(DEFORMABLE_ATTENTION)
class DeformableAttention(Points):
    def levels(self, length: Value) -> tuple[list[list[Value]], Value, Value]:
        """Each level's height and width, their total area, and whether they make up a row of this length."""
        count = len(self.op.option("num_points"))
        shapes = [[self.read("spatial_shapes", k, axis, limit=None) for axis in (0, 1)] for k in range(count)]
        area = sum((height.to(f64) * width.to(f64) for height, width in shapes), constant(0, f64))
        fits = area.equals(length.to(f64))
        for side in (side for shape in shapes for side in shape):
            fits = fits & (side >= 1) & side.floor().equals(side)
        return shapes, area, fits

    def check(self, sizes: Sequence[Value]) -> None:
        _, area, fits = self.levels(sizes[1])
        message = (
            "spatial_shapes must be 1 or more, with areas that add up to the value's length, {0}; "
            "they add up to {1}"
        )
        require(fits, message, sizes[1], area)

    def repeats(self) -> int:
        """A pixel lies on one level, and a point's taps are on different pixels."""
        return max(self.op.option("num_points"))

    def level_of(self, point: Value, length: Value) -> list[Value]:
        """The first pixel, height and width of a point's level."""
        shapes, _, fits = self.levels(length)
        start = constant(0, self.site.float)
        level: list[Value] = []
        for first, (height, width) in zip(accumulate(self.op.option("num_points"), initial=0), shapes):
            own = [start, height, width]
            level = [where(point >= first, new, old) for new, old in zip(own, level)] if level else own
            start = start + height * width
        # A GPU cannot raise, so there shapes that do not fit give NaN.
        return [self.valid_if(fits, level[0]), where(fits, level[1], 1), where(fits, level[2], 1)]

    def axis(self, column: int, length: Value) -> tuple[list[Tap], Any]:
        t = self.read("sampling_locations", column, limit=None) * length
        if self.op.option("method") == "discrete":
            t = plain(t) + 0.5
            return [(clamp(self.valid_if(abs(t) <= COORDINATE_LIMIT, t), 0, length - 1).floor(), 1.0)], True
        t = t - 0.5
        return zero_padded(linear(self.valid_if(abs(plain(t)) < math.inf, t)), length - 1)

    def at(
        self, box: Sequence[Number], sizes: Sequence[Value], bin: Sequence[Value], sample: Sequence[Value]
    ) -> Sample:
        start, height, width = self.level_of(sample[1], sizes[1])
        (rows, down), (columns, across) = self.axis(1, height), self.axis(0, width)
        attention = self.read("attention_weights", limit=None)
        rows = [(y * width + start, attention * weight) for y, weight in rows]
        taps = [((0, to_index(row + x)), wy * wx) for row, wy in rows for x, wx in columns]
        return Sample((1, self.size("S")), taps, down & across)
