"""The `taps` dialect: tensors defined element by element, with sampling ops as sparse matrices.

A plan lists each bin's samples and each sample's taps, (pixel, weight). `gather` applies it and `scatter`
applies its transpose. Regions hold scalar arith, math and simd ops, and `scf.for` loops for reductions.
"""

import sys

from xdsl.dialects.builtin import (
    I64,
    ArrayAttr,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
    UnitAttr,
)
from xdsl.ir import Dialect, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    opt_operand_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, MemoryWriteEffect, NoTerminator, Pure, RecursiveMemoryEffect

from roicomp_dialects.simd import check_view
from roicomp_dialects.syntax import Op, check, element_of, ops_in, shape_of, terminator

COMBINERS = ("sum", "max", "max_tap")
"""A bin is the sum of its samples, their maximum, or the maximum over single weighted taps."""


@irdl_attr_definition
class PlanType(ParametrizedAttribute, TypeAttribute):
    name = "taps.plan"


@irdl_op_definition
class YieldOp(Op):
    name = "taps.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator(), Pure())


@irdl_op_definition
class SampleOp(Op):
    """Ends a plan's body. The bin has `counts` samples along each axis, or none unless its box is `live`.

    This sample taps `pixels` (one index for each axis, for each tap) with `weights`, or 1 if there are none.
    Pixels are always on the map, but a sample that is not `inside` has the value 0.
    """

    name = "taps.sample"
    pixels = var_operand_def(IndexType)
    weights = var_operand_def()
    inside = operand_def()
    counts = var_operand_def(IndexType)
    live = operand_def()
    irdl_options = (AttrSizedOperandSegments(),)
    traits = traits_def(IsTerminator(), Pure())

    def verify_(self) -> None:
        rank = len(self.counts)
        check(rank in (1, 2) and self.pixels, "expected 1 or 2 counts, and at least one tap")
        check(len(self.pixels) == rank * (len(self.weights) or 1), "expected a weight for each tap")


@irdl_op_definition
class PlanOp(Op):
    """The taps of each bin, along one axis of the map or on both at once.

    It has `rows`: one for each box or image and, within that, for each group of channels. The body takes the
    row, then the bin on each axis, then the sample on each axis. Along one axis, samples must move one way,
    and if their number varies, `extent` must bound the pixels of all bins together, but for a few in each.
    With `lines`, a plan along one axis has an entry for every bin of a box, so that many times as many.
    A row of an `unwindowed` plan has too many bins to visit just for the window of pixels that they tap.
    """

    name = "taps.plan"
    rows = operand_def(IndexType)
    extent = operand_def(IndexType)
    bins = var_operand_def(IndexType)
    lines = opt_attr_def(IntegerAttr[I64])
    unwindowed = opt_attr_def(UnitAttr)
    result = result_def(PlanType)
    body = region_def("single_block")
    traits = traits_def(Pure())

    @property
    def sample(self) -> SampleOp:
        sample = terminator(self.body)
        assert isinstance(sample, SampleOp)
        return sample

    def verify_(self) -> None:
        rank = len(self.bins)
        check(isinstance(self.body.block.last_op, SampleOp), "the body must end in taps.sample")
        check(len(self.body.block.args) == 1 + 2 * rank, "the body takes a box, a bin and a sample")
        check(len(self.sample.counts) == rank, "expected a count for each axis")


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
class SerialOp(Op):
    """A tensor of these `sizes` that sequential code fills, for what no map can define, such as a sort.

    The body takes the result as a buffer. It may loop, allocate scratch and read tensors.
    """

    name = "taps.serial"
    sizes = var_operand_def(IndexType)
    label = attr_def(StringAttr)
    result = result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), Pure())

    def verify_(self) -> None:
        check(len(self.sizes) == len(shape_of(self.result)), "expected a size for each axis")
        found = [(shape_of(x), element_of(x)) for x in self.body.block.args if isinstance(x.type, MemRefType)]
        fits = len(self.body.block.args) == 1 and found == [(shape_of(self.result), element_of(self.result))]
        check(fits, "the body takes a buffer like the result")


@irdl_op_definition
class TabulateOp(DomainOp):
    """Tensors whose elements the body sets with `write`, each once. `shapes` has the sizes of them all."""

    name = "taps.tabulate"
    shapes = var_operand_def(IndexType)
    irdl_options = (AttrSizedOperandSegments(),)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        super().verify_()
        check(
            len(self.shapes) == sum(len(shape_of(t)) for t in self.outputs), "expected a size for each axis"
        )


@irdl_op_definition
class WriteOp(Op):
    """Set the element `at` of result number `output` of the enclosing `tabulate`."""

    name = "taps.write"
    value = operand_def()
    at = var_operand_def(IndexType)
    output = attr_def(IntegerAttr[I64])
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        around = self.parent_op()
        while around is not None and not isinstance(around, TabulateOp):
            around = around.parent_op()
        results = around.results if around else ()
        check(self.option("output") in range(len(results)), "must name a result of a taps.tabulate around it")
        result = results[self.option("output")]
        check(len(self.at) == len(shape_of(result)), "expected an index for each axis")
        check(self.value.type == element_of(result), "the value must be the result's element")


@irdl_op_definition
class PixelOp(Op):
    """The pixel `at` (row, column) of one `channel` of one `image`. Image b*N + n is `maps[b][n]`."""

    name = "taps.pixel"
    maps = var_operand_def(TensorType)
    image = operand_def(IndexType)
    channel = operand_def(IndexType)
    at = var_operand_def(IndexType)
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(),)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        check(self.maps and len(self.at) == 2, "expected maps, a row and a column")


class ApplyOp(Op):
    """Applies the row of a matrix for bin `at` (the plans' row, p, q) to one `channel` of one `image`.

    `plans` are one for the rows and one for the columns, or one for both. Image b*N + n is `maps[b][n]`.
    `channels` says whether they share their taps, as by default, or have them by "bin" or by "group",
    of which there are then `groups`.
    """

    image = operand_def(IndexType)
    channel = operand_def(IndexType)
    plans = var_operand_def(PlanType)
    at = var_operand_def(IndexType)
    combiner = attr_def(StringAttr)
    channels = opt_attr_def(StringAttr)
    groups = opt_attr_def(IntegerAttr[I64])
    irdl_options = (AttrSizedOperandSegments(),)

    def verify_(self) -> None:
        check(self.option("combiner") in COMBINERS, f"the combiner must be one of {COMBINERS}")
        check(len(self.at) == 3, "a bin is a box, a row and a column")
        owners = [plan.owner for plan in self.plans]
        ranks = [len(owner.bins) for owner in owners if isinstance(owner, PlanOp)]
        check(ranks in ([1, 1], [2]), "expected two plans of one axis, or one of two")


@irdl_op_definition
class GatherOp(ApplyOp):
    """The bin's value, or `fill` if it has no taps. A maximum may also give its argmax, as a pixel."""

    name = "taps.gather"
    maps = var_operand_def(TensorType)
    fill = operand_def()
    values = var_result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        super().verify_()
        check(self.maps and len(self.values) in (1, 2), "expected maps, and one or two results")


@irdl_op_definition
class ScatterOp(ApplyOp):
    """Add `value` to the bin's taps in the enclosing `accumulate`.

    For a maximum, the `maps` are searched for the argmax, unless that pixel is given as `argmax`.
    """

    name = "taps.scatter"
    value = operand_def()
    maps = var_operand_def(TensorType)
    argmax = opt_operand_def()
    traits = traits_def(MemoryWriteEffect())

    def place(self) -> tuple[SSAValue, SSAValue]:
        """The image and the channel."""
        return self.image, self.channel

    def verify_(self) -> None:
        super().verify_()
        check(isinstance(self.parent_op(), AccumulateOp), "must lie directly in a taps.accumulate")
        wanted = self.option("combiner") != "sum"
        check(bool(self.maps) + bool(self.argmax) == wanted, "only a maximum takes maps or an argmax")


@irdl_op_definition
class IndexedAddOp(Op):
    """Add `value` to the element `at` (image, channel, row, column) of the enclosing `accumulate`.

    A column that is off the map adds nothing.
    """

    name = "taps.indexed_add"
    value = operand_def()
    at = var_operand_def(IndexType)
    traits = traits_def(MemoryWriteEffect())

    def place(self) -> tuple[SSAValue, SSAValue]:
        """The image and the channel."""
        return self.at[0], self.at[1]

    def verify_(self) -> None:
        check(len(self.at) == 4, "expected an image, a channel, a row and a column")
        check(isinstance(self.parent_op(), AccumulateOp), "must lie directly in a taps.accumulate")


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


TAPS = Dialect("taps", ops_in(sys.modules[__name__]), [PlanType])
