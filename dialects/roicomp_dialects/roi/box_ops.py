"""The ops that pool boxes from feature maps. docs/ops.md has the maths."""

from collections.abc import Sequence
from typing import Any, ClassVar

from xdsl.dialects.builtin import (
    I64,
    BoolAttr,
    DenseArrayBase,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    TensorType,
    f32,
    i32,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    opt_operand_def,
    var_operand_def,
    var_result_def,
)

from roicomp_dialects.elements import FLOATS, UINT8
from roicomp_dialects.limits import MAX_BINS, MAX_CANONICAL_LEVEL, MAX_LEVELS, MAX_SAMPLING_RATIO
from roicomp_dialects.roi.tensor_ops import TensorOp
from roicomp_dialects.roi.types import check_shape
from roicomp_dialects.syntax import Shape, check, element_of, shape_of

GEOMETRIES: dict[type["BoxOp"], Any] = {}
"""Each op's geometry class, from `geometry_of`. It is kept here since an op's gradients depend on it."""


class BoxOp(TensorOp):
    """Pools `boxes` [K, 4] from the images `batch` [K] of `maps` [N, C, H, W], giving [K, C, *size].

    `scalars` has one rank-0 tensor for each map: its spatial scale, unless the op says otherwise.
    With `padded`, batch index -1 marks an unused row. Boxes and batch indices may have any element type.

    With a `cotangent`, shaped like the result, the op gives a gradient instead: for `wrt = "maps"` one
    tensor like each map, for `wrt = "boxes"` one like the boxes. So no op needs a backward op of its own.
    """

    maps = var_operand_def(TensorType)
    boxes = operand_def(TensorType)
    batch = operand_def(TensorType)
    scalars = var_operand_def(TensorType)
    levels = opt_operand_def(TensorType)
    cotangent = opt_operand_def(TensorType)
    saved = opt_operand_def(TensorType)
    size = attr_def(DenseArrayBase[I64])
    padded = attr_def(BoolAttr)
    wrt = opt_attr_def(StringAttr)
    outputs = var_result_def(TensorType)

    irdl_options = (AttrSizedOperandSegments(),)

    BOX_COLUMNS: ClassVar[int] = 4
    PYRAMID: ClassVar[bool] = False
    """Whether the op takes several maps, and `levels` [K] to choose among them."""
    POSITION_SENSITIVE: ClassVar[bool] = False
    """Whether bin (p, q) of output channel c reads input channel (c*P + p)*Q + q."""

    def takes_maximum(self) -> bool:
        """Whether the op's geometry says so."""
        return type(self) in GEOMETRIES and GEOMETRIES[type(self)](self).combiner() != "sum"

    def is_linear(self) -> bool:
        """Whether the result is a sum over the maps' pixels, so that their gradient ignores their values."""
        return not self.takes_maximum()

    def has_box_gradient(self) -> bool:
        return not self.takes_maximum()

    def verify_options(self) -> None:
        """Check the attributes that a subclass adds."""

    def verify_saved(self, saved: SSAValue) -> None:
        check(False, f"{self.name} takes no saved values")

    def pooled_element(self) -> Attribute:
        return f32 if element_of(self.maps[0]) == UINT8 else element_of(self.maps[0])

    def pooled_shape(self) -> Shape:
        rows, columns = self.option("size")
        channels = shape_of(self.maps[0])[1]
        assert channels is not None
        if self.POSITION_SENSITIVE:
            check(rows * columns and channels % (rows * columns) == 0, "channels must be a multiple of P*Q")
            channels //= rows * columns
        return (shape_of(self.boxes)[0], channels, rows, columns)

    def result_signature(self) -> Sequence[tuple[Shape, Attribute]]:
        match self.option("wrt"):
            case None:
                return [(self.pooled_shape(), self.pooled_element())]
            case "maps":
                return [(shape_of(level), self.pooled_element()) for level in self.maps]
        check(self.option("wrt") == "boxes", 'wrt must be "maps" or "boxes"')
        check(self.has_box_gradient(), f"{self.name} has no gradient for its boxes with these options")
        check(element_of(self.boxes) in FLOATS, "only float boxes have a gradient")
        return [(shape_of(self.boxes), element_of(self.boxes))]

    def verify_op(self) -> None:
        size = self.option("size")
        check(len(size) == 2 and all(0 <= n <= MAX_BINS for n in size), f"size must be 2 ints to {MAX_BINS}")
        self._verify_maps()
        check_shape(self.boxes, (None, self.BOX_COLUMNS), "boxes")
        check_shape(self.batch, shape_of(self.boxes)[:1], "batch")
        self.verify_options()
        check((self.cotangent is None) == (self.wrt is None), "a cotangent and wrt go together")
        if self.cotangent is not None:
            check_shape(self.cotangent, self.pooled_shape(), "the cotangent")
            check(element_of(self.cotangent) == self.pooled_element(), "the cotangent has the wrong type")
        if self.saved is not None:
            self.verify_saved(self.saved)
        expected = self.result_signature()
        check(len(self.outputs) == len(expected), f"expected {len(expected)} results")
        for output, (shape, element) in zip(self.outputs, expected):
            check_shape(output, shape, "the result")
            check(element_of(output) == element, f"the result must hold {element}, got {output.type}")

    def _verify_maps(self) -> None:
        most = MAX_LEVELS if self.PYRAMID else 1
        check(1 <= len(self.maps) <= most, f"expected 1 to {most} maps, got {len(self.maps)}")
        check(len(self.scalars) == len(self.maps), "expected one scalar for each map")
        first = self.maps[0]
        check_shape(first, (None,) * 4, "a map")
        check(element_of(first) in (*FLOATS, UINT8), f"maps must hold floats or ui8, got {first.type}")
        for level, scalar in zip(self.maps, self.scalars):
            check_shape(level, (*shape_of(first)[:2], None, None), "a map")
            check(shape_of(level)[1] is not None, f"the channel count must be static, got {level.type}")
            check(element_of(level) == element_of(first), "maps must share an element type")
            check_shape(scalar, (), "a scalar")
        if self.levels is not None:
            check(self.PYRAMID, f"{self.name} takes no levels")
            check_shape(self.levels, shape_of(self.boxes)[:1], "levels")


class SampledOp(BoxOp):
    """Takes `ratio` samples per bin and axis, or as many as the bin has pixels if `ratio` is 0."""

    ratio = attr_def(IntegerAttr[I64])

    def verify_options(self) -> None:
        check(0 <= self.option("ratio") <= MAX_SAMPLING_RATIO, f"ratio must be 0 to {MAX_SAMPLING_RATIO}")


@irdl_op_definition
class AlignOp(SampledOp):
    name = "roi.align"
    aligned = attr_def(BoolAttr)
    mode = attr_def(StringAttr)

    def is_linear(self) -> bool:
        return self.option("mode") == "avg"

    def has_box_gradient(self) -> bool:
        return self.is_linear()

    def verify_options(self) -> None:
        super().verify_options()
        check(self.option("mode") in ("avg", "max", "corner_max"), "mode must be avg, max or corner_max")


@irdl_op_definition
class MultiscaleAlignOp(SampledOp):
    """Average roi.align, each box from one level of a pyramid, finest first.

    Without `levels`, a box of side z = sqrt(area) goes to the last level whose scale s has
    z * s * 2^canonical_level / canonical_scale >= 2^-1e-6 (in float64), or else to the first.
    With several levels, a box of negative area has no level and gives zeros.
    """

    name = "roi.multiscale_align"
    aligned = attr_def(BoolAttr)
    canonical_scale = attr_def(FloatAttr)
    canonical_level = attr_def(IntegerAttr[I64])

    PYRAMID: ClassVar[bool] = True

    def verify_options(self) -> None:
        super().verify_options()
        check(self.option("canonical_scale") > 0, "canonical_scale must be positive")
        most = MAX_CANONICAL_LEVEL
        check(abs(self.option("canonical_level")) <= most, f"canonical_level must be -{most} to {most}")


@irdl_op_definition
class PsAlignOp(SampledOp):
    name = "roi.ps_align"

    POSITION_SENSITIVE: ClassVar[bool] = True


@irdl_op_definition
class AlignRotatedOp(SampledOp):
    """Boxes are (cx, cy, w, h, radians)."""

    name = "roi.align_rotated"
    aligned = attr_def(BoolAttr)
    clockwise = attr_def(BoolAttr)

    BOX_COLUMNS: ClassVar[int] = 5


@irdl_op_definition
class PoolOp(BoxOp):
    """With `argmax`, a second result holds each winner's h*W + w as i32, or -1 for an empty bin.

    The gradient may take that result as `saved`. It is then the same, and need not search the maps again.
    """

    name = "roi.pool"
    argmax = attr_def(BoolAttr)

    def is_linear(self) -> bool:
        return False

    def has_box_gradient(self) -> bool:
        return False

    def verify_saved(self, saved: SSAValue) -> None:
        check(
            self.wrt is not None and element_of(saved) == i32, "only a gradient takes saved winners, as i32"
        )
        check_shape(saved, self.pooled_shape(), "the saved winners")

    def result_signature(self) -> Sequence[tuple[Shape, Attribute]]:
        extra = [(self.pooled_shape(), i32)] if self.option("argmax") and self.wrt is None else []
        return [*super().result_signature(), *extra]


@irdl_op_definition
class PsPoolOp(BoxOp):
    name = "roi.ps_pool"

    POSITION_SENSITIVE: ClassVar[bool] = True

    def has_box_gradient(self) -> bool:
        return False


@irdl_op_definition
class PrecisePoolOp(BoxOp):
    name = "roi.precise_pool"


@irdl_op_definition
class CropAndResizeOp(BoxOp):
    """Boxes are in [0, 1], and the scalar is the fill value for samples off the map."""

    name = "roi.crop_and_resize"
    method = attr_def(StringAttr)

    def has_box_gradient(self) -> bool:
        return self.option("method") == "bilinear"

    def verify_options(self) -> None:
        check(self.option("method") in ("bilinear", "nearest"), "method must be bilinear or nearest")
