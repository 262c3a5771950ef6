"""The `simd` dialect: what loop nests need beyond scf, arith, math, memref and vector.

Every `scf.for` of a nest runs from 0 in steps of 1, and carries an `axis` name and one of `LOOP_KINDS`.
It may have a `role`, one of `LOOP_ROLES`.
"""

import sys
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    DenseArrayBase,
    DictionaryAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    StridedLayoutAttr,
    StringAttr,
    UnitAttr,
    VectorType,
    i1,
    i32,
    i64,
)
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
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
from xdsl.traits import MemoryAllocEffect, MemoryReadEffect, MemoryWriteEffect, NoTerminator, Pure

from roicomp_dialects.syntax import Op, Shape, check, element_of, ops_in, shape_of

LOOP_KINDS = {
    "parallel": "iterations are independent",
    "reduce": "iterations combine into one value, in any order",
    "accumulate": "two iterations may add to the same pixel",
    "ordered": "the result depends on the order of the iterations",
}
LOOP_ROLES = {
    "image": "the images of a batch",
    "box": "boxes, or whatever else the rows of a sampling op's result stand for",
    "channel": "channels",
    "group": "runs of channels that share their taps",
    "bin_row": "a box's rows of bins",
    "bin_column": "its columns of bins",
    "bin": "the bins along one axis, while they are planned",
    "tap_row": "a bin's taps or samples, down the map",
    "tap_column": "the same, across the map",
    "band": "bands of a gradient's rows, which together hold each row once",
    "chunk": "the runs of pixels that a map is cut into",
    "pixel": "the pixels of one such run",
    "lane": "in a fallback, a loop that becomes a vector",
    "task": "in a fallback, a loop that threads share",
}
NEST_ROLES = {
    "serial": "runs sequential code, such as a sort",
    "boxes": "checks each box, and notes its image",
    "plan": "lists each box's taps",
    "gather": "applies a plan",
    "scatter": "applies a plan's transpose",
    "indexed_add": "adds each bin to one pixel",
    "dots": "takes each tap's dot product with the cotangent, for the gradient of a geometry",
    "clear": "zeroes the sums that a scatter adds to",
    "round": "rounds those sums to the result's type",
    "copy": "changes a tensor's layout",
    "exp": "holds a softmax's exponentials, which can also be computed again at each use",
    "reach": "on a GPU, finds the pixels that each box's bins tap",
    "box_sets": "on a GPU, finds the boxes that touch each strip of a map",
}
COMBINERS = ("addf", "addi", "maximumf", "maxsi", "minsi", "ori")
INTERLEAVED = range(2, 9)
"""Lane strides at which shuffling whole vectors beats a gather."""
PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge")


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


def lanes_of(value: SSAValue[Any]) -> int | None:
    return value.type.get_shape()[0] if isinstance(value.type, VectorType) else None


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
        check(self.option("predicate") in PREDICATES, f"the predicate must be one of {PREDICATES}")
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
        check(self.option("combiner") in COMBINERS, f"the combiner must be one of {COMBINERS}")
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
    """The identity. Declares the values that are common, so that `unroll` can write a version for each."""

    name = "simd.cases"
    value = operand_def(IndexType)
    cases = attr_def(DenseArrayBase[I64])


@irdl_op_definition
class UnboundedOp(PureOp):
    """The identity. Declares a loop's length that the shapes do not bound, so that a sum may need blocks."""

    name = "simd.unbounded"
    value = operand_def()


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
class ImageOp(PureOp):
    """One [C, H, W] image out of [N, C, H, W] batches: number n of batch b has `index` b*N + n."""

    name = "simd.image"
    batches = var_operand_def(MemRefType)
    index = operand_def(IndexType)

    def verify_(self) -> None:
        check(self.batches and all(len(shape_of(b)) == 4 for b in self.batches), "expected 4-axis batches")
        check(isinstance(self.result.type, MemRefType) and len(shape_of(self.result)) == 3, "expected 3 axes")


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
    """With `stream`, the store goes round the caches, where its address allows."""

    name = "simd.store"
    value = operand_def(VectorType)
    stream = opt_attr_def(UnitAttr)
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class LoadRunsOp(Op):
    """Each lane has its own place `at`. Result j holds the elements that lie j further on in memory.

    A single result of i32 or i64 instead holds the word that starts there, whatever the buffer's type.
    """

    name = "simd.load_runs"
    buffer = operand_def(MemRefType)
    at = var_operand_def()
    values = var_result_def(VectorType)
    traits = traits_def(MemoryReadEffect())

    def verify_(self) -> None:
        check(len(self.at) == len(shape_of(self.buffer)), "expected an index for each axis")
        check(len(set(self.result_types)) == 1, "expected one or more results of one type")
        elements = [element_of(self.buffer), *[i32, i64] * (len(self.values) == 1)]
        check(element_of(self.values[0]) in elements, "they must hold the buffer's elements")
        check({*map(lanes_of, self.at), None} == {None, lanes_of(self.values[0])}, "indices need their lanes")


@irdl_op_definition
class PrefetchOp(Op):
    """Start to fetch a cache line. Any index is safe.

    Vector indices are taken to run along the last axis, so only a lane or two for each line count.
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


@irdl_op_definition
class RequireOp(Op):
    """Fail the call unless the condition holds. In the message, {k} stands for the k-th of `values`.

    In a nest, the rest of that nest still runs, and the first failure is the one reported.
    """

    name = "simd.require"
    condition = operand_def(i1)
    values = var_operand_def()
    message = attr_def(StringAttr)

    def verify_(self) -> None:
        check(len(self.values) <= 3, "a message takes at most 3 values")


@irdl_op_definition
class NestOp(Op):
    """One step of a kernel. Nests run in order, each by one thread unless it holds a `simd.parallel`.

    The `label` is the user's handle. Passes go by the `role`, one of `NEST_ROLES`, and by the `sampling`
    facts of a gather or scatter.
    """

    name = "simd.nest"
    label = attr_def(StringAttr)
    role = opt_attr_def(StringAttr)
    sampling = opt_attr_def(DictionaryAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        check(self.option("role") in (None, *NEST_ROLES), f"the role must be one of {tuple(NEST_ROLES)}")


@irdl_op_definition
class FallbackOp(Op):
    """Nests that correct a rare case on a CPU. They run in this op's place, and no schedule sees them.

    Their loops of the role "lane" become vectors, and threads share those of the role "task".
    """

    name = "simd.fallback"
    body = region_def("single_block")
    traits = traits_def(NoTerminator())


@irdl_op_definition
class SpillOp(Op):
    """Lets a CPU cut the rows of a plan's `lists` to `room` entries.

    A box that then overflows its row has a negative entry in the first of `tables`, and is listed again where
    it is read, in the thread's scratch. The body takes a box, and the row of all these buffers to list it in.
    """

    name = "simd.spill"
    tables = var_operand_def(MemRefType)
    lists = var_operand_def(MemRefType)
    room = operand_def(IndexType)
    body = region_def("single_block")
    irdl_options = (AttrSizedOperandSegments(),)
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        check(tuple(self.body.block.arg_types) == (IndexType(),) * 2, "the body takes a box and a row")
        check(self.tables and len(shape_of(self.tables[0])) == 1, "the first table has an entry for each box")
        check(all(len(shape_of(table)) == 2 for table in self.lists), "the lists have a row for each box")
        check(all(isinstance(b.owner, AllocOp) for b in self.operands[:-1]), "expected results of simd.alloc")


@irdl_op_definition
class ParallelOp(Op):
    """Run the body for each task in [0, count), shared among threads. Lies directly in a nest.

    On a GPU a task is a block, all of whose `threads` run the body and share the buffers that it allocates.
    """

    name = "simd.parallel"
    count = operand_def(IndexType)
    axis = attr_def(StringAttr)
    threads = opt_attr_def(IntegerAttr[I64])
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        check(isinstance(self.parent_op(), NestOp) and self.next_op is None, "must be a nest's last op")
        check(tuple(self.body.block.arg_types) == (IndexType(),), "the body takes the task's index")
        check(self.threads is None or 1 <= self.option("threads") <= 1024, "a block has 1 to 1024 threads")


class BlockOp(Op):
    """Every thread of a GPU block must reach this op."""

    def verify_(self) -> None:
        around = self.parent_op()
        while around is not None and not isinstance(around, ParallelOp | ThreadsOp):
            around = around.parent_op()
        in_block = isinstance(around, ParallelOp) and around.threads is not None
        check(in_block, "must lie in a simd.parallel with `threads`, and outside any simd.threads")


@irdl_op_definition
class ThreadsOp(BlockOp):
    """The block's threads take turns at the items in [0, count). None waits for the others at the end."""

    name = "simd.threads"
    count = operand_def(IndexType)
    axis = attr_def(StringAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        super().verify_()
        check(tuple(self.body.block.arg_types) == (IndexType(),), "the body takes the item's index")


@irdl_op_definition
class BarrierOp(BlockOp):
    """Wait for all threads of the block, and see what they wrote."""

    name = "simd.barrier"


SIMD = Dialect("simd", ops_in(sys.modules[__name__]))
