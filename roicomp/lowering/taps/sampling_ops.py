"""Lowers any sampling op to plans, and a gather for its result or a scatter for its maps' gradient."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from xdsl.dialects.builtin import UnitAttr, i32
from xdsl.ir import Block, Region, SSAValue

from roicomp.ir.builder import building, emit, known_number
from roicomp.ir.dsl import (
    Value,
    choose,
    constant,
    fori_loop,
    maximum,
    muladd,
    nested_sum,
    product,
    unflatten,
    unwrap,
    where,
    wrap,
)
from roicomp.ir.dual import slope_of
from roicomp.ir.roles import BIN_AXES, declared
from roicomp.ir.tensors import Tensor, generate, generate_many, index_block, sized_type
from roicomp.lowering.geometry import Direction, Number, Points, Separable
from roicomp.lowering.taps.geometry_gradient import GeometryGradient
from roicomp.lowering.taps.sampler import Placed, Sampler
from roicomp_dialects import taps
from roicomp_dialects.declarations.base import resolve
from roicomp_dialects.roi.types import layout_of

PLANNED_CHANNELS = range(1, 33)


class SamplingLowering(Sampler):
    def lower(self) -> list[Tensor]:
        match self.op.form:
            case "maps":
                return self.maps_gradient()
            case "geometry":
                return self.planned_boxes_gradient() or GeometryGradient(self).lower()
        return self.forward()

    @property
    def per_bin(self) -> bool:
        """Whether the plan along each axis lists every bin."""
        return isinstance(self.geometry, Separable) and self.geometry.per_bin and len(self.plan_axes()) == 2

    def plans(self) -> list[SSAValue]:
        return [self.plan(axes) for axes in self.plan_axes()]

    def plan_body(self, axes: tuple[int, ...], direction: Direction | None = None) -> Block:
        """With a `direction`, the weights give way to their slopes along it."""
        body = index_block(["r", *("pq"[axis] for axis in axes), *("uv"[axis] for axis in axes)])
        with building(body):
            row, *indices = map(Value, body.args)
            position = {"K": row // self.groups, "G": row % self.groups}
            bin = unflatten(indices[0], self.sizes[2:]) if self.per_bin else indices[: len(axes)]
            sample = self.place(axes, position, bin, indices[len(axes) :], direction)
            weights, inside = self.weights(sample), sample.inside & sample.valid
            if direction:
                weights = [
                    constant(0, self.float) if (slope := slope_of(w)) is None else slope for w in weights
                ]
            if self.op.form == "forward" and not sample.valid.known:
                weights[0], inside = where(sample.valid, weights[0], math.nan), sample.inside | ~sample.valid
            pixels = [coordinate for pixel in sample.pixels for coordinate in pixel]
            parts = {"pixels": unwrap(pixels), "weights": unwrap(weights), "counts": unwrap(sample.counts)}
            emit(taps.SampleOp.make(inside=inside.ssa, live=sample.box.live.ssa, **parts))
        return body

    def weights(self, sample: Placed) -> list[Number]:
        """Of the sample's taps, or none where a plan can do without."""
        # A stored plan pads its bins by repeating a tap, which only a weight of 0 keeps out of a sum.
        may_repeat = self.op.combiner() != "sum" or all(count.known == 1 for count in sample.counts)
        if len(sample.weights) == 1 and sample.weights[0] is None and may_repeat and sample.valid.known:
            return []
        return [constant(1, self.float) if weight is None else weight for weight in sample.weights]

    def plan(self, axes: tuple[int, ...], direction: Direction | None = None) -> SSAValue:
        body = self.plan_body(axes, direction)
        extent = reduce(maximum, (level.sizes[2 + axis] for level in self.maps for axis in axes))
        bins, lines = [self.sizes[2 + axis] for axis in axes], None
        if self.per_bin:
            bins, lines = [product(self.sizes[2:])], self.sizes[3 - axes[0]].known or 1
            extent = extent * bins[0]  # at worst, every bin covers the map
        op = taps.PlanOp.make(
            [taps.PlanType()],
            rows=(self.count * self.groups).ssa,
            extent=(extent * self.geometry.overlap).ssa,
            bins=unwrap(bins),
            lines=lines,
            repeats=self.geometry.repeats() if isinstance(self.geometry, Points) else None,
            unwindowed=None if self.boxes and self.definition.has_size else UnitAttr(),
            filled=UnitAttr() if self.has_fill() else None,
            body=Region(body),
        )
        op.result.name_hint = "points" if len(axes) == 2 else ("rows", "columns")[axes[0]]
        return emit(op)[0]

    def matrix_row(self, plans: list[SSAValue], r: Value, c: Value, p: Value, q: Value) -> dict[str, Any]:
        """The operands that gather and scatter share."""
        channel = self.channel(c, p, q)
        if self.per_bin:
            p = q = p * self.sizes[3] + q
        row = r if self.groups.known == 1 else r * self.groups + c // (self.sizes[1] // self.groups)
        return {
            "image": self.image(r).ssa,
            "channel": channel.ssa,
            "plans": plans,
            "at": unwrap([row, p, q]),
            "combiner": self.op.combiner(),
            "channels": self.definition.channels,
            "groups": self.groups.known if self.definition.channels == "group" else None,
        }

    def gather(self, plans: list[SSAValue], at: Sequence[Value], fill: Value) -> list[Value]:
        types, maps = [self.float, i32][: len(self.op.results)], [level.ssa for level in self.maps]
        op = taps.GatherOp.make(types, maps=maps, fill=fill.ssa, **self.matrix_row(plans, *at))
        return wrap(emit(op))

    def element(self, plans: list[SSAValue], *at: Value) -> list[Value]:
        """Each result's element at (r, c, p, q)."""
        value, *argmax = self.gather(plans, at, self.fill(at[0]))
        return [value.to(self.op.pooled_element()), *argmax]

    def forward(self) -> list[Tensor]:
        plans, layout = self.plans(), layout_of(self.op.results[0])
        return generate_many(self.label(), self.sizes, lambda *at: self.element(plans, *at), BIN_AXES, layout)

    def planned_boxes_gradient(self) -> list[Tensor]:
        """A gather for each coordinate, whose plan holds slopes. Empty where one reverse pass is quicker.

        With many samples on few channels, the geometry is most of the work, and a plan does it once an axis.
        """
        boxes, is_linear = self.boxes, self.op.combiner() == "sum"
        if not (boxes and is_linear and len(self.plan_axes()) == 2) or self.operands or self.per_bin:
            return []
        if resolve(self.definition.samples, self.op.options) or self.sizes[1].known not in PLANNED_CHANNELS:
            return []
        plain, slopes = self.plans(), []
        for k in range(self.box_columns):
            moved = [self.plan((axis,), ("boxes", (k,))) for axis in (0, 1)]
            # The product rule, without the term of an axis that the coordinate leaves alone.
            terms = [[moved[0], plain[1]]] * _has_weight(moved[0]) + [[plain[0], moved[1]]] * _has_weight(
                moved[1]
            )
            slopes.append(list(map(self.slope_by_channel, terms)))

        def element(r: Value, k: Value) -> Value:
            def of_channel(c: Value) -> Value:
                return choose(k, [sum((term[r, c] for term in terms), zero) for terms in slopes])

            box, zero = self.box({"K": r}), constant(0, self.float)
            total = nested_sum("part", self.sizes[1:2], zero, of_channel)
            return where(box.live, total, box.dead_value).to(boxes.element)

        return [generate(self.label("_slope"), boxes.sizes, element)]

    def slope_by_channel(self, plans: list[SSAValue]) -> Tensor:
        def element(r: Value, c: Value) -> Value:
            def add_bin(bin: Sequence[Value], total: Value) -> list[Value]:
                assert self.cotangent
                (slope,) = self.gather(plans, (r, c, *bin), zero)
                return [muladd(slope, self.cotangent.widened(r, c, *bin), total)]

            def add_row(p: Value, total: Value) -> list[Value]:
                (row,) = fori_loop(
                    BIN_AXES[3], "reduce", self.sizes[3], [zero], lambda q, row: add_bin((p, q), row)
                )
                return [total + row]

            zero = constant(0, self.float)
            return fori_loop(BIN_AXES[2], "reduce", self.sizes[2], [zero], add_row)[0]

        return generate(self.label("_term"), self.sizes[:2], element, BIN_AXES[:2])

    def maps_gradient(self) -> list[Tensor]:
        plans = self.plans()
        searches = self.op.combiner() != "sum" and not self.argmax
        maps = [level.ssa for level in self.maps] if searches else []

        def scatter(value: Value, *at: Value) -> None:
            pixel = self.argmax and self.argmax[at].ssa
            emit(taps.ScatterOp.make(maps=maps, value=value.ssa, argmax=pixel, **self.matrix_row(plans, *at)))

        return self.accumulate([level.sizes for level in self.maps], scatter)

    def accumulate(self, shapes: Sequence[tuple[Value, ...]], add: Callable[..., None]) -> list[Tensor]:
        """Maps of these shapes, which receive `add(cotangent, r, c, p, q)` for every bin."""
        assert self.cotangent
        body = index_block(BIN_AXES)
        with building(body):
            at = wrap(body.args)
            add(self.cotangent.widened(*at), *at)
            emit(taps.YieldOp.make())
        element = self.op.pooled_element()
        disjoint = ["c", "p", "q"] if self.definition.channels == "bin" else ["c"]
        disjoint = disjoint if self.boxes else ["r", *disjoint]
        op = taps.AccumulateOp.make(
            [sized_type(element, shape, layout_of(y)) for shape, y in zip(shapes, self.op.results)],
            sizes=unwrap(self.sizes),
            shapes=unwrap([size for shape in shapes for size in shape]),
            label=self.label("_grad"),
            **declared(BIN_AXES),
            disjoint=disjoint,
            body=Region(body),
        )
        return list(map(Tensor, emit(op), shapes))


def _has_weight(plan: SSAValue) -> bool:
    assert isinstance(plan.owner, taps.PlanOp)
    return any(known_number(weight) != 0 for weight in plan.owner.sample.weights)
