"""The image ops, in ONNX. Positions are float64, as they are in Pillow and OpenCV."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from roicomp.torch.to_onnx.nodes import as_size, as_tensor, positions
from roicomp.torch.to_onnx.products import separable_sums, weighted
from roicomp_dialects.limits import MAX_COORDINATE

ROUNDING = 1e-5
"""Weights that fall short of 1 by less are all on the image. They get no fill, which may be NaN."""


def _filter(name: str, distance: Tensor, a: float = -0.75) -> Tensor:
    d = distance.abs()
    if name == "bilinear":
        return (1 - d).clamp(min=0)
    if name == "bicubic":
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        return torch.where(d < 1, near, far * (d < 2).to(d.dtype))
    return ((distance > -0.5) & (distance <= 0.5)).to(d.dtype)


def _finished(y: Tensor, coverage: Tensor, fill: Tensor, filled: bool, rounded: str) -> Tensor:
    if filled:
        missing = (1 - coverage[:, None]).to(y.dtype)
        y = torch.where(missing.abs() > ROUNDING, y + missing * fill.to(y.dtype)[:, None, None], y)
    return y if rounded == "no" else y.round().clamp(0, torch.iinfo(getattr(torch, rounded)).max)


def _opencv_area(pixels: Tensor, low: Tensor, step: Tensor, shrinks: Tensor) -> Tensor:
    overlap = (torch.minimum(pixels + 1, low + step) - torch.maximum(pixels, low)).clamp(min=0) / step
    second = (1 - (low.floor() + 1 - low) / step).clamp(min=0).float().double()
    return torch.where(
        shrinks, overlap, _filter("bilinear", pixels - low.floor() - (second - second.floor()))
    )


def resized_crop(
    x: Tensor,
    boxes: Tensor,
    batch: Tensor,
    size: Tensor,
    fill: Tensor,
    filter: str,
    antialias: bool,
    box_format: str,
    filled: bool,
    rounded: str,
) -> Tensor:
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format != "xyxy":
        first, second = (
            (first, first + second) if box_format == "xywh" else (first - second / 2, first + second / 2)
        )
    first, second = first.double()[:, :, None, None], second.double()[:, :, None, None]
    bins = torch.stack([as_tensor(size.shape[axis], first) for axis in (1, 0)])[:, None, None]
    has_area, shrinks = ((holds[:, 0] & holds[:, 1]) for holds in (second > first, second - first >= bins))

    def weights(axis: int) -> Tensor:
        """[K, bins, length]. They are first computed for the box's own pixels, and two more on each side."""
        origin, step = first[:, axis].floor(), (second - first)[:, axis] / bins[axis]
        length, p = second[:, axis].ceil() - origin, positions(size.shape[1 - axis], step)[:, None]
        longest = torch.cat([length.flatten(), length.new_ones(1)]).max().long()
        pixels, start = positions(as_size(longest + 4), step) - 2, first[:, axis] - origin
        centre, inside = start + (p + 0.5) * step, (pixels >= 0) & (pixels < length)
        if filter == "nearest":
            w = (pixels == (centre if antialias else start + p * step).floor()).to(step.dtype)
        elif antialias:
            w = _filter(filter, (pixels - centre + 0.5) * (1 / step.clamp(min=1)), -0.5)
            w = w * inside.to(step.dtype)
            w = w / w.sum(2, keepdim=True).clamp(min=1e-30)
        elif filter == "area":
            w = _opencv_area(pixels, start + p * step, step, shrinks)
        else:
            w = _filter(filter, pixels - (centre - 0.5))
        # A tap beyond the box moves to its edge.
        nearest = torch.minimum(pixels.clamp(min=0), length - 1) + origin
        lands = nearest.transpose(1, 2) == positions(x.shape[3 - axis], step)
        return torch.where(has_area, w, 0).to(x.dtype) @ lands.to(x.dtype)

    rows, columns = weights(1), weights(0)
    coverage = rows.sum(2)[:, :, None] * columns.sum(2)[:, None]
    return _finished(weighted(x, batch, rows, columns, by_bin=False), coverage, fill, filled, rounded)


def _inverse(m: Tensor) -> Tensor:
    """The adjugates of [K, 3, 3] matrices. A perspective map ignores the factor that is missing."""

    def minor(i: int, j: int) -> Tensor:
        a, b, c, d = (i + 1) % 3, (i + 2) % 3, (j + 1) % 3, (j + 2) % 3
        return m[:, a, c] * m[:, b, d] - m[:, a, d] * m[:, b, c]

    return torch.stack([minor(j, i) for i, j in product(range(3), repeat=2)], 1).reshape(-1, 3, 3)


def _from_matrix(numbers: Tensor, size: Tensor, inverse: bool) -> Tensor:
    return numbers.reshape(-1, 3, 3) if inverse else _inverse(numbers.reshape(-1, 3, 3))


def _from_affine(numbers: Tensor, size: Tensor, inverse: bool) -> Tensor:
    zeros = torch.zeros_like(numbers[:, :2])
    return _from_matrix(torch.cat([numbers, zeros, zeros[:, :1] + 1], 1), size, inverse)


def _from_corners(numbers: Tensor, size: Tensor) -> Tensor:
    """The matrix's columns follow from the last three corners, scaled so that they add up to the first."""
    points = numbers.reshape(-1, 4, 2).transpose(1, 2)
    points = torch.cat([points, torch.ones_like(points[:, :1])], 1)
    scaled = points[:, :, 1:] * (_inverse(points[:, :, 1:]) * points[:, None, :, 0]).sum(2)[:, None]
    sides = torch.stack([as_tensor(side, points) for side in (size.shape[1], size.shape[0], 1)])
    return scaled @ points.new_tensor([[0, -1, 1], [-1, -1, 1], [-1, 0, 1]]) / sides


def _taps(
    place: Tensor, near: Tensor, length: Tensor, filter: str, border: str
) -> list[tuple[Tensor, Tensor]]:
    """A warp's (pixel, weight) pairs along one axis. A position that is not `near` has no weight."""
    place, found = torch.where(near, place, 0), []
    offsets = (0, 1) if filter == "bilinear" else (-1, 0, 1, 2)
    for pixel in [place.round()] if filter == "nearest" else [place.floor() + k for k in offsets]:
        weight = near.to(place.dtype) * (1 if filter == "nearest" else _filter(filter, pixel - place))
        if border == "reflect":
            pixel = pixel - (pixel / (2 * length)).floor() * (2 * length)
            pixel = torch.minimum(pixel, 2 * length - 1 - pixel)
        moved = torch.minimum(pixel.clamp(min=0), length - 1)
        weight = weight * (moved == pixel).to(place.dtype) if border == "constant" else weight
        found.append((moved.long(), weight))
    return found


def _warp(
    to_image: Callable[..., Tensor],
    x: Tensor,
    numbers: Tensor,
    batch: Tensor,
    size: Tensor,
    fill: Tensor,
    filter: str,
    border: str,
    filled: bool,
    rounded: str,
    **options: bool,
) -> Tensor:
    m = to_image(numbers.double(), size, **options)[..., None, None]
    p, q = positions(size.shape[0], m)[:, None], positions(size.shape[1], m)
    mapped = m[:, :, 0] * q + m[:, :, 1] * p + m[:, :, 2]
    t = mapped[:, :2] / mapped[:, 2:]
    near = (t[:, 0].abs() <= MAX_COORDINATE) & (t[:, 1].abs() <= MAX_COORDINATE)
    columns, rows = (
        [(pixel, w.to(x.dtype)) for pixel, w in _taps(t[:, axis], near, as_tensor(length, t), filter, border)]
        for axis, length in enumerate((x.shape[3], x.shape[2]))
    )
    table, first = x.permute(0, 2, 3, 1).reshape(-1, x.shape[1]), batch[:, None, None] * x.shape[2]
    terms = [
        table[(first + row) * x.shape[3] + column] * (down * across)[..., None]
        for (row, down), (column, across) in product(rows, columns)
    ]
    down, across = (torch.stack([weight for _, weight in each]).sum(0) for each in (rows, columns))
    return _finished(sum(terms[1:], terms[0]).permute(0, 3, 1, 2), down * across, fill, filled, rounded)


warp_affine = partial(_warp, _from_affine)
warp_perspective = partial(_warp, _from_matrix)
warp_corners = partial(_warp, _from_corners)


def paste_masks(
    masks: Tensor, size: Tensor, places: Tensor, threshold: Tensor, covers: str, thresholded: bool
) -> Tensor:
    corners = places.double()[:, :, None, None]
    has_area = (corners[:, 2] > corners[:, 0]) & (corners[:, 3] > corners[:, 1])

    def weights(axis: int) -> tuple[Tensor, Tensor]:
        """Of the mask's pixels for each of the image's, and whether the mask reaches that."""
        start, end, length = corners[:, axis], corners[:, axis + 2], as_tensor(masks.shape[3 - axis], corners)
        k = positions(size.shape[1 - axis], corners)[:, None]
        if covers == "box":
            t = (k + 0.5 - start) / (end - start) * length - 0.5
            reached = has_area & (t > -1) & (t < length)
        else:
            t = (k + 0.5) * length / as_tensor(size.shape[1 - axis], k) - 0.5
            t, reached = torch.minimum(t.clamp(min=0), length - 1), has_area & (k >= start) & (k < end)
        hats = _filter("bilinear", positions(masks.shape[3 - axis], t) - t)
        return torch.where(reached, hats, 0).to(masks.dtype), reached

    (rows, in_rows), (columns, in_columns) = weights(1), weights(0)
    y = separable_sums(lambda x, down, across: down @ x[:, 0] @ across.transpose(1, 2), masks, rows, columns)
    if thresholded:
        passes = y >= threshold.to(y.dtype) if covers == "box" else y > threshold.to(y.dtype)
        y = passes & in_rows & in_columns.transpose(1, 2)
    return y[:, None]
