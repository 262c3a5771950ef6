"""Turns the ops inside a nest into LLVM instructions, by table."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from xdsl.dialects import arith
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, f64
from xdsl.ir import Block, Operation, SSAValue

from roicomp.backend import numbers
from roicomp.backend.accesses import Accesses, MemRef
from roicomp.backend.builder import known
from roicomp.backend.numbers import I32, I64, Conversions, bytes_of, constant, lanewise, llvm_type
from roicomp.backend.targets import Target
from roicomp.errors import IRError
from roicomp_dialects.simd import strides_of
from roicomp_dialects.simd.values import PREDICATES
from roicomp_dialects.syntax import element_of, from_attribute, operands_of, shape_of


def _method(name: str) -> Callable[..., Any]:
    return lambda builder, *operands: getattr(builder, name)(*operands)


def _intrinsic(name: str) -> Callable[..., Any]:
    return lambda builder, *operands: lanewise(builder, name, *operands)


def _divide(builder: Any, a: Any, b: Any) -> Any:
    """Never traps: a hoisted division may run although its loop does not."""
    awkward = builder.icmp_unsigned("<=", builder.add(b, constant(b.type, 1)), constant(b.type, 1))
    return builder.select(
        awkward, builder.mul(a, b), builder.sdiv(a, builder.select(awkward, constant(b.type, 1), b))
    )


def _extreme(comparison: str) -> Callable[..., Any]:
    """Two instructions on x86, where LLVM's own takes five to order the zeros."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        chosen = builder.select(builder.fcmp_ordered(comparison, b, a), b, a)
        return builder.select(builder.fcmp_ordered("ord", b, b), chosen, b)

    return emit


FORMULAS: dict[str, Callable[..., Any]] = {
    **{f"arith.{name}f": _method(f"f{name}") for name in ("add", "sub", "mul", "div", "neg")},
    **{f"arith.{name}i": _method(name) for name in ("add", "sub", "mul", "xor", "shl")},
    **{f"math.{name}": _intrinsic(name) for name in ("floor", "ceil", "sqrt", "sin", "cos")},
    "arith.andi": _method("and_"),
    "arith.ori": _method("or_"),
    "arith.shrsi": _method("ashr"),
    "arith.shrui": _method("lshr"),
    "arith.divsi": _divide,
    "arith.divui": _method("udiv"),
    "arith.minsi": _intrinsic("smin"),
    "arith.maxsi": _intrinsic("smax"),
    "arith.minnumf": _intrinsic("minnum"),
    "arith.maxnumf": _intrinsic("maxnum"),
    "arith.minimumf": _extreme("<"),
    "arith.maximumf": _extreme(">"),
    "arith.select": _method("select"),
    "math.absf": _intrinsic("fabs"),
    "math.powf": _intrinsic("pow"),
    "simd.muladd": _intrinsic("fmuladd"),
    "simd.select": _method("select"),
}
"""Ops that need only their operands. The rest are methods of `Emitter`, named for the op."""


class Emitter:
    """A subclass says where buffers live, how work is shared and how a call fails."""

    def __init__(self, builder: Any, target: Target):
        self.builder, self.target = builder, target
        self.values: dict[SSAValue, Any] = {}
        self.accesses, self.conversions = (
            Accesses(builder, target),
            Conversions(builder, target),
        )

    def get(self, values: Iterable[SSAValue]) -> list[Any]:
        try:
            return [self.values[value] for value in values]
        except KeyError:
            raise IRError("a value is used before it is defined") from None

    def emit(self, op: Operation) -> None:
        operands = self.get(operands_of(op))
        if formula := FORMULAS.get(op.name):
            results = formula(self.builder, *operands)
        elif method := getattr(self, op.name.replace(".", "_"), None):
            results = method(op, *operands)
        else:
            raise IRError(f"cannot compile {op.name}; docs/ir.md lists the ops of the loops stage")
        if op.results:
            self.values.update(zip(op.results, results if isinstance(results, list) else [results]))

    def block(self, block: Block | None, arguments: Sequence[Any] = ()) -> list[Any]:
        """Emit a block, and give what it yields."""
        if block is not None:
            self.values.update(zip(block.args, arguments))
            for op in block.ops:
                if op.name == "scf.yield":
                    return self.get(op.operands)
                self.emit(op)
        return []

    def arith_constant(self, op: Any) -> Any:
        if isinstance(op.value, DenseIntOrFPElementsAttr):
            lanes = [numbers.literal(element_of(op.result), number) for number in op.value.get_values()]
            return ir.Constant(llvm_type(op.result.type), lanes)
        number = from_attribute(op.value)
        if not isinstance(number, int | float):
            raise IRError(f"cannot compile the constant {op.value}")
        return numbers.literal(op.result.type, number)

    def arith_bitcast(self, op: Any, value: Any) -> Any:
        return self.builder.bitcast(value, llvm_type(op.result.type))

    def simd_cast(self, op: Any, value: Any) -> Any:
        return self.conversions.convert(value, element_of(op.operands[0]), element_of(op.results[0]))

    arith_extf = arith_truncf = arith_sitofp = arith_fptosi = arith_index_cast = simd_cast

    arith_extsi = arith_trunci = simd_cast

    def arith_extui(self, op: Any, value: Any) -> Any:
        return self.builder.zext(value, llvm_type(op.result.type))

    def arith_uitofp(self, op: Any, value: Any) -> Any:
        wide = self.builder.uitofp(value, numbers.shaped_like(value, numbers.F64))
        return self.conversions.convert(wide, f64, element_of(op.result))

    def arith_cmpi(self, op: Any, a: Any, b: Any) -> Any:
        predicate = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
        compare = self.builder.icmp_unsigned if predicate.startswith("u") else self.builder.icmp_signed
        return compare(PREDICATES[predicate[-2:]], a, b)

    def arith_cmpf(self, op: Any, a: Any, b: Any) -> Any:
        """MLIR's predicates are LLVM's, and llvmlite passes on those that it does not know."""
        return self.builder.fcmp_ordered(arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data], a, b)

    def simd_compare(self, op: Any, a: Any, b: Any) -> Any:
        symbol = PREDICATES[op.option("predicate")]
        if isinstance(numbers.scalar_of(a.type), ir.IntType):
            return self.builder.icmp_signed(symbol, a, b)
        return (self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered)(symbol, a, b)

    def simd_iota(self, op: Any) -> Any:
        type = llvm_type(op.result.type)
        return ir.Constant(type, list(range(type.count)))

    def vector_broadcast(self, op: Any, value: Any) -> Any:
        return numbers.splat(self.builder, value, llvm_type(op.results[0].type).count)

    def simd_reduce(self, op: Any, value: Any) -> Any:
        if (op.option("combiner"), value.type.element) == ("ori", numbers.I1):  # one test of a mask
            return numbers.call(self.builder, "llvm.vector.reduce.or", numbers.I1, [value], [value.type])
        while (half := value.type.count // 2) > 0:
            parts = (numbers.shuffle(self.builder, value, None, range(k, k + half)) for k in (0, half))
            value = FORMULAS[f"arith.{op.option('combiner')}"](self.builder, *parts)
        return self.builder.extract_element(value, I32(0))

    def simd_interleave(self, op: Any, *parts: Any) -> Any:
        return numbers.interleave(self.builder, parts)

    def simd_transpose(self, op: Any, *rows: Any) -> list[Any]:
        return numbers.transpose(self.builder, rows)

    def scf_for(self, op: Any, *operands: Any) -> list[Any]:
        name = op.body.block.args[0].name_hint or "loop"
        return self.builder.counted_loop(
            name, operands[:3], operands[3:], lambda *values: self.block(op.body.block, values)
        )

    def scf_if(self, op: Any, condition: Any) -> list[Any]:
        sides = []
        with self.builder.if_else(condition) as branches:
            for side, region in zip(branches, op.regions):
                with side:
                    sides.append((self.block(region.first_block), self.builder.block))
        phis = [self.builder.phi(llvm_type(type)) for type in op.result_types]
        for values, block in sides:
            for phi, value in zip(phis, values):
                phi.add_incoming(value, block)
        return phis

    def described(self, buffer: SSAValue, base: Any, sizes: Sequence[Any], strides: Sequence[Any]) -> MemRef:
        """Whatever the buffer's type knows becomes a constant."""

        def prefer(static: Sequence[int | None], dynamic: Sequence[Any]) -> list[Any]:
            return [value if size is None else I64(size) for size, value in zip(static, dynamic)]

        element = llvm_type(element_of(buffer))
        return MemRef(base, element, prefer(shape_of(buffer), sizes), prefer(strides_of(buffer), strides))

    def dense(self, op: Any, base: Any) -> MemRef:
        sizes, strides, stride = self.get(op.sizes), {}, I64(1)
        for axis in reversed(op.option("order")):
            strides[axis], stride = stride, self.builder.mul(stride, sizes[axis])
        return self.described(op.result, base, sizes, [strides[axis] for axis in sorted(strides)])

    def simd_reshape(self, op: Any, source: MemRef, *sizes: Any) -> MemRef:
        return self.dense(op, source.base)

    def simd_view(self, op: Any, source: MemRef, *operands: Any) -> MemRef:
        strides = [
            I64(0) if axis < 0 else self.builder.mul(source.strides[axis], I64(step))
            for axis, step in zip(op.source_axes, op.option("steps"))
        ]
        return self.described(
            op.result, self.accesses.address(source, self.get(op.offsets)), self.get(op.sizes), strides
        )

    def simd_flat(self, op: Any, source: MemRef) -> MemRef:
        return self.described(op.result, source.base, [I64(0)], [I64(1)])

    def simd_stride(self, op: Any, source: MemRef) -> Any:
        return source.strides[op.option("axis")]

    def simd_line_offset(self, op: Any, source: MemRef, *at: Any) -> Any:
        return self.accesses.line_offset(source, at)

    def simd_image(self, op: Any, *operands: Any) -> MemRef:
        builder, (*batches, number) = self.builder, operands
        fields: list[Any] = []
        for k, batch in enumerate(batches):
            local = builder.sub(number, builder.mul(batch.sizes[0], I64(k)))
            own = [self.accesses.address(batch, [local]), *batch.sizes[1:], *batch.strides[1:]]
            reached = builder.icmp_signed(">=", local, I64(0))
            fields = [builder.select(reached, new, old) for new, old in zip(own, fields)] if k else own
        return self.described(op.result, fields[0], fields[1:4], fields[4:])

    def memref_dim(self, op: Any, memory: MemRef, axis: Any) -> Any:
        position = known(axis)
        if position is None or position not in range(len(memory.sizes)):
            raise IRError("memref.dim needs a constant axis that the buffer has")
        return memory.sizes[position]

    def memref_load(self, op: Any, memory: MemRef, *at: Any) -> Any:
        return self.builder.load(
            self.accesses.address(memory, at), typ=memory.element, align=bytes_of(memory.element)
        )

    def memref_store(self, op: Any, value: Any, memory: MemRef, *at: Any) -> None:
        self.builder.store(value, self.accesses.address(memory, at), align=bytes_of(memory.element))

    def simd_load(self, op: Any, memory: MemRef, *operands: Any) -> Any:
        type = llvm_type(op.result.type)
        return self.accesses.load(memory, self.get(op.at), op.option("steps"), type, self.values.get(op.mask))

    def simd_load_runs(self, op: Any, memory: MemRef, *at: Any) -> list[Any]:
        return self.accesses.load_runs(
            memory, at, llvm_type(op.values[0].type), len(op.values), op.option("window")
        )

    def simd_store(self, op: Any, value: Any, memory: MemRef, *operands: Any) -> None:
        mask = self.values.get(op.mask)
        self.accesses.store(memory, self.get(op.at), op.option("steps"), value, mask, op.stream is not None)

    def simd_prefetch(self, op: Any, memory: MemRef, *at: Any) -> None:
        self.accesses.prefetch(memory, at)
