"""Rotated RoIAlign: RoIAlign's grid in the box's own frame, turned about its centre."""

from collections.abc import Sequence

from roicomp.ir.dsl import Value, maximum
from roicomp.ir.dual import plain
from roicomp.ir.elementary import sin_cos
from roicomp.lowering.geometries.align import Grid, is_inside, linear_taps
from roicomp.lowering.geometry import Number, Points, Sample, geometry_of
from roicomp_dialects.declarations.sampling_ops import ALIGN_ROTATED


@geometry_of(ALIGN_ROTATED)
class Rotated(Points):
    def scaled(self, box: Sequence[Number], scalar: Value) -> list[Number]:
        return [*super().scaled(box[:4], scalar), box[4]]

    def at(
        self, box: Sequence[Number], sizes: Sequence[Value], bin: Sequence[Value], sample: Sequence[Value]
    ) -> Sample:
        cx, cy, width, height, angle = box
        if self.op.option("aligned"):
            cx, cy = cx - 0.5, cy - 0.5
        else:
            width, height = maximum(width, 1), maximum(height, 1)
        sin, cos = sin_cos(-angle if self.op.option("clockwise") else angle)
        half_y, half_x = (size.to(cx.type) * 0.5 + 1 for size in sizes)

        def grid(axis: int, extent: Number, dx: Value, dy: Value) -> Grid:
            """Along the unit vector (dx, dy). Only samples within the map's shadow on it can be inside."""
            middle = (half_x - 1.5 - plain(cx)) * dx + (half_y - 1.5 - plain(cy)) * dy
            reach = half_x * abs(dx) + half_y * abs(dy)
            bins, ratio = self.op.option("size")[axis], self.op.option("ratio")
            return Grid.of_bin(
                extent * -0.5, extent, bins, bin[axis], ratio, (middle - reach, middle + reach)
            )

        down, across = grid(0, height, plain(sin), plain(cos)), grid(1, width, plain(cos), -plain(sin))
        v, u = down.position(sample[0]), across.position(sample[1])
        y, x = v * cos - u * sin + cy, u * cos + v * sin + cx
        share = 1 / (down.total * across.total)
        taps = [
            ((row, column), wy * share * wx)
            for row, wy in linear_taps(y, sizes[0])
            for column, wx in linear_taps(x, sizes[1])
        ]
        return Sample((down.count, across.count), taps, is_inside(y, sizes[0]) & is_inside(x, sizes[1]))
