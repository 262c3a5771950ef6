import math
from dataclasses import dataclass
from typing import Any, ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr, f64, i32
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from roicomp.ir.builder import INDEX, building, emit
from roicomp.ir.dsl import Value, constant
from roicomp.ir.program import expect_stage, function_of
from roicomp_dialects import simd
from roicomp_dialects.elements import FLOATS
from roicomp_dialects.roi import tensor_ops as roi
from roicomp_dialects.roi.box_ops import BoxOp
from roicomp_dialects.roi.types import tensor_type
from roicomp_dialects.syntax import element_of, shape_of, walk

MARK = "blanks_bad_boxes"


@dataclass(frozen=True)
class BlankBadBoxes(ModulePass):
    """Give NaN coordinates to each box whose batch index or level is bad, for targets that cannot raise.

    roi.align boxes(b) batch(n)  ->  roi.align boxes(select(n is an image's number, b, NaN)) batch(n)
    """

    name = "roi-blank-bad-boxes"
    stage: ClassVar[str] = "roi"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = expect_stage(op, "roi", self.name)
        function.attributes[MARK] = UnitAttr()
        for each in [op for op in function.body.ops if isinstance(op, BoxOp)]:
            if each.boxes is None or each.batch is None:
                continue
            with building(each):
                boxes = _blanked(_cast(each.boxes, f64), each.batch, _size(each.maps[0]))
                if each.levels is not None:
                    boxes = _blanked(boxes, each.levels, constant(len(each.maps)))
                element = element_of(each.boxes)
                each.operands[len(each.maps)] = _cast(boxes, element if element in FLOATS else f64)


def blanks_bad_boxes(module: ModuleOp) -> bool:
    """Whether a program of a later stage has had this pass, or has no checks on values that would need it."""
    function = function_of(module)
    checks = [
        op for op in walk(function) if isinstance(op, simd.RequireOp) and op.parent_op() is not function
    ]
    return MARK in function.attributes or not checks


def _size(tensor: SSAValue, axis: int = 0) -> Value:
    return Value(emit(roi.DimOp.make([INDEX], input=tensor, axis=axis))[0])


def _cast(tensor: SSAValue, element: Any) -> SSAValue:
    return emit(roi.CastOp.make([tensor_type(element, shape_of(tensor))], input=tensor))[0]


def _blanked(boxes: SSAValue, indices: SSAValue, limit: Value) -> SSAValue:
    def full(value: Value) -> SSAValue:
        return emit(roi.FullOp.make([tensor_type(f64, (1, 1))], value=value.ssa))[0]

    (rows,), columns = shape_of(indices), shape_of(boxes)[1]
    sizes = [_size(indices).ssa] if rows is None else []
    (index,) = emit(roi.ReshapeOp.make([tensor_type(f64, (rows, 1))], input=_cast(indices, f64), sizes=sizes))
    # With one shape throughout, all of this fuses into one nest.
    table = tensor_type(f64, (rows, columns))
    sizes += [_size(boxes, 1).ssa] if columns is None else []
    (index,) = emit(roi.BroadcastOp.make([table], input=index, sizes=sizes))
    # An index is good if it equals the nearest good one.
    (nearest,) = emit(roi.MinimumOp.make([table], inputs=[_cast(_cast(index, i32), f64), full(limit - 1)]))
    (nearest,) = emit(roi.ReluOp.make([table], input=nearest))
    inputs = [index, nearest, boxes, full(constant(math.nan, f64))]
    return emit(roi.SelectOp.make([boxes.type], inputs=inputs, predicate="eq"))[0]
