"""Plans in loops. A plan is stored, with taps on the same pixel merged, or computed where it is used."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, known_int
from roicomp.ir.dsl import Value, constant, fori_loop, maximum, minimum, nested_fori, result_of, unwrap, where
from roicomp.ir.rewriting import ValueMap, recompute
from roicomp.ir.roles import PLAN_BIN
from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import from_attribute

SHORT = 4
"""The taps of a bin, along one axis, that every plan has room for: those of two bilinear samples."""


FAR = 2**31 - 1
"""Beyond any pixel: where the search for a least one starts."""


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
        if self.op.filled is None or not can_store(self.op):
            return empty
        return empty | ~self.any_inside(r, bin[0], counts[0])  # as in a stored plan, which drops the others

    def any_inside(self, r: Value, bin: Value, count: Value) -> Value:
        def inside(u: Value) -> Value:
            return self.compute([self.op.sample.inside], r, bin, u)[0]

        if count.known == 1:
            return inside(constant(0))
        (found,) = fori_loop("b_u", "reduce", count, [constant(0)], lambda u, n: [n + where(inside(u), 1, 0)])
        return found > 0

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
    """Along one axis. Each stored tap acts as a sample, and samples that are not inside are gone."""

    def __init__(self, op: taps.PlanOp):
        super().__init__(op)
        (self.count,), self.width = self.bins, len(op.sample.pixels)
        self.samples = known_int(op.sample.counts[0])

    def allocate_taps(self, length: Value) -> None:
        """A row of `pixels` for each box, and one of `weights` unless all are 1."""
        sizes, weights = [self.boxes, length], self.op.sample.weights
        self.pixels = Buffer.allocate("pixels", i32, sizes)
        self.weights = Buffer.allocate("weights", weights[0].type, sizes) if weights else None

    def is_empty(self, r: Value, *bin: Value) -> Value:
        return self.counts(r, *bin)[0].equals(0)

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
