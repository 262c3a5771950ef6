"""The first lowering: named ops on whole tensors become maps, plans, gathers and scatters."""

import json
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import ModuleOp, TensorType, f64
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import VerifyException

import roicomp.lowering.geometries  # noqa: F401  (registers the geometries)
from roicomp.errors import IRError
from roicomp.ir.builder import INDEX, building, made_for
from roicomp.ir.dsl import constant
from roicomp.ir.program import expect_stage, make_labels_unique
from roicomp.ir.rewriting import clone
from roicomp.ir.simplify import simplify
from roicomp.ir.tensors import Tensor, same_size
from roicomp.lowering.taps.image_ops import LOWERINGS
from roicomp.lowering.taps.nms import lower_nms
from roicomp.lowering.taps.sampling_ops import SamplingLowering
from roicomp.lowering.taps.spatial_ops import SpatialLowering
from roicomp.lowering.taps.tensor_ops import TensorLowering
from roicomp.lowering.taps.views import in_place, maps_in_place, origin_of
from roicomp_dialects import taps
from roicomp_dialects.declarations.sizes import SIZE_OPS_IN_IR
from roicomp_dialects.limits import MAX_PROGRAM_OPS
from roicomp_dialects.roi.base import TensorOp
from roicomp_dialects.roi.box_ops import GEOMETRIES, BoxOp
from roicomp_dialects.roi.nms import NmsOp
from roicomp_dialects.roi.spatial_ops import SpatialOp
from roicomp_dialects.roi.tensor_ops import DimOp
from roicomp_dialects.roi.types import DENSE_LAYOUTS, check_tensor, layout_of
from roicomp_dialects.syntax import SEGMENTS, shape_of, to_attribute


@dataclass(frozen=True)
class LowerToTaps(ModulePass):
    """roi.align -> taps.plan + taps.map { taps.gather };  roi.relu -> taps.map { taps.read ... }."""

    name = "roi-to-taps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = expect_stage(op, "roi", self.name)
        _check_program(function)
        *originals, returned = function.body.block.ops
        if options := [_options(each) for each in originals if isinstance(each, BoxOp | SpatialOp)]:
            function.attributes["options"] = to_attribute(options)
        tensors: dict[SSAValue, Tensor] = {}
        with building(returned):
            for argument in function.args:
                if isinstance(argument.type, TensorType):
                    tensors[argument] = Tensor.of(argument)
            for original in originals:
                with made_for(original):
                    _lower(original, tensors)
            taken: set[SSAValue] = set()
            returned.operands = [
                _own_buffer(_returned(result, tensors), result, taken).ssa for result in returned.operands
            ]
        for original in reversed(originals):
            function.body.block.erase_op(original)
        function.update_function_type()
        simplify(function)
        make_labels_unique(list(function.body.block.ops))


def _options(op: BoxOp | SpatialOp) -> str:
    """The op's options as JSON. Every stage keeps them, so that a kernel can describe itself."""
    options = {name: op.option(name) for name in op.attributes if name != SEGMENTS}
    return json.dumps({"op": op.name, **options}, default=str)


def _check_program(function: func.FuncOp) -> None:
    defined: set[SSAValue] = set(function.args)
    for argument in function.args:
        if argument.type != f64:
            if not isinstance(argument.type, TensorType):
                raise IRError(f"arguments must be tensors or f64, got {argument.type}")
            try:
                check_tensor(argument)
            except VerifyException as error:
                raise IRError(str(error)) from None
    *ops, returned = function.body.block.ops
    if len(ops) > MAX_PROGRAM_OPS:
        raise IRError(f"a program holds at most {MAX_PROGRAM_OPS} ops, got {len(ops)}. Split it")
    for op in (*ops, returned):
        scalar = op.name in SIZE_OPS_IN_IR and op.results[0].type == INDEX
        scalar |= isinstance(op, arith.ConstantOp) and op.results[0].type in (INDEX, f64)
        if not (scalar or isinstance(op, TensorOp) or op is returned):
            raise IRError(
                f"cannot compile {op.name} here: a program holds roi ops, constants and size arithmetic"
            )
        if not defined.issuperset(op.operands):
            raise IRError(f"{op.name} uses a value before it is defined")
        defined.update(op.results)
    if not returned.operands or not all(isinstance(type, TensorType) for type in returned.operand_types):
        raise IRError("a program must return one or more tensors")


def _lower(op: Operation, tensors: dict[SSAValue, Tensor]) -> None:
    match op:
        case DimOp():
            op.result.replace_all_uses_with(tensors[op.input].sizes[op.option("axis")].ssa)
            return
        case BoxOp():
            maps = maps_in_place(op.maps, tensors)
            lowering = LOWERINGS.get(GEOMETRIES.get(type(op)), SamplingLowering)
            lowered = lowering(op, tensors | maps).lower()
        case SpatialOp():
            lowered = SpatialLowering(op, tensors).lower()
        case NmsOp():
            lowered = [lower_nms(op, tensors)]
        case TensorOp():
            lowered = [TensorLowering(op, tensors).lower()]
        case _:
            folded: dict[SSAValue, SSAValue] = {}
            clone([op], folded)
            op.results[0].replace_all_uses_with(folded[op.results[0]])
            return
    for result, tensor in zip(op.results, lowered):
        # Later ops trust a static size in their operand's type, so it must hold.
        sizes = [
            size
            if static is None
            else same_size(size, constant(static), f"{op.name}: the result's size and type")
            for size, static in zip(tensor.sizes, shape_of(result))
        ]
        tensors[result] = Tensor(tensor.ssa, tuple(sizes))
        if any(
            static is not None and found is None
            for static, found in zip(shape_of(result), shape_of(tensor.ssa))
        ):
            tensors[result] = tensors[result].reshaped(sizes)


def _returned(value: SSAValue, tensors: dict[SSAValue, Tensor]) -> Tensor:
    """What a sampling op has written needs no copy to take another shape."""
    return in_place(value, tensors) if isinstance(origin_of(value).owner, BoxOp) else tensors[value]


def _own_buffer(tensor: Tensor, result: SSAValue, taken: set[SSAValue]) -> Tensor:
    """Each result gets memory of its own, in the layout that its type names."""
    root = tensor.ssa
    while isinstance(root.owner, taps.ReshapeOp):
        root = root.owner.tensor
    layout = layout_of(result) if layout_of(result) in DENSE_LAYOUTS else "contiguous"
    if root in taken or not isinstance(root.owner, Operation) or tensor.layout != layout:
        return tensor.copied(layout)
    taken.add(root)
    return tensor
