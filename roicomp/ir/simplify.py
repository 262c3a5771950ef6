"""LICM, CSE and DCE in one, so that lowerings and passes can write each value where they need it."""

from typing import NamedTuple

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from roicomp.ir.analysis import ops_of
from roicomp.ir.effects import LOADS, WRITES, has_effects, is_pure, may_move, roots_of, written_in
from roicomp.ir.roles import is_plan
from roicomp_dialects import simd, taps


def simplify(scope: Operation) -> None:
    _hoist(scope)
    for region in scope.regions:
        _merge(region.block, {}, written_in(scope) if not isinstance(scope, func.FuncOp) else None)
        delete_unused(region.block)


def delete_unread_plans(function: func.FuncOp) -> None:
    for plan in [op for op in function.body.block.ops if is_plan(op)]:
        tables = written_in(plan)
        spills = [op for op in function.body.ops if type(op) is simd.SpillOp and op.operands[0] in tables]
        own = [plan, *spills]
        if all(any(op.is_ancestor(use.operation) for op in own) for table in tables for use in table.uses):
            for op in own:
                function.body.block.erase_op(op)
    delete_unused(function.body.block)


class _Footprint(NamedTuple):
    """Of an op with all that is inside it. Values go by their ids, since xDSL hashes them slowly."""

    inputs: set[int]
    reads: set[SSAValue]
    writes: set[SSAValue]
    has_effects: bool


def _footprint(op: Operation) -> _Footprint:
    """Leaving out its regions."""
    kind, operands = type(op), op.operands
    reads = roots_of(operands[0]) if kind in LOADS else set()
    writes = roots_of(operands[WRITES[kind]]) if kind in WRITES else set()
    return _Footprint(set(map(id, operands)), reads, writes, not may_move(kind))


def _hoist(scope: Operation) -> list[tuple[Operation, _Footprint]]:
    """Loop-invariant code motion, from the inside out. Gives the ops that left the scope, and then itself.

    Loads move too: an index from outside a loop is in bounds there.
    """
    inputs, reads, writes, effects = _footprint(scope)
    inner = []
    for block in (block for region in scope.regions for block in region.blocks):
        for op in ops_of(block):
            inner += _hoist(op) if op.regions else [(op, _footprint(op))]
    writes = writes.union(*[found.writes for _, found in inner])
    is_loop, hoisted = type(scope) in (scf.ForOp, simd.ParallelOp), []
    inside = set(map(id, scope.regions[0].block.args)) if is_loop else set()
    for op, found in inner:
        stays = not (is_loop and inside.isdisjoint(found.inputs)) or op.next_op is None
        if stays or found.has_effects or not writes.isdisjoint(found.reads):
            inside.update(map(id, op.results))
            inputs |= found.inputs
            reads |= found.reads
            effects |= found.has_effects and not is_pure(type(scope))
        else:
            assert scope.parent is not None and op.parent is not None
            scope.parent.insert_op_before(op.parent.detach_op(op), scope)
            hoisted.append((op, found))
    return [*hoisted, (scope, _Footprint(inputs, reads, writes, effects))]


def _merge(block: Block, outer: dict[object, Operation], written: set[SSAValue] | None) -> None:
    """Common subexpression elimination. Unlike xDSL's cse, it merges loads past stores to other buffers."""
    known = dict(outer)
    for op in ops_of(block):
        kind = type(op)
        for region in op.regions:
            for inner in region.blocks:
                _merge(inner, known, written_in(op) if kind is simd.NestOp else written)
        if not op.results:
            continue
        steady = kind in LOADS and written is not None and written.isdisjoint(roots_of(op.operands[0]))
        if not (steady or is_pure(kind) or (kind is taps.MapOp and not has_effects(op))):
            continue
        twin = _twin(op, known)
        if twin is not op and not (kind is taps.MapOp and _is_returned(op) and _is_returned(twin)):
            for old, new in zip(op.results, twin.results):
                old.replace_all_uses_with(new)


def _twin(op: Operation, known: dict[object, Operation]) -> Operation:
    """The first op that computes the same. Types and attributes hash slowly, and seldom decide."""
    if op.operands and not op.regions:
        first = known.setdefault((type(op), *map(id, op.operands)), op)
        if first is op or _options(first) == _options(op):
            return first
    return known.setdefault(_fingerprint(op, {}), op)


def _options(op: Operation) -> object:
    return op.attributes, op.properties, op.result_types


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


def delete_unused(block: Block) -> None:
    for op in reversed(ops_of(block)):
        unused = not any([result.first_use for result in op.results]) and not op.has_trait(IsTerminator)
        if unused and (type(op) is simd.AllocOp or not has_effects(op)):
            block.detach_op(op).drop_all_references()
        else:
            for region in op.regions:
                for inner in region.blocks:
                    delete_unused(inner)
