"""Our ops on scalars and vectors become upstream's, and integers lose their signedness."""

from typing import Any

from xdsl.dialects import arith, func, math, vector
from xdsl.dialects.builtin import (
    IntegerAttr,
    IntegerType,
    MemRefType,
    VectorType,
    f32,
    i64,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter

from roicomp.ir.builder import INDEX, building, insert, known_int
from roicomp.ir.dsl import Value, constant, where
from roicomp.ir.rewriting import replace
from roicomp.upstream.generic import generic
from roicomp_dialects import simd
from roicomp_dialects.elements import FLOATS, is_unsigned
from roicomp_dialects.syntax import element_of, walk

INT_PREDICATES = {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle", "gt": "sgt", "ge": "sge"}
FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
REDUCTIONS = {"addf": "add", "addi": "add", "ori": "or"}
"""Those combiners that `vector.reduction` has another name for."""


def lower_numbers(function: func.FuncOp) -> None:
    for op in walk(function):
        if isinstance(op, arith.DivSIOp | arith.DivUIOp) and not known_int(op.rhs):
            # Ours never traps, and so may have been hoisted out of a loop that does not run.
            with building(op):
                op.operands[1] = where(Value(op.rhs).equals(0), 1, Value(op.rhs)).ssa
    # Users first, so that a cast still sees its operand's signedness.
    for op in reversed(walk(function)):
        if op.dialect_name() == "simd":
            with building(op):
                replace(op, list(map(Value, _lowered(op))))
    _drop_signedness(function)


def _stock(kind: type[Operation], operands: Any, result: Attribute, **properties: Attribute) -> SSAValue:
    """Without the op's constructor, which in xDSL takes no vectors."""
    insert(op := kind.create(operands=operands, result_types=[result], properties=properties))
    return op.results[0]


def _lowered(op: Any) -> list[SSAValue]:
    type = op.results[0].type
    match op:
        case simd.CompareOp() if element_of(op.inputs[0]) in FLOATS:
            number = arith.CMPF_COMPARISON_OPERATIONS.index(FLOAT_PREDICATES[op.option("predicate")])
            exact = arith.FastMathFlagsAttr("none")
            return [_stock(arith.CmpfOp, op.inputs, type, predicate=IntegerAttr(number, i64), fastmath=exact)]
        case simd.CompareOp():
            number = arith.CMPI_COMPARISON_OPERATIONS.index(INT_PREDICATES[op.option("predicate")])
            return [_stock(arith.CmpiOp, op.inputs, type, predicate=IntegerAttr(number, i64))]
        case simd.SelectOp() if simd.lanes_of(op.inputs[0]):
            return [generic("arith.select", op.inputs, type)]
        case simd.SelectOp():
            return [_stock(arith.SelectOp, op.inputs, type)]
        case simd.CastOp():
            return [_cast(op.input, element_of(op.result))]
        case simd.MulAddOp():
            return [_stock(math.FmaOp, op.inputs, type, fastmath=arith.FastMathFlagsAttr("none"))]
        case simd.ThreadCountOp():
            return [constant(1).ssa]
        case simd.IotaOp():
            return [generic("vector.step", [], type)]
        case simd.InterleaveOp():
            joined, lanes = op.parts[0], simd.lanes_of(op.parts[0]) or 0
            for count, part in enumerate(op.parts[1:], 1):
                mask = [
                    n for k in range(lanes) for n in (*range(k * count, (k + 1) * count), lanes * count + k)
                ]
                joined = generic(
                    "vector.shuffle", [joined, part], VectorType(type.element_type, [len(mask)]), mask=mask
                )
            return [joined]
        case simd.ReduceOp():
            kind = vector.CombiningKindFlag(REDUCTIONS.get(op.option("combiner"), op.option("combiner")))
            return [generic("vector.reduction", op.operands, type, kind=vector.CombiningKindAttr(kind))]
    assert isinstance(op, simd.TransposeOp), f"{op.name} has no counterpart upstream"
    shape = VectorType(type.element_type, [len(op.rows)] * 2)
    square = _stock(vector.BroadcastOp, op.rows[:1], shape)
    for k, row in enumerate(op.rows[1:], 1):
        square = generic("vector.insert", [row, square], shape, static_position=[k])
    square = generic("vector.transpose", [square], shape, permutation=[1, 0])
    return [generic("vector.extract", [square], type, static_position=[k]) for k in range(len(op.rows))]


def _cast(value: SSAValue, target: Any) -> SSAValue:
    source = element_of(value)
    if source == target:
        return value
    if INDEX in (source, target) and i64 not in (source, target):
        return _cast(_cast(value, i64), target)
    halves = [each for each in (source, target) if each in FLOATS and each.bitwidth == 16]
    if halves and f32 not in (source, target):
        return _cast(_cast(value, f32), target)
    kind: type[Operation]
    if INDEX in (source, target):
        kind = arith.IndexCastOp
    elif source in FLOATS and target in FLOATS:
        kind = arith.ExtFOp if target.bitwidth > source.bitwidth else arith.TruncFOp
    elif source in FLOATS:
        kind = arith.FPToUIOp if is_unsigned(target) else arith.FPToSIOp
    elif target in FLOATS:
        kind = arith.UIToFPOp if is_unsigned(source) else arith.SIToFPOp
    elif target.bitwidth == source.bitwidth:
        return value
    elif target.bitwidth < source.bitwidth:
        kind = arith.TruncIOp
    else:
        kind = arith.ExtUIOp if is_unsigned(source) else arith.ExtSIOp
    return _stock(kind, [value], Value(value).holding(target))


def _drop_signedness(function: func.FuncOp) -> None:
    """Upstream's arithmetic has it in the op, not in the type."""
    for op in walk(function):
        for value in (*op.results, *(arg for region in op.regions for b in region.blocks for arg in b.args)):
            if (type := _signless(value.type)) != value.type:
                Rewriter.replace_value_with_new_type(value, type)
    function.update_function_type()


def _signless(type: Attribute) -> Attribute:
    match type:
        case IntegerType():
            return IntegerType(type.bitwidth)
        case VectorType():
            return VectorType(_signless(type.element_type), type.get_shape())
        case MemRefType():
            return MemRefType(_signless(type.element_type), type.get_shape(), type.layout)
    return type
