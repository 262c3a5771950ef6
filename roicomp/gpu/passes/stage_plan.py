import math
from dataclasses import dataclass

from xdsl.dialects import memref, scf
from xdsl.ir import SSAValue

from roicomp.ir.analysis import accesses_in, defined_in, function_around, loops_in, nests_of
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, emit
from roicomp.ir.dsl import Value, constant
from roicomp.ir.effects import written_in
from roicomp.ir.rewriting import redirect
from roicomp.ir.roles import is_plan
from roicomp.passes.base import NestPass
from roicomp_dialects import simd
from roicomp_dialects.syntax import shape_of

MAX_ENTRIES = 384
"""Of one table. The six of a gather then leave most of a GPU block's shared memory to its tiles."""


@dataclass(frozen=True)
class StagePlan(NestPass):
    """Copy one box's plan to scratch at loop `at`. In a GPU block, that is shared memory.

    for r: for p: use plans[r]  ->  for r: plan = copy of plans[r]; for p: use plan

    Tables that are long, or that grow with the map as those of adaptive sampling do, stay where they are.
    """

    name = "roi-stage-plan"
    NEEDS = "Loops inside `at` must read a short table of one box's plan, so name the loop over boxes. "

    at: str = "r"

    def needs(self) -> tuple[str, ...]:
        return (self.at,)

    def matches(self, nest: simd.NestOp) -> bool:
        return super().matches(nest) and bool(self.tables(nest, self.only_loop(nest, self.at)))

    def tables(self, nest: simd.NestOp, loop: scf.ForOp) -> dict[SSAValue, list[memref.LoadOp]]:
        """Each table to stage, with its reads."""
        if is_plan(nest):
            return {}
        plans = filter(is_plan, nests_of(function_around(nest)))
        planned = {table for plan in plans for table in written_in(plan)}
        found: dict[SSAValue, list[memref.LoadOp]] = {}
        for read in accesses_in(loop):
            if isinstance(read, memref.LoadOp) and read.memref in planned and read.parent_op() is not loop:
                found.setdefault(read.memref, []).append(read)

        def suits(table: SSAValue, reads: list[memref.LoadOp]) -> bool:
            box, *others = {read.indices[0] for read in reads}
            varies = others or any(defined_in(box, inner) for inner in loops_in(loop)[1:])
            return not varies and math.prod(size or math.inf for size in shape_of(table)[1:]) <= MAX_ENTRIES

        return {table: reads for table, reads in found.items() if suits(table, reads)}

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.only_loop(nest, self.at)
        tables = self.tables(nest, loop)
        # All copies go before the first read, so that one barrier serves them.
        first = loop.body.block.find_ancestor_op_in_block(next(iter(tables.values()))[0])
        assert first is not None
        for table, reads in tables.items():
            with building(first):
                plans, zero = Buffer(table), constant(0)
                sizes = [constant(1), *plans.sizes()[1:]]
                starts = [Value(reads[0].indices[0]), *(zero for _ in sizes[1:])]
                row = plans.view(starts, sizes, [1] * len(sizes))
                staged = Buffer.allocate(f"own_{table.name_hint or 'plan'}", plans.element, sizes)
                emit(simd.CopyOp.make(source=row.ssa, to=staged.ssa))
            for read in reads:
                with building(read):
                    redirect(read, staged, [zero, *map(Value, read.indices[1:])])
