"""Rebuilding loops that already exist."""

import math
from collections.abc import Sequence

from xdsl.dialects import arith, scf
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from roicomp.ir.builder import Mapping, building, clone, copy_names, known_int, walk
from roicomp.ir.dsl import Value, branch, ceil_div, constant, fori_loop, minimum, splat, unwrap
from roicomp.ir.roles import kind_of
from roicomp_dialects import simd
from roicomp_dialects.syntax import terminator

SUM_BLOCK = 4096
"""A longer sum is taken in blocks of this many terms."""

IDENTITIES: dict[type, float] = {
    arith.AddfOp: 0.0,
    arith.AddiOp: 0,
    arith.OrIOp: 0,
    arith.MaximumfOp: -math.inf,
    arith.MaxSIOp: -(2**63),
    arith.MinSIOp: 2**63 - 1,
}
"""The ops that a reduction may combine its terms with, and the term that changes nothing."""


def run_body(
    loop: scf.ForOp, position: Value, carried: Sequence[Value], mapping: Mapping | None = None
) -> list[Value]:
    """Emit one iteration of a loop, and give the values that it carries on."""
    local = dict(mapping or {})
    local.update(zip(loop.body.block.args, unwrap([position, *carried])))
    copy_names(loop.body.block.args, map(local.__getitem__, loop.body.block.args))
    end = terminator(loop.body)
    clone((op for op in loop.body.ops if op is not end), local)
    return [Value(local.get(value, value)) for value in end.operands]


def initial_values(loop: scf.ForOp) -> list[Value]:
    return list(map(Value, loop.iter_args))


def replace(op: Operation, values: Sequence[Value] = ()) -> None:
    """With no values, the op's results must be unused."""
    Rewriter.replace_op(op, [], unwrap(values) or [None] * len(op.results))


def copy_under(condition: Value, op: Operation) -> Operation:
    """op  ->  if condition: a copy of op;  else: op. Gives the copy."""

    def copy() -> list[Value]:
        mapping: Mapping = {}
        clone([op], mapping)
        return [Value(mapping[result]) for result in op.results]

    with building(op):
        results = branch(condition, copy, lambda: list(map(Value, op.results)))
    choice = op.prev_op
    assert isinstance(choice, scf.IfOp) and op.parent is not None
    end = terminator(choice.false_region)
    for old, new in zip(op.results, results):
        old.replace_uses_with_if(new.ssa, lambda use: use.operation is not end)
    choice.false_region.block.insert_op_before(op.parent.detach_op(op), end)
    copied = choice.true_region.block.first_op
    assert copied is not None
    return copied


def combiner_of(carried: BlockArgument) -> type[Operation] | None:
    """The one op of `IDENTITIES` that folds terms into a loop's running value.

    None if the loop does anything else with that value, since it then cannot be regrouped.
    """
    running: list[SSAValue] = [carried]
    combiners: set[type[Operation] | None] = set()
    for op in carried.block.ops:
        uses = [k for k, operand in enumerate(op.operands) if operand in running]
        if op.regions and any(value in running for inner in walk(op)[1:] for value in inner.operands):
            return None
        match op, uses:
            case scf.YieldOp(), [k] if k == carried.index - 1 and len(combiners) == 1:
                return combiners.pop()
            case _, []:
                continue
            case scf.ForOp() as inner, [k] if k >= 3:
                combiners.add(combiner_of(inner.body.block.args[k - 2]))
                running.append(inner.results[k - 3])
                continue
            case simd.SelectOp(), [1, 2]:  # a term that some iterations skip
                pass
            case simd.MulAddOp(), [2]:
                combiners.add(arith.AddfOp)
            case _, [_] if type(op) in IDENTITIES:
                combiners.add(type(op))
            case _:
                return None
        running += op.results
    return None


def sums_of(loop: scf.ForOp) -> list[bool]:
    """For each running value, whether it is a float sum that may be taken in any order."""
    reduces = kind_of(loop) == "reduce"
    return [reduces and combiner_of(carried) is arith.AddfOp for carried in loop.body.block.args[1:]]


def divisors_of(position: SSAValue) -> dict[SSAValue, int]:
    """Each quotient of an index by a constant, such as a channel's group, with that constant."""
    users = (use.operation for use in position.uses if use.index == 0)
    return {op.result: n for op in users if isinstance(op, arith.DivSIOp) and (n := known_int(op.rhs))}


def quotients(position: SSAValue, tile: Value, size: int) -> Mapping:
    """Those quotients that stay the same throughout a tile of this size, in terms of the tile's index."""
    return {old: (tile // (n // size)).ssa for old, n in divisors_of(position).items() if n % size == 0}


def split(loop: scf.ForOp, size: int, outer: str, inner: str) -> None:
    """Run a loop in tiles. A sum starts afresh in each: a serial float32 sum is 1% off at 2^20 terms."""
    count, kind, sums = Value(loop.ub), kind_of(loop), sums_of(loop)

    def run_tile(tile: Value, *carried: Value) -> list[Value]:
        start = tile * size
        if count.known is not None and (count.known <= size or count.known % size == 0):
            length = constant(min(count.known, size))
        else:
            length = minimum(count - start, size)
        initial = [
            splat(constant(0, value.type), simd.lanes_of(value.ssa)) if is_sum else value
            for value, is_sum in zip(carried, sums)
        ]
        known = quotients(loop.body.block.args[0], tile, size)
        parts = fori_loop(inner, kind, length, initial, lambda k, *v: run_body(loop, start + k, v, known))
        return [total + part if is_sum else part for total, part, is_sum in zip(carried, parts, sums)]

    with building(loop):
        replace(loop, fori_loop(outer, kind, ceil_div(count, size), initial_values(loop), run_tile))
