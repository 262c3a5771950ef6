import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import dropwhile

from xdsl.dialects import arith, memref, scf
from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import (
    defined_in,
    depends_on,
    index_of,
    largest_size,
    loops_around,
    loops_in,
    map_stores,
    slice_of,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building
from roicomp.ir.dsl import Value, ceil_div, clamp, fori_loop, maximum, result_of, when, where
from roicomp.ir.effects import has_effects, read_in, written_in
from roicomp.ir.rewriting import ValueMap, clone, recompute, replace
from roicomp.ir.roles import Axis, axis_of, kind_of, role_of
from roicomp.passes.base import NestPass
from roicomp.passes.threads.split_for_threads import parts_for_threads
from roicomp_dialects import simd
from roicomp_dialects.syntax import terminator

BAND = Axis("band", "band")


@dataclass(frozen=True)
class OwnRows(NestPass):
    """Cut a gradient's rows into bands, where its parallel loops are too short to give each thread a task.

    for at: map[y, x] += v  ->  for band: for at: if any y is in the band: map[y, x] += v if y is, else 0

    A pixel gets its terms in the same order for any number of bands. The test runs in copies of the loops
    inside `at`, named `q_test` and so on, unless a box's window decides it. It pays where the taps of one
    iteration lie close together. With `parts`, there are that many times as many bands, so that a packed
    band takes less memory.
    """

    name = "roi-own-rows"
    NEEDS = "It must add to a map with scalars, so apply this before vectorize and before packing the maps. "

    at: str
    parts: int = 1

    def check_options(self) -> None:
        self.check_range("parts", 1, 1024)

    def needs(self) -> tuple[str, ...]:
        return (self.at,)

    def matches(self, nest: simd.NestOp) -> bool:
        return super().matches(nest) and bool(map_stores(nest))

    def rewrite(self, nest: simd.NestOp) -> None:
        at, stores = self.only_loop(nest, self.at), map_stores(nest)
        around = [at, *loops_around(at)]
        serial = [loop for loop in around if kind_of(loop) != "parallel"]
        if not serial or not all(map(at.is_ancestor, stores)):
            self.refuse(
                f"all additions must lie inside {self.at}, which must be or lie in a loop that accumulates"
            )
        scope, image = serial[-1], Buffer(stores[0].memref)
        tasks = loops_around(scope)
        if defined_in(image.ssa, scope):
            self.refuse(f"the image is chosen inside {axis_of(scope)}. Group the boxes first")
        if any(defined_in(loop.ub, tasks[-1]) for loop in tasks):
            self.refuse(f"the loops outside {axis_of(scope)} must have independent lengths")
        declared = _declared_rows(stores, at)
        rows = declared or [store.indices[1] for store in stores]
        if any(not isinstance(store.value.owner, simd.MulAddOp | arith.AddfOp) for store in stores):
            self.refuse("each store must add a term to its pixel")
        if written_in(at) & {root for op in slice_of(rows, at) for root in read_in(op)}:
            self.refuse(f"the taps are listed inside {self.at}. Apply this before place-plan or precompute")
        with building(scope):
            wanted, height = parts_for_threads(dsl.wrap(loop.ub for loop in tasks)), largest_size(image, 1)
            depth = ceil_div(height, maximum(wanted, 1) * self.parts)
            bands = ceil_div(height, maximum(depth, 1))
            with dsl.loop(BAND, "parallel", bands) as band:
                start = band * depth
                window = _Window(start, dsl.minimum(maximum(image.size(1) - start, 0), depth))
                with building(terminator(at.body)):
                    *body, _ = dropwhile(lambda op: not has_effects(op), at.body.ops)
                    shared = window.intersect(recompute(declared, at, {}), depth) if declared else None
                    with when(shared.count > 0 if shared else _touches(at, stores, window, bands)):
                        clone(body, {})
                for op in reversed(body):
                    replace(op)
                for store in map_stores(at):
                    _confine(store, window, shared)
                clone([scope], {})
        replace(scope)


@dataclass(frozen=True)
class _Window:
    start: Value
    count: Value

    def nearest(self, row: SSAValue) -> tuple[Value, Value]:
        """The band's nearest row, in 32 bits as tables hold it, and whether that is the row itself."""
        cast = row.owner
        y = Value(cast.input if isinstance(cast, simd.CastOp) else row).to(i32)
        nearest = clamp(y, self.start.to(i32), (self.start + self.count - 1).to(i32))
        return nearest, nearest.equals(y) & (self.count > 0)

    def intersect(self, bounds: Sequence[Value], most: Value) -> "_Window":
        """With the rows that span some windows. `most` tells `pack` how much room a tile needs."""
        starts, counts = bounds[::2], bounds[1::2]
        first = maximum(reduce(dsl.minimum, starts), self.start)
        stop = dsl.minimum(reduce(maximum, map(operator.add, starts, counts)), self.start + self.count)
        return _Window(first, dsl.minimum(maximum(stop - first, 0), most))

    def declare(self, row: Value) -> Value:
        return result_of(
            simd.WithinOp.make([INDEX], value=row.ssa, start=self.start.ssa, count=self.count.ssa)
        )


def _touches(at: scf.ForOp, stores: Sequence[memref.StoreOp], window: _Window, bands: Value) -> Value:
    """Whether an iteration adds to the band. A single band needs no test."""

    def any_inside(
        rows: list[SSAValue], loops: Sequence[scf.ForOp], mapping: ValueMap, found: Value
    ) -> Value:
        if not loops:
            inside = (window.nearest(row.ssa)[1] for row in recompute(rows, at, mapping))
            return maximum(found, where(reduce(operator.or_, inside), 1, 0))
        loop, *inner = loops
        if not depends_on([*rows, *(each.ub for each in inner)], index_of(loop), at):
            return any_inside(rows, inner, mapping, found)
        count = where(bands > 1, recompute([loop.ub], at, mapping)[0], 0)

        def step(k: Value, found: Value) -> list[Value]:
            return [any_inside(rows, inner, {**mapping, index_of(loop): k.ssa}, found)]

        return fori_loop(axis_of(loop).part("test"), "reduce", count, [found], step)[0]

    touched = where(bands > 1, 0, 1)
    for block in dict.fromkeys(store.parent for store in stores):
        here = [store for store in stores if store.parent is block]
        loops = [loop for loop in reversed(loops_around(here[0])) if at.is_ancestor(loop) and loop is not at]
        touched = any_inside([store.indices[1] for store in here], loops, {}, touched)
    return touched > 0


def _declared_rows(stores: Sequence[memref.StoreOp], at: scf.ForOp) -> list[SSAValue]:
    """The start and count of each store's window, if `at` is over boxes and each iteration decides them."""
    rows = [store.indices[1].owner for store in stores]
    if role_of(at) != "box" or not all(isinstance(op, simd.WithinOp) for op in rows):
        return []
    bounds = [value for op in rows if isinstance(op, simd.WithinOp) for value in (op.start, op.count)]
    return [] if any(depends_on(bounds, index_of(loop), at) for loop in loops_in(at)[1:]) else bounds


def _confine(store: memref.StoreOp, window: _Window, shared: _Window | None) -> None:
    """A tap outside the band adds zero to a row inside it. A branch would often be mispredicted."""
    addition = store.value.owner
    assert isinstance(addition, simd.MulAddOp | arith.AddfOp)
    (load,) = (
        v.owner
        for v in addition.operands
        if isinstance(v.owner, memref.LoadOp) and v.owner.memref is store.memref
    )
    with building(load):
        row, inside = window.nearest(store.indices[1])
        row = window.declare(row.to(INDEX))
        load.operands[2] = store.operands[3] = (shared.declare(row) if shared else row).ssa
    with building(addition):
        addition.operands[1] = where(inside, Value(addition.operands[1]), 0).ssa
