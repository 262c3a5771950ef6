"""The ops with no boxes, in ONNX: those that sample at points, and the spatial softmaxes."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from roicomp.torch.tensors import untraced
from roicomp.torch.to_onnx.nodes import as_size, as_tensor, assume, positions

__all__ = ["deformable_attention", "grid_sample", "soft_argmax", "spatial_softmax"]


def deformable_attention(
    x: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor, num_points: Sequence[int], method: str
) -> Tensor:
    """From [B, M*D, 1, S] to [B, M*D, Nq, 1], in a form that `roicomp onnx` turns back into one kernel."""
    with untraced():  # these sizes are then constants of the model
        channels, (heads, points) = x.shape[1], weights.shape[2:]
    pixels, queries, depth = x.shape[3], weights.shape[1], channels // heads
    value, shapes = x.reshape(-1, depth, pixels), shapes.long()
    if method == "default":
        locations = 2 * locations - 1
    grids = locations.transpose(1, 2).reshape(-1, queries, points, 2)
    start, samples = 0, []
    for level, (count, end) in enumerate(zip(num_points, accumulate(num_points))):
        height, width = (as_size(shapes[level, axis]) for axis in (0, 1))
        assume(height >= 1, width >= 1, start + height * width <= pixels)
        own, grid = value.narrow(2, start, height * width), grids[:, :, end - count : end]
        start = start + height * width
        if method == "default":
            own = own.reshape(-1, depth, height, width)
            samples.append(grid_sample(own, grid, align_corners=False))
        else:
            sides = shapes[level].flip(0).to(x.dtype)
            column, row = torch.minimum((grid * sides + 0.5).clamp(min=0), sides - 1).long().unbind(3)
            index = (row * shapes[level, 1] + column).flatten(1)[:, None].expand(-1, depth, -1)
            samples.append(own.gather(2, index).reshape(-1, depth, queries, count))
    weighted = torch.cat(samples, 3) * weights.transpose(1, 2).reshape(-1, 1, queries, points)
    return weighted.sum(3).reshape(-1, channels, queries, 1)


def spatial_softmax(input: Tensor, temperature: Tensor, joint: bool) -> Tensor:
    logits = input / temperature[:, None, None]
    return logits.flatten(1 if joint else 2).softmax(-1).reshape(input.shape)


def soft_argmax(
    input: Tensor, temperature: Tensor, joint: bool, softmax: bool, normalized: bool, order: str
) -> Tensor:
    mass = spatial_softmax(input, temperature, joint) if softmax else input / temperature[:, None, None]

    def expectation(axis: int) -> Tensor:
        places = positions(mass.shape[axis], mass)
        if normalized:
            places = places * (2 / (as_tensor(mass.shape[axis], mass) - 1).clamp(min=1)) - 1
        return (mass.sum(5 - axis) * places).sum(2)

    return torch.stack([expectation({"y": 2, "x": 3}[letter]) for letter in order], 2)
