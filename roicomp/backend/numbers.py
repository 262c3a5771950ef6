"""Numbers in LLVM: types, constants, intrinsics and conversions. 16-bit floats are held as their bits."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import zip_longest
from typing import Any

import numpy as np
from llvmlite import ir
from xdsl.dialects.builtin import IndexType, IntegerType, VectorType, bf16, f16, f32, f64
from xdsl.ir import Attribute

from roicomp.backend.targets import Target
from roicomp.errors import IRError
from roicomp.runtime.arrays import numpy_dtype
from roicomp_dialects.elements import is_unsigned

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64, POINTER = ir.FloatType(), ir.DoubleType(), ir.PointerType()

_FIXED: dict[Attribute, Any] = {f16: I16, bf16: I16, f32: F32, f64: F64, IndexType(): I64}
_HALVES: dict[Attribute, str] = {f16: "float16", bf16: "bfloat16"}


@lru_cache(maxsize=256)
def llvm_type(type: Attribute) -> Any:
    if isinstance(type, VectorType) and len(type.get_shape()) == 1:
        return ir.VectorType(llvm_type(type.element_type), type.get_shape()[0])
    if isinstance(type, IntegerType):
        return ir.IntType(type.bitwidth)
    if type not in _FIXED:
        raise IRError(f"cannot compile values of type {type}")
    return _FIXED[type]


def scalar_of(type: Any) -> Any:
    return type.element if isinstance(type, ir.VectorType) else type


def shaped_like(value: Any, scalar: Any) -> Any:
    return ir.VectorType(scalar, value.type.count) if isinstance(value.type, ir.VectorType) else scalar


def bytes_of(type: Any) -> int:
    if isinstance(type, ir.VectorType):
        return type.count * bytes_of(type.element)
    return max(type.width // 8, 1) if isinstance(type, ir.IntType) else 4 if type == F32 else 8


def constant(type: Any, number: float) -> Any:
    if isinstance(type, ir.VectorType):
        return ir.Constant(type, constant(type.element, number))
    if type == F32:
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    return ir.Constant(type, number)


def literal(type: Attribute, number: float) -> Any:
    if type in _HALVES:
        number = int(np.array(number).astype(numpy_dtype(_HALVES[type])).view(np.int16))
    return constant(llvm_type(type), number)


def _suffix(type: Any) -> str:
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{_suffix(type.element)}"
    return "p0" if isinstance(type, ir.PointerType) else type.intrinsic_name


def call(
    builder: Any, name: str, result: Any, arguments: Sequence[Any], overloads: Sequence[Any] = ()
) -> Any:
    """Call an intrinsic or a C function, declaring it on first use."""
    name = ".".join([name, *map(_suffix, overloads)])
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(
            builder.module, ir.FunctionType(result, [value.type for value in arguments]), name
        )
    return builder.call(function, arguments)


def lanewise(builder: Any, name: str, *operands: Any) -> Any:
    return call(builder, f"llvm.{name}", operands[0].type, operands, [operands[0].type])


def shuffle(builder: Any, a: Any, b: Any | None, lanes: Sequence[int]) -> Any:
    other = _undefined(a.type.element, a.type.count) if b is None else b
    return builder.shuffle_vector(a, other, _lane_numbers(*lanes))


@lru_cache(maxsize=256)
def _undefined(element: Any, lanes: int) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), ir.Undefined)


@lru_cache(maxsize=256)
def _lane_numbers(*lanes: int) -> Any:
    """A constant keeps its text, which takes far longer to make than an instruction's."""
    return ir.Constant(ir.VectorType(I32, len(lanes)), lanes)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    empty = _undefined(value.type, lanes)
    return shuffle(builder, builder.insert_element(empty, value, I32(0)), None, [0] * lanes)


def concatenate(builder: Any, parts: Sequence[Any]) -> Any:
    """Padded with undefined lanes, to a power of two of the parts."""
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [shuffle(builder, a, b, both) for a, b in zip_longest(parts[::2], parts[1::2])]
    return parts[0]


def interleave(builder: Any, parts: Sequence[Any]) -> Any:
    lanes = parts[0].type.count
    if parts[0].type.element == I8 and len(parts) <= 4:
        # Bytes come from wider lanes, where shifts join them more quickly than shuffles could.
        words = [builder.zext(part, shaped_like(part, I32)) for part in parts]
        word = reduce(builder.or_, (builder.shl(w, constant(w.type, 8 * k)) for k, w in enumerate(words)))
        places = [4 * lane + k for lane in range(lanes) for k in range(len(parts))]
        return shuffle(builder, builder.bitcast(word, ir.VectorType(I8, 4 * lanes)), None, places)
    places = [k * lanes + lane for lane in range(lanes) for k in range(len(parts))]
    return shuffle(builder, concatenate(builder, parts), None, places)


def transpose(builder: Any, rows: Sequence[Any]) -> list[Any]:
    """Interleave within 128-bit groups first, then move whole groups: every CPU has those shuffles."""
    side, rows = len(rows), list(rows)
    group = min(side, 16 // bytes_of(rows[0].type.element))
    distance = 1
    while distance < side:
        # Chunks of `width` lanes alternate between two rows, from the low or the high half of each `span`.
        width, span = (distance, group) if distance < group else (distance, 2 * distance)
        for low in (k for k in range(side) if not k & distance):
            pair = rows[low], rows[low + distance]
            for target, half in ((low, 0), (low + distance, span // 2)):
                lanes = [
                    row * side + start + half + chunk + lane
                    for start in range(0, side, span)
                    for chunk in range(0, span // 2, width)
                    for row in (0, 1)
                    for lane in range(width)
                ]
                rows[target] = shuffle(builder, *pair, lanes)
        distance *= 2
    # Interleaving leaves the columns of each group in bit-reversed order.
    bits = group.bit_length() - 1
    return [rows[k - k % group + int(f"{k % group:0{bits}b}"[::-1], 2)] for k in range(side)]


class Conversions:
    def __init__(self, builder: Any, target: Target):
        self.builder, self.native_half, self.is_x86 = builder, target.converts_half, target.is_x86

    def convert(self, value: Any, source: Attribute, target: Attribute) -> Any:
        builder, type = self.builder, shaped_like(value, llvm_type(target))
        if source == target:
            return value
        if source in _HALVES:
            return self.convert(
                self.from_bfloat(value) if source == bf16 else self.from_half(value), f32, target
            )
        if target in _HALVES:
            wide = self.convert(value, source, f32)
            return self.to_bfloat(wide) if target == bf16 else self.to_half(wide)
        if source in (f32, f64):
            if target in (f32, f64):
                return (builder.fpext if target == f64 else builder.fptrunc)(value, type)
            return (builder.fptoui if is_unsigned(target) else builder.fptosi)(value, type)
        if target in (f32, f64):
            return (builder.uitofp if is_unsigned(source) else builder.sitofp)(value, type)
        if llvm_type(target).width < llvm_type(source).width:
            return builder.trunc(value, type)
        return (builder.zext if is_unsigned(source) else builder.sext)(value, type)

    def bits(self, value: Any, scalar: Any) -> Any:
        return self.builder.bitcast(value, shaped_like(value, scalar))

    def apply(self, operation: str, value: Any, number: float) -> Any:
        return getattr(self.builder, operation)(value, constant(value.type, number))

    def exceeds(self, bits: Any, number: int) -> Any:
        return self.builder.icmp_unsigned(">", bits, constant(bits.type, number))

    def from_bfloat(self, value: Any) -> Any:
        return self.bits(self.apply("shl", self.builder.zext(value, shaped_like(value, I32)), 16), F32)

    def to_bfloat(self, value: Any) -> Any:
        """With integers, since the instruction flushes subnormals and few CPUs have it."""
        builder, bits = self.builder, self.bits(value, I32)
        odd = self.apply("and_", self.apply("lshr", bits, 16), 1)
        rounded = builder.add(self.apply("add", bits, 0x7FFF), odd)
        kept = builder.select(
            builder.fcmp_unordered("uno", value, value), constant(bits.type, 0x7FC00000), rounded
        )
        return builder.trunc(self.apply("lshr", kept, 16), shaped_like(value, I16))

    def from_half(self, value: Any) -> Any:
        builder = self.builder
        if self.native_half and self.is_x86 and value.type == I16:
            # LLVM would insert it into a register in use, so that each load waits for the last one's sum.
            word = call(
                builder, "llvm.arithmetic.fence", F32, [self.bits(builder.zext(value, I32), F32)], [F32]
            )
            pair = builder.fpext(
                builder.bitcast(word, ir.VectorType(ir.HalfType(), 2)), ir.VectorType(F32, 2)
            )
            return builder.extract_element(pair, I32(0))
        if self.native_half:
            return builder.fpext(self.bits(value, ir.HalfType()), shaped_like(value, F32))
        bits = builder.zext(value, shaped_like(value, I32))
        moved = self.apply("shl", self.apply("and_", bits, 0x7FFF), 13)
        finite = self.bits(self.apply("fmul", self.bits(moved, F32), 2.0**112), I32)
        magnitude = builder.select(
            self.exceeds(moved, 0x0F7FFFFF), self.apply("or_", moved, 0x7F800000), finite
        )
        return self.bits(builder.or_(magnitude, self.apply("shl", self.apply("and_", bits, 0x8000), 16)), F32)

    def to_half(self, value: Any) -> Any:
        builder = self.builder
        if self.native_half:
            return self.bits(builder.fptrunc(value, shaped_like(value, ir.HalfType())), I16)
        bits = self.bits(value, I32)
        size = self.apply("and_", bits, 0x7FFFFFFF)
        # Adding 0.5 makes the hardware round to a subnormal half's spacing, 2^-24.
        tiny = self.apply("sub", self.bits(self.apply("fadd", self.bits(size, F32), 0.5), I32), 0x3F000000)
        odd = self.apply("and_", self.apply("lshr", size, 13), 1)
        normal = self.apply("lshr", builder.add(self.apply("add", size, 0xFFF - (112 << 23)), odd), 13)
        half = builder.select(self.exceeds(size, 0x387FFFFF), normal, tiny)
        for limit, special in ((0x477FFFFF, 0x7C00), (0x7F800000, 0x7E00)):
            half = builder.select(self.exceeds(size, limit), constant(bits.type, special), half)
        sign = self.apply("and_", self.apply("lshr", bits, 16), 0x8000)
        return builder.trunc(builder.or_(half, sign), shaped_like(value, I16))
