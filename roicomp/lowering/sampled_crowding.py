"""Finding the crowded pixels of a gradient whose bins are too many, or too scattered, to bound by windows.

Counting every tap would cost as much as the scatter. So one bin in each run of STRIDE is counted, at a place
in the run that follows no pattern of the bins. A pixel with MOST_TERMS terms expects 125 counts.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import i1, i32

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import (
    Value,
    branch,
    ceil_div,
    constant,
    flatten,
    loop,
    maximum,
    minimum,
    product,
    unflatten,
    where,
)
from roicomp.lowering.crowding import MOST_TERMS, Crowding, Span, fold_over

STRIDE = 128
TERMS_PER_COUNT = 2 * STRIDE
"""The margin covers five standard deviations of the count."""
GOLDEN = 0x9E3779B9
"""2^32 over the golden ratio. Its multiples spread evenly, in any arithmetic progression."""
COUNTERS_PER_BIN = 64


class SampledCrowding(Crowding):
    def choose_cells(self) -> tuple[Value, Value]:
        """A cell is a whole region."""
        rows, columns = (constant(side.bit_length() - 1) for side in self.region)
        return rows, columns

    def meets(self, r: Value, region: Sequence[Span]) -> list[Value]:
        return []

    def is_crowded(self) -> Value:
        boxes = constant(1) if 0 in self.op.disjoint_axes() else self.sizes[0]
        bins = [self.sizes[axis] for axis in (0, *self.summed)]
        probes = ceil_div(product(bins), STRIDE)
        # Where pixels outnumber the counted taps, several share a counter. That can only raise a count.
        size = minimum(
            self.images * product(self.extent), probes * min(self.taps_per_bin(), COUNTERS_PER_BIN)
        )
        counters, cells = Buffer.allocate("counters", i32, [size]), product(self.terms.sizes())

        def census() -> list[Value]:
            terms = self.terms.reshaped([cells])
            with loop("each", "parallel", cells) as cell:
                terms[cell] = constant(0)
            with loop("group", "accumulate", self.groups) as group:
                with loop("each", "parallel", size) as slot:
                    counters[slot] = constant(0)
                with loop("probe", "accumulate", probes) as probe:
                    bin = minimum(
                        probe * STRIDE + (((probe * GOLDEN) >> 25) & (STRIDE - 1)), product(bins) - 1
                    )
                    at = dict(zip((0, *self.summed), unflatten(bin, bins)))
                    self.count_bin({**at, 1: group * self.run}, group, counters)
            (most,) = fold_over([cells], [constant(0)], lambda at, most: [maximum(most, terms[at].to(INDEX))])
            return [most > MOST_TERMS]

        return branch(boxes * self.most_terms() > MOST_TERMS, census, lambda: [constant(False, i1)])[0]

    def count_bin(self, at: dict[int, Value], group: Value, counters: Buffer) -> None:
        image = self.compute(self.image, at)

        def count(pixel: Sequence[Value], weight: Value | None, amount: Value) -> None:
            adds = amount.differs(0) if weight is None else amount.differs(0) & weight.differs(0)
            slot = flatten([image, *pixel], [self.images, *self.extent]) % counters.size(0)
            counters[slot] = total = counters[slot].to(INDEX) + where(adds, 1, 0)
            cell = image * self.groups + group, *(k >> bits for k, bits in zip(pixel, self.cell_bits))
            self.terms[cell] = maximum(self.terms[cell].to(INDEX), total * TERMS_PER_COUNT)

        self.visit_taps(self.mapping(at), self.extent[1], count, constant(1, self.add.value.type))
