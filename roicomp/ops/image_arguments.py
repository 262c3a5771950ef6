"""The forms that an image and its options may take, and how each becomes what a sampling op reads."""

from collections.abc import Sequence
from typing import Any, Literal

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.ops.run_time_sizes import checked_size, size_operand, size_tensor
from roicomp.ops.sampling import SamplingCall
from roicomp.runtime.arrays import FLOATS, Spec, stored_as
from roicomp.trace.options import choice, pair, scalar
from roicomp.trace.primitives.movement import as_tensor, broadcast_to, cast, pinned, reshaped
from roicomp.trace.sizes import Size, agree, examples, show, static
from roicomp.trace.tracing import Tensor, Trace, is_bool
from roicomp_dialects.declarations.sampling import SamplingDef
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

Layout = Literal["HWC", "CHW", "NHWC", "NCHW"]

MAX_SIDE = 2**20
PIXEL_TYPES = ("uint8", "uint16", *FLOATS)


def checked_sides(value: Any, name: str) -> tuple[Size, Size]:
    height, width = pair(value, name)
    return checked_size(height, name, MAX_SIDE), checked_size(width, name, MAX_SIDE)


def _has_mode(image: Any, *modes: str) -> bool:
    """Whether it is a PIL image with one of these modes, or a list that holds one."""
    if isinstance(image, list | tuple):
        return any([_has_mode(each, *modes) for each in image])
    return hasattr(type(image), "getpalette") and image.mode in modes


def bools_as_bools(result: Any, image: Any, dtype: Any, out: Any) -> Any:
    """A mask of bools is sampled as zeros and ones, and gives bools."""
    is_mask = is_bool(image) or _has_mode(image, "1")
    return result != 0 if is_mask and dtype is None and out is None else result


def image_operands(image: Any, size: tuple[Size, Size], fill: Any, filter: Any) -> dict[str, Any]:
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


def dtype_name(dtype: Any) -> str | None:
    """The launch cache compares options by value only if they are plain, as a string is."""
    return dtype if dtype is None or (type(dtype) is str and dtype in PIXEL_TYPES) else Spec((), dtype).dtype


def _transposed(trace: Trace, x: Tensor, axes: tuple[int, ...], layout: str) -> Tensor:
    """A transpose to a given layout. NumPy's must guess the layout, and which axis holds the colours."""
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


def sample_image(
    definition: SamplingDef,
    trace: Trace,
    operands: dict[str, Any],
    size: Sequence[Size],
    layout: Layout,
    dtype: str | None,
    options: Sequence[Any],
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
        "size": size_tensor(trace, operands["size"], size),
        "fill": _per_channel(trace, fill, static(maps.shape[1])),
    }
    interleaved = layout[-1] == "C" and not grey
    options = (*options, fill is not None, "no" if dtype in FLOATS else dtype)
    call = SamplingCall(definition, ("image",), refuses_pictures=False)
    result = cast(trace, call.record(trace, operands, options, channels_last=interleaved), dtype)
    if grey:
        return reshaped(trace, result, (result.shape[0], *result.shape[2:]))
    return _transposed(trace, result, (0, 2, 3, 1), "contiguous") if interleaved else result


def is_batch(layout: Any, batch_index: Any) -> bool:
    """Also checks the layout, and that only a batch has a `batch_index`."""
    batched = choice(layout, "layout", ("HWC", "CHW", "NHWC", "NCHW"))[0] == "N"
    if batch_index is not None and not batched:
        raise ArgumentError(f"batch_index needs a batch of images, with layout='N{layout}'")
    return batched
