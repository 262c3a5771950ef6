"""Tracing any sampling op. Its declaration gives the checks of its operands and options, and its results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.ops.box_arguments import is_list_of_images, join_images, per_box, require_format, split_boxes
from roicomp.ops.types import Array, ArrayLike, ArrayT, OutputSize, Scalar
from roicomp.runtime.adapters import adapter_of
from roicomp.runtime.arrays import FLOATS, stored_as
from roicomp.trace.execution import call_op
from roicomp.trace.fingerprints import version_of
from roicomp.trace.options import checked, flag, integer, pair, scalar
from roicomp.trace.primitives.movement import as_tensor, pinned
from roicomp.trace.pytorch import opaque
from roicomp.trace.sizes import Size, example, examples, shapes_agree, show, static
from roicomp.trace.tracing import Tensor, TensorType, Trace
from roicomp_dialects.declarations.sampling import Operand, SamplingDef
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS
from roicomp_dialects.limits import MAX_BINS


@dataclass(frozen=True, eq=False)
class SamplingCall:
    """Runs or traces a declared op."""

    definition: SamplingDef
    maps: tuple[str, ...] = ("input",)
    scalars: tuple[str, ...] = ("spatial_scale",)
    """The names of the operands that are maps, and of each map's scalar if the op declares one."""
    refuses_pictures: bool = True
    """Whether a first map that looks like a picture, with its colours last, is taken for a mistake."""
    external: type | None = None
    """The class of an op from outside the package."""
    version: int | None = None
    """Of an external op, whose geometry may be defined again."""

    def apply(
        self,
        operands: dict[str, Any],
        boxes: ArrayLike | None,
        batch_index: ArrayLike | None,
        options: tuple[Any, ...],
        padded: bool,
        channels_last: bool,
        out: Any,
    ) -> Any:
        """`options` has the output size, and then the declared options in order."""
        if columns := self.definition.box_columns:
            if columns == 4 and not self.external:
                require_format(boxes)
            if is_list_of_images(boxes):
                boxes, batch_index = join_images(boxes, (columns,), batch_index)
            operands["boxes"], operands["batch_index"] = boxes, batch_index
        if getattr(out, "ndim", None) is not None:
            channels_last = out.ndim == 4 and adapter_of(out).is_channels_last(out)
        return call_op(self, operands, (padded, channels_last, *options), out)

    def __call__(
        self,
        trace: Trace,
        operands: dict[str, Any],
        padded: bool,
        channels_last: bool,
        size: Any,
        *options: Any,
    ) -> Any:
        """`record`, as `call_op` calls it: a flat tuple of options is the quickest to look up."""
        return self.record(trace, operands, options, size, padded, channels_last)

    def record(
        self,
        trace: Trace,
        operands: Mapping[str, Any],
        options: Sequence[Any],
        output_size: OutputSize | None = None,
        padded: bool = False,
        channels_last: bool = False,
        cotangent: Tensor | None = None,
    ) -> Any:
        """Check and record the op or, with a `cotangent`, its gradient for the map."""
        definition, groups = self.definition, self._operand_groups(trace, operands)
        attributes: dict[str, Any] = {"size": _checked_size(output_size)} if definition.has_size else {}
        if definition.box_columns:
            attributes["padded"] = flag(padded, "padded")
        attributes |= {each.name: checked(each, value) for each, value in zip(definition.options, options)}

        x = groups["maps"][0]
        rows = groups.get("boxes", x).shape[0]
        shape = self._result_shape(x, rows, attributes, groups.get("params", ()))
        if example(rows):
            _refuse_empty_maps(self.maps, groups["maps"])
        element = definition.result_element(attributes, stored_as(x.element))
        layout = "channels_last" if flag(channels_last, "channels_last") else "contiguous"
        results: list[TensorType] = [(shape, element, layout)]
        if cotangent is not None:
            if not shapes_agree(cotangent.shape, shape):
                raise ArgumentError(f"grad must have shape {show(shape)}, got {show(cotangent.shape)}")
            groups["cotangent"], attributes["wrt"] = cotangent, "maps"
            results = [(x.shape, cotangent.element, layout)]
        elif attributes.get(definition.residual_flag or ""):
            residual: Any = definition.residual(attributes, shape, element)
            results.append((residual[0], residual[1], layout))
        trace.depend_on(self.version)
        op = self.external or definition.name
        outputs = trace.emit_many(op, results, tuple(attributes.items()), (), groups)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _operand_groups(self, trace: Trace, operands: Mapping[str, Any]) -> dict[str, Any]:
        """The operands as tensors, in the groups that the IR op has."""
        definition = self.definition
        params = [self._checked_operand(trace, operands[each.name], each) for each in definition.operands]
        maps: list[Tensor] = []
        for name in self.maps:
            maps.append(self._checked_map(trace, operands[name], name, maps))
        scalars = [one_number(trace, operands[name], name) for name in self.scalars if definition.scalar]
        groups: dict[str, Any] = {"maps": maps}
        if columns := definition.box_columns:
            boxes = split_boxes(trace, operands["boxes"], operands["batch_index"], maps, columns)
            groups["boxes"], groups["batch"] = boxes
        groups |= {name: group for name, group in (("scalars", scalars), ("params", params)) if group}
        if operands.get("levels") is not None:
            groups["levels"] = per_box(trace, operands["levels"], "levels", groups["boxes"])
        return groups

    def _checked_map(self, trace: Trace, value: Any, name: str, earlier: Sequence[Tensor]) -> Tensor:
        x = as_tensor(trace, value, name)
        remedy = _remedy_for_picture(x, name) if self.refuses_pictures and not earlier else ""
        if remedy or len(x.shape) != 4:
            raise ArgumentError(f"{name} must have shape [N, C, H, W], got {show(x.shape)}{remedy}")
        require_pixels(x, name, self.definition.integer_pixels)
        for first in earlier[:1]:
            if stored_as(x.element) != stored_as(first.element):
                raise ArgumentTypeError(
                    f"{name} must hold {first.element} like the first map, got {x.element}"
                )
            if not shapes_agree(x.shape[:2], first.shape[:2]):
                raise ArgumentError(
                    f"{name} must share N and C with {show(first.shape)}, got {show(x.shape)}"
                )
        return pinned(trace, x, 1, name)

    def _checked_operand(self, trace: Trace, value: Any, operand: Operand) -> Tensor:
        x = as_tensor(trace, value, operand.name)
        if len(x.shape) != len(operand.axes):
            axes = ", ".join(map(str, operand.axes))
            axes = axes if self.definition.box_columns else axes.replace("K", "N")
            raise ArgumentError(f"{operand.name} must have shape [{axes}], got {show(x.shape)}")
        for position, axis in enumerate(operand.axes):
            if axis in self.definition.static_axes:
                x = pinned(trace, x, position, operand.name)
        return x

    def _result_shape(
        self, x: Tensor, rows: Size, attributes: Mapping[str, Any], params: Sequence[Tensor]
    ) -> tuple[Size, ...]:
        """Also checks that the operands' sizes agree."""
        definition = self.definition
        sizes = definition.axis_sizes(rows, attributes, [param.shape for param in params])
        for operand, param in zip(definition.operands, params):
            if not shapes_agree(param.shape, operand.shape(sizes)):
                raise ArgumentError(
                    f"{operand.name} must have shape {show(operand.shape(sizes))}, got {show(param.shape)}"
                )
        sizes |= {axis: static(sizes[axis]) for axis in definition.static_axes if axis in sizes}
        channels, multiple = static(x.shape[1]) or 0, definition.channel_multiple(sizes)
        if multiple == 0 or channels % multiple:
            reason = f"output_size {sizes['P'], sizes['Q']}" if definition.channels == "bin" else "its groups"
            raise ArgumentError(
                f"input must have a multiple of {multiple} channels for {reason}, got {channels}"
            )
        return definition.result_shape(channels, sizes)


def require_pixels(x: Tensor, name: str, integers: Sequence[str] = ("uint8",)) -> None:
    if x.element not in FLOATS and stored_as(x.element) not in integers:
        raise ArgumentTypeError(
            f"{name} must hold {' or '.join([', '.join(FLOATS), *integers])}; got {x.element}"
        )


def _remedy_for_picture(x: Tensor, name: str) -> str:
    """What to write instead, if the map is plainly a picture or a batch of them. Otherwise nothing."""
    if len(x.shape) == 4 and (example(x.shape[3]) or 0) > FEW_CHANNELS:
        return ""
    sizes = examples(x.shape)
    crops = ". To cut boxes out of a picture, use rc.resized_crop, which takes it as it is. Otherwise pass"
    if len(sizes) == 2:
        return f"{crops} np.asarray({name})[None, None]"
    if len(sizes) not in (3, 4) or None in sizes or not 0 < sizes[-1] <= FEW_CHANNELS:
        return ""
    if len(sizes) == 3:
        return f"{crops} np.asarray({name}).transpose(2, 0, 1)[None]"
    # Floats of this shape may well be a narrow crop of a feature map, or the top of a pyramid.
    if x.element != "uint8" or min(sizes[1:3]) <= 32 or "channels" in x.layout:
        return ""
    return (
        f". For frames of shape [N, H, W, C], pass {name}.transpose(0, 3, 1, 2). "
        f"If it is a map {sizes[-1]} pixels wide, store it channels-last"
    )


def _checked_size(output_size: Any) -> tuple[int, int]:
    height, width = pair(output_size, "output_size")
    return integer(height, "output_size", 0, MAX_BINS), integer(width, "output_size", 0, MAX_BINS)


def one_number(trace: Trace, value: Any, name: str) -> Tensor:
    x = as_tensor(trace, value, name)
    if x.shape:
        raise ArgumentError(f"{name} must be one number, got shape {show(x.shape)}")
    return x


def _refuse_empty_maps(names: Sequence[str], maps: Sequence[Tensor]) -> None:
    for name, x in zip(names, maps):
        images, _, height, width = examples(x.shape)
        if 0 in (images, height, width):
            raise ArgumentError(f"{name} needs N, H and W of 1 or more to sample, got {show(x.shape)}")


@lru_cache(maxsize=1024)
def _external_call(op: type[Any], version: int | None) -> SamplingCall:
    return SamplingCall(op.declaration(), external=op, version=version)


@opaque
def apply_box_op(
    op: SamplingDef | type,
    input: ArrayT,
    boxes: ArrayLike | None = None,
    output_size: OutputSize | None = None,
    spatial_scale: Scalar = 1.0,
    *,
    batch_index: ArrayLike | None = None,
    padded: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
    **arguments: object,
) -> ArrayT:
    """Run or trace an op of your own on `input` [N, C, H, W], giving [K, C, P, Q].

    `op` is a `SamplingDef` or a subclass of `BoxOp`, and `arguments` are the operands and options that it
    adds, by name. Leave out `boxes` and `output_size` if it has none. The rest is as for `roi_align`.
    """
    from roicomp_dialects.roi.box_ops import BoxOp, op_class

    if not (isinstance(op, SamplingDef) or (isinstance(op, type) and issubclass(op, BoxOp))):
        raise ArgumentTypeError(f"op must be a SamplingDef or a subclass of BoxOp, got {op!r}")
    call = _external_call(op_class(op), version_of(op_class(op)))
    definition = call.definition
    names, keywords = [x.name for x in definition.operands], [x.keyword for x in definition.options]
    if not {*names, *keywords}.issuperset(arguments):
        raise ArgumentTypeError(
            f"{op.name} has the attributes {keywords} and the operands {names}, got {list(arguments)}"
        )
    wanted = {"boxes": bool(definition.box_columns), "output_size": definition.has_size}
    wanted |= dict.fromkeys(names, True)
    given = {"boxes": boxes, "output_size": output_size, **arguments}
    for name, needed in wanted.items():
        if needed != (given.get(name) is not None):
            raise ArgumentTypeError(f"{op.name} {'needs' if needed else 'takes no'} {name}")
    operands: dict[str, Any] = {"input": input}
    if definition.scalar:
        operands["spatial_scale"] = scalar(spatial_scale, "spatial_scale")
    operands |= {name: given[name] for name in names}
    options = (output_size, *map(given.get, keywords))
    return call.apply(operands, boxes, batch_index, options, padded, channels_last, out)
