"""The base of all `roi` ops, and how a declaration becomes a subclass of it."""

from typing import Any

from xdsl.dialects.builtin import (
    I64,
    BoolAttr,
    DenseArrayBase,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    TensorType,
)
from xdsl.ir import Attribute
from xdsl.irdl import attr_def, irdl_op_definition, traits_def
from xdsl.traits import Pure

from roicomp_dialects.declarations.base import Choice, Flag, Integer, Integers, OpDef, Options, Real
from roicomp_dialects.declarations.tensor import Axes, Axis
from roicomp_dialects.roi.types import DENSE_LAYOUTS, check_tensor
from roicomp_dialects.syntax import Op, check, shape_of

_ATTRIBUTE_TYPES: dict[Any, Any] = {
    Flag: BoolAttr,
    Choice: StringAttr,
    Real: FloatAttr,
    Integer | Axis: IntegerAttr[I64],
    Integers | Axes: DenseArrayBase[I64],
    object: Attribute,
}


class TensorOp(Op):
    """A pure op on tensors. A subclass adds its own rules in `verify_op`."""

    traits = traits_def(Pure())

    @property
    def definition(self) -> Any:
        """The op's declaration, if it has one."""
        return None

    @property
    def options(self) -> Options:
        return {name: self.option(name) for name in self.attributes}

    def verify_(self) -> None:
        for operand in self.operands:
            if isinstance(operand.type, TensorType):
                check_tensor(operand)
        for result in self.results:
            if isinstance(result.type, TensorType):
                check_tensor(result, DENSE_LAYOUTS)
        self.verify_op()

    def verify_op(self) -> None:
        raise NotImplementedError

    def check_options(self, definition: OpDef) -> None:
        for option in definition.options:
            wanted = option.violation(self.option(option.name))
            check(wanted is None, f"{option.name} must be {wanted}")

    def check_sizes(self) -> None:
        dynamic = shape_of(self.results[0]).count(None)
        given = len(self.operand_groups()["sizes"])
        check(given == dynamic, f"expected {dynamic} sizes, one for each ? in the result")


def declared_class(definition: OpDef, base: type[TensorOp], **members: Any) -> Any:
    """A subclass with the declaration's name, and an attribute for each of its options."""
    for option in definition.options:
        members[option.name] = attr_def(next(t for k, t in _ATTRIBUTE_TYPES.items() if isinstance(option, k)))
    name = definition.name.rpartition(".")[2].title().replace("_", "") + "Op"
    members |= {"name": definition.name, "definition": property(lambda op: definition)}
    members["__module__"] = base.__module__
    return irdl_op_definition(type(base)(name, (base,), members))  # type: ignore[misc]
