"""Which boxes and bins tap a pixel: the index that lets a gradient gather instead of scatter."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from xdsl.dialects.builtin import i32, i64

from roicomp.gpu.lowering.bit_sets import WORD, bit_set, each_member, shifted
from roicomp.ir.buffers import Buffer, nest
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import (
    Step,
    Value,
    ceil_div,
    choose,
    constant,
    fori_loop,
    loop,
    maximum,
    minimum,
    nested_fori,
    nested_loops,
    where,
)
from roicomp.ir.roles import PLAN_BIN, PLAN_BOX
from roicomp.lowering.loops.plans import FAR, Plan

STRIP_SIDES = (1, 4, 8)
"""The images, rows and columns in a strip. The 32 pixels where three strips cross share a list of boxes."""

MOST_STRIPS = 256
"""Along one axis. Further strips wrap round, so that a box takes at most 96 bytes of masks on any map."""


class Footprints:
    """Two nests build it. Places and sizes are (image, row, column), and intervals include both ends.

    `reach` gives the interval that each row and column of bins taps, and `windows` that of each box.
    `masks` gives, for each strip, the set of boxes whose windows touch it.
    """

    def __init__(self, plans: Sequence[Plan], image_of: Callable[[Value], Value], sizes: Sequence[Value]):
        self.plans, self.boxes = plans, plans[0].boxes
        self.bins = [count for plan in plans for count in plan.bins]
        self.reach = [Buffer.allocate("reach", i32, [self.boxes, count, 2]) for count in self.bins]
        self.windows = Buffer.allocate("windows", i32, [self.boxes, 3, 2])
        with nest("reach", "reach"), loop(PLAN_BOX, "parallel", self.boxes) as r:
            self.fill_reach(r, image_of(r))
        strips = [minimum(ceil_div(size, side), MOST_STRIPS) for size, side in zip(sizes, STRIP_SIDES)]
        self.first_strips = [constant(0), strips[0], strips[0] + strips[1]]
        self.masks = Buffer.allocate("masks", i64, [sum(strips, constant(0)), ceil_div(self.boxes, WORD)])
        with nest("masks", "box_sets"):
            self.fill_masks()

    def bin_reach(self, r: Value, axis: int, bin: Value) -> list[Value]:
        """The first and last pixel that a row or column of bins taps."""
        plan = self.plans[axis % len(self.plans)]

        def widen(bounds: Sequence[Value], *bin: Value) -> list[Value]:
            def widen_by_sample(sample: Sequence[Value], *bounds: Value) -> list[Value]:
                found = plan.computed_taps(r, *bin, *sample)
                pixels = [pixel[axis % plan.rank] for pixel in found.pixels]
                wider = reduce(minimum, pixels, bounds[0]), reduce(maximum, pixels, bounds[1])
                return [where(found.inside, new, old) for new, old in zip(wider, bounds)]

            return nested_fori(("b_u", "b_u"), "ordered", plan.counts(r, *bin), bounds, widen_by_sample)

        def along_line(other: Value, *bounds: Value) -> list[Value]:
            return widen(bounds, *((other, bin) if axis else (bin, other)))

        if plan.rank == 1:
            return widen(_empty(), bin)
        return fori_loop("b_p", "ordered", self.bins[1 - axis], _empty(), along_line)

    def fill_reach(self, r: Value, image: Value) -> None:
        def window(reach: Buffer) -> list[Value]:
            def widen(bin: Value, low: Value, high: Value) -> list[Value]:
                return [minimum(low, reach[r, bin, 0].to(INDEX)), maximum(high, reach[r, bin, 1].to(INDEX))]

            return fori_loop("b_w", "ordered", reach.size(1), _empty(), widen)

        for axis, reach in enumerate(self.reach):
            with loop(PLAN_BIN, "parallel", self.bins[axis]) as bin:
                reach[r, bin, 0], reach[r, bin, 1] = self.bin_reach(r, axis, bin)
        lows, highs = zip((image, image), *map(window, self.reach))
        with loop("axis", "parallel", 3) as k:
            self.windows[r, k, 0], self.windows[r, k, 1] = choose(k, lows), choose(k, highs)

    def fill_masks(self) -> None:
        def touches(r: Value) -> Value:
            start, end = (self.windows[r, axis, k].to(INDEX) for k in (0, 1))
            low, high = shifted(start, shift), shifted(end, shift)
            return (start <= end) & (((strip - first - low) & (MOST_STRIPS - 1)) <= high - low)

        with nested_loops(("word", "strip"), "parallel", self.masks.sizes()[::-1]) as (word, strip):
            axis, first, shift = constant(0), constant(0), constant(0)
            for k, (start, side) in enumerate(zip(self.first_strips, STRIP_SIDES)):
                own = (k, start, side.bit_length() - 1)
                axis, first, shift = (where(strip >= start, *pair) for pair in zip(own, (axis, first, shift)))
            self.masks[strip, word] = bit_set(word, self.boxes, touches)

    def over_boxes(self, place: Sequence[Value], initial: Sequence[Value], step: Step) -> list[Value]:
        """Carry values through the boxes near a pixel, in their order: `step(box, *carried)`."""
        strips = [
            first + (position // side & (MOST_STRIPS - 1))
            for first, position, side in zip(self.first_strips, place, STRIP_SIDES)
        ]

        def over_word(word: Value, *carried: Value) -> list[Value]:
            mask = reduce(operator.and_, (self.masks[strip, word].to(INDEX) for strip in strips))
            return each_member("r", "ordered", word, mask, carried, step)

        return fori_loop("word", "ordered", self.masks.size(1), initial, over_word)

    def is_in_image(self, r: Value, image: Value) -> Value:
        return self.windows[r, 0, 0].equals(image.to(i32))

    def reaches(self, r: Value, axis: int, bin: Value, pixel: Value) -> Value:
        reach, position = self.reach[axis], pixel.to(i32)
        return (reach[r, bin, 0] <= position) & (position <= reach[r, bin, 1])

    def bins_at(self, r: Value, axis: int, pixel: Value) -> tuple[Value, Value]:
        """The first row or column of bins that may tap a pixel, and how many there are up to the last."""

        def widen(bin: Value, first: Value, last: Value) -> list[Value]:
            here = self.reaches(r, axis, bin, pixel)
            return [where(here & (last < 0), bin.to(i32), first), where(here, bin.to(i32), last)]

        first, last = fori_loop(
            "scan", "ordered", self.bins[axis], [constant(0, i32), constant(-1, i32)], widen
        )
        return first.to(INDEX), (last - first + 1).to(INDEX)


def _empty() -> list[Value]:
    return [constant(FAR), constant(-1)]
