from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import BlockArgument

from roicomp.ir.analysis import upper_bound
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, branch, constant, fori_loop, iota, result_of, splat, where
from roicomp.ir.reductions import IDENTITIES, combiner_of
from roicomp.ir.rewriting import initial_values, replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.vectors.borders import split_at_borders
from roicomp.passes.vectors.lanes import Lanes, reduce_lanes
from roicomp_dialects import simd

MAX_LANES = 256
DEFAULT_LANES = 16


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def lane_mask(active: Value | None, lanes: int) -> Value | None:
    """A mask of the first `active` lanes, or None if `active` is None: a whole vector."""
    # Narrow integers take one comparison, where indices would take two or more.
    return None if active is None else iota(lanes).to(i32) < active.to(i32)


def in_vectors(
    axis: str,
    kind: str,
    count: Value,
    lanes: int,
    values: Sequence[Value],
    step: Callable[..., Sequence[Value]],
) -> list[Value]:
    """Whole vectors, then one partial one: `step(start, active, *carried)`, where active is None if whole."""
    if count.known == lanes:
        return list(step(constant(0), None, *values))
    bound = upper_bound(count.ssa)
    whole = constant(0) if bound is not None and bound < lanes else count // lanes
    if whole.known != 0:
        values = fori_loop(axis, kind, whole, values, lambda k, *carried: step(k * lanes, None, *carried))
    rest = count - whole * lanes
    return branch(rest > 0, lambda: step(whole * lanes, rest, *values), lambda: values)


@dataclass(frozen=True)
class Vectorize(NestPass):
    """Run `lanes` iterations at once, loops inside included:  for c: y[c] = x[c]  ->  y[0:16] = x[0:16].

    By default a short loop becomes one vector. A remainder is masked. More lanes than the machine has become
    several registers. A reduce loop keeps a total for each lane, and combines them at the end.
    """

    name = "roi-vectorize"

    axis: str
    lanes: int | None = None

    def needs(self) -> tuple[str, ...]:
        return (self.axis,)

    def check_options(self) -> None:
        self.check_range("lanes", 1, MAX_LANES)
        if self.lanes and self.lanes.bit_count() != 1:
            self.refuse(f"lanes must be a power of two, got {self.lanes}")

    def rewrite(self, nest: simd.NestOp) -> None:
        for loop in self.loops(nest, self.axis):
            if kind_of(loop) not in ("parallel", "reduce"):
                reason = simd.LOOP_KINDS[kind_of(loop)]
                self.refuse(
                    f'along {self.axis} of {nest.option("label")}, {reason}. Vectorize the channels, "c"'
                )
            self.check_growth(loop, 2)
            if upper_bound(loop.ub) not in range(DEFAULT_LANES + 1):
                loop = split_at_borders(loop)
            with building(loop):
                replace(loop, self.vectorized(loop))

    def vectorized(self, loop: scf.ForOp) -> list[Value]:
        bound = upper_bound(loop.ub)
        lanes = self.lanes or (power_of_two_above(bound) if bound and bound <= MAX_LANES else DEFAULT_LANES)
        combiners = [self.combiner(carried) for carried in loop.body.block.args[1:]]
        initial = initial_values(loop)
        identities = [splat(constant(IDENTITIES[op], v.type), lanes) for op, v in zip(combiners, initial)]
        body = Lanes(loop, lanes, self.refuse)

        def step(start: Value, active: Value | None, *totals: Value) -> list[Value]:
            mask = lane_mask(active, lanes)
            updated = body.run(start, totals, mask)
            return updated if mask is None else [where(mask, new, old) for new, old in zip(updated, totals)]

        if bound is not None and bound <= lanes and not body.needs_mask():
            return branch(Value(loop.ub) > 0, lambda: step(constant(0), None))
        totals = in_vectors(axis_of(loop), kind_of(loop), Value(loop.ub), lanes, identities, step)
        return [
            result_of(op(v.ssa, reduce_lanes(op, total).ssa))
            for op, v, total in zip(combiners, initial, totals)
        ]

    def combiner(self, carried: BlockArgument) -> type:
        if combiner := combiner_of(carried):
            return combiner
        self.refuse(f"{self.axis} carries more than a sum, minimum or maximum. Vectorize a loop outside it")
