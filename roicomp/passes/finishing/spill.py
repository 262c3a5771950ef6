"""Bounding the memory of plans whose lists may be as long as the map's side."""

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import nests_of
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, constant, when, where
from roicomp.ir.effects import written_in
from roicomp.ir.rewriting import ValueMap, clone, replace
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk


def spill(function: func.FuncOp, op: simd.SpillOp) -> None:
    """Cut the shared rows to `room`, and list a box that overflows its row again wherever it is read.

    use lists[r]  ->  if lengths[r] < 0: own = the lists of r;  use lengths[r] < 0 ? own : lists[r]
    """
    tables = {*op.tables, *op.lists}
    readers = [
        [inner for inner in walk(nest) if not tables.isdisjoint(inner.operands)]
        for nest in nests_of(function)
        if tables.isdisjoint(written_in(nest))
    ]
    # A pass that copies whole rows, as stage-plan does, needs them whole.
    if not all(
        type(read) in simd.LOADS and not simd.lanes_of(read.operands[1]) for each in readers for read in each
    ):
        return
    with building(op):
        whole = [Buffer(table).sizes()[1:] for table in op.operands[:-1]]
    for table in op.lists:
        assert isinstance(table.owner, simd.AllocOp)
        with building(table.owner):
            sizes = [Buffer(table).size(0), Value(op.room)]
            replace(table.owner, [Value(Buffer.allocate(table.name_hint, Buffer(table).element, sizes).ssa)])
    for reads in readers:
        for box in dict.fromkeys(read.operands[1] for read in reads):
            _read_own_lists(op, whole, Value(box), [read for read in reads if read.operands[1] is box])


def _read_own_lists(op: simd.SpillOp, whole: list[list[Value]], box: Value, reads: list[Operation]) -> None:
    with building(_first_around(reads)):
        zero, overflows = constant(0), Buffer(op.tables[0])[box] < 0
        own: ValueMap = {}
        rows: dict[SSAValue, SSAValue] = {}
        for table, sizes in zip(op.operands[:-1], whole):
            shared = Buffer(table)
            private = Buffer.allocate(table.name_hint, shared.element, [1, *sizes])
            rest, steps = [zero] * len(sizes), [1] * len(shared.shape)
            row = shared.view([box, *rest], [constant(1), *shared.sizes()[1:]], steps)
            own[table], rows[table] = private.ssa, where(overflows, Value(private.ssa), Value(row.ssa)).ssa
        with when(overflows):
            clone(op.body.ops, {**own, **dict(zip(op.body.block.args, (box.ssa, zero.ssa)))})
    for read in reads:
        read.operands[0], read.operands[1] = rows[read.operands[0]], zero.ssa


def _first_around(ops: list[Operation]) -> Operation:
    """The op that holds the first of these, in the innermost block that holds them all."""
    around = ops[0]
    while not all(around.parent is not None and around.parent.is_ancestor(op) for op in ops):
        parent = around.parent_op()
        assert parent is not None
        around = parent
    return around
