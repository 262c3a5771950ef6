"""Plans in loops. A plan is stored, with taps on the same pixel merged, or computed where it is used."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.dialects import memref
from xdsl.dialects.builtin import i1, i32
from xdsl.ir import Block, Region, SSAValue

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building, emit, known_int
from roicomp.ir.dsl import (
    Value,
    branch,
    constant,
    fori_loop,
    loop,
    maximum,
    minimum,
    nested_fori,
    require,
    result_of,
    unwrap,
    where,
)
from roicomp.ir.rewriting import ValueMap, recompute
from roicomp.ir.roles import PLAN_BIN
from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import from_attribute

SHORT = 4
"""A box whose bins all have 1 to SHORT taps is stored padded to one length, so its loops can unroll."""

SHARED_TAPS = 30_000
"""On a CPU, the room that a plan's boxes share equally for lists that outgrow their padded tables."""

MOST_LINES = 7
"""A plan with several lines of bins gets as many shares, up to these."""

FAR = 2**31 - 1
"""Beyond any pixel: where the search for a least one starts."""
OVERLAP = "the bins of this geometry overlap too much; give it a fixed number of samples"


def unbounded(count: Value) -> Value:
    """Mark a run-time count, so that a sum over it is taken in blocks if it proves long."""
    return count if count.known is not None else result_of(simd.UnboundedOp.make([INDEX], value=count.ssa))


@dataclass(frozen=True)
class Taps:
    """One sample. Each pixel has an index for each axis of its plan; a weight of None is 1."""

    pixels: list[list[Value]]
    weights: list[Value | None]
    inside: Value


class Plan:
    """A `taps.plan` in loops. Its taps are computed where they are used; only each box's window is stored."""

    def __init__(self, op: taps.PlanOp):
        self.op, self.bins = op, list(map(Value, op.bins))
        self.boxes, self.rank = Value(op.rows), len(self.bins)
        self.windows = Buffer.allocate("windows", i32, [self.boxes, self.rank, 2])

    def compute(self, values: Sequence[SSAValue], *arguments: Value) -> list[Value]:
        """Emit these values of the plan's body, for a row, a bin and a sample."""
        mapping: ValueMap = dict(zip(self.op.body.block.args, unwrap(arguments)))
        return recompute(values, self.op, mapping)

    def live_and_counts(self, r: Value, *bin: Value) -> list[Value]:
        return self.compute([self.op.sample.live, *self.op.sample.counts], r, *bin)

    def computed_taps(self, r: Value, *bin_and_sample: Value) -> Taps:
        sample = self.op.sample
        wanted = [sample.inside, sample.live, *sample.pixels, *sample.weights]
        inside, live, *rest = self.compute(wanted, r, *bin_and_sample)
        pixels = [rest[k : k + self.rank] for k in range(0, len(sample.pixels), self.rank)]
        weights: list[Value | None] = [*rest[len(sample.pixels) :]]
        return Taps(pixels, weights or [None], inside & live)

    def counts(self, r: Value, *bin: Value) -> list[Value]:
        return list(map(unbounded, self.live_and_counts(r, *bin)[1:]))

    def is_empty(self, r: Value, *bin: Value) -> Value:
        live, *counts = self.live_and_counts(r, *bin)
        empty = ~live
        for count in counts:
            empty = empty | (count <= 0)
        return empty

    def fill(self, r: Value, usual: Value) -> Value:
        """The value of a box's empty bins."""
        return usual

    def taps(self, r: Value, *bin_and_sample: Value) -> Taps:
        found = self.computed_taps(r, *bin_and_sample)
        pixels = [[self.within(r, axis, index) for axis, index in enumerate(pixel)] for pixel in found.pixels]
        return Taps(pixels, found.weights, found.inside)

    def within(self, r: Value, axis: int, pixel: Value) -> Value:
        start, count = (self.windows[r, axis, k].to(INDEX).ssa for k in (0, 1))
        return result_of(simd.WithinOp.make([INDEX], value=pixel.ssa, start=start, count=count))

    def set_window(self, r: Value, axis: int, low: Value, high: Value) -> None:
        self.windows[r, axis, 0] = where(low <= high, low, 0)
        self.windows[r, axis, 1] = maximum(high - low + 1, 0)

    def build(self, r: Value) -> None:
        """Emit the code that fills row r of the plan's tables."""

        def widen_by_bin(bin: Sequence[Value], *bounds: Value) -> list[Value]:
            def widen(sample: Sequence[Value], *bounds: Value) -> Sequence[Value]:
                for pixel in self.computed_taps(r, *bin, *sample).pixels:
                    lows, highs = bounds[: self.rank], bounds[self.rank :]
                    bounds = *map(minimum, lows, pixel), *map(maximum, highs, pixel)
                return bounds

            return nested_fori(("b_u", "b_v"), "reduce", self.counts(r, *bin), bounds, widen)

        empty = [constant(FAR)] * self.rank + [constant(-1)] * self.rank
        bounds = nested_fori(("b_p", PLAN_BIN)[-self.rank :], "reduce", self.bins, empty, widen_by_bin)
        for axis in range(self.rank):
            self.set_window(r, axis, bounds[axis], bounds[self.rank + axis])

    def allow_spills(self) -> None:
        """After the nest that builds the plan, declare any rows that may be cut short."""


class InlinePlan(Plan):
    """Computed where it is used, with nothing stored."""

    def build(self, r: Value) -> None:
        pass

    def taps(self, r: Value, *bin_and_sample: Value) -> Taps:
        return self.computed_taps(r, *bin_and_sample)


class StoredPlan(Plan):
    """Along one axis. Each stored tap acts as a sample, and samples that are not inside are gone.

    A box's row of `pixels` and `weights` holds a padded table, [tap][bin], if its `lengths` entry is
    positive. Otherwise it holds the bins' lists, from `starts[bin]` to `starts[bin + 1]`.
    If those do not fit, they are empty and the entry is -1.
    """

    def __init__(self, op: taps.PlanOp):
        super().__init__(op)
        (self.count,) = self.bins
        self.width = len(op.sample.pixels)
        samples = known_int(op.sample.counts[0])
        self.may_overflow = samples is None
        self.short = SHORT if samples is None else max(min(SHORT, samples * self.width), 1)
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
        self.pixels = Buffer.allocate("pixels", i32, [self.boxes, self.capacity])
        self.weights = None
        if op.sample.weights:
            self.weights = Buffer.allocate("weights", op.sample.weights[0].type, [self.boxes, self.capacity])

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

    def is_empty(self, r: Value, *bin: Value) -> Value:
        return self.counts(r, *bin)[0].equals(0)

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
        count, *slots = fori_loop("b_u", "ordered", where(samples <= SHORT, samples, 0), empty, add_sample)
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

    def append(self, r: Value, start: Value, end: Value, found: Taps) -> Value:
        """Samples move one way, so a pixel that is already listed is among the last few."""
        for (pixel,), weight in zip(found.pixels, found.weights):
            slot = end
            for back in range(1, self.width + 1 if self.width > 1 else 0):
                earlier = maximum(end - back, 0)
                slot = where(
                    (earlier >= start) & self.pixels[r, earlier].to(INDEX).equals(pixel), earlier, slot
                )
            self.pixels[r, slot] = pixel
            if self.weights and weight is not None:
                self.weights[r, slot] = where(slot < end, self.weights[r, slot] + weight, weight)
            end = maximum(end, slot + 1)
        return end


def can_store(op: taps.PlanOp) -> bool:
    """Only a sum may merge, pad and drop taps. A maximum may still repeat samples that are bare pixels."""
    combiners = {from_attribute(use.operation.attributes["combiner"]) for use in op.result.uses}
    mergeable = combiners == {"sum"} or (not op.sample.weights and known_int(op.sample.inside))
    return len(op.bins) == 1 and bool(mergeable)
