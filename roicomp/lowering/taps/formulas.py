"""What each elementwise op computes, on float32, float64 or 64-bit integers."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects import math as math_ops
from xdsl.dialects.builtin import f32, f64, i32, i64
from xdsl.ir import Attribute

from roicomp.ir import dsl
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import (
    Value,
    bitcast,
    branch,
    clamp,
    constant,
    fori_loop,
    is_nan,
    muladd,
    result_of,
    where,
)
from roicomp.ir.elementary import LOG2_E, exp, polynomial, round_half_even, split_exp2, with_sign_of
from roicomp_dialects.declarations import tensor_ops as ops
from roicomp_dialects.declarations.tensor import ElementwiseDef

INT64_MIN = -(2**63)
TURNS_PER_RADIAN = 0x28BE60DB_9391054A_7F09D5F4_7D4D3770_36D8A566_4F10E410_7F9458EA
"""1/2π, times 2^224."""

Formula = Callable[..., Value]
Formulas = dict[ElementwiseDef, Formula]


def _limits(x: Value) -> np.finfo:
    return np.finfo(np.float32 if x.type == f32 else np.float64)


def _series(x: Value, coefficient: Callable[[int], float], terms: int) -> Value:
    """The sum of coefficient(k) * x^k."""
    return polynomial(x, [*map(coefficient, range(terms))])


def _logarithm(x: Value, of_two: float, of_e: float, result: Attribute | None = None) -> Value:
    """With x = m * 2^n and m near 1, ln(m) = 2 atanh((m - 1) / (m + 1)). Exact at powers of 2.

    A float64 `result` for a float32 has a dozen more correct bits.
    """
    limits, integer, result = _limits(x), i32 if x.type == f32 else i64, result or x.type
    subnormal = x < float(limits.smallest_normal)
    bits = bitcast(where(subnormal, x * 2.0**limits.nmant, x), integer)
    n = (bits - int(limits.dtype.type(math.sqrt(0.5)).view(f"i{limits.dtype.itemsize}"))) >> limits.nmant
    m = bitcast(bits - (n << limits.nmant), x.type).to(result)
    s, terms = (m - 1) / (m + 1), 11 if x.type == f64 else 7 if result == f64 else 5
    exponent = (n - where(subnormal, constant(limits.nmant, integer), 0)).to(i32).to(x.type)
    exponent = where(x.equals(0), -math.inf, where(x < 0, math.nan, where(x < math.inf, exponent, x)))
    return muladd(exponent.to(result), of_two, s * _series(s * s, lambda k: 2 * of_e / (2 * k + 1), terms))


def _exp2_minus_one(f: Value, terms: int) -> Value:
    """For |f| <= 0.5."""
    return f * _series(f, lambda k: math.log(2) ** (k + 1) / math.factorial(k + 1), terms)


def _tanh(x: Value) -> Value:
    """With t = exp(2|x|) - 1, worked out so that nothing cancels near 0, it is t / (t + 2)."""
    power, fraction = split_exp2(dsl.minimum(abs(x), 20) * (2 * LOG2_E))
    t = muladd(power, _exp2_minus_one(fraction, 7 if x.type == f32 else 13), power - 1)
    return with_sign_of(x, t / (t + 2))


def _sine(phase: float, x: Value) -> Value:
    """sin(x + phase * π), of a float32.

    Its product with 29 bits of 1/2π is exact in float64, so whole turns drop out exactly.
    """
    wide, rounder = x.to(f64), 1.5 * 2**52

    def in_pieces() -> list[Value]:
        bits = [(TURNS_PER_RADIAN >> (224 - 29 * k)) % 2**29 / 2 ** (29 * k) for k in range(1, 8)]
        first, *rest = (2 * (turns - (turns + 0.5).floor()) for turns in (wide * each for each in bits))
        return [first, reduce(operator.add, rest)]

    def in_two() -> list[Value]:
        first, rest = divmod(TURNS_PER_RADIAN, 2**195)
        return [wide * (first / 2**28), wide * (rest / 2**223)]

    head, tail = branch(abs(x) > 2**20, in_pieces, in_two)  # their sum is the angle over π
    rounded = head + (tail + phase) + rounder
    t = head - (rounded - rounder - phase) + tail
    sine = t * _series(t * t, lambda k: (-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1), 7)
    return bitcast(bitcast(sine, i64) ^ (bitcast(rounded, i64) << 63), f64).to(f32)


def _power(a: Value, b: Value) -> Value:
    """For float32: 2^(b log2|a|) in float64, with C's special cases."""
    power, fraction = split_exp2(clamp(b.to(f64) * _logarithm(abs(a), 1, LOG2_E, f64), -200, 200))
    size = where(
        abs(a).equals(1) | b.equals(0), 1, muladd(power, _exp2_minus_one(fraction, 8), power).to(f32)
    )
    whole = b.floor().equals(b)
    size = where(whole & (b * 0.5).floor().differs(b * 0.5), with_sign_of(a, size), size)
    return where((a < 0) & (a > -math.inf) & ~whole, math.nan, size)


def _or_library(formula: Formula, op: Any) -> Formula:
    """Nothing wider makes a formula exact for float64, so that calls the C library for each lane."""
    return lambda *x: formula(*x) if x[0].type == f32 else result_of(op(*dsl.unwrap(x)))


def _remainder(a: Value, b: Value) -> Value:
    """C's fmod, which is exact: long division of the mantissas, ten bits at a time."""

    def parts(x: Value) -> tuple[Value, Value]:
        bits = bitcast(abs(x).to(f64), i64)
        exponent = dsl.maximum(bits >> 52, 1)
        return bits - ((exponent - 1) << 52), exponent

    (dividend, high), (divisor, low) = parts(a), parts(b)
    gap = dsl.maximum(high - low, 0)

    def step(k: Value, rest: Value) -> list[Value]:
        return [(rest << dsl.minimum(gap - k.to(i64) * 10, 10)) % divisor]

    (rest,) = fori_loop("digit", "ordered", (gap // 10 + 1).to(INDEX), [dividend], step)
    size = (rest.to(f64) * 2.0**-52 * bitcast(low << 52, f64)).to(a.type)
    defined = (abs(a) < math.inf) & (abs(b) > 0)
    return where(defined, where(abs(a) < abs(b), a, where(a < 0, -size, size)), math.nan)


def _floored(remainder: Value, b: Value) -> Value:
    """Whether a division that truncates must go one step further to round down."""
    return remainder.differs(0) & ((remainder < 0) ^ (b < 0))


def _float_mod(a: Value, b: Value) -> Value:
    remainder = _remainder(a, b)
    zero = where(b < 0, constant(-0.0, b.type), 0)
    return where(remainder.equals(0), zero, where(_floored(remainder, b), remainder + b, remainder))


def _float_floor_div(a: Value, b: Value) -> Value:
    """As in Python, it goes by the exact remainder: 1 // 0.1 is 9."""
    remainder = _remainder(a, b)
    quotient = (a - remainder) / b - where(_floored(remainder, b), constant(1, b.type), 0)
    nearest = where(quotient - quotient.floor() > 0.5, quotient.floor() + 1, quotient.floor())
    return where(b.equals(0), a / b, where(quotient.equals(0), a / b * 0, nearest))


def _integer_floor_div(a: Value, b: Value) -> Value:
    return where(b.equals(0), 0, where(_floored(a % b, b), a // b - 1, a // b))


def _unsigned_div(a: Value, b: Value) -> Value:
    return where(b.equals(0), 0, result_of(arith.DivUIOp(a.ssa, where(b.equals(0), 1, b).ssa)))


def _integer_mod(divide: Formula) -> Formula:
    return lambda a, b: where(b.equals(0), 0, a - divide(a, b) * b)


def _select(a: Value, b: Value, x: Value, y: Value, predicate: str) -> Value:
    return where({"gt": operator.gt, "ge": operator.ge, "eq": Value.equals}[predicate](a, b), x, y)


def _unsigned(extreme: Formula) -> Formula:
    """Comparisons are signed. With its top bit flipped, a uint64 compares as it should."""
    return lambda a, b: extreme(a ^ INT64_MIN, b ^ INT64_MIN) ^ INT64_MIN


FLOAT_FORMULAS: Formulas = {
    ops.EXP: exp,
    ops.LOG: lambda x: _logarithm(x, math.log(2), 1),
    ops.LOG2: lambda x: _logarithm(x, 1, LOG2_E),
    ops.SQRT: dsl.sqrt,
    ops.TANH: _tanh,
    ops.SIN: _or_library(partial(_sine, 0), math_ops.SinOp),
    ops.COS: _or_library(partial(_sine, 0.5), math_ops.CosOp),
    ops.RINT: round_half_even,
    ops.SIGMOID: lambda x: 1 / (1 + exp(-x)),
    ops.RELU: lambda x: dsl.maximum(x, 0),
    ops.NEG: operator.neg,
    ops.FLOOR: Value.floor,
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.DIV: operator.truediv,
    ops.FLOOR_DIV: _float_floor_div,
    ops.MOD: _float_mod,
    ops.POW: _or_library(_power, math_ops.PowFOp),
    ops.MINIMUM: lambda a, b: where(is_nan(b), b, dsl.minimum(a, b)),
    ops.MAXIMUM: dsl.maximum_or_nan,
    ops.SELECT: _select,
}
INTEGER_FORMULAS: Formulas = FLOAT_FORMULAS | {
    ops.FLOOR: lambda x: x,
    ops.FLOOR_DIV: _integer_floor_div,
    ops.MOD: _integer_mod(_integer_floor_div),
    ops.MINIMUM: dsl.minimum,
    ops.MAXIMUM: dsl.maximum,
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.XOR: operator.xor,
}
UINT64_FORMULAS: Formulas = INTEGER_FORMULAS | {
    ops.RELU: lambda x: x,
    ops.FLOOR_DIV: _unsigned_div,
    ops.MOD: _integer_mod(_unsigned_div),
    ops.MINIMUM: _unsigned(dsl.minimum),
    ops.MAXIMUM: _unsigned(dsl.maximum),
    ops.SELECT: lambda a, b, x, y, predicate: _select(a ^ INT64_MIN, b ^ INT64_MIN, x, y, predicate),
}
