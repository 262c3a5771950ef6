"""How a CPU stores a plan: as a padded table where a box's bins have few taps, and as lists elsewhere."""

import math
from functools import reduce

from xdsl.dialects import memref
from xdsl.dialects.builtin import i1, i32
from xdsl.ir import Block, Region

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building, emit
from roicomp.ir.dsl import (
    Value,
    branch,
    constant,
    fori_loop,
    loop,
    maximum,
    minimum,
    require,
    result_of,
    where,
)
from roicomp.ir.roles import PLAN_BIN
from roicomp.lowering.loops.plans import FAR, StoredPlan, Taps, unbounded
from roicomp_dialects import simd, taps

SHARED_TAPS = 30_000
"""On a CPU, the room that a plan's boxes share equally for lists that outgrow their padded tables."""


MOST_LINES = 7
"""A plan that lists several lines of bins gets a share for each, up to this many."""


OVERLAP = "the bins of this geometry overlap too much; give it a fixed number of samples"


class TablePlan(StoredPlan):
    """A box's row of `pixels` and `weights` is a table, [tap][bin], if its `lengths` entry is positive.

    Otherwise it holds the bins' lists, from `starts[bin]` to `starts[bin + 1]`. If those do not fit, they are
    empty and the entry is -1.
    """

    def __init__(self, op: taps.PlanOp, short: int):
        super().__init__(op)
        samples = self.samples
        self.may_overflow = samples is None
        self.short = short if samples is None else max(min(short, samples * self.width), 1)
        self.most_samples = short
        self.cases = list(range(min(2, self.short), self.short + 1))
        # Where the number of samples varies, bins tile the axis and overlap only at their ends.
        listed = (
            Value(op.extent) + self.count * (2 * self.width + 4)
            if samples is None
            else self.count * samples * self.width
        )
        self.capacity = maximum(listed, self.short * self.count) + self.width
        share = constant(SHARED_TAPS * min(op.option("lines") or 1, MOST_LINES)) // maximum(self.boxes, 1)
        self.room = minimum(share + (self.short * self.count + self.width), self.capacity)
        self.lengths = Buffer.allocate("lengths", i32, [self.boxes])
        self.starts = Buffer.allocate("starts", i32, [self.boxes, self.count + 1])
        self.allocate_taps(self.capacity)

    def fill(self, r: Value, usual: Value) -> Value:
        return where(self.lengths[r] < 0, math.nan, usual) if self.may_overflow else usual

    def length(self, r: Value) -> Value:
        return result_of(simd.CasesOp.make([INDEX], value=self.lengths[r].to(INDEX).ssa, cases=self.cases))

    def listed(self, r: Value, p: Value) -> tuple[Value, Value]:
        start = self.starts[r, p].to(INDEX)
        return start, self.starts[r, p + 1].to(INDEX) - start

    def counts(self, r: Value, *bin: Value) -> list[Value]:
        length = self.length(r)
        _, listed = self.listed(r, *bin)
        return [where(length > 0, length, unbounded(listed) if self.may_overflow else listed)]

    def taps(self, r: Value, *bin_and_sample: Value) -> Taps:
        p, k = bin_and_sample
        padded = self.length(r) > 0
        slot = where(padded, p, self.listed(r, p)[0]) + k * where(padded, self.count, 1)
        pixel = self.within(r, 0, self.pixels[r, slot].to(INDEX))
        return Taps([[pixel]], [self.weights[r, slot] if self.weights else None], constant(True, i1))

    def build(self, r: Value) -> None:
        fewest, most, low, high = self.fill_table(r)
        tabled = (fewest > 0) & (most <= self.short)
        length, low, high = branch(
            tabled, lambda: [maximum(most, self.cases[0]), low, high], lambda: self.fill_lists(r)
        )
        self.lengths[r] = length
        self.set_window(r, 0, low, high)

    def fill_table(self, r: Value) -> list[Value]:
        """Gives the fewest and most taps of a bin, and the window. Bins are independent, to vectorise."""

        def add_bin(p: Value, fewest: Value, most: Value, low: Value, high: Value) -> list[Value]:
            count, pixels, weights = self.first_taps(r, p)
            for k in range(self.short):
                # Padding repeats a bin's own last pixel with no weight, so a NaN elsewhere cannot reach it.
                pixels[k] = where(count > k, pixels[k], pixels[max(k - 1, 0)])
                self.pixels[r, k * self.count + p] = pixels[k]
                if self.weights:
                    self.weights[r, k * self.count + p] = weights[k]
            own = [value.to(INDEX) for value in (count, reduce(minimum, pixels), reduce(maximum, pixels))]
            return [
                minimum(fewest, own[0]),
                maximum(most, own[0]),
                minimum(low, own[1]),
                maximum(high, own[2]),
            ]

        return fori_loop(PLAN_BIN, "reduce", self.count, list(map(constant, (FAR, 0, FAR, -1))), add_bin)

    def first_taps(self, r: Value, p: Value) -> tuple[Value, list[Value], list[Value]]:
        """How many taps a bin has, and the pixels and weights of the first few. With many samples, none."""

        def add_sample(u: Value, count: Value, *slots: Value) -> list[Value]:
            found, pixels, weights = self.computed_taps(r, p, u), slots[: self.short], slots[self.short :]
            for (pixel,), weight in zip(found.pixels, found.weights):
                slot = count
                for k in range(self.short if self.width > 1 else 0):
                    slot = where(pixels[k].equals(pixel.to(i32)), k, slot)
                takes = [found.inside & slot.equals(k) for k in range(self.short)]
                pixels = tuple(where(here, pixel.to(i32), old) for here, old in zip(takes, pixels))
                weights = tuple(where(here, old + weight, old) for here, old in zip(takes, weights))
                count = where(found.inside, maximum(count, slot + 1), count)
            return [count, *pixels, *weights]

        _, samples = self.live_and_counts(r, p)
        empty = [constant(0, i32), *[constant(-1, i32)] * self.short]
        empty += [constant(0, self.weights.element)] * self.short if self.weights else []
        samples = where(samples <= self.most_samples, samples, 0)
        count, *slots = fori_loop("b_u", "ordered", samples, empty, add_sample)
        return count, slots[: self.short], slots[self.short :]

    def fill_lists(self, r: Value) -> list[Value]:
        """Gives the entry for `lengths`, and the window."""
        if not self.may_overflow:
            return [constant(0), *self.list_taps(r, r, self.capacity)[1:]]
        # Read the capacity from the buffer itself, since `spill` may shorten its rows later.
        room = result_of(memref.DimOp(self.pixels.ssa, constant(1).ssa))
        fits, *window = self.list_taps(r, r, room)
        require(fits | (room < self.capacity), OVERLAP)
        # A GPU cannot raise. There the box loses all of its taps, and `fill` makes it NaN.
        with loop("b_p", "parallel", where(fits, 0, self.count + 1)) as p:
            self.starts[r, p] = constant(0)
        return [where(fits, 0, -1), *window]

    def allow_spills(self) -> None:
        if not self.may_overflow:
            return
        body = Block(arg_types=[INDEX, INDEX])
        with building(body):
            r, row = map(Value, body.args)
            require(self.list_taps(r, row, self.capacity)[0], OVERLAP)
            self.lengths[row] = constant(0)
        lists = [table.ssa for table in (self.pixels, self.weights) if table]
        tables = [self.lengths.ssa, self.starts.ssa]
        emit(simd.SpillOp.make(tables=tables, lists=lists, room=self.room.ssa, body=Region(body)))

    def list_taps(self, r: Value, row: Value, room: Value) -> list[Value]:
        """List box r in a row with this much room. Gives whether it fits, and its window even if not."""

        def add_bin(p: Value, start: Value, *window: Value) -> list[Value]:
            def add_sample(u: Value, end: Value, low: Value, high: Value) -> list[Value]:
                found = self.computed_taps(r, p, u)
                pixels = [pixel for (pixel,) in found.pixels]
                (end,) = branch(
                    found.inside & (end + self.width <= room),
                    lambda: [self.append(row, start, end, found)],
                    lambda: [end],
                )
                low = where(found.inside, reduce(minimum, pixels, low), low)
                return [end, low, where(found.inside, reduce(maximum, pixels, high), high)]

            self.starts[row, p] = start
            return fori_loop("b_u", "ordered", self.live_and_counts(r, p)[1], [start, *window], add_sample)

        end, *window = fori_loop("b_p", "ordered", self.count, list(map(constant, (0, FAR, -1))), add_bin)
        self.starts[row, self.count] = end
        return [end + self.width <= room, *window]
