import math
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce

from xdsl.dialects import arith, memref, scf
from xdsl.dialects.builtin import i32, i64
from xdsl.ir import SSAValue

from roicomp.lowering import buffers
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.builder import INDEX, Mapping, building, emit, known_int, recompute, slice_of
from roicomp.lowering.dsl import (
    Value,
    branch,
    ceil_div,
    clamp,
    constant,
    fold,
    loop,
    maximum,
    minimum,
    result_of,
    unflatten,
    unwrap,
    where,
)
from roicomp.lowering.program import make_labels_unique
from roicomp.lowering.rewriting import replace
from roicomp.lowering.tidy import tidy
from roicomp.passes.analysis import (
    Linear,
    axis_of,
    count_images,
    depends_on,
    function_around,
    index_of,
    kind_of,
    largest_size,
    loops_around,
    map_stores,
)
from roicomp.passes.base import NestPass
from roicomp.passes.chains import run_chain
from roicomp.passes.results import take_over_results
from roicomp_dialects import simd

WORD = 64
"""Boxes to a word of a mask."""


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
        if "".join(map(axis_of, chain)) != "rcpqij" or any(op.parent_op() is not chain[-1] for op in stores):
            self.refuse(f"the loops of {nest.option('label')} have been rewritten. Apply this first")
        with building(nest):
            scatter = _Scatter(nest, chain, stores, (self.rows, self.columns))
            if not scatter.covers_channels():
                self.refuse("the parallel loops must visit each channel of the map once, in order")
            scatter.find_winners()
            scatter.find_boxes()
        with building(chain[0]):
            scatter.sum_tiles(self.channels)
        replace(chain[0])
        make_labels_unique(list(function_around(nest).body.ops))


def _ones_in(word: Value) -> Value:
    """LLVM knows this formula, and makes one instruction of it."""

    def shifted(value: Value, bits: int) -> Value:
        return result_of(arith.ShRUIOp(value.ssa, constant(bits).ssa))

    pairs = word - (shifted(word, 1) & 0x5555555555555555)
    fours = (pairs & 0x3333333333333333) + (shifted(pairs, 2) & 0x3333333333333333)
    return shifted(((fours + shifted(fours, 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101, 56)


class _Scatter:
    """A strip is a row or a column of tiles. A box touches a tile if it touches both of its strips."""

    def __init__(
        self, nest: simd.NestOp, chain: list[scf.ForOp], stores: list[memref.StoreOp], sides: tuple[int, int]
    ):
        image = stores[0].memref.owner
        assert isinstance(image, simd.ImageOp)
        self.nest, self.chain, self.stores, self.sides, self.image = nest, chain, stores, sides, image
        self.bins = chain[2:4]
        self.winners: dict[SSAValue, Buffer | None] = {}
        self.owners = [each for each in chain if kind_of(each) == "parallel"]
        self.boxes, self.channels = self.value(chain[0].ub, {}), Buffer(image.result).shape[0] or 0
        self.images = count_images(image)
        self.strips = [
            ceil_div(largest_size(Buffer(image.result), axis), side) for axis, side in enumerate(sides, 1)
        ]

    def value(self, value: SSAValue, mapping: Mapping) -> Value:
        return Value(recompute([value], self.nest, dict(mapping))[0])

    def covers_channels(self) -> bool:
        sizes = [known_int(each.ub) or 0 for each in self.owners]
        steps = {index_of(each): math.prod(sizes[k + 1 :]) for k, each in enumerate(self.owners)}
        in_order = all(Linear.of(store.indices[0]) == Linear(steps) for store in self.stores)
        return in_order and math.prod(sizes) == self.channels

    def inside(self, axis: int, pixel: Value, strip: Value) -> Value:
        offset = pixel - strip * self.sides[axis]
        return offset.equals(0) if self.sides[axis] == 1 else (offset >= 0) & (offset < self.sides[axis])

    def pixels(self, axis: int) -> list[SSAValue]:
        return list(dict.fromkeys(store.indices[1 + axis] for store in self.stores))

    def touches(self, axis: int, strip: Value, mapping: Mapping) -> Value:
        """Whether any tap of a sample lies in a strip."""
        pixels = recompute(self.pixels(axis), self.nest, dict(mapping))
        return reduce(operator.or_, (self.inside(axis, Value(pixel), strip) for pixel in pixels))

    def reach(self, axis: int, strip: Value, box: Value) -> list[Value]:
        """The first of a box's bins that touch a strip, and the one after the last."""
        needed: list[scf.ForOp] = []
        for each in reversed(self.chain[1:]):
            wanted = [*self.pixels(axis), *(inner.ub for inner in needed)]
            if each is self.bins[axis] or depends_on(wanted, index_of(each), self.nest):
                needed.insert(0, each)

        def scan(loops: Sequence[scf.ForOp], mapping: Mapping, first: Value, stop: Value) -> list[Value]:
            if not loops:
                hit, bin = self.touches(axis, strip, mapping), Value(mapping[index_of(self.bins[axis])])
                return [where(hit, minimum(first, bin), first), where(hit, maximum(stop, bin + 1), stop)]
            return fold(
                f"b_{axis_of(loops[0])}",
                "ordered",
                self.value(loops[0].ub, mapping),
                [first, stop],
                lambda k, *span: scan(loops[1:], {**mapping, index_of(loops[0]): k.ssa}, *span),
            )

        return scan(needed, {index_of(self.chain[0]): box.ssa}, constant(2**31 - 1), constant(0))

    def find_winners(self) -> None:
        """A maximum searches its whole bin. Do that once, not in each tile that the bin touches."""
        searches = [op for op in self.bins[1].body.ops if isinstance(op, scf.ForOp) and op.results]
        sizes, outer = [self.value(each.ub, {}) for each in self.chain[:4]], self.chain[:4]
        for result in (result for op in searches for result in op.results):
            self.winners[result] = Buffer.allocate("winners", result.type, sizes) if result.uses else None
        if not (tables := {result: table for result, table in self.winners.items() if table}):
            return
        with buffers.nest("winners"), ExitStack() as loops:
            at = [loops.enter_context(loop(axis_of(f), "parallel", size)) for f, size in zip(outer, sizes)]
            found = recompute(tables, self.nest, dict(zip(map(index_of, outer), unwrap(at))))
            for table, winner in zip(tables.values(), found):
                table[at] = Value(winner)
        self.tidy_last()

    def find_boxes(self) -> None:
        """`spans` lists each box's bins in each strip, and `masks` the boxes of each strip and image."""
        rows, strips, words = self.strips[0], self.strips[0] + self.strips[1], ceil_div(self.boxes, WORD)
        self.spans = Buffer.allocate("spans", i32, [strips, self.boxes, 2])
        self.masks = Buffer.allocate("masks", i64, [strips + self.images, words])
        with (
            buffers.nest("spans"),
            loop("strip", "parallel", strips) as s,
            loop("b", "parallel", self.boxes) as b,
        ):
            span = branch(s < rows, lambda: self.reach(0, s, b), lambda: self.reach(1, s - rows, b))
            self.spans[s, b, 0], self.spans[s, b, 1] = span
        self.tidy_last()

        def add_box(bit: Value, mask: Value) -> list[Value]:
            box = word * WORD + bit
            (member,) = branch(
                s < strips,
                lambda: [self.spans[s, box, 1] > 0],
                lambda: [self.value(self.image.index, {index_of(self.chain[0]): box.ssa}).equals(s - strips)],
            )
            return [mask | (where(member, 1, 0) << bit)]

        with (
            buffers.nest("masks"),
            loop("strip", "parallel", strips + self.images) as s,
            loop("word", "parallel", words) as word,
        ):
            count = minimum(self.boxes - word * WORD, WORD)
            (self.masks[s, word],) = fold("bit", "ordered", count, [constant(0)], add_box)
        self.tidy_last()

    def tidy_last(self) -> None:
        assert self.nest.prev_op is not None
        tidy(self.nest.prev_op)

    def sum_tiles(self, width: int) -> None:
        results, zero = take_over_results(self.nest, self.image), constant(0)
        with (
            loop("n", "parallel", self.images) as n,
            loop("y_o", "parallel", self.strips[0]) as y_o,
            loop("x_o", "parallel", self.strips[1]) as x_o,
            loop("c_o", "parallel", -(-self.channels // width)) as c_o,
        ):
            result, self.at = Buffer.image(results, n.ssa), (y_o, x_o)
            starts = [c_o * width, y_o * self.sides[0], x_o * self.sides[1]]
            sides = [min(width, self.channels), *self.sides]
            # On the smaller levels of a pyramid, a tile may be empty.
            sizes = [clamp(size - start, 0, side) for size, start, side in zip(result.sizes(), starts, sides)]
            if self.channels <= width or self.channels % width == 0:
                sizes[0] = constant(sides[0])
            self.tile = Buffer.allocate("tile", Buffer(self.image.result).element, sides, (1, 2, 0))
            emit(simd.ClearOp.make(buffer=self.tile.ssa))
            with loop("c_i", "parallel", sizes[0]) as self.channel:
                position = unflatten(starts[0] + self.channel, [self.value(f.ub, {}) for f in self.owners])
                self.add_boxes(
                    n, {self.image.index: n.ssa, **dict(zip(map(index_of, self.owners), unwrap(position)))}
                )
            source, target = self.tile.view([zero] * 3, sizes, [1] * 3), result.view(starts, sizes, [1] * 3)
            emit(simd.CopyOp.make(source=source.ssa, to=target.ssa))

    def strip(self, axis: int) -> Value:
        """The tile's row or column, as a position in `spans` and `masks`."""
        return self.at[axis] + self.strips[0] * axis

    def add_boxes(self, image: Value, mapping: Mapping) -> None:
        def add_lowest(_: Value, mask: Value) -> list[Value]:
            box = word * WORD + _ones_in((mask ^ -1) & (mask - 1))
            self.add_taps(self.chain[1:], box, {**mapping, index_of(self.chain[0]): box.ssa})
            return [mask & (mask - 1)]

        with loop("word", "accumulate", self.masks.size(1)) as word:
            rows = (self.strip(0), self.strip(1), self.strips[0] + self.strips[1] + image)
            mask = reduce(Value.__and__, (self.masks[row, word].to(INDEX) for row in rows))
            fold("r", "accumulate", _ones_in(mask), [mask], add_lowest)

    def add_taps(self, loops: Sequence[scf.ForOp], box: Value, mapping: Mapping) -> None:
        if not loops:
            bin = [Value(mapping[index_of(each)]) for each in self.chain[:4]]
            for result, table in self.winners.items():
                mapping[result] = (table[bin] if table else constant(0, result.type)).ssa
            run_chain(self.chain, mapping)
            return
        this, *inner = loops
        if this in self.owners:
            return self.add_taps(inner, box, mapping)
        first, count = constant(0), self.value(this.ub, mapping)
        if this in self.bins:
            first, stop = (self.spans[self.strip(self.bins.index(this)), box, k].to(INDEX) for k in (0, 1))
            count = stop - first
        elif not inner and not depends_on(self.pixels(0), index_of(this), self.nest):
            count = where(self.touches(0, self.at[0], mapping), count, 0)
        with loop(axis_of(this), kind_of(this), count) as k:
            self.add_taps(inner, box, {**mapping, index_of(this): (first + k).ssa})
            body = k.ssa.owner
        if not inner:
            for store in [op for op in body.walk() if isinstance(op, memref.StoreOp)]:
                with building(store):
                    self.redirect(store)

    def redirect(self, store: memref.StoreOp) -> None:
        """Add to the tile instead, if the pixel lies in it."""
        scope, pixel = store.parent_op(), list(map(Value, store.indices[1:]))
        assert scope is not None
        loads = [op for op in slice_of([store.value], scope) if isinstance(op, memref.LoadOp)]

        def add() -> list[Value]:
            at = [self.channel, *(0 if n == 1 else v - k * n for v, k, n in zip(pixel, self.at, self.sides))]
            old: Mapping = {load.res: self.tile[at].ssa for load in loads if load.memref is store.memref}
            self.tile[at] = Value(recompute([store.value], scope, old)[0])
            return []

        branch(self.inside(0, pixel[0], self.at[0]) & self.inside(1, pixel[1], self.at[1]), add)
        replace(store)
