"""The ops whose bins are windows of pixels: roi_pool, ps_roi_pool and precise_roi_pool."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from roicomp.reference.boxes import Box, Taps, register, round_half_away
from roicomp_dialects.roi.box_ops import PoolOp, PrecisePoolOp, PsPoolOp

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


@register(PoolOp)
def _pool(box: Box) -> Iterator[Taps]:
    channels = len(box.image)
    for (p, y), (q, x) in product(*_windows(box, inclusive=True)):
        window = box.image[:, y[:, None], x].astype(np.float64).reshape(channels, len(y) * len(x))
        row, column = np.divmod(window.argmax(axis=1), len(x))  # the first maximum, or the first NaN
        yield Taps(p, q, y[row], x[column], 1.0, np.arange(channels))


@register(PsPoolOp)
def _ps_pool(box: Box) -> Iterator[Taps]:
    for (p, y), (q, x) in product(*_windows(box, inclusive=False)):
        yield Taps(p, q, y[:, None], x, 1 / (len(y) * len(x)))


def _hat(t: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(t), 0)


def _hat_integral(t: np.ndarray) -> np.ndarray:
    return np.where(t < 0, _hat(t) ** 2 / 2, 1 - _hat(t) ** 2 / 2)


def _precise_axes(
    box: Box, direction: np.ndarray
) -> Iterator[list[tuple[int, np.ndarray, np.ndarray, np.ndarray]]]:
    """Rows, then columns: each bin, its pixels, their hats' means over it, and those means' slopes."""
    real = box.coordinates.dtype.type
    speeds = direction * float(box.scalar)
    for first, bins, length in zip((1, 0), box.size, box.image.shape[1:]):
        size = (box.scaled[first + 2] - box.scaled[first]) / real(bins)
        growth = (speeds[first + 2] - speeds[first]) / bins
        axis = []
        for p in range(bins if size > 0 else 0):
            left = box.scaled[first] + real(p) * size
            right = left + size
            pixels = np.arange(max(int(np.floor(left)), 0), min(int(np.ceil(right)) + 1, length))
            to_left, to_right = float(left) - pixels, float(right) - pixels
            mean = (_hat_integral(to_right) - _hat_integral(to_left)) / size
            speed = speeds[first] + p * growth
            slope = (_hat(to_right) * (speed + growth) - _hat(to_left) * speed - mean * growth) / size
            axis.append((p, pixels, mean, slope))
        yield axis


def _precise_slopes(box: Box, direction: np.ndarray) -> Iterator[Taps]:
    for (p, y, wy, dy), (q, x, wx, dx) in product(*_precise_axes(box, direction)):
        yield Taps(p, q, y[:, None], x, np.outer(dy, wx) + np.outer(wy, dx))


@register(PrecisePoolOp, slopes=_precise_slopes)
def _precise(box: Box) -> Iterator[Taps]:
    for (p, y, wy, _), (q, x, wx, _) in product(*_precise_axes(box, np.zeros(4))):
        yield Taps(p, q, y[:, None], x, np.outer(wy, wx))
