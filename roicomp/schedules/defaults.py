"""The schedules that users get without asking. Each nest is scheduled by what it reads and writes."""

from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects import func, scf
from xdsl.passes import ModulePass

from roicomp.backend.targets import INTERLEAVED, Target
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.tidy import is_plan
from roicomp.passes import ExpandCopies, Pack, Parallelize, Prefetch, Stream, Unroll
from roicomp.passes.analysis import (
    Access,
    Linear,
    accesses_in,
    axis_of,
    depends_on,
    index_of,
    kind_of,
    loops_around,
    loops_in,
    map_accesses,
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
MOST_BRANCHES = 16
"""More come from joining a long list of boxes, where vectors would only slow the compile."""
ENOUGH_TASKS = 64
TYPICAL_SIZE = 6
"""Assumed of a size that is known only at run time."""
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
    # Last, since a plan that was placed has no nest left.
    yield from (
        Parallelize(("b",), on=nest.option("label")) for nest in nests_of(function) if _plans_boxes(nest)
    )


def _plans_boxes(nest: simd.NestOp) -> bool:
    return is_plan(nest) and any(axis_of(loop) == "b" for loop in loops_in(nest))


def _has_maps(nest: simd.NestOp) -> bool:
    return bool(map_accesses(nest))


def _plain_nest(nest: simd.NestOp, target: Target, variant: str) -> Schedule:
    """Vectorise one loop, and share the loops outside it."""
    schedule, loops = Schedule(), loops_in(nest)
    if any(kind_of(loop) == "ordered" and not loop.iter_args for loop in loops):
        return schedule
    along = _best_vector_loop(nest, barred={"s"} if variant == "extreme" else set())
    if sum(isinstance(op, scf.IfOp) for op in nest.walk()) > MOST_BRANCHES:
        along = None
    shared, tasks = [], 1
    # Splitting a task's number into indices takes divisions, so share no more loops than are needed.
    for loop in loops:
        if kind_of(loop) != "parallel" or loop is along or tasks >= ENOUGH_TASKS:
            break
        shared.append(axis_of(loop))
        tasks *= upper_bound(loop.ub) or TYPICAL_SIZE
    if along is not None:
        axis, lanes = axis_of(along), _lanes(along, target)
        if kind_of(along) == "parallel" and tasks < ENOUGH_TASKS:
            schedule = schedule.tile(axis, 4 * lanes if len(loops_in(along)) > 1 else TASK_ELEMENTS)
            shared, axis = [*shared, f"{axis}_o"], f"{axis}_i"
        schedule = schedule.vectorize(axis, lanes)
    return schedule.parallelize(*shared) if shared else schedule


def _lanes(loop: scf.ForOp, target: Target) -> int:
    """Running sums get several registers, to hide the latency of adding; a plain sum of rows gets most."""
    registers = 2 if kind_of(loop) == "reduce" else 1
    if kind_of(loop) == "parallel" and len(loops_in(loop)) > 1:
        registers = target.registers // 4 if len(accesses_in(loop)) <= 2 else 2
    lanes = registers * target.vector_bits // _widest_float(loop)
    return min(lanes, power_of_two_above(upper_bound(loop.ub) or lanes))


def _widest_float(loop: scf.ForOp) -> int:
    return max(
        [32, *(getattr(Buffer(access.memref).element, "bitwidth", 32) for access in accesses_in(loop))]
    )


def _best_vector_loop(nest: simd.NestOp, barred: set[str]) -> scf.ForOp | None:
    """The one that makes the innermost accesses cheapest, allowing for the lanes that a short loop wastes."""
    loops = loops_in(nest)
    barred = barred | {axis_of(f) for f in loops if kind_of(f) == "ordered" or _carries_through(f)}

    def cost(loop: scf.ForOp) -> float:
        total = 0.0
        for access in accesses_in(nest):
            around = loops_around(access)
            along = next((other for other in around if axis_of(other) == axis_of(loop)), None)
            lanes = min(upper_bound(along.ub) or 12, 16) if along else 1
            total += 8 ** len(around) * (_vector_cost(access, along) if along else 1) / lanes
        return total

    candidates = [f for f in reversed(loops) if axis_of(f) not in barred and (upper_bound(f.ub) or 2) > 1]
    return min(candidates, key=cost, default=None)


def _vector_cost(access: Access, loop: scf.ForOp) -> float:
    """Roughly, in loads, and with the arithmetic that goes with an access."""
    position, distance = index_of(loop), 0
    for index, stride in zip(access.indices, Buffer(access.memref).strides):
        terms = Linear.of(index).terms
        if any(term is not position and depends_on([term], position, loop) for term in terms):
            return 32  # the index itself must be worked out lane by lane
        if position in terms:
            distance += terms[position] * (stride or INTERLEAVED.stop)
    return 1 if distance in (0, 1) else (1 + distance) / 2 if distance in INTERLEAVED else 12


def _carries_through(loop: scf.ForOp) -> bool:
    return any(carried.get_unique_use() is None for carried in loop.body.block.args[1:])
