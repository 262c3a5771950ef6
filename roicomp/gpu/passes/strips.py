"""Which boxes and bins of a scatter touch each tile of a map.

A strip is a row or a column of tiles. A box touches a tile if it touches both of the tile's strips, so lists
for the strips serve all of the tiles.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from xdsl.dialects import memref, scf
from xdsl.dialects.builtin import i32, i64
from xdsl.ir import SSAValue

from roicomp.gpu.lowering.bit_sets import WORD, bit_set, each_member
from roicomp.ir import buffers
from roicomp.ir.analysis import count_images, depends_on, index_of, largest_size
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import (
    Value,
    branch,
    ceil_div,
    constant,
    fori_loop,
    loop,
    maximum,
    minimum,
    nested_loops,
    where,
)
from roicomp.ir.rewriting import ValueMap, recompute
from roicomp.ir.roles import axis_of
from roicomp.ir.simplify import simplify
from roicomp.lowering.loops.plans import FAR
from roicomp_dialects import simd


class Scatter:
    """A plain nest whose `chain` of loops, r c p q i j, ends in `stores` to a map. Axis 0 is y, 1 is x."""

    def __init__(self, nest: simd.NestOp, chain: list[scf.ForOp], stores: list[memref.StoreOp]):
        image = stores[0].memref.owner
        assert isinstance(image, simd.ImageOp)
        self.nest, self.chain, self.stores, self.image = nest, chain, stores, image
        self.box, self.bins = index_of(chain[0]), chain[2:4]
        self.map = Buffer(image.result)

    def value(self, value: SSAValue, mapping: ValueMap) -> Value:
        """One of the nest's values, computed again for the loop indices in `mapping`."""
        return recompute([value], self.nest, dict(mapping))[0]

    def pixels(self, axis: int) -> list[SSAValue]:
        return list(dict.fromkeys(store.indices[1 + axis] for store in self.stores))

    def simplify_previous_nest(self) -> None:
        assert self.nest.prev_op is not None
        simplify(self.nest.prev_op)


class Strips:
    """Tile binning: `spans` lists each box's bins in each strip, and `masks` each strip's boxes.

    Both tables hold the rows of tiles, then the columns. `masks` goes on with the boxes of each image.
    """

    def __init__(self, scatter: Scatter, sides: tuple[int, int]):
        self.scatter, self.sides = scatter, sides
        self.boxes, self.images = scatter.value(scatter.chain[0].ub, {}), count_images(scatter.image)
        self.rows, self.columns = (ceil_div(largest_size(scatter.map, 1 + k), sides[k]) for k in (0, 1))
        self.count, self.words = self.rows + self.columns, ceil_div(self.boxes, WORD)
        self.spans = Buffer.allocate("spans", i32, [self.count, self.boxes, 2])
        self.masks = Buffer.allocate("masks", i64, [self.count + self.images, self.words])
        for fill in (self.fill_spans, self.fill_masks):
            fill()
            scatter.simplify_previous_nest()

    def holds(self, axis: int, strip: Value, pixel: Value) -> Value:
        offset = pixel - strip * self.sides[axis]
        return offset.equals(0) if self.sides[axis] == 1 else (offset >= 0) & (offset < self.sides[axis])

    def touches(self, axis: int, strip: Value, mapping: ValueMap) -> Value:
        """Whether any tap of a sample lies in a strip."""
        pixels = recompute(self.scatter.pixels(axis), self.scatter.nest, dict(mapping))
        return reduce(operator.or_, (self.holds(axis, strip, pixel) for pixel in pixels))

    def reach(self, axis: int, strip: Value, box: Value) -> list[Value]:
        """The first of a box's bins that touch a strip, and the one after the last."""
        scatter, bins = self.scatter, self.scatter.bins[axis]
        needed: list[scf.ForOp] = []
        for each in reversed(scatter.chain[1:]):
            wanted = [*scatter.pixels(axis), *(inner.ub for inner in needed)]
            if each is bins or depends_on(wanted, index_of(each), scatter.nest):
                needed.insert(0, each)

        def scan(loops: Sequence[scf.ForOp], mapping: ValueMap, first: Value, stop: Value) -> list[Value]:
            if not loops:
                hit, bin = self.touches(axis, strip, mapping), Value(mapping[index_of(bins)])
                return [where(hit, minimum(first, bin), first), where(hit, maximum(stop, bin + 1), stop)]
            this, *inner = loops

            def step(k: Value, *span: Value) -> list[Value]:
                return scan(inner, {**mapping, index_of(this): k.ssa}, *span)

            return fori_loop(
                f"b_{axis_of(this)}", "ordered", scatter.value(this.ub, mapping), [first, stop], step
            )

        return scan(needed, {scatter.box: box.ssa}, constant(FAR), constant(0))

    def fill_spans(self) -> None:
        counts = self.count, self.boxes
        with buffers.nest("spans"), nested_loops(("strip", "b"), "parallel", counts) as (s, b):
            span = branch(s < self.rows, lambda: self.reach(0, s, b), lambda: self.reach(1, s - self.rows, b))
            self.spans[s, b, 0], self.spans[s, b, 1] = span

    def fill_masks(self) -> None:
        scatter = self.scatter

        def is_member(box: Value) -> Value:
            return branch(
                s < self.count,
                lambda: [self.spans[s, box, 1] > 0],
                lambda: [scatter.value(scatter.image.index, {scatter.box: box.ssa}).equals(s - self.count)],
            )[0]

        counts = self.masks.sizes()
        with buffers.nest("masks"), nested_loops(("strip", "word"), "parallel", counts) as (s, word):
            self.masks[s, word] = bit_set(word, self.boxes, is_member)

    def bins_in(self, axis: int, strip: Value, box: Value) -> tuple[Value, Value]:
        """The first of a box's bins that touch a strip, and how many do."""
        first, stop = (self.spans[strip + self.rows * axis, box, k].to(INDEX) for k in (0, 1))
        return first, stop - first

    def each_box(self, image: Value, row: Value, column: Value, visit: Callable[[Value], None]) -> None:
        """Loop over the boxes that touch a tile, in their order."""

        def step(box: Value) -> list[Value]:
            visit(box)
            return []

        with loop("word", "accumulate", self.masks.size(1)) as word:
            lists = (row, column + self.rows, self.count + image)
            mask = reduce(operator.and_, (self.masks[k, word].to(INDEX) for k in lists))
            each_member("r", "accumulate", word, mask, [], step)
