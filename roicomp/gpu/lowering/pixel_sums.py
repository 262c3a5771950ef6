"""A scatter rewritten as a gather: each pixel sums the bins that tap it, so a thread can own a pixel.

    for r, c, p, q: map[c, y, x] += weight * g  ->  for n, c, y, x: map[c, y, x] = sum over the r, p, q there

It needs no atomics, adds in the order of the boxes, and writes each pixel once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce

from xdsl.dialects.builtin import i1, i32

from roicomp.gpu.lowering.footprints import Footprints
from roicomp.ir.buffers import Buffer, nest
from roicomp.ir.dsl import (
    Value,
    arithmetic_type,
    branch,
    constant,
    fori_loop,
    muladd,
    nested_loops,
    unflatten,
    when,
    where,
)
from roicomp.ir.roles import CHANNEL, IMAGE, axes_of
from roicomp.lowering.loops.accumulation import Accumulation
from roicomp.lowering.loops.matrix_row import MatrixRow, argmax_of
from roicomp.lowering.loops.plans import InlinePlan, Taps
from roicomp.lowering.to_loops import sampling_facts
from roicomp_dialects import taps

BLOCK_TERMS = 2048
"""A pixel's running sum is moved to its total after this many terms, so that its error stays bounded."""

Share = list[Value]
"""Whether a bin taps a pixel at all, and with what weight. A bin that does not must not pass on a NaN."""


class PixelSums(Accumulation):
    def __init__(self, op: taps.AccumulateOp, scatter: taps.ScatterOp, results: Sequence[Buffer]):
        super().__init__(op, scatter, [InlinePlan(plan.owner) for plan in scatter.plans], results)  # type: ignore[arg-type]
        self.facts = sampling_facts(scatter, self.plans)
        self.zero = constant(0, arithmetic_type(results[0].element))
        self.has_lone_taps = all(len(plan.op.sample.pixels) == plan.rank for plan in self.plans)

    def emit(self) -> None:
        self.argmaxes = self.find_argmaxes() if self.facts.searches else None
        self.footprints = Footprints(self.plans, self.image_of, (self.images, *self.extent))
        sizes = self.images, self.results[0].size(1), *self.extent
        with (
            nest(self.op.option("label"), "scatter", self.facts),
            nested_loops((IMAGE, CHANNEL, "y", "x"), "parallel", sizes) as (n, c, y, x),
        ):
            target = self.result_image(n)
            # A pyramid's smaller levels end early.
            with when((y < target.size(1)) & (x < target.size(2))) if self.results[1:] else nullcontext():
                target[c, y, x] = self.sum_at(n, c, (y, x), target.size(2))

    @contextmanager
    def row_at(self, at: Sequence[Value]) -> Iterator[MatrixRow]:
        """The matrix's row for one bin of one channel."""
        with self.add_at(self.mapping(dict(enumerate(at)))) as scatter:
            assert isinstance(scatter, taps.ScatterOp)
            yield MatrixRow(scatter, self.plans)

    def name(self, row: MatrixRow, width: Value, i: Value, j: Value, k: int, candidate: Taps) -> Value:
        """What identifies a candidate for a maximum: its pixel if it has just one, or else its number."""
        if self.has_lone_taps:
            return where(candidate.inside, candidate.pixels[0][0] * width + candidate.pixels[0][1], -1)
        return (i * row.counts[1] + j) * len(row.candidates(i, j)) + k

    def find_argmaxes(self) -> Buffer:
        """A maximum searches its whole bin. Do that once, not for each pixel in it."""
        argmaxes = Buffer.allocate("winners", i32, self.sizes)
        with (
            nest("winners", "gather", self.facts),
            nested_loops(axes_of(self.op), "parallel", self.sizes) as at,
            self.row_at(at) as row,
        ):
            argmaxes[at] = row.argmax(lambda *candidate: self.name(row, row.image.size(2), *candidate))[1]
        return argmaxes

    def sum_at(self, image: Value, channel: Value, pixel: Sequence[Value], width: Value) -> Value:
        fixed = dict(zip(self.channel_axes, unflatten(channel, [self.sizes[k] for k in self.channel_axes])))

        def bins(r: Value, axis: int) -> tuple[Value, Value]:
            if (own := fixed.get(2 + axis)) is None:
                return self.footprints.bins_at(r, axis, pixel[axis])
            return own, where(self.footprints.reaches(r, axis, own, pixel[axis]), 1, 0)

        def add_box(r: Value, *state: Value) -> list[Value]:
            (top, rows), (left, columns) = bins(r, 0), bins(r, 1)

            def add_row(p: Value, total: Value, part: Value, terms: Value) -> list[Value]:
                def add_bin(q: Value, part: Value) -> list[Value]:
                    return [self.add_term(part, (r, fixed[1], top + p, left + q), pixel, width)]

                (part,), terms = fori_loop("q", "ordered", columns, [part], add_bin), terms + columns.to(i32)
                return branch(terms < BLOCK_TERMS, lambda: [total, part, terms], lambda: _carry(total, part))

            counted = self.footprints.is_in_image(r, image) & (columns > 0)
            return fori_loop("p", "ordered", where(counted, rows, 0), state, add_row)

        initial = [self.zero, self.zero, constant(0, i32)]
        total, part, _ = self.footprints.over_boxes((image, *pixel), initial, add_box)
        return total + part

    def add_term(self, part: Value, at: Sequence[Value], pixel: Sequence[Value], width: Value) -> Value:
        with self.row_at(at) as row:
            assert isinstance(row.op, taps.ScatterOp)
            saved = argmax_of(row.op)
            argmax = self.argmaxes[at] if self.argmaxes else saved
            if argmax is not None and not any(plan.op.sample.weights for plan in self.plans):
                return part + where(
                    argmax.equals((pixel[0] * width + pixel[1]).to(i32)), Value(row.op.value), 0
                )
            if argmax is None and len(self.plans) == 2:
                (down, wy), (across, wx) = (self.axis_share(row, axis, pixel[axis]) for axis in (0, 1))
                tapped, weight = down & across, wy * wx
            else:
                tapped, weight = self.bin_share(row, pixel, argmax, width)
            return where(tapped, muladd(weight, Value(row.op.value), part), part)

    def over_taps(self, axis: str, count: Value, share: Callable[[Value], Share]) -> Share:
        def add(k: Value, tapped: Value, weight: Value) -> Share:
            here, more = share(k)
            return [tapped | here, weight + more]

        return fori_loop(axis, "ordered", count, [constant(False, i1), self.zero], add)

    def sample_share(self, sample: Taps, pixel: Sequence[Value], counts: Value) -> Share:
        tapped, total = constant(False, i1), self.zero
        for place, weight in zip(sample.pixels, sample.weights):
            here = reduce(Value.__and__, map(Value.equals, place, pixel), counts & sample.inside)
            tapped = tapped | here
            total = total + where(here, 1 if weight is None else weight, self.zero)
        return [tapped, total]

    def axis_share(self, row: MatrixRow, axis: int, position: Value) -> Share:
        def share(k: Value) -> Share:
            return self.sample_share(self.plans[axis].taps(row.r, *row.bins[axis], k), [position], always)

        always = constant(True, i1)
        return self.over_taps("ij"[axis], row.counts[axis], share)

    def bin_share(self, row: MatrixRow, pixel: Sequence[Value], argmax: Value | None, width: Value) -> Share:
        def share(i: Value, j: Value) -> Share:
            tapped, total = constant(False, i1), self.zero
            for k, candidate in enumerate(row.candidates(i, j)):
                name = self.name(row, width, i, j, k, candidate).to(i32)
                here, weight = self.sample_share(
                    candidate, pixel, constant(True, i1) if argmax is None else argmax.equals(name)
                )
                tapped, total = tapped | here, total + weight
            return [tapped, total]

        return self.over_taps(
            "i", row.counts[0], lambda i: self.over_taps("j", row.counts[1], lambda j: share(i, j))
        )


def _carry(total: Value, part: Value) -> list[Value]:
    """Add the part to the total. What that rounds away starts the next part, as in Kahan's sum."""
    new = total + part
    return [new, where(abs(new) < math.inf, part - (new - total), 0), constant(0, i32)]
