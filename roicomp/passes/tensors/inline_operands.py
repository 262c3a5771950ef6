from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from xdsl.dialects import arith, func
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import Linear, loops_in, upper_bound
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, choose, unwrap, wrap
from roicomp.ir.effects import has_effects
from roicomp.ir.rewriting import ValueMap, recompute, replace
from roicomp.ir.simplify import simplify
from roicomp.ir.tensors import Tensor, reindex
from roicomp.passes.base import TapsPass
from roicomp.passes.tensors.fuse import MAX_FUSED_OPS, gathers
from roicomp_dialects import taps
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import shape_of, terminator, walk

LONGEST_SUM = 256
"""Terms. A longer reduction would cost too much to repeat for each bin."""
MOST_CHOICES = 8


@dataclass(frozen=True)
class InlineOperands(TapsPass):
    """Compute what only one plan reads inside that plan, if the plan is itself computed where it is used.

    w = map { softmax(x) };  plan { w[..] * ... }  ->  plan { softmax(x)[..] * ... }
    """

    name = "roi-inline-operands"

    def rewrite(self, function: func.FuncOp) -> None:
        while found := inlinable(function):
            plan, producer = found
            for read in _reads_of(producer):
                with building(read):
                    at = _reindexed(wrap(read.at), read.tensor, producer)
                    mapping: ValueMap = dict(zip(producer.body.block.args, unwrap(at)))
                    replace(read, recompute(terminator(producer.body).operands, producer, mapping))
            simplify(plan)
            for read in [op for op in walk(plan) if isinstance(op, taps.ReadOp)]:
                _avoid_division(read, plan)
            simplify(function)


def inlinable(function: func.FuncOp) -> tuple[taps.PlanOp, taps.MapOp] | None:
    """The last map that can move into a plan."""
    for op in reversed(function.body.block.ops):
        if not isinstance(op, taps.MapOp) or len(op.results) != 1 or has_effects(op) or gathers(op):
            continue
        users = {function.body.block.find_ancestor_op_in_block(user) for user in _reads_of(op)}
        plan = users.pop() if len(users) == 1 else None
        if not isinstance(plan, taps.PlanOp) or plan.unwindowed is None or len(plan.bins) == 1:
            continue
        short = prod(upper_bound(loop.ub) or LONGEST_SUM + 1 for loop in loops_in(op)) <= LONGEST_SUM
        if short and len(walk(plan)) + len(walk(op)) * len(_reads_of(op)) <= 2 * MAX_FUSED_OPS:
            return plan, op
    return None


def _reads_of(op: Operation) -> list[taps.ReadOp]:
    """The reads of a tensor and of its contiguous reshapes, or none if it has any other use."""
    reads = []
    for user in (use.operation for use in op.results[0].uses):
        contiguous = isinstance(user, taps.ReshapeOp) and {
            layout_of(user.tensor),
            layout_of(user.result),
        } == {"contiguous"}
        found = [user] if isinstance(user, taps.ReadOp) else _reads_of(user) if contiguous else []
        if not found:
            return []
        reads += found
    return reads


def _reindexed(at: list[Value], view: SSAValue, source: taps.MapOp) -> list[Value]:
    """The same element, in the tensor that `view` is a reshape of."""
    if not isinstance(view.owner, taps.ReshapeOp):
        return at
    new, old = (wrap(op.sizes) for op in (view.owner, source))
    # The longest static tails that hold equally many elements are handled apart, with no run-time division.
    i, j = next(
        (i, j)
        for i in range(len(new) + 1)
        for j in range(len(old) + 1)
        if (count := _static_count(new[i:])) is not None and count == _static_count(old[j:])
    )
    return reindex(at[:i], new[:i], old[:j]) + reindex(at[i:], new[i:], old[j:])


def _static_count(sizes: Sequence[Value]) -> int | None:
    return None if any(size.known is None for size in sizes) else prod(size.known or 0 for size in sizes)


def _avoid_division(read: taps.ReadOp, plan: taps.PlanOp) -> None:
    """A quotient as an index would make a vector gather. Read a flat view, or choose among a few reads."""
    at, shape = wrap(read.at), shape_of(read.tensor)
    with building(plan):
        tensor = Tensor.of(read.tensor)
    for outer, inner in pairwise(range(len(at))):
        whole = Linear.of(read.at[inner]).plus(Linear.of(read.at[outer]), shape[inner] or 0)
        is_quotient = isinstance(read.at[outer].owner, arith.DivSIOp)
        if (
            is_quotient
            and read.at[outer] in Linear.of(read.at[inner]).terms
            and read.at[outer] not in whole.terms
            and tensor.layout == "contiguous"
        ):
            with building(plan):
                sizes = tensor.sizes
                flat = tensor.reshaped([*sizes[:outer], sizes[outer] * sizes[inner], *sizes[inner + 1 :]])
            with building(read):
                return replace(read, [flat[*at[:outer], whole.emit(), *at[inner + 1 :]]])
    for axis, position in enumerate(read.at):
        division, size = position.owner, shape[axis]
        if (
            isinstance(division, arith.DivSIOp)
            and division.lhs is plan.body.block.args[-1]
            and size
            and size <= MOST_CHOICES
        ):
            with building(read):
                options = [tensor[*at[:axis], k, *at[axis + 1 :]] for k in range(size)]
                return replace(read, [choose(at[axis], options)])
