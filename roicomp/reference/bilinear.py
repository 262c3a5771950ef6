"""Interpolation at points: the four corners' weights, and their slopes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from roicomp.reference.taps import Box, Taps

AxisTaps = list[tuple[np.ndarray, np.ndarray]]
"""Along one axis, for an array of coordinates: (pixel, weight) for each of their taps."""


class SamplePoints(NamedTuple):
    """Samples at (y, x), each adding `scale` times its value to bin (p, q). The fields broadcast together."""

    p: np.ndarray
    q: np.ndarray
    y: np.ndarray
    x: np.ndarray
    dy: np.ndarray
    dx: np.ndarray
    """How fast the samples move as the box does."""
    scale: Any = 1.0

    def where(self, mask: np.ndarray) -> "SamplePoints":
        return SamplePoints(*(np.broadcast_to(field, mask.shape)[mask] for field in self))


def inside(t: np.ndarray, length: int) -> np.ndarray:
    return (t >= -1) & (t <= length) & (length > 0)


def neighbours(t: np.ndarray, length: int) -> AxisTaps:
    """The pixel at or before `t`, and the next. Past a border pixel, that pixel has all the weight."""
    t = np.clip(t, 0, length - 1)
    low, fraction = np.floor(t).astype(int), t - np.floor(t)
    return [(low, 1 - fraction), (np.minimum(low + 1, length - 1), fraction)]


def floor_and_ceiling(t: np.ndarray, length: int) -> AxisTaps:
    """Like `neighbours`, but a sample exactly on a pixel does not touch the next."""
    low, (_, fraction) = neighbours(t, length)
    return [low, (np.ceil(t).astype(int), fraction)]


def _axis_slopes(t: np.ndarray, speed: np.ndarray, length: int) -> AxisTaps:
    """The derivative of `neighbours` on the side that the sample moves to."""
    low = np.where(speed < 0, np.ceil(t) - 1, np.floor(t)).astype(int)
    slope = np.where((low >= 0) & (low < length - 1), speed, 0)
    return [(np.clip(low, 0, length - 1), -slope), (np.clip(low + 1, 0, length - 1), slope)]


def _corners(points: SamplePoints, rows: AxisTaps, columns: AxisTaps) -> Iterator[Taps]:
    for (y, y_weight), (x, x_weight) in product(rows, columns):
        yield Taps(points.p, points.q, y, x, (y_weight * x_weight).astype(np.float64) * points.scale)


def interpolate(
    box: Box, blocks: Iterable[SamplePoints], axis_taps: Callable[[np.ndarray, int], AxisTaps] = neighbours
) -> Iterator[Taps]:
    _, height, width = box.image.shape
    for points in blocks:
        yield from _corners(points, axis_taps(points.y, height), axis_taps(points.x, width))


def differentiate(box: Box, blocks: Iterable[SamplePoints]) -> Iterator[Taps]:
    """The derivative of `interpolate` as the points move: the product rule over the two axes."""
    _, height, width = box.image.shape
    for points in blocks:
        yield from _corners(points, _axis_slopes(points.y, points.dy, height), neighbours(points.x, width))
        yield from _corners(points, neighbours(points.y, height), _axis_slopes(points.x, points.dx, width))
