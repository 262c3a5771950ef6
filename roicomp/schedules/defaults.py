"""The schedules that users get without asking. Each nest is scheduled by what it reads and writes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects import func, memref, scf
from xdsl.passes import ModulePass

from roicomp.backend.targets import Target
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.tidy import is_plan
from roicomp.passes import ExpandCopies, Pack, Prefetch, Stream, Unroll
from roicomp.passes.analysis import (
    Linear,
    accesses_in,
    axis_of,
    index_of,
    is_image,
    kind_of,
    loops_around,
    loops_in,
    nests_of,
    upper_bound,
)
from roicomp.passes.base import NestPass
from roicomp.passes.vectorize import power_of_two_above
from roicomp.schedules.box_nests import BoxNest
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd

WHERE_POSSIBLE = (Pack, Prefetch, ExpandCopies, Stream)
MOST_UNROLLED = 3
"""Unrolling triples a box nest's compile time, which a graph with more of them would feel."""
TASK_ELEMENTS = 16384
"""A flat loop is shared among threads in runs of this length."""


def default_schedule(function: func.FuncOp, target: Target, variant: str) -> Iterator[ModulePass]:
    """For a function whose nests are still plain. Apply each pass before asking for the next."""
    plain = [nest for nest in nests_of(function) if not is_plan(nest)]
    unrolling = sum(map(_has_maps, plain)) <= MOST_UNROLLED
    # Box nests go first, since packing a gradient can do away with the nests that clear and round it.
    for nest in sorted(plain, key=lambda nest: not _has_maps(nest)):
        if nest.parent is None or any(upper_bound(loop.ub) == 0 for loop in loops_in(nest)):
            continue
        chosen = (
            BoxNest(nest, target).schedule(variant) if _has_maps(nest) else _plain_nest(nest, target, variant)
        )
        for each in chosen:
            assert isinstance(each, NestPass)
            useless = isinstance(each, WHERE_POSSIBLE) and not each.matches(nest)
            if not useless and (unrolling or not isinstance(each, Unroll)):
                yield replace(each, on=nest.option("label"))


def _has_maps(nest: simd.NestOp) -> bool:
    return any(is_image(access.memref) for access in accesses_in(nest))


def _plain_nest(nest: simd.NestOp, target: Target, variant: str) -> Schedule:
    """Vectorise the loop that most accesses run along, and share the loops outside it."""
    schedule, loops = Schedule(), loops_in(nest)
    if any(kind_of(loop) == "ordered" and not loop.iter_args for loop in loops):
        return schedule
    outer = [axis_of(loop) for loop in loops if kind_of(loop) == "parallel"]
    if (along := _best_vector_loop(nest, barred={"s"} if variant == "tiny" else set())) is not None:
        axis, bound = axis_of(along), upper_bound(along.ub)
        lanes, inner_work = target.vector_bits // _widest_float(along), len(loops_in(along)) > 1
        if kind_of(along) == "reduce" or (inner_work and bound):
            lanes *= 2  # two registers of sums hide the latency of adding
        lanes = min(lanes, power_of_two_above(bound or lanes))
        if axis in outer:
            outer = outer[: outer.index(axis)]
            if not outer or bound is None:
                schedule = schedule.tile(axis, 4 * lanes if inner_work else TASK_ELEMENTS)
                outer, axis = [*outer, f"{axis}_o"], f"{axis}_i"
        schedule = schedule.vectorize(axis, lanes)
    # Splitting a task's number into indices takes divisions, so a task should be more than a short row.
    outer = outer[:2] if len(outer) < 4 else outer[:3]
    return schedule.parallelize(*outer) if outer else schedule


def _widest_float(loop: scf.ForOp) -> int:
    return max(
        [32, *(getattr(Buffer(access.memref).element, "bitwidth", 32) for access in accesses_in(loop))]
    )


def _best_vector_loop(nest: simd.NestOp, barred: set[str]) -> scf.ForOp | None:
    scores: Counter[scf.ForOp] = Counter()
    barred = barred | {
        axis_of(loop) for loop in loops_in(nest) if kind_of(loop) == "ordered" or _carries_through(loop)
    }
    for access in accesses_in(nest):
        around = loops_around(access)
        for position, stride in zip(access.indices, Buffer(access.memref).strides):
            terms = Linear.of(position).terms
            for loop in around:
                if stride == 1 and terms.get(index_of(loop)) == 1 and axis_of(loop) not in barred:
                    scores[loop] += 8 ** len(around) * (3 if isinstance(access, memref.StoreOp) else 2)
    candidates = [loop for loop, _ in scores.most_common() if (upper_bound(loop.ub) or 4) >= 4]
    # A short innermost axis, like a photograph's three channels, leaves the one outside it.
    parallel = [
        loop
        for loop in reversed(loops_in(nest))
        if kind_of(loop) == "parallel" and (upper_bound(loop.ub) or 4) >= 4
    ]
    return next(iter(candidates + parallel), None)


def _carries_through(loop: scf.ForOp) -> bool:
    return any(carried.get_unique_use() is None for carried in loop.body.block.args[1:])
