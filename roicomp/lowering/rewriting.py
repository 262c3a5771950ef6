"""Rebuilding loops that already exist."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from roicomp.lowering.builder import Mapping, building, clone
from roicomp.lowering.dsl import Value, ceil_div, constant, fold, minimum, unwrap
from roicomp_dialects.syntax import from_attribute, terminator


def run_body(
    loop: scf.ForOp, position: Value, carried: Sequence[Value], mapping: Mapping | None = None
) -> list[Value]:
    """Emit one iteration of a loop, and give the values that it carries on."""
    local = dict(mapping or {})
    local.update(zip(loop.body.block.args, unwrap([position, *carried])))
    end = terminator(loop.body)
    clone((op for op in loop.body.ops if op is not end), local)
    return [Value(local.get(value, value)) for value in end.operands]


def initial_values(loop: scf.ForOp) -> list[Value]:
    return list(map(Value, loop.iter_args))


def replace(op: Operation, values: Sequence[Value] = ()) -> None:
    """With no values, the op's results must be unused."""
    Rewriter.replace_op(op, [], unwrap(values) or [None] * len(op.results))


def is_sum(loop: scf.ForOp) -> bool:
    starts = [from_attribute(getattr(value.owner, "value", None)) for value in loop.iter_args]
    return from_attribute(loop.attributes.get("kind")) == "reduce" and all(start == 0 for start in starts)


def split(loop: scf.ForOp, size: int, outer: str, inner: str) -> None:
    """Run a loop in tiles. A sum starts afresh in each: a serial float32 sum is 1% off at 2^20 terms."""
    count, initial = Value(loop.ub), initial_values(loop)
    kind = from_attribute(loop.attributes.get("kind")) or "ordered"

    def run_tile(tile: Value, *carried: Value) -> list[Value]:
        start = tile * size
        if count.known is not None and (count.known <= size or count.known % size == 0):
            length = constant(min(count.known, size))
        else:
            length = minimum(count - start, size)
        values = fold(
            inner,
            kind,
            length,
            initial if is_sum(loop) else carried,
            lambda k, *v: run_body(loop, start + k, v),
        )
        return [total + part for total, part in zip(carried, values)] if is_sum(loop) else values

    with building(loop):
        replace(loop, fold(outer, kind, ceil_div(count, size), initial, run_tile))
