"""Arithmetic on numbers and vectors, and the facts that a lowering declares about a value."""

from typing import Any

from xdsl.dialects.builtin import I64, DenseArrayBase, IndexType, StringAttr, VectorType, i1
from xdsl.ir import SSAValue
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from roicomp_dialects.syntax import Op, check, element_of

LANE_COMBINERS = ("addf", "addi", "maximumf", "maxsi", "minsi", "ori")


PREDICATES = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
"""With their symbols."""


def lanes_of(value: SSAValue[Any]) -> int | None:
    kind = value.type
    return kind.shape.data[0].data if type(kind) is VectorType else None


class PureOp(Op):
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class CompareOp(PureOp):
    """Compare numbers, lane by lane for vectors. Integers are signed, and only `ne` holds for a NaN."""

    name = "simd.compare"
    inputs = var_operand_def()
    predicate = attr_def(StringAttr)

    def verify_(self) -> None:
        check(self.option("predicate") in PREDICATES, f"the predicate must be one of {(*PREDICATES,)}")
        check(len(self.inputs) == 2 and len(set(self.operand_types)) == 1, "expected 2 operands of one type")
        check(element_of(self.result) == i1, "the result must hold i1")
        check(lanes_of(self.result) == lanes_of(self.inputs[0]), "the result needs the operands' lanes")


@irdl_op_definition
class SelectOp(PureOp):
    """condition, a, b: a where the condition holds, else b. A vector condition chooses lane by lane."""

    name = "simd.select"
    inputs = var_operand_def()

    def verify_(self) -> None:
        check(len(self.inputs) == 3 and element_of(self.inputs[0]) == i1, "expected a condition and 2 values")
        check(self.inputs[1].type == self.inputs[2].type == self.result.type, "values must share a type")
        check(lanes_of(self.inputs[0]) in (None, lanes_of(self.result)), "the condition has the wrong lanes")


@irdl_op_definition
class CastOp(PureOp):
    """Convert a number, lane by lane. Floats round to even, or truncate to an integer that must fit."""

    name = "simd.cast"
    input = operand_def()

    def verify_(self) -> None:
        check(lanes_of(self.input) == lanes_of(self.result), "a cast keeps the lanes")


@irdl_op_definition
class MulAddOp(PureOp):
    """a*b + c, fused or not as the target prefers."""

    name = "simd.muladd"
    inputs = var_operand_def()

    def verify_(self) -> None:
        check(
            tuple(self.operand_types) == (self.result.type,) * 3, "expected 3 operands of the result's type"
        )


@irdl_op_definition
class ReduceOp(PureOp):
    """Combine a vector's 2^n lanes pairwise, with the arith op that `combiner` names."""

    name = "simd.reduce"
    input = operand_def(VectorType)
    combiner = attr_def(StringAttr)

    def verify_(self) -> None:
        check(self.option("combiner") in LANE_COMBINERS, f"the combiner must be one of {LANE_COMBINERS}")
        check((lanes_of(self.input) or 0).bit_count() == 1, "the lanes must be a power of two")
        check(self.result.type == element_of(self.input), "the result must be the vector's element")


@irdl_op_definition
class IotaOp(PureOp):
    """The vector 0, 1, 2, ..."""

    name = "simd.iota"

    def verify_(self) -> None:
        check(lanes_of(self.result) and element_of(self.result) == IndexType(), "expected a vector of index")


@irdl_op_definition
class ThreadCountOp(PureOp):
    """How many CPU threads share this call. It may decide how work is cut up, but never a result."""

    name = "simd.thread_count"

    def verify_(self) -> None:
        check(self.result.type == IndexType(), "expected an index")


@irdl_op_definition
class TransposeOp(Op):
    """Lane k of result j is lane j of row k. The rows form a square whose side is a power of two."""

    name = "simd.transpose"
    rows = var_operand_def(VectorType)
    columns = var_result_def(VectorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        side = len(self.rows)
        check(side.bit_count() == 1 and lanes_of(self.rows[0]) == side, "expected 2^n rows of 2^n lanes")
        check({*self.operand_types, *self.result_types} == {self.rows[0].type}, "rows must share a type")
        check(len(self.columns) == side, "expected as many results as rows")


@irdl_op_definition
class InterleaveOp(PureOp):
    """Lane 0 of each part, then lane 1 of each, and so on."""

    name = "simd.interleave"
    parts = var_operand_def(VectorType)

    def verify_(self) -> None:
        check(len(set(self.operand_types)) == 1, "expected one or more parts of one type")
        lanes = len(self.parts) * (lanes_of(self.parts[0]) or 0)
        check(self.result.type == VectorType(element_of(self.parts[0]), [lanes]), "the result holds them all")


@irdl_op_definition
class WithinOp(PureOp):
    """The identity. Declares start <= value < start + count, so that passes can stage just that window."""

    name = "simd.within"
    value = operand_def(IndexType)
    start = operand_def(IndexType)
    count = operand_def(IndexType)


@irdl_op_definition
class CasesOp(PureOp):
    """The identity. Declares the values that are common, so that `unroll` can write a version for each.

    A value that is no less than the least of them may be rounded up to any, as a padded table's length may.
    """

    name = "simd.cases"
    value = operand_def(IndexType)
    cases = attr_def(DenseArrayBase[I64])


@irdl_op_definition
class SpecialOp(PureOp):
    """The identity. Declares a condition that makes the work simpler, for `unswitch` to give it a version."""

    name = "simd.special"
    value = operand_def()


@irdl_op_definition
class UnboundedOp(PureOp):
    """The identity. Declares a loop's length that the shapes do not bound, so that a sum may need blocks."""

    name = "simd.unbounded"
    value = operand_def()
