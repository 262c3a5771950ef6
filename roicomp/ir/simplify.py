"""LICM, CSE and DCE in one, so that lowerings and passes can write each value where they need it."""

from functools import cache

from xdsl.dialects import func, memref, scf, vector
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator, Pure

from roicomp.ir.builder import inputs_of, walk
from roicomp.ir.roles import is_plan
from roicomp_dialects import simd, taps

LOADS = (memref.LoadOp, simd.LoadOp, simd.LoadRunsOp)
STRUCTURE = (scf.ForOp, scf.IfOp, scf.YieldOp, simd.NestOp, simd.ParallelOp, taps.MapOp)
WRITES: dict[type, int] = {memref.StoreOp: 1, simd.StoreOp: 1, simd.CopyOp: 1, simd.ClearOp: 0}
"""Which operand each op writes."""


def roots_of(buffer: SSAValue) -> set[SSAValue]:
    """The arguments or allocations whose memory a buffer may show."""
    match buffer.owner:
        case simd.ImageOp() as image:
            return set().union(*map(roots_of, image.batches))
        case simd.ViewOp() | simd.FlatOp() | simd.ReshapeOp() as view:
            return roots_of(view.source)
    return {buffer}


def written_in(scope: Operation) -> set[SSAValue]:
    buffers = {op.operands[WRITES[type(op)]] for op in walk(scope) if type(op) in WRITES}
    return set().union(*map(roots_of, buffers))


def _is_value(op: Operation) -> bool:
    return _is_value_type(type(op))


@cache
def _is_value_type(kind: type[Operation]) -> bool:
    """xDSL marks only some of the ops of arith and math as pure."""
    unmarked = kind.dialect_name() in ("arith", "math") or kind in (memref.DimOp, vector.BroadcastOp)
    return unmarked or kind.has_trait(Pure)


def has_effects(op: Operation) -> bool:
    """Whether an op does more than compute values and read memory."""
    if _is_value(op) or type(op) in LOADS:
        return False
    if not isinstance(op, STRUCTURE):
        return True
    return any(has_effects(inner) for region in op.regions for block in region.blocks for inner in block.ops)


def read_in(scope: Operation) -> set[SSAValue]:
    return {root for op in walk(scope) if type(op) in LOADS for root in roots_of(op.operands[0])}


def simplify(scope: Operation) -> None:
    for op in reversed(walk(scope)):
        if type(op) in (scf.ForOp, simd.ParallelOp):
            _hoist(op)
    for region in scope.regions:
        _merge(region.block, {}, written_in(scope) if not isinstance(scope, func.FuncOp) else None)
        _delete_unused(region.block)


def delete_unread_plans(function: func.FuncOp) -> None:
    for plan in [op for op in function.body.block.ops if is_plan(op)]:
        tables = written_in(plan)
        spills = [op for op in function.body.ops if type(op) is simd.SpillOp and op.operands[0] in tables]
        own = [plan, *spills]
        if all(any(op.is_ancestor(use.operation) for op in own) for table in tables for use in table.uses):
            for op in own:
                function.body.block.erase_op(op)
    _delete_unused(function.body.block)


def _hoist(loop: Operation) -> None:
    """Loop-invariant code motion. Loads move too: an index from outside a loop is in bounds there."""
    body, written = loop.regions[0].block, written_in(loop)
    inside: set[SSAValue] = set(body.args)
    assert loop.parent is not None
    for op in body.ops:
        stays = op.next_op is None or not inside.isdisjoint(inputs_of(op))
        if stays or has_effects(op) or not written.isdisjoint(read_in(op)):
            inside.update(op.results)
        else:
            loop.parent.insert_op_before(body.detach_op(op), loop)


def _merge(block: Block, outer: dict[object, Operation], written: set[SSAValue] | None) -> None:
    """Common subexpression elimination. Unlike xDSL's cse, it merges loads past stores to other buffers."""
    known = dict(outer)
    for op in block.ops:
        for region in op.regions:
            for inner in region.blocks:
                _merge(inner, known, written_in(op) if isinstance(op, simd.NestOp) else written)
        if not op.results:
            continue
        steady = type(op) in LOADS and written is not None and written.isdisjoint(read_in(op))
        if not (steady or _is_value(op) or (type(op) is taps.MapOp and not has_effects(op))):
            continue
        twin = known.setdefault(_fingerprint(op, {}), op)
        if twin is not op and not (isinstance(op, taps.MapOp) and _is_returned(op) and _is_returned(twin)):
            for old, new in zip(op.results, twin.results):
                old.replace_all_uses_with(new)


def _is_returned(op: Operation) -> bool:
    """Each result needs memory of its own, even if it equals another."""
    return any(
        isinstance(user, func.ReturnOp) or (isinstance(user, taps.ReshapeOp) and _is_returned(user))
        for user in (use.operation for result in op.results for use in result.uses)
    )


def _fingerprint(op: Operation, local: dict[SSAValue, int]) -> object:
    """Equal for ops that compute the same. Values defined inside the op go by their position."""
    inner = []
    for block in (block for region in op.regions for block in region.blocks):
        local.update((argument, len(local)) for argument in block.args)
        for nested in block.ops:
            inner.append(_fingerprint(nested, local))
            local.update((result, len(local)) for result in nested.results)
    options = [item for item in (*op.attributes.items(), *op.properties.items()) if item[0] != "label"]
    operands = [local.get(operand, operand) for operand in op.operands]
    return op.name, tuple(operands), tuple(options), tuple(op.result_types), tuple(inner)


def _delete_unused(block: Block) -> None:
    for op in list(reversed(block.ops)):
        unused = all([result.first_use is None for result in op.results]) and not op.has_trait(IsTerminator)
        if unused and (isinstance(op, simd.AllocOp) or not has_effects(op)):
            block.erase_op(op)
        else:
            for region in op.regions:
                for inner in region.blocks:
                    _delete_unused(inner)
