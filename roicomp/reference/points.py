"""The ops that sample at given points, where each tap off the map is worth 0: grid_sample and attention."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.reference.taps import Box, Taps, register
from roicomp_dialects.declarations.sampling_ops import DEFORMABLE_ATTENTION, GRID_SAMPLE
from roicomp_dialects.limits import MAX_COORDINATE

CUBIC_NEAR, CUBIC_FAR = [1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3]
"""The cubic kernel with A = -0.75, as polynomials of the distance: up to 1, and from 1 to 2."""


class AxisTap(NamedTuple):
    """One tap of each point along one axis. `pixel` may be off the map."""

    pixel: np.ndarray
    weight: np.ndarray
    slope: np.ndarray
    """The weight's derivative with respect to the point's coordinate, as the caller gave it."""


def _linear(t: np.ndarray, speed: np.ndarray | float) -> list[AxisTap]:
    low = np.floor(t)
    slope = np.broadcast_to(speed, t.shape)
    return [AxisTap(low.astype(int), 1 - (t - low), -slope), AxisTap(low.astype(int) + 1, t - low, slope)]


def _single(pixel: np.ndarray) -> list[AxisTap]:
    return [AxisTap(pixel.astype(int), np.ones(pixel.shape), np.zeros(pixel.shape))]


def _clamped(t: np.ndarray, zeros_beyond: bool) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates that are safe to make indices of, and which of them are valid."""
    valid = np.isfinite(t) if zeros_beyond else np.abs(t) <= MAX_COORDINATE
    return np.where(valid, np.clip(t, -(2**25), 2**25), 0), valid


def _corners(
    rows: list[AxisTap], columns: list[AxisTap], height: np.ndarray | int, width: np.ndarray | int
) -> Iterator[tuple[AxisTap, AxisTap, np.ndarray]]:
    """Each pair of taps, and the points for which it is on the map."""
    for y, x in product(rows, columns):
        yield y, x, (y.pixel >= 0) & (y.pixel < height) & (x.pixel >= 0) & (x.pixel < width)


def _padded(t: np.ndarray, length: int, padding: str, aligned: bool) -> tuple[np.ndarray, np.ndarray]:
    """The coordinate as the padding moves it, and its derivative, which is 0 at the two ends as well."""
    sign = np.ones(t.shape)
    if padding == "zeros":
        return t, sign
    low, span = (0, length - 1) if aligned else (-0.5, length)
    if padding == "reflection" and span:
        r = np.fmod(np.abs(t - low), 2 * span)
        sign = np.where((t < low) ^ (r > span), -1.0, 1.0)
        t = np.minimum(r, 2 * span - r) + low
    return np.clip(t, 0, length - 1), np.where((t > 0) & (t < length - 1), sign, 0)


def _grid_axis(box: Box, g: np.ndarray, length: int) -> tuple[list[AxisTap], np.ndarray]:
    mode, padding, aligned = map(box.op.option, ("mode", "padding_mode", "align_corners"))
    speed = (length - 1) / 2 if aligned else length / 2
    t, valid = _clamped((g + 1) * speed if aligned else (g + 1) * speed - 0.5, padding == "zeros")
    if mode == "bicubic":
        taps = []
        for k, polynomial in zip((-1, 0, 1, 2), (CUBIC_FAR, CUBIC_NEAR, CUBIC_NEAR, CUBIC_FAR)):
            pixel = np.floor(t).astype(np.float64) + k
            distance, away = np.abs(t - pixel), 1 if k <= 0 else -1
            slope = np.polyval(np.polyder(polynomial), distance) * away * speed
            pixel = _padded(pixel, length, padding, aligned)[0].astype(int)
            taps.append(AxisTap(pixel, np.polyval(polynomial, distance), slope))
        return taps, valid
    t, sign = _padded(t, length, padding, aligned)
    return _linear(t, sign * speed) if mode == "bilinear" else _single(np.rint(t)), valid


def _grid_axes(box: Box) -> tuple[list[AxisTap], list[AxisTap], np.ndarray]:
    """The taps along the rows and the columns, and the points that are valid."""
    grid, (_, height, width) = box.operands["grid"], box.image.shape
    rows, valid_y = _grid_axis(box, grid[..., 1], height)
    columns, valid_x = _grid_axis(box, grid[..., 0], width)
    return rows, columns, valid_y & valid_x


def _grid_taps(box: Box, directions: Mapping[str, np.ndarray] | None = None) -> Iterator[Taps]:
    rows, columns, valid = _grid_axes(box)
    for y, x, on_map in _corners(rows, columns, *box.image.shape[1:]):
        weight = y.weight * x.weight
        if directions is not None:
            dx, dy = np.moveaxis(directions["grid"], -1, 0)
            weight = y.slope * dy * x.weight + y.weight * x.slope * dx
        at = np.nonzero(on_map & valid)
        yield Taps(at[0], at[1], y.pixel[at], x.pixel[at], weight[at])


register(GRID_SAMPLE, operand_slopes=_grid_taps, invalid=lambda box: ~_grid_axes(box)[2])(_grid_taps)


def _levels(box: Box) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each point: its level's height, width and first pixel."""
    shapes, length = box.operands["spatial_shapes"], box.image.shape[2]
    areas = [height * width for height, width in shapes.tolist()]
    if (shapes < 1).any() or sum(areas) != length:
        raise ArgumentError(
            f"spatial_shapes must be 1 or more, with areas that add up to the value's length, {length}; "
            f"got {shapes.tolist()}"
        )
    height, width, start = (
        np.c_[shapes.astype(int), np.cumsum(areas) - areas].repeat(box.op.option("num_points"), axis=0).T
    )
    return height, width, start


def _attention_axis(box: Box, location: np.ndarray, length: np.ndarray) -> tuple[list[AxisTap], np.ndarray]:
    t = location * length.astype(location.dtype)
    if box.op.option("method") == "discrete":
        t, valid = _clamped(t + 0.5, zeros_beyond=False)
        return _single(np.clip(np.trunc(t), 0, length - 1)), valid
    t, valid = _clamped(t - 0.5, zeros_beyond=True)
    return _linear(t, length), valid


def _attention_axes(box: Box) -> tuple[list[AxisTap], list[AxisTap], np.ndarray]:
    """As for a grid, in arrays of [queries, heads, points]."""
    locations, (height, width, _) = box.operands["sampling_locations"], _levels(box)
    rows, valid_y = _attention_axis(box, locations[..., 1], height)
    columns, valid_x = _attention_axis(box, locations[..., 0], width)
    return rows, columns, valid_y & valid_x


def _attention_taps(box: Box, directions: Mapping[str, np.ndarray] | None = None) -> Iterator[Taps]:
    (height, width, start), attention = _levels(box), box.operands["attention_weights"].astype(np.float64)
    rows, columns, used = _attention_axes(box)
    if directions is not None:
        dx, dy = np.moveaxis(directions["sampling_locations"], -1, 0)
        da = directions["attention_weights"]
        used = used & ((dx != 0) | (dy != 0) | (da != 0))
    for y, x, on_map in _corners(rows, columns, height, width):
        weight = attention * y.weight * x.weight
        if directions is not None:
            moved = y.slope * dy * x.weight + y.weight * x.slope * dx
            weight = np.where(da != 0, da * y.weight * x.weight, attention * moved)
        query, head, _ = at = np.nonzero(on_map & used)
        yield Taps(query, 0, 0, (start + y.pixel * width + x.pixel)[at], weight[at], group=head)


def _attention_invalid(box: Box) -> np.ndarray:
    return ~_attention_axes(box)[2][:, None]


register(DEFORMABLE_ATTENTION, operand_slopes=_attention_taps, invalid=_attention_invalid)(_attention_taps)
