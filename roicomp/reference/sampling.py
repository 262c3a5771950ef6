"""The ops that sample points within boxes: the align family, deform_roi_pool and crop_and_resize.

Coordinates keep the geometry's type and the order of operations that docs/ops.md gives, since one ulp can
move a sample off the map. `direction` is how the box's coordinates move; only box gradients use it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.reference.bilinear import (
    AxisTaps,
    SamplePoints,
    differentiate,
    floor_and_ceiling,
    inside,
    interpolate,
    neighbours,
)
from roicomp.reference.taps import Box, Taps, register, round_half_away, row_blocks
from roicomp.reference.values import dtype_of
from roicomp_dialects.declarations.sampling_ops import (
    ALIGN,
    ALIGN_ANY_SIZE,
    ALIGN_ROTATED,
    CROP_AND_RESIZE,
    CROP_ANY_SIZE,
    DEFORM_POOL,
    MULTISCALE_ALIGN,
    PIXEL_BOXES,
    PS_ALIGN,
)
from roicomp_dialects.limits import MAX_COORDINATE
from roicomp_dialects.roi.box_ops import BoxOp

STILL = np.zeros(5)


class Axis(NamedTuple):
    """The samples along one axis of a box, in order."""

    bin: np.ndarray
    position: np.ndarray
    speed: np.ndarray
    per_bin: int = 1

    def where(self, index: Any) -> "Axis":
        return Axis(self.bin[index], self.position[index], self.speed[index], self.per_bin)


def _grid(rows: Axis, columns: Axis) -> Iterator[SamplePoints]:
    scale = 1 / max(rows.per_bin * columns.per_bin, 1)
    for block in row_blocks(len(rows.bin), len(columns.bin)):
        p, y, dy, _ = rows.where((block, None))
        yield SamplePoints(p, columns.bin, y, columns.position, dy, columns.speed, scale)


def _slopes_of(points: Callable[..., Iterator[SamplePoints]]) -> Callable[[Box, np.ndarray], Iterator[Taps]]:
    return lambda box, direction: differentiate(box, points(box, direction))


def _samples(box: Box, bins: int, start: Any, extent: Any, start_speed: float, growth: float) -> Axis:
    real = box.coordinates.dtype.type
    size = extent / real(max(bins, 1))
    count = box.op.option("ratio") or max(math.ceil(size), 0)
    p, u = np.divmod(np.arange(bins * count), max(count, 1))
    position = (start + p.astype(real) * size) + ((u.astype(real) + real(0.5)) * size) / real(count)
    return Axis(p, position, start_speed + growth * (p + (u + 0.5) / count) / bins, count)


def _at_least_one(extent: Any, growth: float) -> tuple[Any, float]:
    """max(extent, 1) and its one-sided derivative."""
    if extent < 1:
        return type(extent)(1), 0.0
    return extent, growth if extent > 1 else max(growth, 0.0)


def _align_axes(box: Box, direction: np.ndarray = STILL) -> Iterator[Axis]:
    """Rows, then columns, with the samples that are off the map."""
    aligned = box.op.options.get("aligned", True)
    corners = box.scaled - 0.5 if aligned else box.scaled
    speeds = direction * float(box.scalar)
    for first, bins in zip((1, 0), box.size):
        extent, growth = corners[first + 2] - corners[first], speeds[first + 2] - speeds[first]
        if not aligned:
            extent, growth = _at_least_one(extent, growth)
        yield _samples(box, bins, corners[first], extent, speeds[first], growth)


def _align_points(box: Box, direction: np.ndarray = STILL) -> Iterator[SamplePoints]:
    axes = zip(_align_axes(box, direction), box.image.shape[1:])
    return _grid(*(axis.where(inside(axis.position, length)) for axis, length in axes))


def _fpn_levels(op: BoxOp, boxes: np.ndarray, scales: Sequence[np.floating]) -> tuple[np.ndarray, np.ndarray]:
    """Each box's level by its size. With several levels, a box of negative area has none."""
    x1, y1, x2, y2 = boxes.astype(np.float64).T
    area, levels = (x2 - x1) * (y2 - y1), np.zeros(len(boxes), int)
    for level, scale in enumerate(scales):
        side = np.sqrt(area) * float(scale) * 2.0 ** op.option("canonical_level")
        levels[side / op.option("canonical_scale") >= 2**-1e-6] = level
    return levels, (area >= 0) | (len(scales) == 1)


@register(ALIGN, ALIGN_ANY_SIZE, PS_ALIGN, slopes=_slopes_of(_align_points))
@register(MULTISCALE_ALIGN, slopes=_slopes_of(_align_points), levels=_fpn_levels)
def _align(box: Box) -> Iterator[Taps]:
    return interpolate(box, _align_points(box)) if box.op.is_linear() else _align_maxima(box)


def _candidates(axis: Axis, length: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each bin's sample positions. Outside samples all give 0, so only the first of a run can win."""
    for index, t in enumerate(axis.position.reshape(-1, axis.per_bin) if axis.per_bin else ()):
        on_map = inside(t, length)
        if on_map.any():
            yield index, t[on_map | np.append(True, on_map[:-1])]


def _align_maxima(box: Box) -> Iterator[Taps]:
    """The taps of each bin's greatest sample or, for corner_max, its one greatest tap."""
    channels, height, width = box.image.shape
    real = box.coordinates.dtype.type
    rows, columns = _align_axes(box)
    for (p, ty), (q, tx) in product(_candidates(rows, height), _candidates(columns, width)):
        ty, tx = (t.ravel() for t in np.meshgrid(ty, tx, indexing="ij"))
        corners = list(product(neighbours(ty, height), neighbours(tx, width)))
        y = np.stack([y for (y, _), _ in corners], axis=1)  # [candidates, taps], like x and weight
        x = np.stack([x for _, (x, _) in corners], axis=1)
        weight = np.stack([wy * wx for (_, wy), (_, wx) in corners], axis=1)
        on_map = inside(ty, height) & inside(tx, width)
        if box.op.option("mode") == "corner_max":
            y, x, weight, on_map = y.reshape(-1, 1), x.reshape(-1, 1), weight.reshape(-1, 1), on_map.repeat(4)
        # Candidates that round to the same number tie.
        values = (weight * box.image[:, y, x].astype(np.float64)).sum(axis=2).astype(real)
        best = np.where(on_map, values, 0).argmax(axis=1)  # the first maximum, or the first NaN
        channel = np.arange(channels)[on_map[best]]
        best = best[channel]
        yield Taps(p, q, y[best], x[best], weight[best], channel[:, None])


def _moved_starts(box: Box) -> tuple[np.ndarray, np.ndarray]:
    """[2, P, Q]: where the box starts for each bin, x first. And its extents."""
    start, end = np.split(box.scaled - 0.5, 2)
    gamma = box.coordinates.dtype.type(box.op.option("gamma"))
    offset = box.operands["offset"].astype(start.dtype)
    return start[:, None, None] + (gamma * (end - start))[:, None, None] * offset, end - start


def _bad_offsets(box: Box) -> np.ndarray:
    return ~(np.abs(_moved_starts(box)[0]) <= MAX_COORDINATE).all(axis=0)


def _deformed_points(box: Box, direction: np.ndarray) -> Iterator[SamplePoints]:
    starts, extents = _moved_starts(box)
    speeds = direction * (box.op.option("gamma") * extents.astype(np.float64))[:, None, None]
    for p, q in np.argwhere(~_bad_offsets(box)):
        axes = []
        for k, index, bins, length in zip((1, 0), (p, q), box.size, box.image.shape[1:]):
            axis = _samples(box, bins, starts[k, p, q], extents[k], speeds[k, p, q], 0)
            axes.append(axis.where((axis.bin == index) & inside(axis.position, length)))
        yield from _grid(*axes)


def _offset_slopes(box: Box, directions: Mapping[str, np.ndarray]) -> Iterator[Taps]:
    return differentiate(box, _deformed_points(box, directions["offset"]))


@register(DEFORM_POOL, operand_slopes=_offset_slopes, invalid=_bad_offsets)
def _deformed(box: Box) -> Iterator[Taps]:
    return interpolate(box, _deformed_points(box, np.zeros((2, *box.size))))


def _rotated_points(box: Box, direction: np.ndarray = STILL) -> Iterator[SamplePoints]:
    _, height, width = box.image.shape
    real = box.coordinates.dtype.type
    aligned, sign = box.op.option("aligned"), -1 if box.op.option("clockwise") else 1
    mx, my = box.scaled[:2] - 0.5 if aligned else box.scaled[:2]
    angle, turn = sign * float(box.coordinates[4]), sign * direction[4]
    cos, sin = real(math.cos(angle)), real(math.sin(angle))
    speeds = direction * float(box.scalar)

    # A huge box has too many samples to visit. Keep, in its own frame, those that come near the map.
    to_x, to_y = width / 2 - mx, height / 2 - my
    reach = math.hypot(height, width) / 2 + 16
    axes = []
    for column, bins, middle in zip((3, 2), box.size, (to_x * sin + to_y * cos, to_x * cos - to_y * sin)):
        extent, growth = box.scaled[column], speeds[column]
        if not aligned:
            extent, growth = _at_least_one(extent, growth)
        axis = _samples(box, bins, -extent / 2, extent, -growth / 2, growth)
        axes.append(axis.where(np.abs(axis.position - middle) <= reach))

    for p, q, v, u, dv, du, scale in _grid(*axes):
        x = (u * cos + v * sin) + mx
        y = (v * cos - u * sin) + my
        dx = du * cos + dv * sin + turn * (v * cos - u * sin) + speeds[0]
        dy = dv * cos - du * sin - turn * (u * cos + v * sin) + speeds[1]
        yield SamplePoints(p, q, y, x, dy, dx, scale).where(inside(y, height) & inside(x, width))


@register(
    ALIGN_ROTATED,
    slopes=_slopes_of(_rotated_points),
    magnitudes=lambda box: np.append(box.scaled[:4], box.coordinates[4]),
)
def _rotated(box: Box) -> Iterator[Taps]:
    return interpolate(box, _rotated_points(box))


def _crop_axes(box: Box, direction: np.ndarray = STILL) -> Iterator[Axis]:
    """Rows, then columns: one sample for each bin that is on the map."""
    real = box.coordinates.dtype.type
    for first, bins, length in zip((1, 0), box.size, box.image.shape[1:]):
        start, end, last = box.coordinates[first], box.coordinates[first + 2], real(length - 1)
        p = np.arange(bins)
        if bins == 1:
            t, along = np.array([real(0.5) * (start + end) * last]), np.array([0.5])
        else:
            t, along = start * last + p.astype(real) * ((end - start) * last / real(bins - 1)), p / (bins - 1)
            t[-1:] = end * last  # or rounding could push the last sample off the map
        speed = ((1 - along) * direction[first] + along * direction[first + 2]) * (length - 1)
        yield Axis(p, t, speed).where((t >= 0) & (t <= last))


def _crop_points(box: Box, direction: np.ndarray = STILL) -> Iterator[SamplePoints]:
    return _grid(*_crop_axes(box, direction))


def _crop_fill(box: Box) -> np.ndarray:
    rows, columns = _crop_axes(box)
    fill = np.full(box.size, box.scalar)
    fill[np.ix_(rows.bin, columns.bin)] = 0
    return fill


def _crop_magnitudes(box: Box) -> np.ndarray:
    _, height, width = box.image.shape
    last = np.array([width - 1, height - 1] * 2, box.coordinates.dtype)
    return np.append(box.coordinates, box.coordinates * last)


def _nearest(t: np.ndarray, length: int) -> AxisTaps:
    return [(round_half_away(t), np.ones_like(t))]


@register(
    CROP_AND_RESIZE,
    CROP_ANY_SIZE,
    slopes=_slopes_of(_crop_points),
    magnitudes=_crop_magnitudes,
    constant=_crop_fill,
)
def _crop(box: Box) -> Iterator[Taps]:
    if box.op.boxes and dtype_of(box.op.boxes).kind in "iu" and box.coordinates.max() > 2:
        raise ArgumentError(PIXEL_BOXES)
    axis_taps = floor_and_ceiling if box.op.option("method") == "bilinear" else _nearest
    return interpolate(box, _crop_points(box), axis_taps)
