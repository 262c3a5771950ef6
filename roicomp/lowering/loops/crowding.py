"""Keeping a gradient accurate however many boxes overlap.

A serial float32 sum of n terms can be off by n * 2^-24 of their magnitudes. So after the scatter, a *census*
bounds the terms of the pixels in each cell of the maps, and a region with a crowded cell is summed again in
float64. Both steps lie in a `simd.fallback`, where no schedule can change them.

This file sums the regions. `window_census.py` and `tap_census.py` are the two ways to take the census.
"""

import math
from collections.abc import Sequence
from functools import reduce

from xdsl.dialects.builtin import f64, i32, i64
from xdsl.ir import Block, Region

from roicomp.ir.buffers import Buffer, nest
from roicomp.ir.builder import INDEX, building, emit, known_int
from roicomp.ir.dsl import (
    Value,
    ceil_div,
    constant,
    loop,
    maximum,
    minimum,
    nested_fori,
    nested_loops,
    product,
    unflatten,
    when,
)
from roicomp.ir.rewriting import ValueMap, quotients, recompute
from roicomp.ir.roles import Axis
from roicomp.lowering.loops.accumulation import Accumulation, Position
from roicomp.lowering.loops.matrix_row import Add, MatrixRow, add_weighted, argmax_of
from roicomp.lowering.loops.plans import Plan, StoredPlan
from roicomp_dialects import simd, taps

MOST_TERMS = 16_000
"""As many as float32 is sure to add within 0.1%."""
REGION = 128
"""The side of a square of pixels. On a map of one row, regions and cells are strips of the same area."""
LANES = 16
"""The channels that a region sums at once."""
LANE = Axis("lane", "lane")
EACH = ("each",) * 4
"""Names for nested loops that nothing has to point at."""

Interval = tuple[Value, Value]
"""A first index, and the one after the last."""


def cells_of(pixels: Interval, bits: Value) -> Interval:
    return pixels[0] >> bits, ((pixels[1] - 1) >> bits) + 1


class Census(Accumulation):
    """A subclass fills `terms`, [image and group, row of cells, column of cells], and the flag `crowded`."""

    def __init__(
        self, op: taps.AccumulateOp, add: taps.AddToMapsOp, plans: Sequence[Plan], results: Sequence[Buffer]
    ):
        super().__init__(op, add, plans, results)
        self.summed_axes = [axis for axis in (1, 2, 3) if axis not in self.channel_axes]
        self.region = (1, REGION**2) if self.extent[0].known == 1 else (REGION, REGION)
        self.cell_bits = self.choose_cells()
        self.groups = self.add.option("groups") or 1
        self.run = (self.sizes[1].known or LANES) // self.groups
        """The channels of a group."""
        # A vector stays within one group.
        self.lanes = math.gcd(LANES, self.run if self.groups > 1 else 1 << max(self.run - 1, 0).bit_length())

    def choose_cells(self) -> Sequence[Value]:
        """The log2 of a cell's height and width."""
        raise NotImplementedError

    def take_census(self) -> None:
        raise NotImplementedError

    def meets(self, r: Value, region: Sequence[Interval]) -> list[Value]:
        """Conditions that hold if a box taps the region."""
        return []

    def emit(self) -> None:
        body = Block()
        with building(body):
            grid = [(size >> bits) + 2 for size, bits in zip(self.extent, self.cell_bits)]
            self.terms = Buffer.allocate("terms", i64, [self.images * self.groups, *grid])
            self.crowded = Buffer.allocate("crowded", i32, [1])
            self.take_census()
            with nest("crowded"):
                self.sum_regions()
        emit(simd.FallbackOp.make(body=Region(body)))

    def most_terms(self) -> Value:
        """What any box can add to one pixel, from the shapes alone."""
        bins = product([self.sizes[axis] for axis in self.summed_axes])
        stored = all(isinstance(plan, StoredPlan) for plan in self.plans)
        return bins if stored else bins * self.taps_per_bin()

    def taps_per_bin(self) -> int:
        """Those that may add a term to one pixel. If their number varies, at least MOST_TERMS."""
        if len(self.plans) == 1 and (repeats := self.plans[0].op.option("repeats")):
            return repeats
        samples = [plan.op.sample for plan in self.plans]
        counts = [known_int(count) for sample in samples for count in sample.counts]
        taps_of_sample = math.prod(len(sample.weights) or 1 for sample in samples)
        if self.add.option("combiner") != "sum":
            return taps_of_sample
        return taps_of_sample * math.prod(MOST_TERMS if n is None else n for n in counts)

    def sum_regions(self) -> None:
        """A task is a region of an image, for a few channels."""
        counts = [self.images, *map(ceil_div, self.extent, self.region)]
        counts += [ceil_div(self.sizes[1], self.lanes), *(self.sizes[axis] for axis in self.channel_axes[1:])]
        with loop(Axis("region", "task"), "parallel", product(counts)) as task, when(self.crowded[0] > 0):
            number, *indices = unflatten(task, counts)
            image = self.result_image(number)
            region = [
                (k * side, minimum((k + 1) * side, image.size(axis)))
                for axis, k, side in zip((1, 2), indices, self.region)
            ]
            (top, bottom), (left, right) = map(cells_of, region, self.cell_bits)
            plane = number * self.groups + (indices[2] * self.lanes // self.run if self.groups > 1 else 0)

            def raise_most(at: Sequence[Value], most: Value) -> list[Value]:
                return [maximum(most, self.terms[plane, top + at[0], left + at[1]].to(INDEX))]

            (most,) = nested_fori(EACH, "ordered", [bottom - top, right - left], [constant(0)], raise_most)
            with when(most > MOST_TERMS):
                self.sum_region(number, image, region, dict(zip(self.channel_axes, indices[2:])))

    def sum_region(self, number: Value, image: Buffer, region: Sequence[Interval], at: Position) -> None:
        """Along c, `at` counts vectors of channels."""
        sums = Buffer.allocate("sums", f64, [*map(minimum, self.extent, self.region), self.lanes])
        (top, bottom), (left, right) = region
        first, sides = at[1] * self.lanes, [bottom - top, right - left]
        with nested_loops(("row", "column", LANE), "parallel", [*sides, self.lanes]) as place:
            sums[place] = constant(0, f64)
        with (
            loop("box", "accumulate", self.sizes[0]) as r,
            when(reduce(Value.__and__, self.meets(r, region), self.image_of(r).equals(number))),
            nested_loops(EACH, "accumulate", [self.sizes[axis] for axis in self.summed_axes]) as bin,
            loop(LANE, "parallel", self.lanes) as lane,
        ):
            # Lanes past the last channel repeat it, so that vectors need no mask.
            channel = minimum(first + lane, self.sizes[1] - 1)
            mapping = self.mapping({**at, **dict(zip(self.summed_axes, bin)), 0: r, 1: channel})
            mapping |= quotients(self.op.body.block.args[1], at[1], self.lanes)
            self.add_bin(mapping, image, region, sums, lane)
        with loop("channel", "parallel", minimum(self.sizes[1] - first, self.lanes)) as lane:
            (channel,) = recompute([self.add.channel], self.op, self.mapping({**at, 1: first + lane}))
            with nested_loops(("row", "column"), "parallel", sides) as (y, x):
                image[channel, top + y, left + x] = sums[y, x, lane]

    def add_bin(
        self, mapping: ValueMap, image: Buffer, region: Sequence[Interval], sums: Buffer, lane: Value
    ) -> None:
        def add(pixel: Sequence[Value], weight: Value | None, amount: Value) -> None:
            inside = [(k >= start) & (k < stop) for k, (start, stop) in zip(pixel, region)]
            with when(inside[0] & inside[1]):
                place = *(k - start for k, (start, _) in zip(pixel, region)), lane
                sums[place] = add_weighted(
                    sums[place], None if weight is None else weight.to(f64), amount.to(f64)
                )

        self.visit_taps(mapping, image.size(2), add)

    def visit_taps(self, mapping: ValueMap, width: Value, add: Add, value: Value | None = None) -> None:
        """Call `add` for each tap of one bin, with the bin's own cotangent or with `value`."""
        with self.add_at(mapping) as copy:
            value = Value(copy.value) if value is None else value
            MatrixRow(copy, self.plans).distribute(value, argmax_of(copy), width, add)
