"""exp, sine, cosine and rounding as arithmetic, since LLVM would call libm once for each lane."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from xdsl.dialects.builtin import f32, f64, i32, i64
from xdsl.ir import Attribute

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, bitcast, clamp, constant, maximum, muladd, where
from roicomp.ir.dual import Dual

LOG2_E = math.log2(math.e)

_FORMATS = {f32: (i32, 23, 127), f64: (i64, 52, 1023)}
"""The integer of the same width, the mantissa's bits and the exponent's bias."""

# Each constant is split so that its first part times a small integer is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4
_HALF_PI_HIGH, _HALF_PI_LOW = 1.570796325802803, 9.920935796805404e-10


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = muladd(total, x, coefficient)
    return total


def with_sign_of(x: Value, size: Value) -> Value:
    """`size` must not be negative."""
    integer = _FORMATS[x.type][0]
    return bitcast(bitcast(x, integer) & -(2 ** (integer.bitwidth - 1)) | bitcast(size, integer), x.type)


def round_unsigned(x: Value) -> Value:
    """For x >= 0. Adding 2^mantissa rounds to a whole number, with ties to the even one."""
    whole = 2.0 ** _FORMATS[x.type][1]
    return where(x < whole, x + whole - whole, x)


def round_half_even(x: Value) -> Value:
    return with_sign_of(x, round_unsigned(abs(x)))


def _rounder(x: Value) -> float:
    """Adding this rounds to an integer and leaves it, biased as an exponent, in the lowest bits."""
    _, mantissa, bias = _FORMATS[x.type]
    return 1.5 * 2**mantissa + bias


def _power_of_two(rounded: Value) -> Value:
    integer, mantissa, _ = _FORMATS[rounded.type]
    return bitcast(bitcast(rounded, integer) << mantissa, rounded.type)


@cache
def _fraction_coefficients(type: Attribute) -> list[float]:
    """Of 2^f on [-0.5, 0.5], to about an ulp. Exact at 0."""
    if type == f64:
        return [math.log(2) ** k / math.factorial(k) for k in range(14)]
    slope = np.polynomial.Chebyshev.interpolate(lambda f: np.expm1(f * math.log(2)) / f, 5, (-0.5, 0.5))
    return [1.0, *map(float, slope.truncate(5).convert(kind=np.polynomial.Polynomial).coef)]


def split_exp2(x: Value) -> tuple[Value, Value]:
    """2^n and f, where x = n + f and |f| <= 0.5. The whole number n must be in the range of exponents."""
    rounded = x + _rounder(x)
    return _power_of_two(rounded), x - (rounded - _rounder(x))


def exp2_of_negative(x: Value) -> Value:
    """2^x for x <= 0, with subnormal results flushed to 0."""
    power, fraction = split_exp2(maximum(x, -_FORMATS[x.type][2]))
    return polynomial(fraction, _fraction_coefficients(x.type)) * power


def exp(x: Value) -> Value:
    limit = 1.5 * _FORMATS[x.type][2] * math.log(2)
    x = clamp(x, -limit, limit)
    n = muladd(x, LOG2_E, _rounder(x)) - _rounder(x)
    fraction = muladd(n, -_LN2_LOW, muladd(n, -_LN2_HIGH, x)) * LOG2_E
    # Scaling in two steps reaches subnormals and infinity.
    half = muladd(n, 0.5, _rounder(x))
    rest = n - (half - _rounder(x)) + _rounder(x)
    return polynomial(fraction, _fraction_coefficients(x.type)) * _power_of_two(half) * _power_of_two(rest)


def sin_cos(angle: Any) -> tuple[Any, Any]:
    """Computed in float64 and rounded to the angle's type, for |angle| <= 2^22."""
    if isinstance(angle, Dual):
        sin, cos = sin_cos(angle.value)
        return Dual(sin, cos * angle.slope), Dual(cos, -sin * angle.slope)
    x = angle.to(f64)
    quarters = (x * (2 / math.pi) + 0.5).floor()
    x = x - quarters * _HALF_PI_HIGH - quarters * _HALF_PI_LOW
    sin = x * polynomial(x * x, [(-1) ** k / math.factorial(2 * k + 1) for k in range(9)])
    cos = polynomial(x * x, [(-1) ** k / math.factorial(2 * k) for k in range(10)])
    quadrant = quarters.to(INDEX)
    odd, opposite = (quadrant & 1).differs(0), (quadrant & 2).differs(0)
    sin, cos = where(odd, cos, sin), where(odd, -sin, cos)
    return where(opposite, -sin, sin).to(angle.type), where(opposite, -cos, cos).to(angle.type)
