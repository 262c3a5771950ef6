"""Keeping a bin's sum accurate however many taps it has, once the schedule has shaped its loops."""

import operator
from functools import reduce

from xdsl.dialects import scf
from xdsl.ir import Operation

from roicomp.ir.analysis import defined_in, loops_in, sources_of, upper_bound
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value
from roicomp.ir.reductions import sums_of
from roicomp.ir.rewriting import copy_under, split
from roicomp.ir.roles import axis_of
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk

TAP_BLOCK = 1024
"""The taps in one partial sum. It is small since, on a flat region, rounding errors all have one sign."""


def block_long_sums(nest: simd.NestOp) -> None:
    """for i in n: sum  ->  if n > TAP_BLOCK: for each block: for i in the block: sum;  else as it was."""
    if not any(type(op) is simd.UnboundedOp for op in walk(nest)):
        return
    pending = _long_sums(nest, nest)
    while pending:
        scope, tested = _scope_of_test(pending)
        pending = [f for f in pending if f not in tested]
        with building(scope):
            is_long = reduce(operator.or_, (Value(f.ub) > TAP_BLOCK for f in tested))
        for loop in reversed(_long_sums(copy_under(is_long, scope), nest)):
            split(loop, TAP_BLOCK, axis_of(loop).part("block"), axis_of(loop))


def _scope_of_test(loops: list[scf.ForOp]) -> tuple[scf.ForOp, list[scf.ForOp]]:
    """Where one test can go, as far out as its lengths are known, and the loops that it tests.

    Those are the first loop, and the loops inside it whose lengths do not vary there.
    """
    scope = loops[0]
    tested = [f for f in loops if scope.is_ancestor(f) and not defined_in(f.ub, scope)]
    while isinstance(outer := scope.parent_op(), scf.ForOp) and not any(
        defined_in(f.ub, outer) for f in tested
    ):
        if any(isinstance(op, simd.AllocOp) for op in walk(outer)):  # a copy would need scratch of its own
            break
        scope = outer
    return scope, tested


def may_be_long(loop: scf.ForOp, nest: simd.NestOp) -> bool:
    """Whether the lowering has declared that the shapes do not bound its length."""
    return any(type(op) is simd.UnboundedOp for op in sources_of([loop.ub], nest))


def _long_sums(scope: Operation, nest: simd.NestOp) -> list[scf.ForOp]:
    unbounded = [loop for loop in loops_in(scope) if upper_bound(loop.ub) not in range(TAP_BLOCK + 1)]
    return [loop for loop in unbounded if any(sums_of(loop)) and may_be_long(loop, nest)]
