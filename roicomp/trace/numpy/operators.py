"""Python's operators and conversions on a tracer."""

import builtins
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from roicomp.runtime.arrays import FLOATS, numpy_dtype
from roicomp.trace.numpy.aliasing import as_new, overwrite
from roicomp.trace.numpy.registry import unsupported
from roicomp.trace.primitives import arithmetic, movement, promotion
from roicomp.trace.scope import trace_error, trace_of
from roicomp.trace.sizes import Dim, shapes_agree, show
from roicomp.trace.tracing import Tensor
from roicomp_dialects.declarations import tensor_ops as ops

LIST_OPERATORS = (operator.add, operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def refusal(what: str, name: str) -> Callable[..., NoReturn]:
    def method(*_: Any) -> NoReturn:
        raise unsupported(what, name)

    return method


def _reader(value: Any) -> Callable[[], Any] | None:
    """A function that gives the value in this call, if it is a number that Python may read."""
    if type(value) in (int, float):
        return lambda: value
    return value.read if isinstance(value, (Tensor, Dim)) else None


def _refuse_lists(function: Callable[[Any, Any], Any], *operands: Any) -> None:
    """Python joins, repeats and compares whole lists, where a graph would work on their elements."""
    lists = all(type(x) is list or getattr(x, "is_list", False) for x in operands)
    repeats = function is operator.mul and any(isinstance(x, int | Dim) for x in operands)
    if repeats or (lists and function in LIST_OPERATORS):
        raise trace_error(
            "a list that holds numbers arrives as an array, so it cannot be joined, repeated or compared "
            "as a list. Pass an array, and join with np.concatenate"
        )


def _operators(
    function: Callable[[Any, Any], Any], record: Callable[..., Tensor], *op: Any
) -> tuple[Callable[..., Any], ...]:
    """The methods of one of Python's binary operators: its own, its reflection and its in-place form."""

    def apply(self: "Operators", a: Any, b: Any) -> Any:
        if self.is_list:
            _refuse_lists(function, a, b)
        y = as_new(record(trace_of(self), *op, a, b, native=True), self)
        if self.read and (left := _reader(a)) and (right := _reader(b)):
            y.read = lambda: function(left(), right())
        return y

    return (
        lambda self, other: apply(self, self, other),
        lambda self, other: apply(self, other, self),
        lambda self, other: self._assign(apply(self, self, other)),
    )


def _comparison(name: str) -> Callable[..., Any]:
    def method(self: "Operators", other: Any) -> Any:
        if self.is_list:
            _refuse_lists(getattr(operator, name), self, other)
        if self.read and (read := _reader(other)):
            return getattr(operator, name)(self.read(), read())
        if self.weak and (_reader(other) or getattr(other, "weak", False)):
            self._no_data()  # the result would be Python's bool, whose arithmetic differs from NumPy's
        return as_new(arithmetic.compare(trace_of(self), name, self, other, native=True), self)

    return method


def _conversion(convert: Any) -> Callable[..., Any]:
    return lambda self, *args, **named: convert(self.read(), *args, **named) if self.read else self._no_data()


class Operators(Tensor):
    """The base class of `Tracer`."""

    __slots__ = ()

    def _assign(self, y: Tensor) -> Any:
        """Finish an in-place operator whose result is `y`."""
        if self.is_scalar:
            return y
        if self.kind == "torch":
            fits = promotion.category(y.element) <= promotion.category(self.element)
        else:
            fits = self.element in FLOATS or np.can_cast(numpy_dtype(y.element), self.element, "same_kind")
        if not fits or not shapes_agree(self.shape, y.shape):
            given, held = (f"{x.element}{show(x.shape)}" for x in (y, self))
            raise trace_error(f"an in-place operator cannot put {given} into {held}")
        overwrite(self, movement.cast(trace_of(self), y, self.element))
        return self

    __add__, __radd__, __iadd__ = _operators(operator.add, arithmetic.elementwise, ops.ADD)
    __sub__, __rsub__, __isub__ = _operators(operator.sub, arithmetic.elementwise, ops.SUB)
    __mul__, __rmul__, __imul__ = _operators(operator.mul, arithmetic.elementwise, ops.MUL)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv, arithmetic.elementwise, ops.DIV)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(
        operator.floordiv, arithmetic.elementwise, ops.FLOOR_DIV
    )
    __mod__, __rmod__, __imod__ = _operators(operator.mod, arithmetic.elementwise, ops.MOD)
    __and__, __rand__, __iand__ = _operators(operator.and_, arithmetic.elementwise, ops.AND)
    __or__, __ror__, __ior__ = _operators(operator.or_, arithmetic.elementwise, ops.OR)
    __xor__, __rxor__, __ixor__ = _operators(operator.xor, arithmetic.elementwise, ops.XOR)
    __pow__, __rpow__, __ipow__ = _operators(operator.pow, arithmetic.power)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"))

    def __neg__(self) -> Any:
        return as_new(arithmetic.elementwise(trace_of(self), ops.NEG, self, native=True), self)

    def __invert__(self) -> Any:
        return as_new(arithmetic.invert(trace_of(self), self), self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pos__(self) -> Any:
        trace_of(self)
        return self if self.kind == "torch" else as_new(self, self)

    def __abs__(self) -> Any:
        return as_new(arithmetic.absolute(trace_of(self), self, native=True), self)

    def _no_data(self, *_: Any) -> NoReturn:
        trace_of(self)
        raise trace_error(
            "a traced value has no data, so Python cannot branch on it or convert it. Choose with np.where, "
            "or decide outside the function and pass an int or a bool. For np.array([a, b]) write "
            "np.stack([a, b]), for np.float32(x) or np.asarray(x, dtype) write x.astype(dtype), and for "
            "np.ascontiguousarray(x) write x.copy(). np.full needs like=x for a traced value, and a plain "
            "table takes traced indices as np.asarray(table, like=indices)[indices]"
        )

    def __format__(self, spec: str) -> str:
        if self.read:
            return format(self.read(), spec)
        return self._no_data() if spec else repr(self)

    def __hash__(self) -> int:
        """A set or a dict would silently fail to find a traced number, so hashing one is an error."""
        return self._no_data() if self.is_scalar else id(self)

    __bool__, __int__, __float__, __round__ = map(_conversion, (bool, int, float, builtins.round))
    __trunc__ = __int__
    __array__, __index__ = _conversion(np.array), _no_data
    __setitem__ = refusal("assignment to elements", "put")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = refusal("a shift", "left_shift")
    __matmul__ = __rmatmul__ = refusal("@", "matmul")
