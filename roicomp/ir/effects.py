"""Memory effects: which buffers an op reads and writes, and whether it may move or go."""

from functools import cache
from typing import Any

from xdsl.dialects import memref, scf, vector
from xdsl.ir import Operation, SSAValue
from xdsl.traits import Pure

from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import operands_of, walk

STRUCTURE = (scf.ForOp, scf.IfOp, scf.YieldOp, simd.NestOp, simd.ParallelOp, taps.MapOp)

VIEWS = (simd.ViewOp, simd.FlatOp, simd.ReshapeOp)
"""Each shows the memory of its first operand."""

WRITES: dict[type, int] = {memref.StoreOp: 1, simd.StoreOp: 1, simd.CopyOp: 1, simd.ClearOp: 0}
"""Which operand each op writes."""


def roots_of(buffer: SSAValue) -> set[SSAValue]:
    """The arguments or allocations whose memory a buffer may show."""
    owner: Any = buffer.owner
    if type(owner) is simd.ImageOp:
        return set().union(*map(roots_of, owner.batches))
    return roots_of(operands_of(owner)[0]) if type(owner) in VIEWS else {buffer}


def read_in(scope: Operation) -> set[SSAValue]:
    return {root for op in walk(scope) if type(op) in simd.LOADS for root in roots_of(operands_of(op)[0])}


def written_in(scope: Operation) -> set[SSAValue]:
    buffers = {op.operands[WRITES[type(op)]] for op in walk(scope) if type(op) in WRITES}
    return set().union(*map(roots_of, buffers))


@cache
def is_pure(kind: type[Operation]) -> bool:
    """xDSL marks only some of the ops of arith and math as pure."""
    unmarked = kind.dialect_name() in ("arith", "math") or kind in (memref.DimOp, vector.BroadcastOp)
    return unmarked or kind.has_trait(Pure)


@cache
def may_move(kind: type[Operation]) -> bool:
    """Whether ops of this kind only compute, read, or hold other ops."""
    return is_pure(kind) or kind in simd.LOADS or issubclass(kind, STRUCTURE)


def has_effects(op: Operation) -> bool:
    """Whether an op does more than compute values and read memory."""
    if not may_move(type(op)):
        return True
    if not op.regions or is_pure(type(op)):
        return False
    return any(has_effects(inner) for region in op.regions for block in region.blocks for inner in block.ops)
