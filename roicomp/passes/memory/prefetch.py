import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from xdsl.dialects import memref, scf
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import (
    defined_in,
    index_of,
    is_image,
    is_scratch,
    lane_distance,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, constant
from roicomp.passes.base import NestPass
from roicomp.passes.memory.look_ahead import bin_loads, in_next_iteration, per_line, vector_accesses
from roicomp.passes.memory.rows_below import fetch_below, map_loads
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk

Fetch = Callable[[], None]
"""Emits the prefetches for one access or one tile."""


@dataclass(frozen=True)
class Prefetch(NestPass):
    """While loop `at` runs one iteration, fetch the memory of the next.

    for r: for p: ...; copy tile to y[r]  ->  for r: for p: prefetch a share of y[r + 1]; ...; copy ...

    A staged tile is fetched in equal shares along the inner loop `over`, since a burst would stall.
    Vectors that are loaded or stored in place are each fetched beside their access, unless they stream.
    Where several loops `over` go through whole arrays in turn, the one with most arithmetic fetches for all.
    With `rows`, each load from a map inside `at` instead fetches the pixels that many rows further down.
    `apart` is for vectors that lie far from each other, which need every line that they may straddle.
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

    def check_options(self) -> None:
        self.check_range("rows", 1, 1024)

    def needs(self) -> tuple[str, ...]:
        return (self.at,)

    def matches(self, nest: simd.NestOp) -> bool:
        return super().matches(nest) and bool(self.fetches(self.only_loop(nest, self.at)))

    def rewrite(self, nest: simd.NestOp) -> None:
        for fetch in self.fetches(self.only_loop(nest, self.at)):
            fetch()

    def fetches(self, loop: scf.ForOp) -> list[Fetch]:
        if self.rows:
            return [partial(fetch_below, load, self.rows) for load in map_loads(loop)]
        scalars = [partial(_fetch_scalar, load, loop) for load in bin_loads(loop)]
        return [*self.of_tiles(loop), *scalars, *self.of_vectors(loop)]

    def of_tiles(self, loop: scf.ForOp) -> list[Fetch]:
        return [
            partial(_fetch_tile, part, loop, inner)
            for copy in walk(loop)
            if isinstance(copy, simd.CopyOp) and copy.parent
            for part in copy.operands
            if defined_in(part, loop) and span_of(part)
            for inner in self.loops(loop, self.over)
            if copy.parent.is_ancestor(inner) and upper_bound(inner.ub)
        ]

    def of_vectors(self, loop: scf.ForOp) -> list[Fetch]:
        accesses = vector_accesses(loop, self.apart)
        turns = [inner for inner in self.loops(loop, self.over) if any(map(inner.is_ancestor, accesses))]
        if len(turns) < 2 or any(is_image(access.buffer) for access in accesses):
            return [partial(_fetch_beside, access, loop, access.buffer, self.apart) for access in accesses]
        busiest = max(turns, key=lambda inner: len(walk(inner)))
        guide = next(filter(busiest.is_ancestor, accesses))
        buffers = dict.fromkeys(access.buffer for access in accesses)
        return [partial(_fetch_beside, guide, loop, buffer) for buffer in buffers]


def _fetch_tile(part: SSAValue, loop: scf.ForOp, inner: scf.ForOp) -> None:
    share = math.ceil(span_of(part) / per_line(part) / (upper_bound(inner.ub) or 1))
    assert inner.body.block.first_op is not None
    with building(inner.body.block.first_op):
        (ahead,) = in_next_iteration(loop, [part])
        with dsl.loop("line", "parallel", share) as line:
            offset = (Value(index_of(inner)) * share + line) * per_line(part)
            *outer, _ = Buffer(part).shape
            Buffer(ahead.ssa).prefetch([*(constant(0) for _ in outer), offset])


def _fetch_scalar(load: memref.LoadOp, loop: scf.ForOp) -> None:
    with building(load):
        Buffer(load.memref).prefetch(in_next_iteration(loop, load.indices))


def _fetch_beside(access: simd.AccessOp, loop: scf.ForOp, buffer: SSAValue, apart: bool = False) -> None:
    with building(access):
        at = in_next_iteration(loop, access.at)
        lanes = range(0, access.lanes, per_line(buffer) // (lane_distance(access) or 1))
        for lane in (*lanes, access.lanes) if apart else lanes:
            Buffer(buffer).prefetch([v + lane * step for v, step in zip(at, access.option("steps"))])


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
