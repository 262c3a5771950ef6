"""grid_sample: one sample in each bin, at the point that the grid gives. Each tap off the map is worth 0."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import i32

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, clamp, where
from roicomp.ir.dual import plain
from roicomp.lowering.geometry import COORDINATE_LIMIT, Number, Points, Sample, geometry_of
from roicomp_dialects.declarations.sampling_ops import GRID_SAMPLE

Tap = tuple[Value, Number]
"""Along one axis: a pixel, as a float since that is quicker in vectors, and its weight."""


def to_index(pixel: Value) -> Value:
    """Vectors convert to 32 bits on any machine, and a table then needs only those."""
    return pixel.to(i32).to(INDEX)


def linear(t: Number) -> list[Tap]:
    """Exactly on a pixel, the slope is that of the cell after it, whichever way t moves."""
    low = plain(t).floor()
    return [(low, 1 - (t - low)), (low + 1, t - low)]


def keys_near(d: Number, a: float = -0.75) -> Number:
    """Keys's cubic kernel, at a distance of up to 1."""
    return ((a + 2) * d - (a + 3)) * d * d + 1


def keys_far(d: Number, a: float = -0.75) -> Number:
    """The same, from 1 to 2."""
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a


def cubic(t: Number) -> list[Tap]:
    """Cubic convolution, on the four pixels around t."""
    low = plain(t).floor()
    f = t - low
    weights = keys_far(f + 1), keys_near(f), keys_near(1 - f), keys_far(2 - f)
    return list(zip((low - 1, low, low + 1, low + 2), weights))


def round_half_even(t: Value) -> Value:
    low = t.floor()
    is_odd = (low * 0.5).floor().differs(low * 0.5)
    return where((t - low > 0.5) | ((t - low).equals(0.5) & is_odd), low + 1, low)


def zero_padded(taps: Sequence[Tap], last: Value) -> tuple[list[Tap], Value]:
    """Move each tap that is off [0, last] to the border, with no weight. Also says whether any is on it.

    The border pixel is then one that the sample taps anyway, so no other NaN can reach it.
    """
    moved = [clamp(pixel, 0, last) for pixel, _ in taps]
    padded = [(new, where(new.equals(old), weight, 0)) for new, (old, weight) in zip(moved, taps)]
    return padded, (taps[-1][0] >= 0) & (taps[0][0] <= last)


@dataclass(frozen=True)
class Padding:
    """The paddings other than zeros, along an axis whose pixels run from 0 to `last`."""

    reflects: bool
    aligned: bool
    last: Value

    def fold(self, t: Number) -> Number:
        """Bring t onto the map. As in torch, it has no slope at the two ends."""
        if self.reflects:
            low, span = (0, self.last) if self.aligned else (-0.5, self.last + 1)
            distance = where(plain(t) < low, low - t, t - low)
            period = where(span > 0, span * 2, 1)
            r = distance - (plain(distance) / period).floor() * period
            # The division may round up to a whole number.
            r = where(plain(r) < 0, r + period, r)
            t = where(plain(r) > span, period - r, r) + low
        return where(plain(t) <= 0, 0, where(plain(t) >= self.last, self.last, t))


@geometry_of(GRID_SAMPLE)
class GridSample(Points):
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
            pixel = round_half_even(plain(t))
            return [(clamp(pixel, 0, last), 1.0)], padding != "zeros" or (pixel >= 0) & (pixel <= last)
        taps, inside = zero_padded(cubic(t) if mode == "bicubic" else linear(t), last)
        return taps, padding != "zeros" or inside

    def at(
        self, box: Sequence[Number], sizes: Sequence[Value], bin: Sequence[Value], sample: Sequence[Value]
    ) -> Sample:
        (rows, down), (columns, across) = self.axis(1, sizes[0]), self.axis(0, sizes[1])
        taps = [((to_index(y), to_index(x)), wy * wx) for y, wy in rows for x, wx in columns]
        return Sample((1, 1), taps, down & across)
