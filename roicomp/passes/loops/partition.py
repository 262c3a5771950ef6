from dataclasses import dataclass

from xdsl.dialects import arith, scf
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from roicomp.ir.analysis import Linear, defined_in, index_of, loops_in
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, clamp, constant, minimum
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


def _range_test(loop: scf.ForOp) -> tuple[scf.IfOp, Linear, Linear] | None:
    """A branch on `(k + index >= a) & (k + index < b)`, or on k - index, and the range of the index there."""

    def excess(test: SSAValue, predicate: str) -> Linear | None:
        op = test.owner
        if isinstance(op, simd.CompareOp) and op.option("predicate") == predicate:
            return Linear.of(op.operands[0]).plus(Linear.of(op.operands[1]), -1)
        return None

    def border(difference: Linear, step: int) -> Linear:
        """The first index at which the difference has changed sign."""
        return Linear({index_of(loop): 1}, int(step < 0)).plus(difference, -step)

    for op in walk(loop):
        if isinstance(op, scf.IfOp) and isinstance(both := op.cond.owner, arith.AndIOp):
            low, high = excess(both.lhs, "ge"), excess(both.rhs, "lt")
            if low and high and (step := low.terms.get(index_of(loop))) in (1, -1):
                first, stop = [border(low, step), border(high, step)][::step]
                if not any(defined_in(term, loop) for term in (*first.terms, *stop.terms)):
                    return op, first, stop
    return None


def _split(loop: scf.ForOp, test: scf.IfOp, *bounds: Linear) -> None:
    with building(loop):
        first, stop = (each.emit() for each in bounds)
        first = clamp(first, 0, Value(loop.ub))
        borders = [constant(0), first, clamp(stop, first, Value(loop.ub)), Value(loop.ub)]
    for start, end, inside in zip(borders, borders[1:], (False, True, False)):
        with building(loop):
            count = minimum(end - start, Value(loop.ub))  # so that a tile keeps its bound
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
