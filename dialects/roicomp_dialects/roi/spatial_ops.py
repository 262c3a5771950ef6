"""Softmax over each map, and its expected position."""

from xdsl.dialects.builtin import BoolAttr, StringAttr, TensorType, f32, f64
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    opt_operand_def,
    var_result_def,
)

from roicomp_dialects.elements import FLOATS, UINT8
from roicomp_dialects.roi.tensor_ops import TensorOp
from roicomp_dialects.roi.types import check_shape
from roicomp_dialects.syntax import Shape, check, element_of, shape_of


def _check_tensor(x: SSAValue, shape: Shape, elements: set[Attribute], name: str) -> None:
    check_shape(x, shape, name)
    check(element_of(x) in elements, f"{name} must hold {' or '.join(sorted(map(str, elements)))}")


class SpatialOp(TensorOp):
    """Takes `input` [B, F, H, W] / `temperature` [F] as logits; `joint` normalises F maps as one.
    A temperature that is not positive and finite is an error at run time.

    With a `cotangent`, shaped like the result, the op gives the gradient for `wrt`: "input" or "temperature".

    A forward op may have a second result, in the type of its arithmetic. A gradient that takes that as
    `saved` is the same as one without, and quicker.
    """

    input = operand_def(TensorType)
    temperature = operand_def(TensorType)
    cotangent = opt_operand_def(TensorType)
    saved = opt_operand_def(TensorType)
    joint = attr_def(BoolAttr)
    wrt = opt_attr_def(StringAttr)
    outputs = var_result_def(TensorType)
    irdl_options = (AttrSizedOperandSegments(),)

    def forward_shape(self) -> Shape:
        raise NotImplementedError

    def saved_shape(self) -> Shape:
        raise NotImplementedError

    def forward_elements(self, element: Attribute) -> set[Attribute]:
        """What the forward result may hold, where the input's gradient holds `element`."""
        return {element}

    def verify_op(self) -> None:
        check_shape(self.input, (None,) * 4, "the input")
        check_shape(self.temperature, shape_of(self.input)[1:2], "the temperature")
        check(element_of(self.input) in (*FLOATS, UINT8), "the input must hold floats or ui8")
        check(element_of(self.temperature) in FLOATS, "the temperature must hold floats")
        element = f32 if element_of(self.input) == UINT8 else element_of(self.input)
        check((self.cotangent is None) == (self.wrt is None), "a cotangent and wrt go together")
        if self.cotangent is not None:
            _check_tensor(
                self.cotangent, self.forward_shape(), self.forward_elements(element), "the cotangent"
            )
        results = {
            None: (self.forward_shape(), self.forward_elements(element)),
            "input": (shape_of(self.input), {element}),
            "temperature": (shape_of(self.temperature), {element_of(self.temperature)}),
        }
        check(self.option("wrt") in results, 'wrt must be "input" or "temperature"')
        forward = self.wrt is None
        check(1 <= len(self.outputs) <= 1 + forward, "expected one result, or two from a forward op")
        _check_tensor(self.outputs[0], *results[self.option("wrt")], "the result")
        check(not (forward and self.saved), "only a gradient takes saved values")
        wide = f64 if element_of(self.input) == f64 else f32
        for saved in filter(None, (self.saved, *self.outputs[1:])):
            check(self.option("softmax") is not False, "there is nothing to save without a softmax")
            _check_tensor(saved, self.saved_shape(), {wide}, "the saved values")


@irdl_op_definition
class SpatialSoftmaxOp(SpatialOp):
    """It saves the probabilities."""

    name = "roi.spatial_softmax"

    def forward_shape(self) -> Shape:
        return shape_of(self.input)

    saved_shape = forward_shape


@irdl_op_definition
class SoftArgmaxOp(SpatialOp):
    """[B, F, 2]: grid positions weighted by the softmax, or by the logits themselves without `softmax`.
    For 16-bit maps the result may hold f32 or the maps' own type.

    It saves [4, B, F]: each map's most probable value, that value's probability, and the two results.
    """

    name = "roi.soft_argmax"
    softmax = attr_def(BoolAttr)
    normalized = attr_def(BoolAttr)
    order = attr_def(StringAttr)

    def forward_shape(self) -> Shape:
        return (*shape_of(self.input)[:2], 2)

    def forward_elements(self, element: Attribute) -> set[Attribute]:
        return {element, f64 if element == f64 else f32}

    def saved_shape(self) -> Shape:
        return (4, *shape_of(self.input)[:2])

    def verify_op(self) -> None:
        check(self.option("order") in ("xy", "yx"), "order must be xy or yx")
        super().verify_op()
