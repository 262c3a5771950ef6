"""Which part of a buffer some code touches, along each axis. `pack` copies just that part."""

from dataclasses import dataclass
from itertools import pairwise

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import (
    Linear,
    defined_in,
    depends_on,
    index_of,
    loop_indexed_by,
    loops_around,
    loops_in,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.dsl import Value, constant, minimum
from roicomp.ir.rewriting import ValueMap, recompute
from roicomp_dialects import simd


@dataclass(frozen=True)
class Extent:
    """What some code touches along one axis of a buffer: `count` indices from `start`, `step` apart.

    A count of None stands for the whole axis. If there are `loops`, they visit each index exactly once.
    """

    start: Linear
    count: SSAValue | int | None
    step: int = 1
    loops: tuple[tuple[scf.ForOp, int], ...] = ()
    """Outermost first, each with how far one of its iterations moves within the extent."""

    @classmethod
    def of(cls, position: SSAValue, scope: Operation) -> "Extent":
        linear, window = Linear.of(position), position.owner
        moving = {term: step for term, step in linear.terms.items() if defined_in(term, scope)}
        if not moving:
            return cls(linear, 1)
        if loops := _tiling(moving, scope):
            step = loops[-1][1]
            return cls(
                linear.plus(Linear(moving), -1), loops[0][0].ub, step, tuple((f, n // step) for f, n in loops)
            )
        while isinstance(window, simd.WithinOp):  # a window may lie in a wider one that holds for longer
            if not any(defined_in(v, scope) for v in window.operands[1:]):
                return cls(Linear.of(window.start), window.count)
            window = window.value.owner
        return WHOLE

    def length(self, buffer: Buffer, axis: int) -> Value:
        if self.count is None:
            return buffer.size(axis)
        if len(self.loops) < 2:
            return constant(self.count) if isinstance(self.count, int) else Value(self.count)
        (outer, size), *_ = self.loops
        last = constant(0)
        mapping: ValueMap = {}
        for loop, distance in self.loops:
            index = recompute([loop.ub], outer, mapping)[0] - 1
            last, mapping[index_of(loop)] = last + index * distance, index.ssa
        return minimum(last + 1, bound * size) if (bound := upper_bound(outer.ub)) else last + 1

    def place(self, position: SSAValue) -> Value:
        """Where an index falls within the extent."""
        if self.loops:
            return Linear({index_of(loop): distance for loop, distance in self.loops}).emit()
        return constant(0) if self.count == 1 else Value(position) - self.start.emit()


WHOLE = Extent(Linear({}), None)


def _tiling(terms: dict[SSAValue, int], scope: Operation) -> list[tuple[scf.ForOp, int]]:
    """The loops of these indices with their coefficients, if each is a tile of the one around it."""
    loops = [(loop, n) for term, n in terms.items() if (loop := loop_indexed_by(term))]
    loops.sort(key=lambda pair: len(loops_around(pair[0])))
    if len(loops) < len(terms) or defined_in(loops[0][0].ub, scope):
        return []
    others = [loop for loop in loops_in(scope) if index_of(loop) not in terms] if loops[1:] else []
    for (outer, size), (inner, step) in pairwise(loops):
        fills = size == step * (upper_bound(inner.ub) or 0) or (
            upper_bound(outer.ub) == 1 and size % step == 0 < size // step
        )
        if not fills or any(depends_on([inner.ub], index_of(loop), scope) for loop in others):
            return []
    return loops
