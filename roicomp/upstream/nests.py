"""Nests become plain sequences, shared loops `scf.parallel`, and checks `cf.assert`."""

from xdsl.dialects import cf, func, scf
from xdsl.rewriter import InsertPoint, Rewriter

from roicomp.ir.analysis import nests_of, sources_of
from roicomp.ir.builder import building, insert
from roicomp.ir.dsl import unwrap
from roicomp.ir.rewriting import replace
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk


def lower_nests(function: func.FuncOp) -> None:
    for op in walk(function):
        if isinstance(op, simd.RequireOp):
            with building(op):
                insert(cf.AssertOp(op.condition, op.option("message")))
            replace(op)
    for nest in nests_of(function):
        if isinstance(shared := nest.body.block.last_op, simd.ParallelOp):
            _share(nest, shared)
        for loop in (op for op in nest.body.ops if op.regions):
            loop.attributes["nest"] = nest.label
        Rewriter.inline_block(nest.body.block, InsertPoint.before(nest))
        replace(nest)


def _share(nest: simd.NestOp, shared: simd.ParallelOp) -> None:
    """What precedes the tasks is each thread's own. If that includes scratch, each task must have it."""
    *before, _ = nest.body.ops
    if any(isinstance(inner, simd.AllocOp) for op in before for inner in walk(op)):
        stay = sources_of([shared.count], nest)
        moved = [nest.body.block.detach_op(op) for op in before if op not in stay]
        Rewriter.insert_op(moved, InsertPoint.at_start(shared.body.block))
    shared.body.block.add_op(scf.ReduceOp())
    with building(shared):
        start, step = unwrap([0, 1])
        insert(scf.ParallelOp([start], [shared.count], [step], shared.detach_region(shared.body)))
    replace(shared)
