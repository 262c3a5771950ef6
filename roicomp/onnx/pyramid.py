"""Matching a feature pyramid's pooling, as torchvision's MultiScaleRoIAlign exports it.

    result = zeros
    for each level:  rows = NonZero(levels == level);  result[rows] = RoiAlign(map, rois[rows])

The nodes that compute `levels` stay in the model, so that each box goes to the level that it went to before.
"""

from functools import reduce
from operator import add, or_
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from roicomp.onnx.nodes import (
    Match,
    Nodes,
    Operator,
    attribute,
    constant,
    integers,
    is_number,
    is_op,
    map_spec,
    operand,
    origin,
    producer,
    require,
)
from roicomp.onnx.samplers import align_options
from roicomp.onnx.sizes import Shape
from roicomp.onnx.views import Views, moves_to
from roicomp.ops.box_ops import multiscale_roi_align
from roicomp.runtime.arrays import Spec

_SCATTERS = ("ScatterND", "ScatterElements")
_OFF_THE_MAP = -8.0
"""A box at this pixel has only outside samples, and so gives zeros."""


class _Columns(NamedTuple):
    """Steps that treat each row of a table by itself, so that they may as well come before choosing rows."""

    table: ir.Value
    steps: list[ir.Node]

    def key(self) -> list[Any]:
        constants = [[constant(x) for x in node.inputs[1:] if x] for node in self.steps]
        arrays = [[array is None or array.tolist() for array in each] for each in constants]
        attributes = [{name: each.value for name, each in node.attributes.items()} for node in self.steps]
        return [self.table, [node.op_type for node in self.steps], attributes, arrays]

    def of_all_rows(self, nodes: Nodes) -> ir.Value:
        value = self.table
        for node in self.steps:
            value = nodes.put(ir.Node("", node.op_type, [value, *node.inputs[1:]], node.attributes.values()))
        return value


class _Level(NamedTuple):
    levels: ir.Value
    number: int
    align: ir.Node
    boxes: _Columns
    batch: _Columns


def ends_pyramid(node: ir.Node) -> bool:
    return is_op(node, *_SCATTERS) and is_op(origin(operand(node, 2)).producer(), "RoiAlign")


def _rows(views: Views, indices: ir.Value, rank: int) -> ir.Node:
    """The NonZero whose indices these are, in order, as [n, 1, 1, ...] of this rank."""
    source, steps = moves_to(indices)
    search = producer(source, "a level's rows", "NonZero")
    require(views.shape(source)[0] == 1, "the levels are not a vector")
    view = views.follow(source, steps)
    is_column = len(view.axes) == rank and all(size == 1 for size in view.shape[1:])
    require(is_column and views.keeps_order(view, source), "a level's rows are rearranged")
    return search


def _is_within_rows(node: ir.Node) -> bool:
    if is_op(node, "Gather"):
        axes = [attribute(node, "axis", 0)]
    elif is_op(node, "Slice", "Squeeze"):
        axes = integers(node, 3 if node.op_type == "Slice" else 1, "axes", default=[0])
    else:
        return is_op(node, "Cast")
    return min(axes, default=0) > 0 and all(constant(x) is not None for x in node.inputs[1:] if x)


def _columns(views: Views, value: ir.Value, search: ir.Node) -> _Columns:
    steps: list[ir.Node] = []
    while (node := origin(value).producer()) and _is_within_rows(node):
        steps.insert(0, node)
        value = operand(node, 0)
    gather = producer(value, "a level's boxes", "Gather", "GatherND")
    require(attribute(gather, "axis", 0) == attribute(gather, "batch_dims", 0) == 0, "it gathers no rows")
    rows = _rows(views, operand(gather, 1), 1 if gather.op_type == "Gather" else 2)
    require(rows is search, "a level puts its results in other rows than it took its boxes from")
    return _Columns(origin(operand(gather, 0)), steps)


def _level(views: Views, scatter: ir.Node) -> _Level:
    require(attribute(scatter, "reduction", "none") == "none", "it combines the levels' results")
    if scatter.op_type == "ScatterND":
        search = _rows(views, operand(scatter, 1), 2)
    else:  # its indices have the shape of its updates, or it fails
        require(attribute(scatter, "axis", 0) == 0, "it does not scatter rows")
        search = _rows(views, operand(producer(operand(scatter, 1), "its indices", "Expand"), 0), 4)
    equal = producer(operand(search, 0), "a level's mask", "Equal")
    levels, number = origin(operand(equal, 0)), constant(operand(equal, 1))
    require(levels.dtype == ir.DataType.INT64, "the levels are not int64")
    require(number is not None and number.size == 1, "a level's number is not constant")
    align = producer(operand(scatter, 2), "a level's results", "RoiAlign")
    boxes, batch = (_columns(views, operand(align, position), search) for position in (1, 2))
    return _Level(levels, int(np.ravel(number)[0]), align, boxes, batch)  # type: ignore[arg-type]


def _shape_of_zeros(views: Views, value: ir.Value) -> Shape:
    reason = "it does not start from zeros"
    if (array := constant(value)) is not None:
        require(not array.any(), reason)
        return views.shape(value)
    node = producer(value, "the zeros that it starts from", "ConstantOfShape", "Expand")
    if node.op_type == "Expand":
        require(is_number(operand(node, 0), 0), reason)
    elif (fill := attribute(node, "value")) is not None:
        require(isinstance(fill, ir.TensorProtocol) and not fill.numpy().any(), reason)
    return tuple(views.numbers(operand(node, len(node.inputs) - 1)))


def _pyramid(
    boxes: Any, batch: Any, levels: Any, *maps: Any, numbers: Any, scales: Any, **options: Any
) -> Any:
    """A row of no level keeps its zeros, whatever its box and its image are."""
    masks = [levels == number for number in numbers]
    chosen, has_level = reduce(add, [mask * k for k, mask in enumerate(masks)]), reduce(or_, masks)
    boxes = np.where(has_level[:, None], boxes, _OFF_THE_MAP / scales[0])
    return multiscale_roi_align(
        maps, boxes, spatial_scales=scales, levels=chosen, batch_index=batch * has_level, **options
    )


def _shared_options(levels: list[_Level], opset: int) -> dict[str, Any]:
    """The options of `_pyramid`. The levels may differ only in their maps, scales and numbers."""
    first, *others = levels
    options = [align_options(level.align, opset) for level in levels]
    scales, numbers = tuple(each.pop("spatial_scale") for each in options), tuple(x.number for x in levels)
    require({each.pop("mode") for each in options} == {"avg"}, "it takes maxima")
    require(all(each == options[0] for each in options), "its levels have different attributes")
    require(len(set(numbers)) == len(numbers), "two of its levels take the same boxes")
    require(all(2**-12 <= scale < 2**12 for scale in scales), "a level's scale is out of range")
    for level in others:
        require(level.levels is first.levels, "its levels are chosen by different tensors")
        same_boxes = (level.boxes.key(), level.batch.key()) == (first.boxes.key(), first.batch.key())
        require(same_boxes, "its levels take their boxes from different tensors")
    return options[0] | {"numbers": numbers, "scales": scales}


def match_pyramid(last: ir.Node, opset: int) -> Match:
    views, scatters = Views(), [last]
    while (node := origin(operand(scatters[0], 0)).producer()) and ends_pyramid(node):
        scatters.insert(0, node)
    levels = [_level(views, scatter) for scatter in scatters]
    first, options = levels[0], _shared_options(levels, opset)
    maps = [operand(level.align, 0) for level in levels]
    spec, *other_specs = map(map_spec, maps)
    require(set(other_specs) <= {spec}, "its maps differ in their channels or types")
    images = {x.shape[0] for x in maps if x.shape and isinstance(x.shape[0], int)}
    require(len(images) <= 1, "its maps hold different numbers of images")

    bins = (spec.shape[1], *options["output_size"])
    for level in levels:
        views.shapes[level.align.outputs[0]] = (views.axis(level.align.outputs[0], 0), *bins)
    shape = _shape_of_zeros(views, operand(scatters[0], 0))
    require(shape[1:] == bins and not views.conditions(), "its zeros may have another shape than its results")

    def make_inputs(nodes: Nodes) -> list[ir.Value]:
        """The zeros say how many rows the result has, so the three tables are cut or padded to that.

        Too many `levels` made the scatter fail. They are not cut, and so make the kernel fail.
        """
        rows = views.emit(nodes, [shape[0]])
        boxes, batch = first.boxes.of_all_rows(nodes), first.batch.of_all_rows(nodes)

        def missing(table: ir.Value, pads: list[int]) -> ir.Value:
            count = nodes.add("Sub", rows, nodes.add("Gather", nodes.add("Shape", table), [0]))
            return nodes.add("Mul", count, pads)

        no_level = min(options["numbers"]) - 1
        return [
            nodes.add("Pad", boxes, missing(boxes, [0, 0, 1, 0])),
            nodes.add("Pad", batch, missing(batch, [0, 1])),
            nodes.add("Pad", first.levels, nodes.add("Abs", missing(first.levels, [0, 1])), no_level),
            *maps,
        ]

    specs = [Spec((None, 4), spec.dtype), *[Spec((None,), "int64")] * 2, *[spec] * len(maps)]
    operator = Operator.of("MultiScaleRoiAlign", _pyramid, specs, options)
    return Match(operator, last.outputs[0], [level.align for level in levels], make_inputs)
