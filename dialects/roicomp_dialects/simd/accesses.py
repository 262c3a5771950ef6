"""The ops that read and write buffers, a vector or a whole buffer at a time."""

from xdsl.dialects import memref
from xdsl.dialects.builtin import I64, DenseArrayBase, IntegerAttr, MemRefType, UnitAttr, VectorType, i32, i64
from xdsl.ir import SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    opt_operand_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect

from roicomp_dialects.simd.values import lanes_of
from roicomp_dialects.syntax import Op, check, element_of, shape_of

INTERLEAVED = range(2, 9)
"""Lane strides at which shuffling whole vectors beats a gather."""


class AccessOp(Op):
    """Lane k touches `at` + k*`steps`; an index may also be a vector. Lanes off the `mask` touch nothing."""

    buffer = operand_def(MemRefType)
    at = var_operand_def()
    mask = opt_operand_def(VectorType)
    steps = attr_def(DenseArrayBase[I64])
    irdl_options = (AttrSizedOperandSegments(),)

    @property
    def vector(self) -> SSAValue:
        """What is loaded or stored."""
        return (*self.results, *self.operands)[0]

    @property
    def lanes(self) -> int:
        return lanes_of(self.vector) or 0

    def verify_(self) -> None:
        vector = self.vector
        rank = len(shape_of(self.buffer))
        check(len(self.at) == len(self.option("steps")) == rank, "expected an index and a step for each axis")
        check(element_of(vector) == element_of(self.buffer), "the vector must hold the buffer's elements")
        for operand in (*self.at, *([self.mask] if self.mask else [])):
            check(lanes_of(operand) in (None, lanes_of(vector)), "indices and mask need the vector's lanes")


@irdl_op_definition
class LoadOp(AccessOp):
    """Lanes off the mask are zero."""

    name = "simd.load"
    result = result_def(VectorType)
    traits = traits_def(MemoryReadEffect())


@irdl_op_definition
class StoreOp(AccessOp):
    """With `stream`, the store bypasses the caches, where its address and its mask allow."""

    name = "simd.store"
    value = operand_def(VectorType)
    stream = opt_attr_def(UnitAttr)
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class LoadRunsOp(Op):
    """Load a short run from each lane's own place `at`. Result j holds element j of every lane's run.

    A single result of i32 or i64 instead holds the word that starts there, whatever the buffer's type.
    The offset that the vector indices give must fit a signed 32-bit integer.
    A `window` promises that all runs lie in that many elements from the buffer's start, and that those exist.
    """

    name = "simd.load_runs"
    buffer = operand_def(MemRefType)
    at = var_operand_def()
    values = var_result_def(VectorType)
    window = opt_attr_def(IntegerAttr)
    traits = traits_def(MemoryReadEffect())

    def verify_(self) -> None:
        check(len(self.at) == len(shape_of(self.buffer)), "expected an index for each axis")
        check(len(set(self.result_types)) == 1, "expected one or more results of one type")
        elements = [element_of(self.buffer), *[i32, i64] * (len(self.values) == 1)]
        check(element_of(self.values[0]) in elements, "they must hold the buffer's elements")
        check({*map(lanes_of, self.at), None} == {None, lanes_of(self.values[0])}, "indices need their lanes")


LOADS = (memref.LoadOp, LoadOp, LoadRunsOp)
"""The ops that give a value from memory."""


@irdl_op_definition
class PrefetchOp(Op):
    """Start to fetch a cache line. Any index is safe.

    A vector of indices is assumed to run along the last axis, so only a lane or two per line are fetched.
    """

    name = "simd.prefetch"
    buffer = operand_def(MemRefType)
    at = var_operand_def()


@irdl_op_definition
class CopyOp(Op):
    """Copy a buffer to another of its shape, converting the elements."""

    name = "simd.copy"
    source = operand_def(MemRefType)
    to = operand_def(MemRefType)

    def verify_(self) -> None:
        check(len(shape_of(self.source)) == len(shape_of(self.to)), "the buffers must share a shape")


@irdl_op_definition
class ClearOp(Op):
    """Fill a buffer with zeros."""

    name = "simd.clear"
    buffer = operand_def(MemRefType)
