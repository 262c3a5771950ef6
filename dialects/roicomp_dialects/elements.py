"""The element types of arrays, at every stage."""

from xdsl.dialects.builtin import IntegerType, Signedness, bf16, f16, f32, f64, i1
from xdsl.ir import Attribute

ELEMENT_TYPES: dict[str, Attribute] = {
    "float16": f16,
    "bfloat16": bf16,
    "float32": f32,
    "float64": f64,
    **{f"int{bits}": IntegerType(bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": IntegerType(bits, Signedness.UNSIGNED) for bits in (8, 16, 32, 64)},
}
"""Element types by their NumPy names."""

DTYPE_NAMES = {element: name for name, element in ELEMENT_TYPES.items()}
FLOATS = (f16, bf16, f32, f64)
UINT8 = ELEMENT_TYPES["uint8"]


def is_unsigned(type: Attribute) -> bool:
    """A condition counts as unsigned, since it widens to 0 or 1."""
    return isinstance(type, IntegerType) and (type == i1 or type.signedness.data == Signedness.UNSIGNED)
