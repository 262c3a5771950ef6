"""Tracing elementwise ops, with NumPy's broadcasting and types."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from roicomp.runtime.arrays import FLOATS
from roicomp.trace.primitives import promotion
from roicomp.trace.primitives.movement import as_tensor, as_typed, broadcast, cast, copied, typed_integer
from roicomp.trace.scope import trace_error, with_trace_errors
from roicomp.trace.sizes import Dim, Shape, example, pin, static
from roicomp.trace.tracing import Tensor, Trace, is_number
from roicomp_dialects.declarations import tensor_ops as ops
from roicomp_dialects.declarations.tensor import ElementwiseDef

MAX_POWER = 64
"""Up to this, a constant whole exponent becomes multiplications."""

_HALVES = ("float16", "bfloat16")
_COMPARISONS = {
    "gt": ("gt", 1, 1),
    "ge": ("ge", 1, 1),
    "eq": ("eq", 1, 1),
    "lt": ("gt", -1, 1),
    "le": ("ge", -1, 1),
    "ne": ("eq", 1, -1),
}
"""Each as a select: its predicate, and steps that reverse its two operands or its two outcomes if -1."""


def as_operand(trace: Trace, value: Any) -> Any:
    """A Python number stays one, so that it can take the other operand's type. All else becomes a tensor."""
    if (
        type(value) is float
        or type(value) is int
        or (isinstance(value, Tensor) and value.owner is trace.owner)
    ):
        return value
    if isinstance(value, (np.integer, np.bool_)) or (type(value) is Dim and value.element):
        return typed_integer(trace, value)
    if is_number(value):
        return value
    x = with_trace_errors(as_tensor, trace, value)
    if x is not value:
        # The 1s of a closed-over [1, C, 1, 1] are meant to broadcast, even if this call has just one box.
        for size in x.shape:
            if example(size) == 1:
                pin(size, 1)
    return x


def _promote(operands: Sequence[Any], native: bool) -> tuple[str, bool]:
    """The operands' common type, and whether PyTorch's rules chose it."""
    if native and promotion.are_torch(operands):
        return promotion.torch_element(operands), True
    return promotion.numpy_element(operands), False


@cache
def _loop_element(ufunc: str, element: str) -> str | None:
    """The type in which NumPy applies a ufunc to integers or bools, if it does."""
    function = getattr(np, ufunc)
    try:
        return function.resolve_dtypes((np.dtype(element),) * function.nin + (None,))[0].name
    except TypeError:
        return None


def _result_element(op: ElementwiseDef, element: str, by_torch: bool) -> str:
    """For operands whose common type is `element`."""
    found: str | None = element
    if element in FLOATS:
        found = None if op.elements == "integer" else element
    elif by_torch and op.elements == "float":
        found = promotion.torch_float()
    elif op.ufunc:
        found = _loop_element(op.ufunc, element)
    if found is None:
        raise trace_error(f"np.{op.ufunc} does not take {element}; convert it with astype first")
    return found


def fits(number: Any, element: str) -> bool:
    """Whether an integer type holds the number."""
    if element == "bool" or (value := example(number)) is None:
        return True
    limits = promotion.limits_of(element)
    return limits[0] <= value <= limits[1]


def _repeats_sequence(a: Any, b: Any) -> bool:
    x, other = (a, b) if isinstance(b, (list, tuple)) else (b, a)
    return isinstance(other, (list, tuple)) and not x.shape and x.element not in FLOATS


def elementwise(trace: Trace, op: ElementwiseDef, *values: Any, native: bool = False) -> Tensor:
    """Apply the op to tensors, arrays and numbers.

    `native` is true for Python's operators and an array's methods. Unlike NumPy's functions, those follow
    PyTorch's rules on its tensors, and give a Python float for Python floats.
    """
    operands = [as_operand(trace, value) for value in values]
    if native and op is ops.MUL and _repeats_sequence(*values):
        raise trace_error("a list or tuple times an integer scalar repeats it; make it an array first")
    common, by_torch = _promote(operands, native and trace.on_torch)
    element = computed = _result_element(op, common, by_torch)
    if element == "bool" and op is ops.ADD:
        op = ops.MAXIMUM
    scales_half = by_torch and element in _HALVES and op in (ops.MUL, ops.DIV, ops.FLOOR_DIV)
    if scales_half and not all([isinstance(x, Tensor) and x.shape for x in operands]):
        computed = "float32"  # PyTorch does not round a scalar factor to 16 bits
    y = _emit(trace, op, operands, [computed] * len(operands))
    y.weak = native and not y.shape and all([x.weak for x in operands if isinstance(x, Tensor)])
    return y if computed is element else cast(trace, y, element)


def _stretches(x: Tensor, shape: Shape) -> bool:
    return any(static(size) == 1 and static(whole) != 1 for size, whole in zip(x.shape, shape))


def _emit(
    trace: Trace, op: ElementwiseDef, operands: Sequence[Any], elements: Sequence[str], attributes: Any = ()
) -> Tensor:
    """Convert each operand to its element type, and broadcast them. The result has the type of the last."""
    arrays = {}
    for k, x in enumerate(operands):
        if isinstance(x, Tensor) and x.number is None:
            arrays[k] = cast(trace, x, elements[k])
    tensors, shape = broadcast(trace, list(arrays.values()))
    layout, inputs = "contiguous", []
    for k, x in enumerate(operands):
        if k in arrays:
            x = tensors.pop(0)
            if x.layout == "channels_last" and not _stretches(x, shape):
                layout = x.layout
        elif elements[k] in FLOATS or fits(x, elements[k]):
            x = trace.full(x, (1,) * len(shape), elements[k])
        else:
            raise trace_error(
                f"{example(x)} does not fit in {elements[k]}; widen the array with astype first"
            )
        inputs.append(x)
    return trace.emit_many(op.name, ((shape, elements[-1], layout),), attributes, (), {op.group: inputs})[0]


def _select(
    trace: Trace, predicate: str, pair: Sequence[Any], compared: str, choices: Sequence[Any], element: str
) -> Tensor:
    """The first choice where the predicate holds for the pair, which is compared in the type `compared`."""
    elements = (compared, compared, element, element)
    return _emit(trace, ops.SELECT, (*pair, *choices), elements, (("predicate", predicate),))


def compare(trace: Trace, name: str, a: Any, b: Any, native: bool = False) -> Tensor:
    """`name` is that of the function in `operator`."""
    operands = [as_operand(trace, a), as_operand(trace, b)]
    element, by_torch = _promote(operands, native and trace.on_torch)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if element in FLOATS and len(tensors) == 2 and not any([x.element in FLOATS for x in tensors]):
        raise trace_error("uint64 cannot be compared with a signed type; convert one with astype first")
    beyond = (isinstance(x, Dim) or (type(x) is int and not fits(x, element)) for x in operands)
    if element not in (*FLOATS, "uint64") and not by_torch and any(beyond):
        element = "int64"  # NumPy compares any int exactly
    predicate, order, outcomes = _COMPARISONS[name]
    return _select(trace, predicate, operands[::order], element, (1, 0)[::outcomes], "bool")


def where(trace: Trace, condition: Any, x: Any, y: Any) -> Tensor:
    test, *values = (as_operand(trace, value) for value in (condition, x, y))
    if all([type(value) in (bool, int, Dim) for value in values]):
        element = "bool" if {*map(type, values)} == {bool} else "int64"
    else:
        element = promotion.numpy_element(values)
    compared = test.element if isinstance(test, Tensor) else "float64"
    return _select(trace, "eq", (test, 0), compared, values[::-1], element)


def invert(trace: Trace, x: Tensor) -> Tensor:
    """`~x`. On integers it is a subtraction, because TorchScript cannot export their xor to ONNX."""
    if x.element == "bool":
        return elementwise(trace, ops.XOR, x, True)
    ones = promotion.limits_of(x.element)[1] if x.element[0] == "u" else -1
    return elementwise(trace, ops.SUB, ones, x)


def absolute(trace: Trace, x: Tensor, native: bool = False) -> Tensor:
    if x.element == "bool" or x.element.startswith("uint"):
        return x
    y = elementwise(trace, ops.MAXIMUM, x, elementwise(trace, ops.SUB, 0, x, native=native), native=native)
    return elementwise(trace, ops.ADD, y, 0, native=native)  # the sum turns -0 into 0


def power(trace: Trace, base: Any, exponent: Any, native: bool = False) -> Tensor:
    operands = [as_operand(trace, base), as_operand(trace, exponent)]
    element, _ = _promote(operands, native)
    is_array = not isinstance(exponent, Tensor) and getattr(exponent, "shape", None) == ()
    number = exponent.item() if is_array else exponent
    is_simple = isinstance(number, int | float) and abs(number) <= MAX_POWER
    is_simple = is_simple and (number % 1 == 0 or abs(number) == 0.5)
    if element in FLOATS and not is_simple:
        return elementwise(trace, ops.POW, *operands, native=native)
    x = as_tensor(trace, base)
    if x.element == "bool" or (element not in FLOATS and not (is_simple and number >= 0)):
        raise trace_error(
            f"only floats have powers, other than integers to a constant from 0 to {MAX_POWER}; "
            "convert the base to a float type first"
        )
    wide = cast(trace, x, "float32" if element in _HALVES else element)  # so that it is rounded once
    y = cast(trace, _power(trace, wide, number), element)
    if y is not x:
        y.weak = native and x.weak and not is_array
    elif x.weak and (is_array or not native):
        y = copied(trace, x, element)
    return y


def _power(trace: Trace, x: Tensor, exponent: float) -> Tensor:
    if exponent < 0:
        return elementwise(trace, ops.DIV, 1.0, _power(trace, x, -exponent))
    if exponent == 0.5:
        return elementwise(trace, ops.SQRT, x)
    if exponent == 0:
        return trace.full(1, x.shape, x.element)
    if exponent == 1:
        return x
    half = _power(trace, x, exponent // 2)
    square = elementwise(trace, ops.MUL, half, half)
    return elementwise(trace, ops.MUL, square, x) if exponent % 2 else square


def clip(trace: Trace, value: Any, low: Any, high: Any, native: bool = False) -> Tensor:
    x = as_typed(trace, value)
    if promotion.category(x.element) == promotion.INTEGER:  # NumPy drops a bound that the type cannot pass
        least, most = promotion.limits_of(x.element)
        low = None if type(low) is int and low <= least else low
        high = None if type(high) is int and high >= most else high
    bounds = {
        op: as_operand(trace, b) for op, b in ((ops.MAXIMUM, low), (ops.MINIMUM, high)) if b is not None
    }
    element, _ = _promote([x, *bounds.values()], native)
    x = cast(trace, x, element)
    for op, bound in bounds.items():
        x = _emit(trace, op, (x, bound), (element, element))
    return x
