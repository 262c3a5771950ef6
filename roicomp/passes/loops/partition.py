from dataclasses import dataclass
from itertools import pairwise

from xdsl.dialects import arith, scf
from xdsl.rewriter import InsertPoint, Rewriter

from roicomp.ir.analysis import loops_in
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, clamp, constant, minimum
from roicomp.ir.rewriting import replace
from roicomp.ir.roles import Axis, axis_of, set_axis
from roicomp.passes.base import NestPass
from roicomp.passes.loops.index_sets import Border, run_part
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


def _range_test(loop: scf.ForOp) -> tuple[scf.IfOp, Border, Border] | None:
    """A branch on two tests of the index that hold only in a range, and where that starts and stops."""
    for op in _branches(loop):
        if isinstance(both := op.cond.owner, arith.AndIOp):
            sides = {each.holds_before: each for test in both.operands if (each := Border.of(test, loop))}
            if len(sides) == 2:
                return op, sides[False], sides[True]
    return None


def _split(loop: scf.ForOp, test: scf.IfOp, first: Border, stop: Border) -> None:
    with building(loop):
        length = Value(loop.ub)
        start = clamp(first.emit(), 0, length)
        ends = pairwise([constant(0), start, clamp(stop.emit(), start, length), length])
        # The minimum lets a tile keep its bound.
        parts = [run_part(loop, low, minimum(high - low, length), {}) for low, high in ends]
    for part, inside in zip(parts, (False, True, False)):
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
