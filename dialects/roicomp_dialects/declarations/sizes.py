"""Arithmetic on sizes, as the tracer, the graph and every stage of the IR have it."""

import operator
from collections.abc import Callable
from typing import NamedTuple


class SizeOp(NamedTuple):
    name: str
    """In MLIR's arith dialect."""
    fold: Callable[[int, int], int]
    identity: int | None = None
    """The right operand that leaves the left one as it is."""
    commutes: bool = True


def _divide(a: int, b: int) -> int:
    """It truncates. A kernel never traps, and gives 0 for a divisor of 0."""
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


SIZE_OPS = {
    "add": SizeOp("arith.addi", operator.add, 0),
    "sub": SizeOp("arith.subi", operator.sub, 0, commutes=False),
    "mul": SizeOp("arith.muli", operator.mul, 1),
    "div": SizeOp("arith.divsi", _divide, 1, commutes=False),
    "min": SizeOp("arith.minsi", min),
    "max": SizeOp("arith.maxsi", max),
}
"""By their names in a graph."""

SIZE_OPS_IN_IR = {op.name: op for op in SIZE_OPS.values()}
