"""warp: one sample in each bin, at the point of the image that a projective map takes the bin to."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import f64, i1, i32

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, clamp, constant, maximum, minimum, result_of, where
from roicomp.ir.dual import plain
from roicomp.lowering.geometries.filters import Padding, Tap, cubic, linear, to_index, zero_padded
from roicomp.lowering.geometry import COORDINATE_LIMIT, Number, Points, Sample, geometry_of
from roicomp_dialects import simd
from roicomp_dialects.declarations.image_ops import WARP_AFFINE, WARP_CORNERS, WARP_PERSPECTIVE
from roicomp_dialects.elements import FLOATS
from roicomp_dialects.syntax import element_of

OUT_OF_REACH = -4.0
"""A position whose taps are all off the image, under any filter."""


def _affine_inverse(a: Number, b: Number, c: Number, d: Number, e: Number, f: Number) -> list[Number]:
    determinant = a * e - b * d
    return [entry / determinant for entry in (e, -b, b * f - c * e, -d, a, c * d - a * f)]


def _inverse(matrix: Sequence[Number]) -> list[Number]:
    def cofactor(row: int, column: int) -> Number:
        a, b, c, d = (matrix[(row + i) % 3 * 3 + (column + j) % 3] for i in (1, 2) for j in (1, 2))
        return a * d - b * c

    determinant = sum(matrix[column] * cofactor(0, column) for column in range(3))
    return [cofactor(column, row) / determinant for row in range(3) for column in range(3)]


def _cross(corner: Sequence[Number], after: Sequence[Number], before: Sequence[Number]) -> Number:
    (x, y), (xa, ya), (xb, yb) = corner, after, before
    return (xb - x) * (ya - y) - (xa - x) * (yb - y)


def _from_corners(corners: Sequence[Number], width: Value, height: Value) -> list[Number]:
    """The map that takes (0, 0), (width, 0), (width, height) and (0, height) to four points."""
    (x0, x1, x2, x3), (y0, y1, y2, y3) = corners[::2], corners[1::2]
    skew_x, skew_y = x0 - x1 + x2 - x3, y0 - y1 + y2 - y3
    points = list(zip(corners[::2], corners[1::2]))
    *others, area = (_cross(*[points[(k + step) % 4] for step in (0, 1, 3)]) for k in (3, 0, 1, 2))
    for other in others:  # with three points in a line there is no such map
        area = where(plain(other).equals(0), 0, area)
    g = (skew_x * (y3 - y2) - skew_y * (x3 - x2)) / area
    h = (skew_y * (x1 - x2) - skew_x * (y1 - y2)) / area
    rows = [
        (x1 - x0 + g * x1, x3 - x0 + h * x3, x0),
        (y1 - y0 + g * y1, y3 - y0 + h * y3, y0),
        (g, h, constant(1, f64)),
    ]
    return [entry for across, down, origin in rows for entry in (across / width, down / height, origin)]


@geometry_of(WARP_AFFINE, WARP_PERSPECTIVE, WARP_CORNERS)
class Warp(Points):
    def scaled(self, box: Sequence[Number], scalar: Value) -> list[Number]:
        """The rows of the matrix from the result to the image. As in OpenCV, it is worked out in float64."""
        if self.op.option("inverse"):
            return list(box)
        wide = [number.to(f64) for number in box]
        if self.op.definition is WARP_CORNERS:
            matrix = _from_corners(wide, self.size("Q").to(f64), self.size("P").to(f64))
        else:
            matrix = _affine_inverse(*wide) if self.op.definition is WARP_AFFINE else _inverse(wide)
        return [entry.to(scalar.type) for entry in matrix]

    def magnitudes(self, box: Sequence[Value], height: Value, width: Value) -> list[Value]:
        """A matrix may have any scale, so long as it is finite."""
        return [entry * 0 for entry in box]

    def position(self, matrix: Sequence[Number], bin: Sequence[Value]) -> tuple[list[Number], Value]:
        """The bin's place on the image, as (y, x), and whether that is near at all."""
        p, q = (position.to(i32).to(matrix[0].type) for position in bin)
        x, y, *z = (_dot(matrix[k : k + 3], q, p) for k in range(0, len(matrix), 3))
        position = [y / z[0], x / z[0]] if z else [y, x]
        if not z and self.op.form == "forward":  # the same numbers, but each depends on one axis of the bins
            aligned = plain(matrix[1]).equals(0) & plain(matrix[3]).equals(0)
            aligned = result_of(simd.SpecialOp.make([i1], value=aligned.ssa))
            position = [
                where(aligned, _row_start(matrix[3:], p), y),
                where(aligned, matrix[0] * q + matrix[2], x),
            ]
        near = (abs(plain(position[0])) <= COORDINATE_LIMIT) & (abs(plain(position[1])) <= COORDINATE_LIMIT)
        constant_border = self.op.option("border") == "constant"  # any far point then reads the fill
        return [
            where(plain(t) > OUT_OF_REACH if constant_border else near, t, OUT_OF_REACH) for t in position
        ], near

    def taps(self, t: Number) -> list[Tap]:
        """Along one axis, before the border applies."""
        if self.op.option("filter") == "nearest":
            whole = 1.5 * 2.0 ** (52 if t.type == f64 else 23)  # a sum this large is rounded, halves to even
            return [(plain(t) + whole - whole, constant(1, t.type))]
        return linear(t) if self.op.option("filter") == "bilinear" else cubic(t)

    def axis(self, t: Number, size: Value, near: Value) -> tuple[list[Tap], Any]:
        """The taps along one axis, as indices, and whether any is on the image."""
        last, border = size.to(t.type) - 1, self.op.option("border")
        if border != "constant":
            fold = Padding(border == "reflect", False, last).fold
            return [(to_index(fold(pixel)), weight) for pixel, weight in self.taps(t)], near
        has_no_nans = element_of(self.op.maps[0]) not in FLOATS
        if has_no_nans and self.op.option("filter") == "bilinear" and self.op.form == "forward":
            return _adjacent_taps(t, size), True
        taps, inside = zero_padded(self.taps(t), last)
        return [(to_index(pixel), weight) for pixel, weight in taps], inside

    def at(
        self, box: Sequence[Number], sizes: Sequence[Value], bin: Sequence[Value], sample: Sequence[Value]
    ) -> Sample:
        position, near = self.position(box, bin)
        (rows, down), (columns, across) = (self.axis(t, size, near) for t, size in zip(position, sizes))
        return Sample((1, 1), [((y, x), wy * wx) for y, wy in rows for x, wx in columns], down & across)

    def columns(self, matrix: Sequence[Value], sizes: Sequence[Value], rows: Sequence[Value]) -> list[Value]:
        """For an affine map and a first and last row, a range of columns that holds all that reach the image.

        Rounding moves its ends by less than one bin, since a row has at most 2^20.
        """
        length = self.size("Q").to(matrix[0].type)
        first, last = constant(0, length.type), length
        for row, size in zip((matrix[3:], matrix[:3]), sizes):
            starts = [_row_start(row, p.to(i32).to(length.type)) for p in rows]
            # Each edge lies so far out that a bin exactly on it, whose crossing may be NaN, is off the image.
            edges = OUT_OF_REACH - maximum(*starts), size.to(length.type) - OUT_OF_REACH - minimum(*starts)
            a, b = (edge / row[0] for edge in edges)
            first, last = maximum(first, minimum(a, b)), minimum(last, maximum(a, b))
        return [to_index(minimum(first, length)) - 1, to_index(maximum(last, 0)) + 2]

    def coverage(self, box: Sequence[Value], sizes: Sequence[Value], bin: Sequence[Value]) -> Value:
        """The share of a bin's weight that is on the image, which is exactly 1 if all of it is."""
        position, near = self.position(box, bin)
        share = where(near, constant(1, box[0].type), 0)
        for t, size in zip(position if self.op.option("border") == "constant" else (), sizes):
            taps, last = self.taps(t), size.to(share.type) - 1
            whole = (taps[0][0] >= 0) & (taps[-1][0] <= last)
            share = share * where(whole, 1, sum(weight for _, weight in zero_padded(taps, last)[0]))
        return share


def _adjacent_taps(t: Value, size: Value) -> list[Tap]:
    """Bilinear taps, zero-padded, whose pixels are always one step apart, so that one address serves both.

    At a border they take in a pixel that the sample does not reach, with no weight. That must not be NaN.
    """
    step = minimum(size - 1, 1)
    whole = clamp(t, 0, (size - 1 - step).to(t.type)).to(i32)
    first, d, reach = whole.to(INDEX), t - whole.to(t.type), where(step > 0, constant(2, t.type), -math.inf)
    return [(first, maximum(1 - abs(d), 0)), (first + step, maximum(minimum(d, reach - d), 0))]


def _dot(row: Sequence[Number], q: Value, p: Value) -> Number:
    return row[0] * q + _row_start(row, p)


def _row_start(row: Sequence[Number], p: Value) -> Number:
    return row[1] * p + row[2]
