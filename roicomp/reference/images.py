"""Crops, warps and pasted masks. Positions are float64 unless a comment says why not."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from roicomp.reference.taps import Box, Taps, register
from roicomp.reference.values import convert
from roicomp_dialects.declarations import image_ops
from roicomp_dialects.limits import MAX_COORDINATE

STEP = 2.0**-26
"""Of the finite differences for a warp's gradient."""

AxisTaps = tuple[np.ndarray, np.ndarray]
"""Pixels along one axis, which may be off the image, and their weights."""


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    d = np.abs(distance)
    near, far = np.polyval([a + 2, -a - 3, 0, 1], d), a * np.polyval([1, -5, 8, -4], d)
    return np.where(d < 1, near, np.where(d < 2, far, 0))


def _hat(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(distance), 0)


def _interpolate(t: np.ndarray, filter: str, nudge: float = 0) -> AxisTaps:
    """OpenCV's taps around positions t, along a new first axis. A `nudge` moves t for the weights alone."""
    if filter == "nearest":
        return np.rint(t)[None].astype(int), np.ones((1, *np.shape(t)))
    pixels = np.add.outer([0, 1] if filter == "bilinear" else [-1, 0, 1, 2], np.floor(t).astype(int))
    return pixels, _hat(pixels - t - nudge) if filter == "bilinear" else _cubic(pixels - t - nudge, -0.75)


def _separable(rows: list[AxisTaps], columns: list[AxisTaps], box: Box) -> Iterator[Taps]:
    """The product of each bin row's and bin column's taps, without those off the image."""
    _, height, width = box.image.shape
    q = np.repeat(np.arange(len(columns)), [len(pixels) for pixels, _ in columns])
    x, wx = (np.concatenate([np.zeros(0, int), *(taps[k] for taps in columns)]) for k in (0, 1))
    q, x, wx = (each[(x >= 0) & (x < width)] for each in (q, x, wx))
    for p, (y, wy) in enumerate(rows):
        on = (y >= 0) & (y < height)
        yield Taps(p, q, y[on, None], x, wy[on, None] * wx)


def _coverage(pixels: np.ndarray, weights: np.ndarray, length: int) -> np.ndarray:
    """The share of a bin's weight that is on the image."""
    on = (pixels >= 0) & (pixels < length)
    return np.where(on.all(axis=0) & (len(pixels) > 0), 1, (weights * on).sum(axis=0))


def _fill(box: Box) -> np.ndarray:
    return box.operands["fill"][:, None, None].astype(np.float64) if box.op.option("filled") else np.zeros(1)


def _filled(box: Box, coverage: np.ndarray) -> np.ndarray:
    return np.where(coverage == 1, 0, (1 - coverage) * _fill(box))


def _rounded(box: Box, values: np.ndarray) -> np.ndarray:
    element = box.op.option("rounded")
    return values if element == "no" else convert(np.rint(values), np.dtype(element))


def _corners(box: Box) -> np.ndarray:
    """x1, y1, x2, y2, in the boxes' own type: it decides which pixels a box touches."""
    first, second = box.coordinates[:2], box.coordinates[2:]
    forms = {
        "xyxy": (first, second),
        "xywh": (first, first + second),
        "cxcywh": (first - second / 2, first + second / 2),
    }
    return np.concatenate(forms[box.op.option("box_format")])


def _pillow(filter: str, start: float, scale: float, p: int, length: int) -> AxisTaps:
    centre, stretch = start + (p + 0.5) * scale, max(scale, 1)
    if filter == "nearest":
        return np.array([int(centre)]), np.ones(1)
    reach = {"area": 0.5, "bilinear": 1, "bicubic": 2}[filter] * stretch
    pixels = np.arange(max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), length))
    d = (pixels - centre + 0.5) * (1 / stretch)
    filters = {"area": 1.0 * ((d > -0.5) & (d <= 0.5)), "bilinear": _hat(d), "bicubic": _cubic(d, -0.5)}
    weights = filters[filter]
    return pixels, weights / (weights.sum() or 1)


def _opencv(filter: str, start: float, zoom: float, p: int, shrinks: bool) -> AxisTaps:
    scale = 1 / zoom
    low, high = start + p * scale, start + (p + 1) * scale
    if filter == "nearest":
        return np.array([int(low)]), np.ones(1)
    if filter != "area":
        return _interpolate(np.array(start + (p + 0.5) * scale - 0.5), filter)
    if shrinks:
        pixels = np.arange(int(low), int(np.ceil(high)))
        return pixels, (np.minimum(pixels + 1, high) - np.maximum(pixels, low)) / scale
    second = max(float(np.float32(p + 1 - (int(low) + 1 - start) * zoom)), 0) % 1
    return int(low) + np.arange(2), np.array([1 - second, second])


def _crop_axes(box: Box) -> list[list[AxisTaps]]:
    """The taps of each row of bins, and of each column. A box with no area has none."""
    corners, filter = _corners(box).astype(np.float64), box.op.option("filter")
    extents = (corners[2:] - corners[:2])[::-1]
    if not ((extents > 0).all() and (np.abs(corners) <= MAX_COORDINATE).all()):
        return [[(np.zeros(0, int), np.zeros(0))] * bins for bins in box.size]
    axes = []
    for (start, end), bins in zip((corners[1::2], corners[::2]), box.size):
        origin = int(np.floor(start))
        length = int(np.ceil(end)) - origin
        taps = [
            _pillow(filter, start - origin, (end - start) / bins, p, length)
            if box.op.option("antialias")
            else _opencv(filter, start - origin, bins / (end - start), p, all(extents >= box.size))
            for p in range(bins)
        ]
        axes.append([(origin + pixels.clip(0, length - 1), weights) for pixels, weights in taps])
    return axes


def _crop_fill(box: Box) -> np.ndarray:
    rows, columns = (
        [_coverage(*taps, length) for taps in axis]
        for axis, length in zip(_crop_axes(box), box.image.shape[1:])
    )
    return _filled(box, np.outer(rows, columns))


def _for_floats(box: Box, magnitudes: np.ndarray) -> np.ndarray:
    """Integers have no NaN, so there a bad box has no taps instead."""
    return magnitudes if box.op.option("rounded") == "no" else np.zeros(1)


@register(
    image_ops.RESIZED_CROP,
    magnitudes=lambda box: _for_floats(box, _corners(box)),
    constant=_crop_fill,
    result=_rounded,
)
def _resized_crop(box: Box) -> Iterator[Taps]:
    rows, columns = _crop_axes(box)
    return _separable(rows, columns, box)


def _to_image(box: Box) -> np.ndarray:
    """The 3 x 3 matrix from (q, p, 1) to the image, or NaN if there is none."""
    numbers = box.coordinates.astype(np.float64)
    try:
        if box.op.definition is image_ops.WARP_CORNERS:
            points = np.r_[numbers.reshape(4, 2).T, np.ones((1, 4))]
            sides = np.diff(numbers.reshape(4, 2)[[3, 0, 1, 2, 3, 0]], axis=0)
            if (sides[:-1, 0] * sides[1:, 1] == sides[:-1, 1] * sides[1:, 0]).any():  # three in a line
                raise np.linalg.LinAlgError
            # Columns that are the images of (1, 0, 1), (0, 1, 1) and (1, 1, 1), scaled to suit (0, 0, 1).
            scaled = points[:, [1, 3, 2]] * _solve(points[:, [1, 3, 2]], points[:, 0])
            matrix = scaled @ np.linalg.inv([[1, 0, -1], [0, 1, -1], [1, 1, -1]]) / (*box.size[::-1], 1)
        else:
            matrix = np.r_[numbers, 0, 0, 1][:9].reshape(3, 3)
            matrix = matrix if box.op.option("inverse") else _solve(matrix, np.eye(3))
    except np.linalg.LinAlgError:
        return np.full((3, 3), np.nan)
    return np.where(
        np.isfinite(np.r_[numbers, matrix.astype(box.coordinates.dtype).flat]).all(), matrix, np.nan
    )


def _solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Elimination rounds, and so can miss that a matrix of whole numbers is singular."""
    if not abs(np.cross(matrix[0], matrix[1]) @ matrix[2]) > 0:
        raise np.linalg.LinAlgError
    return np.linalg.solve(matrix, right)


def _positions(box: Box) -> np.ndarray:
    """[2, P, Q]: each bin's y and x in the image."""
    p, q = np.indices(box.size)
    x, y, z = np.tensordot(_to_image(box), [q, p, np.ones(box.size)], 1)
    return np.array([y / z, x / z])


def _warp_axes(box: Box, nudge: float = 0) -> list[AxisTaps]:
    """Arrays of [taps, P, Q]. A position that is not finite, or is far away, has all its taps off."""
    positions, axes = _positions(box), []
    near = (np.abs(positions) <= MAX_COORDINATE).all(axis=0)
    for t, length in zip(positions, box.image.shape[1:]):
        pixels, weights = _interpolate(np.where(near, t, 0), box.op.option("filter"), nudge)
        if box.op.option("border") == "replicate":
            pixels = pixels.clip(0, length - 1)
        elif box.op.option("border") == "reflect":
            pixels = np.minimum(pixels % (2 * length), (-1 - pixels) % (2 * length))
        axes.append((np.where(near, pixels, -1), weights))
    return axes


def _warp_fill(box: Box) -> np.ndarray:
    rows, columns = (_coverage(*taps, length) for taps, length in zip(_warp_axes(box), box.image.shape[1:]))
    return _filled(box, rows * columns)


def _warp_taps(box: Box, rows: AxisTaps, columns: AxisTaps) -> Iterator[Taps]:
    _, height, width = box.image.shape
    for (y, wy), (x, wx) in product(zip(*rows), zip(*columns)):
        on = np.nonzero((y >= 0) & (y < height) & (x >= 0) & (x < width))
        yield Taps(on[0], on[1], y[on], x[on], (wy * wx)[on])


def _warp_slopes(box: Box, direction: np.ndarray) -> Iterator[Taps]:
    """Exactly on a pixel, the slope is that of the cell after it, whichever way the position moves."""
    ahead, behind = (
        _positions(replace(box, coordinates=box.coordinates + h * direction)) for h in (STEP, -STEP)
    )
    axes = _warp_axes(box)
    down, across = (
        (pixels, (nudged - weights) / STEP * speed)
        for (pixels, weights), (_, nudged), speed in zip(
            axes, _warp_axes(box, STEP), (ahead - behind) / 2 / STEP
        )
    )
    yield from _warp_taps(box, down, axes[1])
    yield from _warp_taps(box, axes[0], across)


@register(
    image_ops.WARP_AFFINE,
    image_ops.WARP_PERSPECTIVE,
    image_ops.WARP_CORNERS,
    slopes=_warp_slopes,
    contrast=lambda box: box.image - np.nan_to_num(_fill(box), posinf=0, neginf=0),
    magnitudes=lambda box: _for_floats(box, _to_image(box) * 0),
    constant=_warp_fill,
    result=_rounded,
)
def _warp(box: Box) -> Iterator[Taps]:
    return _warp_taps(box, *_warp_axes(box))


def _paste_axes(box: Box) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each row of the image, then each column: its place in the mask, and whether that reaches it."""
    corners, axes = box.operands["places"].astype(np.float64), []
    usable = (corners[2:] > corners[:2]).all() and (np.abs(corners) <= MAX_COORDINATE).all()
    for (start, end), pixels, length in zip((corners[1::2], corners[::2]), box.size, box.image.shape[1:]):
        k = np.arange(pixels)
        if box.op.option("covers") == "box":
            t = (k + 0.5 - start) / (end - start) * length - 0.5
            axes.append((t, usable & (t > -1) & (t < length)))
        else:
            t = np.clip((k + 0.5) * length / pixels - 0.5, 0, length - 1)
            axes.append((t, usable & (k >= start) & (k < end)))
    return axes


def _thresholded(box: Box, values: np.ndarray) -> np.ndarray:
    if not box.op.option("thresholded"):
        return values
    (_, rows), (_, columns) = _paste_axes(box)
    passes = np.greater_equal if box.op.option("covers") == "box" else np.greater
    threshold = box.operands["threshold"]
    return passes(values.astype(threshold.dtype), threshold) & np.outer(rows, columns)


@register(image_ops.PASTE_MASKS, result=_thresholded)
def _paste_masks(box: Box) -> Iterator[Taps]:
    none = np.zeros(0, int), np.zeros(0)
    rows, columns = (
        [_interpolate(np.array(t), "bilinear") if reached else none for t, reached in zip(*axis)]
        for axis in _paste_axes(box)
    )
    return _separable(rows, columns, box)
