from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.dialects import arith, func
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import EqualSizes, defined_in, depends_on, index_of, loops_in
from roicomp.ir.builder import building, known_int
from roicomp.ir.dsl import Value, constant, unwrap, wrap
from roicomp.ir.roles import kind_of
from roicomp.ir.simplify import simplify
from roicomp.ir.tensors import Tensor, retype
from roicomp.passes.base import TapsPass
from roicomp_dialects import simd, taps
from roicomp_dialects.roi.types import DENSE_LAYOUTS, layout_of, memory_order
from roicomp_dialects.syntax import element_of


@dataclass(frozen=True)
class Collapse(TapsPass):
    """Merge two axes of a map, or of a reduction, wherever every tensor has them side by side in memory.

    map (P, Q) { x[p, q] }  ->  map (1, P*Q) { flat x[0, q] }

    Short rows, like a box's, then fill whole vectors.
    """

    name = "roi-collapse"

    def rewrite(self, function: func.FuncOp) -> None:
        simplify(function)
        equal = EqualSizes(function)
        for each in [op for op in function.body.ops if isinstance(op, taps.MapOp) and op.results]:
            # Schedules steer sampling ops and softmaxes by their axes, so those that have roles stay.
            if not each.option("roles"):
                _collapse_reductions(each, equal)
                _collapse_axes(each, equal)


def _merged(sizes: Sequence[Value], outer: int, inner: int) -> list[Value]:
    changes = {outer: constant(1), inner: sizes[outer] * sizes[inner]}
    return [changes.get(axis, size) for axis, size in enumerate(sizes)]


def _merge(
    scope: Operation, indices: Sequence[SSAValue], counts: Sequence[SSAValue], equal: EqualSizes
) -> Value | None:
    """Make the inner of two indices cover both, with the outer one always 0. Gives the inner one's count.

    Their reads then go through flat views. Gives None, and changes nothing, unless each read takes the
    indices along neighbouring axes, the inner of which it covers whole.
    """
    if any(known_int(count) == 1 or defined_in(count, scope) for count in counts):
        return None
    inner, shifted = indices[1], _shifts_of(indices, scope)
    users = dict.fromkeys(use.operation for index in (*shifted, inner) for use in index.uses)
    others = [op for op in users if not set(op.results).intersection(shifted)]
    tests = [op for op in others if _is_border_test(op, shifted, indices, scope)]
    reads = {op: _merged_axes(op, shifted, inner, counts[1], equal) for op in others if op not in tests}
    if None in reads.values():
        return None
    with building(scope):
        length = Value(counts[1])
        total = Value(counts[0]) * length
    for read, axes in reads.items():
        assert isinstance(read, taps.ReadOp) and axes
        with building(scope):
            tensor = Tensor.of(read.tensor)
            sizes = _merged(tensor.sizes, *axes)
            if equal.along(read.tensor, axes[0], counts[0]):
                equal.join(sizes[axes[1]].ssa, total.ssa)
            read.operands[0] = tensor.reshaped(sizes).ssa
        if (start := read.at[axes[0]]) is not indices[0]:
            with building(read):
                read.operands[1 + axes[0]] = indices[0]
                read.operands[1 + axes[1]] = (Value(start) * length + Value(inner)).ssa
    for test in tests:
        with building(test):
            position, border = map(Value, test.operands)
            test.operands = unwrap([position * length + Value(inner), border * length])
    return total


def _shifts_of(indices: Sequence[SSAValue], scope: Operation) -> list[SSAValue]:
    """The outer index, and its sums with offsets that neither index changes, such as a slice's start."""
    found = [indices[0]]
    for value in found:
        for use in value.uses:
            op = use.operation
            adds = isinstance(op, arith.AddiOp) or (isinstance(op, arith.SubiOp) and use.index == 0)
            if adds and not any(depends_on([op.operands[1 - use.index]], k, scope) for k in indices):
                found += op.results
    return found


def _is_border_test(
    op: Operation, shifted: Sequence[SSAValue], indices: Sequence[SSAValue], scope: Operation
) -> bool:
    """Whether it tests which part of a concatenation the outer index lies in."""
    is_less = isinstance(op, simd.CompareOp) and op.option("predicate") == "lt" and op.operands[0] in shifted
    return is_less and not any(depends_on([op.operands[1]], k, scope) for k in indices)


def _merged_axes(
    read: Operation, shifted: Sequence[SSAValue], inner: SSAValue, count: SSAValue, equal: EqualSizes
) -> tuple[int, int] | None:
    if not isinstance(read, taps.ReadOp) or layout_of(read.tensor) not in DENSE_LAYOUTS:
        return None
    for a, b in pairwise(memory_order(read.tensor)):
        placed = read.at[a] in shifted and read.at[b] is inner
        if (
            placed
            and sum(k in (*shifted, inner) for k in read.at) == 2
            and equal.along(read.tensor, b, count)
        ):
            return a, b
    return None


def _collapse_reductions(scope: taps.MapOp, equal: EqualSizes) -> None:
    for outer, inner in pairwise(loops_in(scope)):
        nested = inner.parent_op() is outer and kind_of(outer) == kind_of(inner) == "reduce"
        # A term outside the inner loop would be counted once, rather than once for each row.
        combining = [op for op in outer.body.ops if op is not inner and not op.name.endswith("constant")]
        direct = all(
            set(op.operands) <= {*inner.results, *outer.body.block.args[1:]} for op in combining[:-1]
        )
        if not (nested and direct and len(combining) <= 2):
            continue
        if (
            total := _merge(scope, [index_of(outer), index_of(inner)], [outer.ub, inner.ub], equal)
        ) is not None:
            with building(scope):
                outer.operands[1], inner.operands[1] = constant(1).ssa, total.ssa


def _collapse_axes(op: taps.MapOp, equal: EqualSizes) -> None:
    original = wrap(op.sizes)
    for outer, inner in pairwise(memory_order(op.results[0])):
        indices = [op.body.block.args[outer], op.body.block.args[inner]]
        if (total := _merge(op, indices, [op.sizes[outer], op.sizes[inner]], equal)) is not None:
            with building(op):
                op.operands[outer], op.operands[inner] = constant(1).ssa, total.ssa
    sizes = wrap(op.sizes)
    if all(new.ssa is old.ssa for new, old in zip(sizes, original)):
        return
    for result in op.results:
        retype(result, element_of(result), sizes, lambda flat: flat.reshaped(original))
