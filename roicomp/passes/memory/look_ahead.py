"""What the passes that prefetch share: which accesses move with a loop, and where they go next."""

from collections.abc import Sequence

from xdsl.dialects import memref, scf
from xdsl.ir import SSAValue

from roicomp.ir.analysis import (
    defined_in,
    depends_on,
    index_of,
    is_image,
    is_scratch,
    lane_distance,
    loop_indexed_by,
    loops_around,
    sources_of,
    values_behind,
)
from roicomp.ir.buffers import CACHE_LINE_BITS, Buffer
from roicomp.ir.dsl import Value, minimum
from roicomp.ir.rewriting import recompute
from roicomp.ir.roles import BIN_ROLES, role_of
from roicomp_dialects import simd
from roicomp_dialects.simd import INTERLEAVED
from roicomp_dialects.syntax import walk


def in_next_iteration(loop: scf.ForOp, values: Sequence[SSAValue]) -> list[Value]:
    """The values for the next iteration. The last one looks past the end, unless that would read a table."""
    following = Value(index_of(loop)) + 1
    if any(isinstance(op, simd.LOADS) for op in sources_of(values, loop)):
        following = minimum(following, Value(loop.ub) - 1)
    return recompute(values, loop, {index_of(loop): following.ssa})


def per_line(buffer: SSAValue) -> int:
    return CACHE_LINE_BITS // Buffer(buffer).element.bitwidth


def vector_accesses(loop: scf.ForOp, interleaved: bool) -> list[simd.AccessOp]:
    """Accesses along memory to large arrays, as opposed to those with a value for each box and channel."""

    def fits(op: simd.AccessOp) -> bool:
        if isinstance(op, simd.StoreOp) and op.stream is not None:  # it goes round the caches
            return False
        distance = lane_distance(op)
        if is_scratch(op.buffer) or not (distance == 1 or (interleaved and distance in INTERLEAVED)):
            return False
        large = is_image(op.buffer) or not _roles(op.at, loop) <= {"image", "box", "channel"}
        return large and _follows(op.buffer, op.at, loop)

    return [op for op in walk(loop) if isinstance(op, simd.AccessOp) and fits(op)]


def bin_loads(loop: scf.ForOp) -> list[memref.LoadOp]:
    """In a loop that has only scalars, its loads from a box's bins."""
    ops = walk(loop)
    if any(isinstance(op, simd.AccessOp | simd.CopyOp) for op in ops):
        return []
    loads = [op for op in ops if isinstance(op, memref.LoadOp) and not is_image(op.memref)]
    loads = [op for op in loads if {"channel", *BIN_ROLES} <= _roles(op.indices, loop)]
    return [op for op in loads if _follows(op.memref, op.indices, loop)]


def _roles(at: Sequence[SSAValue], scope: scf.ForOp) -> set[str | None]:
    """Of the loops that move a place: those inside the scope and those around it."""
    nest = [scope, *loops_around(scope)][-1]
    loops = filter(None, map(loop_indexed_by, values_behind(at, nest)))
    return set(map(role_of, loops))


def _follows(buffer: SSAValue, at: Sequence[SSAValue], loop: scf.ForOp) -> bool:
    """Whether a place moves with the loop, and is safe to work out for the next iteration."""
    position = index_of(loop)
    if defined_in(buffer, loop) or not depends_on(at, position, loop):
        return False
    # A table that inner loops index may be shorter in the next iteration.
    tables = [
        each for each in sources_of(at, loop) if isinstance(each, simd.LOADS) and each.parent_op() is not loop
    ]
    return not any(depends_on(each.operands, position, loop) for each in tables)
