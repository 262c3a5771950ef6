"""Rebuilding loops that already exist."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from roicomp.lowering.builder import Mapping, clone
from roicomp.lowering.dsl import Value, unwrap
from roicomp_dialects.syntax import terminator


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
