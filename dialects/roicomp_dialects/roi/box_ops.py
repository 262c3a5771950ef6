"""The sampling ops in the IR. Each class, with its verifier, follows from the op's declaration."""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

from xdsl.dialects.builtin import I64, BoolAttr, DenseArrayBase, StringAttr, TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import AttrSizedOperandSegments, opt_attr_def, opt_operand_def, var_operand_def, var_result_def
from xdsl.utils.exceptions import VerifyException

from roicomp_dialects.declarations import OPS
from roicomp_dialects.declarations.base import Option, resolve
from roicomp_dialects.declarations.sampling import COMBINERS, SamplingDef
from roicomp_dialects.elements import DTYPE_NAMES, ELEMENT_TYPES, FLOATS
from roicomp_dialects.limits import MAX_BINS, MAX_LEVELS
from roicomp_dialects.roi.base import TensorOp, declared_class
from roicomp_dialects.roi.types import check_shape, check_type
from roicomp_dialects.syntax import Shape, check, element_of, shape_of

GEOMETRIES: dict[type["BoxOp"], Any] = {}
"""Each op's geometry class, from `geometry_of`. It is kept here since it may state the op's combiner."""

_FORMS = {None: "forward", "maps": "maps", "geometry": "geometry", "boxes": "geometry"}


class BoxOp(TensorOp):
    """Samples `maps` [N, C, H, W], giving [K, C, P, Q].

    Row r reads image `batch[r]` within `boxes[r]`, or image r if the op has no boxes. With `padded`, batch
    index -1 marks an unused row. `params` are the declared operands, in order. These three may have any
    element type. `scalars` has a rank-0 tensor for each map, and `size` is (P, Q), where they are declared.

    With a `cotangent`, shaped like the result, the op gives a gradient instead: for `wrt = "maps"` one
    tensor like each map, and for `wrt = "geometry"` (or "boxes") one like each of `differentiable_operands`.
    So no op needs a backward op of its own. A gradient may take the forward op's residual as `saved`.

    `op_class` makes a subclass from a declaration. A subclass written by hand is its own declaration: it
    has the three constants below, and its attributes are its options.
    """

    maps = var_operand_def(TensorType)
    boxes = opt_operand_def(TensorType)
    batch = opt_operand_def(TensorType)
    scalars = var_operand_def(TensorType)
    levels = opt_operand_def(TensorType)
    params = var_operand_def(TensorType)
    cotangent = opt_operand_def(TensorType)
    saved = opt_operand_def(TensorType)
    size = opt_attr_def(DenseArrayBase[I64])
    padded = opt_attr_def(BoolAttr)
    wrt = opt_attr_def(StringAttr)
    outputs = var_result_def(TensorType)

    irdl_options = (AttrSizedOperandSegments(),)

    BOX_COLUMNS: ClassVar[int] = 4
    PYRAMID: ClassVar[bool] = False
    POSITION_SENSITIVE: ClassVar[bool] = False

    @classmethod
    def declaration(cls) -> SamplingDef:
        return _declaration_of(cls)

    @property
    def definition(self) -> SamplingDef:
        return self.declaration()

    @property
    def form(self) -> str:
        """What the op gives: "forward", or the gradient for its "maps" or its "geometry"."""
        return _FORMS[self.option("wrt")]

    def combiner(self) -> str:
        if declared := resolve(self.definition.combiner, self.options):
            return declared
        return GEOMETRIES[type(self)](self).combiner() if type(self) in GEOMETRIES else "sum"

    def is_linear(self) -> bool:
        """Whether the result is a sum over the maps' pixels, so that their gradient ignores their values."""
        return self.combiner() == "sum"

    def has_box_gradient(self) -> bool:
        return self.is_linear() and resolve(self.definition.box_gradient, self.options)

    def geometry_operands(self) -> dict[str, SSAValue]:
        """The boxes, if any, then the declared operands."""
        named = {operand.name: x for operand, x in zip(self.definition.operands, self.params)}
        return named if self.boxes is None else {"boxes": self.boxes, **named}

    def differentiable_operands(self) -> dict[str, SSAValue]:
        """Those of `geometry_operands` that have a gradient. A maximum has none."""
        declared = {
            each.name: resolve(each.differentiable, self.options) for each in self.definition.operands
        }
        declared["boxes"] = self.has_box_gradient()
        operands = self.geometry_operands() if self.is_linear() else {}
        return {name: x for name, x in operands.items() if declared[name] and element_of(x) in FLOATS}

    def axis_sizes(self) -> dict[str, int | None]:
        rows = shape_of(self.maps[0] if self.boxes is None else self.boxes)[0]
        return self.definition.axis_sizes(rows, self.options, list(map(shape_of, self.params)))

    def pooled_element(self) -> Attribute:
        return ELEMENT_TYPES[
            self.definition.result_element(self.options, DTYPE_NAMES[element_of(self.maps[0])])
        ]

    def pooled_shape(self) -> Shape:
        return self.definition.result_shape(shape_of(self.maps[0])[1], self.axis_sizes())

    def verify_options(self) -> None:
        """Check the attributes that a subclass adds."""

    def verify_op(self) -> None:
        self.check_options(self.definition)
        self._verify_maps()
        self._verify_boxes()
        self._verify_sizes()
        self.verify_options()
        check(self.combiner() in COMBINERS, f"the combiner must be one of {', '.join(COMBINERS)}")
        check((self.cotangent is None) == (self.wrt is None), "a cotangent and wrt go together")
        check(self.option("wrt") in _FORMS, 'wrt must be "maps", "geometry" or "boxes"')
        if self.cotangent is not None:
            check_type(self.cotangent, self.pooled_shape(), {self.pooled_element()}, "the cotangent")
        if self.saved is not None:
            check(self.wrt is not None, "only a gradient takes saved values")
            shape, element = self._residual_type()
            check_type(self.saved, shape, {element}, "the saved values")
        expected = self._result_types()
        check(len(self.outputs) == len(expected), f"expected {len(expected)} results")
        for output, (shape, element) in zip(self.outputs, expected):
            check_type(output, shape, {element}, "the result")

    def _verify_maps(self) -> None:
        most = MAX_LEVELS if self.definition.pyramid else 1
        check(1 <= len(self.maps) <= most, f"expected 1 to {most} maps, got {len(self.maps)}")
        first = self.maps[0]
        check_shape(first, (None,) * 4, "a map")
        integers = [ELEMENT_TYPES[name] for name in self.definition.integer_pixels]
        wanted = " or ".join(map(str, ["floats", *integers]))
        check(element_of(first) in (*FLOATS, *integers), f"maps must hold {wanted}, got {first.type}")
        for level in self.maps:
            check_shape(level, (*shape_of(first)[:2], None, None), "a map")
            check(
                shape_of(level)[1] is not None or self.definition.any_channels,
                f"the channel count must be static, got {level.type}",
            )
            check(element_of(level) == element_of(first), "maps must share an element type")
        if self.definition.scalar is None:
            check(not self.scalars, f"{self.name} takes no scalars")
        else:
            check(len(self.scalars) == len(self.maps), "expected one scalar for each map")
        for scalar in self.scalars:
            check_shape(scalar, (), "a scalar")

    def _verify_boxes(self) -> None:
        parts, columns = (self.boxes, self.batch, self.padded), self.definition.box_columns
        check(self.levels is None or self.definition.pyramid, f"{self.name} takes no levels")
        if columns is None:
            check(
                all(x is None for x in (*parts, self.levels)), f"{self.name} takes no boxes, batch or padded"
            )
            return
        check(all(x is not None for x in parts), f"{self.name} needs boxes, batch and padded")
        assert self.boxes is not None
        check_shape(self.boxes, (None, columns), "boxes")
        for name, indices in (("batch", self.batch), ("levels", self.levels)):
            if indices is not None:
                check_shape(indices, shape_of(self.boxes)[:1], name)

    def _verify_sizes(self) -> None:
        definition, size = self.definition, self.option("size")
        if definition.has_size:
            fits = len(size or ()) == 2 and all(0 <= n <= MAX_BINS for n in size)
            check(fits, f"size must be 2 ints to {MAX_BINS}")
        else:
            check(size is None, f"{self.name} takes its size from its operands")
        check(len(self.params) == len(definition.operands), f"expected {len(definition.operands)} params")
        for operand, x in zip(definition.operands, self.params):
            check_shape(x, (None,) * len(operand.axes), operand.name)
        sizes = self.axis_sizes()
        for operand, x in zip(definition.operands, self.params):
            check_shape(x, operand.shape(sizes), operand.name)
        for axis in definition.static_axes:
            check(sizes.get(axis, 1) is not None, f"{axis} must be static")
        multiple, channels = definition.channel_multiple(sizes), shape_of(self.maps[0])[1] or 0
        what = "P*Q" if definition.channels == "bin" else "G"
        check(multiple and channels % multiple == 0, f"channels must be a multiple of {what}")

    def _residual_type(self) -> tuple[Shape, Attribute]:
        found = self.definition.residual(
            self.options, self.pooled_shape(), DTYPE_NAMES[self.pooled_element()]
        )
        if found is None:
            raise VerifyException(f"{self.name} takes no saved values")
        return tuple(found[0]), ELEMENT_TYPES[found[1]]

    def _result_types(self) -> Sequence[tuple[Shape, Attribute]]:
        if self.form == "maps":
            return [(shape_of(level), self.pooled_element()) for level in self.maps]
        if self.form == "geometry":
            operands, names = self.differentiable_operands(), " or ".join(self.geometry_operands())
            check(operands, f"{self.name} has no gradient for its {names} with these options and types")
            return [(shape_of(x), element_of(x)) for x in operands.values()]
        residuals = [self._residual_type()] if self.options.get(self.definition.residual_flag or "") else []
        return [(self.pooled_shape(), self.pooled_element()), *residuals]


@cache
def _declaration_of(op: type[BoxOp]) -> SamplingDef:
    shared = ("size", "padded", "wrt", "operandSegmentSizes")
    return SamplingDef(
        op.name,
        tuple(Option(name) for name in op.get_irdl_definition().attributes if name not in shared),
        box_columns=op.BOX_COLUMNS,
        pyramid=op.PYRAMID,
        channels="bin" if op.POSITION_SENSITIVE else "shared",
        combiner=None,
    )


@cache
def op_class(op: SamplingDef | type[BoxOp]) -> type[BoxOp]:
    """The class of a declared op. A class stands for itself."""
    if isinstance(op, type):
        return op
    return declared_class(op, BoxOp, declaration=classmethod(lambda cls: op))


SAMPLING_OPS = [op_class(op) for op in OPS.values() if isinstance(op, SamplingDef)]
