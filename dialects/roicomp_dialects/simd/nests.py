"""The structure of a kernel: its nests, its threads and its checks."""

from xdsl.dialects.builtin import I64, DictionaryAttr, IndexType, IntegerAttr, MemRefType, StringAttr, i1
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    region_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import NoTerminator

from roicomp_dialects.simd.buffers import AllocOp
from roicomp_dialects.syntax import Op, check, enclosing, shape_of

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
        around = enclosing(self, ParallelOp | ThreadsOp)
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
