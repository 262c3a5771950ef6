import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import memref, scf
from xdsl.ir import SSAValue

from roicomp.gpu.passes.strips import Scatter, Strips
from roicomp.ir import buffers
from roicomp.ir.analysis import (
    Linear,
    depends_on,
    function_around,
    index_of,
    loops_around,
    map_stores,
    slice_of,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, emit, known_int
from roicomp.ir.dsl import Value, branch, clamp, constant, loop, nested_loops, unflatten, unwrap, where, wrap
from roicomp.ir.program import make_labels_unique
from roicomp.ir.rewriting import ValueMap, recompute, replace
from roicomp.ir.roles import BIN_AXES, TAP_AXES, axis_of, kind_of, role_of
from roicomp.passes.base import NestPass
from roicomp.passes.loops.perfect_nests import run_chain
from roicomp.passes.memory.results import take_over_results
from roicomp_dialects import simd

Argmaxes = dict[SSAValue, Buffer | None]
"""For each result of a bin's search for its maximum, a table of it by [r, c, p, q]. None if it is unused."""


@dataclass(frozen=True)
class OwnOutput(NestPass):
    """Tile a scatter by destination. Each tile sums the boxes that touch it, so tiles are independent.

    for r, c, p, q: map[c, y, x] += ...  ->  for n, y_o, x_o, c_o: tile = 0
                                                 for c_i, the r and bins that touch it: tile[c_i, y, x] += ...
                                                 copy tile to map

    Each pixel gets the same terms in the same order as before, and is written once.
    """

    name = "roi-own-output"
    NEEDS = "It must add to a map with scalars: apply own-output to a gradient, before any other pass. "

    rows: int
    columns: int
    channels: int

    def check_options(self) -> None:
        for option in ("rows", "columns", "channels"):
            self.check_range(option, 1, 1024)

    def matches(self, nest: simd.NestOp) -> bool:
        return bool(map_stores(nest))

    def rewrite(self, nest: simd.NestOp) -> None:
        stores = map_stores(nest)
        chain = loops_around(stores[0])[::-1]
        plain = [axis.role for axis in (*BIN_AXES, *TAP_AXES)]
        if list(map(role_of, chain)) != plain or any(op.parent_op() is not chain[-1] for op in stores):
            self.refuse(f"the loops of {nest.option('label')} have been rewritten. Apply this first")
        scatter = Scatter(nest, chain, stores)
        if not _covers_channels(scatter):
            self.refuse("the parallel loops must visit a fixed number of channels, each once and in order")
        with building(nest):
            argmaxes = _find_argmaxes(scatter)
            strips = Strips(scatter, (self.rows, self.columns))
        with building(chain[0]):
            _sum_tiles(strips, argmaxes, self.channels)
        replace(chain[0])
        make_labels_unique(list(function_around(nest).body.ops))


def _channel_loops(scatter: Scatter) -> list[scf.ForOp]:
    """The loops that choose the map's channel: c, and in a position-sensitive op p and q too."""
    return [each for each in scatter.chain if kind_of(each) == "parallel"]


def _covers_channels(scatter: Scatter) -> bool:
    loops = _channel_loops(scatter)
    sizes = [known_int(each.ub) or 0 for each in loops]
    steps = {index_of(each): math.prod(sizes[k + 1 :]) for k, each in enumerate(loops)}
    in_order = all(Linear.of(store.indices[0]) == Linear(steps) for store in scatter.stores)
    return in_order and math.prod(sizes) == scatter.map.shape[0]


def _find_argmaxes(scatter: Scatter) -> Argmaxes:
    """A maximum searches its whole bin. Do that once, not in each tile that the bin touches."""
    outer = scatter.chain[:4]
    sizes = [scatter.value(each.ub, {}) for each in outer]
    found = [result for op in outer[-1].body.ops if isinstance(op, scf.ForOp) for result in op.results]
    tables = {result: Buffer.allocate("winners", result.type, sizes) for result in found if result.uses}
    if tables:
        with buffers.nest("winners"), nested_loops(map(axis_of, outer), "parallel", sizes) as at:
            values = recompute(tables, scatter.nest, dict(zip(map(index_of, outer), unwrap(at))))
            for table, argmax in zip(tables.values(), values):
                table[at] = argmax
        scatter.simplify_previous_nest()
    return {result: tables.get(result) for result in found}


def _sum_tiles(strips: Strips, argmaxes: Argmaxes, width: int) -> None:
    scatter, zero = strips.scatter, constant(0)
    results, channels = take_over_results(scatter.nest, scatter.image), scatter.map.shape[0] or 0
    counts = strips.images, strips.rows, strips.columns, -(-channels // width)
    with nested_loops(("n", "y_o", "x_o", "c_o"), "parallel", counts) as (n, y_o, x_o, c_o):
        result = Buffer.image(results, n.ssa)
        starts = [c_o * width, y_o * strips.sides[0], x_o * strips.sides[1]]
        sides = [min(width, channels), *strips.sides]
        # On the smaller levels of a pyramid, a tile may be empty.
        sizes = [clamp(size - start, 0, side) for size, start, side in zip(result.sizes(), starts, sides)]
        if channels <= width or channels % width == 0:
            sizes[0] = constant(sides[0])
        tile = Buffer.allocate("tile", scatter.map.element, sides, (1, 2, 0))
        emit(simd.ClearOp.make(buffer=tile.ssa))
        with loop("c_i", "parallel", sizes[0]) as c_i:
            _Plane(strips, argmaxes, tile, c_i, (y_o, x_o)).add_boxes(n, starts[0] + c_i)
        source, target = tile.view([zero] * 3, sizes, [1] * 3), result.view(starts, sizes, [1] * 3)
        emit(simd.CopyOp.make(source=source.ssa, to=target.ssa))


class _Plane:
    """Channel `c_i` of the tile that lies `at` a row and a column of tiles."""

    def __init__(self, strips: Strips, argmaxes: Argmaxes, tile: Buffer, c_i: Value, at: tuple[Value, Value]):
        self.strips, self.scatter, self.argmaxes = strips, strips.scatter, argmaxes
        self.tile, self.c_i, self.at = tile, c_i, at

    def add_boxes(self, image: Value, channel: Value) -> None:
        scatter, fixed = self.scatter, _channel_loops(self.scatter)
        position = unflatten(channel, [scatter.value(each.ub, {}) for each in fixed])
        mapping: ValueMap = dict(zip(map(index_of, fixed), unwrap(position)))
        mapping[scatter.image.index] = image.ssa
        others = [each for each in scatter.chain[1:] if each not in fixed]

        def add_box(box: Value) -> None:
            self.add_taps(others, box, {**mapping, scatter.box: box.ssa})

        self.strips.each_box(image, *self.at, add_box)

    def add_taps(self, loops: Sequence[scf.ForOp], box: Value, mapping: ValueMap) -> None:
        """Emit these loops again, cut down to the bins and rows that touch the tile."""
        scatter = self.scatter
        if not loops:
            bin = [Value(mapping[index_of(each)]) for each in scatter.chain[:4]]
            for result, table in self.argmaxes.items():
                mapping[result] = (table[bin] if table else constant(0, result.type)).ssa
            run_chain(scatter.chain, mapping)
            return
        this, *inner = loops
        first, count = constant(0), scatter.value(this.ub, mapping)
        if this in scatter.bins:
            axis = scatter.bins.index(this)
            first, count = self.strips.bins_in(axis, self.at[axis], box)
        elif not inner and not depends_on(scatter.pixels(0), index_of(this), scatter.nest):
            count = where(self.strips.touches(0, self.at[0], mapping), count, 0)
        with loop(axis_of(this), kind_of(this), count) as k:
            self.add_taps(inner, box, {**mapping, index_of(this): (first + k).ssa})
        if not inner:
            for store in [op for op in k.ssa.owner.walk() if isinstance(op, memref.StoreOp)]:
                with building(store):
                    self.redirect(store)

    def redirect(self, store: memref.StoreOp) -> None:
        """Add to the tile instead, if the pixel lies in it."""
        strips, scope, pixel = self.strips, store.parent_op(), wrap(store.indices[1:])
        assert scope is not None
        loads = [op for op in slice_of([store.value], scope) if isinstance(op, memref.LoadOp)]

        def add() -> list[Value]:
            at = [self.c_i, *(0 if n == 1 else v - k * n for v, k, n in zip(pixel, self.at, strips.sides))]
            old: ValueMap = {load.res: self.tile[at].ssa for load in loads if load.memref is store.memref}
            self.tile[at] = recompute([store.value], scope, old)[0]
            return []

        branch(strips.holds(0, self.at[0], pixel[0]) & strips.holds(1, self.at[1], pixel[1]), add)
        replace(store)
