import math
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import SSAValue

from roicomp.ir import buffers, dsl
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
from roicomp_dialects import simd

BINS_PER_PIXEL = 4


@dataclass(frozen=True)
class Sort(NestPass):
    """Visit the boxes by image, and in it by `band`s of that many pixels, so that neighbours share the cache.

    for r: body(r)  ->  order = counting sort of the boxes;  for r: body(order[r])
    """

    name = "roi-sort"
    NEEDS = "It must gather or scatter, in a loop over boxes. "

    band: int | None = None

    def matches(self, nest: simd.NestOp) -> bool:
        return is_sampling(nest) and "box" in map(role_of, loops_in(nest))

    def check_options(self) -> None:
        self.check_range("band", 1, 2**30)

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.loop_over(nest, "box")
        accesses = map_accesses(loop)
        image = accesses[0].memref.owner if accesses else None
        if not isinstance(image, simd.ImageOp) or image.parent_op() is not loop or loop.iter_args:
            self.refuse(
                "r must choose an image and read scalars from it. Apply this before pack or vectorize"
            )
        window = accesses[0].indices[1].owner
        top = [window.start] if self.band and isinstance(window, simd.WithinOp) else []
        if self.band and not top:
            self.refuse("the rows that a box touches are not declared by simd.within. Leave out the band")
        needed = slice_of([loop.ub, image.result, *top], nest)
        others = {index_of(other) for other in loops_in(nest) if other is not loop}
        scratch = any(isinstance(op, simd.AllocOp) for op in needed)
        if scratch or any(value in others for op in needed for value in op.operands):
            self.refuse("a box's place is not known before the nest runs. Apply this before place-plan")
        with building(nest):
            boxes = _SortedBoxes(nest, loop, image, top, self.band)
        assert nest.prev_op is not None
        simplify(nest.prev_op)
        with building(loop):
            self.visit(loop, image, boxes)
        replace(loop)
        make_labels_unique(list(function_around(nest).body.ops))

    def visit(self, loop: scf.ForOp, image: simd.ImageOp, boxes: "_SortedBoxes") -> None:
        with dsl.loop(axis_of(loop), kind_of(loop), Value(loop.ub)) as r:
            run_body(loop, boxes.order[r].to(INDEX), ())


@dataclass(frozen=True)
class Group(Sort):
    """Sort the boxes, and give each image a loop of its own. That loop is parallel even in a gradient.

    for r: body(image[r], r)  ->  for n: for r in the boxes of image n: body(n, r)

    To give more threads work, `n` may visit each image in up to `parts` parts, each with some of its boxes.
    Each part may pack the image again, so there are only as many as leave each a few bins for every pixel.
    """

    name = "roi-group"

    parts: int | None = field(default=None, kw_only=True)

    def check_options(self) -> None:
        super().check_options()
        self.check_range("parts", 1, 1024)

    def count_parts(self, loop: scf.ForOp, boxes: "_SortedBoxes") -> Value:
        if self.parts is None:
            return constant(1)
        if kind_of(loop) != "parallel":
            self.refuse(f"along r, {simd.LOOP_KINDS[kind_of(loop)]}. Leave out the parts")
        bins = math.prod(
            upper_bound(inner.ub) or 1 for inner in loops_in(loop) if role_of(inner) in BIN_ROLES
        )
        return clamp(boxes.count * bins // (boxes.pixels * BINS_PER_PIXEL), 1, self.parts)

    def visit(self, loop: scf.ForOp, image: simd.ImageOp, boxes: "_SortedBoxes") -> None:
        parts = self.count_parts(loop, boxes)
        with dsl.loop(IMAGE, "parallel", boxes.images * parts) as n:
            number = n // parts
            first, stop = (boxes.starts[k * boxes.bands].to(INDEX) for k in (number, number + 1))
            if self.parts:
                first, stop = [first + (stop - first) * (n % parts + k) // parts for k in (0, 1)]
            with dsl.loop(axis_of(loop), kind_of(loop), stop - first) as r:
                run_body(loop, boxes.order[first + r].to(INDEX), (), {image.index: number.ssa})


class _SortedBoxes:
    """The boxes in `order`, and where each band of each image `starts`. Stable, so sums keep their order."""

    def __init__(
        self, nest: simd.NestOp, loop: scf.ForOp, image: simd.ImageOp, top: list[SSAValue], band: int | None
    ):
        height, width = (largest_size(Buffer(image.result), axis) for axis in (1, 2))
        rows = maximum(constant(band) // maximum(width, 1) if band else height, 1)
        self.images, self.bands = count_images(image), height // rows + 1

        def key(box: Value) -> Value:
            number, *row = recompute([image.index, *top], nest, {index_of(loop): box.ssa})
            return number * self.bands + (row[0] // rows if row else 0)

        count, keys = recompute([loop.ub], nest, {})[0], self.images * self.bands
        self.count, self.pixels = count, self.images * height * width
        self.order = Buffer.allocate("order", i64, [count])
        self.starts = starts = Buffer.allocate("first_box", i64, [keys + 2])
        with buffers.nest("sort"):
            with dsl.loop("key", "parallel", keys + 2) as k:
                starts[k] = constant(0)
            with dsl.loop("box", "ordered", count) as box:
                slot = key(box) + 2
                starts[slot] = starts[slot] + 1
            with dsl.loop("key", "ordered", keys) as k:
                starts[k + 2] = starts[k + 2] + starts[k + 1]
            # Placing the boxes moves each key's start along, so that it ends up one slot earlier.
            with dsl.loop("box", "ordered", count) as box:
                slot = key(box) + 1
                self.order[starts[slot].to(INDEX)] = box
                starts[slot] = starts[slot] + 1
