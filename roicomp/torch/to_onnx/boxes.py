"""The box ops, in ONNX. Most become its RoiAlign, which also samples at a point: a box with no extent."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from roicomp.ops import box_ops
from roicomp.ops.nms import nms as nms_op
from roicomp.torch.to_onnx.nodes import as_size, as_tensor, inexpressible, onnx_node, positions
from roicomp.torch.to_onnx.products import weighted

Scale = float | Tensor
Bins = Sequence[int]
"""(P, Q)."""


def _roi_align(
    x: Tensor,
    boxes: Tensor,
    batch: Tensor,
    scale: Scale,
    size: Bins,
    ratio: int,
    aligned: bool,
    mode: str = "avg",
) -> Tensor:
    if isinstance(scale, Tensor):
        boxes, scale = boxes * scale, 1.0
    attributes = {
        "coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel",
        "mode": "avg" if mode == "avg" else "max",
        "output_height": size[0],
        "output_width": size[1],
        "sampling_ratio": ratio,
        "spatial_scale": scale,
    }

    def compute(x: Tensor, boxes: Tensor, batch: Tensor) -> Tensor:
        return box_ops.roi_align(x, boxes, size, scale, ratio, aligned, mode=mode, batch_index=batch)  # type: ignore[arg-type]

    return onnx_node("RoiAlign", (x, boxes, batch), attributes, (boxes.shape[0], x.shape[1], *size), compute)


def _empty_if_inverted(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :2], torch.maximum(boxes[:, :2], boxes[:, 2:])], 1)


def _upright(boxes: Tensor, ratio: int, aligned: bool) -> Tensor:
    """With no fixed ratio an inverted box gives zeros, as an empty one does, but onnxruntime fails on it."""
    return boxes if ratio or not aligned else _empty_if_inverted(boxes)


def _pool_each(x: Tensor, starts: Tensor, extents: Tensor, batch: Tensor, ratio: int) -> Tensor:
    """The means [K, C, P, Q] of rectangles [K, P, Q, 2], in pixels. `batch` broadcasts to [K, P, Q]."""
    if not ratio:  # adding the start must not round the extent across a whole number, and change its count
        margin, count = (starts.abs() + extents + 1) * (4 * torch.finfo(x.dtype).eps), extents.ceil()
        inside = torch.maximum(torch.minimum(extents, count - margin), count - 1 + margin)
        extents = inside * (extents > 0)
    boxes = torch.cat([starts, starts + extents], 3) + 0.5
    images = batch.expand(starts.shape[:3]).reshape(-1)
    means = _roi_align(x, boxes.reshape(-1, 4), images, 1.0, (1, 1), ratio, True)
    # K goes as -1, here and elsewhere: it may be 0, which ONNX's Reshape reads as "unchanged".
    return means.reshape(-1, *starts.shape[1:3], x.shape[1]).permute(0, 3, 1, 2)


def _sample(x: Tensor, points: Tensor, batch: Tensor) -> Tensor:
    return _pool_each(x, points, x.new_zeros(()), batch[:, None, None], 1)


def _lattice(rows: Tensor, columns: Tensor) -> Tensor:
    """The points (x, y) [..., P, Q, 2] of rows [..., P] and columns [..., Q]."""
    y, x = rows.unsqueeze(-1), columns.unsqueeze(-2)
    return torch.stack([x + 0 * y, y + 0 * x], -1)


def _bins(boxes: Tensor, scale: Scale, size: Bins) -> tuple[Tensor, Tensor, Tensor]:
    """Of aligned boxes: the bins' starts [K, P, Q, 2], then the bins' and the boxes' extents."""
    corners = (boxes * scale - 0.5)[:, None, None]
    start, extent = corners[..., :2], corners[..., 2:] - corners[..., :2]
    step = torch.cat([extent[..., :1] / size[1], extent[..., 1:] / size[0]], 3)
    return start + _lattice(*(positions(n, boxes) for n in size)) * step, step, extent


def _reduced(samples: Tensor, size: Bins, ratio: int, reduce: Callable[..., Tensor]) -> Tensor:
    return reduce(samples.reshape(-1, samples.shape[1], size[0], ratio, size[1], ratio), (3, 5))


def _require_ratio(ratio: int, op: str) -> int:
    if not ratio:
        raise inexpressible(f"{op} with an adaptive count of samples", "pass a sampling_ratio of 1 or more")
    return ratio


def align(
    x: Tensor, boxes: Tensor, batch: Tensor, scale: Scale, size: Bins, ratio: int, aligned: bool, mode: str
) -> Tensor:
    if mode != "max":
        return _roi_align(x, _upright(boxes, ratio, aligned), batch, scale, size, ratio, aligned, mode)
    fine = [side * _require_ratio(ratio, 'roi_align in mode "max"') for side in size]
    return _reduced(_roi_align(x, boxes, batch, scale, fine, 1, aligned), size, ratio, torch.amax)


def multiscale_align(
    maps: Sequence[Tensor],
    boxes: Tensor,
    batch: Tensor,
    scales: Sequence[Scale],
    size: Bins,
    ratio: int,
    aligned: bool,
    canonical_scale: float,
    canonical_level: int,
    levels: Tensor | None = None,
) -> Tensor:
    """In the form that torchvision exports, which `roicomp onnx` turns back into one kernel."""
    if len(maps) == 1:
        return align(maps[0], boxes, batch, scales[0], size, ratio, aligned, "avg")
    if levels is None:
        x1, y1, x2, y2 = boxes.double().unbind(1)
        area = (x2 - x1) * (y2 - y1)
        side = area.sqrt() * area.new_tensor(2.0 ** (canonical_level + 1e-6) / canonical_scale)
        levels = torch.stack([side * scale >= 1 for scale in scales[1:]]).long().sum(0) - (area < 0).long()
    boxes, levels = _upright(boxes, ratio, aligned), levels.long()
    result = maps[0].new_zeros((boxes.shape[0], maps[0].shape[1], *size))
    for level, (x, scale) in enumerate(zip(maps, scales)):
        rows = (levels == level).nonzero()
        own = [table.index_select(0, rows[:, 0]) for table in (boxes, batch)]
        inputs = result, rows, _roi_align(x, own[0], own[1], scale, size, ratio, aligned)
        result = onnx_node(
            "ScatterND", inputs, {}, result.shape, lambda y, k, new: y.index_copy(0, k[:, 0], new)
        )
    return result


def pool(x: Tensor, boxes: Tensor, batch: Tensor, scale: Scale, size: Bins, argmax: bool) -> Tensor:
    if argmax:
        raise inexpressible("roi_pool with return_argmax")
    if isinstance(scale, Tensor):
        boxes, scale = boxes * scale, 1.0
    rois = torch.cat([batch[:, None].to(x.dtype), boxes], 1)
    attributes = {"pooled_shape": list(size), "spatial_scale": scale}
    compute = partial(box_ops.roi_pool, output_size=size, spatial_scale=scale)
    return onnx_node("MaxRoiPool", (x, rois), attributes, (rois.shape[0], x.shape[1], *size), compute)


def ps_align(x: Tensor, boxes: Tensor, batch: Tensor, scale: Scale, size: Bins, ratio: int) -> Tensor:
    """Each bin's channels become an image of their own."""
    bins, (_, channels, *sides) = size[0] * size[1], x.shape
    images = (
        x.reshape(-1, channels // bins, bins, *sides).transpose(1, 2).reshape(-1, channels // bins, *sides)
    )
    starts, step, _ = _bins(boxes, scale, size)
    own_image = batch[:, None, None] * bins + positions(bins, batch).reshape(size)
    return _pool_each(images, starts, step, own_image, ratio)


def deform_pool(
    x: Tensor,
    boxes: Tensor,
    batch: Tensor,
    scale: Scale,
    offset: Tensor,
    size: Bins,
    ratio: int,
    gamma: float,
) -> Tensor:
    starts, step, extent = _bins(boxes, scale, size)
    return _pool_each(
        x, starts + gamma * extent * offset.permute(0, 2, 3, 1), step, batch[:, None, None], ratio
    )


def align_rotated(
    x: Tensor,
    boxes: Tensor,
    batch: Tensor,
    scale: Scale,
    size: Bins,
    ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Tensor:
    fine = [side * _require_ratio(ratio, "roi_align_rotated") for side in size]
    boxes = boxes[:, None, None]
    centre, extent, angle = boxes[..., :2] * scale - 0.5 * aligned, boxes[..., 2:4] * scale, boxes[..., 4]
    lattice = _lattice(*((positions(n, boxes) + 0.5) / n - 0.5 for n in fine))
    u, v = (lattice * (extent if aligned else extent.clamp(min=1))).unbind(3)
    cos, sin = angle.cos(), -angle.sin() if clockwise else angle.sin()
    points = torch.stack([u * cos + v * sin, v * cos - u * sin], 3) + centre
    return _reduced(_sample(x, points, batch), size, ratio, torch.mean)


def _round_half_away(t: Tensor) -> Tensor:
    whole = t.abs().floor()
    return t.sign() * (whole + (t.abs() - whole >= 0.5).to(t.dtype))


def crop_and_resize(x: Tensor, boxes: Tensor, batch: Tensor, fill: Scale, size: Bins, method: str) -> Tensor:
    def axis(first: int, count: int, length: Any) -> tuple[Tensor, Tensor]:
        c1, c2, last = boxes[:, first : first + 1], boxes[:, first + 2 : first + 3], as_tensor(length, x) - 1
        t = 0.5 * (c1 + c2) * last
        if count > 1:
            t = torch.cat(
                [c1 * last + positions(count - 1, x) * ((c2 - c1) * last / (count - 1)), c2 * last], 1
            )
        return _round_half_away(t) if method == "nearest" else t, (t >= 0) & (t <= last)

    (rows, on_rows), (columns, on_columns) = axis(1, size[0], x.shape[2]), axis(0, size[1], x.shape[3])
    on_map = on_rows[:, None, :, None] & on_columns[:, None, None]
    return torch.where(on_map, _sample(x, _lattice(rows, columns), batch), fill)


def precise_pool(x: Tensor, boxes: Tensor, batch: Tensor, scale: Scale, size: Bins) -> Tensor:
    def weights(first: int, count: int, length: Any) -> Tensor:
        """The mean over each bin of each pixel's hat. In float64, since it divides small differences."""
        c1, c2 = ((boxes[:, k, None, None] * scale).double() for k in (first, first + 2))
        step = (c2 - c1) / count
        t = (c1 + positions(count + 1, step)[:, None] * step - positions(length, step)).clamp(-1, 1)
        integral = t - t * t.abs() / 2
        return torch.where(step > 0, (integral[:, 1:] - integral[:, :-1]) / step, 0).to(x.dtype)

    return weighted(x, batch, weights(1, size[0], x.shape[2]), weights(0, size[1], x.shape[3]), by_bin=False)


def ps_pool(x: Tensor, boxes: Tensor, batch: Tensor, scale: Scale, size: Bins) -> Tensor:
    def weights(first: int, count: int, length: Any) -> Tensor:
        c1, c2 = (_round_half_away(boxes[:, k, None, None] * scale) for k in (first, first + 2))
        edges = positions(count + 1, x)[:, None] * ((c2 - c1).clamp(min=1) / count)
        pixels = positions(length, x)
        inside = (pixels >= c1 + edges[:, :-1].floor()) & (pixels < c1 + edges[:, 1:].ceil())
        window = (inside & (pixels < as_tensor(length, x) - 1)).to(x.dtype)
        return window / window.sum(2, keepdim=True).clamp(min=1)

    return weighted(x, batch, weights(1, size[0], x.shape[2]), weights(0, size[1], x.shape[3]), by_bin=True)


def nms(
    limit: Any, boxes: Tensor, scores: Tensor, threshold: Tensor, classes: Tensor | None = None
) -> Tensor:
    """ONNX leaves ties open. So its op gets each box's rank for a score, in the row of the box's class."""
    count, order = scores.shape[0], scores.argsort(descending=True)
    ranks = positions(count, order)
    merits = (as_tensor(count, order) - ranks)[None].float()
    if classes is not None:
        merits = merits * (classes[order] == classes.unique()[:, None]).float()
    boxes = _empty_if_inverted(boxes)  # ONNX would turn such a box the right way round
    inputs = [boxes[order][None].float(), merits[None], as_tensor(count, order)[None]]
    inputs += [merits.new_zeros(1) + threshold, merits.new_zeros(1)]

    def compute(boxes: Tensor, merits: Tensor, _: Tensor, threshold: Tensor, __: Tensor) -> Tensor:
        best, own_class = merits[0].max(0)
        return nms_op(boxes[0], best, float(threshold), classes=own_class)[:, None].expand(-1, 3)

    kept = onnx_node("NonMaxSuppression", inputs, {}, (as_size(order.sum()), 3), compute, torch.int64)[:, 2]
    unused = as_tensor(count, order).expand(limit)  # these sort last, and pick the -1
    first = torch.cat([kept, unused]).sort()[0].index_select(0, positions(limit, order))
    return torch.cat([order, order.new_full((1,), -1)]).index_select(0, first)
