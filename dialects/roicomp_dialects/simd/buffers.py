"""Buffers: their types, their allocation and their views."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    MemRefType,
    StridedLayoutAttr,
    StringAttr,
)
from xdsl.ir import Attribute, SSAValue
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
)
from xdsl.traits import MemoryAllocEffect, Pure

from roicomp_dialects.simd.values import PureOp
from roicomp_dialects.syntax import Op, Shape, check, element_of, shape_of


@lru_cache(maxsize=256)
def buffer_type(element: Attribute, shape: Shape, strides: Shape) -> MemRefType[Any]:
    sizes = [DYNAMIC_INDEX if size is None else size for size in shape]
    return MemRefType(element, sizes, StridedLayoutAttr(strides, None))


def strides_of(buffer: SSAValue[Any]) -> Shape:
    return tuple(buffer.type.get_strides())


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of a gapless buffer whose axes, outermost first, are `order`."""
    strides: list[int | None] = [None] * len(shape)
    stride: int | None = 1
    for axis in reversed(order):
        strides[axis] = stride
        size = shape[axis]
        stride = None if stride is None or size is None else stride * size
    return tuple(strides)


class DenseOp(Op):
    """Gives a gapless buffer of these `sizes`, whose axes lie in memory in `order`, outermost first."""

    order = attr_def(DenseArrayBase[I64])
    result = result_def(MemRefType)

    def verify_(self) -> None:
        shape, order = shape_of(self.result), self.option("order")
        check(len(self.operand_groups()["sizes"]) == len(shape), "expected a size for each axis")
        check(sorted(order) == list(range(len(shape))), "the order must list each axis once")
        check(strides_of(self.result) == dense_strides(shape, order), "the strides must follow the order")


@irdl_op_definition
class AllocOp(DenseOp):
    """An uninitialised buffer: a result if the function returns it, else a part of the workspace.

    Inside a nest it is private to the thread. `capacity` bounds its elements where the sizes vary in a call.
    Vectors of up to `overrun` lanes may run past the end of the innermost axis, into what follows.
    A pass's scratch may say what it `stages`: "maps", "bins", or a reduction's running "sums".
    """

    name = "simd.alloc"
    sizes = var_operand_def(IndexType)
    capacity = opt_operand_def(IndexType)
    overrun = opt_attr_def(IntegerAttr[I64])
    stages = opt_attr_def(StringAttr)
    irdl_options = (AttrSizedOperandSegments(),)
    traits = traits_def(MemoryAllocEffect())


@irdl_op_definition
class ReshapeOp(DenseOp):
    """All of a gapless buffer's memory, under another shape."""

    name = "simd.reshape"
    source = operand_def(MemRefType)
    sizes = var_operand_def(IndexType)
    traits = traits_def(Pure())


@irdl_op_definition
class ViewOp(PureOp):
    """A part of a buffer: element k of an axis is the source's offset + k*step.

    With `axes`, axis k runs along the source's axis `axes[k]`, or along none if that is -1.
    """

    name = "simd.view"
    source = operand_def(MemRefType)
    offsets = var_operand_def(IndexType)
    sizes = var_operand_def(IndexType)
    steps = attr_def(DenseArrayBase[I64])
    axes = opt_attr_def(DenseArrayBase[I64])
    irdl_options = (AttrSizedOperandSegments(),)

    @property
    def source_axes(self) -> Sequence[int]:
        return range(len(self.offsets)) if self.axes is None else self.option("axes")

    def verify_(self) -> None:
        check_view(self, self.source_axes)


def check_view(op: Any, axes: Sequence[int]) -> None:
    rank, ranks = len(shape_of(op.operands[0])), map(len, (op.sizes, op.option("steps"), shape_of(op.result)))
    fits = len(op.offsets) == rank and set(ranks) == {len(axes)}
    check(fits, "expected an offset, size and step for each axis")
    check(all(-1 <= axis < rank for axis in axes), f"axes must be from -1 to {rank - 1}")


@irdl_op_definition
class FlatOp(PureOp):
    """A buffer's memory as one axis. Its element (i, j) is at i*stride(0) + j*stride(1), even if below 0."""

    name = "simd.flat"
    source = operand_def(MemRefType)

    def verify_(self) -> None:
        flat = buffer_type(element_of(self.source), (None,), (1,))
        check(self.result.type == flat, "the result must be one axis of the source's elements, with stride 1")


@irdl_op_definition
class StrideOp(PureOp):
    """The distance in elements from one index of an axis to the next."""

    name = "simd.stride"
    source = operand_def(MemRefType)
    axis = attr_def(IntegerAttr[I64])

    def verify_(self) -> None:
        check(0 <= self.option("axis") < len(shape_of(self.source)), "no such axis")
        check(self.result.type == IndexType(), "the result must be an index")


@irdl_op_definition
class LineOffsetOp(PureOp):
    """How many elements precede this one in its cache line. That may shape loops, but never a result."""

    name = "simd.line_offset"
    source = operand_def(MemRefType)
    at = var_operand_def(IndexType)

    def verify_(self) -> None:
        check(len(self.at) == len(shape_of(self.source)), "expected an index for each axis")
        check(self.result.type == IndexType(), "the result must be an index")


@irdl_op_definition
class ImageOp(PureOp):
    """One [C, H, W] image out of [N, C, H, W] batches: number n of batch b has `index` b*N + n."""

    name = "simd.image"
    batches = var_operand_def(MemRefType)
    index = operand_def(IndexType)

    def verify_(self) -> None:
        check(self.batches and all(len(shape_of(b)) == 4 for b in self.batches), "expected 4-axis batches")
        check(isinstance(self.result.type, MemRefType) and len(shape_of(self.result)) == 3, "expected 3 axes")
