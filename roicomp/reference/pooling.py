"""The ops whose bins are windows of pixels: roi_pool, ps_roi_pool and precise_roi_pool."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from roicomp.reference.taps import Box, Taps, register, round_half_away
from roicomp_dialects.declarations.sampling_ops import POOL, POOL_ANY_SIZE, PRECISE_POOL, PS_POOL

Window = tuple[int, np.ndarray]
"""Along one axis: a bin and its pixels."""


def _windows(box: Box, inclusive: bool) -> Iterator[list[Window]]:
    """Rows, then columns: the windows that are not empty.

    roi_pool includes a box's end pixel. ps_roi_pool does not, and never reads the map's last one either.
    """
    real = box.coordinates.dtype.type
    corners = round_half_away(box.scaled)
    for first, bins, length in zip((1, 0), box.size, box.image.shape[1:]):
        extent = max(corners[first + 2] - corners[first] + inclusive, 1)
        edges = np.arange(bins + 1, dtype=real) * (real(extent) / real(bins))
        limit = length if inclusive else length - 1
        starts = np.maximum(corners[first] + np.floor(edges[:-1]).astype(int), 0)
        ends = np.minimum(corners[first] + np.ceil(edges[1:]).astype(int), limit)
        yield [(p, np.arange(start, end)) for p, (start, end) in enumerate(zip(starts, ends)) if start < end]


@register(POOL, POOL_ANY_SIZE)
def _pool(box: Box) -> Iterator[Taps]:
    channels = len(box.image)
    for (p, y), (q, x) in product(*_windows(box, inclusive=True)):
        window = box.image[:, y[:, None], x].astype(np.float64).reshape(channels, len(y) * len(x))
        row, column = np.divmod(window.argmax(axis=1), len(x))  # the first maximum, or the first NaN
        yield Taps(p, q, y[row], x[column], 1.0, np.arange(channels))


@register(PS_POOL)
def _ps_pool(box: Box) -> Iterator[Taps]:
    for (p, y), (q, x) in product(*_windows(box, inclusive=False)):
        yield Taps(p, q, y[:, None], x, 1 / (len(y) * len(x)))


def _hat_means(
    left: float, size: float, pixels: np.ndarray, speed: float, growth: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each pixel's hat over a bin, and its slope as the bin moves and grows.

    Each side of a hat is linear, so the midpoint rule is exact on the share of the bin that it covers.
    """
    before, at, after = (np.clip(pixels + k - left, 0, size) / size for k in (-1, 0, 1))
    mean, slope = np.zeros((2, len(pixels)))
    for start, end, rise in ((before, at, 1), (at, after, -1)):
        middle = (start + end) / 2
        mean += (end - start) * (1 + rise * (left - pixels + middle * size))
        slope += (end - start) * rise * (speed + middle * growth)
    return mean, slope


def _precise_axes(
    box: Box, direction: np.ndarray
) -> Iterator[list[tuple[int, np.ndarray, np.ndarray, np.ndarray]]]:
    """Rows, then columns: each bin, its pixels, their hats' means over it, and those means' slopes."""
    real = box.coordinates.dtype.type
    speeds = direction * float(box.scalar)
    for first, bins, length in zip((1, 0), box.size, box.image.shape[1:]):
        size = (box.scaled[first + 2] - box.scaled[first]) / real(bins)
        growth = (speeds[first + 2] - speeds[first]) / bins
        origin = max(math.floor(box.scaled[first] + real(0.5)), -1)
        axis = []
        for p in range(bins if size > 0 else 0):
            left = (box.scaled[first] - real(origin)) + real(p) * size
            low, high = origin + math.floor(left), origin + math.ceil(left + size)
            pixels = np.arange(max(low, 0), min(high + 1, length))
            means = _hat_means(float(left), float(size), pixels - origin, speeds[first] + p * growth, growth)
            axis.append((p, pixels, *means))
        yield axis


def _precise_slopes(box: Box, direction: np.ndarray) -> Iterator[Taps]:
    for (p, y, wy, dy), (q, x, wx, dx) in product(*_precise_axes(box, direction)):
        yield Taps(p, q, y[:, None], x, np.outer(dy, wx) + np.outer(wy, dx))


@register(PRECISE_POOL, slopes=_precise_slopes)
def _precise(box: Box) -> Iterator[Taps]:
    for (p, y, wy, _), (q, x, wx, _) in product(*_precise_axes(box, np.zeros(4))):
        yield Taps(p, q, y[:, None], x, np.outer(wy, wx))
