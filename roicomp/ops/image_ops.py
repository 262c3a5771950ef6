"""The public ops on images, in their usual layouts, and on masks. docs/images.md has the maths."""

import sys
from typing import Any, Literal

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.ops.box_arguments import box_table, is_list_of_images, join_images
from roicomp.ops.run_time_sizes import checked_size, size_operand, size_tensor
from roicomp.ops.sampling import SamplingCall
from roicomp.ops.types import Array, ArrayLike, ArrayT, OutputSize, Scalar
from roicomp.runtime.arrays import FLOATS, Spec, stored_as
from roicomp.trace.execution import call_op
from roicomp.trace.options import choice, flag, pair, scalar
from roicomp.trace.primitives.movement import as_tensor, broadcast_to, cast, pinned, reshaped
from roicomp.trace.pytorch import is_exporting_onnx, is_torch_tensor, opaque
from roicomp.trace.sizes import Size, agree, example, examples, show, static
from roicomp.trace.tracing import Tensor, Trace, is_bool
from roicomp_dialects.declarations import image_ops
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

Layout = Literal["HWC", "CHW", "NHWC", "NCHW"]

MAX_SIDE = 2**20
PIXEL_TYPES = ("uint8", "uint16", *FLOATS)

_CROP, _PASTE = SamplingCall(image_ops.RESIZED_CROP), SamplingCall(image_ops.PASTE_MASKS)
_WARPS = {
    (2, 3): SamplingCall(image_ops.WARP_AFFINE),
    (3, 3): SamplingCall(image_ops.WARP_PERSPECTIVE),
    (4, 2): SamplingCall(image_ops.WARP_CORNERS),
}


def _checked_sides(value: Any, name: str) -> tuple[Size, Size]:
    height, width = pair(value, name)
    return checked_size(height, name, MAX_SIDE), checked_size(width, name, MAX_SIDE)


def _has_mode(image: Any, *modes: str) -> bool:
    """For a PIL image, or a batch of them."""
    if isinstance(image, list | tuple):
        return any([_has_mode(each, *modes) for each in image])
    return hasattr(type(image), "getpalette") and image.mode in modes


def _as_given(result: Any, image: Any, dtype: Any, out: Any) -> Any:
    """A mask of bools is sampled as zeros and ones, and gives bools."""
    return (
        result != 0 if dtype is None and out is None and (is_bool(image) or _has_mode(image, "1")) else result
    )


def _image_operands(image: Any, size: tuple[Size, Size], fill: Any, filter: Any) -> dict[str, Any]:
    if _has_mode(image, "P", "PA") and filter != "nearest":
        raise ArgumentError(
            "image holds a palette's indices, which cannot be blended. Pass image.convert('RGB'), "
            "or filter='nearest' to keep the indices"
        )
    if type(fill) in (int, float) and fill == 0:  # a simpler kernel serves the usual case
        fill = None
    elif not isinstance(fill, (list, tuple)):
        fill = scalar(fill, "fill", above=None)
    return {"image": image, "size": size_operand(size, image), "fill": fill}


def _dtype_name(dtype: Any) -> str | None:
    """A name can be an option of a cached launch, where a type cannot."""
    return dtype if dtype is None or (type(dtype) is str and dtype in PIXEL_TYPES) else Spec((), dtype).dtype


def _transposed(trace: Trace, x: Tensor, axes: tuple[int, ...], layout: str) -> Tensor:
    """Unlike a traced transpose, this has no need to guess a layout, or which axis holds colours."""
    result = (tuple([x.shape[axis] for axis in axes]), x.element, layout)
    return trace.emit("roi.transpose", result, (("axes", axes),), input=x)


def _as_maps(trace: Trace, x: Tensor, layout: str) -> Tensor:
    """The image as [N, C, H, W]. Nothing moves in memory."""
    found, batched = examples(x.shape), layout[0] == "N"
    if len(found) not in (len(layout), len(layout) - 1):
        remedy = f". For a batch, pass layout='N{layout}'" * (len(found) == 4)
        raise ArgumentError(
            f"image must have shape [{', '.join(layout)}], or no C if it is grey; got {show(x.shape)}{remedy}"
        )
    if len(found) > 2 and None not in found[-3:]:
        first, middle, last = found[-3:]
        grey = len(found) < len(layout)
        side, count, other = (first, last, "CHW") if layout[-1] == "C" and not grey else (last, first, "HWC")
        if side <= FEW_CHANNELS and min(middle, count) > 4 * FEW_CHANNELS:
            raise ArgumentError(
                f"image has shape {show(x.shape)}, which as {layout} would be {count} "
                f"{'grey images' if grey else 'channels'}. Pass layout='{'N' * (len(found) == 4)}{other}'"
            )
    if stored_as(x.element) not in PIXEL_TYPES:
        raise ArgumentTypeError(f"image must hold one of {', '.join(PIXEL_TYPES)}; got {x.element}")
    images = x.shape[:1] if batched else (1,)
    if len(found) < len(layout):
        return reshaped(trace, x, (*images, 1, *x.shape[-2:]))
    x = pinned(trace, x, layout.index("C"), "image")
    x = reshaped(trace, x, (*images, *x.shape[-3:]))
    return _transposed(trace, x, (0, 3, 1, 2), "channels_last") if layout[-1] == "C" else x


def _per_channel(trace: Trace, fill: Any, channels: Any) -> Tensor:
    if fill is None:
        return trace.full(0, (channels,), "float32")
    x = as_tensor(trace, fill, "fill")
    if not x.shape:
        return broadcast_to(trace, x, (channels,))
    if len(x.shape) != 1 or not agree(x.shape[0], channels):
        raise ArgumentError(
            f"fill must be a number, or one for each of the {channels} channels; got shape {show(x.shape)}"
        )
    return x


def _sample_image(
    call: SamplingCall,
    trace: Trace,
    operands: dict[str, Any],
    height: Size,
    width: Size,
    layout: str,
    dtype: str | None,
    *options: Any,
) -> Tensor:
    """Record a crop or a warp, between the changes of layout and type that surround it."""
    image = as_tensor(trace, operands["image"], "image")
    maps = _as_maps(trace, image, layout)
    dtype = choice(dtype or stored_as(image.element), "dtype", PIXEL_TYPES)
    if maps.element in ("float16", "bfloat16") and dtype != maps.element:
        maps = cast(trace, maps, "float32")  # or the result would be rounded twice
    grey, fill = len(image.shape) < len(layout), operands["fill"]
    operands = operands | {
        "image": maps,
        "size": size_tensor(trace, operands["size"], (height, width)),
        "fill": _per_channel(trace, fill, static(maps.shape[1])),
    }
    interleaved = layout[-1] == "C" and not grey
    options = (*options, fill is not None, "no" if dtype in FLOATS else dtype)
    result = cast(trace, call(trace, operands, False, interleaved, None, *options), dtype)
    if grey:
        return reshaped(trace, result, (result.shape[0], *result.shape[2:]))
    return _transposed(trace, result, (0, 2, 3, 1), "contiguous") if interleaved else result


def _check_layout(layout: Any, batch_index: Any) -> bool:
    """Whether the layout is that of a batch."""
    batched = choice(layout, "layout", ("HWC", "CHW", "NHWC", "NCHW"))[0] == "N"
    if batch_index is not None and not batched:
        raise ArgumentError(f"batch_index needs a batch of images, with layout='N{layout}'")
    return batched


def _check_format(boxes: Any, box_format: Any) -> None:
    """torchvision's `BoundingBoxes` know their own."""
    for each in boxes if isinstance(boxes, list | tuple) else [boxes]:
        if hasattr(each, "canvas_size") and (own := each.format.name.lower()) != box_format:
            raise ArgumentError(f"boxes are {own}, but box_format is {box_format!r}; pass box_format={own!r}")


def _record_crop(
    trace: Trace, operands: dict[str, Any], height: Size, width: Size, layout: str, *options: Any
) -> Tensor:
    if layout[0] != "N":
        operands = operands | {"boxes": box_table(trace, operands["boxes"])}
    return _sample_image(_CROP, trace, operands, height, width, layout, *options)


@opaque
def resized_crop(
    image: ArrayT,
    boxes: ArrayLike,
    output_size: OutputSize,
    *,
    filter: Literal["nearest", "bilinear", "bicubic", "area"] = "bilinear",
    antialias: bool = True,
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
    layout: Layout = "HWC",
    fill: Scalar | ArrayLike = 0,
    dtype: Any = None,
    batch_index: ArrayLike | None = None,
    out: Array | None = None,
) -> ArrayT:
    """Cut each box out of an image and resize it: [H, W, C] to [K, height, width, C], and so for any layout.

    Args:
        image: an array, tensor or PIL image of uint8, uint16 or floats, with any strides. C may be absent.
        boxes: [K, 4] in pixels, which may be fractional. For a batch, any form that `roi_align` takes.
        output_size: (height, width), or one int for both.
        filter: how to weigh the pixels.
        antialias: use Pillow's weights, which widen as a crop shrinks. Otherwise they are OpenCV's.
        box_format: corners; the first corner and the size; or the centre and the size.
        layout: the image's axes. The result has the same ones, with K in front in place of N.
        fill: what lies off the image: a number, or one for each channel. An empty box is all `fill`.
        dtype: the result's type, by default the image's. Integers are rounded once, and saturate.
        batch_index: [K], each box's image in a batch.
        out: an array to write the result to and return.
    """
    size = _checked_sides(output_size, "output_size")
    _check_format(boxes, box_format)
    if _check_layout(layout, batch_index) and is_list_of_images(boxes):
        boxes, batch_index = join_images(boxes, (4,), batch_index)
    operands = _image_operands(image, size, fill, filter)
    operands["boxes"], operands["batch_index"] = boxes, batch_index
    options = (*size, layout, _dtype_name(dtype), filter, antialias, box_format)
    return _as_given(call_op(_record_crop, operands, options, out), image, dtype, out)


def _record_warp(
    trace: Trace,
    operands: dict[str, Any],
    inverse: Any,
    height: Size,
    width: Size,
    layout: str,
    *options: Any,
) -> Tensor:
    image = as_tensor(trace, operands["image"], "image")
    operands = operands | {"image": image}
    transforms = as_tensor(trace, operands.pop("transforms"), "transforms")
    if examples(transforms.shape) == [0]:
        transforms = reshaped(trace, transforms, (*transforms.shape, 2, 3))
        operands["batch_index"] = trace.full(0, transforms.shape[:1], "int32")
    call = _WARPS.get(tuple(examples(transforms.shape[1:])))
    if call is None:
        remedy = ". For one transform, pass transforms[None]" * (tuple(examples(transforms.shape)) in _WARPS)
        raise ArgumentError(
            "transforms must be matrices of shape [K, 2, 3] or [K, 3, 3], or corners of shape [K, 4, 2]; "
            f"got {show(transforms.shape)}{remedy}"
        )
    if (
        layout[0] == "N"
        and operands["batch_index"] is None
        and examples(image.shape[:1]) not in ([1], [None])
    ):
        raise ArgumentError(
            "transforms for a batch of images need batch_index. With one transform for each image, "
            "pass batch_index=np.arange(len(transforms))"
        )
    for axis in (1, 2):
        transforms = pinned(trace, transforms, axis, "transforms")
    operands["boxes"] = reshaped(trace, transforms, (transforms.shape[0], call.definition.box_columns or 0))
    if call.definition is not image_ops.WARP_CORNERS:
        options = (*options, inverse)
    elif flag(inverse, "inverse"):
        raise ArgumentError("inverse applies to matrices; corners are always points in the image")
    return _sample_image(call, trace, operands, height, width, layout, *options)


@opaque
def warp(
    image: ArrayT,
    transforms: ArrayLike,
    output_size: OutputSize,
    *,
    filter: Literal["nearest", "bilinear", "bicubic"] = "bilinear",
    border: Literal["constant", "replicate", "reflect"] = "constant",
    inverse: bool = False,
    layout: Layout = "HWC",
    fill: Scalar | ArrayLike = 0,
    dtype: Any = None,
    batch_index: ArrayLike | None = None,
    out: Array | None = None,
) -> ArrayT:
    """Cut a patch out of an image for each transform, as OpenCV's `warpAffine` and `warpPerspective` do.

    Args:
        transforms: [K, 2, 3] or [K, 3, 3] matrices from the image to the result. Or [K, 4, 2] corners (x, y),
            clockwise from the top left, which go to (0, 0), (width, 0), (width, height) and (0, height).
            For a batch, give `batch_index` too, or a list with an array for each image.
        border: what lies off the image: `fill`, the nearest pixel, or the image's mirror image.
        inverse: the matrices map the result to the image, as with `cv2.WARP_INVERSE_MAP`.

    The rest is as for `resized_crop`.
    """
    size = _checked_sides(output_size, "output_size")
    if _check_layout(layout, batch_index) and (row := _transform_shape(transforms)):
        transforms, batch_index = join_images(transforms, row, batch_index)
    operands = _image_operands(image, size, fill, filter)
    operands["transforms"], operands["batch_index"] = transforms, batch_index
    options = (inverse, *size, layout, _dtype_name(dtype), filter, border)
    return _as_given(call_op(_record_warp, operands, options, out), image, dtype, out)


def _transform_shape(transforms: Any) -> tuple[int, ...] | None:
    """That of one transform, if these are a list with an array for each image."""
    shapes = [_leading_shape(x) for x in transforms] if isinstance(transforms, list | tuple) else []
    if shapes and set(shapes) == {(0,)}:
        return 2, 3
    return next((shape[1:] for shape in shapes if len(shape) == 3), None)


def _leading_shape(value: Any) -> tuple[int, ...]:
    """Nested lists go by their first items."""
    if isinstance(value, list | tuple):
        return len(value), *(_leading_shape(value[0]) if value else ())
    return tuple(examples(getattr(value, "shape", ())))


def _record_paste(trace: Trace, operands: dict[str, Any], size: Any, covers: Any) -> Tensor:
    masks, boxes = as_tensor(trace, operands["masks"], "masks"), box_table(trace, operands["boxes"])
    if examples(masks.shape) == [0]:
        masks = reshaped(trace, masks, (*masks.shape, 1, 1))
    if len(masks.shape) != 3 or not agree(masks.shape[0], boxes.shape[0]):
        remedy = ". Pass masks[:, 0]" * (len(masks.shape) == 4 and example(masks.shape[1]) == 1)
        raise ArgumentError(
            f"masks must have shape [K, h, w] for boxes of {show(boxes.shape)}, "
            f"got {show(masks.shape)}{remedy}"
        )
    thresholded = operands["threshold"] is not None
    parts = {
        "masks": reshaped(trace, masks, (masks.shape[0], 1, *masks.shape[1:])),
        "size": size_tensor(trace, operands["size"], size),
        "places": boxes,
        "threshold": operands["threshold"] if thresholded else 0.0,
    }
    pasted = _PASTE(trace, parts, False, False, None, covers, thresholded)
    shape = (pasted.shape[0], *pasted.shape[2:])
    return trace.emit(
        "roi.reshape", (shape, "bool" if thresholded else pasted.element, "contiguous"), input=pasted
    )


@opaque
def paste_masks(
    masks: ArrayT,
    boxes: ArrayLike,
    image_size: OutputSize,
    *,
    threshold: Scalar | None = 0.5,
    covers: Literal["box", "image"] = "box",
) -> ArrayT:
    """Put each small mask in its place in an image of its own: [K, h, w] to bool [K, height, width].

    Args:
        masks: [K, h, w] probabilities or logits.
        boxes: [K, 4] rows of (x1, y1, x2, y2) in the image's pixels. An empty box pastes nothing.
        image_size: (height, width).
        threshold: where the resized mask turns true. None gives the resized mask itself, as floats.
        covers: a mask spans its "box", as in detectron2. Or it spans the whole "image" and only its box is
            kept, as in YOLO's segmentation.
    """
    size = _checked_sides(image_size, "image_size")
    operands = {"masks": masks, "boxes": boxes, "size": size_operand(size, masks)}
    operands["threshold"] = None if threshold is None else scalar(threshold, "threshold")
    pasted = call_op(_record_paste, operands, (size, covers))
    if threshold is None or isinstance(pasted, Tensor):
        return pasted
    if is_exporting_onnx():  # ONNX has no view as another type
        return pasted != 0
    return pasted.view(sys.modules["torch"].bool if is_torch_tensor(pasted) else np.bool_)
