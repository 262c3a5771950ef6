"""Where new ops go, and the folding that keeps them few."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import (
    UNKNOWN_LOC,
    Float32Type,
    Float64Type,
    FloatAttr,
    IndexType,
    IntegerAttr,
    LocationAttr,
    f32,
    f64,
    i1,
)
from xdsl.ir import Attribute, Block, Operation, SSAValue

from roicomp_dialects import simd, taps
from roicomp_dialects.declarations.sizes import SIZE_OPS_IN_IR
from roicomp_dialects.syntax import operands_of

INDEX = IndexType()

FLOAT_RULES: dict[type, Callable[[float, float], float]] = {
    arith.AddfOp: operator.add,
    arith.SubfOp: operator.sub,
    arith.MulfOp: operator.mul,
    arith.DivfOp: operator.truediv,
}


_place: ContextVar[Block | Operation] = ContextVar("place")
_constants: ContextVar[tuple[Block | Operation, dict[int, Operation]]] = ContextVar("constants")
"""Where constants go, and those that are there, by the ids of their attributes."""
_origin: ContextVar[LocationAttr] = ContextVar("origin", default=UNKNOWN_LOC)
ON_INSERT: ContextVar[Callable[[Operation, LocationAttr], None] | None] = ContextVar(
    "on_insert", default=None
)
"""Sees each new op, with the location of the op that it is made for. `locations.py` sets it."""


@contextmanager
def building(place: Block | Operation) -> Iterator[None]:
    """Emit at the end of a block, or just before an op and with that op's location."""
    token = _constants.set((place, {}))
    try:
        with inside(place), made_for(place):
            yield
    finally:
        _constants.reset(token)


@contextmanager
def inside(place: Block | Operation) -> Iterator[None]:
    """`building`, for the body of the op that is about to be emitted. Its constants go outside it, once."""
    token = _place.set(place)
    try:
        yield
    finally:
        _place.reset(token)


@contextmanager
def made_for(op: Block | Operation) -> Iterator[None]:
    """What is emitted meanwhile takes this op's location."""
    token = _origin.set(op.location if isinstance(op, Operation) else _origin.get())
    try:
        yield
    finally:
        _origin.reset(token)


def insert(op: Operation, place: Block | Operation | None = None) -> None:
    if observe := ON_INSERT.get():
        observe(op, _origin.get())
    place = _place.get() if place is None else place
    if type(place) is Block:
        place.add_op(op)
    else:
        place.parent.insert_op_before(op, place)  # type: ignore[union-attr, arg-type]


def emit(op: Operation) -> tuple[SSAValue, ...]:
    """Add an op, unless its result is already known."""
    known = _fold(op)
    if known is None:
        insert(op)
        return op.results
    op.drop_all_references()
    return (known if isinstance(known, SSAValue) else literal(known, op.results[0].type),)


@lru_cache(maxsize=4096)
def _attribute(number: float, sign: float, type: Any) -> Attribute:
    """Making one takes longer than making its op. `sign` is there to tell 0.0 from -0.0."""
    if type == i1:
        return IntegerAttr.from_bool(bool(number))
    if isinstance(type, IndexType) or hasattr(type, "signedness"):
        return IntegerAttr(int(number), type)
    return FloatAttr(float(number), type)


def literal(number: float, type: Any, shared: bool = True) -> SSAValue:
    attribute, (place, made) = _attribute(number, math.copysign(1, number), type), _constants.get()
    made = made if shared else {}
    op = made.get(id(attribute))
    if op is None or op.parent is None:
        op = made[id(attribute)] = arith.ConstantOp.create(
            result_types=[type], properties={"value": attribute}
        )
        insert(op, place)
    return op.results[0]


def known_int(value: SSAValue) -> int | None:
    op = value.owner
    if type(op) is arith.ConstantOp and type(attribute := op.properties["value"]) is IntegerAttr:
        return abs(attribute.value.data) if value.type == i1 else attribute.value.data
    return None


def known_number(value: SSAValue) -> float | None:
    op = value.owner
    if type(op) is arith.ConstantOp and type(attribute := op.properties["value"]) is FloatAttr:
        return attribute.value.data
    return known_int(value)


def _fold(op: Operation) -> SSAValue | float | None:
    """Floats fold only where the result is the same to the last bit: rounding is part of each op."""
    kind, operands = type(op), operands_of(op)
    if kind is simd.SelectOp:
        condition, a, b = operands
        known = known_int(condition)
        return a if known or a is b else None if known is None else b
    if kind is simd.CastOp:
        number = known_number(operands[0])
        return (
            _finite(number)
            if type(number) is float and {operands[0].type, *op.result_types} <= {f32, f64}
            else None
        )
    if len(operands) != 2 or len(op.results) != 1:
        return None
    left, right = operands
    if type(left.type) in (Float32Type, Float64Type):
        return _fold_floats(op, known_number(left), known_number(right))
    a_known, b_known, on_indices = known_int(left), known_int(right), type(left.type) is IndexType
    if type(op) is simd.CompareOp and on_indices:
        if left is right:
            a_known = b_known = 0
        if b_known == 0 and op.option("predicate") == "ge" and type(left.owner) in (memref.DimOp, taps.DimOp):
            return True
        compare = getattr(operator, op.option("predicate"))
        return None if None in (a_known, b_known) else int(compare(a_known, b_known))
    if kind is arith.XOrIOp and left.type == i1 and None not in (a_known, b_known):
        return a_known != b_known
    if kind in (arith.AndIOp, arith.OrIOp) and left.type == i1:
        for known, this, other in ((a_known, left, right), (b_known, right, left)):
            if known is not None:
                return other if known == (kind is arith.AndIOp) else this
    if op.name not in SIZE_OPS_IN_IR or not on_indices:
        return None
    rule = SIZE_OPS_IN_IR[op.name]
    if a_known is not None and b_known is not None:
        return (rule.fold(a_known, b_known) + 2**63) % 2**64 - 2**63
    if kind is arith.MuliOp and 0 in (a_known, b_known):
        return 0
    if rule.identity is None:
        return left if left is right else None
    if a_known == rule.identity and rule.commutes:
        return right
    return left if b_known == rule.identity else None


def _fold_floats(op: Operation, a: float | None, b: float | None) -> SSAValue | float | None:
    if type(op) is arith.MulfOp and 1 in (a, b):
        return op.lhs if b == 1 else op.rhs
    if a is None or b is None:
        return None
    if type(op) is simd.CompareOp:
        return getattr(operator, op.option("predicate"))(a, b)
    # Rounding a float64 result to float32 gives what float32 arithmetic would, for these four.
    rule = FLOAT_RULES.get(type(op))
    return None if rule is None or (rule is operator.truediv and b == 0) else _finite(rule(a, b))


def _finite(number: float | None) -> float | None:
    """In either float type."""
    return number if number is not None and abs(number) < 1e38 else None
