"""A stable sort of a tensor's indices: a radix sort, least significant byte first."""

from functools import partial
from typing import Any

from xdsl.dialects.builtin import Signedness, i32, i64

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, arithmetic_type, bitcast, branch, constant, fori_loop, is_nan, loop, where
from roicomp.ir.tensors import Tensor, serial

DIGIT_BITS = 8
DIGITS = 2**DIGIT_BITS


def sort_key(number: Value) -> Value:
    """An integer whose bits, read as unsigned, have the numbers' order. NaN is greatest, and -0 equals 0."""
    type: Any = arithmetic_type(number.type) if number.is_float else number.type
    bits, key_type = (64, i64) if type.bitwidth == 64 else (32, i32)
    top = -(2 ** (bits - 1))
    if not number.is_float:
        return number.to(key_type) ^ (0 if type.signedness.data == Signedness.UNSIGNED else top)
    raw = bitcast(number.to(type) + 0.0, key_type)
    return where(is_nan(number.to(type)), -1, raw ^ (raw >> (bits - 1) | top))


def argsort(keys: Tensor) -> Tensor:
    """The int32 indices that put `sort_key`s in ascending order. Equal keys keep theirs."""
    (count,) = keys.sizes

    def sort(result: Buffer) -> None:
        orders = Buffer.allocate("orders", i32, [2, count])
        starts = Buffer.allocate("starts", i32, [DIGITS])

        def note_key(k: Value, ones: Value, zeros: Value) -> list[Value]:
            orders[0, k] = k
            return [ones | keys[k], zeros | ~keys[k]]

        ones, zeros = fori_loop("k", "ordered", count, [constant(0, keys.element)] * 2, note_key)

        def sort_by_digit(place: Value, side: Value) -> list[Value]:
            # A digit that all keys share is skipped. Class numbers have only one that varies.
            sort_pass = partial(_counting_sort, keys, place, orders, side, starts)
            return branch(_digit(ones & zeros, place) > 0, sort_pass, lambda: [side])

        places = keys.element.bitwidth // DIGIT_BITS
        (side,) = fori_loop("place", "ordered", places, [constant(0)], sort_by_digit)
        with loop("row", "parallel", count) as k:
            result[k] = orders[side, k]

    return serial("sort", i32, [count], sort)


def _digit(key: Value, place: Value) -> Value:
    return (key >> (place * DIGIT_BITS).to(key.type) & (DIGITS - 1)).to(INDEX)


def _counting_sort(keys: Tensor, place: Value, orders: Buffer, side: Value, starts: Buffer) -> list[Value]:
    """Sort the indices in row `side` of `orders` by one digit, into its other row. Gives that row."""

    def add_up(digit: Value, total: Value) -> list[Value]:
        following = total + starts[digit]
        starts[digit] = total
        return [following]

    with loop("digit", "parallel", DIGITS) as digit:
        starts[digit] = constant(0)
    with loop("k", "ordered", keys.sizes[0]) as k:
        digit = _digit(keys[k], place)
        starts[digit] = starts[digit] + 1
    fori_loop("start", "ordered", DIGITS, [constant(0, i32)], add_up)
    with loop("k", "ordered", keys.sizes[0]) as k:
        row = orders[side, k]
        digit = _digit(keys[row.to(INDEX)], place)
        slot = starts[digit]
        orders[1 - side, slot.to(INDEX)], starts[digit] = row, slot + 1
    return [1 - side]
