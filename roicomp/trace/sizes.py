"""Sizes that are known only at run time, so that one kernel serves every image and box count."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from numbers import Integral, Real
from typing import Any

import numpy as np

from roicomp.graph.graph import SizeKey
from roicomp.trace.scope import ACTIVE, torch_operator, trace_error, trace_of
from roicomp_dialects.declarations.sizes import SIZE_OPS


def _operators(exact: Callable[[Any, Any], Any] | None, real: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method and its reflection. They apply `exact` to two sizes, and else trace `real`."""

    def apply(self: "Dim", other: Any, order: int) -> Any:
        if exact and type(other) is int and not self.element:
            return exact(*(self, other)[::order])
        if exact and isinstance(other, (Dim, Integral)):
            return _typed(exact(*(self, as_size(other))[::order]), self, other)
        trace = trace_of(self)
        if isinstance(other, (list, tuple, str, np.ndarray, np.generic)):
            return NotImplemented  # Python repeats a sequence, and NumPy comes back to __array_ufunc__
        if not isinstance(other, (int, float, Dim)):
            return getattr(trace.tensor(other), f"__{'r' * (order == 1)}{real.__name__}__")(self)
        number = trace.tensor(self)
        number.weak, number.kind = not self.element, "scalar"
        number.read = None if self.element else self.read
        return real(*(number, other)[::order])

    return (lambda self, other: apply(self, other, 1)), (lambda self, other: apply(self, other, -1))


def _on_value(function: Any) -> Callable[..., Any]:
    """A method that reads the size, and applies the function to that."""
    return lambda self, *others: function(self.read(), *others)


def _on_values(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The same for an operator that sizes lack, and its reflection."""
    return _on_value(function), _on_value(lambda value, other: function(other, value))


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "Dim", other: Any) -> Any:
        if other is self:
            return compare(0, 0)
        return compare(self.read(), other) if isinstance(other, (Dim, Real)) else NotImplemented

    return method


def _typed(size: "Size", *operands: Any) -> Any:
    """The size as a NumPy integer if an operand is one. Unlike an int, that affects the type of a result."""
    dtypes = [
        dtype
        for x in operands
        if (dtype := getattr(x, "element" if type(x) is Dim else "dtype", None)) is not None
    ]
    if not dtypes:
        return size
    dtype = np.result_type(*dtypes)
    if static(size) is not None:
        return dtype.type(static(size))
    copy: Any = combine("max", size, size)  # a new Dim with the same value
    copy.element = dtype.name
    return copy


def combine(operation: str, a: "Size", b: "Size") -> "Size":
    """Apply one of `SIZE_OPS`: at once if the result is static, and otherwise as a row of the trace."""
    _, fold, identity, commutes = SIZE_OPS[operation]
    x: Any
    y: Any
    x, y = getattr(a, "key", a), getattr(b, "key", b)  # ints if they are static
    if isinstance(x, int):
        if isinstance(y, int):
            return fold(x, y)
        if identity is not None and commutes:
            a, b, y = b, a, x
    if y == identity:
        return a
    if y == 0 and operation == "mul":
        return 0
    for size in (a, b):
        if type(size) is Dim:
            trace = trace_of(size)
    x, y = getattr(a, "example", a), getattr(b, "example", b)
    size = Dim(trace.owner, (len(trace.sizes),), None if x is None or y is None else fold(x, y))
    trace.sizes.append((size, operation, a, b))
    return size


def minus_one_if_negative(size: "Size") -> "Size":
    """-1 or 0. Arithmetic on sizes has no select, so a product with this serves as one."""
    return combine("max", combine("min", size, 0), -1)


def _floor_divide(a: "Size", b: "Size") -> "Size":
    divisor = example(b)
    if divisor is not None and divisor <= 0:
        return int(a) // int(b)
    return combine("div", a + (b - 1) * minus_one_if_negative(a), b)


def _is_size(value: Any) -> bool:
    return isinstance(value[()] if isinstance(value, np.ndarray) else value, (Dim, Integral))


_SIZE_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.minimum: partial(combine, "min"),
    np.maximum: partial(combine, "max"),
}


class Dim:
    """A size that the kernel reads at each call. It has + - * // %, and is a number in other arithmetic.

    Attributes:
        example: its value in the call being traced, or None for a Spec's None. Python may read it, as `range`
            and `np.zeros` do. Every call is traced, so what Python makes of the value is never stale.
        key: its name in the graph. It becomes an int once an op pins the size.
        element: its type if it stands for a NumPy integer, or None for a Python int.
    """

    __slots__ = ("element", "example", "key", "owner")

    def __init__(self, owner: object, key: SizeKey, example: int | None):
        self.owner, self.key, self.example = owner, key, example
        self.element: str | None = None

    def __repr__(self) -> str:
        return "?" if self.example is None else f"?{self.example}"

    __add__, __radd__ = _operators(partial(combine, "add"), operator.add)
    __sub__, __rsub__ = _operators(partial(combine, "sub"), operator.sub)
    __mul__, __rmul__ = _operators(partial(combine, "mul"), operator.mul)
    __floordiv__, __rfloordiv__ = _operators(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _operators(lambda a, b: a - _floor_divide(a, b) * b, operator.mod)
    __truediv__, __rtruediv__ = _operators(None, operator.truediv)
    _real_power, _real_exponent = _operators(None, operator.pow)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is int and 0 <= exponent < 64:
            return product([self] * exponent)
        return self.read() ** exponent if isinstance(exponent, (int, Dim)) else self._real_power(exponent)

    def __rpow__(self, base: Any) -> Any:
        return base ** self.read() if isinstance(base, int) else self._real_exponent(base)

    def __pos__(self) -> "Size":
        return self

    def __abs__(self) -> "Size":
        return _typed(combine("max", self, -self), self)

    def __neg__(self) -> "Size":
        return 0 - self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        trace = trace_of(self)
        if method == "__call__" and not options and all(map(_is_size, inputs)):
            sizes = [x[()] if isinstance(x, np.ndarray) else x for x in inputs]
            typed = any(isinstance(x, np.generic) or getattr(x, "element", None) for x in sizes)
            if ufunc in _SIZE_UFUNCS:
                return _typed(_SIZE_UFUNCS[ufunc](*map(as_size, sizes)), *(sizes if typed else [np.int64(0)]))
            if not typed:
                inputs = tuple(trace.full(x, (), "int64") if x is self else x for x in inputs)
        tracer: Any = trace.tensor(self)
        return tracer.__array_ufunc__(ufunc, method, *inputs, **options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch_operator(function, args, kwargs)

    def read(self) -> Any:
        """The value in this call."""
        if self.example is None:
            raise trace_error(
                "this size is not known while tracing, so Python cannot read or compare it. Use it in "
                "arithmetic, a slice or a reshape, give NumPy's constructors like=x, or put it in the Spec"
            )
        if (trace := ACTIVE.get()) and trace.owner is self.owner:
            trace.sizes_read.append(self)
        return np.dtype(self.element).type(self.example) if self.element else self.example

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.read(), dtype)

    def __call__(self, *_: Any) -> None:
        raise trace_error("PyTorch's size(dim) cannot be traced; use shape[dim]")

    __index__ = __int__ = __trunc__ = _on_value(int)
    bit_length = _on_value(int.bit_length)
    __float__, __bool__ = _on_value(float), _on_value(bool)
    __hash__, __round__ = _on_value(hash), _on_value(round)
    __str__, __format__, __invert__ = map(_on_value, (str, format, operator.invert))
    __divmod__, __rdivmod__ = _on_values(divmod)
    __lshift__, __rlshift__ = _on_values(operator.lshift)
    __rshift__, __rrshift__ = _on_values(operator.rshift)
    __and__, __rand__ = _on_values(operator.and_)
    __or__, __ror__ = _on_values(operator.or_)
    __xor__, __rxor__ = _on_values(operator.xor)
    __eq__, __ne__, __lt__ = map(_comparison, (operator.eq, operator.ne, operator.lt))
    __le__, __gt__, __ge__ = map(_comparison, (operator.le, operator.gt, operator.ge))


Size = int | Dim
Shape = tuple[Size, ...]


def as_size(value: Any) -> Size:
    if isinstance(value, Dim):
        trace_of(value)
        return value
    return operator.index(value)


def example(size: Size) -> int | None:
    return size.example if isinstance(size, Dim) else size


def examples(shape: Iterable[Size]) -> list[Any]:
    return [size.example if isinstance(size, Dim) else size for size in shape]


def static(size: Size) -> int | None:
    """The size if the kernel is compiled for it, and otherwise None."""
    key = size if isinstance(size, int) else size.key
    return key if isinstance(key, int) else None


def product(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)


def pin(size: Size, value: int) -> bool:
    """Make an argument's size static, in the ops already traced too. Return False for a computed size."""
    if isinstance(size, Dim) and isinstance(size.key, tuple):
        if len(size.key) == 1:
            return False
        size.key = size.example = value
    return True


def agree(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in this call. If one is static, this pins the other."""
    if a is b:
        return True
    x, y = example(a), example(b)
    if x != y and x is not None and y is not None:
        return False
    for known, other in ((static(a), b), (static(b), a)):
        if known is not None:
            pin(other, known)
    return True


def shapes_agree(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(agree, a, b))


def show(shape: Iterable[Size]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in examples(shape)) + "]"
