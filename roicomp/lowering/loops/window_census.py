"""The census of a gradient whose boxes each touch a known window of pixels.

Each box adds a bound on its terms to every cell of its window, so the census need not visit each tap.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from xdsl.dialects.builtin import i32, i64

from roicomp.ir.buffers import Buffer, nest
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import (
    Value,
    ceil_div,
    constant,
    fori_loop,
    loop,
    maximum,
    minimum,
    nested_fori,
    product,
    when,
    where,
)
from roicomp.ir.roles import Axis
from roicomp.lowering.loops.crowding import EACH, MOST_TERMS, Census, Interval, cells_of
from roicomp.lowering.loops.plans import FAR, Plan

CELLS_PER_BOX, LARGEST_CELL_BITS = 8, 4
BOXES_IN_TASK, COUNTERS = 128, 2**16


class WindowCensus(Census):
    def choose_cells(self) -> Sequence[Value]:
        """Small cells give a tight bound, but visiting them should cost no more than visiting the boxes."""
        pixels, cells = self.images * product(self.extent), self.sizes[0] * CELLS_PER_BOX
        bits = sum((where(pixels > cells * 4**k, 1, 0) for k in range(LARGEST_CELL_BITS)), constant(0))
        return (constant(0), bits * 2) if self.extent[0].known == 1 else (bits, bits)

    def take_census(self) -> None:
        """Tries three bounds, each tighter and dearer than the last, until one shows that nothing is crowded.

        The first sums `most_terms` over all boxes, the second over those of each cell, and the third counts
        each box's taps in its place.
        """
        with nest("census"):
            self.crowded[0] = where(self.may_be_crowded(), 1, 0)
            self.tighten(self.terms_of)
        if self.repays_counting():
            counts = self.count_boxes()
            with nest("recount"):
                self.tighten(lambda r: counts[r].to(INDEX))

    def may_be_crowded(self) -> Value:
        return self.sizes[0] * self.most_terms() > MOST_TERMS

    def terms_of(self, r: Value) -> Value:
        """A cheap bound on what one box adds to a pixel."""
        return self.most_terms()

    def repays_counting(self) -> bool:
        return self.most_terms().known != 1

    def tighten(self, terms_of: Callable[[Value], Value]) -> None:
        with when(self.crowded[0] > 0):
            self.crowded[0] = where(self.count_cells(terms_of) > MOST_TERMS, 1, 0)

    def meets(self, r: Value, region: Sequence[Interval]) -> list[Value]:
        return [maximum(a[0], b[0]) < minimum(a[1], b[1]) for a, b in zip(self.window(r), region)]

    def window(self, r: Value) -> list[Interval]:
        """The rows and the columns that a box may touch."""
        tables = [(plan.windows, axis) for plan in self.plans for axis in range(plan.rank)]
        found = []
        for table, axis in tables:
            start, count = (table[r, axis, k].to(INDEX) for k in (0, 1))
            found.append((start, start + count))
        return found

    def count_boxes(self) -> Buffer:
        """Each box's terms. Threads share this, since it may take as long as the gradient of few channels."""
        boxes, most = self.sizes[0], self.most_terms()
        counts = Buffer.allocate("counts", i32, [boxes])
        size = minimum(
            product(self.extent) if len(self.plans) == 1 else reduce(maximum, self.extent), COUNTERS
        )
        tasks = where(self.may_be_crowded(), ceil_div(boxes, BOXES_IN_TASK), 0)
        with nest("count"), loop(Axis("boxes", "task"), "parallel", tasks) as task, when(self.crowded[0] > 0):
            counters, first = Buffer.allocate("counters", i64, [size]), task * BOXES_IN_TASK
            with loop("each", "parallel", size) as slot:
                counters[slot] = constant(0)
            with loop("box", "ordered", minimum(boxes - first, BOXES_IN_TASK)) as k:
                stamps = [(k * 2 + axis) * 2**30 for axis in range(len(self.plans))]
                each = [self.counted_terms(p, first + k, counters, s) for p, s in zip(self.plans, stamps)]
                counts[first + k] = minimum(product(each), where(most < MOST_TERMS, most, FAR))
        return counts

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

            return nested_fori(EACH, "ordered", plan.counts(r, *bin), [most], count_sample)

        return minimum(nested_fori(EACH, "ordered", plan.bins, [stamp], count_bin)[0] - stamp, MOST_TERMS + 1)

    def count_cells(self, terms_of: Callable[[Value], Value]) -> Value:
        """Fill `terms` as a summed-area table of marks at each box's corners. Gives its largest entry."""
        terms, size = self.terms, product(self.terms.sizes())
        with loop("each", "parallel", size) as cell:
            terms.reshaped([size])[cell] = constant(0)
        with loop("each", "accumulate", self.sizes[0]) as r:
            amount, image, window = terms_of(r), self.image_of(r), self.window(r)
            amount = where(reduce(Value.__and__, (start < stop for start, stop in window)), amount, 0)
            rows, columns = map(cells_of, window, self.cell_bits)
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

        return nested_fori(EACH, "ordered", terms.sizes()[:2], [constant(0)], sum_row)[0]


class ArgmaxCensus(WindowCensus):
    """For an indexed add, which is too quick to repay a plan. A box's bins are taken to share it equally."""

    def meets(self, r: Value, region: Sequence[Interval]) -> list[Value]:
        return []

    def window(self, r: Value) -> list[Interval]:
        def pixels(plan: Plan, p: Value) -> Interval:
            # A plan that a gather shares is stored, and then an empty bin has no first tap.
            (first,) = plan.computed_taps(r, p, constant(0)).pixels[0]
            return first, first + plan.live_and_counts(r, p)[1]

        return [(pixels(plan, constant(0))[0], pixels(plan, plan.bins[0] - 1)[1]) for plan in self.plans]

    def terms_of(self, r: Value) -> Value:
        """Along each axis, the bins that lie within one pixel, and one more that they overlap."""
        axes = zip(self.sizes[2:], self.window(r))
        return product([ceil_div(bins, maximum(stop - start, 1)) + 1 for bins, (start, stop) in axes])

    def repays_counting(self) -> bool:
        return False
