"""The tensors that `roi` ops work on, and the checks that their verifiers share."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import DYNAMIC_INDEX, NoneAttr, StringAttr, TensorType
from xdsl.ir import Attribute, SSAValue

from roicomp_dialects.elements import DTYPE_NAMES, ELEMENT_TYPES
from roicomp_dialects.limits import MAX_RANK
from roicomp_dialects.syntax import Shape, check, element_of, from_attribute, shape_of

DENSE_LAYOUTS = ("contiguous", "channels_last")
LAYOUTS = (*DENSE_LAYOUTS, "strided_rows", "strided_channels", "strided")
"""A tensor's encoding; none means contiguous. Only arguments may be strided: `strided_rows` has unit stride
along the last axis, `strided_channels` along axis 1, and `strided` promises nothing."""

MAX_STATIC_ELEMENTS = 2**40


def tensor_type(element: Attribute, shape: Shape, layout: str = "contiguous") -> TensorType[Any]:
    sizes = [DYNAMIC_INDEX if size is None else size for size in shape]
    return TensorType(element, sizes, NoneAttr() if layout == "contiguous" else StringAttr(layout))


def layout_of(tensor: SSAValue[Any]) -> str:
    encoding = tensor.type.encoding
    return "contiguous" if isinstance(encoding, NoneAttr) else from_attribute(encoding)


def dense_order(layout: str, rank: int) -> Sequence[int]:
    """The axes of a dense layout as they lie in memory, outermost first."""
    return (0, 2, 3, 1) if layout == "channels_last" else range(rank)


def memory_order(tensor: SSAValue[Any]) -> Sequence[int]:
    return dense_order(layout_of(tensor), len(shape_of(tensor)))


def unit_stride_axis(layout: str, rank: int) -> int | None:
    return None if layout == "strided" else 1 if "channels" in layout else rank - 1


def check_tensor(tensor: SSAValue[Any], layouts: Sequence[str] = LAYOUTS) -> None:
    shape, layout = shape_of(tensor), layout_of(tensor)
    check(element_of(tensor) in DTYPE_NAMES, f"{tensor.type} must hold one of {', '.join(ELEMENT_TYPES)}")
    check(len(shape) <= MAX_RANK, f"{tensor.type} has more than {MAX_RANK} axes")
    check(layout in layouts, f"the layout of {tensor.type} must be one of {', '.join(layouts)}")
    check("channels" not in layout or len(shape) == 4, f"layout {layout} needs 4 axes")
    check(all(size is None or size >= 0 for size in shape), f"{tensor.type} has a negative size")
    elements = math.prod(size or 1 for size in shape)
    check(elements <= MAX_STATIC_ELEMENTS, f"{tensor.type} has more than 2^40 elements")


def check_shape(tensor: SSAValue[Any], expected: Shape, role: str) -> None:
    """Static sizes must agree now. The compiled kernel checks the dynamic ones."""
    shape = shape_of(tensor)
    fits = len(shape) == len(expected) and all(a == b or None in (a, b) for a, b in zip(shape, expected))
    wanted = ", ".join("?" if size is None else str(size) for size in expected)
    check(fits, f"{role} must have shape [{wanted}], got {tensor.type}")


def check_type(tensor: SSAValue, shape: Shape, elements: set[Attribute], role: str) -> None:
    check_shape(tensor, shape, role)
    wanted = " or ".join(sorted(map(str, elements)))
    check(element_of(tensor) in elements, f"{role} must hold {wanted}, got {tensor.type}")
