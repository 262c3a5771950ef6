"""Buffers become casts of flat memrefs, and vector accesses those of the `vector` dialect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects import func, memref, vector
from xdsl.dialects.builtin import DYNAMIC_INDEX, IntegerAttr, IntegerType, MemRefType, VectorType, i1, i32
from xdsl.ir import Operation, SSAValue

from roicomp.ir import rewriting
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, insert
from roicomp.ir.dsl import Value, bitcast, constant, iota, maximum, product, result_of, splat, unwrap, where
from roicomp.upstream.generic import generic
from roicomp_dialects import simd
from roicomp_dialects.syntax import element_of, shape_of, terminator, walk


@dataclass(frozen=True)
class Layout:
    """Where a buffer's elements lie in a memref of one axis."""

    flat: Value
    offset: Value
    sizes: Sequence[Value]
    strides: Sequence[Value]
    reversed: bool = False
    """Whether a stride may be negative, which upstream's loads and stores do not allow."""

    def position(self, at: Sequence[Value]) -> Value:
        return sum((index * stride for index, stride in zip(at, self.strides)), self.offset)

    @staticmethod
    def select(condition: Value, a: "Layout", b: "Layout") -> "Layout":
        def chosen(*pairs: Sequence[Value]) -> list[Value]:
            return [where(condition, x, y) for x, y in zip(*pairs)]

        flat, offset = chosen((a.flat, a.offset), (b.flat, b.offset))
        sizes, strides = chosen(a.sizes, b.sizes), chosen(a.strides, b.strides)
        return Layout(flat, offset, sizes, strides, a.reversed or b.reversed)


def lower_memory(function: func.FuncOp) -> None:
    ops, lowering = walk(function)[1:], _Lowering()
    with building(ops[0]):
        for argument in function.args:
            if isinstance(argument.type, MemRefType):
                lowering.layouts[argument] = _layout_of_argument(argument)
    for op in ops:
        with building(op):
            lowering.lower(op)
    returned = {lowering.layouts[result].flat.ssa for result in terminator(function.body).operands}
    for op in walk(function):
        if isinstance(op, memref.AllocOp) and op.memref not in returned:
            assert op.parent is not None and op.parent.last_op is not None
            with building(op.parent.last_op):
                insert(memref.DeallocOp.get(op.memref))


def _flat_type(buffer: SSAValue) -> MemRefType[Any]:
    return MemRefType(element_of(buffer), [DYNAMIC_INDEX])


def _layout_of_argument(argument: SSAValue[Any]) -> Layout:
    insert(parts := memref.ExtractStridedMetaDataOp(argument))
    sizes, offset = Buffer(argument).sizes(), Value(parts.offset)
    strides = [
        Value(v) if n is None else constant(n) for n, v in zip(simd.strides_of(argument), parts.strides)
    ]
    end = maximum(sum(((size - 1) * stride for size, stride in zip(sizes, strides)), offset + 1), 0)
    cast = memref.ReinterpretCastOp.from_dynamic(parts.base_buffer, [0], [end.ssa], [1], _flat_type(argument))
    return Layout(result_of(cast), offset, sizes, strides)


def _dense(op: Any, flat: Value, offset: Value) -> Layout:
    sizes, order = list(map(Value, op.sizes)), op.option("order")
    strides = [product([sizes[inner] for inner in order[order.index(k) + 1 :]]) for k in range(len(sizes))]
    return Layout(flat, offset, sizes, strides)


class _Lowering:
    def __init__(self) -> None:
        self.layouts: dict[SSAValue, Layout] = {}

    def lower(self, op: Any) -> None:
        if op.results and isinstance(op.results[0].type, MemRefType):
            self.describe(op, self.layout(op))
        elif isinstance(op, simd.AccessOp):
            self.access(op)
        elif isinstance(op, simd.LoadRunsOp):
            layout = self.layouts[op.buffer]
            start = layout.position(list(map(Value, op.at)))
            if element_of(op.values[0]) == element_of(op.buffer):
                rewriting.replace(
                    op, [_gather(layout, start + k, y.type, None) for k, y in enumerate(op.values)]
                )
            else:
                rewriting.replace(op, [_gather_words(layout, start, element_of(op.values[0]))])
        elif isinstance(op, simd.StrideOp):
            rewriting.replace(op, [self.layouts[op.source].strides[op.option("axis")]])
        elif isinstance(op, simd.LineOffsetOp):
            rewriting.replace(op, [constant(0)])
        elif isinstance(op, simd.PrefetchOp):
            if not any(map(simd.lanes_of, op.at)):
                locality = IntegerAttr(3, i32)
                generic(
                    "memref.prefetch", op.operands, isWrite=False, isDataCache=True, localityHint=locality
                )
            rewriting.replace(op)
        elif isinstance(op, memref.LoadOp | memref.StoreOp) and (layout := self.layouts[op.memref]).reversed:
            place = unwrap([layout.flat, layout.position(list(map(Value, op.indices)))])
            op.operands = [op.value, *place] if isinstance(op, memref.StoreOp) else place

    def layout(self, op: Operation) -> Layout:
        match op:
            case simd.AllocOp():
                size = product([maximum(Value(size), 0) for size in op.sizes]) + (op.option("overrun") or 0)
                alloc = memref.AllocOp([size.ssa], [], _flat_type(op.result), IntegerAttr(64, 64))
                alloc.memref.name_hint = op.result.name_hint and f"{op.result.name_hint}.flat"
                return _dense(op, result_of(alloc), constant(0))
            case simd.ReshapeOp():
                return _dense(op, self.layouts[op.source].flat, self.layouts[op.source].offset)
            case simd.FlatOp():  # its indices may be negative
                source = self.layouts[op.source]
                return Layout(source.flat, source.offset, [constant(0)], [constant(1)], reversed=True)
            case simd.ViewOp():
                source, steps = self.layouts[op.source], op.option("steps")
                strides = [
                    source.strides[k] * n if k >= 0 else constant(0) for k, n in zip(op.source_axes, steps)
                ]
                offset, sizes = source.position(list(map(Value, op.offsets))), list(map(Value, op.sizes))
                return Layout(
                    source.flat, offset, sizes, strides, source.reversed or min(steps, default=0) < 0
                )
            case simd.ImageOp():
                images: list[Layout] = []
                for k, batch in enumerate(map(self.layouts.__getitem__, op.batches)):
                    number = Value(op.index) - batch.sizes[0] * k
                    offset = batch.position([number])
                    image = replace(batch, offset=offset, sizes=batch.sizes[1:], strides=batch.strides[1:])
                    images.append(Layout.select(number >= 0, image, images[-1]) if k else image)
                return images[-1]
        condition, a, b = op.operands
        return Layout.select(Value(condition), self.layouts[a], self.layouts[b])

    def describe(self, op: Operation, layout: Layout) -> None:
        """Replace an op that gives a buffer."""

        def mixed(static: Sequence[int | None], dynamic: Sequence[Value]) -> list[Any]:
            return [value.ssa if number is None else number for number, value in zip(static, dynamic)]

        (buffer,) = op.results
        sizes, strides = mixed(shape_of(buffer), layout.sizes), mixed(simd.strides_of(buffer), layout.strides)
        place = layout.flat.ssa, [layout.offset.ssa], sizes, strides
        cast = result_of(memref.ReinterpretCastOp.from_dynamic(*place, buffer.type))
        self.layouts[cast.ssa] = layout
        rewriting.replace(op, [cast])

    def access(self, op: Any) -> None:
        """A run along the last axis keeps its indices. Any other access goes by positions in flat memory."""
        layout, type, steps = self.layouts[op.buffer], op.vector.type, op.option("steps")
        at, loads = list(map(Value, op.at)), isinstance(op, simd.LoadOp)
        strides = simd.strides_of(op.buffer)
        moving = [(k, step) for k, step in enumerate(steps) if step]
        if any(map(simd.lanes_of, op.at)) or [(strides[k] or 0) * step for k, step in moving] != [1]:
            step = sum((layout.strides[k] * step for k, step in moving), constant(0))
            positions = layout.position(at) + iota(op.lanes) * step
            if loads:
                rewriting.replace(op, [_gather(layout, positions, type, op.mask)])
                return
            generic("vector.scatter", [*_scattered(layout, positions, op.mask), op.value])
            rewriting.replace(op)
            return
        in_place = moving == [(len(steps) - 1, 1)] and not layout.reversed
        buffer, *indices = [op.buffer, *op.at] if in_place else unwrap([layout.flat, layout.position(at)])
        if loads and op.mask:
            new: Operation = vector.MaskedLoadOp(buffer, indices, op.mask, _zeros(type), type)
        elif loads:
            new = vector.LoadOp(buffer, indices, type)
        elif op.mask:
            new = vector.MaskedStoreOp(buffer, indices, op.mask, op.value)
        else:
            new = vector.StoreOp(op.value, buffer, indices)
        insert(new)
        rewriting.replace(op, list(map(Value, new.results)))


def _zeros(type: VectorType[Any]) -> SSAValue:
    return splat(constant(0, type.element_type), type.get_shape()[0]).ssa


def _scattered(layout: Layout, positions: Value, mask: SSAValue | None) -> list[SSAValue]:
    """The operands that a gather and a scatter start with."""
    every_lane = splat(constant(True, i1), simd.lanes_of(positions.ssa))
    return [*unwrap([layout.flat, 0, positions]), mask or every_lane.ssa]


def _gather(layout: Layout, positions: Value, type: VectorType[Any], mask: SSAValue | None) -> Value:
    return Value(generic("vector.gather", [*_scattered(layout, positions, mask), _zeros(type)], type))


def _gather_words(layout: Layout, positions: Value, word: Any) -> Value:
    """Upstream's gathers take the buffer's own elements, so each word is put together from those."""
    bits, total = layout.flat.type.bitwidth, constant(0, word)
    for k in range(word.bitwidth // bits):
        part = _gather(layout, positions + k, positions.holding(layout.flat.type), None)  # type: ignore[arg-type]
        part = bitcast(part, IntegerType(bits)) if part.is_float else part
        total = total | (part.to(word) & (2**bits - 1)) << k * bits
    return total
