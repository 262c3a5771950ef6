"""The ops that define a tensor element by element, and those that read or view one."""

from xdsl.dialects.builtin import (
    I64,
    ArrayAttr,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
)
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, NoTerminator, Pure, RecursiveMemoryEffect

from roicomp_dialects.simd.buffers import check_view
from roicomp_dialects.syntax import Op, check, element_of, shape_of, terminator


@irdl_op_definition
class YieldOp(Op):
    name = "taps.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator(), Pure())


class DomainOp(Op):
    """Runs its body for each index below `sizes`. The indices are named by `axes`, and the op by `label`.

    Its nest gets its `role`, and its loops their `roles`, where "" is none.
    """

    sizes = var_operand_def(IndexType)
    label = attr_def(StringAttr)
    axes = opt_attr_def(ArrayAttr[StringAttr])
    role = opt_attr_def(StringAttr)
    roles = opt_attr_def(ArrayAttr[StringAttr])
    outputs = var_result_def(TensorType)
    body = region_def("single_block")

    def verify_(self) -> None:
        rank = len(self.sizes)
        check(len(self.option("axes") or ()) == rank, "expected a name for each axis")
        check(tuple(self.body.block.arg_types) == (IndexType(),) * rank, "the body takes an index per axis")
        check(isinstance(self.body.block.last_op, YieldOp), "the body must end in taps.yield")


@irdl_op_definition
class MapOp(DomainOp):
    """Tensors whose elements are what the body yields."""

    name = "taps.map"
    traits = traits_def(RecursiveMemoryEffect())

    def verify_(self) -> None:
        super().verify_()
        yielded = tuple(terminator(self.body).operand_types)
        check(yielded == tuple(map(element_of, self.outputs)), "the body must yield each result's element")
        check(all(len(shape_of(t)) == len(self.sizes) for t in self.outputs), "results need a size per axis")


@irdl_op_definition
class AccumulateOp(DomainOp):
    """Maps that start at zero and receive the body's `scatter` or `indexed_add`.

    `shapes` has 4 sizes for each.
    `disjoint` names the axes along which no two indices write the same element.
    """

    name = "taps.accumulate"
    shapes = var_operand_def(IndexType)
    disjoint = attr_def(ArrayAttr[StringAttr])
    irdl_options = (AttrSizedOperandSegments(),)
    traits = traits_def(Pure())

    def disjoint_axes(self) -> list[int]:
        return [k for k, axis in enumerate(self.option("axes") or ()) if axis in self.option("disjoint")]

    def verify_(self) -> None:
        super().verify_()
        check(len(self.shapes) == 4 * len(self.outputs), "expected four sizes for each result")


@irdl_op_definition
class FillOp(Op):
    """Tensors that the body fills with loops of its own, for what no map can define, such as a sort.

    The body takes each result as a buffer. It may loop, allocate scratch and read tensors. `shapes` has the
    sizes of all the results, and the op's nest gets its `role`.
    """

    name = "taps.fill"
    shapes = var_operand_def(IndexType)
    label = attr_def(StringAttr)
    role = attr_def(StringAttr)
    outputs = var_result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), Pure())

    def verify_(self) -> None:
        like = [(shape_of(y), element_of(y)) for y in self.outputs]
        check(len(self.shapes) == sum(len(shape) for shape, _ in like), "expected a size for each axis")
        buffers = self.body.block.args
        found = [isinstance(x.type, MemRefType) and (shape_of(x), element_of(x)) for x in buffers]
        check(found == like, "the body takes a buffer like each result")


@irdl_op_definition
class ReadOp(Op):
    name = "taps.read"
    tensor = operand_def(TensorType)
    at = var_operand_def(IndexType)
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        check(len(self.at) == len(shape_of(self.tensor)), "expected an index for each axis")
        check(self.result.type == element_of(self.tensor), "the result must be the tensor's element")


@irdl_op_definition
class DimOp(Op):
    name = "taps.dim"
    tensor = operand_def(TensorType)
    axis = attr_def(IntegerAttr[I64])
    result = result_def(IndexType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        check(0 <= self.option("axis") < len(shape_of(self.tensor)), "no such axis")


@irdl_op_definition
class ReshapeOp(Op):
    """A gapless tensor's memory under another shape, with no copy."""

    name = "taps.reshape"
    tensor = operand_def(TensorType)
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        check(len(self.sizes) == len(shape_of(self.result)), "expected a size for each axis")


@irdl_op_definition
class ViewOp(Op):
    """A strided part of a tensor, with no copy. Its operands and attributes are those of `simd.view`."""

    name = "taps.view"
    tensor = operand_def(TensorType)
    offsets = var_operand_def(IndexType)
    sizes = var_operand_def(IndexType)
    axes = attr_def(DenseArrayBase[I64])
    steps = attr_def(DenseArrayBase[I64])
    result = result_def(TensorType)
    irdl_options = (AttrSizedOperandSegments(),)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        check_view(self, self.option("axes"))
