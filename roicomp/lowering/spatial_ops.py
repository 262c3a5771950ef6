"""Lower spatial softmax and soft-argmax: a few sums for each map, then what the op makes of them.

Nothing as large as the input is stored but the result. Axes: `n` image, `f` field, `s` pixel.
"""

from collections.abc import Callable, Sequence

import numpy as np
from xdsl.dialects.builtin import f64
from xdsl.ir import SSAValue

from roicomp.lowering.dsl import (
    Value,
    arithmetic_type,
    constant,
    fold,
    maximum,
    maximum_or_nan,
    muladd,
    where,
)
from roicomp.lowering.functions import LOG2_E, exp2_of_negative
from roicomp.lowering.tensors import Tensor, same_size, tabulate, tabulate_many
from roicomp_dialects.roi.spatial_ops import SoftArgmaxOp, SpatialOp
from roicomp_dialects.roi.types import DENSE_LAYOUTS, layout_of
from roicomp_dialects.syntax import element_of

Factors = Callable[[Value, Value, Value], Sequence[Value]]


class SpatialLowering:
    """A pixel's probability is `mass(pixel) * share[n, f]`, where mass is relative to its own map's peak."""

    def __init__(self, op: SpatialOp, tensors: dict[SSAValue, Tensor]):
        self.op, self.temperature = op, tensors[op.temperature]
        self.shape = tensors[op.input].sizes
        self.maps, self.pixels = self.shape[:2], self.shape[2] * self.shape[3]
        self.float = arithmetic_type(element_of(op.input))
        self.input = self.flat(tensors[op.input])
        self.cotangent = None if op.cotangent is None else tensors[op.cotangent]
        self.softmax = op.option("softmax") is not False

    def flat(self, tensor: Tensor) -> Tensor:
        """[N, F, 1, H*W], so that short rows waste no vector lanes."""
        dense = tensor if tensor.layout in DENSE_LAYOUTS else tensor.copied("contiguous")
        return dense.reshaped([*self.maps, constant(1), self.pixels])

    def lower(self) -> Tensor:
        same_size(self.temperature.sizes[0], self.maps[1], f"{self.op.name}: temperatures and fields")
        argmax = isinstance(self.op, SoftArgmaxOp)
        if self.cotangent is None:
            return self.soft_argmax() if argmax else self.probabilities()
        for size, expected in zip(self.cotangent.sizes, (*self.maps, constant(2)) if argmax else self.shape):
            same_size(size, expected, f"{self.op.name}: the sizes of the gradient and of the result")
        slope = self.logit_slope(self.position_slope() if argmax else self.probability_slope())
        if self.op.option("wrt") == "input":
            return self.per_pixel("softmax_grad", lambda n, f, s: slope(n, f, s) * self.inverse(f))
        return self.temperature_gradient(slope)

    def inverse(self, f: Value) -> Value:
        return 1 / self.temperature[f].to(self.float)

    def sign(self, f: Value) -> Value:
        return where(self.inverse(f) < 0, constant(-1, self.float), 1)

    def value(self, n: Value, f: Value, s: Value) -> Value:
        return self.input.widened(n, f, 0, s)

    def mass(self, n: Value, f: Value, s: Value, peak: Value) -> Value:
        if not self.softmax:
            return self.value(n, f, s) * self.inverse(f)
        # Subtracting before scaling keeps large logits exact.
        return exp2_of_negative((self.value(n, f, s) - peak * self.sign(f)) * (self.inverse(f) * LOG2_E))

    def lowest(self) -> Value:
        """A finite floor for peaks, so that a map of -inf has no mass rather than NaN."""
        return constant(float(np.finfo(np.float64 if self.float == f64 else np.float32).min), self.float)

    def sum(self, axis: str, count: Value, term: Callable[[Value], Value]) -> Value:
        return fold(axis, "reduce", count, [constant(0, self.float)], lambda k, total: [total + term(k)])[0]

    def measure(self, factors: Factors, count: int) -> list[Tensor]:
        """Set `peak` and `share`, and give each map's sum of mass times each of `count` factors."""

        def sums(n: Value, f: Value) -> list[Value]:
            def raise_peak(s: Value, peak: Value) -> list[Value]:
                return [maximum_or_nan(peak, self.value(n, f, s) * self.sign(f))]

            def add(s: Value, total: Value, *moments: Value) -> list[Value]:
                mass = self.mass(n, f, s, peak)
                return [
                    total + mass,
                    *(muladd(mass, x, moment) for x, moment in zip(factors(n, f, s), moments)),
                ]

            peak = self.lowest()
            if self.softmax:
                (peak,) = fold("s", "reduce", self.pixels, [peak], raise_peak)
            return [peak, *fold("s", "reduce", self.pixels, [constant(0, self.float)] * (1 + count), add)]

        self.peak, total, *moments = tabulate_many("moments", self.maps, sums, "nf")
        if self.softmax and self.op.option("joint"):
            self.share = self.joint_share(total)
        else:
            self.share = tabulate(
                "share", self.maps, lambda n, f: 1 / total[n, f] if self.softmax else constant(1, self.float)
            )
        return moments

    def joint_share(self, total: Tensor) -> Tensor:
        def logit(n: Value, f: Value) -> Value:
            return self.peak[n, f].to(f64) * abs(1 / self.temperature[f].to(f64))

        def scale(n: Value, f: Value, highest: Value) -> Value:
            return exp2_of_negative((logit(n, f) - highest) * LOG2_E).to(self.float)

        def over_fields(n: Value) -> list[Value]:
            def raise_peak(f: Value, peak: Value) -> list[Value]:
                return [maximum_or_nan(peak, logit(n, f))]

            (highest,) = fold("k", "reduce", self.maps[1], [constant(-np.inf, f64)], raise_peak)
            return [highest, self.sum("k", self.maps[1], lambda f: total[n, f] * scale(n, f, highest))]

        highest, whole = tabulate_many("joint", self.maps[:1], over_fields)
        return tabulate("share", self.maps, lambda n, f: scale(n, f, highest[n]) / whole[n])

    def probability(self, n: Value, f: Value, s: Value) -> Value:
        return self.mass(n, f, s, self.peak[n, f]) * self.share[n, f]

    def per_pixel(self, label: str, element: Callable[[Value, Value, Value], Value]) -> Tensor:
        result = self.op.result
        sizes = [*self.maps, constant(1), self.pixels]
        flat = tabulate(
            label,
            sizes,
            lambda n, f, _, s: element(n, f, s).to(element_of(result)),
            "nfus",
            layout_of(result),
        )
        return flat.reshaped(self.shape)

    def probabilities(self) -> Tensor:
        self.measure(lambda n, f, s: (), 0)
        return self.per_pixel("softmax", self.probability)

    def grid(self) -> list[Tensor]:
        """Each pixel's two coordinates, in the result's order."""

        def coordinate(position: Value, size: Value) -> Value:
            if not self.op.option("normalized"):
                return position.to(self.float)
            last = maximum(size - 1, 1).to(self.float)
            return (position.to(self.float) * 2 - last) / last

        height, width = self.shape[2:]
        x, y = tabulate_many(
            "grid", [height, width], lambda h, w: [coordinate(w, width), coordinate(h, height)]
        )
        return [
            axis.reshaped([self.pixels]) for axis in ((x, y) if self.op.option("order") == "xy" else (y, x))
        ]

    def soft_argmax(self) -> Tensor:
        grid = self.grid()
        first, second = self.measure(lambda n, f, s: [axis[s] for axis in grid], 2)

        def element(n: Value, f: Value, k: Value) -> Value:
            return (where(k.equals(0), first[n, f], second[n, f]) * self.share[n, f]).to(
                element_of(self.op.result)
            )

        return tabulate("soft_argmax", [*self.maps, constant(2)], element)

    def position_slope(self) -> Callable[[Value, Value, Value], Value]:
        """The loss's slope along each pixel's probability, for soft-argmax."""
        (first, second), cotangent = self.grid(), self.cotangent
        assert cotangent
        return lambda n, f, s: muladd(
            cotangent.widened(n, f, 0), first[s], cotangent.widened(n, f, 1) * second[s]
        )

    def probability_slope(self) -> Callable[[Value, Value, Value], Value]:
        assert self.cotangent
        cotangent = self.flat(self.cotangent)
        return lambda n, f, s: cotangent.widened(n, f, 0, s)

    def logit_slope(
        self, slope: Callable[[Value, Value, Value], Value]
    ) -> Callable[[Value, Value, Value], Value]:
        """Pull a slope back through the softmax: p * (slope - mean slope)."""
        if not self.softmax:
            return slope
        (moment,) = self.measure(lambda n, f, s: [slope(n, f, s)], 1)

        def part(n: Value, f: Value) -> Value:
            return moment[n, f] * self.share[n, f]

        if self.op.option("joint"):
            mean = tabulate(
                "mean", self.maps[:1], lambda n: self.sum("k", self.maps[1], lambda f: part(n, f))
            )
            return lambda n, f, s: self.probability(n, f, s) * (slope(n, f, s) - mean[n])
        return lambda n, f, s: self.probability(n, f, s) * (slope(n, f, s) - part(n, f))

    def temperature_gradient(self, slope: Callable[[Value, Value, Value], Value]) -> Tensor:
        def term(n: Value, f: Value, s: Value) -> Value:
            value, logit_slope = self.value(n, f, s), slope(n, f, s)
            if self.softmax and not self.op.option("joint"):
                # One map's slopes sum to 0, so measuring from its peak changes nothing but the rounding.
                value = value - self.peak[n, f] * self.sign(f)
            return where(logit_slope.equals(0), 0, logit_slope * value)

        per_map = tabulate(
            "moments", self.maps, lambda n, f: self.sum("s", self.pixels, lambda s: term(n, f, s)), "nf"
        )

        def element(f: Value) -> Value:
            total = self.sum("k", self.maps[0], lambda n: per_map[n, f])
            return (-total * self.inverse(f) * self.inverse(f)).to(self.temperature.element)

        return tabulate("temperature_grad", self.maps[1:], element)
