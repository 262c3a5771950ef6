"""Passes that change the order in which boxes are visited."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import (
    count_images,
    function_around,
    index_of,
    largest_size,
    loops_in,
    map_accesses,
    slice_of,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building
from roicomp.ir.dsl import Value, clamp, constant, maximum
from roicomp.ir.program import make_labels_unique
from roicomp.ir.rewriting import recompute, replace, run_body
from roicomp.ir.roles import BIN_ROLES, IMAGE, axis_of, is_sampling, kind_of, role_of
from roicomp.ir.simplify import simplify
from roicomp.passes.base import NestPass
from roicomp.passes.loops.perfect_nests import perfect_chain, run_chain
from roicomp.passes.sampling.counting_sort import Sorted, counting_sort
from roicomp.passes.threads.split_for_threads import parts_for_threads
from roicomp_dialects import simd

PIXELS_PER_BIN = 4
"""A part with fewer bins than its image's pixels over this would spend its time packing."""


@dataclass(frozen=True)
class _Boxes:
    """A nest's loop over boxes, with each box's image and the bounds of its window that a pass needs."""

    nest: simd.NestOp
    loop: scf.ForOp
    image: simd.ImageOp
    window: Sequence[SSAValue]

    def count(self) -> Value:
        return recompute([self.loop.ub], self.nest, {})[0]

    def map_size(self) -> list[Value]:
        return [largest_size(Buffer(self.image.result), axis) for axis in (1, 2)]

    def place(self, box: Value) -> list[Value]:
        return recompute([self.image.index, *self.window], self.nest, {index_of(self.loop): box.ssa})


@dataclass(frozen=True)
class _Reordering(NestPass):
    """Puts a nest that sorts ahead of a gather or scatter, and rebuilds its loop over boxes."""

    NEEDS = "It must gather or scatter, in a loop over boxes. "

    def matches(self, nest: simd.NestOp) -> bool:
        return is_sampling(nest) and "box" in map(role_of, loops_in(nest))

    def bounds(self, rows: simd.WithinOp | None, columns: simd.WithinOp | None) -> list[SSAValue]:
        """Those of a box's window that decide its place in the order."""
        raise NotImplementedError

    def reorder(self, boxes: _Boxes) -> None:
        raise NotImplementedError

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.loop_over(nest, "box")
        if kind_of(loop) == "ordered":
            self.refuse(f"along r, {simd.LOOP_KINDS['ordered']}. Apply this before write-behind")
        accesses = map_accesses(loop)
        image = accesses[0].memref.owner if accesses else None
        if not isinstance(image, simd.ImageOp) or image.parent_op() is not loop or loop.iter_args:
            self.refuse(
                "r must choose an image and read scalars from it. Apply this before pack or vectorize"
            )
        _, *axes = (position.owner for position in accesses[0].indices)
        window = self.bounds(*(op if isinstance(op, simd.WithinOp) else None for op in axes))
        needed = slice_of([loop.ub, image.result, *window], nest)
        others = {index_of(other) for other in loops_in(nest) if other is not loop}
        scratch = any(isinstance(op, simd.AllocOp) for op in needed)
        if scratch or any(value in others for op in needed for value in op.operands):
            self.refuse("a box's place is not known before the nest runs. Apply this before place-plan")
        self.reorder(_Boxes(nest, loop, image, window))
        replace(loop)
        assert nest.prev_op is not None
        simplify(nest.prev_op)
        make_labels_unique(list(function_around(nest).body.ops))


@dataclass(frozen=True)
class Sort(_Reordering):
    """Visit the boxes by image, and in it by `band`s of that many pixels, so that neighbours share the cache.

    for r: body(r)  ->  order = counting sort of the boxes;  for r: body(order[r])
    """

    name = "roi-sort"

    band: int | None = None

    def check_options(self) -> None:
        self.check_range("band", 1, 2**30)

    def bounds(self, rows: simd.WithinOp | None, columns: simd.WithinOp | None) -> list[SSAValue]:
        if self.band and rows is None:
            self.refuse("the rows that a box touches are not declared by simd.within. Leave out the band")
        return [rows.start] if self.band and rows else []

    def sort(self, boxes: _Boxes) -> tuple[Sorted, Value]:
        """The boxes in order, and the bands of an image."""
        with building(boxes.nest):
            height, width = boxes.map_size()
            rows = maximum(constant(self.band) // maximum(width, 1) if self.band else height, 1)
            bands = height // rows + 1

            def key(box: Value) -> Value:
                number, *top = boxes.place(box)
                return number * bands + (top[0] // rows if top else 0)

            return counting_sort(boxes.count(), count_images(boxes.image) * bands, key), bands

    def reorder(self, boxes: _Boxes) -> None:
        (order, _), _ = self.sort(boxes)
        loop = boxes.loop
        with building(loop), dsl.loop(axis_of(loop), kind_of(loop), Value(loop.ub)) as r:
            run_body(loop, order[r].to(INDEX), ())


@dataclass(frozen=True)
class Group(Sort):
    """Sort the boxes, and give each image a loop of its own. That loop is parallel even in a gradient.

    for r: body(image[r], r)  ->  for n: for r in the boxes of image n: body(n, r)

    To give more threads work, `n` may visit each image in up to `parts` parts, each with some of its boxes.
    Each part may pack the image again, so there are only as many as give every thread a task.
    """

    name = "roi-group"

    parts: int | None = field(default=None, kw_only=True)

    def check_options(self) -> None:
        super().check_options()
        self.check_range("parts", 1, 1024)

    def count_parts(self, boxes: _Boxes) -> Value:
        if self.parts is None:
            return constant(1)
        if (kind := kind_of(boxes.loop)) != "parallel":
            self.refuse(f"along r, {simd.LOOP_KINDS[kind]}. Leave out the parts")
        bins = math.prod(upper_bound(f.ub) or 1 for f in loops_in(boxes.loop) if role_of(f) in BIN_ROLES)
        images = count_images(boxes.image)
        worthwhile = boxes.count() * bins * PIXELS_PER_BIN // dsl.product([images, *boxes.map_size()])
        *blocks, _ = [Value(f.ub).known or 1 for f in loops_in(boxes.loop) if role_of(f) == "channel"] or [1]
        wanted = parts_for_threads([images, *map(constant, blocks)])
        return clamp(dsl.minimum(wanted, worthwhile), 1, self.parts)

    def reorder(self, boxes: _Boxes) -> None:
        (order, starts), bands = self.sort(boxes)
        loop = boxes.loop
        with building(loop):
            parts = self.count_parts(boxes)
            with dsl.loop(IMAGE, "parallel", count_images(boxes.image) * parts) as n:
                number = n // parts
                first, stop = (starts[k * bands].to(INDEX) for k in (number, number + 1))
                if self.parts:
                    first, stop = [first + (stop - first) * (n % parts + k) // parts for k in (0, 1)]
                with dsl.loop(axis_of(loop), kind_of(loop), stop - first) as r:
                    run_body(loop, order[first + r].to(INDEX), (), {boxes.image.index: number.ssa})


@dataclass(frozen=True)
class SortRows(_Reordering):
    """Visit the rows of bins of all boxes from the top of an image down, in `strip`s of that many columns.

    for r: for p: body(r, p)  ->  order = counting sort of the pairs (r, p);  for r: body(order[r])

    Only a few rows of a strip are then in use at once, so they stay cached even where whole boxes would not.
    """

    name = "roi-sort-rows"

    strip: int = 128

    def check_options(self) -> None:
        self.check_range("strip", 1, 2**30)

    def bounds(self, rows: simd.WithinOp | None, columns: simd.WithinOp | None) -> list[SSAValue]:
        if rows is None or columns is None:
            self.refuse("the pixels that a box touches are not declared by simd.within. Use sort")
        return [rows.start, rows.count, columns.start, columns.count]

    def reorder(self, boxes: _Boxes) -> None:
        loop, inner = boxes.loop, self.loop_over(boxes.nest, "bin_row")
        chain, rows = perfect_chain(self, [loop, inner]), Value(inner.ub).known
        if chain != [loop, inner] or not rows:
            self.refuse("a fixed number of bin rows must lie directly inside r. Interchange them there")
        if kind_of(loop) != "parallel":
            self.refuse(f"along r, {simd.LOOP_KINDS[kind_of(loop)]}. Use sort")
        with building(boxes.nest):
            height, width = boxes.map_size()
            strips = width // self.strip + 1

            def key(pair: Value) -> Value:
                number, top, down, left, across = boxes.place(pair // rows)
                strip = number * strips + (left + across // 2) // self.strip
                return strip * (height + 1) + top + pair % rows * down // rows

            keys = count_images(boxes.image) * strips * (height + 1)
            order, _ = counting_sort(boxes.count() * rows, keys, key)
        with building(loop), dsl.loop(axis_of(loop), "parallel", Value(loop.ub) * rows) as k:
            pair = order[k].to(INDEX)
            run_chain(chain, {index_of(loop): (pair // rows).ssa, index_of(inner): (pair % rows).ssa})
