"""Moving parallel loops inside a reduction, by scalar expansion: each running value becomes a small array.

    for c: t = 0; for j: t += f(c, j); use t
      ->  for c: sums[c] = 0;  for j: for c: sums[c] += f(c, j);  for c: use sums[c]

Unrolling `c` then gives unroll-and-jam. Each value still takes its terms in the same order.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import depends_on, index_of, sources_of, upper_bound
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, branch, constant, fori_loop, maximum, when
from roicomp.ir.effects import has_effects
from roicomp.ir.rewriting import ValueMap, copy_under, recompute, replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.finishing.long_sums import TAP_BLOCK
from roicomp.passes.loops.perfect_nests import run_chain
from roicomp_dialects import simd
from roicomp_dialects.syntax import terminator, walk

MOST_SUMS = 4096
"""Of one running value. They live on the stack, where LLVM can keep a few in registers."""


def sink(refuser: NestPass, nest: simd.NestOp, loops: Sequence[scf.ForOp], reduction: scf.ForOp) -> None:
    """`loops` are a perfect nest, and the innermost holds the reduction, perhaps under a condition."""
    _check(refuser, loops, reduction)
    outer, guard = loops[0], reduction.parent_op()
    guards = [guard.cond] if isinstance(guard, scf.IfOp) else []
    ragged = guards or any(depends_on([reduction.ub], index_of(loop), outer) for loop in loops)

    def again(values: Iterable[SSAValue], mapping: ValueMap) -> list[Value]:
        return recompute(values, outer, mapping)

    def longest(rest: Sequence[scf.ForOp], mapping: ValueMap) -> Value:
        """The greatest length that the reduction has, in any iteration of the loops."""
        if not rest:
            (runs,) = again(guards, mapping) or [constant(True, i1)]
            return branch(runs, lambda: again([reduction.ub], dict(mapping)), lambda: [constant(0)])[0]

        def step(k: Value, most: Value) -> list[Value]:
            return [maximum(most, longest(rest[1:], {**mapping, index_of(rest[0]): k.ssa}))]

        (count,) = again([rest[0].ub], mapping)
        return fori_loop(axis_of(rest[0]).part("longest"), "reduce", count, [constant(0)], step)[0]

    @contextmanager
    def each_iteration(conditions: Sequence[SSAValue]) -> Iterator[tuple[ValueMap, list[Value]]]:
        """Open copies of the loops. Gives their indices, as a mapping from the old ones and as a list."""
        mapping: ValueMap = {}
        with ExitStack() as stack:
            for loop in loops:
                copy = dsl.loop(axis_of(loop), "parallel", *again([loop.ub], mapping))
                mapping[index_of(loop)] = stack.enter_context(copy).ssa
            for condition in again(conditions, mapping):
                stack.enter_context(when(condition))
            yield mapping, [Value(mapping[index_of(loop)]) for loop in loops]

    with building(outer):
        count = longest(loops if ragged else [], {})
    if any(isinstance(op, simd.UnboundedOp) for op in sources_of([reduction.ub], nest)):
        _keep_for_long_sums(outer, count)
    with building(outer):
        bounds = [upper_bound(loop.ub) or 0 for loop in loops]
        sums = [Buffer.allocate("sums", value.type, bounds, stages="sums") for value in reduction.results]
        with each_iteration(guards) as (mapping, at):
            for buffer, first in zip(sums, again(reduction.iter_args, mapping)):
                buffer[at] = first
        with (
            dsl.loop(axis_of(reduction), "ordered", count) as k,
            each_iteration(guards) as (mapping, at),
            when(k < again([reduction.ub], mapping)[0]) if ragged else nullcontext(),
        ):
            mapping.update(zip(reduction.body.block.args, [k.ssa, *(each[at].ssa for each in sums)]))
            for buffer, value in zip(sums, again(terminator(reduction.body).operands, mapping)):
                buffer[at] = value
        with each_iteration([]) as (mapping, at):
            mapping.update((result, buffer[at].ssa) for result, buffer in zip(reduction.results, sums))
            run_chain(loops, mapping)
    replace(outer)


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


def _keep_for_long_sums(outer: scf.ForOp, count: Value) -> None:
    """A very long sum is later taken in blocks, which only a loop that carries it allows."""
    with building(outer):
        is_long = count > TAP_BLOCK
    copy_under(is_long, outer, "long_")
