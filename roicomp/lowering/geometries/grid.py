"""grid_sample: one sample in each bin, at the point that the grid gives. Each tap off the map is worth 0."""

import math
from collections.abc import Sequence
from typing import Any

from roicomp.ir.dsl import Value, maximum, minimum
from roicomp.ir.dual import plain
from roicomp.ir.elementary import round_unsigned
from roicomp.lowering.geometries.filters import (
    Padding,
    Tap,
    cubic,
    linear,
    to_index,
    zero_padded,
)
from roicomp.lowering.geometry import COORDINATE_LIMIT, Number, Points, Sample, geometry_of
from roicomp_dialects.declarations.sampling_ops import GRID_SAMPLE


@geometry_of(GRID_SAMPLE)
class GridSample(Points):
    def repeats(self) -> int | None:
        folds_taps = self.op.option("mode") == "bicubic" and self.op.option("padding_mode") != "zeros"
        return None if folds_taps else 1

    def axis(self, column: int, size: Value) -> tuple[list[Tap], Any]:
        """The taps along one axis, and whether any is on the map."""
        mode, padding, aligned = map(self.op.option, ("mode", "padding_mode", "align_corners"))
        g = self.read("grid", column, limit=None)
        length = size.to(g.type)
        last = length - 1
        t = (g + 1) * (last * 0.5) if aligned else (g + 1) * (length * 0.5) - 0.5
        magnitude = abs(plain(t))
        t = self.valid_if(magnitude < math.inf if padding == "zeros" else magnitude <= COORDINATE_LIMIT, t)
        fold = Padding(padding == "reflection", aligned, last).fold
        if mode == "bicubic" and padding != "zeros":
            return [(fold(pixel), weight) for pixel, weight in cubic(t)], True
        t = t if padding == "zeros" else fold(t)
        if mode == "nearest":
            pixel = round_unsigned(maximum(plain(t), 0))
            return [(minimum(pixel, last), 1.0)], padding != "zeros" or (plain(t) >= -0.5) & (pixel <= last)
        taps, inside = zero_padded(cubic(t) if mode == "bicubic" else linear(t), last)
        return taps, padding != "zeros" or inside

    def at(
        self, box: Sequence[Number], sizes: Sequence[Value], bin: Sequence[Value], sample: Sequence[Value]
    ) -> Sample:
        (rows, down), (columns, across) = self.axis(1, sizes[0]), self.axis(0, sizes[1])
        taps = [((to_index(y), to_index(x)), wy * wx) for y, wy in rows for x, wx in columns]
        return Sample((1, 1), taps, down & across)
