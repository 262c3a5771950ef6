"""The census of a gradient whose bins are too many, or too scattered, to bound by windows.

Every tap is counted, once for all the channels that share it. The taps of a run of bins or samples are worked
out in vectors, which leaves one scalar increment for each.
"""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects.builtin import i32, i64

from roicomp.ir.buffers import Buffer, nest
from roicomp.ir.builder import INDEX, known_int
from roicomp.ir.dsl import (
    Value,
    branch,
    ceil_div,
    constant,
    fori_loop,
    loop,
    maximum,
    minimum,
    nested_loops,
    product,
    when,
    where,
)
from roicomp.ir.roles import BIN_ROW, Axis
from roicomp.lowering.loops.accumulation import Position
from roicomp.lowering.loops.crowding import EACH, LANE, MOST_TERMS, Census
from roicomp.lowering.loops.matrix_row import MatrixRow
from roicomp.lowering.loops.plans import StoredPlan
from roicomp_dialects.taps import ScatterOp

COUNTERS = 2**14
"""Pixels this far apart share a counter, which can only raise a count."""
RUN = 64
"""The bins or samples whose taps are worked out together."""
FEW_SAMPLES = 3
"""With no more than these in a bin, vectors run along the bins instead."""


class TapCensus(Census):
    def choose_cells(self) -> Sequence[Value]:
        """A cell is a whole region."""
        return [constant(side.bit_length() - 1) for side in self.region]

    def is_crowded(self) -> Value:
        """Whether the shapes allow it. The counts in `terms` decide for each region."""
        boxes = constant(1) if 0 in self.op.disjoint_axes() else self.sizes[0]
        return boxes * self.most_terms() > MOST_TERMS

    def take_census(self) -> None:
        """A task counts for one plane, which is one group of one image."""
        with nest("census"):
            self.crowded[0] = where(self.is_crowded(), 1, 0)
        planes = where(self.is_crowded(), self.images * self.groups, 0)
        with nest("count"), loop(Axis("plane", "task"), "parallel", planes) as plane:
            counters = Buffer.allocate("counters", i64, [COUNTERS + RUN])
            used = minimum(product(self.extent), COUNTERS)
            with loop(LANE, "parallel", used) as slot:
                counters[slot] = constant(0)
            with (
                loop("box", "accumulate", self.sizes[0]) as r,
                when(self.image_of(r).equals(plane // self.groups)),
            ):
                self.count_box({0: r, 1: plane % self.groups * self.run}, counters)
            (most,) = fori_loop(
                LANE, "reduce", used, [constant(0)], lambda k, most: [maximum(most, counters[k].to(INDEX))]
            )
            self.fill_cells(plane, counters, most)

    def slot(self, pixel: Sequence[Value]) -> Value:
        return (pixel[0].to(i32) * self.extent[1].to(i32) + pixel[1].to(i32)) & (COUNTERS - 1)

    def count_box(self, at: Position, counters: Buffer) -> None:
        counts = [known_int(count) for plan in self.plans for count in plan.op.sample.counts]
        if None not in counts and not any(isinstance(plan, StoredPlan) for plan in self.plans):
            sizes = [*self.sizes[2:], *(constant(n or 0) for n in counts)]
            along = partial(self.count_in_runs, at, counters, sizes)
            if (counts[-1] or 0) > FEW_SAMPLES:
                along(3)
            else:  # a list of points often comes as a single column
                branch(sizes[1].equals(1), partial(along, 0), partial(along, 1))
            return

        def count(pixel: Sequence[Value], weight: Value | None, amount: Value) -> None:
            adds = amount.differs(0) if weight is None else amount.differs(0) & weight.differs(0)
            slot = self.slot(pixel).to(INDEX)
            counters[slot] = counters[slot].to(INDEX) + where(adds, 1, 0)

        with nested_loops(EACH, "accumulate", self.sizes[2:]) as (p, q):
            one = constant(1, self.add.value.type)
            self.visit_taps(self.mapping({**at, 2: p, 3: q}), self.extent[1], count, one)

    def count_in_runs(
        self, at: Position, counters: Buffer, sizes: Sequence[Value], along: int
    ) -> list[Value]:
        """For a box whose bins and samples, (p, q, i, j), have these sizes. Vectors run `along` one."""
        others = [axis for axis in range(4) if axis != along]
        width = product([constant(len(plan.op.sample.pixels) // plan.rank) for plan in self.plans])
        slots = Buffer.allocate("slots", i32, [width, RUN])
        # Along samples, the next bin's operands lie too far off for the hardware to fetch ahead.
        names = [BIN_ROW if along == 3 else "each", "each", "each", "run"]
        counts = [*(sizes[axis] for axis in others), ceil_div(sizes[along], RUN)]
        with nested_loops(names, "accumulate", counts) as (*outer, run):
            place, first = dict(zip(others, outer)), run * RUN
            length = minimum(sizes[along] - first, RUN)
            with loop(LANE, "parallel", length) as lane:
                p, q, i, j = ({**place, along: first + lane}[axis] for axis in range(4))
                with self.add_at(self.mapping({**at, 2: p, 3: q})) as add:
                    assert isinstance(add, ScatterOp)
                    taps = MatrixRow(add, self.plans).sample(i, j)
                for k, (pixel, weight) in enumerate(zip(taps.pixels, taps.weights)):
                    adds = taps.inside if weight is None else taps.inside & weight.differs(0)
                    # A tap that adds nothing goes to a spare counter, which nothing reads.
                    slots[k, lane] = where(adds, self.slot(pixel), (COUNTERS + lane).to(i32))
            with loop("each", "accumulate", length) as each:
                for k in range(len(taps.pixels)):
                    slot = slots[k, each].to(INDEX)
                    counters[slot] = counters[slot].to(INDEX) + 1
        return []

    def fill_cells(self, plane: Value, counters: Buffer, most: Value) -> None:
        """Give each cell its largest count, or 0 if no pixel at all is crowded."""
        with nested_loops(("row", "column"), "parallel", self.terms.sizes()[1:]) as (y, x):
            self.terms[plane, y, x] = constant(0)
        with when(most > MOST_TERMS), nested_loops(("row", "column"), "accumulate", self.extent) as (y, x):
            cell = plane, y >> self.cell_bits[0], x >> self.cell_bits[1]
            self.terms[cell] = maximum(self.terms[cell], counters[self.slot((y, x)).to(INDEX)])
