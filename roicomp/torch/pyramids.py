"""What `MultiScaleRoIAlign` adds to the op: it infers the maps' scales, and keeps torchvision's levels."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Union

import torch
from torch import Tensor

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.ops.box_ops import multiscale_roi_align

Boxes = Union[Tensor, Sequence[Tensor]]  # noqa: UP007  (PyTorch 2.9 cannot pickle an fx graph that has a `|`)


def _octaves(large: Any, small: Any) -> int:
    """log2(large / small), rounded. It only compares, so torch.compile keeps the sizes dynamic."""
    if large < small:
        return -_octaves(small, large)
    octaves = 0
    while 70 * large > 99 * 2**octaves * small:  # 99 / 70 is the square root of 2
        octaves += 1
    return octaves


def infer_scales(maps: Sequence[Tensor], image_shapes: Sequence[tuple[int, int]]) -> list[float]:
    """Each map's scale, from its long side, which padding and rounding distort least.

    Only the first map is compared with the images, which lack the batch's padding. The others share it.
    """
    axis = 0 if maps[0].shape[2] >= maps[0].shape[3] else 1
    valid = len(image_shapes) > 0 and all([len(shape) == 2 and shape[0] >= 0 for shape in image_shapes])
    image = max([shape[axis] for shape in image_shapes]) if valid else 0
    if image <= 0:
        raise ArgumentError(f"image_shapes must hold each image's (H, W), got {image_shapes}")
    sides = [max(features.shape[2 + axis], 1) for features in maps]
    first = _octaves(image, sides[0])
    # A map spans its image, but for a last partial pixel and the border that unpadded convolutions lose.
    if first >= 0 and 11 * 2**first * (sides[0] + 1) < 10 * image:
        first += 1
    return [2.0 ** -(first + _octaves(sides[0], side)) for side in sides]


def _torchvision_levels(boxes: Boxes, first: int, last: int, options: dict[str, Any]) -> Tensor:
    """torchvision counts octaves from the first map's, and uses the count as an index into the maps."""
    tables = [torch.as_tensor(table) for table in ([boxes] if hasattr(boxes, "shape") else boxes)]
    corners = torch.cat(
        [table[:, -4:].detach() for table in tables if table.ndim == 2] or [torch.empty(0, 4)]
    )
    x1, y1, x2, y2 = corners.to(torch.promote_types(corners.dtype, torch.float32)).unbind(1)
    side = ((x2 - x1) * (y2 - y1)).sqrt()
    level = options["canonical_level"] + torch.log2(side / options["canonical_scale"]) + 1e-6
    return level.floor().clamp(first, last) - first


def pool_pyramid(
    x: Mapping[str, Tensor],
    boxes: Boxes,
    image_shapes: Sequence[tuple[int, int]],
    names: Sequence[str],
    scales: Sequence[float] | None,
    **options: Any,
) -> Tensor:
    if not hasattr(x, "items"):
        raise ArgumentTypeError(f"x must be a dict with the maps {list(names)}, got {type(x).__name__}")
    maps = [features for name, features in x.items() if name in names]
    if not maps:
        raise ArgumentError(f"x must hold one of the maps {list(names)}, got {list(x)}")
    if scales is None:
        if any([getattr(features, "ndim", None) != 4 for features in maps]):
            raise ArgumentError(f"x must hold [N, C, H, W] tensors under {list(names)}")
        scales = infer_scales(maps, image_shapes)
    octaves = [-math.log2(s) if isinstance(s, (int, float)) and s > 0 else math.nan for s in scales]
    steps = [coarser - finer for finer, coarser in pairwise(octaves)]
    # The op's own choice of level equals torchvision's where strides double. It also serves for the scales
    # that torchvision's rule does not cover.
    if all([step == 1 for step in steps]) or min(steps) < 0 or not all([n.is_integer() for n in octaves]):
        return multiscale_roi_align(maps, boxes, spatial_scales=scales, **options)
    levels = _torchvision_levels(boxes, int(octaves[0]), int(octaves[-1]), options)
    has_map = levels < len(maps)
    pooled = multiscale_roi_align(
        maps, boxes, spatial_scales=scales, levels=levels.where(has_map, 0), **options
    )
    return pooled.where(has_map.view(-1, 1, 1, 1), 0)
