"""The schedules that users get without asking. Each nest is scheduled by what it reads and writes."""

from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects import arith, func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from roicomp.backend.targets import INTERLEAVED, Target
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.program import function_of
from roicomp.lowering.tidy import is_plan, role_of
from roicomp.passes import (
    Collapse,
    ExpandCopies,
    Fuse,
    Inline,
    Join,
    Pack,
    Parallelize,
    Prefetch,
    Stream,
    Unroll,
    Vectorize,
    WidenSums,
)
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
from roicomp.schedules.box_nests import STREAM_MEGABYTES, BoxNest
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd, taps

WHERE_POSSIBLE = (Pack, Prefetch, ExpandCopies, Stream)
MOST_UNROLLED = 3
"""Unrolling triples a box nest's compile time, which a graph with more of them would feel."""
MOST_BRANCHES = 16
"""More come from joining a long list of boxes, where vectors would only slow the compile."""
ENOUGH_TASKS = 64
SQUARE = 64
STRIDED_COST = 12
TYPICAL_SIZE = 6
"""Assumed of a size that is known only at run time."""
TASK_ELEMENTS = 16384
"""A flat loop is shared among threads in runs of this length."""


def tensor_schedule(module: ModuleOp, target: Target, variant: str) -> Iterator[ModulePass]:
    """The passes on the taps stage, for any target. Apply each before asking for the next."""
    yield Fuse()
    if target.is_gpu or variant in ("tiny", "long"):  # there no cache would hold one map at a time
        maps = [op for op in function_of(module).body.ops if isinstance(op, taps.MapOp)]
        yield from (Inline(op.option("label")) for op in maps if role_of(op) == "mass")
    if not target.is_gpu:
        yield from (Collapse(), *[WidenSums()] * (variant == "long"))


def default_schedule(function: func.FuncOp, target: Target, variant: str) -> Iterator[ModulePass]:
    """For a function whose nests are still plain. Apply each pass before asking for the next."""
    yield from _joins(function, variant)
    plain = [nest for nest in nests_of(function) if not is_plan(nest)]
    unrolling = sum(map(_has_maps, plain)) <= MOST_UNROLLED
    # Box nests go first, since packing a gradient can do away with the nests that clear and round it.
    for nest in sorted(plain, key=lambda nest: not _has_maps(nest)):
        if nest.parent is None or any(upper_bound(loop.ub) == 0 for loop in loops_in(nest)):
            continue
        if _has_maps(nest):
            chosen = BoxNest(nest, target).schedule(variant)
        elif _goes_map_by_map(nest, variant):
            chosen = _map_by_map(nest, target, variant)
        else:
            chosen = _plain_nest(nest, target, variant)
        for each in chosen:
            assert isinstance(each, NestPass)
            useless = isinstance(each, WHERE_POSSIBLE) and not each.matches(nest)
            if not useless and (unrolling or not isinstance(each, Unroll)):
                yield replace(each, on=nest.option("label"))
    # Last, since a plan that was placed has no nest left.
    for nest in nests_of(function):
        loops = [loop for loop in loops_in(nest) if axis_of(loop) == "bin"]
        if (bins := max((upper_bound(loop.ub) or 0 for loop in loops), default=0)) > 1:
            lanes = min(power_of_two_above(bins), target.vector_bits // 32)
            yield Vectorize("bin", lanes, on=nest.option("label"))
        if _plans_boxes(nest):
            yield Parallelize(("b",), on=nest.option("label"))


def _joins(function: func.FuncOp, variant: str) -> Iterator[ModulePass]:
    """Finish with each of a softmax's maps while it is in the cache."""
    nests = [nest for nest in nests_of(function) if _goes_map_by_map(nest, variant)]
    yield from [Join(("n", "f"), on=nest.option("label")) for nest in Join(("n", "f")).select(nests)]


def _goes_map_by_map(nest: simd.NestOp, variant: str) -> bool:
    if list(map(axis_of, loops_in(nest)[:2])) != ["n", "f"] or variant == "tiny":
        return False
    along = _best_vector_loop(nest, barred=set())
    return along is not None and axis_of(along) == "s"


def _plans_boxes(nest: simd.NestOp) -> bool:
    return is_plan(nest) and any(axis_of(loop) == "b" for loop in loops_in(nest))


def _has_maps(nest: simd.NestOp) -> bool:
    return bool(map_accesses(nest))


def _plain_nest(nest: simd.NestOp, target: Target, variant: str) -> Schedule:
    """Vectorise one loop, and share the loops outside it."""
    schedule, loops = Schedule(), loops_in(nest)
    if any(kind_of(loop) == "ordered" and not loop.iter_args for loop in loops):
        return schedule
    along = _best_vector_loop(nest, barred={"u", "s"} if variant == "tiny" else set())
    if along is not None and (across := _crossing_loop(nest, along)):
        return _in_squares(loops, along, across, target)
    if sum(isinstance(op, scf.IfOp) for op in nest.walk()) > MOST_BRANCHES:
        along = None
    shared, tasks = [], 1
    # Splitting a task's number into indices takes divisions, so share no more loops than are needed.
    for loop in loops:
        if kind_of(loop) != "parallel" or loop is along or tasks >= ENOUGH_TASKS:
            break
        shared.append(axis_of(loop))
        tasks *= _typical(loop.ub)
    if along is not None:
        axis, lanes = axis_of(along), _lanes(along, target)
        if kind_of(along) == "parallel" and tasks < ENOUGH_TASKS:
            schedule = schedule.tile(axis, 4 * lanes if len(loops_in(along)) > 1 else TASK_ELEMENTS)
            shared, axis = [*shared, f"{axis}_o"], f"{axis}_i"
        schedule = schedule.vectorize(axis, lanes)
        schedule = schedule.stream(STREAM_MEGABYTES) if along is loops[-1] else schedule
    return schedule.parallelize(*shared) if shared else schedule


def _typical(size: SSAValue) -> int:
    if isinstance(size.owner, arith.MuliOp):  # axes that were collapsed
        return _typical(size.owner.lhs) * _typical(size.owner.rhs)
    return upper_bound(size) or TYPICAL_SIZE


def _map_by_map(nest: simd.NestOp, target: Target, variant: str) -> Schedule:
    loops = loops_in(nest)
    schedule = Schedule().vectorize("s", 2 * target.vector_bits // _widest_float(loops[0]))
    if variant != "long" and sum(axis_of(loop) == "s" for loop in loops) > 1:
        schedule = schedule.prefetch("f", "s")
    return schedule.stream(STREAM_MEGABYTES).parallelize("n", "f")


def _crossing_loop(nest: simd.NestOp, along: scf.ForOp) -> scf.ForOp | None:
    """In a nest that transposes, the loop that runs along the memory of what `along` strides through."""
    loops = loops_in(nest)
    if any(kind_of(loop) != "parallel" for loop in loops) or any(
        isinstance(op, scf.IfOp) for op in nest.walk()
    ):
        return None
    strided = [access for access in accesses_in(along) if _vector_cost(access, along) == STRIDED_COST]
    return next((f for f in loops for access in strided if _distance(access, f) == 1), None)


def _in_squares(loops: list[scf.ForOp], along: scf.ForOp, across: scf.ForOp, target: Target) -> Schedule:
    """Stage what lies the other way in a tile, and turn that round in registers."""
    lanes, (a, b) = target.vector_bits // _widest_float(loops[0]), map(axis_of, (along, across))
    outer = [*(axis_of(loop) for loop in loops if loop not in (along, across)), f"{b}_o", f"{a}_o"]
    schedule = Schedule().tile(a, SQUARE).tile(b, SQUARE).interchange(*outer, f"{b}_i", f"{a}_i")
    schedule = schedule.pack("bins", outer[-1], f"{a}_i").vectorize(f"{a}_i", lanes)
    return schedule.expand_copies(lanes).parallelize(*outer)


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
    distance = _distance(access, loop)
    if distance is None:
        return 32
    return 1 if distance in (0, 1) else (1 + distance) / 2 if distance in INTERLEAVED else STRIDED_COST


def _distance(access: Access, loop: scf.ForOp) -> int | None:
    """In memory, from one iteration to the next. None if the index must be worked out each time."""
    position, distance = index_of(loop), 0
    for index, stride in zip(access.indices, Buffer(access.memref).strides):
        terms = Linear.of(index).terms
        if any(term is not position and depends_on([term], position, loop) for term in terms):
            return None
        if position in terms:
            distance += terms[position] * (stride or INTERLEAVED.stop)
    return distance


def _carries_through(loop: scf.ForOp) -> bool:
    return any(carried.get_unique_use() is None for carried in loop.body.block.args[1:])
