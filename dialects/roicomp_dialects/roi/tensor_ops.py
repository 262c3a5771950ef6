"""The tensor ops in the IR. All but two classes, with their verifier, follow from the ops' declarations."""

from typing import Any

from xdsl.dialects.builtin import I64, IndexType, IntegerAttr, TensorType, f64
from xdsl.ir import SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
    irdl_op_definition,
    operand_def,
    result_def,
    var_operand_def,
)

from roicomp_dialects.declarations import OPS
from roicomp_dialects.declarations.tensor import Axes, Axis, ElementwiseDef, ReductionDef, TensorDef
from roicomp_dialects.elements import FLOATS
from roicomp_dialects.roi.base import TensorOp, declared_class
from roicomp_dialects.roi.types import check_shape
from roicomp_dialects.syntax import check, element_of, shape_of


def _check_axis(tensor: SSAValue[Any], axis: int) -> None:
    check(0 <= axis < len(shape_of(tensor)), f"{tensor.type} has no axis {axis}")


@irdl_op_definition
class DimOp(TensorOp):
    """A tensor's size along an axis. Sizes combine through the arith ops of `declarations.sizes`."""

    name = "roi.dim"
    input = operand_def(TensorType)
    axis = attr_def(IntegerAttr[I64])
    result = result_def(IndexType)

    def verify_op(self) -> None:
        _check_axis(self.input, self.option("axis"))


@irdl_op_definition
class FullOp(TensorOp):
    """A tensor filled with one f64 or index value, converted to its element type."""

    name = "roi.full"
    value = operand_def()
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)

    def verify_op(self) -> None:
        check(self.value.type in (f64, IndexType()), f"the value must be f64 or index, got {self.value.type}")
        self.check_sizes()


class DeclaredOp(TensorOp):
    """An op whose class follows from a `TensorDef`."""

    result = result_def(TensorType)

    @property
    def tensors(self) -> list[SSAValue]:
        """The inputs, without the index operands."""
        return [operand for operand in self.operands if isinstance(operand.type, TensorType)]

    def verify_op(self) -> None:
        definition: TensorDef = self.definition
        count, arity = len(self.tensors), definition.arity
        check(
            count > 0 if arity is None else count == arity,
            f"expected {arity or 'some'} operands, got {count}",
        )
        self.check_options(definition)
        self._verify_axes(definition)
        self._verify_elements(definition)
        if definition.sized:
            self.check_sizes()
        try:
            shape = definition.shape(self.options, *map(shape_of, self.tensors))
        except ValueError as error:
            check(False, str(error))
        if shape is not None:
            check_shape(self.result, shape, "the result")

    def _verify_axes(self, definition: TensorDef) -> None:
        for option in definition.options:
            value = self.option(option.name)
            if isinstance(option, Axis):
                for x in self.tensors:
                    _check_axis(x, value)
            elif isinstance(option, Axes):
                rank = len(shape_of(self.tensors[0]))
                if option.permutation:
                    check(sorted(value) == list(range(rank)), f"{value} is no permutation of {rank} axes")
                else:
                    check(list(value) == sorted(set(value)), f"axes must increase, got {value}")
                for axis in value:
                    _check_axis(self.tensors[0], axis)

    def _verify_elements(self, definition: TensorDef) -> None:
        element, others, data = element_of(self.result), self.tensors, slice(*definition.data)
        kind = "float" if element in FLOATS else "integer"
        check(
            definition.elements in ("any", kind), f"{self.name} needs {definition.elements}s, got {element}"
        )
        for x in others[data]:
            check(element_of(x) == element, f"operands must hold {element}, like the result; got {x.type}")
        del others[data]
        for x in others:
            check(element_of(x) == element_of(others[0]), f"{x.type} must hold {element_of(others[0])}")


class ElementwiseOp(DeclaredOp):
    pass


class ReductionOp(DeclaredOp):
    pass


def _class_of(definition: TensorDef) -> type[DeclaredOp]:
    members: dict[str, Any] = {}
    if definition.arity != 0:
        members[definition.group] = (operand_def if definition.arity == 1 else var_operand_def)(TensorType)
    members |= {name: operand_def(IndexType) for name in definition.indices}
    if definition.sized:
        members["sizes"] = var_operand_def(IndexType)
        members["irdl_options"] = (AttrSizedOperandSegments(),) if definition.arity is None else ()
    base = {ElementwiseDef: ElementwiseOp, ReductionDef: ReductionOp}.get(type(definition), DeclaredOp)
    return declared_class(definition, base, **members)


CLASSES = {op: _class_of(op) for op in OPS.values() if isinstance(op, TensorDef)}


def __getattr__(name: str) -> Any:
    """Each declared op's class, by a name such as `MulOp` or `FirstMaxOp`."""
    for each in CLASSES.values():
        if each.__name__ == name:
            return each
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
