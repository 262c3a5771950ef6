import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import memref, scf
from xdsl.ir import SSAValue

from roicomp.ir import dsl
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
    upper_bound,
    values_behind,
)
from roicomp.ir.buffers import CACHE_LINE_BITS, Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, ceil_div, constant, minimum, product, where
from roicomp.ir.rewriting import recompute
from roicomp.ir.roles import BIN_ROLES, role_of
from roicomp.passes.base import NestPass
from roicomp_dialects import simd
from roicomp_dialects.simd import INTERLEAVED
from roicomp_dialects.syntax import walk

CACHED_LINES = 2**13
"""Half of a second-level cache."""


@dataclass(frozen=True)
class Prefetch(NestPass):
    """While loop `at` runs one iteration, fetch the memory of the next.

    for r: for p: ...; copy tile to y[r]  ->  for r: for p: prefetch a share of y[r + 1]; ...; copy ...

    A staged tile is fetched in equal shares along the inner loop `over`, since a burst would stall.
    Vectors that are loaded or stored in place are each fetched beside their access, unless they stream.
    Where several loops `over` go through whole arrays in turn, the one with most arithmetic fetches for all.
    With `rows`, each load from a map inside `at` instead fetches the pixels that many rows further down.
    `apart` is for vectors that lie far from each other, which need every line that they may straddle.
    With `image`, it is the next image that is fetched, whole, in shares along `over`, if the cache has room.
    """

    name = "roi-prefetch"
    NEEDS = (
        "Loop `at` must touch vectors in place, or copy a gapless tile and hold a fixed loop `over`. "
        'So apply this after vectorize, or between pack("bins") and expand-copies. '
    )

    at: str = "r"
    over: str = "p"
    rows: int | None = None
    apart: bool = field(default=False, kw_only=True)
    image: bool = field(default=False, kw_only=True)

    def check_options(self) -> None:
        self.check_range("rows", 1, 1024)

    def needs(self) -> tuple[str, ...]:
        return (self.at,)

    def matches(self, nest: simd.NestOp) -> bool:
        if not super().matches(nest):
            return False
        loop = self.only_loop(nest, self.at)
        if self.image:
            return bool(_images(loop) and self.loops(loop, self.over))
        return bool(
            _map_loads(loop)
            if self.rows
            else self.tiles(loop) or _vector_accesses(loop, self.apart) or _bin_loads(loop)
        )

    def tiles(self, loop: scf.ForOp) -> list[tuple[scf.ForOp, SSAValue]]:
        return [
            (inner, part)
            for copy in walk(loop)
            if isinstance(copy, simd.CopyOp) and copy.parent
            for part in copy.operands
            if defined_in(part, loop) and span_of(part)
            for inner in self.loops(loop, self.over)
            if copy.parent.is_ancestor(inner) and upper_bound(inner.ub)
        ]

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.only_loop(nest, self.at)
        if self.image:
            return _fetch_next_image(loop, self.only_loop(nest, self.over))
        if self.rows:
            for load in _map_loads(loop):
                with building(load):
                    _further_down(Buffer(load.buffer), self.rows).prefetch(list(map(Value, load.at)))
            return
        for inner, part in self.tiles(loop):
            share = math.ceil(span_of(part) / _per_line(part) / (upper_bound(inner.ub) or 1))
            assert inner.body.block.first_op is not None
            with building(inner.body.block.first_op):
                (ahead,) = _in_next_iteration(loop, [part])
                with dsl.loop("line", "parallel", share) as line:
                    offset = (Value(index_of(inner)) * share + line) * _per_line(part)
                    *outer, _ = Buffer(part).shape
                    Buffer(ahead.ssa).prefetch([*(constant(0) for _ in outer), offset])
        for bins in _bin_loads(loop):
            with building(bins):
                Buffer(bins.memref).prefetch(_in_next_iteration(loop, bins.indices))
        accesses = _vector_accesses(loop, self.apart)
        turns = [inner for inner in self.loops(loop, self.over) if any(map(inner.is_ancestor, accesses))]
        if len(turns) > 1 and not any(is_image(access.buffer) for access in accesses):
            busiest = max(turns, key=lambda inner: len(walk(inner)))
            guide = next(filter(busiest.is_ancestor, accesses))
            for buffer in dict.fromkeys(access.buffer for access in accesses):
                _fetch_beside(guide, loop, buffer)
        else:
            for access in accesses:
                _fetch_beside(access, loop, access.buffer, self.apart)


def _images(loop: scf.ForOp) -> list[SSAValue]:
    return [
        op.result for op in loop.body.ops if isinstance(op, simd.ImageOp) and 1 in Buffer(op.result).strides
    ]


def _fetch_next_image(loop: scf.ForOp, inner: scf.ForOp) -> None:
    assert inner.body.block.first_op is not None
    for image in _images(loop):
        with building(inner.body.block.first_op):
            ahead, per_line = Buffer(_in_next_iteration(loop, [image])[0].ssa), _per_line(image)
            lines = ceil_div(product(ahead.sizes()), per_line)
            wanted = (Value(index_of(loop)) + 1 < Value(loop.ub)) & (lines <= CACHED_LINES)
            share = where(wanted, lines // Value(inner.ub) + 1, 0)
            with dsl.loop("line", "parallel", share) as line:
                at = [constant(0)] * len(ahead.shape)
                at[ahead.strides.index(1)] = (Value(index_of(inner)) * share + line) * per_line
                ahead.prefetch(at)


def _fetch_beside(access: simd.AccessOp, loop: scf.ForOp, buffer: SSAValue, apart: bool = False) -> None:
    with building(access):
        at = _in_next_iteration(loop, access.at)
        lanes = range(0, access.lanes, _per_line(buffer) // (lane_distance(access) or 1))
        for lane in (*lanes, access.lanes) if apart else lanes:
            Buffer(buffer).prefetch([v + lane * step for v, step in zip(at, access.option("steps"))])


def _in_next_iteration(loop: scf.ForOp, values: Sequence[SSAValue]) -> list[Value]:
    """The values for the next iteration. The last one looks past the end, unless that would read a table."""
    following = Value(index_of(loop)) + 1
    if any(isinstance(op, simd.LOADS) for op in sources_of(values, loop)):
        following = minimum(following, Value(loop.ub) - 1)
    return recompute(values, loop, {index_of(loop): following.ssa})


def _per_line(buffer: SSAValue) -> int:
    return CACHE_LINE_BITS // Buffer(buffer).element.bitwidth


def _further_down(memory: Buffer, rows: int) -> Buffer:
    """A map, or a plane of its flat memory, moved by some rows. The same indices then serve for both."""
    offsets = [constant(0), constant(rows), constant(0)]
    if len(memory.shape) == 1:
        image = memory.ssa
        while isinstance(image.owner, simd.ViewOp | simd.FlatOp):
            image = image.owner.source
        offsets = [Buffer(image).stride(1) * rows]
    return memory.view(offsets, memory.sizes(), [1] * len(offsets))


def _map_loads(loop: scf.ForOp) -> list[simd.LoadOp | simd.LoadRunsOp]:
    """Vectors along a map's rows. Of a bin's taps, which lie close together, the last for each channel."""
    ops = walk(loop)
    loads = [op for op in ops if isinstance(op, simd.LoadOp) and not any(map(simd.lanes_of, op.at))]
    runs = [op for op in ops if isinstance(op, simd.LoadRunsOp) and op.window is None]
    packed = [
        op
        for op in loads
        if isinstance(tile := op.buffer.owner, simd.AllocOp) and tile.option("stages") == "maps"
    ]
    in_place = [op for op in loads if is_image(op.buffer)]
    channels = [op for op in in_place if op.option("steps")[0] and op.mask is None]
    taps: list[simd.LoadOp | simd.LoadRunsOp] = [*runs, *packed, *channels]
    return [
        *(op for op in in_place if not op.option("steps")[0]),
        *{(op.parent, op.buffer, *op.at[:-2]): op for op in taps}.values(),
    ]


def _bin_loads(loop: scf.ForOp) -> list[memref.LoadOp]:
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


def _vector_accesses(loop: scf.ForOp, interleaved: bool) -> list[simd.AccessOp]:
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


def span_of(view: SSAValue) -> int:
    """The elements of a view into an array, if they form one run of bounded length. Else 0."""
    op, strides = view.owner, Buffer(view).strides
    if not isinstance(op, simd.ViewOp) or is_scratch(op.source) or is_image(op.source) or strides[-1] != 1:
        return 0
    span = 1
    for stride, size in zip(reversed(strides), map(upper_bound, reversed(op.sizes))):
        if size != 1 and (size is None or stride != span):
            return 0
        span *= size or 0
    return span
