"""Plans, and the ops that apply them to feature maps."""

from xdsl.dialects.builtin import I64, IndexType, IntegerAttr, StringAttr, TensorType, UnitAttr
from xdsl.ir import ParametrizedAttribute, TypeAttribute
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
from xdsl.traits import IsTerminator, MemoryWriteEffect, Pure

from roicomp_dialects.declarations.sampling import COMBINERS
from roicomp_dialects.syntax import Op, check, terminator
from roicomp_dialects.taps.tensors import AccumulateOp


@irdl_attr_definition
class PlanType(ParametrizedAttribute, TypeAttribute):
    name = "taps.plan"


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

    The plan has `rows`: one for each box or image and, within that, for each group of channels. The body
    takes the row, then the bin on each axis, then the sample on each axis.

    In a plan along one axis, a bin's samples must all move in one direction. If their number varies, the
    bins together may tap no more than `extent` pixels, plus a few for each bin. Such a plan usually serves
    every line of a box's bins alike. If the lines differ, `lines` counts them, and `bins` covers them all.

    A plan is `unwindowed` if its rows have too many bins to visit just to find the pixels that they tap.
    With `repeats`, no more than that many of a bin's taps give weight to any one pixel.
    It is `filled` if a bin with no sample inside must be told from one whose samples add up to 0.
    """

    name = "taps.plan"
    rows = operand_def(IndexType)
    extent = operand_def(IndexType)
    bins = var_operand_def(IndexType)
    lines = opt_attr_def(IntegerAttr[I64])
    repeats = opt_attr_def(IntegerAttr[I64])
    unwindowed = opt_attr_def(UnitAttr)
    filled = opt_attr_def(UnitAttr)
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
    `channels` is the channel mapping of `SamplingDef`. If it is "group", `groups` counts those.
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


class AddToMapsOp(ApplyOp):
    """Adds `value` to the enclosing `accumulate`. An `argmax` is a pixel, as row * width + column, or -1."""

    value = operand_def()
    maps = var_operand_def(TensorType)
    argmax = opt_operand_def()

    def verify_(self) -> None:
        super().verify_()
        check(isinstance(self.parent_op(), AccumulateOp), "must lie directly in a taps.accumulate")
        wanted = self.option("combiner") != "sum"
        check(bool(self.maps) + bool(self.argmax) == wanted, "only a maximum takes maps or an argmax")


@irdl_op_definition
class ScatterOp(AddToMapsOp):
    """Add to the bin's taps. For a maximum, the `maps` are searched for the argmax, unless it is given."""

    name = "taps.scatter"
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class IndexedAddOp(AddToMapsOp):
    """Add straight to the pixel `argmax`, with no visit to the bin's taps. One off the map adds nothing."""

    name = "taps.indexed_add"
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        super().verify_()
        check(self.argmax and len(self.plans) == 2, "expected an argmax, and a plan for each axis")
