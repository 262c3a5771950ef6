"""Names for values, so that IR reads like the Python that emitted it. They mean nothing to the compiler."""

import re
from collections.abc import Iterator
from types import FrameType

from xdsl.dialects import arith, func, memref, scf, vector
from xdsl.dialects.builtin import IndexType, ModuleOp, UnregisteredOp, f32, i1
from xdsl.ir import Operation, SSAValue

from roicomp.ir.builder import known_int, known_number
from roicomp.ir.dsl import Value
from roicomp.ir.effects import roots_of
from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import Op, element_of, terminator, walk

VAGUE = re.compile(
    r"_.*|[a-z]|[abvxy][01]|(value|result|operand|option|arg|argument|other|each|own|new|old|found|part"
    r"|carried|initial|updated|rest|condition|position|index|at)s?"
)
"""Variables whose names would say less than what `name_the_rest` finds."""
COORDINATES = frozenset("xyt")

SAME_VALUE = (simd.WithinOp, simd.CasesOp, simd.SpecialOp, simd.UnboundedOp)


def name_after_variables(frame: FrameType) -> None:
    """Give each value that the frame's variables hold that variable's name, unless it has one."""
    variables = frame.f_locals
    for name, held in (*variables.items(), *getattr(variables.get("self"), "__dict__", {}).items()):
        for value, own in _values_in(held, name):
            if not value.name_hint and own.isascii() and (own in COORDINATES or not VAGUE.fullmatch(own)):
                value.name_hint = own


def _values_in(held: object, name: str) -> Iterator[tuple[SSAValue, str]]:
    if type(held) is Value:
        yield held.ssa, name
    elif type(held) is list or type(held) is tuple:
        yield from ((each.ssa, singular(name)) for each in held if type(each) is Value)


def singular(name: str) -> str:
    return re.sub(r"(?<=x)es$|(?<=[^siu])s$", "", name)


def name_the_rest(module: ModuleOp) -> None:
    """Name constants by their value, and values that have no name yet by their source or their use."""
    ops = walk(module)
    for op in ops:
        if isinstance(op, scf.ForOp):
            _name_carried(op)
        elif isinstance(op, SAME_VALUE):
            op.value.name_hint = op.value.name_hint or op.result.name_hint
        elif type(op) is memref.StoreOp or type(op) is simd.StoreOp:
            value, buffer = op.operands[:2]
            value.name_hint = value.name_hint or _element_name(buffer)
    for op in ops:
        if type(op) is arith.ConstantOp:
            op.result.name_hint = _constant_name(op.result)
        elif type(op) is vector.BroadcastOp and (source := op.operands[0].name_hint):
            op.results[0].name_hint = f"{source}.splat"
        elif not isinstance(op, func.FuncOp):
            for result in op.results:
                result.name_hint = result.name_hint or _derived_name(op)


def _name_carried(loop: scf.ForOp) -> None:
    """What a loop carries has one name: inside it, when it is yielded, and after it."""
    for values in zip(loop.body.block.args[1:], loop.results, terminator(loop.body).operands):
        name = next((value.name_hint for value in values if value.name_hint), "acc")
        for value in values:
            value.name_hint = value.name_hint or name


def _constant_name(value: SSAValue) -> str:
    number, element = known_number(value), element_of(value)
    if number is None:
        return "constant"
    if element == i1:
        return "true" if number else "false"
    if isinstance(number, int):
        return f"c{number}" if isinstance(element, IndexType) else f"c{number}_{element}"
    digits = f"{number:.4g}".replace("+", "")
    return f"c{digits}_{element}" if element != f32 or "." not in digits else f"c{digits}"


def _element_name(buffer: SSAValue) -> str | None:
    name = min(root.name_hint or "" for root in roots_of(buffer))
    return (singular(name) if singular(name) != name else f"{name}.at") if name else None


def _derived_name(op: Operation) -> str | None:
    source = op.operands[0].name_hint if op.operands else None
    match op:
        case memref.LoadOp() | simd.LoadOp() | taps.ReadOp():
            return _element_name(op.operands[0])
        case memref.DimOp():
            return source and f"{source}.dim{known_int(op.index)}"
        case simd.CastOp():
            return source and f"{source.removesuffix(f'.{element_of(op.input)}')}.{element_of(op.result)}"
        case simd.ViewOp() | simd.ReshapeOp() | taps.ReshapeOp():
            return source and f"{source}.view"
        case simd.CompareOp():
            return source and f"{source}.{op.option('predicate')}"
        case simd.IotaOp():
            return "lane"
        case simd.TransposeOp():
            return "column"
    if isinstance(op, SAME_VALUE):
        return source
    kind = op.name.partition(".")[2] if not isinstance(op, UnregisteredOp) else ""
    if kind == "dim" and isinstance(op, Op):
        return source and f"{source}.dim{op.option('axis')}"
    if op.dialect_name() == "math":
        return source and f"{source}.{kind}"
    return None if op.dialect_name() in ("arith", "simd", "scf") or not SSAValue.is_valid_name(kind) else kind
