"""Keeping a gradient accurate however many boxes overlap.

A serial float32 sum of n terms can be off by n * 2^-24 of their magnitudes. So after the scatter, a census
bounds the terms of the pixels in each cell of the maps, and a region with a crowded cell is summed again in
float64. Both nests lie in a `simd.fallback`, where no schedule can change them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce

from xdsl.dialects.builtin import f64, i1, i32, i64
from xdsl.ir import Block, Region, SSAValue

from roicomp.ir.buffers import Buffer, nest
from roicomp.ir.builder import INDEX, building, emit, known_int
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
    unflatten,
    when,
    where,
)
from roicomp.ir.rewriting import ValueMap, quotients, recompute
from roicomp.ir.roles import Axis
from roicomp.lowering.loops.matrix_row import Add, MatrixRow, add_weighted
from roicomp.lowering.loops.plans import FAR, Plan, StoredPlan
from roicomp_dialects import simd, taps

MOST_TERMS = 16_000
"""As many as float32 is sure to add within 0.1%."""
REGION = 128
"""The side of a square of pixels. On a map of one row, regions and cells are strips of the same area."""
CELLS_PER_BOX, LARGEST_CELL_BITS = 8, 4
LANES = 16
"""The channels that a region sums at once."""
COUNTERS = 2**16
LANE = Axis("lane", "lane")

Span = tuple[Value, Value]
"""A first index, and the one after the last."""


def fold_over(
    counts: Sequence[Value | int], initial: Sequence[Value], step: Callable[..., Sequence[Value]], *at: Value
) -> Sequence[Value]:
    """Nested loops that carry values: `step(indices, *carried)`."""
    if len(at) == len(counts):
        return step(at, *initial)
    return fori_loop(
        "each", "ordered", counts[len(at)], initial, lambda k, *v: fold_over(counts, v, step, *at, k)
    )


class Crowding:
    """For an accumulate over (r, c, p, q) with one scatter or indexed add, and its `results`."""

    def __init__(self, op: taps.AccumulateOp, plans: dict[SSAValue, Plan], results: Sequence[Buffer]):
        (self.add,) = (
            inner for inner in op.body.ops if isinstance(inner, taps.ScatterOp | taps.IndexedAddOp)
        )
        self.op, self.results, self.sizes = op, results, list(map(Value, op.sizes))
        self.image, self.channel = self.add.place()
        self.plans = [plans[plan] for plan in self.add.operand_groups().get("plans", ())]
        self.disjoint = [k for k in op.disjoint_axes() if k]
        self.summed = [k for k in range(1, len(self.sizes)) if k not in self.disjoint]
        self.images = results[0].size(0) * len(results)
        self.extent = [reduce(maximum, (result.size(axis) for result in results)) for axis in (2, 3)]
        self.region = (1, REGION**2) if self.extent[0].known == 1 else (REGION, REGION)
        self.cell_bits = self.choose_cells()
        self.groups = self.add.option("groups") or 1
        self.run = (self.sizes[1].known or LANES) // self.groups
        """The channels of a group."""
        # A vector stays within one group.
        self.lanes = math.gcd(LANES, self.run if self.groups > 1 else 1 << max(self.run - 1, 0).bit_length())

    def choose_cells(self) -> tuple[Value, Value]:
        """The log2 of a cell's sides. Small cells bound tightly, but should cost no more than the boxes."""
        pixels, cells = self.images * product(self.extent), self.sizes[0] * CELLS_PER_BOX
        bits = sum((where(pixels > cells * 4**k, 1, 0) for k in range(LARGEST_CELL_BITS)), constant(0))
        return (constant(0), bits * 2) if self.extent[0].known == 1 else (bits, bits)

    def emit(self) -> None:
        body = Block()
        with building(body):
            grid = [(size >> bits) + 2 for size, bits in zip(self.extent, self.cell_bits)]
            self.terms = Buffer.allocate("terms", i64, [self.images * self.groups, *grid])
            self.crowded = Buffer.allocate("crowded", i32, [1])
            if not self.plans:
                self.windows = Buffer.allocate("windows", i32, [self.sizes[0], 2, 2])
            self.take_census()
            with nest("crowded"):
                self.sum_regions()
        emit(simd.FallbackOp.make(body=Region(body)))

    def take_census(self) -> None:
        with nest("census"):
            self.crowded[0] = where(self.is_crowded(), 1, 0)

    def mapping(self, at: dict[int, Value]) -> ValueMap:
        return {self.op.body.block.args[axis]: position.ssa for axis, position in at.items()}

    def compute(self, value: SSAValue, at: dict[int, Value]) -> Value:
        return recompute([value], self.op, self.mapping(at))[0]

    def window(self, r: Value) -> list[Span]:
        """The rows and the columns that a box may touch."""
        tables = [(plan.windows, axis) for plan in self.plans for axis in range(plan.rank)]
        found = []
        for table, axis in tables or [(self.windows, 0), (self.windows, 1)]:
            start, count = (table[r, axis, k].to(INDEX) for k in (0, 1))
            found.append((start, start + count))
        return found

    def find_window(self, r: Value) -> None:
        """Indexed adds have no plan that knows it."""
        assert isinstance(self.add, taps.IndexedAddOp)
        place = self.add.at[2:]

        def widen(at: Sequence[Value], *bounds: Value) -> list[Value]:
            y, x = recompute(place, self.op, self.mapping(dict(enumerate([r, *at]))))
            lows = map(minimum, bounds[:2], (y, where(x < 0, FAR, x)))
            return [*lows, *map(maximum, bounds[2:], (y, x))]

        def widen_by_column(q: Value, *bounds: Value) -> Sequence[Value]:
            return fold_over(self.sizes[1:3], bounds, lambda at, *bounds: widen([*at, q], *bounds))

        empty = list(map(constant, (FAR, FAR, -1, -1)))
        axis_name = LANE if (self.sizes[3].known or 0) > 3 else "each"
        bounds = fori_loop(axis_name, "reduce", self.sizes[3], empty, widen_by_column)
        for axis, size in enumerate(self.extent):
            low, stop = minimum(bounds[axis], size), minimum(bounds[2 + axis] + 1, size)
            self.windows[r, axis, 0] = low
            self.windows[r, axis, 1] = maximum(stop - low, 0)

    def most_terms(self) -> Value:
        """What any box can add to one pixel, from the shapes alone."""
        bins = product([self.sizes[axis] for axis in self.summed])
        stored = all(isinstance(plan, StoredPlan) for plan in self.plans)
        return bins if stored else bins * self.taps_per_bin()

    def taps_per_bin(self) -> int:
        """Those that receive a term, or more than any limit if their number varies."""
        samples = [plan.op.sample for plan in self.plans]
        counts = [known_int(count) for sample in samples for count in sample.counts]
        taps_of_sample = math.prod(len(sample.weights) or 1 for sample in samples)
        if self.add.option("combiner") != "sum":
            return taps_of_sample
        return taps_of_sample * math.prod(MOST_TERMS if n is None else n for n in counts)

    def counted_terms(self, plan: Plan, r: Value, counters: Buffer, stamp: Value) -> Value:
        """The most taps with a weight that a box has on one pixel. Pixels far apart may share a counter.

        A count starts from `stamp`, which is larger than all earlier counts, so nothing needs clearing.
        """
        sides = [COUNTERS] if plan.rank == 1 else [math.isqrt(COUNTERS)] * 2

        def count_bin(bin: Sequence[Value], most: Value) -> Sequence[Value]:
            def count_sample(sample: Sequence[Value], most: Value) -> list[Value]:
                found = plan.taps(r, *bin, *sample)
                for pixel, weight in zip(found.pixels, found.weights):
                    slot = pixel[-1] & (sides[-1] - 1)
                    if plan.rank == 2:
                        slot = slot + (pixel[0] & (sides[0] - 1)) * minimum(self.extent[1], sides[1])
                    adds = found.inside if weight is None else found.inside & weight.differs(0)
                    count = maximum(counters[slot].to(INDEX), stamp) + where(adds, 1, 0)
                    counters[slot] = count
                    most = maximum(most, count)
                return [most]

            return fold_over(plan.counts(r, *bin), [most], count_sample)

        return minimum(fold_over(plan.bins, [stamp], count_bin)[0] - stamp, MOST_TERMS + 1)

    def is_crowded(self) -> Value:
        """Each bound is tighter and costs more: all boxes together; by cell; with each box's taps counted."""
        most = self.most_terms()
        countable = bool(self.plans) and most.known != 1
        size = minimum(
            product(self.extent) if len(self.plans) == 1 else reduce(maximum, self.extent), COUNTERS
        )
        counters = Buffer.allocate("counters", i64, [size]) if countable else None

        def census(attempt: Value) -> list[Value]:
            def terms_of(r: Value) -> Value:
                if not self.plans:
                    self.find_window(r)
                if counters is None:
                    return most

                def counted() -> list[Value]:
                    stamps = [(r * 2 + k) * 2**30 for k in range(len(self.plans))]
                    counts = [self.counted_terms(p, r, counters, s) for p, s in zip(self.plans, stamps)]
                    return [minimum(product(counts), where(most < MOST_TERMS, most, FAR))]

                return branch(attempt > 0, counted, lambda: [most])[0]

            if counters:
                with loop("each", "parallel", size * attempt) as slot:
                    counters[slot] = constant(0)
            return [self.count_cells(terms_of) > MOST_TERMS]

        def tighten(attempt: Value, crowded: Value) -> list[Value]:
            return branch(crowded, lambda: census(attempt), lambda: [constant(False, i1)])

        return fori_loop("attempt", "ordered", 1 + countable, [self.sizes[0] * most > MOST_TERMS], tighten)[0]

    def count_cells(self, terms_of: Callable[[Value], Value]) -> Value:
        """Fill `terms`, by marking the corners of each box and summing the marks. Gives the largest."""
        terms, size = self.terms, product(self.terms.sizes())
        with loop("each", "parallel", size) as cell:
            terms.reshaped([size])[cell] = constant(0)
        with loop("each", "accumulate", self.sizes[0]) as r:
            amount, image, window = terms_of(r), self.compute(self.image, {0: r}), self.window(r)
            amount = where(reduce(Value.__and__, (start < stop for start, stop in window)), amount, 0)
            rows, columns = map(_cells, window, self.cell_bits)
            for y, x, sign in ((0, 0, 1), (0, 1, -1), (1, 0, -1), (1, 1, 1)):
                at = image, rows[y], columns[x]
                terms[at] = terms[at].to(INDEX) + amount * sign

        def sum_row(at: Sequence[Value], most: Value) -> list[Value]:
            def sum_cell(x: Value, left: Value, most: Value) -> list[Value]:
                left = left + terms[*at, x].to(INDEX)
                above = terms[at[0], maximum(at[1] - 1, 0), x].to(INDEX)
                terms[*at, x] = total = left + where(at[1] > 0, above, 0)
                return [left, maximum(most, total)]

            return fori_loop("each", "ordered", terms.size(2), [constant(0), most], sum_cell)[1:]

        return fold_over(terms.sizes()[:2], [constant(0)], sum_row)[0]

    def sum_regions(self) -> None:
        """A task is a region of an image, for a few channels."""
        counts = [self.images, *map(ceil_div, self.extent, self.region)]
        counts += [ceil_div(self.sizes[1], self.lanes), *(self.sizes[axis] for axis in self.disjoint[1:])]
        with loop(Axis("region", "task"), "parallel", product(counts)) as task, when(self.crowded[0] > 0):
            number, *indices = unflatten(task, counts)
            image = Buffer.image([result.ssa for result in self.results], number.ssa)
            region = [
                (k * side, minimum((k + 1) * side, image.size(axis)))
                for axis, k, side in zip((1, 2), indices, self.region)
            ]
            (top, bottom), (left, right) = map(_cells, region, self.cell_bits)

            plane = number * self.groups + (indices[2] * self.lanes // self.run if self.groups > 1 else 0)

            def raise_most(at: Sequence[Value], most: Value) -> list[Value]:
                return [maximum(most, self.terms[plane, top + at[0], left + at[1]].to(INDEX))]

            with when(fold_over([bottom - top, right - left], [constant(0)], raise_most)[0] > MOST_TERMS):
                self.sum_region(number, image, region, dict(zip(self.disjoint, indices[2:])))

    def sum_region(self, number: Value, image: Buffer, region: Sequence[Span], at: dict[int, Value]) -> None:
        sums = Buffer.allocate("sums", f64, [*map(minimum, self.extent, self.region), self.lanes])
        (top, bottom), (left, right) = region
        first = at[1] * self.lanes
        with (
            loop("row", "parallel", bottom - top) as y,
            loop("column", "parallel", right - left) as x,
            loop(LANE, "parallel", self.lanes) as lane,
        ):
            sums[y, x, lane] = constant(0, f64)
        with loop("box", "accumulate", self.sizes[0]) as r, ExitStack() as inside:
            meets = self.meets(r, region)
            in_image = self.compute(self.image, {0: r}).equals(number)
            inside.enter_context(when(reduce(Value.__and__, meets, in_image)))
            bin = {k: inside.enter_context(loop("each", "accumulate", self.sizes[k])) for k in self.summed}
            lane = inside.enter_context(loop(LANE, "parallel", self.lanes))
            # Lanes past the last channel repeat it, so that vectors need no mask.
            channel = minimum(first + lane, self.sizes[1] - 1)
            group = quotients(self.op.body.block.args[1], at[1], self.lanes)
            self.add_bin(self.mapping({**at, **bin, 0: r, 1: channel}) | group, image, region, sums, lane)
        with loop("channel", "parallel", minimum(self.sizes[1] - first, self.lanes)) as lane:
            channel = self.compute(self.channel, {**at, 1: first + lane})
            with loop("row", "parallel", bottom - top) as y, loop("column", "parallel", right - left) as x:
                image[channel, top + y, left + x] = sums[y, x, lane]

    def meets(self, r: Value, region: Sequence[Span]) -> list[Value]:
        """Conditions that hold if a box taps the region."""
        return [maximum(a[0], b[0]) < minimum(a[1], b[1]) for a, b in zip(self.window(r), region)]

    def add_bin(
        self, mapping: ValueMap, image: Buffer, region: Sequence[Span], sums: Buffer, lane: Value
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
            if isinstance(copy, taps.IndexedAddOp):
                add(list(map(Value, copy.at[2:])), None, value)
            else:
                argmax = None if copy.argmax is None else Value(copy.argmax)
                MatrixRow(copy, self.plans).distribute(value, argmax, width, add)

    @contextmanager
    def add_at(self, mapping: ValueMap) -> Iterator[taps.ScatterOp | taps.IndexedAddOp]:
        """A copy of the add for one bin. It is never inserted, since only its operands are wanted."""
        recompute(self.add.operands, self.op, mapping)
        operands = [mapping.get(operand, operand) for operand in self.add.operands]
        copy = self.add.create(operands=operands, attributes=self.add.attributes)
        yield copy
        copy.drop_all_references()


def _cells(span: Span, bits: Value) -> Span:
    return span[0] >> bits, ((span[1] - 1) >> bits) + 1
