"""Plans for a GPU, where scratch has a fixed size and one thread must not build a whole box's plan."""

from xdsl.dialects.builtin import i1, i32

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, branch, choose, constant, fori_loop, loop, maximum, where
from roicomp.ir.roles import PLAN_BIN
from roicomp.lowering.loops.plans import SHORT, StoredPlan, Taps, unbounded
from roicomp_dialects import taps


class BinLists(StoredPlan):
    """Along one axis, a list of merged taps for each bin. A box's lists hold about `room` taps in all.

    Bins are independent, so a thread can build each. If a bin's taps do not fit, its entry in `lengths` is
    minus their number before merging, and they are computed where they are used.
    """

    def __init__(self, op: taps.PlanOp, room: int):
        super().__init__(op)
        samples = self.samples
        self.slots = max(room // (self.count.known or 1), SHORT, self.width)
        self.is_bounded = samples is not None and samples * self.width <= self.slots
        if self.is_bounded:
            self.slots = (samples or 0) * self.width
        # `append` looks back past a list's start. An odd stride keeps the bins on different memory banks.
        self.stride = (self.slots + self.width) | 1
        self.lengths = Buffer.allocate("lengths", i32, [self.boxes, self.count])
        self.allocate_taps(self.count * self.stride)

    def start(self, p: Value) -> Value:
        return p * self.stride + self.width

    def build(self, r: Value) -> None:
        def add_sample(u: Value, end: Value, fits: Value) -> list[Value]:
            found = self.computed_taps(r, p, u)
            has_room = constant(True, i1) if self.is_bounded else end + self.width <= start + self.slots
            (end,) = branch(
                found.inside & has_room,
                lambda: [self.append(r, start, end, found)],
                lambda: [end],
            )
            return [end, fits & (has_room | ~found.inside)]

        with loop(PLAN_BIN, "parallel", self.count) as p:
            start, (_, samples) = self.start(p), self.live_and_counts(r, p)
            end, fits = fori_loop("b_u", "ordered", samples, [start, constant(True, i1)], add_sample)
            self.lengths[r, p] = where(fits, end - start, -samples * self.width)

    def counts(self, r: Value, *bin: Value) -> list[Value]:
        length = self.lengths[r, *bin].to(INDEX)
        return [length if self.is_bounded else unbounded(maximum(length, -length))]

    def taps(self, r: Value, *bin_and_sample: Value) -> Taps:
        p, k = bin_and_sample

        def listed(k: Value = k) -> list[Value]:
            slot = self.start(p) + k
            return [self.pixels[r, slot].to(INDEX), *([self.weights[r, slot]] if self.weights else [])]

        def computed() -> list[Value]:
            found, tap = self.computed_taps(r, p, k // self.width), k % self.width
            # A sample that is not inside repeats the bin's first pixel, so that no other NaN reaches the bin.
            pixel = where(found.inside, choose(tap, [y for (y,) in found.pixels]), listed(constant(0))[0])
            weights = [weight for weight in found.weights if weight is not None]
            return [pixel, *([where(found.inside, choose(tap, weights), 0)] if weights else [])]

        pixel, *weight = listed() if self.is_bounded else branch(self.lengths[r, p] >= 0, listed, computed)
        return Taps([[pixel]], [*weight] or [None], constant(True, i1))
