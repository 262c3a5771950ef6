"""Lower any box op, forward or backward, to plans and a gather or scatter. Its geometry supplies the taps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from xdsl.dialects.builtin import f64, i1, i32
from xdsl.ir import Block, Region, SSAValue

from roicomp.errors import GradientError, IRError
from roicomp.ir.builder import INDEX, building, emit
from roicomp.ir.dsl import (
    Value,
    arithmetic_type,
    choose,
    constant,
    fori_loop,
    index,
    maximum,
    muladd,
    require,
    sqrt,
    unwrap,
    where,
)
from roicomp.ir.dual import Dual, plain
from roicomp.ir.roles import BIN_AXES, BIN_COLUMN, BIN_ROW, PLAN_BOX, declared
from roicomp.ir.tensors import Tensor, generate, generate_many, index_block, same_size, sized_type
from roicomp.lowering.geometry import Geometry, Number, Points, Sample, Separable, Span
from roicomp_dialects import taps
from roicomp_dialects.roi.box_ops import GEOMETRIES, BoxOp
from roicomp_dialects.roi.types import layout_of

COORDINATE_LIMIT = 2.0**22
MANY_CHANNELS, MANY_BINS = 12, 16


@dataclass(frozen=True)
class Box:
    """One row of the boxes, placed on its level. Unless it is `live`, its coordinates are zeros."""

    coordinates: list[Any]
    level: Value
    scalar: Value
    sizes: tuple[Value, Value]
    live: Value
    void: Value
    """The result of a box that is not live: NaN for a bad box, else 0."""


class BoxLowering:
    def __init__(self, op: BoxOp, tensors: dict[SSAValue, Tensor]):
        if type(op) not in GEOMETRIES:
            raise IRError(f"{op.name} has no geometry; register one with @geometry_of({type(op).__name__})")
        self.op = op
        self.geometry: Geometry = GEOMETRIES[type(op)](op)
        self.maps = [tensors[level] for level in op.maps]
        self.scalars = [tensors[scalar] for scalar in op.scalars]
        self.boxes, self.batch = tensors[op.boxes], tensors[op.batch]
        self.levels, self.cotangent, self.winners = (
            None if operand is None else tensors[operand] for operand in (op.levels, op.cotangent, op.saved)
        )
        self.float = arithmetic_type(self.maps[0].element)
        self.count, self.images = self.boxes.sizes[0], self.maps[0].sizes[0]
        self.sizes = (self.count, *(constant(size or 0) for size in op.pooled_shape()[1:]))

    def lower(self) -> list[Tensor]:
        self.check_sizes()
        self.image, self.blank = generate_many(
            "boxes", [self.count], self.describe_box, [PLAN_BOX], role="boxes"
        )
        match self.op.option("wrt"):
            case "maps":
                return self.maps_gradient()
            case "boxes":
                return [self.boxes_gradient()]
        return self.pooled()

    def check_sizes(self) -> None:
        name = self.op.name
        same_size(self.boxes.sizes[1], constant(self.op.definition.box_columns), f"{name}: box columns")
        for per_box in filter(None, (self.batch, self.levels)):
            same_size(per_box.sizes[0], self.count, f"{name}: the numbers of indices and of boxes")
        for per_bin in filter(None, (self.cotangent, self.winners)):
            for size, expected in zip(per_bin.sizes, self.sizes):
                same_size(size, expected, f"{name}: the sizes of the gradient and of the result")
        for level in self.maps:
            images, _, height, width = level.sizes
            same_size(images, self.images, f"{name}: the batch sizes of the levels")
            filled = (images > 0) & (height > 0) & (width > 0)
            message = f"{name}: boxes need a map with pixels, got N, H, W = {{0}}, {{1}}, {{2}}"
            require(filled | self.count.equals(0), message, images, height, width)
            # Plans hold 32-bit indices, and float32 must tell pixels apart.
            small = (images < 2**26) & (height <= 2**24) & (width <= 2**24)
            message = f"{name}: N must be below 2^26, and H and W at most 2^24; got {{0}}, {{1}}, {{2}}"
            require(small, message, images, height, width)
            if self.op.option("argmax"):
                require(
                    height * width < 2**31,
                    f"{name}: an argmax needs H*W below 2^31, got {{0}}",
                    height * width,
                )

    def is_used(self, r: Value) -> Value:
        return self.batch[r].to(f64).differs(-1) if self.op.option("padded") else constant(True, i1)

    def describe_box(self, r: Value) -> list[Value]:
        """Check a row's indices, and give its image and the value of its empty bins."""
        used = self.is_used(r)

        def checked(indices: Tensor, limit: Value, what: str) -> Value:
            number = indices[r].to(f64)
            valid = (number >= 0) & (number < limit.to(f64)) & number.floor().equals(number)
            message = f"boxes: row {{0}} has {what} {{1}}, but it must be a whole number in [0, {{2}})"
            require(valid | ~used, message, r, number, limit)
            return where(valid, number, 0).to(INDEX)

        image = checked(self.batch, self.images, "batch index")
        if self.levels:
            checked(self.levels, constant(len(self.maps)), "level")
        box = self.box(r)
        blank = where(box.live, self.geometry.fill(box.scalar), box.void)
        return [(box.level * self.images + image).to(i32), blank]

    def level(self, r: Value, box: Sequence[Value]) -> tuple[Value, Value]:
        """A box's level, and whether it has one."""
        level, always = constant(0), constant(True, i1)
        if len(self.maps) == 1:
            return level, always
        if self.levels:
            for k in range(1, len(self.maps)):
                level = where(self.levels[r].to(f64).equals(k), k, level)
            return level, always
        area = (box[2] - box[0]) * (box[3] - box[1])
        side = sqrt(area).to(f64) * (
            2.0 ** self.op.option("canonical_level") / self.op.option("canonical_scale")
        )
        for k, scale in enumerate(self.scalars):
            level = where(side * scale[()].to(f64) >= 2**-1e-6, k, level)
        return level, area >= 0

    def box(self, r: Value, varying: int | None = None) -> Box:
        """With `varying`, that coordinate is a dual number."""
        raw: list[Any] = [self.boxes[r, k].to(self.float) for k in range(self.op.definition.box_columns)]
        level, has_level = self.level(r, raw)
        scalar = choose(level, [scalar[()].to(self.float) for scalar in self.scalars])
        height, width = (choose(level, [each.sizes[axis] for each in self.maps]) for axis in (2, 3))
        if varying is not None:
            raw[varying] = Dual(raw[varying], constant(1, self.float))
        scaled = [
            number if isinstance(number, Value | Dual) else constant(number, self.float)
            for number in self.geometry.scaled(raw, scalar)
        ]
        magnitudes = self.geometry.magnitudes(list(map(plain, scaled)), height, width)
        finite = reduce(Value.__and__, (abs(number) <= COORDINATE_LIMIT for number in magnitudes))
        used = self.is_used(r)
        live = used & finite & has_level
        void = where(used & ~finite, constant(math.nan, self.float), 0)
        return Box([where(live, number, 0) for number in scaled], level, scalar, (height, width), live, void)

    def plan_axes(self) -> list[tuple[int, ...]]:
        return [(0, 1)] if isinstance(self.geometry, Points) else [(0,), (1,)]

    def plans(self) -> list[SSAValue]:
        return [self.plan(axes, self.plan_body(axes)[0]) for axes in self.plan_axes()]

    def slope_plans(self, coordinate: int) -> list[list[SSAValue]]:
        """The terms of the product rule: one for each plan whose weights vary with this box coordinate."""
        all_axes, terms = self.plan_axes(), []
        for moved in all_axes:
            slopes, varies = self.plan_body(moved, coordinate)
            if varies:
                bodies = [slopes if axes == moved else self.plan_body(axes)[0] for axes in all_axes]
                terms.append(list(map(self.plan, all_axes, bodies)))
            else:
                slopes.erase()
        return terms

    def plan_body(self, axes: tuple[int, ...], varying: int | None = None) -> tuple[Block, bool]:
        """With `varying`, the weights are their slopes along that box coordinate. Says if any has one."""
        body = index_block(["r", *("pq"[axis] for axis in axes), *("uv"[axis] for axis in axes)])
        with building(body):
            r, *indices = map(Value, body.args)
            box = self.box(r, varying)
            sample = self.sample(box, axes, indices[: len(axes)], indices[len(axes) :])
            weights = self.weights(sample)
            varies = any(isinstance(weight, Dual) for weight in weights)
            if varying is not None:
                weights = [w.slope if isinstance(w, Dual) else constant(0, self.float) for w in weights]
            inside = sample.inside if isinstance(sample.inside, Value) else constant(sample.inside, i1)
            pixels = [coordinate for pixel, _ in sample.taps for coordinate in pixel]
            parts = {"pixels": unwrap(pixels), "weights": unwrap(weights), "counts": unwrap(sample.count)}
            emit(taps.SampleOp.make(inside=inside.ssa, live=box.live.ssa, **parts))
        return body, varies

    def weights(self, sample: Sample) -> list[Number]:
        """Of the sample's taps, or none where a plan can do without."""
        weights = [weight for _, weight in sample.taps]
        # A stored plan pads its bins by repeating a tap, which only a weight of 0 keeps out of a sum.
        may_repeat = self.geometry.combiner() != "sum" or all(index(n).known == 1 for n in sample.count)
        if len(weights) == 1 and weights[0] is None and may_repeat:
            return []
        weights = [1 if weight is None else weight for weight in weights]
        return [w if isinstance(w, Value | Dual) else constant(w, self.float) for w in weights]

    def plan(self, axes: tuple[int, ...], body: Block) -> SSAValue:
        extent = reduce(maximum, (level.sizes[2 + axis] for level in self.maps for axis in axes))
        bins = [self.op.option("size")[axis] for axis in axes]
        op = taps.PlanOp.make(
            [taps.PlanType()], boxes=self.count.ssa, extent=extent.ssa, bins=bins, body=Region(body)
        )
        op.result.name_hint = "points" if len(axes) == 2 else ("rows", "columns")[axes[0]]
        return emit(op)[0]

    def sample(self, box: Box, axes: tuple[int, ...], bin: list[Value], sample: list[Value]) -> Sample:
        """The geometry's sample, with its count and pixels as tuples over `axes`."""
        if isinstance(self.geometry, Points):
            return self.geometry.at(box.coordinates, box.sizes, bin, sample)
        assert isinstance(self.geometry, Separable)
        if len(box.coordinates) < 4:
            raise IRError(
                f"{self.op.name}: scaled() of a Separable must give x1, y1, x2 and y2 first, "
                f"got {len(box.coordinates)} numbers"
            )
        (axis,) = axes
        start, end = box.coordinates[1 - axis : 4 : 2]
        span = Span(start, end, box.sizes[axis], self.op.option("size")[axis], axis, box.coordinates[4:])
        found = self.geometry.along(span, *bin, *sample)
        return Sample((found.count,), [((pixel,), weight) for pixel, weight in found.taps], found.inside)

    def matrix_row(self, plans: list[SSAValue], r: Value, c: Value, p: Value, q: Value) -> dict[str, Any]:
        """The operands that gather and scatter share."""
        channel = (c * self.sizes[2] + p) * self.sizes[3] + q if self.op.definition.channels == "bin" else c
        return {
            "image": self.image[r].to(INDEX).ssa,
            "channel": channel.ssa,
            "plans": plans,
            "at": unwrap([r, p, q]),
            "combiner": self.geometry.combiner(),
            "channels": self.op.definition.channels,
        }

    def gather(
        self, plans: list[SSAValue], at: Sequence[Value], blank: Value, argmax: bool = False
    ) -> list[Value]:
        types = [self.float, i32] if argmax else [self.float]
        maps = [level.ssa for level in self.maps]
        return list(
            map(
                Value,
                emit(taps.GatherOp.make(types, maps=maps, blank=blank.ssa, **self.matrix_row(plans, *at))),
            )
        )

    def label(self, suffix: str = "") -> str:
        return self.op.name.rpartition(".")[2] + suffix

    def pooled(self) -> list[Tensor]:
        plans = self.plans()

        def elements(*at: Value) -> list[Value]:
            value, *winner = self.gather(plans, at, self.blank[at[0]], argmax=len(self.op.results) == 2)
            return [value.to(self.op.pooled_element()), *winner]

        return generate_many(self.label(), self.sizes, elements, BIN_AXES, layout_of(self.op.results[0]))

    def maps_gradient(self) -> list[Tensor]:
        _, channels, rows, columns = (size.known or 0 for size in self.sizes)
        # Many channels do better to visit all of a small bin together, than each its own pixel.
        if self.winners and (channels < MANY_CHANNELS or rows * columns < MANY_BINS):
            return [self.gradient_of_winners(self.winners)]
        plans = self.plans()
        searches = self.geometry.combiner() != "sum" and not self.winners
        maps = [level.ssa for level in self.maps] if searches else []

        def scatter(value: Value, *at: Value) -> None:
            winner = self.winners and self.winners[at].ssa
            emit(
                taps.ScatterOp.make(maps=maps, value=value.ssa, winner=winner, **self.matrix_row(plans, *at))
            )

        return self.spread([level.sizes for level in self.maps], scatter)

    def gradient_of_winners(self, winners: Tensor) -> Tensor:
        images, channels, height, width = self.maps[0].sizes

        def deposit(value: Value, r: Value, c: Value, p: Value, q: Value) -> None:
            at = unwrap([self.image[r].to(INDEX), c, 0, winners[r, c, p, q].to(INDEX)])
            emit(taps.IndexedAddOp.make(value=value.ssa, at=at))

        (flat,) = self.spread([(images, channels, constant(1), height * width)], deposit)
        return flat.reshaped(self.maps[0].sizes)

    def spread(self, shapes: Sequence[tuple[Value, ...]], add: Callable[..., None]) -> list[Tensor]:
        """Maps of these shapes, which receive `add(cotangent, r, c, p, q)` for every bin."""
        assert self.cotangent
        body = index_block(BIN_AXES)
        with building(body):
            at = list(map(Value, body.args))
            add(self.cotangent.widened(*at), *at)
            emit(taps.YieldOp.make())
        element = self.op.pooled_element()
        op = taps.AccumulateOp.make(
            [sized_type(element, shape, layout_of(y)) for shape, y in zip(shapes, self.op.results)],
            sizes=unwrap(self.sizes),
            shapes=unwrap([size for shape in shapes for size in shape]),
            label=self.label("_grad"),
            **declared(BIN_AXES),
            disjoint=["c", "p", "q"] if self.op.definition.channels == "bin" else ["c"],
            body=Region(body),
        )
        return list(map(Tensor, emit(op), shapes))

    def boxes_gradient(self) -> Tensor:
        if self.op.takes_maximum():
            raise GradientError(f"{self.op.name} takes a maximum, so it cannot have a gradient for its boxes")

        def column(k: int) -> Tensor:
            """Summed at once, so that the coordinates' slopes take turns in one buffer."""
            slope = self.slope_per_channel(k)

            def sum_channels(r: Value) -> Value:
                box, zero = self.box(r), constant(0, self.float)
                (total,) = fori_loop("d1", "reduce", self.sizes[1], [zero], lambda c, t: [t + slope[r, c]])
                return where(box.live, total, box.void)

            return generate("sum", [self.count], sum_channels)

        columns = list(map(column, range(self.op.definition.box_columns)))
        return generate(
            "stack",
            self.boxes.sizes,
            lambda r, k: choose(k, [column[r] for column in columns]).to(self.boxes.element),
        )

    def slope_per_channel(self, coordinate: int) -> Tensor:
        terms, cotangent = self.slope_plans(coordinate), self.cotangent
        assert cotangent

        def element(r: Value, c: Value) -> Value:
            zero = constant(0, self.float)
            if not terms:
                return zero

            def add_row(p: Value, total: Value) -> list[Value]:
                def add_bin(q: Value, row: Value) -> list[Value]:
                    for plans in terms:
                        (slope,) = self.gather(plans, (r, c, p, q), zero)
                        row = muladd(slope, cotangent.widened(r, c, p, q), row)
                    return [row]

                return [total + fori_loop(BIN_COLUMN, "reduce", self.sizes[3], [zero], add_bin)[0]]

            return fori_loop(BIN_ROW, "reduce", self.sizes[2], [zero], add_row)[0]

        return generate(self.label("_slope"), self.sizes[:2], element, BIN_AXES[:2])
