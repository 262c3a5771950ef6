from dataclasses import dataclass

from xdsl.dialects import memref, scf
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import (
    Access,
    accesses_in,
    defined_in,
    function_around,
    index_of,
    loops_around,
    loops_in,
    nests_of,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, constant, wrap
from roicomp.ir.effects import read_in, written_in
from roicomp.ir.rewriting import ValueMap, recompute, redirect, replace, run_body
from roicomp.ir.roles import axis_of, is_plan, kind_of, role_of
from roicomp.ir.simplify import delete_unread_plans, delete_unused
from roicomp.passes.base import NestPass
from roicomp.passes.loops.perfect_nests import perfect_chain, run_chain
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk


@dataclass(frozen=True)
class PlacePlan(NestPass):
    """Build each box's plan where it is used, in the thread's own scratch, rather than all plans beforehand.

    for b: plans[b] = ...;  for r: use plans[r]  ->  for r: plan = ...; use plan
    """

    name = "roi-place-plan"

    at: str = "r"

    def needs(self) -> tuple[str, ...]:
        return (self.at,)

    def rewrite(self, nest: simd.NestOp) -> None:
        loop, function = self.only_loop(nest, self.at), function_around(nest)
        plans = [
            other
            for other in nests_of(function)
            if other is not nest and is_plan(other) and written_in(other) & read_in(loop)
        ]
        if not plans:
            self.refuse(f"no shared plan is read inside {self.at}. Name the loop over boxes, once")
        tables = {table for plan in plans for table in written_in(plan)}
        if any(
            op.memref in tables and not loop.is_ancestor(op)
            for outer in loops_around(loop)
            for op in accesses_in(outer)
        ):
            loop = self.sink_reads(nest, loop, tables)
        for plan in plans:
            self.place(plan, loop)
        delete_unread_plans(function)

    def sink_reads(self, nest: simd.NestOp, loop: scf.ForOp, tables: set[SSAValue]) -> scf.ForOp:
        """Move into the loop what those around it compute from the plan, or the shared plan would stay."""
        chain = perfect_chain(self, [*loops_around(loop), loop])
        mapping: ValueMap = {index_of(outer): index_of(outer) for outer in chain}
        planned = set(tables)
        for op in (op for outer in chain[:-1] for op in outer.body.ops):
            if any(planned.intersection(inner.operands) for inner in (op, *walk(op))):
                planned.update(op.results)
            else:
                mapping.update(zip(op.results, op.results))
        with building(loop), dsl.loop(axis_of(loop), kind_of(loop), Value(loop.ub)) as k:
            run_chain(chain, {**mapping, index_of(loop): k.ssa})
        replace(loop)
        delete_unused(chain[0].body.block)
        return self.only_loop(nest, self.at)

    def place(self, plan: simd.NestOp, loop: scf.ForOp) -> None:
        builder, tables = _box_loop(plan), written_in(plan)
        readers = [op for op in walk(loop) if tables.intersection(op.operands)]
        reads = [op for op in readers if isinstance(op, Access)]
        boxes = {read.indices[0] for read in reads}
        if builder is None or len(reads) != len(readers) or len(boxes) != 1:
            self.refuse(
                "the plan's loops, or those that read it, were already split. Apply place-plan earlier"
            )
        (box,) = boxes
        if any(defined_in(box, inner) for inner in loops_in(loop)[1:]):
            self.refuse(f"the box changes inside {self.at}. Name the loop over boxes, or one inside it")
        first = loop.body.block.find_ancestor_op_in_block(reads[0])
        assert first is not None
        with building(first):
            used = dict.fromkeys(op.memref for op in accesses_in(plan) if op.memref in tables)
            private = {table: _private_row(Buffer(table)) for table in used}
            mapping = {table: row.ssa for table, row in private.items()}
            recompute([result for op in plan.body.ops for result in op.results], plan, mapping)
            run_body(builder, Value(box), (), mapping)
        private |= {row.ssa: row for row in private.values()}
        for access in accesses_in(loop):
            if access.memref in private:
                with building(access):
                    redirect(access, private[access.memref], [constant(0), *wrap(access.indices[1:])])


def _private_row(table: Buffer) -> Buffer:
    """Scratch for one box's row of a plan's table."""
    return Buffer.allocate(table.ssa.name_hint, table.element, [1, *table.sizes()[1:]])


def _box_loop(plan: simd.NestOp) -> scf.ForOp | None:
    """The plan's loop over boxes, if each iteration still fills just its own row of the tables."""
    loop, tables = plan.body.block.last_op, written_in(plan)
    if not isinstance(loop, scf.ForOp) or role_of(loop) != "box":
        return None
    users = [op for op in walk(plan) if tables.intersection(op.operands) and not isinstance(op, memref.DimOp)]
    return loop if all(isinstance(op, Access) and op.indices[0] is index_of(loop) for op in users) else None
