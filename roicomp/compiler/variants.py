"""How a kernel chooses among its variants: the rule of the size classes, as a program on its sizes.

That program is `roi` IR with the kernel's arguments. It computes nothing, but its result has the shape
[position in VARIANTS, 0], so its `prepare` entry point gives the choice.
"""

from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import IndexType, ModuleOp
from xdsl.ir import SSAValue
from xdsl.transforms.dead_code_elimination import dce

from roicomp.graph.variants import leading_ops, sizes_of
from roicomp.ir.program import function_of
from roicomp.lowering.roi.builder import Builder, Size
from roicomp_dialects.declarations.size_classes import VARIANTS, choose_variant
from roicomp_dialects.elements import UINT8
from roicomp_dialects.roi.box_ops import BoxOp
from roicomp_dialects.roi.spatial_ops import SpatialOp
from roicomp_dialects.roi.tensor_ops import DimOp
from roicomp_dialects.syntax import shape_of


class _RunTimeSize:
    """Stands for an int in a size class's condition, and records the arithmetic. A comparison is 0 or 1."""

    def __init__(self, builder: Builder, value: Size):
        self.builder, self.value = builder, value

    def _apply(self, operation: str, other: Any) -> "_RunTimeSize":
        value = other.value if isinstance(other, _RunTimeSize) else int(other)
        return _RunTimeSize(self.builder, self.builder.combine(operation, self.value, value))

    def __add__(self, other: Any) -> "_RunTimeSize":
        return self._apply("add", other)

    def __sub__(self, other: Any) -> "_RunTimeSize":
        return self._apply("sub", other)

    def __rsub__(self, other: Any) -> "_RunTimeSize":
        return self._apply("mul", -1) + other

    def __mul__(self, other: Any) -> Any:
        return self._apply("mul", other) if isinstance(other, _RunTimeSize) or other else 0

    def __gt__(self, other: Any) -> "_RunTimeSize":
        return (self - other)._apply("max", 0)._apply("min", 1)

    def __lt__(self, other: Any) -> "_RunTimeSize":
        return (other - self) > 0

    def __bool__(self) -> bool:
        raise TypeError("a size class must not branch on a size; use &, `largest` and `smallest`")

    __radd__ = __add__
    __rmul__ = __and__ = __rand__ = __mul__


def chooser(source: ModuleOp) -> tuple[ModuleOp, list[str]]:
    """For a `roi` module: the program that chooses its variant, and the variants that it may choose."""
    module = source.clone()
    function = function_of(module)
    builder = Builder(block := function.body.block)
    ops = list(block.ops)
    block.erase_op(ops.pop())

    def shape(x: SSAValue) -> list[Any]:
        return [
            _RunTimeSize(builder, builder.append(DimOp.make([IndexType()], input=x, axis=axis)))
            if size is None
            else size
            for axis, size in enumerate(shape_of(x))
        ]

    candidates = []
    declared = [(op, op.definition) for op in ops if isinstance(op, BoxOp | SpatialOp)]
    backward = any(op.cotangent is not None for op, _ in declared)
    for op, definition in leading_ops(declared):
        maps = map(shape, op.maps if isinstance(op, BoxOp) else [op.input])
        result = shape(op.cotangent or op.results[0])
        sizes = sizes_of(definition, op.options, [*maps], result, backward, op.saved is not None)
        candidates.append((definition.size_classes, sizes))
    choice = choose_variant(candidates)
    if isinstance(choice, int):
        return module, [VARIANTS[choice]]
    conditions = [(name, holds(sizes)) for classes, sizes in candidates for name, holds in classes]
    possible = [name for name, holds in conditions if isinstance(holds, _RunTimeSize) or holds]
    block.add_op(func.ReturnOp(builder.zeros(((choice.value, 0), UINT8, "contiguous"))))
    function.update_function_type()
    dce(module)
    return module, list(dict.fromkeys(["dense", *possible]))
