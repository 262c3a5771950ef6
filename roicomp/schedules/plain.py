"""CPU recipes for nests that sample nothing: elementwise ops, reductions, copies and softmaxes."""

from collections.abc import Iterator

from xdsl.dialects import arith, memref, scf
from xdsl.dialects.builtin import i1
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from roicomp.backend.targets import Target
from roicomp.ir.analysis import (
    Access,
    Linear,
    accesses_in,
    depends_on,
    index_of,
    loops_around,
    loops_in,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, known_int
from roicomp.ir.roles import axis_of, kind_of, role_of
from roicomp.passes.loops.join import Join
from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules.recipes import STREAM_MEGABYTES, Nest, Table, always, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd
from roicomp_dialects.simd import INTERLEAVED

MOST_BRANCHES = 16
"""More come from joining a long list of boxes, where vectors would only slow the compile."""
ENOUGH_TASKS = 64
SQUARE = 64
"""The side of a tile that is transposed."""
NARROW_SQUARE = 14
STRIDED_COST = 12
TYPICAL_SIZE = 6
"""Assumed of a size that is known only at run time."""
TASK_ELEMENTS = 16384
"""A flat loop is shared among threads in runs of this length."""
SHORT_ROW = 16
POLYNOMIAL = 5
"""So many multiply-adds are taken to form one chain."""
TASK_ROWS = 16
"""Rows may be too short to be a task each."""


def in_order(nest: Nest) -> Schedule:
    """Sequential code keeps its order and its one thread. Only its searches and sums take vectors."""
    schedule = Schedule()
    for loop in nest.loops:
        if kind_of(loop) == "reduce":
            schedule = schedule.vectorize(axis_of(loop), nest.target.vector_bits // 32)
    return schedule


def joins(nests: list[Nest]) -> Iterator[ModulePass]:
    """Finish with each of a softmax's maps while it is in the cache."""
    ends = Join(("n", "f")).select([nest.op for nest in nests if _goes_map_by_map(nest)])
    yield from [Join(("n", "f"), on=op.option("label")) for op in ends]


def serial(nest: Nest) -> Schedule:
    """Its stores depend on the order of the iterations."""
    return Schedule()


def map_by_map(nest: Nest) -> Schedule:
    """A softmax: pixels in lanes, and a map for each task."""
    schedule = Schedule().vectorize("s", 2 * nest.target.vector_bits // _widest_float(nest.loops[0]))
    several_passes = sum(role_of(loop) == "pixel" for loop in nest.loops) > 1
    fetch = Schedule().prefetch("f", "s") if several_passes and nest.variant != "long" else Schedule()
    return schedule.then(optional(fetch.stream(STREAM_MEGABYTES))).parallelize("n", "f")


def in_squares(nest: Nest) -> Schedule:
    """A transpose: stage what lies the other way in a tile, and turn that round in registers."""
    along, across = _vector_loop(nest), _crossing_loop(nest)
    assert along and across
    lanes, (a, b) = nest.target.vector_bits // _widest_float(nest.loops[0]), map(axis_of, (along, across))
    outer = [*(axis_of(loop) for loop in nest.loops if loop not in (along, across)), f"{b}_o", f"{a}_o"]
    schedule = Schedule().tile(a, SQUARE).tile(b, SQUARE).interchange(*outer, f"{b}_i", f"{a}_i")
    square = outer[-1]
    if upper_bound(along.ub) is None and upper_bound(across.ub) is None and len(outer) > 2:
        # Tiny planes leave a square mostly empty. A loop of one step holds the version that packs.
        square = f"{b}_i_o"
        schedule = schedule.tile(f"{b}_i", SQUARE).specialize(f"{a}_i", NARROW_SQUARE, at=square)
    schedule = schedule.then(optional(Schedule().pack("bins", square, f"{a}_i"))).vectorize(f"{a}_i", lanes)
    return schedule.then(optional(Schedule().expand_copies(lanes))).parallelize(*outer)


def along_one_loop(nest: Nest) -> Schedule:
    """Vectorize one loop, and share the loops outside it."""
    along = _vector_loop(nest) if _branches(nest) <= MOST_BRANCHES else None
    schedule, tasks = Schedule(), 1
    shared: list[str] = []
    colours = along and _colour_loop(nest, along)
    others = [loop for loop in nest.loops if loop is not colours]
    if colours and colours is not nest.loops[-1]:  # so that each pixel is fetched once
        schedule = schedule.interchange(*map(axis_of, (*others, colours)))
    # Splitting a task's number into indices takes divisions, so share no more loops than are needed.
    for loop in others:
        if kind_of(loop) != "parallel" or loop is along or tasks >= ENOUGH_TASKS:
            break
        shared.append(axis_of(loop))
        tasks *= _typical(loop.ub)
    if along is not None:
        axis, lanes = str(axis_of(along)), _lanes(along, nest.target, bool(colours))
        # A sum that was hoisted out of a broadcast ends the shared loops early.
        is_next = len([loop for loop in loops_around(along) if loop is not colours]) == len(shared)
        if kind_of(along) == "parallel" and tasks < ENOUGH_TASKS and is_next:
            is_flat = colours or len(loops_in(along)) == 1
            schedule = schedule.tile(axis, TASK_ELEMENTS if is_flat else 4 * lanes)
            shared, axis = [*shared, f"{axis}_o"], f"{axis}_i"
        elif is_next and len(shared) > 2 and along is others[-1] and kind_of(along) == "parallel":
            schedule, shared[-1] = schedule.tile(shared[-1], TASK_ROWS), f"{shared[-1]}_o"
        if colours:  # the strided stores of a pixel's colours become one
            schedule = (
                schedule.unroll(axis_of(colours)).vectorize(axis, lanes).then(optional(Schedule().coalesce()))
            )
        elif _copies_rows(along):
            schedule = schedule.then(_short_rows(nest, along, axis)).vectorize(axis, lanes)
        else:
            schedule = schedule.vectorize(axis, lanes)
        if along is nest.loops[-1]:
            schedule = schedule.then(optional(Schedule().stream(STREAM_MEGABYTES)))
    return schedule.parallelize(*shared) if shared else schedule


def _short_rows(nest: Nest, along: scf.ForOp, axis: str) -> Schedule:
    """They stay scalar, unless each element would take a branch: then a row is one vector, with masks."""
    if not _branches(nest):
        return Schedule().specialize(axis, SHORT_ROW)
    short, plane = f"short_{axis}", axis_of(loops_around(along)[1])
    schedule = Schedule().specialize(axis, SHORT_ROW + 1).tile(short, SHORT_ROW).vectorize(f"{short}_i")
    return schedule.then(optional(Schedule().prefetch(plane)))  # masked accesses wait long for memory


def _branches(nest: Nest) -> int:
    """Those that choose what to read, as a join's do."""
    return sum(isinstance(op, scf.IfOp) and bool(accesses_in(op)) for op in nest.op.walk())


def _copies_rows(along: scf.ForOp) -> bool:
    """Whether it copies rows that may be as short as those of bins, where masked vectors lose to scalars."""
    unknown = upper_bound(along.ub) is None and _typical(along.ub) == TYPICAL_SIZE
    return unknown and len(loops_around(along)) > 2 and kind_of(along) == "parallel" and _only_copies(along)


def _colour_loop(nest: Nest, along: scf.ForOp) -> scf.ForOp | None:
    """In a plain map, a short fixed loop over what lies interleaved between the vector loop's elements."""
    is_plain = all(kind_of(loop) == "parallel" for loop in nest.loops)
    is_perfect = len(loops_around(nest.loops[-1])) == len(nest.loops) - 1
    for loop in nest.loops if is_plain and is_perfect else ():
        if loop is not along and (count := known_int(loop.ub)) in INTERLEAVED:
            steps = [(_distance(access, loop), _distance(access, along)) for access in accesses_in(along)]
            is_innermost = [along, loop] == nest.loops[-2:]
            if is_innermost or (
                along is nest.loops[-1] and any(s in ((1, count), (-1, count)) for s in steps)
            ):
                return loop
    return None


def _goes_map_by_map(nest: Nest) -> bool:
    if list(map(role_of, nest.loops[:2])) != ["image", "channel"] or nest.variant == "tiny":
        return False
    joined = any(isinstance(op, simd.AllocOp) for op in nest.op.walk())
    return joined or ((along := _vector_loop(nest)) is not None and role_of(along) == "pixel")


def _crossing_loop(nest: Nest) -> scf.ForOp | None:
    """In a nest that transposes, the loop that runs along an array that the vector loop strides through."""
    is_plain = not _branches(nest) and all(kind_of(loop) == "parallel" for loop in nest.loops)
    if not (is_plain and (along := _vector_loop(nest))):
        return None
    strided = [access for access in accesses_in(along) if _vector_cost(access, along) == STRIDED_COST]
    return next((f for f in nest.loops for access in strided if _distance(access, f) == 1), None)


RECIPES: Table[Nest] = (
    (lambda nest: nest.role == "serial", in_order),
    (_goes_map_by_map, map_by_map),
    (lambda nest: any(kind_of(loop) == "ordered" and not loop.iter_args for loop in nest.loops), serial),
    (_crossing_loop, in_squares),
    (always, along_one_loop),
)


def _typical(size: SSAValue) -> int:
    if isinstance(size.owner, arith.MuliOp):  # axes that were collapsed
        return _typical(size.owner.lhs) * _typical(size.owner.rhs)
    return upper_bound(size) or TYPICAL_SIZE


def _lanes(loop: scf.ForOp, target: Target, has_colours: bool) -> int:
    """Running sums and polynomials get several registers, to hide latency. A plain sum of rows gets most."""
    registers = 2 if kind_of(loop) == "reduce" else 1
    if kind_of(loop) == "parallel" and len(loops_in(loop)) > 1 and not has_colours:
        registers = target.registers // 4 if len(accesses_in(loop)) <= 2 else 2
    elif not loops_around(loop) and sum(isinstance(op, simd.MulAddOp) for op in loop.walk()) >= POLYNOMIAL:
        registers = target.registers // 8
    lanes = registers * target.vector_bits // _widest_float(loop)
    if kind_of(loop) == "parallel" and _only_copies(loop):  # it can fill its vectors with narrow elements
        lanes = target.vector_bits // max(Buffer(each.memref).element.bitwidth for each in accesses_in(loop))
    return min(lanes, power_of_two_above(upper_bound(loop.ub) or lanes))


def _only_copies(loop: scf.ForOp) -> bool:
    """Whether its iterations differ only in which runs of memory they copy."""
    values = [v for op in loop.walk() if not isinstance(op, Access | scf.IfOp) for v in op.results]
    computes = depends_on([v for v in values if v.type not in (INDEX, i1)], index_of(loop), loop)
    return not computes and all(_vector_cost(access, loop) < STRIDED_COST for access in accesses_in(loop))


def _widest_float(loop: scf.ForOp) -> int:
    return max(
        [32, *(getattr(Buffer(access.memref).element, "bitwidth", 32) for access in accesses_in(loop))]
    )


def _vector_loop(nest: Nest) -> scf.ForOp | None:
    """The one that makes the innermost accesses cheapest, allowing for the lanes that a short loop wastes."""
    loops, too_short = nest.loops, ("chunk", "pixel") if nest.variant == "tiny" else ()
    barred = {
        axis_of(f) for f in loops if kind_of(f) == "ordered" or _carries_through(f) or role_of(f) in too_short
    }

    def cost(loop: scf.ForOp) -> float:
        total = 0.0
        for access in accesses_in(nest.op):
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
    distance = abs(distance) if isinstance(access, memref.LoadOp) else distance  # loads also run backwards
    return 1 if distance in (0, 1) else (1 + distance) / 2 if distance in INTERLEAVED else STRIDED_COST


def _distance(access: Access, loop: scf.ForOp) -> int | None:
    """In memory, from one iteration to the next. None if the index must be worked out each time."""
    position, distance = index_of(loop), 0
    buffer = Buffer(access.memref)
    strides = list(buffer.strides)
    if len(strides) > 2 and strides[-2] is None and buffer.shape[-1] in INTERLEAVED:
        strides[-2] = buffer.shape[-1]  # as in a view of an image, and the back end tests for it
    for index, stride in zip(access.indices, strides):
        terms = Linear.of(index).terms
        if any(term is not position and depends_on([term], position, loop) for term in terms):
            return None
        if position in terms:
            distance += terms[position] * (stride or INTERLEAVED.stop)
    return distance


def _carries_through(loop: scf.ForOp) -> bool:
    return any(carried.get_unique_use() is None for carried in loop.body.block.args[1:])
