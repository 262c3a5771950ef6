"""What all box ops share: the forms of `boxes`, the checks of maps and options, and the traced op."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.gpu.arrays import is_cupy_array, join_cupy_images
from roicomp.graph.graph import Exact
from roicomp.runtime.arrays import FLOATS, as_array, is_ready, stored_as
from roicomp.trace.execution import call_op
from roicomp.trace.fingerprints import version_of
from roicomp.trace.movement import as_tensor, concatenate, holds_traced, pinned, reshaped, sliced
from roicomp.trace.options import choice, flag, integer, positive_constant, scalar
from roicomp.trace.pytorch import concrete, is_torch_tensor, opaque, torch_calls
from roicomp.trace.scope import trace_error, trace_of
from roicomp.trace.sizes import agree, example, examples, shapes_agree, show, static
from roicomp.trace.tracing import Tensor, TensorType, Trace
from roicomp.trace.trees import rebuild
from roicomp_dialects.limits import MAX_BINS, MAX_CANONICAL_LEVEL, MAX_SAMPLING_RATIO

_OPTIONS: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "sampling_ratio": (
        "ratio",
        lambda value, name: max(integer(value, name, -math.inf, MAX_SAMPLING_RATIO), 0),
    ),
    "aligned": ("aligned", flag),
    "clockwise": ("clockwise", flag),
    "return_argmax": ("argmax", flag),
    "mode": ("mode", partial(choice, choices=("avg", "max", "corner_max"))),
    "method": ("method", partial(choice, choices=("bilinear", "nearest"))),
    "canonical_scale": ("canonical_scale", positive_constant),
    "canonical_level": (
        "canonical_level",
        partial(integer, low=-MAX_CANONICAL_LEVEL, high=MAX_CANONICAL_LEVEL),
    ),
}
"""For each option of a built-in op: its attribute, and its check."""


def result_element(x: Tensor, name: str) -> str:
    if x.element not in FLOATS and stored_as(x.element) != "uint8":
        raise ArgumentTypeError(f"{name} must hold {', '.join(FLOATS)} or uint8; got {x.element}")
    return x.element if x.element in FLOATS else "float32"


def _is_image(item: Any) -> bool:
    """Whether an item of a list of boxes holds an image's boxes, rather than one box or one number."""
    if isinstance(item, (list, tuple)):
        return not item or isinstance(item[0], list | tuple) or len(getattr(item[0], "shape", ())) > 0
    shape: Any = getattr(item, "shape", ())
    return len(shape) > 1 or (len(shape) == 1 and example(shape[0]) == 0)


def _traced_in(value: Any) -> Any:
    return _traced_in(next(filter(holds_traced, value))) if isinstance(value, list | tuple) else value


def _join_images(images: Sequence[Any], columns: int) -> tuple[Any, Any]:
    """One [K, columns] table and its batch indices. Outside a graph, any N then shares one kernel."""
    plain = [
        x for x in images if (is_ready(x) or is_torch_tensor(x)) and x.ndim == 2 and x.shape[1] == columns
    ]
    if len(plain) == len(images):
        return _join_tables(dict(enumerate(images)), columns)
    trace = trace_of(_traced_in(images)) if holds_traced(images) else None
    parts: dict[int, Any] = {}
    for image, given in enumerate(images):
        name = f"boxes[{image}]"
        if trace:
            part: Any = as_tensor(trace, given, name)
        else:
            part = given if is_torch_tensor(given) or is_cupy_array(given) else as_array(given, name)
        if len(part.shape) == 2 and agree(concrete(part.shape[1]), columns):
            parts[image] = part
        elif examples(part.shape) != [0]:
            raise ArgumentError(f"{name} must have shape [L, {columns}], got {show(part.shape)}")
    if trace and parts:
        indices = [trace.full(image, part.shape[:1], "int32") for image, part in parts.items()]
        return concatenate(trace, list(parts.values())), concatenate(trace, indices)
    return _join_tables(parts, columns)


def _join_tables(parts: dict[int, Any], columns: int) -> tuple[Any, Any]:
    tables = list(parts.values())
    if not tables:
        return np.empty((0, columns), np.float32), np.empty(0, np.int64)
    if {*map(type, tables)} != {np.ndarray}:
        return (
            torch_calls().join_images(parts) if any(map(is_torch_tensor, tables)) else join_cupy_images(parts)
        )
    if len({table.dtype for table in tables}) > 1:
        tables = [table.astype(np.float64) for table in tables]
    return np.concatenate(tables), np.array(list(parts)).repeat([*map(len, tables)])


def _per_box(trace: Trace, value: Any, name: str, boxes: Tensor) -> Tensor:
    x = as_tensor(trace, value, name)
    if not shapes_agree(x.shape, boxes.shape[:1]):
        raise ArgumentError(
            f"{name} must have shape {show(boxes.shape[:1])}, one per box; got {show(x.shape)}"
        )
    return x


def _checked_maps(trace: Trace, named: Sequence[tuple[str, Any]]) -> list[Tensor]:
    maps: list[Tensor] = []
    for name, value in named:
        x = as_tensor(trace, value, name)
        if len(x.shape) != 4:
            raise ArgumentError(f"{name} must have shape [N, C, H, W], got {show(x.shape)}")
        result_element(x, name)
        if maps and stored_as(x.element) != stored_as(maps[0].element):
            raise ArgumentTypeError(f"{name} must hold {maps[0].element} like the first map, got {x.element}")
        if maps and not shapes_agree(x.shape[:2], maps[0].shape[:2]):
            raise ArgumentError(f"{name} must share N and C with {show(maps[0].shape)}, got {show(x.shape)}")
        maps.append(pinned(trace, x, 1, name))
    return maps


def _checked_size(output_size: Any) -> tuple[int, int]:
    pair = (
        output_size.tolist()
        if isinstance(output_size, np.ndarray) or is_torch_tensor(output_size)
        else output_size
    )
    pair = pair if isinstance(pair, (tuple, list)) else (pair, pair)
    if len(pair) != 2:
        raise ArgumentError(f"output_size must be an int or (rows, columns), got {output_size!r}")
    return integer(pair[0], "output_size", 0, MAX_BINS), integer(pair[1], "output_size", 0, MAX_BINS)


def _checked_scalar(trace: Trace, value: Any, name: str) -> Tensor:
    x = as_tensor(trace, value, name)
    if x.shape:
        raise ArgumentError(f"{name} must be one number, got shape {show(x.shape)}")
    return x


@dataclass(frozen=True, eq=False)
class BoxKind:
    """What tracing must know about a box op, without importing its dialect."""

    op: str | type
    options: tuple[str, ...] = ()
    columns: int = 4
    position_sensitive: bool = False
    version: int | None = None
    """Of a user's op, whose definition may change."""

    def apply(
        self,
        operands: dict[str, Any],
        boxes: Any,
        batch_index: Any,
        options: tuple[Any, ...],
        padded: Any,
        channels_last: Any,
        out: Any,
    ) -> Any:
        """Run or trace the op. `operands` has the maps, then their scalars; `options` starts with size."""
        if isinstance(boxes, (list, tuple)) and (not boxes or any(map(_is_image, boxes))):
            if batch_index is not None and boxes:
                raise ArgumentError("a list of boxes for each image needs no batch_index; drop one of them")
            boxes, indices = _join_images(boxes, self.columns)
            batch_index = indices if batch_index is None else batch_index
        if out is not None and (isinstance(out, np.ndarray) or is_cupy_array(out)):
            channels_last = out.ndim == 4 and not out.flags.c_contiguous and out.strides[1] == out.itemsize
        elif out is not None and is_torch_tensor(out):
            channels_last = out.ndim == 4 and not out.is_contiguous() and bool(out.stride(1) == 1)
        operands["boxes"], operands["batch_index"] = boxes, batch_index
        return call_op(self, operands, (padded, channels_last, *options), out)

    def __call__(
        self,
        trace: Trace,
        operands: dict[str, Any],
        padded: Any,
        channels_last: Any,
        output_size: Any,
        *options: Any,
        cotangent: Tensor | None = None,
    ) -> Any:
        boxes, batch, levels = (
            operands.pop("boxes"),
            operands.pop("batch_index"),
            operands.pop("levels", None),
        )
        named = list(operands.items())
        maps = _checked_maps(trace, named[: len(named) // 2])
        scalars = [_checked_scalar(trace, value, name) for name, value in named[len(maps) :]]
        size = _checked_size(output_size)
        boxes, batch = self._split_boxes(trace, as_tensor(trace, boxes, "boxes"), batch, maps)
        groups = {"maps": maps, "boxes": boxes, "batch": batch, "scalars": scalars}
        if levels is not None:
            groups["levels"] = _per_box(trace, levels, "levels", boxes)
        shape = (boxes.shape[0], self._channels(maps[0], size), *size)
        _refuse_empty_maps(named, maps, boxes)

        attributes = [
            ("size", size),
            ("padded", flag(padded, "padded")),
            *map(self._attribute, self.options, options),
        ]
        layout = "channels_last" if flag(channels_last, "channels_last") else "contiguous"
        results: list[TensorType] = [(shape, result_element(maps[0], "input"), layout)]
        if cotangent is not None:
            if not shapes_agree(cotangent.shape, shape):
                raise ArgumentError(f"grad must have shape {show(shape)}, got {show(cotangent.shape)}")
            groups["cotangent"] = cotangent
            attributes.append(("wrt", "maps"))
            results = [(maps[0].shape, cotangent.element, layout)]
        elif ("argmax", True) in attributes:
            results.append((shape, "int32", layout))
        trace.depend_on(self.version)
        outputs = trace.emit_many(self.op, results, tuple(attributes), (), groups)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _attribute(self, name: str, value: Any) -> tuple[str, Any]:
        if isinstance(self.op, type):  # its own verifier checks an external op's attributes
            return name, Exact(_constant(value, name))
        attribute, check = _OPTIONS[name]
        return attribute, check(value, name)

    def _channels(self, x: Tensor, size: tuple[int, int]) -> int:
        channels, bins = static(x.shape[1]), size[0] * size[1]
        assert channels is not None
        if not self.position_sensitive:
            return channels
        if bins == 0 or channels % bins:
            raise ArgumentError(
                f"input must have a multiple of {bins} channels for output_size {size}, got {channels}"
            )
        return channels // bins

    def _split_boxes(
        self, trace: Trace, boxes: Tensor, batch: Any, maps: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Coordinates and batch indices. Without either form of index, this pins N to 1 in `maps`."""
        columns, rows = self.columns, boxes.shape[:1]
        if len(boxes.shape) == 2:
            boxes = pinned(trace, boxes, 1, "boxes")
        given = static(boxes.shape[1]) if len(boxes.shape) == 2 else None
        if given == columns + 1 and batch is None:
            batch = reshaped(trace, sliced(trace, boxes, 1, 0, 1), rows)
            return sliced(trace, boxes, 1, 1, columns), batch
        if given != columns:
            forms = f"[K, {columns + 1}], [K, {columns}] with batch_index, or a list of [L, {columns}] arrays"
            raise ArgumentError(
                f"boxes must be {forms}; got {show(boxes.shape)}" + " with batch_index" * (batch is not None)
            )
        if batch is not None:
            return boxes, _per_box(trace, batch, "batch_index", boxes)
        images = example(maps[0].shape[0])
        if images not in (1, None):
            raise ArgumentError(
                f"boxes of shape [K, {columns}] need batch_index unless N is 1, got N = {images}"
            )
        maps[0] = pinned(trace, maps[0], 0, "input", 1)
        return boxes, trace.full(0, rows, "int32")


def _refuse_empty_maps(named: Sequence[Any], maps: list[Tensor], boxes: Tensor) -> None:
    if example(boxes.shape[0]):
        for (name, _), x in zip(named, maps):
            images, _, height, width = examples(x.shape)
            if 0 in (images, height, width):
                raise ArgumentError(
                    f"{name} needs N, H and W of 1 or more for its boxes, got {show(x.shape)}"
                )


def _constant(value: Any, name: str) -> Any:
    if holds_traced(value):
        raise trace_error(f"{name} is an attribute, so it must be known while tracing; got a run-time value")
    if isinstance(value, list | tuple):  # a copy, and with no array in it, whose repr may leave elements out
        return rebuild(value, [_constant(item, name) for item in value])
    return value.tolist() if isinstance(value, np.generic | np.ndarray) or is_torch_tensor(value) else value


@lru_cache(maxsize=1024)
def _external_kind(op: Any, options: tuple[str, ...], version: int | None) -> BoxKind:
    from roicomp_dialects.roi.box_ops import BoxOp

    if not (isinstance(op, type) and issubclass(op, BoxOp)):
        raise ArgumentTypeError(f"op must be a subclass of roicomp_dialects.roi.box_ops.BoxOp, got {op!r}")
    known = set(op.get_irdl_definition().attributes) - {"size", "padded", "wrt", "operandSegmentSizes"}
    if not known.issuperset(options):
        raise ArgumentTypeError(f"{op.name} has the attributes {sorted(known)}, got {sorted(options)}")
    return BoxKind(op, options, op.BOX_COLUMNS, op.POSITION_SENSITIVE, version)


@opaque
def apply_box_op(
    op: type,
    input: Any,
    boxes: Any,
    output_size: Any,
    spatial_scale: Any = 1.0,
    *,
    batch_index: Any = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Any = None,
    **attributes: Any,
) -> Any:
    """Run or trace your own subclass of `BoxOp` on `input` [N, C, H, W], giving [K, C, P, Q].

    `attributes` are those that the subclass adds, by their names in the IR. The rest is as for `roi_align`.
    """
    operands = {"input": input, "spatial_scale": scalar(spatial_scale, "spatial_scale", -math.inf)}
    options = (output_size, *attributes.values())
    kind = _external_kind(op, tuple(attributes), version_of(op) if isinstance(op, type) else None)
    return kind.apply(operands, boxes, batch_index, options, padded, channels_last, out)
