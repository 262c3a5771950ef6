"""The public ops on images, in their usual layouts, and on masks. docs/images.md has the maths."""

from typing import Any, Literal

from roicomp.errors import ArgumentError
from roicomp.ops.box_arguments import box_table, is_list_of_images, join_images, require_format
from roicomp.ops.image_arguments import (
    Layout,
    bools_as_bools,
    checked_sides,
    dtype_name,
    image_operands,
    is_batch,
    sample_image,
)
from roicomp.ops.run_time_sizes import size_operand, size_tensor
from roicomp.ops.sampling import SamplingCall
from roicomp.ops.types import Array, ArrayLike, ArrayT, OutputSize, Scalar
from roicomp.runtime.adapters import adapter_of
from roicomp.trace.execution import call_op
from roicomp.trace.options import flag, scalar
from roicomp.trace.primitives.movement import as_tensor, pinned, reshaped
from roicomp.trace.pytorch import opaque
from roicomp.trace.sizes import Size, agree, example, examples, show
from roicomp.trace.tracing import Tensor, Trace
from roicomp_dialects.declarations import image_ops

_PASTE = SamplingCall(image_ops.PASTE_MASKS, ("masks",), refuses_pictures=False)
_WARPS = {(2, 3): image_ops.WARP_AFFINE, (3, 3): image_ops.WARP_PERSPECTIVE, (4, 2): image_ops.WARP_CORNERS}
"""By the shape of one transform."""


def _record_crop(
    trace: Trace,
    operands: dict[str, Any],
    height: Size,
    width: Size,
    layout: Layout,
    dtype: str | None,
    *options: Any,
) -> Tensor:
    if layout[0] != "N":
        operands = operands | {"boxes": box_table(trace, operands["boxes"])}
    return sample_image(image_ops.RESIZED_CROP, trace, operands, (height, width), layout, dtype, options)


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
    size = checked_sides(output_size, "output_size")
    require_format(boxes, box_format, "box_format")
    if is_batch(layout, batch_index) and is_list_of_images(boxes):
        boxes, batch_index = join_images(boxes, (4,), batch_index)
    operands = image_operands(image, size, fill, filter)
    operands["boxes"], operands["batch_index"] = boxes, batch_index
    options = (*size, layout, dtype_name(dtype), filter, antialias, box_format)
    return bools_as_bools(call_op(_record_crop, operands, options, out), image, dtype, out)


def _record_warp(
    trace: Trace,
    operands: dict[str, Any],
    inverse: bool,
    height: Size,
    width: Size,
    layout: Layout,
    dtype: str | None,
    *options: Any,
) -> Tensor:
    image = as_tensor(trace, operands["image"], "image")
    operands = operands | {"image": image}
    transforms = as_tensor(trace, operands.pop("transforms"), "transforms")
    if examples(transforms.shape) == [0]:
        transforms = reshaped(trace, transforms, (*transforms.shape, 2, 3))
        operands["batch_index"] = trace.full(0, transforms.shape[:1], "int32")
    definition = _WARPS.get(tuple(examples(transforms.shape[1:])))
    if definition is None:
        remedy = ". For one transform, pass transforms[None]" * (tuple(examples(transforms.shape)) in _WARPS)
        raise ArgumentError(
            "transforms must be matrices of shape [K, 2, 3] or [K, 3, 3], or corners of shape [K, 4, 2]; "
            f"got {show(transforms.shape)}{remedy}"
        )
    has_several = layout[0] == "N" and examples(image.shape[:1]) not in ([1], [None])
    if has_several and operands["batch_index"] is None:
        raise ArgumentError(
            "transforms for a batch of images need batch_index. With one transform for each image, "
            "pass batch_index=np.arange(len(transforms))"
        )
    for axis in (1, 2):
        transforms = pinned(trace, transforms, axis, "transforms")
    operands["boxes"] = reshaped(trace, transforms, (transforms.shape[0], definition.box_columns or 0))
    if definition is not image_ops.WARP_CORNERS:
        options = (*options, inverse)
    elif flag(inverse, "inverse"):
        raise ArgumentError("inverse applies to matrices; corners are always points in the image")
    return sample_image(definition, trace, operands, (height, width), layout, dtype, options)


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
    size = checked_sides(output_size, "output_size")
    if is_batch(layout, batch_index) and (row := _transform_shape(transforms)):
        transforms, batch_index = join_images(transforms, row, batch_index)
    operands = image_operands(image, size, fill, filter)
    operands["transforms"], operands["batch_index"] = transforms, batch_index
    options = (inverse, *size, layout, dtype_name(dtype), filter, border)
    return bools_as_bools(call_op(_record_warp, operands, options, out), image, dtype, out)


def _transform_shape(transforms: Any) -> tuple[int, ...] | None:
    """The shape of one transform, if `transforms` is a list with an array for each image."""
    shapes = [_leading_shape(x) for x in transforms] if isinstance(transforms, list | tuple) else []
    if shapes and set(shapes) == {(0,)}:
        return 2, 3
    return next((shape[1:] for shape in shapes if len(shape) == 3), None)


def _leading_shape(value: Any) -> tuple[int, ...]:
    """The shape of an array, or of nested lists as their first items have it."""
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
    pasted = _PASTE.record(trace, parts, (covers, thresholded))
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
    size = checked_sides(image_size, "image_size")
    require_format(boxes)
    operands = {"masks": masks, "boxes": boxes, "size": size_operand(size, masks)}
    operands["threshold"] = None if threshold is None else scalar(threshold, "threshold")
    pasted = call_op(_record_paste, operands, (size, covers))
    return pasted if threshold is None or isinstance(pasted, Tensor) else adapter_of(pasted).as_bool(pasted)
