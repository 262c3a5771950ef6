"""Default schedules for nests with no box op: elementwise ops, reductions, copies and softmaxes."""

from collections.abc import Iterator

from xdsl.dialects import arith, func, scf
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from roicomp.backend.targets import INTERLEAVED, Target
from roicomp.ir.analysis import (
    Access,
    Linear,
    accesses_in,
    depends_on,
    index_of,
    loops_around,
    loops_in,
    nests_of,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes import (
    Join,
)
from roicomp.passes.vectorize import power_of_two_above
from roicomp.schedules.box_nests import STREAM_MEGABYTES
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd

MOST_BRANCHES = 16
"""More come from joining a long list of boxes, where vectors would only slow the compile."""
ENOUGH_TASKS = 64
SQUARE = 64
"""The side of a tile that is transposed."""
STRIDED_COST = 12
TYPICAL_SIZE = 6
"""Assumed of a size that is known only at run time."""
TASK_ELEMENTS = 16384
"""A flat loop is shared among threads in runs of this length."""


def plain_schedule(nest: simd.NestOp, target: Target, variant: str) -> Schedule:
    return (_map_by_map if _goes_map_by_map(nest, variant) else _along_one_loop)(nest, target, variant)


def joins(function: func.FuncOp, variant: str) -> Iterator[ModulePass]:
    """Finish with each of a softmax's maps while it is in the cache."""
    nests = [nest for nest in nests_of(function) if _goes_map_by_map(nest, variant)]
    yield from [Join(("n", "f"), on=nest.option("label")) for nest in Join(("n", "f")).select(nests)]


def _goes_map_by_map(nest: simd.NestOp, variant: str) -> bool:
    if list(map(axis_of, loops_in(nest)[:2])) != ["n", "f"] or variant == "tiny":
        return False
    joined = any(isinstance(op, simd.AllocOp) for op in nest.walk())
    along = _best_vector_loop(nest, barred=set())
    return joined or (along is not None and axis_of(along) == "s")


def _along_one_loop(nest: simd.NestOp, target: Target, variant: str) -> Schedule:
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
        # A sum that was hoisted out of a broadcast ends the shared loops early.
        is_next = len(loops_around(along)) == len(shared)
        if kind_of(along) == "parallel" and tasks < ENOUGH_TASKS and is_next:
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
