"""Sets of boxes in the DSL, as bits in a row of words."""

from collections.abc import Callable, Sequence

from xdsl.dialects import arith

from roicomp.ir.dsl import Step, Value, constant, fori_loop, index, minimum, result_of, where

WORD = 64


def bit_set(word: Value, count: Value, is_member: Callable[[Value], Value]) -> Value:
    """One word of the set of those numbers below `count` that are members."""

    def add(bit: Value, mask: Value) -> list[Value]:
        return [mask | (where(is_member(word * WORD + bit), 1, 0) << bit)]

    return fori_loop("bit", "ordered", minimum(count - word * WORD, WORD), [constant(0)], add)[0]


def each_member(
    axis: str,
    kind: str,
    word: Value,
    mask: Value,
    initial: Sequence[Value],
    step: Step,
) -> list[Value]:
    """Carry values through the members in one word, from the least: `step(member, *carried)`."""

    def visit_lowest(_: Value, rest: Value, *carried: Value) -> list[Value]:
        return [rest & (rest - 1), *step(word * WORD + _ones_in(~rest & (rest - 1)), *carried)]

    return fori_loop(axis, kind, _ones_in(mask), [mask, *initial], visit_lowest)[1:]


def shifted(value: Value, bits: Value | int) -> Value:
    """Towards the low bits, filling with zeros."""
    return result_of(arith.ShRUIOp(value.ssa, index(bits).ssa))


def _ones_in(word: Value) -> Value:
    """LLVM knows this formula, and makes one instruction of it."""
    pairs = word - (shifted(word, 1) & 0x5555555555555555)
    fours = (pairs & 0x3333333333333333) + (shifted(pairs, 2) & 0x3333333333333333)
    return shifted(((fours + shifted(fours, 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101, 56)
