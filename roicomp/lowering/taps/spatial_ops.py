"""Lower spatial softmax and soft-argmax: a few sums for each map, then what the op makes of them.

Axes: `n` image, `f` field, and `u`, `s` for pixel s of stretch u. A stretch is a whole map, so that short
rows waste no vector lanes, or one row of a large map, so that the grid of positions stays small.
"""

from collections.abc import Callable, Sequence

import numpy as np
from xdsl.dialects.builtin import f64
from xdsl.ir import SSAValue

from roicomp.ir.dsl import (
    Value,
    arithmetic_type,
    choose,
    constant,
    fori_loop,
    maximum,
    maximum_or_nan,
    muladd,
    require,
    where,
)
from roicomp.ir.elementary import LOG2_E, exp2_of_negative
from roicomp.ir.roles import CHUNK, FIELD, IMAGE, PIXEL
from roicomp.ir.tensors import Tensor, generate, generate_many, same_size
from roicomp.lowering.taps.views import maps_in_place
from roicomp_dialects.roi.spatial_ops import SpatialOp
from roicomp_dialects.roi.tensor_ops import SliceOp
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import element_of

LONG_ROW, LARGE_MAP, HUGE_MAP = 192, 2**15, 2**18
FEW_FIELDS = 8
PER_MAP, PER_PIXEL = (IMAGE, FIELD), (IMAGE, FIELD, CHUNK, PIXEL)
PerMap = Callable[[Value, Value], Value]
PerPixel = Callable[[Value, Value, Value, Value], Value]


def _reader(tensor: Tensor, *leading: int) -> Callable[..., Value]:
    return lambda *at: tensor.widened(*leading, *at)


def _dot(a: Sequence[Value], b: Sequence[Value]) -> Value:
    return muladd(a[0], b[0], _dot(a[1:], b[1:])) if a[1:] else a[0] * b[0]


class SpatialLowering:
    """A pixel's probability is its `mass` times its map's `share`. The map's `peak` value has a mass of 1."""

    peak: PerMap
    share: PerMap
    mass: PerPixel

    def __init__(self, op: SpatialOp, tensors: dict[SSAValue, Tensor]):
        self.op, self.temperature = op, tensors[op.temperature]
        self.cotangent, self.saved = (None if x is None else tensors[x] for x in (op.cotangent, op.saved))
        self.shape, self.float = tensors[op.input].sizes, arithmetic_type(element_of(op.input))
        self.maps, (height, width) = self.shape[:2], self.shape[2:]
        self.argmax, self.softmax = op.definition.gives_positions, op.option("softmax") is not False
        self.limits = np.finfo(np.float64 if self.float == f64 else np.float32)
        self.check_sizes()
        # A check makes its loop serial, so it gets a nest and an axis of its own, not meant for schedules.
        generate_many("check", self.maps[1:], self.check_temperature, ["field"])
        self.rows_in_stretch, self.stretches = height, constant(1)
        if self.argmax:
            by_rows = height * width >= where(width >= LONG_ROW, LARGE_MAP, HUGE_MAP)
            self.rows_in_stretch, self.stretches = where(by_rows, 1, height), where(by_rows, height, 1)
        self.sizes = [*self.maps, self.stretches, self.rows_in_stretch * width]
        # Channels-last maps are transposed first, unless reading them in place gains: a softmax's result is
        # contiguous anyway, and each of a few fields would be summed in a pass over them all.
        in_place = self.argmax and (self.saved or (self.maps[1].known or 0) > FEW_FIELDS)
        self.layout = "channels_last" if in_place and layout_of(op.input) == "channels_last" else "contiguous"
        self.value = self.input_reader(op.input, tensors)
        self.inverse = generate("inverse", self.maps[1:], self.inverse_temperature)

    def is_valid(self, temperature: Value) -> Value:
        """A subnormal one is not, since its inverse overflows."""
        return (temperature >= float(self.limits.smallest_normal)) & (temperature <= float(self.limits.max))

    def check_temperature(self, f: Value) -> list[Value]:
        t = self.temperature[f].to(self.float)
        bounds = f"{self.limits.smallest_normal:.2g} to {self.limits.max:.2g}"
        message = f"temperature must be finite and positive ({bounds}), got {{0}} for field {{1}}"
        require(self.is_valid(t), message, t.to(f64), f)
        return []

    def inverse_temperature(self, f: Value) -> Value:
        """NaN for a bad one, since a GPU cannot raise."""
        t = self.temperature[f].to(self.float)
        return where(self.is_valid(t), 1 / t, np.nan)

    def check_sizes(self) -> None:
        name, (height, width) = self.op.name, self.shape[2:]
        message = f"{name}: H and W must be 1 or more, got {{0}} and {{1}}"
        require((height > 0) & (width > 0), message, height, width)
        same_size(self.temperature.sizes[0], self.maps[1], f"{name}: temperatures and fields")
        result = (*self.maps, constant(2)) if self.argmax else self.shape
        for size, expected in zip(self.cotangent.sizes if self.cotangent else (), result):
            same_size(size, expected, f"{name}: the sizes of the gradient and of the result")
        saved = (constant(4), *self.maps) if self.argmax else self.shape
        for size, expected in zip(self.saved.sizes if self.saved else (), saved):
            same_size(size, expected, f"{name}: the sizes of the saved values and of the input")

    def in_stretches(self, tensor: Tensor) -> PerPixel:
        dense = tensor if tensor.layout == self.layout else tensor.copied(self.layout)
        regrouped = dense.reshaped([*dense.sizes[:2], *self.sizes[2:]])
        return lambda *at: regrouped[at].to(self.float)

    def input_reader(self, x: SSAValue, tensors: dict[SSAValue, Tensor]) -> PerPixel:
        """A slice of the images or fields leaves each map whole, so it is read where it lies."""
        if not (isinstance(op := x.owner, SliceOp) and op.option("axis") < 2 and self.layout == "contiguous"):
            return self.in_stretches(maps_in_place([x], tensors)[x])
        read, start, step = self.input_reader(op.input, tensors), Value(op.start), op.option("step")
        if op.option("axis") == 0:
            return lambda n, f, u, s: read(start + n * step, f, u, s)
        return lambda n, f, u, s: read(n, start + f * step, u, s)

    def lower(self) -> list[Tensor]:
        if self.cotangent is None:
            return self.soft_argmax() if self.argmax else self.probabilities()
        if self.op.option("wrt") == "input":
            return self.results("softmax_grad", self.logit_slope(self.cotangent, lambda f: self.inverse[f]))
        return [self.temperature_gradient(self.logit_slope(self.cotangent, lambda f: 1))]

    def per_map(self, label: str, element: PerMap) -> PerMap:
        return _reader(generate(label, self.maps, element, PER_MAP))

    def results(self, label: str, element: PerPixel) -> list[Tensor]:
        """The same values, in the type and layout of each of the op's results."""

        def elements(*at: Value) -> list[Value]:
            value = element(*at)
            return [value.to(element_of(result)) for result in self.op.results]

        flat = generate_many(label, self.sizes, elements, PER_PIXEL, self.layout)
        return [
            (y if y.layout == layout_of(result) else y.copied(layout_of(result))).reshaped(self.shape)
            for y, result in zip(flat, self.op.results)
        ]

    def sums(self, axis: str, count: Value, terms: int, add: Callable[..., Sequence[Value]]) -> list[Value]:
        return fori_loop(axis, "reduce", count, [constant(0, self.float)] * terms, add)

    def sum(self, axis: str, count: Value, term: Callable[[Value], Value]) -> Value:
        return self.sums(axis, count, 1, lambda k, total: [total + term(k)])[0]

    def find_peak(self, n: Value, f: Value) -> Value:
        """It is finite, so that a map of -inf has no mass rather than NaN."""
        lowest = constant(float(self.limits.min), self.float)

        def over_stretch(u: Value, peak: Value) -> list[Value]:
            def raise_peak(s: Value, best: Value) -> list[Value]:
                return [maximum_or_nan(best, self.value(n, f, u, s))]

            return fori_loop(PIXEL, "reduce", self.sizes[3], [peak], raise_peak)

        return (
            fori_loop(CHUNK, "reduce", self.stretches, [lowest], over_stretch)[0] if self.softmax else lowest
        )

    def mass_below(self, peak: Value, n: Value, f: Value, u: Value, s: Value) -> Value:
        if not self.softmax:
            return self.value(n, f, u, s) * self.inverse[f]
        # Subtracting before scaling keeps large logits exact.
        return exp2_of_negative((self.value(n, f, u, s) - peak) * (self.inverse[f] * LOG2_E))

    def weigh(self) -> None:
        """Set `peak` and `mass`. Masses are a tensor where a schedule can hold them a map at a time."""
        self.peak = self.per_map("peak", self.find_peak)
        self.mass = lambda n, f, u, s: self.mass_below(self.peak(n, f), n, f, u, s)
        if self.saved and self.argmax:
            self.peak, self.share = _reader(self.saved, 0), _reader(self.saved, 1)
        elif self.saved:
            self.mass = self.in_stretches(self.saved)
        elif self.layout == "contiguous" and not self.op.option("joint"):
            self.mass = _reader(generate("mass", self.sizes, self.mass, PER_PIXEL, role="exp"))

    def moments(self, n: Value, f: Value, mass: PerPixel, factors: Sequence[PerPixel]) -> list[Value]:
        """A map's total mass, then its sum of mass times each factor."""

        def add_stretch(u: Value, *totals: Value) -> list[Value]:
            def add(s: Value, total: Value, *moments: Value) -> list[Value]:
                weight = mass(n, f, u, s)
                return [total + weight, *(muladd(weight, x(n, f, u, s), m) for x, m in zip(factors, moments))]

            return [a + b for a, b in zip(totals, self.sums(PIXEL, self.sizes[3], len(totals), add))]

        return self.sums(CHUNK, self.stretches, 1 + len(factors), add_stretch)

    def measure(self, factors: Sequence[PerPixel]) -> list[PerMap]:
        """Set `share`, and give each map's sum of probability times each factor."""
        total, *moments = generate_many(
            "moments", self.maps, lambda n, f: self.moments(n, f, self.mass, factors), PER_MAP
        )
        return self.normalise(total, moments)

    def normalise(self, total: Tensor, moments: Sequence[Tensor]) -> list[PerMap]:
        if self.saved or not self.softmax:
            self.share = lambda n, f: constant(1, self.float)
        elif self.op.option("joint"):
            self.share = self.joint_share(total)
        else:
            self.share = self.per_map("share", lambda n, f: 1 / total[n, f])

        def mean(moment: Tensor) -> PerMap:
            return lambda n, f: moment[n, f] * self.share(n, f)

        return list(map(mean, moments))

    def joint_share(self, total: Tensor) -> PerMap:
        def logit(n: Value, f: Value) -> Value:
            return self.peak(n, f).to(f64) / self.temperature[f].to(f64)

        def scale(n: Value, f: Value, highest: Value) -> Value:
            return exp2_of_negative((logit(n, f) - highest) * LOG2_E).to(self.float)

        def over_fields(n: Value) -> list[Value]:
            def raise_peak(f: Value, peak: Value) -> list[Value]:
                return [maximum_or_nan(peak, logit(n, f))]

            (highest,) = fori_loop("k", "reduce", self.maps[1], [constant(-np.inf, f64)], raise_peak)
            return [highest, self.sum("k", self.maps[1], lambda f: total[n, f] * scale(n, f, highest))]

        highest, whole = generate_many("joint", self.maps[:1], over_fields)
        return self.per_map("share", lambda n, f: scale(n, f, highest[n]) / whole[n])

    def probabilities(self) -> list[Tensor]:
        self.weigh()
        self.measure([])
        return self.results("softmax", lambda n, f, u, s: self.mass(n, f, u, s) * self.share(n, f))

    def grid(self) -> list[PerPixel]:
        """Each pixel's two coordinates, in the result's order."""
        height, width = self.shape[2:]

        def coordinate(position: Value, size: Value) -> Value:
            if not self.op.option("normalized"):
                return position.to(self.float)
            last = maximum(size - 1, 1).to(self.float)
            return (position.to(self.float) * 2 - last) / last

        columns = generate("columns", [width], lambda w: coordinate(w, width))
        rows = generate("rows", [height], lambda h: coordinate(h, height))
        whole = self.stretches.equals(1)
        tables = generate_many(
            "grid", [self.rows_in_stretch, width], lambda h, w: [columns[w], where(whole, rows[h], 0)]
        )
        x, y = (table.reshaped(self.sizes[3:]) for table in tables)
        grid: list[PerPixel] = [lambda n, f, u, s: x[s], lambda n, f, u, s: y[s] + where(whole, 0, rows[u])]
        return grid if self.op.option("order") == "xy" else grid[::-1]

    def soft_argmax(self) -> list[Tensor]:
        grid = self.grid()

        def sums(n: Value, f: Value) -> list[Value]:
            peak = self.find_peak(n, f)
            return [peak, *self.moments(n, f, lambda *at: self.mass_below(peak, *at), grid)]

        peak, total, *moments = generate_many("moments", self.maps, sums, PER_MAP)
        self.peak = _reader(peak)
        position = self.normalise(total, moments)

        def element(n: Value, f: Value, k: Value) -> Value:
            return choose(k, [axis(n, f) for axis in position]).to(element_of(self.op.results[0]))

        def saved(k: Value, n: Value, f: Value) -> Value:
            return choose(k, [each(n, f) for each in (self.peak, self.share, *position)])

        return [
            generate("soft_argmax", [*self.maps, constant(2)], element),
            generate("saved", [constant(4), *self.maps], saved),
        ]

    def logit_slope(self, cotangent: Tensor, factor: Callable[[Value], Value | int]) -> PerPixel:
        """The loss's slope along a pixel's logit, p * (slope along p - its mean), times a factor."""
        terms = self.grid() if self.argmax else [self.in_stretches(cotangent)]

        def weights(n: Value, f: Value) -> list[Value]:
            """The slope along p is the terms' sum, with these weights."""
            return [cotangent.widened(n, f, k) for k in (0, 1)] if self.argmax else [constant(1, self.float)]

        def slope(n: Value, f: Value, u: Value, s: Value) -> Value:
            return _dot(weights(n, f), [term(n, f, u, s) for term in terms])

        if not self.softmax:
            return lambda n, f, u, s: slope(n, f, u, s) * factor(f)
        self.weigh()
        means = (
            [_reader(self.saved, k) for k in (2, 3)] if self.argmax and self.saved else self.measure(terms)
        )
        if self.op.option("joint"):

            def over_fields(n: Value) -> Value:
                return self.sum(
                    "k", self.maps[1], lambda f: _dot(weights(n, f), [mean(n, f) for mean in means])
                )

            whole = generate("mean", self.maps[:1], over_fields)
            return lambda n, f, u, s: (
                self.mass(n, f, u, s) * (slope(n, f, u, s) - whole[n]) * (self.share(n, f) * factor(f))
            )

        def scales(n: Value, f: Value) -> list[Value]:
            return [weight * self.share(n, f) * factor(f) for weight in weights(n, f)]

        tables = generate_many("scales", self.maps, scales, PER_MAP)

        def element(n: Value, f: Value, u: Value, s: Value) -> Value:
            # Subtracting first gives exactly 0 where one pixel has all the mass, however large the factor.
            centred = [term(n, f, u, s) - mean(n, f) for term, mean in zip(terms, means)]
            return self.mass(n, f, u, s) * _dot([table[n, f] for table in tables], centred)

        return element

    def temperature_gradient(self, slope: PerPixel) -> Tensor:
        def term(n: Value, f: Value, u: Value, s: Value) -> Value:
            value, logit_slope = self.value(n, f, u, s), slope(n, f, u, s)
            if self.softmax and not self.op.option("joint"):
                # One map's slopes sum to 0, so measuring from its peak changes nothing but the rounding.
                value = value - self.peak(n, f)
            return where(logit_slope.equals(0), 0, logit_slope * value)

        per_map = self.per_map("moments", lambda n, f: self.moments(n, f, term, [])[0])

        def element(f: Value) -> Value:
            total = self.sum("k", self.maps[0], lambda n: per_map(n, f))
            return (-total * self.inverse[f] * self.inverse[f]).to(self.temperature.element)

        return generate("temperature_grad", self.maps[1:], element)
