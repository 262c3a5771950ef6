"""Moving parallel loops inside a reduction, by scalar expansion: each running value becomes a small array.

    for c: t = 0; for j: t += f(c, j); use t
      ->  for c: sums[c] = 0;  for j: for c: sums[c] += f(c, j);  for c: use sums[c]

Unrolling `c` then gives unroll-and-jam. Each value still takes its terms in the same order.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import depends_on, index_of, upper_bound
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, branch, constant, fori_loop, maximum, when
from roicomp.ir.effects import has_effects
from roicomp.ir.rewriting import ValueMap, copy_under, recompute, replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.finishing.long_sums import TAP_BLOCK, may_be_long
from roicomp.passes.loops.perfect_nests import copies_of, run_chain
from roicomp_dialects import simd
from roicomp_dialects.syntax import terminator, walk

MOST_SUMS = 4096
"""Of one running value. They live on the stack, where LLVM can keep a few in registers."""


def sink(refuser: NestPass, nest: simd.NestOp, loops: Sequence[scf.ForOp], reduction: scf.ForOp) -> None:
    """`loops` are a perfect nest, and the innermost holds the reduction, perhaps under a condition."""
    _check(refuser, loops, reduction)
    outer, expansion = loops[0], _Expansion(loops, reduction)
    with building(outer):
        count = expansion.longest(loops if expansion.ragged else [], {})
        if may_be_long(reduction, nest):
            # A very long sum is later taken in blocks, which only a loop that carries it allows.
            copy_under(count > TAP_BLOCK, outer, "long_")
    with building(outer):
        expansion.emit(count)
    replace(outer)


class _Expansion:
    def __init__(self, loops: Sequence[scf.ForOp], reduction: scf.ForOp):
        self.loops, self.reduction, self.outer = loops, reduction, loops[0]
        self.guards = [guard.cond] if isinstance(guard := reduction.parent_op(), scf.IfOp) else []
        self.ragged = self.guards or any(depends_on([reduction.ub], index_of(f), self.outer) for f in loops)
        """Whether the reduction's length differs between iterations of the loops."""

    def longest(self, loops: Sequence[scf.ForOp], mapping: ValueMap) -> Value:
        """The greatest length that the reduction has, in any iteration of these loops."""
        if not loops:
            (runs,) = recompute(self.guards, self.outer, mapping) or [constant(True, i1)]
            length = partial(recompute, [self.reduction.ub], self.outer, dict(mapping))
            return branch(runs, length, lambda: [constant(0)])[0]

        def step(k: Value, most: Value) -> list[Value]:
            return [maximum(most, self.longest(loops[1:], {**mapping, index_of(loops[0]): k.ssa}))]

        (count,) = recompute([loops[0].ub], self.outer, mapping)
        return fori_loop(axis_of(loops[0]).part("longest"), "reduce", count, [constant(0)], step)[0]

    @contextmanager
    def each_iteration(self, conditions: Sequence[SSAValue]) -> Iterator[tuple[ValueMap, list[Value]]]:
        """Open copies of the loops. Gives their indices, as a mapping from the old ones and as a list."""
        with copies_of(self.loops, self.outer) as mapping, ExitStack() as stack:
            for condition in recompute(conditions, self.outer, mapping):
                stack.enter_context(when(condition))
            yield mapping, [Value(mapping[index_of(loop)]) for loop in self.loops]

    def emit(self, count: Value) -> None:
        reduction, outer = self.reduction, self.outer
        bounds = [upper_bound(loop.ub) or 0 for loop in self.loops]
        sums = [Buffer.allocate("sums", value.type, bounds, stages="sums") for value in reduction.results]
        with self.each_iteration(self.guards) as (mapping, at):
            for buffer, first in zip(sums, recompute(reduction.iter_args, outer, mapping)):
                buffer[at] = first
        with (
            dsl.loop(axis_of(reduction), "ordered", count) as k,
            self.each_iteration(self.guards) as (mapping, at),
            when(k < recompute([reduction.ub], outer, mapping)[0]) if self.ragged else nullcontext(),
        ):
            mapping.update(zip(reduction.body.block.args, [k.ssa, *(each[at].ssa for each in sums)]))
            for buffer, value in zip(sums, recompute(terminator(reduction.body).operands, outer, mapping)):
                buffer[at] = value
        with self.each_iteration([]) as (mapping, at):
            mapping.update((result, buffer[at].ssa) for result, buffer in zip(reduction.results, sums))
            run_chain(self.loops, mapping)


def _check(refuser: NestPass, loops: Sequence[scf.ForOp], reduction: scf.ForOp) -> None:
    name, innermost = axis_of(reduction), loops[-1]
    for loop in loops:
        if kind_of(loop) != "parallel":
            reason = simd.LOOP_KINDS[kind_of(loop)]
            refuser.refuse(f"along {axis_of(loop)}, {reason}. Only parallel loops can move inside {name}")
        if upper_bound(loop.ub) is None:
            refuser.refuse(
                f"{name} would keep a value for each {axis_of(loop)}, whose length has no bound. Tile it"
            )
    if (count := math.prod(upper_bound(loop.ub) or 0 for loop in loops)) > MOST_SUMS:
        refuser.refuse(f"{name} would keep {count} values, and the limit is {MOST_SUMS}. Tile the loops")
    if any(map(simd.lanes_of, reduction.results)):
        refuser.refuse(f"{name} already carries vectors. Interchange before vectorize")
    ops, guard = walk(innermost), reduction.parent_op()
    guarded = (
        isinstance(guard, scf.IfOp)
        and guard.true_region.is_ancestor(reduction)
        and guard.parent_op() is innermost
    )
    earlier = [op for op in ops[: ops.index(reduction)] if not op.is_ancestor(reduction)]
    if not (guarded or guard is innermost) or any(map(has_effects, [*earlier, reduction])):
        refuser.refuse(f"work is done between {axis_of(innermost)} and {name}. Apply this pass earlier")
