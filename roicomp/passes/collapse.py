from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from roicomp.ir.analysis import EqualSizes, defined_in, index_of, loops_in
from roicomp.ir.builder import building, known_int
from roicomp.ir.dsl import Value, constant
from roicomp.ir.roles import kind_of
from roicomp.ir.simplify import simplify
from roicomp.ir.tensors import Tensor, sized_type
from roicomp.passes.base import TapsPass
from roicomp_dialects import taps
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


def _tensor(ssa: SSAValue) -> Tensor:
    producer = ssa.owner
    if isinstance(producer, taps.MapOp | taps.ReshapeOp | taps.ViewOp | taps.SerialOp):
        return Tensor(ssa, tuple(map(Value, producer.sizes)))
    return Tensor.of_argument(ssa)


def _merged(sizes: Sequence[Value], outer: int, inner: int) -> list[Value]:
    changes = {outer: constant(1), inner: sizes[outer] * sizes[inner]}
    return [changes.get(axis, size) for axis, size in enumerate(sizes)]


def _merge(
    scope: Operation, indices: Sequence[SSAValue], counts: Sequence[SSAValue], equal: EqualSizes
) -> Value | None:
    """If two indices only ever read neighbouring, whole axes, read through flat views. Gives their count."""
    reads = dict.fromkeys(use.operation for index in indices for use in index.uses)
    if any(known_int(count) == 1 or defined_in(count, scope) for count in counts):
        return None
    with building(scope):
        found = [place for read in reads for place in _whole_axes(read, indices, counts, equal)]
        if len(found) < len(reads):
            return None
        total = Value(counts[0]) * Value(counts[1])
        for read, tensor, axes in found:
            sizes = _merged(tensor.sizes, *axes)
            equal.join(sizes[axes[1]].ssa, total.ssa)
            read.operands[0] = tensor.reshaped(sizes).ssa
    return total


def _whole_axes(
    read: Operation, indices: Sequence[SSAValue], counts: Sequence[SSAValue], equal: EqualSizes
) -> Iterator[tuple[Operation, Tensor, tuple[int, int]]]:
    if not isinstance(read, taps.ReadOp) or layout_of(read.tensor) not in DENSE_LAYOUTS:
        return
    tensor = _tensor(read.tensor)
    for axes in pairwise(memory_order(read.tensor)):
        placed = [read.at[axis] for axis in axes] == list(indices) and sum(v in indices for v in read.at) == 2
        if placed and all(equal.along(read.tensor, a, n) for a, n in zip(axes, counts)):
            yield read, tensor, axes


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
    original = list(map(Value, op.sizes))
    for outer, inner in pairwise(memory_order(op.results[0])):
        indices = [op.body.block.args[outer], op.body.block.args[inner]]
        if (total := _merge(op, indices, [op.sizes[outer], op.sizes[inner]], equal)) is not None:
            with building(op):
                op.operands[outer], op.operands[inner] = constant(1).ssa, total.ssa
    sizes = list(map(Value, op.sizes))
    if all(new.ssa is old.ssa for new, old in zip(sizes, original)):
        return
    assert op.next_op is not None
    for result in op.results:
        users = list(result.uses)
        flat = Rewriter.replace_value_with_new_type(
            result, sized_type(element_of(result), sizes, layout_of(result))
        )
        with building(op.next_op):
            restored = Tensor(flat, tuple(sizes)).reshaped(original).ssa
        for use in users:
            use.operation.operands[use.index] = restored
