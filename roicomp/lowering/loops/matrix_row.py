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
    branch,
    constant,
    fori_loop,
    is_nan,
    loop,
    maximum,
    maximum_or_nan,
    minimum,
    muladd,
    nested_fori,
    nested_loops,
    unflatten,
    when,
    where,
)
from roicomp.ir.roles import TAP_AXES, TAP_COLUMN, TAP_ROW
from roicomp.lowering.loops.plans import FAR, Plan, StoredPlan, Taps
from roicomp_dialects import taps

Add = Callable[[Sequence[Value], Value | None, Value], None]
"""Takes a pixel, its weight or None for 1, and the amount that the weight multiplies."""

MOST_VISITED, FEWEST_VISITING_CHANNELS = 48, 8
"""With more samples in a bin, or fewer channels, a `direct` gradient goes straight to each argmax."""
MOST_SEARCHED = 48
"""With more pixels in a bin of a single channel, it finds the argmax in vectors."""
HALF = 32
"""The bits in half an index."""


def _place(y: Value, x: Value) -> Value:
    """A pixel or a sample as one integer, in row-major order."""
    return (y << HALF) + x


def _row_and_column(place: Value) -> tuple[Value, Value]:
    return place >> HALF, place & (2**HALF - 1)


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

    def __init__(self, op: taps.ApplyOp, plans: Sequence[Plan], direct: bool = False):
        self.op, self.plans, self.channel = op, plans, Value(op.channel)
        self.combiner, self.direct = op.option("combiner"), direct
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
        """The maximum, and the `name` of the first candidate to reach it. Of NaNs, the least name wins."""

        # NaNs are followed apart, since testing for them would delay each step's maximum.
        def step(i: Value, j: Value, best: Value, argmax: Value, first_nan: Value) -> list[Value]:
            for k, candidate in enumerate(self.candidates(i, j)):
                value, own = self.value(candidate), name(i, j, k, candidate)
                best, argmax = maximum(best, value), where(best < value, own, argmax)
                first_nan = minimum(first_nan, where(is_nan(value), own, none))
            return [best, argmax, first_nan]

        zero = constant(0)
        first = name(zero, zero, 0, self.candidates(zero, zero)[0])
        none = FAR if first.type == i32 else FAR << HALF
        initial = [constant(-math.inf, self.float), first, constant(none, first.type)]
        best, argmax, first_nan = self.over_samples("ordered", initial, step)
        return [where(first_nan < none, math.nan, best), where(first_nan < none, first_nan, argmax)]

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
            lambda i, j, k, candidate: (candidate.pixels[0][0] * width + candidate.pixels[0][1]).to(i32)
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
        if self.factored:
            with loop(TAP_ROW, "accumulate", self.counts[0]) as i:
                y, wy = self.axis_tap(0, i)
                with loop(TAP_COLUMN, "accumulate", self.counts[1]) as j:
                    x, wx = self.axis_tap(1, j)
                    add((y, x), wx, add_weighted(None, wy, value))
        elif self.combiner == "sum":
            with nested_loops(TAP_AXES, "accumulate", self.counts) as (i, j):
                self.add_sample(i, j, lambda k, candidate: constant(True, i1), value, add)
        elif saved is None and self.direct and self.stored and self.has_few_channels():
            self.add_to_pixel(value, add)
        elif saved is None:
            self.add_to_found(value, add)
        else:
            self.add_to_saved(value, saved, width, add)

    def add_sample(
        self, i: Value, j: Value, wins: Callable[[int, Taps], Value], value: Value, add: Add
    ) -> None:
        for k, candidate in enumerate(self.candidates(i, j)):
            amount = where(candidate.inside & wins(k, candidate), value, 0)
            for pixel, weight in zip(candidate.pixels, candidate.weights):
                add(pixel, weight, amount)

    def add_to_winner(
        self, direct: Value, go_there: Callable[[], list[Value]], visit: Callable[[Value, Value], None]
    ) -> None:
        """Visiting every sample keeps all channels on the same pixels, so that no vector has to scatter."""

        def visit_all() -> list[Value]:
            with nested_loops(TAP_AXES, "accumulate", self.counts) as (i, j):
                visit(i, j)
            return []

        branch(direct if self.direct else constant(False, i1), go_there, visit_all)

    def has_few_channels(self) -> bool:
        return (self.image.size(0).known or 0) < FEWEST_VISITING_CHANNELS

    def add_to_pixel(self, value: Value, add: Add) -> None:
        """Search a bin of bare pixels for the place of its argmax, which takes no division to find again."""
        if self.image.size(0).known == 1:
            place = self.search_one_channel()
        else:
            _, place = self.argmax(lambda i, j, k, candidate: _place(*candidate.pixels[0]))
        with when(self.counts[0] * self.counts[1] > 0):
            pixel = _row_and_column(place)
            add([plan.within(self.r, 0, k) for plan, k in zip(self.plans, pixel)], None, value)

    def search_one_channel(self) -> Value:
        """Scalars take a small bin, unless its sum shows that it may hold a NaN."""

        def step(i: Value, j: Value, best: Value, place: Value, total: Value) -> list[Value]:
            (pixel,) = self.sample(i, j).pixels
            value = self.read(*pixel)
            return [maximum(best, value), where(best < value, _place(*pixel), place), total + value]

        first = _place(*self.sample(constant(0), constant(0)).pixels[0])
        lowest, zero, nan = (constant(number, self.float) for number in (-math.inf, 0, math.nan))
        place, total = branch(
            self.counts[0] * self.counts[1] > MOST_SEARCHED,
            lambda: [first, nan],
            lambda: self.over_samples("ordered", [lowest, first, zero], step)[1:],
        )
        return branch(is_nan(total), lambda: [self.place_of_maximum()], lambda: [place])[0]

    def place_of_maximum(self) -> Value:
        """Two reductions, which unlike one search can have a bin's columns in lanes.

        They compute their taps, since stored ones would hide that the columns lie side by side.
        """
        axes = list(zip(self.plans, self.bins))
        rows, columns = (plan.live_and_counts(self.r, *bin)[1] for plan, bin in axes)

        def pixel(*sample: Value) -> list[Value]:
            found = [plan.computed_taps(self.r, *bin, k) for (plan, bin), k in zip(axes, sample)]
            return [each.pixels[0][0] for each in found]

        def over_pixels(combine: Callable[..., Value], start: Value, term: Callable[..., Value]) -> Value:
            def add_column(j: Value, total: Value) -> list[Value]:
                def add_pixel(i: Value, column: Value) -> list[Value]:
                    return [combine(column, term(self.read(*pixel(i, j)), _place(i, j)))]

                return [combine(total, *fori_loop("wide_i", "reduce", rows, [start], add_pixel))]

            return fori_loop("wide_j", "reduce", columns, [start], add_column)[0]

        best = over_pixels(maximum_or_nan, constant(-math.inf, self.float), lambda value, _: value)
        nowhere = constant(FAR << HALF)
        first = over_pixels(minimum, nowhere, lambda v, at: where(v.equals(best) | is_nan(v), at, nowhere))
        return _place(*pixel(*_row_and_column(first)))

    def add_to_found(self, value: Value, add: Add) -> None:
        """Search the bin for its argmax first."""
        samples, each = self.counts[0] * self.counts[1], len(self.candidates(constant(0), constant(0)))

        def number(i: Value, j: Value, k: int, candidate: Taps) -> Value:
            return ((i * self.counts[1] + j) * each + k).to(i32)

        def visit(i: Value, j: Value) -> None:
            self.add_sample(i, j, lambda *at: winner.equals(number(i, j, *at)), value, add)

        def go_there() -> list[Value]:
            with when(samples > 0):
                visit(*unflatten(winner.to(INDEX) // each, self.counts))
            return []

        winner = self.argmax(number)[1]
        is_few = self.has_few_channels()
        self.add_to_winner(constant(True, i1) if is_few else samples > MOST_VISITED, go_there, visit)

    def add_to_saved(self, value: Value, argmax: Value, width: Value, add: Add) -> None:
        """An argmax that lies outside the bin adds nothing."""

        def visit(i: Value, j: Value) -> None:
            def wins(_: int, candidate: Taps) -> Value:
                # Padding repeats a pixel, which must win only once.
                y, x = candidate.pixels[0]
                above, left = self.sample(maximum(i - 1, 0), maximum(j - 1, 0)).pixels[0]
                is_new = (i.equals(0) | y.differs(above)) & (j.equals(0) | x.differs(left))
                return is_new & argmax.equals((y * width + x).to(i32))

            self.add_sample(i, j, wins, value, add)

        def go_there() -> list[Value]:
            pixel, inside = [argmax.to(INDEX) // width, argmax.to(INDEX) % width], argmax >= 0
            for axis, (k, count) in enumerate(zip(pixel, self.counts)):
                first, last = (self.axis_tap(axis, end)[0] for end in (constant(0), count - 1))
                inside &= (k >= first) & (k <= last)
            with when(inside):
                add([plan.within(self.r, 0, k) for plan, k in zip(self.plans, pixel)], None, value)
            return []

        is_large = self.counts[0] * self.counts[1] > MOST_VISITED
        self.add_to_winner(is_large & constant(len(self.plans) == 2, i1), go_there, visit)
