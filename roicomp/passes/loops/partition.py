from dataclasses import dataclass

from xdsl.dialects import arith, scf
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from roicomp.ir.analysis import defined_in, index_of, loops_in
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, clamp, constant
from roicomp.ir.rewriting import clone, replace
from roicomp.ir.roles import Axis, axis_of, set_axis
from roicomp.passes.base import NestPass
from roicomp_dialects import simd
from roicomp_dialects.syntax import terminator, walk


@dataclass(frozen=True)
class Partition(NestPass):
    """Split a loop where a test of its index changes, so that no part has to make the test.

    for q: if a <= q < b: A else: B  ->  for q_out in [0, a): B;  for q in [a, b): A;  for q_out from b on: B

    The outer parts, and the loops inside them, lose their roles and gain the suffix `_out`.
    """

    name = "roi-partition"
    NEEDS = "The loop must hold a branch on whether its index lies in a fixed range. "

    axis: str

    def matches(self, nest: simd.NestOp) -> bool:
        return any(_range_test(loop) for loop in self.loops(nest, self.axis))

    def rewrite(self, nest: simd.NestOp) -> None:
        for loop in self.loops(nest, self.axis):
            if found := _range_test(loop):
                if loop.iter_args:
                    self.refuse(f"{self.axis} carries a running value")
                self.check_growth(loop, 3)
                _split(loop, *found)


def _range_test(loop: scf.ForOp) -> tuple[scf.IfOp, Value, Value] | None:
    """A branch on `(index >= first) & (index < stop)`, and those bounds."""

    def bound(test: SSAValue, predicate: str) -> Value | None:
        op = test.owner
        if not isinstance(op, simd.CompareOp) or op.option("predicate") != predicate:
            return None
        if op.operands[0] is index_of(loop) and not defined_in(op.operands[1], loop):
            return Value(op.operands[1])
        return None

    for op in walk(loop):
        if isinstance(op, scf.IfOp) and isinstance(both := op.cond.owner, arith.AndIOp):
            first, stop = bound(both.lhs, "ge"), bound(both.rhs, "lt")
            if first is not None and stop is not None:
                return op, first, stop
    return None


def _split(loop: scf.ForOp, test: scf.IfOp, first: Value, stop: Value) -> None:
    with building(loop):
        first = clamp(first, 0, Value(loop.ub))
        borders = [constant(0), first, clamp(stop, first, Value(loop.ub)), Value(loop.ub)]
    for start, end, inside in zip(borders, borders[1:], (False, True, False)):
        with building(loop):
            count = end - start
            clone([loop], {})
        part = loop.prev_op
        assert isinstance(part, scf.ForOp) and part.body.block.first_op
        part.operands[1], users = count.ssa, list(index_of(part).uses)
        with building(part.body.block.first_op):
            shifted = start + Value(index_of(part))
        for use in users:
            use.operation.operands[use.index] = shifted.ssa
        _decide(_branches(part)[_branches(loop).index(test)], inside)
        for inner in () if inside else loops_in(part):
            set_axis(inner, Axis(f"{axis_of(inner)}_out"))
            inner.attributes.pop("role", None)
    replace(loop)


def _branches(loop: scf.ForOp) -> list[scf.IfOp]:
    return [op for op in walk(loop) if isinstance(op, scf.IfOp)]


def _decide(branch: scf.IfOp, taken: bool) -> None:
    region = branch.true_region if taken else branch.false_region
    end = terminator(region)
    values = list(map(Value, end.operands))
    Rewriter.erase_op(end)
    Rewriter.inline_block(region.block, InsertPoint.before(branch))
    replace(branch, values)
