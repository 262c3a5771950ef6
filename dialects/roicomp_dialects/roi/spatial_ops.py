"""The spatial ops in the IR. Each class, with its verifier, follows from the op's declaration."""

from xdsl.dialects.builtin import StringAttr, TensorType, f32, f64
from xdsl.irdl import AttrSizedOperandSegments, operand_def, opt_attr_def, opt_operand_def, var_result_def

from roicomp_dialects.declarations import OPS
from roicomp_dialects.declarations.spatial_ops import SpatialDef
from roicomp_dialects.elements import FLOATS, UINT8
from roicomp_dialects.roi.base import TensorOp, declared_class
from roicomp_dialects.roi.types import check_shape, check_type
from roicomp_dialects.syntax import Shape, check, element_of, shape_of


class SpatialOp(TensorOp):
    """A temperature that is not positive and finite is an error at run time.

    With a `cotangent`, shaped like the result, the op gives the gradient for `wrt`: "input" or "temperature".
    A forward op may give its residual as a second result, and a gradient may take that as `saved`.
    """

    input = operand_def(TensorType)
    temperature = operand_def(TensorType)
    cotangent = opt_operand_def(TensorType)
    saved = opt_operand_def(TensorType)
    wrt = opt_attr_def(StringAttr)
    outputs = var_result_def(TensorType)
    irdl_options = (AttrSizedOperandSegments(),)

    def forward_shape(self) -> Shape:
        return self.definition.shape(shape_of(self.input))

    def saved_shape(self) -> Shape:
        shape = self.definition.saves(self.options, self.forward_shape())
        check(shape, "there is nothing to save with these options")
        return shape

    def verify_op(self) -> None:
        self.check_options(self.definition)
        check_shape(self.input, (None,) * 4, "the input")
        check_shape(self.temperature, shape_of(self.input)[1:2], "the temperature")
        check(element_of(self.input) in (*FLOATS, UINT8), "the input must hold floats or ui8")
        check(element_of(self.temperature) in FLOATS, "the temperature must hold floats")
        element = f32 if element_of(self.input) == UINT8 else element_of(self.input)
        wide = f64 if element == f64 else f32
        results = {
            None: (self.forward_shape(), {element, wide} if self.definition.gives_positions else {element}),
            "input": (shape_of(self.input), {element}),
            "temperature": (shape_of(self.temperature), {element_of(self.temperature)}),
        }
        check((self.cotangent is None) == (self.wrt is None), "a cotangent and wrt go together")
        if self.cotangent is not None:
            check_type(self.cotangent, *results[None], "the cotangent")
        check(self.option("wrt") in results, 'wrt must be "input" or "temperature"')
        forward = self.wrt is None
        check(1 <= len(self.outputs) <= 1 + forward, "expected one result, or two from a forward op")
        check_type(self.outputs[0], *results[self.option("wrt")], "the result")
        check(not (forward and self.saved), "only a gradient takes saved values")
        for saved in filter(None, (self.saved, *self.outputs[1:])):
            check_type(saved, self.saved_shape(), {wide}, "the saved values")


SPATIAL_OPS = [declared_class(op, SpatialOp) for op in OPS.values() if isinstance(op, SpatialDef)]
