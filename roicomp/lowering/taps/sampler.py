"""Runs an op's geometry on its operands: checks their sizes, screens each box, and places each sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import f64, i1, i32
from xdsl.ir import Operation, SSAValue

from roicomp.errors import IRError
from roicomp.ir.analysis import inputs_of
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, arithmetic_type, choose, constant, index, product, require, where
from roicomp.ir.dual import Dual, plain
from roicomp.ir.roles import PLAN_BOX
from roicomp.ir.tensors import Tensor, generate_many, same_size
from roicomp.lowering.geometry import (
    COORDINATE_LIMIT,
    Direction,
    Geometry,
    Number,
    Points,
    Separable,
    Site,
    Span,
)
from roicomp.lowering.loops.matrix_row import times
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS
from roicomp_dialects.roi.box_ops import GEOMETRIES, BoxOp
from roicomp_dialects.syntax import element_of


@dataclass(frozen=True)
class Box:
    """One row of the boxes, placed on its level. Unless it is `live`, its coordinates are zeros."""

    coordinates: list[Number]
    level: Value
    scalar: Value
    sizes: tuple[Value, Value]
    live: Value
    dead_value: Value
    """The result of a box that is not live: NaN for a bad box, and 0 for an unused row."""


@dataclass(frozen=True)
class Placed:
    """A geometry's sample in one form: `counts` and each of `pixels` have an index for each axis."""

    counts: list[Value]
    pixels: list[list[Value]]
    weights: list[Number | None]
    inside: Value
    valid: Value
    box: Box
    seeds: list[SSAValue]
    """The slopes that the dual numbers started from."""

    def moves(self, values: Sequence[Value]) -> bool:
        """Whether any of these depends on the direction, as the floor of a dual number does."""
        pending, seen = [value.ssa for value in values], set()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending.extend(inputs_of(value.owner) if isinstance(value.owner, Operation) else ())
        return not seen.isdisjoint(self.seeds)


def _product(down: Placed, across: Placed) -> Placed:
    """A sample on the map, from one along its rows and one along its columns."""
    return Placed(
        down.counts + across.counts,
        [y + x for y in down.pixels for x in across.pixels],
        [times(wy, wx) for wy in down.weights for wx in across.weights],
        down.inside & across.inside,
        down.valid & across.valid,
        down.box,
        down.seeds + across.seeds,
    )


class Sampler:
    def __init__(self, op: BoxOp, tensors: Mapping[SSAValue, Tensor]):
        if type(op) not in GEOMETRIES:
            raise IRError(f"{op.name} has no geometry; register one with @geometry_of")
        self.op, self.definition = op, op.definition
        self.geometry: Geometry = GEOMETRIES[type(op)](op)
        self.maps = [tensors[level] for level in op.maps]
        self.scalars = [tensors[scalar] for scalar in op.scalars]
        self.operands = {each.name: tensors[x] for each, x in zip(op.definition.operands, op.params)}
        self.boxes, self.batch, self.levels, self.cotangent, self.argmax = (
            None if operand is None else tensors[operand]
            for operand in (op.boxes, op.batch, op.levels, op.cotangent, op.saved)
        )
        self.float = arithmetic_type(element_of(op.maps[0]))
        self.images = self.maps[0].sizes[0]
        self.named_sizes = self._named_sizes()
        self.groups = self.named_sizes["G"] if op.definition.channels == "group" else constant(1)
        self.count = self.named_sizes["K"]
        channels = self.maps[0].sizes[1] if (static := op.pooled_shape()[1]) is None else constant(static)
        self.sizes = (self.count, channels, self.named_sizes["P"], self.named_sizes["Q"])
        """Of the result."""
        self._check_sizes()
        self._describe_rows()

    def _named_sizes(self) -> dict[str, Value]:
        rows = self.boxes.sizes[0] if self.boxes else self.images
        shapes = [tensor.sizes for tensor in self.operands.values()]
        static = {axis: size for axis, size in self.op.axis_sizes().items() if size is not None}
        found = self.definition.axis_sizes(rows, self.op.options, shapes)
        return {axis: index(static.get(axis, size)) for axis, size in found.items()}

    def _check_sizes(self) -> None:
        name = self.op.name
        if self.boxes:
            same_size(self.boxes.sizes[1], constant(self.box_columns), f"{name}: box columns")
        for per_box in filter(None, (self.batch, self.levels)):
            same_size(per_box.sizes[0], self.count, f"{name}: the numbers of indices and of boxes")
        for operand in self.definition.operands:
            sizes = zip(self.operands[operand.name].sizes, operand.shape(self.named_sizes))
            for axis, (size, expected) in enumerate(sizes):
                same_size(size, index(expected), f"{name}: {operand.name}'s axis {axis} and the op's size")
        for per_bin in filter(None, (self.cotangent, self.argmax)):
            for size, expected in zip(per_bin.sizes, self.sizes):
                same_size(size, expected, f"{name}: the sizes of the gradient and of the result")
        for level in self.maps:
            self._check_map(level)

    def _check_map(self, level: Tensor) -> None:
        name, (images, _, height, width) = self.op.name, level.sizes
        same_size(images, self.images, f"{name}: the batch sizes of the levels")
        filled = (images > 0) & (height > 0) & (width > 0)
        what, number = ("boxes", self.count) if self.boxes else ("points", product(self.sizes))
        message = f"{name}: {what} need a map with pixels, got N, H, W = {{0}}, {{1}}, {{2}}"
        require(filled | number.equals(0), message, images, height, width)
        # Plans hold 32-bit indices, and float32 must tell pixels apart.
        small = (images < 2**26) & (height <= 2**24) & (width <= 2**24)
        message = f"{name}: N must be below 2^26, and H and W at most 2^24; got {{0}}, {{1}}, {{2}}"
        require(small, message, images, height, width)
        if self.op.option(self.definition.residual_flag or ""):
            message = f"{name}: an argmax needs H*W below 2^31, got {{0}}"
            require(height * width < 2**31, message, height * width)

    def _describe_rows(self) -> None:
        """Check what the operands hold, and note each box's image and the value of its empty bins."""

        def check(_: Value) -> list[Value]:
            self._enter({})
            self.geometry.check(self.maps[0].sizes[2:])
            return []

        generate_many("check", [constant(1)], check)
        if self.boxes:
            self._image, self._fill = generate_many(
                "boxes", [self.count], self._describe_box, [PLAN_BOX], role="boxes"
            )

    def _describe_box(self, r: Value) -> list[Value]:
        used = self._is_used(r)

        def checked(indices: Tensor, limit: Value, what: str) -> Value:
            number = indices[r].to(f64)
            valid = (number >= 0) & (number < limit.to(f64)) & number.floor().equals(number)
            message = f"boxes: row {{0}} has {what} {{1}}, but it must be a whole number in [0, {{2}})"
            require(valid | ~used, message, r, number, limit)
            return where(valid, number, 0).to(INDEX)

        assert self.batch
        image = checked(self.batch, self.images, "batch index")
        if self.levels:
            checked(self.levels, constant(len(self.maps)), "level")
        box = self.box({"K": r})
        self.geometry.check_box(box.coordinates)
        fill = self._fill_of(box)
        return [(box.level * self.images + image).to(i32), fill]

    def has_fill(self) -> bool:
        """Whether a live box's empty bins may be other than 0."""
        fill = self.geometry.fill(constant(1, self.float))
        return isinstance(fill, Value) or fill != 0

    def _fill_of(self, box: Box) -> Value:
        return where(box.live, self.geometry.fill(box.scalar), box.dead_value)

    @property
    def box_columns(self) -> int:
        return self.definition.box_columns or 0

    def image(self, r: Value) -> Value:
        """The image that row r reads. Image n of level b is b*N + n."""
        return self._image[r].to(INDEX) if self.boxes else r

    def channel(self, c: Value, p: Value, q: Value) -> Value:
        """The maps' channel that an element of the result reads."""
        return (c * self.sizes[2] + p) * self.sizes[3] + q if self.definition.channels == "bin" else c

    def fill(self, r: Value) -> Value:
        """The value of row r's empty bins."""
        return self._fill[r] if self.boxes else self._fill_of(self.box({"K": r}))

    def _is_used(self, r: Value) -> Value:
        return self.batch[r].to(f64).differs(-1) if self.batch and self.op.option("padded") else _true()

    def _level(self, r: Value, box: Sequence[Value]) -> tuple[Value, Value]:
        """A box's level, and whether it has one."""
        if len(self.maps) > 1 and not self.levels:
            return self.geometry.level(box, [scalar[()] for scalar in self.scalars])
        level = constant(0)
        for k in range(1, len(self.maps)):
            assert self.levels
            level = where(self.levels[r].to(f64).equals(k), k, level)
        return level, _true()

    def _enter(self, position: Mapping[str, Value], direction: Direction | None = None) -> Site:
        self.geometry.site = Site(self.operands, self.named_sizes, self.float, position, direction)
        return self.geometry.site

    def box(self, position: Mapping[str, Value], direction: Direction | None = None) -> Box:
        """Starts an evaluation of the geometry. An op with no boxes has a box with no coordinates."""
        site, r = self._enter(position, direction), position["K"]
        raw = [self.boxes[r, k].to(self.float) for k in range(self.box_columns)] if self.boxes else []
        level, has_level = self._level(r, raw)
        scalars = [scalar[()].to(self.float) for scalar in self.scalars] or [constant(1, self.float)]
        scalar = choose(level, scalars)
        height, width = (choose(level, [each.sizes[axis] for each in self.maps]) for axis in (2, 3))
        seeded = [site.seeded(number, "boxes", [k]) for k, number in enumerate(raw)]
        scaled = list(map(self.number, self.geometry.scaled(seeded, scalar)))
        finite = _true()
        for number in self.geometry.magnitudes(list(map(plain, scaled)), height, width):
            finite = finite & (abs(number) <= COORDINATE_LIMIT)
        used = self._is_used(r)
        live = used & finite & has_level
        dead_value = where(used & ~finite, constant(math.nan, self.float), 0)
        return Box(
            [where(live, number, 0) for number in scaled], level, scalar, (height, width), live, dead_value
        )

    def number(self, number: Number | float) -> Number:
        return number if isinstance(number, Value | Dual) else constant(number, self.float)

    def plan_axes(self) -> list[tuple[int, ...]]:
        """The axes of the map that each plan covers."""
        if isinstance(self.geometry, Separable):
            # Listing each bin's own taps along each axis pays only if many channels then use them.
            few = self.op.form == "forward" and self.sizes[1].known in range(FEW_CHANNELS + 1)
            if not (self.geometry.per_bin and few) or self.has_fill():
                return [(0,), (1,)]
        return [(0, 1)]

    def place(
        self,
        axes: tuple[int, ...],
        row: Mapping[str, Value],
        bin: Sequence[Value],
        sample: Sequence[Value],
        direction: Direction | None = None,
    ) -> Placed:
        """One sample along `axes`. `row` has the indices K and G, and `bin` is (p, q) or along `axes`."""
        if len(axes) == 2 and isinstance(self.geometry, Separable):
            return _product(*(self.place((k,), row, bin, sample[k : k + 1], direction) for k in axes))
        bins = dict(zip("PQ" if len(bin) == 2 else "PQ"[axes[0]], bin))
        box = self.box({**row, **bins, "S": sample[-1]}, direction)
        if isinstance(self.geometry, Points):
            found = self.geometry.at(box.coordinates, box.sizes, bin, sample)
            counts, pixels = found.count, [pixel for pixel, _ in found.taps]
        else:
            assert isinstance(self.geometry, Separable)
            found = self.geometry.along(self.span(box, *axes), bins["PQ"[axes[0]]], *sample)
            counts, pixels = [found.count], [[pixel] for pixel, _ in found.taps]
        return Placed(
            list(map(index, counts)),
            [list(map(index, pixel)) for pixel in pixels],
            [None if weight is None else self.number(weight) for _, weight in found.taps],
            found.inside if isinstance(found.inside, Value) else constant(found.inside, i1),
            self.geometry.site.valid,
            box,
            self.geometry.site.seeds,
        )

    def span(self, box: Box, axis: int) -> Span:
        if len(box.coordinates) < 4:
            raise IRError(
                f"{self.op.name}: scaled() of a Separable must give x1, y1, x2 and y2 first, "
                f"got {len(box.coordinates)} numbers"
            )
        start, end = box.coordinates[1 - axis : 4 : 2]
        bins = self.op.option("size")[axis] if self.definition.has_size else self.sizes[2 + axis]
        return Span(start, end, box.sizes[axis], bins, axis, box.coordinates[4:], box.scalar)

    def label(self, suffix: str = "") -> str:
        return self.op.name.rpartition(".")[2] + suffix


def _true() -> Value:
    return constant(True, i1)
