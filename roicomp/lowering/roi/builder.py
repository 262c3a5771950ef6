"""Appending `roi` ops to a block, while keeping track of each tensor's sizes."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects import arith
from xdsl.dialects.builtin import UNKNOWN_LOC, FloatAttr, IndexType, IntegerAttr, f64
from xdsl.ir import Attribute, Block, Operation, SSAValue

from roicomp.runtime.arrays import result_layout
from roicomp_dialects.declarations.sizes import SIZE_OPS
from roicomp_dialects.roi import tensor_ops
from roicomp_dialects.roi.types import layout_of, tensor_type
from roicomp_dialects.syntax import SEGMENTS, Op, element_of, shape_of

Size = int | SSAValue
Shape = tuple[Size, ...]
Result = tuple[Shape, Attribute, str]
"""Shape, element type and layout."""

_ARITH_OPS: dict[str, Any] = {op.name: op for op in arith.Arith.operations}


def static_shape(shape: Shape) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def dense_layout(x: SSAValue) -> str:
    return result_layout(layout_of(x))


class Builder:
    """Every size comes from the arguments' sizes, so that asking for one never keeps an unused op alive."""

    def __init__(self, block: Block):
        self.block, self.location = block, UNKNOWN_LOC
        self.shapes: dict[SSAValue, Shape] = {}
        self.saved: dict[SSAValue, SSAValue] = {}
        """By an op's first result, what an earlier run of that op saved for its gradient."""

    def append(self, op: Operation) -> SSAValue:
        op.location = self.location
        self.block.add_op(op)
        return op.results[0]

    def index(self, size: Size) -> SSAValue:
        return (
            self.append(arith.ConstantOp(IntegerAttr(size, IndexType()))) if isinstance(size, int) else size
        )

    def constant(self, value: float) -> SSAValue:
        return self.append(arith.ConstantOp(FloatAttr(value, f64)))

    def combine(self, operation: str, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return SIZE_OPS[operation].fold(a, b)
        return self.append(_ARITH_OPS[SIZE_OPS[operation].name](self.index(a), self.index(b)))

    def emit_many(self, op_class: type[Op], results: Sequence[Result], **parts: Any) -> Sequence[SSAValue]:
        """Add an op. Index operands that repeat the result's shape are filled in."""
        shape, groups = results[0][0], dict(op_class.get_irdl_definition().operands)
        if "sizes" in groups:
            parts["sizes"] = [size for size in shape if not isinstance(size, int)]
        if "size" in groups:
            parts["size"] = self.index(shape[parts["axis"]])
        types = [tensor_type(element, static_shape(shape), layout) for shape, element, layout in results]
        op = op_class.make(types, **parts)
        self.append(op)
        self.shapes.update(zip(op.results, (shape for shape, _, _ in results)))
        return op.results

    def emit(self, op_class: type[Op], result: Result, **parts: Any) -> SSAValue:
        return self.emit_many(op_class, [result], **parts)[0]

    def emit_changed(self, op: Any, results: Sequence[Result], **changes: Any) -> Sequence[SSAValue]:
        """The same op, with other results and with some operands or attributes changed."""
        attributes = {name: value for name, value in op.attributes.items() if name != SEGMENTS}
        return self.emit_many(type(op), results, **(op.operand_groups() | attributes | changes))

    def like(self, x: SSAValue) -> Result:
        return self.shapes[x], element_of(x), dense_layout(x)

    def number(self, value: float | SSAValue, like: SSAValue) -> SSAValue:
        """A constant or an index, as a tensor that broadcasts against `like`."""
        result = ((1,) * len(shape_of(like)), element_of(like), "contiguous")
        return self.emit(
            tensor_ops.FullOp, result, value=self.constant(value) if isinstance(value, float) else value
        )

    def zeros(self, result: Result) -> SSAValue:
        return self.emit(tensor_ops.FullOp, result, value=self.constant(0.0))

    def reshape(self, x: SSAValue, shape: Shape) -> SSAValue:
        """It may only add or drop axes of size 1, or change which sizes are static."""
        if shape_of(x) == static_shape(shape):
            return x
        return self.emit(tensor_ops.ReshapeOp, (shape, element_of(x), "contiguous"), input=x)

    def cast(self, x: SSAValue, element: Attribute, layout: str | None = None) -> SSAValue:
        if element_of(x) == element and layout in (None, layout_of(x)):
            return x
        return self.emit(tensor_ops.CastOp, (self.shapes[x], element, layout or dense_layout(x)), input=x)
