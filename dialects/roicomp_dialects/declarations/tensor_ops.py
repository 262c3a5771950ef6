"""The ops that surround ROI ops in a model: arithmetic, reductions and data movement.

16-bit floats are computed in float32 and rounded once per op. Integers are exact, and wrap round.
"""

import math
from typing import Any

from roicomp_dialects.declarations.base import Choice, Integer, Options
from roicomp_dialects.declarations.tensor import (
    Axes,
    Axis,
    ElementwiseDef,
    ReductionDef,
    Shape,
    TensorDef,
    common_shape,
)
from roicomp_dialects.limits import MAX_STEP


def _split(g: Any, a: Any, b: Any, predicate: str = "gt") -> list[Any]:
    """g where `a predicate b` holds, and g where it does not."""
    return [SELECT(a, b, g, 0.0, predicate=predicate), SELECT(a, b, 0.0, g, predicate=predicate)]


def _unless_zero(x: Any, g: Any) -> Any:
    return SELECT(x, 0.0, 0.0, g, predicate="eq")


def _function(name: str, gradient: Any = None, ufunc: str | None = None) -> ElementwiseDef:
    """Declare a function of one float."""
    return ElementwiseDef(f"roi.{name}", elements="float", ufunc=ufunc or name, gradient=gradient)


EXP = _function("exp", lambda g, y, x: [g * y])
LOG = _function("log", lambda g, y, x: [g / x])
LOG2 = _function("log2", lambda g, y, x: [g / (x * math.log(2))])
SQRT = _function("sqrt", lambda g, y, x: [g / (y * 2.0)])
TANH = _function("tanh", lambda g, y, x: [g * (1.0 - y * y)])
SIN: ElementwiseDef = _function("sin", lambda g, y, x: [g * COS(x)])
COS: ElementwiseDef = _function("cos", lambda g, y, x: [-(g * SIN(x))])
RINT = _function("rint")

SIGMOID = ElementwiseDef("roi.sigmoid", elements="float", gradient=lambda g, y, x: [g * (y * (1.0 - y))])
RELU = ElementwiseDef("roi.relu", gradient=lambda g, y, x: _split(g, x, 0.0)[:1])
NEG = ElementwiseDef("roi.neg", ufunc="negative", gradient=lambda g, y, x: [-g])
FLOOR = ElementwiseDef("roi.floor", ufunc="floor")

ADD = ElementwiseDef("roi.add", arity=2, ufunc="add", gradient=lambda g, y, a, b: [g, g])
SUB = ElementwiseDef("roi.sub", arity=2, ufunc="subtract", gradient=lambda g, y, a, b: [g, -g])
MUL = ElementwiseDef("roi.mul", arity=2, ufunc="multiply", gradient=lambda g, y, a, b: [g * b, g * a])
DIV = ElementwiseDef(
    "roi.div", arity=2, elements="float", ufunc="divide", gradient=lambda g, y, a, b: [g / b, -(g / b * y)]
)
FLOOR_DIV = ElementwiseDef("roi.floor_div", arity=2, ufunc="floor_divide")
MOD = ElementwiseDef(
    "roi.mod", arity=2, ufunc="remainder", gradient=lambda g, y, a, b: [g, -(g * FLOOR_DIV(a, b))]
)
POW: ElementwiseDef = ElementwiseDef(
    "roi.pow",
    arity=2,
    elements="float",
    ufunc="power",
    gradient=lambda g, y, a, b: [_unless_zero(b, g * b * POW(a, b - 1.0)), _unless_zero(y, g * y * LOG(a))],
)

# NaN propagates, and the first input gets the gradient of a tie.
MINIMUM = ElementwiseDef(
    "roi.minimum", arity=2, ufunc="minimum", gradient=lambda g, y, a, b: _split(g, a, b)[::-1]
)
MAXIMUM = ElementwiseDef(
    "roi.maximum", arity=2, ufunc="maximum", gradient=lambda g, y, a, b: _split(g, b, a)[::-1]
)

AND = ElementwiseDef("roi.and", arity=2, elements="integer", ufunc="bitwise_and")
OR = ElementwiseDef("roi.or", arity=2, elements="integer", ufunc="bitwise_or")
XOR = ElementwiseDef("roi.xor", arity=2, elements="integer", ufunc="bitwise_xor")

SELECT: ElementwiseDef = ElementwiseDef(
    "roi.select",
    (Choice("predicate", ("gt", "ge", "eq")),),
    arity=4,
    data=(2, None),
    gradient=lambda g, y, a, b, *_, predicate: [None, None, *_split(g, a, b, predicate)],
)
"""For inputs a, b, x, y: x where `a predicate b` holds, else y. Comparisons and `where` are made of it."""

SUM = ReductionDef("roi.sum")
MEAN = ReductionDef("roi.mean", elements="float")
MAX = ReductionDef("roi.max", needs_element=True)
"""NaN propagates."""

FIRST_MAX = ReductionDef("roi.first_max", elements="float", needs_element=True, shape=lambda options, x: x)
"""1 at the first maximum (or first NaN) over `axes` in row-major order, else 0: the slope of `roi.max`."""


def _free_along_axis(options: Options, *shapes: Shape) -> Shape:
    axis = options["axis"]
    return common_shape(*[(*shape[:axis], None, *shape[axis + 1 :]) for shape in shapes])


def _taken(options: Options, whole: Shape, *indices: Shape) -> Shape:
    if not 1 <= len(indices) <= len(whole):
        raise ValueError(f"expected 1 to {len(whole)} indices, got {len(indices)}")
    return (*common_shape(*indices, stretches=1), *whole[len(indices) :])


def _added_to(options: Options, part: Shape, *indices: Shape) -> Shape:
    if not indices:
        raise ValueError("expected 1 or more indices")
    leading = common_shape(*indices, stretches=1)
    common_shape(leading, part[: len(leading)])
    return (*[None] * len(indices), *part[len(leading) :])


CAST = TensorDef("roi.cast", data=(0, 0))
"""Convert the element type, the layout or both. Floats become integers by truncation, and saturate."""

IOTA = TensorDef("roi.iota", arity=0, elements="integer", sized=True, shape=lambda options: (None,))
"""0, 1, 2 and so on."""

BROADCAST = TensorDef(
    "roi.broadcast", sized=True, shape=lambda options, x: tuple(None if size == 1 else size for size in x)
)
"""Repeat along the axes whose static size is 1. The rank stays."""

RESHAPE = TensorDef("roi.reshape", sized=True, shape=lambda options, x: None)
"""The same elements in row-major order."""

TRANSPOSE = TensorDef(
    "roi.transpose",
    (Axes("axes", permutation=True),),
    shape=lambda options, x: tuple([x[axis] for axis in options["axes"]]),
)
"""The result's axis k is the input's axis `axes[k]`."""

CONCATENATE = TensorDef("roi.concatenate", (Axis("axis"),), arity=None, shape=_free_along_axis)


class _Step(Integer):
    def violation(self, value: Any) -> str | None:
        return super().violation(value) if value else "other than 0"


_STRIDE = (Axis("axis"), _Step("step", -MAX_STEP, MAX_STEP))

SLICE = TensorDef("roi.slice", _STRIDE, indices=("start", "size"), shape=_free_along_axis)
"""Position k of the result is start + k*step of the input. `size` is the result's, on `axis`."""

UNSLICE = TensorDef("roi.unslice", _STRIDE, indices=("start", "size"), shape=_free_along_axis)
"""Zeros with the input written in: the transpose of `roi.slice`."""

TAKE = TensorDef("roi.take", arity=None, data=(0, 1), shape=_taken)
"""For inputs x, i, j, ...: NumPy's x[i, j, ...]. The indices broadcast, and one that is off x is an error."""

INDEX_ADD = TensorDef("roi.index_add", arity=None, elements="float", data=(0, 1), sized=True, shape=_added_to)
"""For inputs g, i, j, ...: zeros, with g added at [i, j, ...]. The transpose of `roi.take`."""
