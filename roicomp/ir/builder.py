"""Where new ops go, and the folding that keeps them few."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IndexType, IntegerAttr, i1
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from roicomp_dialects import simd
from roicomp_dialects.declarations.sizes import SIZE_OPS_IN_IR

INDEX = IndexType()

Mapping = dict[SSAValue, SSAValue]

_place: ContextVar[Block | Operation] = ContextVar("place")


@contextmanager
def building(place: Block | Operation) -> Iterator[None]:
    """Emit at the end of a block, or just before an op."""
    token = _place.set(place)
    try:
        yield
    finally:
        _place.reset(token)


def insert(op: Operation) -> None:
    place = _place.get()
    if isinstance(place, Block):
        place.add_op(op)
    else:
        assert place.parent is not None
        place.parent.insert_op_before(op, place)


def emit(op: Operation) -> tuple[SSAValue, ...]:
    """Add an op, unless its result is already known."""
    known = _fold(op)
    if known is None:
        insert(op)
        return op.results
    op.drop_all_references()
    return (known if isinstance(known, SSAValue) else literal(known, op.results[0].type),)


def literal(number: float, type: Any) -> SSAValue:
    if type == i1:
        attribute: Attribute = IntegerAttr.from_bool(bool(number))
    elif isinstance(type, IndexType) or hasattr(type, "signedness"):
        attribute = IntegerAttr(int(number), type)
    else:
        attribute = FloatAttr(float(number), type)
    op = arith.ConstantOp.create(result_types=[type], properties={"value": attribute})
    insert(op)
    return op.results[0]


def known_int(value: SSAValue) -> int | None:
    op = value.owner
    if isinstance(op, arith.ConstantOp) and isinstance(attribute := op.properties["value"], IntegerAttr):
        return abs(attribute.value.data) if value.type == i1 else attribute.value.data
    return None


def _fold(op: Operation) -> SSAValue | int | None:
    """Floats are left alone, since their rounding is part of each op's definition."""
    if isinstance(op, simd.SelectOp):
        condition, a, b = op.operands
        known = known_int(condition)
        return a if known or a is b else None if known is None else b
    if len(op.operands) != 2 or len(op.results) != 1:
        return None
    left, right = op.operands
    a_known, b_known = known_int(left), known_int(right)
    if isinstance(op, simd.CompareOp) and left.type == INDEX:
        if left is right:
            a_known = b_known = 0
        compare = getattr(operator, op.option("predicate"))
        return None if None in (a_known, b_known) else int(compare(a_known, b_known))
    if isinstance(op, arith.AndIOp | arith.OrIOp) and left.type == i1:
        for known, this, other in ((a_known, left, right), (b_known, right, left)):
            if known is not None:
                return other if known == isinstance(op, arith.AndIOp) else this
    if op.name not in SIZE_OPS_IN_IR or left.type != INDEX:
        return None
    rule = SIZE_OPS_IN_IR[op.name]
    if a_known is not None and b_known is not None:
        return (rule.fold(a_known, b_known) + 2**63) % 2**64 - 2**63
    if isinstance(op, arith.MuliOp) and 0 in (a_known, b_known):
        return 0
    if rule.identity is None:
        return left if left is right else None
    if a_known == rule.identity and rule.commutes:
        return right
    return left if b_known == rule.identity else None


def clone(ops: Iterable[Operation], mapping: Mapping) -> None:
    """Emit copies of the ops, replacing values by `mapping` and extending it. Ops in it are skipped."""
    for op in ops:
        if op.results and op.results[0] in mapping:
            continue
        copy = op.create(
            operands=[mapping.get(operand, operand) for operand in op.operands],
            result_types=op.result_types,
            properties=op.properties,
            attributes=op.attributes,
            regions=[_clone_region(region, mapping) for region in op.regions],
        )
        for old, new in zip(op.results, copy.results):
            new.name_hint = old.name_hint
        mapping.update(zip(op.results, emit(copy)))


def _clone_region(region: Region, mapping: Mapping) -> Region:
    copy = Region()
    for block in region.blocks:
        body = Block(arg_types=block.arg_types)
        for old, new in zip(block.args, body.args):
            new.name_hint = old.name_hint
            mapping[old] = new
        with building(body):
            clone(block.ops, mapping)
        copy.add_block(body)
    return copy


def walk(scope: Operation) -> list[Operation]:
    """An op and all the ops inside it, in order. Several times quicker than xDSL's nested generators."""
    found: list[Operation] = []

    def visit(op: Operation) -> None:
        found.append(op)
        for region in op.regions:
            inner = region.first_block.first_op if region.first_block is not None else None
            while inner is not None:
                visit(inner)
                inner = inner.next_op

    visit(scope)
    return found


def inputs_of(op: Operation) -> Iterator[SSAValue]:
    """The operands of an op and of the ops in its regions."""
    for inner in walk(op) if op.regions else (op,):
        yield from inner.operands


def sources_of(values: Iterable[SSAValue], scope: Operation, stop: Iterable[SSAValue] = ()) -> set[Operation]:
    """The ops inside `scope` that compute the values, looking no further back than `stop`."""
    needed: set[Operation] = set()
    seen, pending = set(stop), list(values)
    while pending:
        value = pending.pop()
        op = value.owner
        if value not in seen and isinstance(op, Operation) and op is not scope and scope.is_ancestor(op):
            seen.add(value)
            needed.add(op)
            own = {result for inner in walk(op)[1:] for result in inner.results}
            pending.extend(operand for operand in inputs_of(op) if operand not in own)
    return needed


def slice_of(values: Iterable[SSAValue], scope: Operation, stop: Iterable[SSAValue] = ()) -> list[Operation]:
    """`sources_of` in order, which costs a walk through all of `scope`."""
    needed = sources_of(values, scope, stop)
    return [op for op in walk(scope) if op in needed] if len(needed) > 1 else list(needed)


def recompute(values: Iterable[SSAValue], scope: Operation, mapping: Mapping) -> list[SSAValue]:
    """Emit the computation of values from inside `scope` again, with substitutions."""
    wanted = list(values)
    clone(slice_of(wanted, scope, mapping), mapping)
    return [mapping.get(value, value) for value in wanted]
