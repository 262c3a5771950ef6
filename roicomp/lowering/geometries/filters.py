"""What geometries share: interpolation filters along one axis, rounding to a pixel, and borders."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i32

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, clamp, where
from roicomp.ir.dual import plain
from roicomp.lowering.geometry import Number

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


def round_half_away(t: Value) -> Value:
    # floor(|t| + 0.5) would round the float just below 0.5 upwards.
    low = abs(t).floor()
    rounded = where(abs(t) - low >= 0.5, low + 1, low)
    return where(t < 0, -rounded, rounded)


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
