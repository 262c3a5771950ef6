"""The forms that `boxes` may take, and how each becomes one table of coordinates and its batch indices."""

from typing import Any

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.runtime.adapters import adapter_for, adapter_of
from roicomp.runtime.arrays import is_ready
from roicomp.trace.primitives.movement import as_tensor, concatenate, holds_traced, pinned, reshaped, sliced
from roicomp.trace.pytorch import concrete, is_torch_tensor
from roicomp.trace.scope import trace_of
from roicomp.trace.sizes import example, examples, shapes_agree, show, static
from roicomp.trace.tracing import Tensor, Trace, as_given


def require_format(boxes: Any, wanted: str = "xyxy", option: str = "") -> None:
    """torchvision's `BoundingBoxes` have a format of their own. `option` is the op's argument for it."""
    if type(boxes) is np.ndarray:
        return
    for each in map(as_given, boxes if isinstance(boxes, (list, tuple)) else [boxes]):
        if hasattr(each, "canvas_size") and (own := each.format.name.lower()) != wanted:
            remedy = f"pass {option}={own!r}" if option else "use torchvision's convert_bounding_box_format"
            raise ArgumentError(f"boxes are {own}, but would be read as {wanted}; {remedy}")


def is_list_of_images(boxes: Any) -> bool:
    return isinstance(boxes, (list, tuple)) and (not boxes or any(map(_is_image, boxes)))


def _is_image(item: Any) -> bool:
    """Whether an item of a list of boxes holds an image's boxes, rather than one box or one number."""
    if isinstance(item, (list, tuple)):
        return not item or isinstance(item[0], list | tuple) or len(getattr(item[0], "shape", ())) > 0
    shape: Any = getattr(item, "shape", ())
    return len(shape) > 1 or (len(shape) == 1 and example(shape[0]) == 0)


def _first_traced(value: Any) -> Any:
    return _first_traced(next(filter(holds_traced, value))) if isinstance(value, list | tuple) else value


def join_images(images: Any, row: tuple[int, ...], batch_index: Any) -> tuple[Any, Any]:
    """One table of shape [K, *row] and its batch indices. Outside a graph, any N then shares one kernel."""
    if batch_index is not None:
        if images:
            raise ArgumentError("a list of boxes for each image needs no batch_index; drop one of them")
        return _join_tables({}, row)[0], batch_index
    if all([(is_ready(x) or is_torch_tensor(x)) and x.shape[1:] == row for x in images]):
        return _join_tables(dict(enumerate(images)), row)
    trace = trace_of(_first_traced(images)) if holds_traced(images) else None
    parts: dict[int, Any] = {}
    for image, given in enumerate(images):
        name = f"boxes[{image}]"
        if trace:
            part: Any = as_tensor(trace, given, name)
        else:
            part = adapter_of(given).accept(given, name)
        if shapes_agree(tuple(map(concrete, part.shape[1:])), row):
            parts[image] = part
        elif examples(part.shape) != [0]:
            raise ArgumentError(f"{name} must have shape [L, {show(row)[1:]}, got {show(part.shape)}")
    if trace and parts:
        indices = [trace.full(image, part.shape[:1], "int32") for image, part in parts.items()]
        return concatenate(trace, list(parts.values())), concatenate(trace, indices)
    return _join_tables(parts, row)


def _join_tables(parts: dict[int, Any], row: tuple[int, ...]) -> tuple[Any, Any]:
    if not parts:
        return np.empty((0, *row), np.float32), np.empty(0, np.int64)
    return adapter_for(parts.values()).join_images(parts)


def per_box(trace: Trace, value: Any, name: str, boxes: Tensor) -> Tensor:
    x = as_tensor(trace, value, name)
    if not shapes_agree(x.shape, boxes.shape[:1]):
        raise ArgumentError(
            f"{name} must have shape {show(boxes.shape[:1])}, one per box; got {show(x.shape)}"
        )
    return x


def _as_table(trace: Trace, given: Any, columns: int) -> Tensor:
    """The boxes, with a static number of columns. `np.array([])` means no boxes, and gets `columns`."""
    boxes = as_tensor(trace, given, "boxes")
    if examples(boxes.shape) == [0]:
        return reshaped(trace, boxes, (*boxes.shape, columns))
    return pinned(trace, boxes, 1, "boxes") if len(boxes.shape) == 2 else boxes


def box_table(trace: Trace, given: Any) -> Tensor:
    """The boxes of one image, as [K, 4]."""
    boxes = _as_table(trace, given, 4)
    found = examples(boxes.shape)
    if len(found) == 2 and found[1] > 4:
        raise ArgumentError(
            f"boxes must have shape [K, 4], got {show(boxes.shape)}. If the further columns are a detector's "
            "scores and classes, pass boxes[:, :4]"
        )
    if found[1:] != [4]:
        remedy = ". For one box, pass [box]" * (found == [4])
        raise ArgumentError(f"boxes must have shape [K, 4], got {show(boxes.shape)}{remedy}")
    return boxes


def split_boxes(
    trace: Trace, given: Any, batch: Any, maps: list[Tensor], columns: int
) -> tuple[Tensor, Tensor]:
    """The coordinates and the batch indices. Where there are no indices, this pins N to 1 in `maps`."""
    boxes = _as_table(trace, given, columns + (batch is None))
    rows = boxes.shape[:1]
    found = static(boxes.shape[1]) if len(boxes.shape) == 2 else None
    if found == columns + 1 and batch is None:
        batch = reshaped(trace, sliced(trace, boxes, 1, 0, 1), rows)
        return sliced(trace, boxes, 1, 1, columns), batch
    if found != columns:
        forms = f"[K, {columns + 1}], [K, {columns}] with batch_index, or a list of [L, {columns}] arrays"
        given = show(boxes.shape) + " with batch_index" * (batch is not None)
        remedy = ". Leave out a detector's scores and classes" * ((found or 0) > columns + (batch is None))
        raise ArgumentError(f"boxes must be {forms}; got {given}{remedy}")
    if batch is not None:
        return boxes, per_box(trace, batch, "batch_index", boxes)
    images = example(maps[0].shape[0])
    if images not in (1, None):
        raise ArgumentError(f"boxes of shape [K, {columns}] need batch_index unless N is 1, got N = {images}")
    maps[0] = pinned(trace, maps[0], 0, "input", 1)
    return boxes, trace.full(0, rows, "int32")
