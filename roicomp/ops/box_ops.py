"""The public box ops. `roi_align` describes the arguments that they share; docs/ops.md has the maths."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Literal, overload

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.ops.backward import Backward
from roicomp.ops.sampling import SamplingCall
from roicomp.ops.types import Array, ArrayLike, ArrayT, OutputSize, Scalar
from roicomp.trace.options import check, scalar
from roicomp.trace.pytorch import opaque
from roicomp_dialects.declarations import sampling_ops as declared
from roicomp_dialects.limits import MAX_LEVELS

_ALIGN = SamplingCall(declared.ALIGN)
_ALIGN_BACKWARD = Backward(declared.ALIGN)
_POOL = SamplingCall(declared.POOL)
_PS_ALIGN = SamplingCall(declared.PS_ALIGN)
_PS_POOL = SamplingCall(declared.PS_POOL)
_ROTATED = SamplingCall(declared.ALIGN_ROTATED)
_PRECISE = SamplingCall(declared.PRECISE_POOL)
_CROP = SamplingCall(declared.CROP_AND_RESIZE, scalars=("fill",))
_DEFORM = SamplingCall(declared.DEFORM_POOL)


def _one_map(input: Array, spatial_scale: Scalar) -> dict[str, Any]:
    return {"input": input, "spatial_scale": scalar(spatial_scale, "spatial_scale")}


def _require_order(finer: float, coarser: float) -> None:
    if finer < coarser:
        raise ArgumentError(
            f"spatial_scales must go from the finest (largest) to the coarsest, got {finer} before {coarser}"
        )


@cache
def _multiscale(levels: int) -> SamplingCall:
    maps, scales = (tuple(f"{name}[{k}]" for k in range(levels)) for name in ("inputs", "spatial_scales"))
    return SamplingCall(declared.MULTISCALE_ALIGN, maps, scales)


@opaque
def roi_align(
    input: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    spatial_scale: Scalar = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: Literal["avg", "max", "corner_max"] = "avg",
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """Pool each box to a grid of bins by bilinear sampling: [N, C, H, W] to [K, C, P, Q].

    Args:
        input: [N, C, H, W] with any strides, of floats or uint8. uint8 gives float32.
        boxes: [K, 5] rows of (image, x1, y1, x2, y2), or [K, 4], or a list with one [L, 4] array per image.
        output_size: P, or (P, Q).
        spatial_scale: pixels of `input` per unit of the boxes, such as 0.25 for a map of stride 4.
        sampling_ratio: samples per bin and axis; 0 or less takes as many as the bin has pixels.
        aligned: shift by half a pixel, so that pixel centres are at 0.5. Otherwise a box is at least 1 pixel.
        mode: "avg" or "max" of the samples, or ONNX's "corner_max".
        batch_index: [K] images for [K, 4] boxes. It may be left out when N is 1.
        padded: let image -1 mark an unused row, which gives zeros.
        channels_last: store the result as [K, P, Q, C]. Its shape stays [K, C, P, Q].
        out: an array to write the result to and return.
    """
    operands, options = _one_map(input, spatial_scale), (output_size, sampling_ratio, aligned, mode)
    return _ALIGN.apply(operands, boxes, batch_index, options, padded, channels_last, out)


@opaque
def roi_align_backward(
    grad: ArrayT,
    boxes: ArrayLike,
    input_shape: Sequence[int],
    spatial_scale: Scalar = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """Average `roi_align`'s gradient for its input: `grad` [K, C, P, Q] to `input_shape` (N, C, H, W)."""
    options = (sampling_ratio, aligned, "avg")
    return _ALIGN_BACKWARD.apply_to(
        grad, boxes, input_shape, spatial_scale, options, batch_index, padded, channels_last, out
    )


@overload
def roi_pool(
    input: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    spatial_scale: Scalar = 1.0,
    *,
    return_argmax: Literal[False] = False,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT: ...


@overload
def roi_pool(
    input: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    spatial_scale: Scalar = 1.0,
    *,
    return_argmax: Literal[True],
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> tuple[ArrayT, ArrayT]: ...


@opaque
def roi_pool(
    input: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    spatial_scale: Scalar = 1.0,
    *,
    return_argmax: bool = False,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """The maximum of each bin, on boxes rounded to whole pixels: [N, C, H, W] to [K, C, P, Q].

    `return_argmax` adds an int32 result with each maximum's h*W + w, or -1 for an empty bin.
    The other arguments are as for `roi_align`.
    """
    operands, options = _one_map(input, spatial_scale), (output_size, return_argmax)
    return _POOL.apply(operands, boxes, batch_index, options, padded, channels_last, out)


@opaque
def ps_roi_align(
    input: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    spatial_scale: Scalar = 1.0,
    sampling_ratio: int = -1,
    *,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """Position-sensitive, aligned `roi_align`: [N, C*P*Q, H, W] to [K, C, P, Q].

    Bin (p, q) of channel c reads input channel (c*P + p)*Q + q. The arguments are as for `roi_align`.
    """
    operands, options = _one_map(input, spatial_scale), (output_size, sampling_ratio)
    return _PS_ALIGN.apply(operands, boxes, batch_index, options, padded, channels_last, out)


@opaque
def ps_roi_pool(
    input: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    spatial_scale: Scalar = 1.0,
    *,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """Position-sensitive mean pooling, on boxes rounded to pixels: [N, C*P*Q, H, W] to [K, C, P, Q].

    The arguments are as for `roi_align`.
    """
    operands, options = _one_map(input, spatial_scale), (output_size,)
    return _PS_POOL.apply(operands, boxes, batch_index, options, padded, channels_last, out)


@opaque
def roi_align_rotated(
    input: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    spatial_scale: Scalar = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    *,
    clockwise: bool = False,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """Average `roi_align` on rows of (image, cx, cy, w, h, radians): [N, C, H, W] to [K, C, P, Q].

    A positive angle turns a box counter-clockwise on screen, unless `clockwise`.
    The other arguments are as for `roi_align`, with one more column in each form of `boxes`.
    """
    operands, options = _one_map(input, spatial_scale), (output_size, sampling_ratio, aligned, clockwise)
    return _ROTATED.apply(operands, boxes, batch_index, options, padded, channels_last, out)


@opaque
def precise_roi_pool(
    input: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    spatial_scale: Scalar = 1.0,
    *,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """The exact mean of the bilinear surface over each bin (PrRoIPool): [N, C, H, W] to [K, C, P, Q].

    The arguments are as for `roi_align`.
    """
    operands, options = _one_map(input, spatial_scale), (output_size,)
    return _PRECISE.apply(operands, boxes, batch_index, options, padded, channels_last, out)


@opaque
def deform_roi_pool(
    input: ArrayT,
    boxes: ArrayLike,
    offset: ArrayLike,
    output_size: OutputSize,
    spatial_scale: Scalar = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
    *,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """Aligned `roi_align` in which each bin is moved, as in mmcv: [N, C, H, W] to [K, C, P, Q].

    `offset` is [K, 2, P, Q], x first. A bin moves by `gamma * offset` times its box's width or height.
    The other arguments are as for `roi_align`.
    """
    operands, options = _one_map(input, spatial_scale), (output_size, sampling_ratio, gamma)
    operands["offset"] = offset
    return _DEFORM.apply(operands, boxes, batch_index, options, padded, channels_last, out)


@opaque
def crop_and_resize(
    input: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    *,
    method: Literal["bilinear", "nearest"] = "bilinear",
    fill: Scalar = 0.0,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """One "bilinear" or "nearest" sample for each output: [N, C, H, W] to [K, C, P, Q].

    Boxes are (x1, y1, x2, y2), where 0 and 1 are the centres of the first and last pixel. A sample off the
    map gives `fill`. The other arguments are as for `roi_align`.
    """
    operands, options = {"input": input, "fill": scalar(fill, "fill", above=None)}, (output_size, method)
    return _CROP.apply(operands, boxes, batch_index, options, padded, channels_last, out)


@opaque
def multiscale_roi_align(
    inputs: Sequence[ArrayT],
    boxes: ArrayLike,
    output_size: OutputSize,
    spatial_scales: Sequence[Scalar] | Array,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    levels: ArrayLike | None = None,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """Average `roi_align`, each box from one level of a pyramid: maps [N, C, H_l, W_l] to [K, C, P, Q].

    `inputs` and `spatial_scales` go from the finest level to the coarsest. A box of side `canonical_scale`
    goes to the level of scale 2^-canonical_level, and each doubling of its side goes one level coarser.
    `levels` [K] overrides that with indices into `inputs`. The other arguments are as for `roi_align`.
    """
    if not isinstance(inputs, (tuple, list)):
        raise ArgumentTypeError(f"inputs must be a list of [N, C, H, W] arrays, got {type(inputs).__name__}")
    if not 1 <= len(inputs) <= MAX_LEVELS:
        raise ArgumentError(f"inputs must hold 1 to {MAX_LEVELS} maps, got {len(inputs)}")
    given = spatial_scales.tolist() if isinstance(spatial_scales, np.ndarray) else spatial_scales
    if not isinstance(given, (tuple, list)) or len(given) != len(inputs):
        raise ArgumentError(
            f"spatial_scales must be a list of {len(inputs)} scales, one per map; got {given!r}"
        )
    scales = [scalar(scale, "spatial_scales", above=0) for scale in given]
    for finer, coarser in pairwise(scales if levels is None else ()):
        if not (type(finer) is type(coarser) is float and finer >= coarser):
            check(_require_order, finer, coarser)
    call = _multiscale(len(inputs))
    operands = dict(zip(call.maps + call.scalars, (*inputs, *scales)), levels=levels)
    options = (output_size, sampling_ratio, aligned, canonical_scale, canonical_level)
    return call.apply(operands, boxes, batch_index, options, padded, channels_last, out)
