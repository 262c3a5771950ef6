"""Softmax over each map, and its expected position."""

from xdsl.dialects.builtin import BoolAttr, StringAttr, TensorType, f32
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_attr_def, opt_operand_def, result_def

from roicomp_dialects.elements import FLOATS, UINT8
from roicomp_dialects.roi.tensor_ops import TensorOp
from roicomp_dialects.roi.types import check_shape
from roicomp_dialects.syntax import Shape, check, element_of, shape_of


class SpatialOp(TensorOp):
    """Takes `input` [B, F, H, W] / `temperature` [F] as logits; `joint` normalises F maps as one.

    With a `cotangent`, shaped like the result, the op gives the gradient for `wrt`: "input" or "temperature".
    """

    input = operand_def(TensorType)
    temperature = operand_def(TensorType)
    cotangent = opt_operand_def(TensorType)
    joint = attr_def(BoolAttr)
    wrt = opt_attr_def(StringAttr)
    result = result_def(TensorType)

    def forward_shape(self) -> Shape:
        raise NotImplementedError

    def verify_op(self) -> None:
        check_shape(self.input, (None,) * 4, "the input")
        check_shape(self.temperature, shape_of(self.input)[1:2], "the temperature")
        check(element_of(self.input) in (*FLOATS, UINT8), "the input must hold floats or ui8")
        check(element_of(self.temperature) in FLOATS, "the temperature must hold floats")
        element = f32 if element_of(self.input) == UINT8 else element_of(self.input)
        check((self.cotangent is None) == (self.wrt is None), "a cotangent and wrt go together")
        if self.cotangent is not None:
            check_shape(self.cotangent, self.forward_shape(), "the cotangent")
            check(element_of(self.cotangent) == element, f"the cotangent must hold {element}")
        results = {
            None: (self.forward_shape(), element),
            "input": (shape_of(self.input), element),
            "temperature": (shape_of(self.temperature), element_of(self.temperature)),
        }
        check(self.option("wrt") in results, 'wrt must be "input" or "temperature"')
        shape, element = results[self.option("wrt")]
        check_shape(self.result, shape, "the result")
        check(element_of(self.result) == element, f"the result must hold {element}")


@irdl_op_definition
class SpatialSoftmaxOp(SpatialOp):
    name = "roi.spatial_softmax"

    def forward_shape(self) -> Shape:
        return shape_of(self.input)


@irdl_op_definition
class SoftArgmaxOp(SpatialOp):
    """[B, F, 2]: grid positions weighted by the softmax, or by the logits themselves without `softmax`."""

    name = "roi.soft_argmax"
    softmax = attr_def(BoolAttr)
    normalized = attr_def(BoolAttr)
    order = attr_def(StringAttr)

    def forward_shape(self) -> Shape:
        return (*shape_of(self.input)[:2], 2)

    def verify_op(self) -> None:
        check(self.option("order") in ("xy", "yx"), "order must be xy or yx")
        super().verify_op()
