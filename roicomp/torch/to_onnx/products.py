"""Separable filters as matrix products over whole maps, for the ops that ONNX has nothing closer to."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from roicomp.torch.to_onnx.nodes import assume, positions


def separable_sums(product: Callable[..., Tensor], x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`product(x, rows, columns)` for maps [N, C, H, W], with weights [K, P, H] and [K, Q, W].

    A weight of 0 would not keep a NaN or an infinity out of a sum. So those pixels are left out, and then
    counted for each bin: all of them, and the infinities by their signs.
    """
    finite = x.abs() < math.inf
    sums = product(torch.where(finite, x, 0), rows, columns)
    # Only the columns that hold such pixels need counting. Column 0 keeps their list from being empty.
    spoilt = (~finite).to(x.dtype)
    suspects = (spoilt.sum((0, 1, 2)) + (positions(x.shape[3], x) == 0).to(x.dtype)).nonzero()[:, 0]
    assume(suspects.shape[0] >= 1)
    x, signs = x.index_select(3, suspects), (rows.sign(), columns.index_select(2, suspects).sign())
    count = product(spoilt.index_select(3, suspects), *[each.abs() for each in signs])
    balance = product((x == math.inf).to(x.dtype) - (x == -math.inf).to(x.dtype), *signs)
    return torch.where(count == 0, sums, torch.where(balance.abs() == count, balance * math.inf, math.nan))


def weighted(x: Tensor, batch: Tensor, rows: Tensor, columns: Tensor, by_bin: bool) -> Tensor:
    """The sums [K, C, P, Q] of each box's own image. With `by_bin`, each bin has channels of its own."""
    return separable_sums(partial(_over_images, batch, by_bin), x, rows, columns)


def _over_images(batch: Tensor, by_bin: bool, x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The images are stacked, and other images' rows weigh 0."""
    (images, channels, height, width), size = x.shape, (rows.shape[1], columns.shape[1])
    own = (batch[:, None] == positions(images, batch)).to(x.dtype)
    rows = (own[:, :, None] * rows.transpose(0, 1)[:, :, None]).reshape(size[0], -1, images * height)
    if not by_bin:
        sums = rows @ x.transpose(1, 2).reshape(images * height, -1)
        return (sums.reshape(size[0], -1, channels, width) @ columns.transpose(1, 2)).permute(1, 2, 0, 3)
    x = x.reshape(images, -1, *size, height, width)
    sums = rows @ x.permute(2, 0, 4, 1, 3, 5).reshape(size[0], images * height, -1)
    return (
        (sums.reshape(size[0], -1, x.shape[1], size[1], width) * columns[:, None]).sum(4).permute(1, 2, 0, 3)
    )
