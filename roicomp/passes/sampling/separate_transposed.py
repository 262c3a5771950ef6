from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.dialects import scf

from roicomp.ir.analysis import index_of, largest_size, upper_bound
from roicomp.ir.buffers import CACHE_LINE_BITS, Buffer
from roicomp.ir.builder import building, emit
from roicomp.ir.dsl import (
    Value,
    branch,
    ceil_div,
    constant,
    fori_loop,
    loop,
    maximum,
    minimum,
    product,
    when,
    where,
)
from roicomp.ir.rewriting import ValueMap, copy_under, recompute, replace
from roicomp.ir.roles import Sampling, role_of
from roicomp.passes.sampling.separate import SeparableGather, Separate
from roicomp_dialects import simd
from roicomp_dialects.syntax import shape_of, terminator

SQUARE = 16
"""The bins of a row that are transposed back at a time."""
STRIPS_AHEAD = 2
SCRATCH_BYTES = 3 * 2**19
"""For each of the two large buffers, unless the map is far larger."""
LONGEST_STEP = 8
"""Pixels that lie further apart in memory are not read as one run."""


@dataclass(frozen=True)
class SeparateTransposed(Separate):
    """Like `separate`, but transposes between its two passes, so that both read whole vectors of neighbours.

    for p, q, c: sum_i wy * sum_j wx * map[c, y, x]
      ->  for p, x: columns[x, p] = sum_i wy * row y of the map, as it lies in memory
          for q, lane p: sums[p, c, q] = sum_j wx * columns[place of (c, x), p]
          for p, q, c: sums[p, c, q]

    Its speed depends neither on how far a box shrinks nor on whether channels are interleaved. Tile the rows
    of bins, with `at` the outer loop. Then vectorize the new loops `x`, which takes a `strip` of a row's
    elements at a time, and `lane`, and expand the copies.
    A box keeps its loops, as `wide_q` and so on, if it has over `widest` pixels for each bin, or if its
    scratch would be too large.
    """

    name = "roi-separate-transposed"

    strip: int = 64

    def check_options(self) -> None:
        super().check_options()
        self.check_range("strip", 1, 256)

    def rewrite(self, nest: simd.NestOp) -> None:
        gather, facts = self.gather_in(nest), Sampling.of(nest)
        across = self.loop_over(nest, "bin_column")
        down = next((f for f in gather.row_loops if role_of(f) == "bin_row"), None)
        if not (down and upper_bound(down.ub) and gather.scope.is_ancestor(across)):
            self.refuse(f"a tile of the rows of bins, and all of their columns, must lie inside {self.at}")
        if (facts.combiner, facts.channels) != ("sum", "shared") or shape_of(gather.read.memref)[0] is None:
            self.refuse("only a sum over a fixed number of channels, which share their taps, transposes")
        with building(gather.scope):
            passes = _TransposingGather(gather, down, across, self.strip)
            too_wide = ~passes.fits
            if self.widest is not None:
                too_wide = too_wide | (Value(gather.window.count) > passes.bins * self.widest)
        copy_under(too_wide, gather.scope, "wide_")
        with building(gather.scope):
            sums = passes.sum_columns(passes.blend_rows())
        with building(gather.down):
            at = map(Value, (index_of(down), gather.read.indices[0], index_of(across)))
            replace(gather.down, [sums[*at]])


class _TransposingGather:
    """A row of the map is one run of memory if its channels are interleaved, and else a run for each."""

    def __init__(self, gather: SeparableGather, down: scf.ForOp, across: scf.ForOp, strip: int):
        self.gather, self.down, self.across, self.strip = gather, down, across, strip
        self.rows, self.bins = recompute([down.ub, across.ub], gather.scope, {})
        self.lanes, self.image = upper_bound(down.ub) or 0, Buffer(gather.read.memref)
        self.channels = self.image.shape[0] or 0
        self.to_channel, self.to_row, to_pixel = map(self.image.stride, range(3))
        self.scattered = abs(to_pixel) > LONGEST_STEP
        self.to_pixel = where(self.scattered, 1, to_pixel)
        """Within a run. Scattered pixels, as of a rotated view, are read one by one to make one."""
        self.interleaved = (self.channels - 1) * abs(self.to_channel) < abs(self.to_pixel)
        self.runs = where(self.interleaved, 1, self.channels)

        self.row_start, row_stop = self.extent(constant(0), self.image.size(2))
        self.filled = minimum(row_stop - self.row_start, self.strip)
        self.last_strip = row_stop - self.filled
        start, stop = self.extent(Value(gather.window.start), Value(gather.window.count))
        self.start = minimum(start, self.last_strip)
        self.strips = where(Value(gather.window.count) > 0, ceil_div(stop - self.start, self.strip), 0)
        self.padded_bins = ceil_div(self.bins, SQUARE) * SQUARE
        largest = maximum(self.runs * self.strips * self.strip, self.channels * self.padded_bins) * self.lanes
        elements = product([largest_size(self.image, axis) for axis in range(3)])
        pixel_type: Any = gather.pixel.type
        self.capacity = maximum(elements // 16, SCRATCH_BYTES * 8 // pixel_type.bitwidth)
        self.fits = largest <= self.capacity

    def extent(self, first: Value, count: Value) -> tuple[Value, Value]:
        """Where some pixels of a row start and stop in its run, counted from the row's pixel 0."""
        ends = [x * self.to_pixel for x in (first, first + count - 1)]
        depth = where(self.interleaved, (self.channels - 1) * self.to_channel, 0)
        return minimum(*ends) + minimum(depth, 0), maximum(*ends) + maximum(depth, 0) + 1

    def blend_rows(self) -> Buffer:
        element, length = self.gather.pixel.type, self.strips * self.strip
        columns = Buffer.allocate("columns", element, [self.lanes, self.runs * length], (1, 0), self.capacity)
        strip = Buffer.allocate("strip", element, [self.lanes, self.strip])
        with when(self.rows < self.lanes):  # stale subnormals in the unused lanes would be slow
            emit(simd.ClearOp.make(buffer=strip.ssa))
        with loop("run", "parallel", self.runs) as run, loop("strip", "parallel", self.strips) as k:
            # The last strip may start early, to end within the row.
            start = minimum(self.start + k * self.strip, self.last_strip)
            self.fill_strip(strip, run * self.to_channel, start)
            part = columns.view([constant(0), run * length + start - self.start], strip.sizes(), [1, 1])
            emit(simd.CopyOp.make(source=strip.ssa, to=part.ssa))
        return columns

    def fill_strip(self, strip: Buffer, run: Value, start: Value) -> None:
        memory = self.image.flat()

        def neighbour(offset: Value, x: Value) -> Value:
            # Rows are too many and too short for the hardware prefetcher.
            for line in range(0, self.strip, CACHE_LINE_BITS // memory.element.bitwidth):
                memory.prefetch([offset + (run + start + STRIPS_AHEAD * self.strip) + line])
            return memory[offset + (run + start) + x]

        def scattered(offset: Value, x: Value) -> Value:
            return memory[offset + run + (start + x) * self.image.stride(2)]

        def fill(axis: str, count: Value | int, read: Callable[[Value, Value], Value]) -> list[Value]:
            with loop("row", "parallel", self.rows) as row, loop(axis, "parallel", count) as x:
                blend = partial(self.gather.blend, "row_i", {index_of(self.down): row.ssa})
                strip[row, x] = blend(lambda tap: read(self.row_of(tap) * self.to_row, x))
            return []

        short, whole = (partial(fill, "x", count, neighbour) for count in (self.filled, self.strip))
        along_memory = partial(branch, self.filled < self.strip, short, whole)
        branch(self.scattered, partial(fill, "far_x", self.filled, scattered), along_memory)

    def row_of(self, tap: ValueMap) -> Value:
        """The map's row that a tap reads."""
        return recompute([self.gather.read.indices[1]], self.gather.scope, tap)[0]

    def sum_columns(self, columns: Buffer) -> Buffer:
        sizes = [constant(self.lanes), constant(self.channels), constant(SQUARE)]
        sums = Buffer.allocate("sums", columns.element, [*sizes[:2], self.padded_bins], None, self.capacity)
        square = Buffer.allocate("square", columns.element, sizes, (1, 2, 0))
        with loop("square", "parallel", ceil_div(self.bins, SQUARE)) as k:
            count = minimum(self.bins - k * SQUARE, SQUARE)
            with loop("column", "parallel", count) as q, loop("lane", "parallel", self.lanes) as lane:
                for c, total in enumerate(self.sum_bin(columns, lane, k * SQUARE + q)):
                    square[lane, c, q] = total
            part = sums.view([constant(0), constant(0), k * SQUARE], sizes, [1, 1, 1])
            emit(simd.CopyOp.make(source=square.ssa, to=part.ssa))
        return sums

    def sum_bin(self, columns: Buffer, lane: Value, q: Value) -> list[Value]:
        """For all channels in one loop, which finds each tap once."""
        taps, scope = self.gather.across, self.gather.scope
        to_channel = where(self.interleaved, self.to_channel, self.strips * self.strip)

        def add_column(j: Value, *totals: Value) -> list[Value]:
            mapping: ValueMap = {index_of(self.across): q.ssa, index_of(taps): j.ssa}
            (x,) = recompute([self.gather.window.value], scope, mapping)
            updated: list[Value] = []
            for c, total in enumerate(totals):
                pixel = columns[lane, x * self.to_pixel - self.start + c * to_channel]
                own = mapping | {self.gather.pixel: pixel.ssa, taps.body.block.args[1]: total.ssa}
                updated += recompute(terminator(taps.body).operands, scope, own)
            return updated

        count, zero = recompute([taps.ub, *taps.iter_args], scope, {index_of(self.across): q.ssa})
        return fori_loop("column_j", "reduce", count, [zero] * self.channels, add_column)
