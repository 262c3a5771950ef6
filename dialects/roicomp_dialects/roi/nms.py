"""Non-maximum suppression."""

from xdsl.dialects.builtin import IndexType, TensorType, i64
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, result_def

from roicomp_dialects.roi.base import TensorOp
from roicomp_dialects.roi.types import check_shape
from roicomp_dialects.syntax import check, element_of, shape_of


@irdl_op_definition
class NmsOp(TensorOp):
    """The rows of `boxes` [K, 4] that no better box of their class overlaps by more than `threshold`.

    The result lists the first `limit` of them by descending `scores` [K], and is padded with -1.
    """

    name = "roi.nms"
    boxes = operand_def(TensorType)
    scores = operand_def(TensorType)
    threshold = operand_def(TensorType)
    classes = opt_operand_def(TensorType)
    limit = operand_def(IndexType)
    result = result_def(TensorType)

    def verify_op(self) -> None:
        check_shape(self.boxes, (None, 4), "boxes")
        check_shape(self.scores, shape_of(self.boxes)[:1], "scores")
        check_shape(self.threshold, (), "the threshold")
        if self.classes is not None:
            check_shape(self.classes, shape_of(self.boxes)[:1], "classes")
        check_shape(self.result, (None,), "the result")
        check(element_of(self.result) == i64, "the result must hold i64")
