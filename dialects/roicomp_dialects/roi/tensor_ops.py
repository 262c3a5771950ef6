"""The ops that surround ROI ops in a model: arithmetic, reductions and data movement.

16-bit floats are computed in float32 and rounded once per op. Integers are exact, and wrap round.
"""

from typing import Any, ClassVar

from xdsl.dialects.builtin import I64, DenseArrayBase, IndexType, IntegerAttr, StringAttr, TensorType, f64
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, result_def, traits_def, var_operand_def
from xdsl.traits import Pure

from roicomp_dialects.elements import FLOATS
from roicomp_dialects.roi.types import DENSE_LAYOUTS, check_shape, check_tensor
from roicomp_dialects.syntax import Op, Shape, check, element_of, shape_of


class TensorOp(Op):
    """A pure op on tensors. A subclass adds its own rules in `verify_op`."""

    NEEDS_FLOATS: ClassVar[bool] = False

    traits = traits_def(Pure())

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

    def check_result(self, shape: Shape, like: SSAValue[Any]) -> None:
        check_shape(self.results[0], shape, "the result")
        check(element_of(self.results[0]) == element_of(like), f"the result must hold {element_of(like)}")


def check_axis(tensor: SSAValue[Any], axis: int) -> None:
    check(0 <= axis < len(shape_of(tensor)), f"{tensor.type} has no axis {axis}")


def _with_size(shape: Shape, axis: int, size: int | None) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@irdl_op_definition
class DimOp(TensorOp):
    """A tensor's size along an axis. Sizes combine through arith's addi, subi, muli, divsi, minsi, maxsi."""

    name = "roi.dim"
    input = operand_def(TensorType)
    axis = attr_def(IntegerAttr[I64])
    result = result_def(IndexType)

    def verify_op(self) -> None:
        check_axis(self.input, self.option("axis"))


class SizedOp(TensorOp):
    """An op whose `sizes` operands give the result's dynamic sizes, in order."""

    def check_sizes(self, sizes: tuple[SSAValue, ...]) -> None:
        dynamic = shape_of(self.results[0]).count(None)
        check(len(sizes) == dynamic, f"expected {dynamic} sizes, one for each ? in the result")


@irdl_op_definition
class FullOp(SizedOp):
    """A tensor filled with one f64 or index value, converted to its element type."""

    name = "roi.full"
    value = operand_def()
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)

    def verify_op(self) -> None:
        check(self.value.type in (f64, IndexType()), f"the value must be f64 or index, got {self.value.type}")
        self.check_sizes(self.sizes)


@irdl_op_definition
class CastOp(TensorOp):
    """Convert the element type, the layout or both. Floats become integers by truncation and saturate."""

    name = "roi.cast"
    input = operand_def(TensorType)
    result = result_def(TensorType)

    def verify_op(self) -> None:
        check_shape(self.result, shape_of(self.input), "the result")


class ElementwiseOp(TensorOp):
    """Operands share a rank and a type. Only a static size of 1 broadcasts."""

    result = result_def(TensorType)

    def verify_op(self) -> None:
        element, shape = element_of(self.result), shape_of(self.result)
        check(element in FLOATS or not self.NEEDS_FLOATS, f"{self.name} needs a float type, got {element}")
        for operand in self.operands:
            check(element_of(operand) == element, f"operands must hold {element}, got {operand.type}")
            check(
                len(shape_of(operand)) == len(shape), f"operands need {len(shape)} axes, got {operand.type}"
            )
        for size, *sizes in zip(shape, *map(shape_of, self.operands)):
            stretched = [other for other in sizes if other != 1] or [1]
            check(len({size, *stretched} - {None}) <= 1, f"sizes {sizes} do not broadcast to {size}")


class UnaryOp(ElementwiseOp):
    input = operand_def(TensorType)


class BinaryOp(ElementwiseOp):
    inputs = var_operand_def(TensorType)

    def verify_op(self) -> None:
        check(len(self.inputs) == 2, f"expected 2 operands, got {len(self.inputs)}")
        super().verify_op()


@irdl_op_definition
class NegOp(UnaryOp):
    name = "roi.neg"


@irdl_op_definition
class ExpOp(UnaryOp):
    name = "roi.exp"
    NEEDS_FLOATS: ClassVar[bool] = True


@irdl_op_definition
class SqrtOp(UnaryOp):
    name = "roi.sqrt"
    NEEDS_FLOATS: ClassVar[bool] = True


@irdl_op_definition
class ReluOp(UnaryOp):
    """max(x, 0); NaN propagates."""

    name = "roi.relu"


@irdl_op_definition
class SigmoidOp(UnaryOp):
    name = "roi.sigmoid"
    NEEDS_FLOATS: ClassVar[bool] = True


@irdl_op_definition
class AddOp(BinaryOp):
    name = "roi.add"


@irdl_op_definition
class SubOp(BinaryOp):
    name = "roi.sub"


@irdl_op_definition
class MulOp(BinaryOp):
    name = "roi.mul"


@irdl_op_definition
class DivOp(BinaryOp):
    name = "roi.div"
    NEEDS_FLOATS: ClassVar[bool] = True


@irdl_op_definition
class MinimumOp(BinaryOp):
    """NaN propagates."""

    name = "roi.minimum"


@irdl_op_definition
class MaximumOp(BinaryOp):
    """NaN propagates."""

    name = "roi.maximum"


@irdl_op_definition
class SelectOp(ElementwiseOp):
    """For operands a, b, x, y: x where `a predicate b` holds, else y. Gradients at kinks use it."""

    name = "roi.select"
    NEEDS_FLOATS: ClassVar[bool] = True
    inputs = var_operand_def(TensorType)
    predicate = attr_def(StringAttr)

    def verify_op(self) -> None:
        check(len(self.inputs) == 4, f"expected 4 operands, got {len(self.inputs)}")
        check(self.option("predicate") in ("gt", "ge", "eq"), "the predicate must be gt, ge or eq")
        super().verify_op()


class AxesOp(TensorOp):
    input = operand_def(TensorType)
    axes = attr_def(DenseArrayBase[I64])
    result = result_def(TensorType)

    def verify_op(self) -> None:
        axes = self.option("axes")
        fits = element_of(self.input) in FLOATS or not self.NEEDS_FLOATS
        check(fits, f"the input must hold floats, got {self.input.type}")
        check(list(axes) == sorted(set(axes)), f"axes must increase, got {axes}")
        for axis in axes:
            check_axis(self.input, axis)
        self.check_result(self.result_shape(), self.input)

    def result_shape(self) -> Shape:
        """Reductions drop their axes."""
        return tuple(
            size for axis, size in enumerate(shape_of(self.input)) if axis not in self.option("axes")
        )


@irdl_op_definition
class SumOp(AxesOp):
    name = "roi.sum"


@irdl_op_definition
class MeanOp(AxesOp):
    name = "roi.mean"
    NEEDS_FLOATS: ClassVar[bool] = True


@irdl_op_definition
class MaxOp(AxesOp):
    """NaN propagates. An empty axis is an error."""

    name = "roi.max"


@irdl_op_definition
class FirstMaxOp(AxesOp):
    """1 at the first maximum (or first NaN) over `axes` in row-major order, else 0: roi.max's slope."""

    name = "roi.first_max"
    NEEDS_FLOATS: ClassVar[bool] = True

    def result_shape(self) -> Shape:
        return shape_of(self.input)


@irdl_op_definition
class BroadcastOp(SizedOp):
    """Repeat along the axes whose static size is 1. The rank stays."""

    name = "roi.broadcast"
    input = operand_def(TensorType)
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)

    def verify_op(self) -> None:
        self.check_sizes(self.sizes)
        self.check_result(tuple(None if size == 1 else size for size in shape_of(self.input)), self.input)


@irdl_op_definition
class ReshapeOp(SizedOp):
    """The same elements in row-major order."""

    name = "roi.reshape"
    input = operand_def(TensorType)
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)

    def verify_op(self) -> None:
        self.check_sizes(self.sizes)
        self.check_result(shape_of(self.result), self.input)


@irdl_op_definition
class TransposeOp(TensorOp):
    """The result's axis k is the input's axis `axes[k]`."""

    name = "roi.transpose"
    input = operand_def(TensorType)
    axes = attr_def(DenseArrayBase[I64])
    result = result_def(TensorType)

    def verify_op(self) -> None:
        axes, shape = self.option("axes"), shape_of(self.input)
        check(sorted(axes) == list(range(len(shape))), f"{axes} is no permutation of {len(shape)} axes")
        self.check_result(tuple(shape[axis] for axis in axes), self.input)


@irdl_op_definition
class ConcatenateOp(TensorOp):
    name = "roi.concatenate"
    inputs = var_operand_def(TensorType)
    axis = attr_def(IntegerAttr[I64])
    result = result_def(TensorType)

    def verify_op(self) -> None:
        check(self.inputs, "expected at least one operand")
        for part in self.inputs:
            check_axis(part, self.option("axis"))
            self.check_result(_with_size(shape_of(part), self.option("axis"), None), part)


class StridedOp(TensorOp):
    """Position k of a part is start + k*step of a whole. `size` is the result's, on `axis`."""

    input = operand_def(TensorType)
    start = operand_def(IndexType)
    size = operand_def(IndexType)
    axis = attr_def(IntegerAttr[I64])
    step = attr_def(IntegerAttr[I64])
    result = result_def(TensorType)

    def verify_op(self) -> None:
        check_axis(self.input, self.option("axis"))
        check(0 < abs(self.option("step")) < 2**31, "the step must be a 32-bit integer other than 0")
        self.check_result(_with_size(shape_of(self.input), self.option("axis"), None), self.input)


@irdl_op_definition
class SliceOp(StridedOp):
    """The part, out of the whole."""

    name = "roi.slice"


@irdl_op_definition
class UnsliceOp(StridedOp):
    """A whole of zeros with the part written in: roi.slice's transpose."""

    name = "roi.unslice"
