"""Gather and scatter as loops over one bin's samples: `i` down the map, `j` across it."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product

from xdsl.dialects.builtin import i1, i32
from xdsl.ir import SSAValue

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, known_number
from roicomp.ir.dsl import (
    Step,
    Value,
    beats,
    constant,
    fori_loop,
    loop,
    maximum,
    maximum_or_nan,
    muladd,
    nested_fori,
    nested_loops,
    when,
    where,
)
from roicomp.ir.roles import TAP_AXES, TAP_COLUMN, TAP_ROW
from roicomp.lowering.loops.plans import Plan, StoredPlan, Taps
from roicomp_dialects import taps

Add = Callable[[Sequence[Value], Value | None, Value], None]
"""Takes a pixel, its weight or None for 1, and the amount that the weight multiplies."""

SEARCHED_PIXELS = 48
"""In a larger bin, adding each channel to its own argmax costs less than comparing every pixel with it."""


def times(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else a * b


def add_weighted(total: Value | None, weight: Value | None, value: Value) -> Value:
    if total is None:
        return value if weight is None else weight * value
    return total + value if weight is None else muladd(weight, value, total)


def argmax_of(op: taps.AddToMapsOp) -> Value | None:
    return None if op.argmax is None else Value(op.argmax)


class MatrixRow:
    """One bin of one channel: a row of the sparse matrix that takes a map's pixels to the result."""

    def __init__(self, op: taps.ApplyOp, plans: Sequence[Plan]):
        self.op, self.plans, self.channel = op, plans, Value(op.channel)
        self.combiner = op.option("combiner")
        self.r, *bin = map(Value, op.at)
        self.bins = [bin] if len(plans) == 1 else [[position] for position in bin]
        self.counts = [count for plan, at in zip(plans, self.bins) for count in plan.counts(self.r, *at)]
        self.stored = all(isinstance(plan, StoredPlan) for plan in plans)
        self.factored = self.stored and self.combiner == "sum"
        """Whether a sample's weight is one factor for its row times one for its column."""
        if maps := op.operand_groups()["maps"]:
            self.image = Buffer.image(maps, op.image)
            self.float = (op.value if isinstance(op, taps.AddToMapsOp) else op.results[0]).type

    def axis_tap(self, axis: int, k: Value) -> tuple[Value, Value | None]:
        found = self.plans[axis].taps(self.r, *self.bins[axis], k)
        return found.pixels[0][0], found.weights[0]

    def sample(self, i: Value, j: Value) -> Taps:
        if len(self.plans) == 1:
            return self.plans[0].taps(self.r, *self.bins[0], i, j)
        rows, columns = (plan.taps(self.r, *bin, k) for plan, bin, k in zip(self.plans, self.bins, (i, j)))
        pixels = [y + x for y, x in product(rows.pixels, columns.pixels)]
        weights = [times(wy, wx) for wy, wx in product(rows.weights, columns.weights)]
        return Taps(pixels, weights, rows.inside & columns.inside)

    def candidates(self, i: Value, j: Value) -> list[Taps]:
        """What competes for a maximum: the sample, or each of its taps."""
        sample = self.sample(i, j)
        if self.combiner != "max_tap":
            return [sample]
        return [
            Taps([pixel], [weight], sample.inside) for pixel, weight in zip(sample.pixels, sample.weights)
        ]

    def read(self, y: Value, x: Value) -> Value:
        return self.image[self.channel, y, x].to(self.float)

    def weighted(self, sample: Taps) -> Value:
        total = None
        for pixel, weight in zip(sample.pixels, sample.weights):
            total = add_weighted(total, weight, self.read(*pixel))
        assert total is not None
        return total

    def value(self, sample: Taps) -> Value:
        return where(sample.inside, self.weighted(sample), 0)

    def over_samples(self, kind: str, initial: Sequence[Value], step: Step) -> list[Value]:
        """Carry values through the bin's samples: `step(i, j, *carried)`."""
        return nested_fori(TAP_AXES, kind, self.counts, initial, lambda at, *carried: step(*at, *carried))

    def sum(self) -> Value:
        """Each row is summed apart, which keeps a large bin accurate and lets its weight apply once."""
        zero = constant(0, self.float)

        def add_row(i: Value, total: Value) -> list[Value]:
            y, wy = self.axis_tap(0, i) if self.factored else (i, None)

            def add_sample(j: Value, row: Value) -> list[Value]:
                if not self.factored:
                    return [row + self.value(self.sample(i, j))]
                x, wx = self.axis_tap(1, j)
                return [add_weighted(row, wx, self.read(y, x))]

            return [
                add_weighted(total, wy, *fori_loop(TAP_COLUMN, "reduce", self.counts[1], [zero], add_sample))
            ]

        return fori_loop(TAP_ROW, "reduce", self.counts[0], [zero], add_row)[0]

    def maximum(self) -> Value:
        def raise_by_sample(i: Value, j: Value, best: Value) -> list[Value]:
            candidates = self.candidates(i, j)
            value = reduce(maximum_or_nan, map(self.weighted, candidates))
            return [maximum_or_nan(best, where(candidates[0].inside, value, 0))]

        def raise_by_row(i: Value, best: Value) -> list[Value]:
            (row,) = fori_loop(TAP_COLUMN, "reduce", self.counts[1], [lowest], partial(raise_by_sample, i))
            return [maximum_or_nan(best, row)]

        lowest = constant(-math.inf, self.float)
        if not self.stored:
            return self.over_samples("reduce", [lowest], raise_by_sample)[0]
        # A maximum for each row is the form that `separate` takes.
        return fori_loop(TAP_ROW, "reduce", self.counts[0], [lowest], raise_by_row)[0]

    def argmax(self, name: Callable[[Value, Value, int, Taps], Value]) -> list[Value]:
        """The maximum, and the `name` of the first candidate to reach it."""

        def step(i: Value, j: Value, best: Value, argmax: Value) -> list[Value]:
            for k, candidate in enumerate(self.candidates(i, j)):
                value = self.value(candidate)
                wins = beats(value, best)
                best, argmax = where(wins, value, best), where(wins, name(i, j, k, candidate).to(i32), argmax)
            return [best, argmax]

        zero = constant(0)
        first = name(zero, zero, 0, self.candidates(zero, zero)[0]).to(i32)
        return self.over_samples("ordered", [constant(-math.inf, self.float), first], step)

    def gather(self, fill: Value, with_argmax: bool) -> list[Value]:
        if self.combiner == "sum" and known_number(fill.ssa) == 0:  # an empty sum is 0 already
            return [reduce(lambda total, plan: plan.fill(self.r, total), self.plans, self.sum())]
        empty = constant(False, i1)
        for plan, bin in zip(self.plans, self.bins):
            empty, fill = empty | plan.is_empty(self.r, *bin), plan.fill(self.r, fill)
        if not with_argmax:
            return [where(empty, fill, self.sum() if self.combiner == "sum" else self.maximum())]
        width = self.image.size(2)
        best, pixel = self.argmax(
            lambda i, j, k, candidate: candidate.pixels[0][0] * width + candidate.pixels[0][1]
        )
        return [where(empty, fill, best), where(empty, -1, pixel)]

    def scatter(self, value: Value, maps: Sequence[SSAValue], saved: Value | None) -> None:
        target = Buffer.image(maps, self.op.image)

        def add(pixel: Sequence[Value], weight: Value | None, amount: Value) -> None:
            factor = None if weight is None else weight.to(target.element)
            total = add_weighted(target[self.channel, *pixel], factor, amount.to(target.element))
            target[self.channel, *pixel] = total

        self.distribute(value, saved, target.size(2), add)

    def distribute(self, value: Value, saved: Value | None, width: Value, add: Add) -> None:
        """Call `add(pixel, weight, amount)` for each tap, on a map of this width."""
        if saved is None or len(self.plans) == 1:
            return self.visit_taps(value, saved, width, add)
        is_large = self.counts[0] * self.counts[1] > SEARCHED_PIXELS
        with when(is_large):
            self.visit_argmax(value, saved.to(INDEX), width, add)
        with when(~is_large):
            self.visit_taps(value, saved, width, add)

    def visit_argmax(self, value: Value, argmax: Value, width: Value, add: Add) -> None:
        """One that lies outside the bin adds nothing."""
        pixel, inside = [argmax // width, argmax % width], argmax >= 0
        for axis, (k, count) in enumerate(zip(pixel, self.counts)):
            inside &= (k >= self.axis_tap(axis, constant(0))[0]) & (k <= self.axis_tap(axis, count - 1)[0])
        with when(inside):
            add([plan.within(self.r, 0, k) for plan, k in zip(self.plans, pixel)], None, value)

    def visit_taps(self, value: Value, saved: Value | None, width: Value, add: Add) -> None:
        def number(i: Value, j: Value, k: int, candidate: Taps) -> Value:
            if saved is None:
                return (i * self.counts[1] + j) * candidates_per_sample + k
            # Padding repeats a pixel, which must win only once.
            y, x = candidate.pixels[0]
            above, left = self.sample(maximum(i - 1, 0), maximum(j - 1, 0)).pixels[0]
            is_new = (i.equals(0) | y.differs(above)) & (j.equals(0) | x.differs(left))
            return where(is_new, y * width + x, -2)

        if self.factored:
            with loop(TAP_ROW, "accumulate", self.counts[0]) as i:
                y, wy = self.axis_tap(0, i)
                with loop(TAP_COLUMN, "accumulate", self.counts[1]) as j:
                    x, wx = self.axis_tap(1, j)
                    add((y, x), wx, add_weighted(None, wy, value))
            return
        candidates_per_sample, argmax = len(self.candidates(constant(0), constant(0))), saved
        if argmax is None and self.combiner != "sum":
            argmax = self.argmax(number)[1]
        # Visiting every sample again keeps all channels on the same pixels, so no vector has to scatter.
        with nested_loops(TAP_AXES, "accumulate", self.counts) as (i, j):
            for k, candidate in enumerate(self.candidates(i, j)):
                chosen = candidate.inside
                if argmax is not None:
                    chosen &= argmax.equals(number(i, j, k, candidate).to(i32))
                for pixel, weight in zip(candidate.pixels, candidate.weights):
                    add(pixel, weight, where(chosen, value, 0))
