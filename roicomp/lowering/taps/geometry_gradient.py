"""The gradient for an op's boxes and operands, in one reverse pass over its samples.

    for each sample:  dot[tap] = sum over c of cotangent[c] * map[c, pixel of tap]
                      gradient[direction] += sum over taps of dot[tap] * d weight[tap] / d direction

The maps are read once, however many directions there are. Dual numbers give the weights' derivatives.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, product

from roicomp.errors import IRError
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import emit
from roicomp.ir.dsl import (
    Value,
    choose,
    constant,
    fori_loop,
    loop,
    maximum,
    muladd,
    nested_sum,
    unwrap,
    where,
)
from roicomp.ir.dual import slope_of
from roicomp.ir.roles import BIN_COLUMN, BIN_ROW, BOX, CHANNEL, GROUP, TAP_COLUMN, TAP_ROW
from roicomp.ir.tensors import Tensor, fill_many, generate
from roicomp.lowering.geometry import POSITION_AXES, Direction, Points
from roicomp.lowering.taps.sampler import Placed, Sampler
from roicomp_dialects import taps

LOOPS = {"G": GROUP, "P": BIN_ROW, "Q": BIN_COLUMN, "I": TAP_ROW, "S": TAP_COLUMN}
"""The loop over each axis but K. I counts a bin's rows of samples."""

Position = Mapping[str, Value]


@dataclass(frozen=True)
class Wanted:
    """An operand whose gradient is wanted."""

    name: str
    tensor: Tensor
    axes: tuple[str | int, ...]

    def directions(self) -> list[Direction]:
        sizes = [size.known for size, axis in zip(self.tensor.sizes, self.axes) if axis not in POSITION_AXES]
        if None in sizes:
            raise IRError(f"a gradient for {self.name} needs fixed sizes on axes other than K, G, P, Q and S")
        return [(self.name, at) for at in product(*(range(size or 0) for size in sizes))]

    def place(self, position: Position, direction: Direction) -> list[Value | int]:
        rest = iter(direction[1])
        return [position[str(axis)] if axis in POSITION_AXES else next(rest) for axis in self.axes]


class GeometryGradient:
    def __init__(self, sampler: Sampler):
        self.sampler, self.zero = sampler, constant(0, sampler.float)
        axes = {each.name: each.axes for each in sampler.definition.operands}
        axes["boxes"] = ("K", sampler.box_columns)
        tensors = {**sampler.operands, **({"boxes": sampler.boxes} if sampler.boxes else {})}
        self.operands = [
            Wanted(name, tensors[name], axes[name]) for name in sampler.op.differentiable_operands()
        ]
        self.wanted = [each for each, result in zip(self.operands, sampler.op.results) if result.uses]
        if not isinstance(sampler.geometry, Points) and any("S" in each.axes for each in self.wanted):
            raise IRError(f"{sampler.op.name}: a gradient for each sample needs a geometry of Points")
        self.directions = [direction for each in self.wanted for direction in each.directions()]
        # The loops follow the operands' memory. Axes that an operand lacks go inside, where it is summed.
        by_rank = sorted(self.wanted, key=lambda each: sum(axis in POSITION_AXES for axis in each.axes))
        named = [str(axis) for each in by_rank for axis in each.axes if axis in ("G", "P", "Q")]
        grouped = ["G"] if sampler.definition.channels == "group" else []
        # A separable sample's rows go innermost, where they cost scalars and its columns would cost vectors.
        self.order = [
            "K",
            *dict.fromkeys([*named, *grouped, "P", "Q"]),
            *("IS" if isinstance(sampler.geometry, Points) else "SI"),
        ]
        # Partial sums for each row of bins give threads more tasks than the boxes alone would. There is one
        # for each bin only where they stay small beside the cotangent.
        _, channels, rows, _ = (size.known for size in sampler.sizes)
        self.kept_apart = "K" if rows == 0 else "KPQ" if 4 * len(self.directions) <= (channels or 0) else "KP"
        """The axes along which partial sums are stored, whether or not an operand has them."""

    def depth(self, operand: Wanted) -> int:
        """The depth of the innermost loop along which the operand varies. Its gradient is written there."""
        return max(k for k, axis in enumerate(self.order) if axis in (*operand.axes, *self.kept_apart))

    def lacking(self, operand: Wanted) -> list[str]:
        """The loops around that place whose axes the operand lacks. A second nest sums over those."""
        outer, sizes = self.order[: self.depth(operand) + 1], self.sampler.named_sizes
        return [axis for axis in outer if axis != "I" and axis not in operand.axes and sizes[axis].known != 1]

    def lower(self) -> list[Tensor]:
        """A gradient for each differentiable operand. One that nothing uses is the operand itself."""
        sampler, shapes, elements = self.sampler, [], []
        for each in self.wanted:
            lacking = [sampler.named_sizes[axis] for axis in self.lacking(each)]
            shapes.append((*lacking, *each.tensor.sizes))
            elements.append(sampler.float if lacking else each.tensor.element)
        parts = fill_many(sampler.label("_slope"), "dots", elements, shapes, self.fill) if shapes else []
        written = dict(zip((each.name for each in self.wanted), parts))
        return [
            self.summed(written[x.name], x.tensor) if x.name in written else x.tensor for x in self.operands
        ]

    def fill(self, *gradients: Buffer) -> None:
        self.gradients = gradients
        with loop(BOX, "parallel", self.sampler.count) as r:
            position = {"K": r, "G": constant(0)}
            self.write(0, position, self.sums_from(1, position))

    def summed(self, parts: Tensor, like: Tensor) -> Tensor:
        """Over the leading axes that `like` lacks."""
        leading = parts.sizes[: len(parts.sizes) - len(like.sizes)]

        def total(*at: Value) -> Value:
            return nested_sum("part", leading, self.zero, lambda *outer: parts[*outer, *at]).to(like.element)

        return generate("sum", like.sizes, total) if leading else parts

    def sums_from(self, depth: int, position: Position) -> dict[Direction, Value]:
        """Emit the loops from this depth inwards. Gives the sums that belong to loops further out."""
        if depth == len(self.order):
            return self.slopes(position)
        axis = self.order[depth]
        carried = [each for x in self.wanted if self.depth(x) < depth for each in x.directions()]

        def step(k: Value, *totals: Value) -> list[Value]:
            inner = {**position, axis: k}
            sums = self.sums_from(depth + 1, inner)
            self.write(depth, inner, sums)
            return [total + sums[direction] for total, direction in zip(totals, carried)]

        count = self.counts(position)["IS".index(axis)] if axis in "IS" else self.sampler.named_sizes[axis]
        kind, zeros = "reduce" if carried else "parallel", [self.zero] * len(carried)
        return dict(zip(carried, fori_loop(LOOPS[axis], kind, count, zeros, step)))

    def write(self, depth: int, position: Position, sums: Mapping[Direction, Value]) -> None:
        for operand, gradient in zip(self.wanted, self.gradients):
            if self.depth(operand) != depth:
                continue
            box, outer = self.sampler.box(position), [position[axis] for axis in self.lacking(operand)]
            for direction in operand.directions():
                at = [*outer, *operand.place(position, direction)]
                gradient[at] = where(box.live, sums[direction], box.dead_value)

    def samples(self, position: Position) -> list[Placed]:
        """The sample, as each direction moves it."""
        row = {axis: position[axis] for axis in "KG"}
        bin, sample = [position[axis] for axis in "PQ"], [position.get(axis, constant(0)) for axis in "IS"]
        return [self.sampler.place((0, 1), row, bin, sample, direction) for direction in self.directions]

    def counts(self, position: Position) -> list[Value]:
        first, *others = self.samples({axis: position[axis] for axis in "KGPQ"})
        moved = [sample for sample in (first, *others) if sample.moves(sample.counts)]
        return [reduce(maximum, (each.counts[k] for each in moved), first.counts[k]) for k in (0, 1)]

    def slopes(self, position: Position) -> dict[Direction, Value]:
        """What one sample adds to the gradient along each direction."""
        samples = self.samples(position)
        if any(sample.moves([*sample.counts, *chain(*sample.pixels)]) for sample in samples):
            slopes = self.one_sided_slopes(position, samples)
        else:
            dots = self.dots(position, samples[0].pixels)
            slopes = [self.chained(sample, dots) for sample in samples]
        return {
            direction: where(sample.valid, slope, math.nan)
            for direction, sample, slope in zip(self.directions, samples, slopes)
        }

    def one_sided_slopes(self, position: Position, samples: Sequence[Placed]) -> list[Value]:
        """A sample exactly on a pixel may tap other pixels for each direction. Each then has its own turn."""
        exists = [(position["I"] < each.counts[0]) & (position["S"] < each.counts[1]) for each in samples]
        indices = [
            [where(here, k, 0) for pixel in sample.pixels for k in pixel]
            for sample, here in zip(samples, exists)
        ]
        same = (a.equals(b) for other in indices for a, b in zip(indices[0], other))
        agree = reduce(Value.__and__, same)

        def take_turn(turn: Value, *slopes: Value) -> list[Value]:
            chosen = [choose(turn, options) for options in zip(*indices)]
            dots = self.dots(position, list(zip(chosen[::2], chosen[1::2])))
            return [
                where(here & (agree | turn.equals(k)), self.chained(sample, dots), slope)
                for k, (sample, here, slope) in enumerate(zip(samples, exists, slopes))
            ]

        return fori_loop(
            "turn", "ordered", where(agree, 1, len(samples)), [self.zero] * len(samples), take_turn
        )

    def chained(self, sample: Placed, dots: Sequence[Value]) -> Value:
        total = self.zero
        for weight, dot in zip(sample.weights, dots):
            if (slope := slope_of(weight)) is not None:
                total = muladd(slope, dot, total)
        return where(sample.inside, total, 0)

    def dots(self, position: Position, pixels: Sequence[Sequence[Value]]) -> list[Value]:
        """For each pixel, its dot product with the bin's cotangent, over the channels of the group."""
        sampler, (r, p, q) = self.sampler, (position[axis] for axis in "KPQ")
        run, maps = sampler.sizes[1] // sampler.groups, [level.ssa for level in sampler.maps]

        def add_channel(k: Value, *totals: Value) -> list[Value]:
            assert sampler.cotangent
            c = position["G"] * run + k
            place = {"maps": maps, "image": sampler.image(r).ssa, "channel": sampler.channel(c, p, q).ssa}
            values = [emit(taps.PixelOp.make([sampler.float], at=unwrap(at), **place))[0] for at in pixels]
            cotangent = sampler.cotangent[r, c, p, q].to(sampler.float)
            return [muladd(cotangent, Value(value), total) for value, total in zip(values, totals)]

        return fori_loop(CHANNEL, "reduce", run, [self.zero] * len(pixels), add_channel)
