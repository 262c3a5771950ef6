"""What a traced function gets for an array, with the part of NumPy that graphs can express."""

import builtins
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any, NoReturn

import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.runtime.arrays import FLOATS, numpy_dtype
from roicomp.trace import aliasing, arithmetic, indexing, movement, promotion, reductions
from roicomp.trace.aliasing import as_new
from roicomp.trace.numpy_functions import FUNCTIONS, INSTEAD
from roicomp.trace.scope import as_numpy, torch_operator, trace_error, trace_of
from roicomp.trace.sizes import Dim, Size, example, product, shapes_agree, show
from roicomp.trace.tracing import Tensor, Trace
from roicomp_dialects.declarations import tensor_ops as ops

_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
}
"""A NumPy scalar on the left of these operators leaves them to a PyTorch tensor on the right."""


@cache
def _takes(function: Any, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(FUNCTIONS[function]).bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _unsupported(what: str, name: str = "") -> Exception:
    """`name` is that of the function or the method."""
    remedy = INSTEAD.get(name, "call it outside the function, before it or on what it returns")
    return trace_error(f"{what} cannot be traced: {remedy}")


def _unsupported_options(what: str, keywords: Any, known: str) -> Exception:
    given = ", ".join(f"{name}=" for name in keywords) or "so many arguments"
    return trace_error(f"{what} cannot be traced with {given}: {known}")


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    """An array's own method takes more arguments than ours. Passing one is no `TypeError`."""

    @wraps(function)
    def method(*args: Any, **named: Any) -> Any:
        try:
            return function(*args, **named)
        except ArgumentTypeError as error:
            raise trace_error(str(error)) from None
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # from the body, not from the call
                raise
        _, *known = inspect.signature(function).parameters
        unknown = [name for name in named if name not in known]
        raise _unsupported_options(f".{function.__name__}", unknown, f"it takes {', '.join(known) or 'none'}")

    return method


def _refuse(what: str, name: str) -> Callable[..., NoReturn]:
    def method(*_: Any) -> NoReturn:
        raise _unsupported(what, name)

    return method


def _reader(value: Any) -> Callable[[], Any] | None:
    """For a number that Python may read."""
    if type(value) in (int, float):
        return lambda: value
    return value.read if isinstance(value, (Tensor, Dim)) else None


def _operators(function: Callable[[Any, Any], Any], record: Callable[..., Tensor], *op: Any) -> Any:
    """The methods of one of Python's binary operators: its own, its reflection and its in-place form."""

    def apply(self: "Tracer", a: Any, b: Any) -> Any:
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
    def method(self: "Tracer", other: Any) -> Any:
        if self.read and (read := _reader(other)):
            return getattr(operator, name)(self.read(), read())
        if self.weak and (_reader(other) or getattr(other, "weak", False)):
            self._no_data()  # Python's bool has arithmetic of its own
        return as_new(arithmetic.compare(trace_of(self), name, self, other, native=True), self)

    return method


def _conversion(convert: Any) -> Callable[..., Any]:
    return lambda self, *args, **named: convert(self.read(), *args, **named) if self.read else self._no_data()


def _reduction(function: Callable[..., Tensor], name: str) -> Callable[..., Any]:
    def method(self: "Tracer", axis: Any = None, *, keepdims: bool = False) -> Any:
        if self.kind == "torch" and name in ("max", "min") and not isinstance(axis, tuple | list | None):
            raise trace_error(f"PyTorch's {name}(dim) gives two results; use a{name}(dim) and arg{name}(dim)")
        return self._reduce(function, axis, keepdims)

    method.__name__ = name
    return _method(method)


class Tracer(Tensor):
    """Has a shape and a type but no data. A size in `.shape` is an int, or a `Dim` if it is dynamic."""

    __slots__ = ()
    shape: Any = property(vars(Tensor)["shape"].__get__, _refuse("assignment to .shape", "shape"))

    def _tensor(self) -> Tensor:
        return trace_of(self).tensor(self)

    def _array(self) -> Tensor:
        return movement.as_typed(trace_of(self), self)

    def _view(self, y: Tensor, key: tuple[Any, ...] = ()) -> Any:
        if self.weak or self.kind == "scalar":  # these cannot change, so NumPy copies them
            return y if y is self else as_new(y, self)
        return aliasing.as_view(y, self, key)

    def _assign(self, y: Tensor) -> Any:
        """Finish an in-place operator whose result is `y`."""
        if self.weak or self.kind == "scalar":
            return y
        if self.kind == "torch":
            fits = promotion.category(y.element) <= promotion.category(self.element)
        else:
            fits = self.element in FLOATS or np.can_cast(numpy_dtype(y.element), self.element, "same_kind")
        if not fits or not shapes_agree(self.shape, y.shape):
            given, held = (f"{x.element}{show(x.shape)}" for x in (y, self))
            raise trace_error(f"an in-place operator cannot put {given} into {held}")
        aliasing.overwrite(self, movement.cast(trace_of(self), y, self.element))
        return self

    def __repr__(self) -> str:
        return f"Tracer({self.element}{list(self.shape)})"

    @property
    def dtype(self) -> Any:
        return (
            getattr(sys.modules["torch"], self.element) if self.kind == "torch" else numpy_dtype(self.element)
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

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

    sum, mean = _reduction(reductions.total, "sum"), _reduction(reductions.mean, "mean")
    max, min = _reduction(reductions.largest, "max"), _reduction(reductions.smallest, "min")
    argmax, argmin = _reduction(reductions.argmax, "argmax"), _reduction(reductions.argmin, "argmin")
    any, all = _reduction(reductions.any_true, "any"), _reduction(reductions.all_true, "all")

    def _reduce(self, function: Callable[..., Tensor], axis: Any, keepdims: Any) -> Any:
        is_logic = function in (reductions.any_true, reductions.all_true)
        if self.kind == "torch" and isinstance(axis, tuple | list) and not axis and not is_logic:
            axis = None  # PyTorch takes no axes to mean all
        if not self.shape and type(axis) is int and axis in (0, -1):
            axis = None  # both libraries allow these for a scalar
        y = as_new(function(trace_of(self), self._array(), axis, keepdims), self)
        return y.astype("uint8") if is_logic and (self.kind, self.element) == ("torch", "uint8") else y

    @_method
    def amax(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self._reduce(reductions.largest, dim, keepdim)

    @_method
    def amin(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self._reduce(reductions.smallest, dim, keepdim)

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

    @_method
    def round(self, decimals: int = 0) -> Any:
        return np.round(self, decimals)

    @_method
    def clip(self, min: Any = None, max: Any = None) -> Any:
        return as_new(arithmetic.clip(trace_of(self), self, min, max, native=True), self)

    @_method
    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        """Floats become integers by truncation, and saturate."""
        trace, x, element = trace_of(self), self._array(), promotion.element_named(dtype)
        if element == x.element and not copy:
            return x
        y = movement.copied(trace, x, element) if element == x.element else movement.cast(trace, x, element)
        y.kind = "scalar" if self.weak else self.kind
        return y

    @_method
    def copy(self) -> Any:
        return self if self.weak else self.astype(self.element)

    clone = __copy__ = copy

    def __deepcopy__(self, _: Any) -> Any:
        return self.copy()

    @_method
    def reshape(self, *shape: Any) -> Any:
        """Whether this is a view depends on strides, so it counts as one."""
        return self._view(
            movement.reshape(trace_of(self), self._tensor(), shape[0] if len(shape) == 1 else shape)
        )

    @_method
    def ravel(self) -> Any:
        return self.reshape(-1)

    @_method
    def flatten(self, *given: Any, start_dim: Any = 0, end_dim: Any = -1) -> Any:
        if self.kind != "torch" or not self.shape:
            if given not in ((), ("C",)):
                raise _unsupported_options(".flatten", ["order"], "transpose the array first")
            return self.reshape(-1) if self.kind == "torch" else self.reshape(-1).copy()
        first, last = (movement.axis_of(self, k) for k in (*given, *(start_dim, end_dim)[len(given) :]))
        return self.reshape(
            *self.shape[:first], product(self.shape[first : last + 1]), *self.shape[last + 1 :]
        )

    @_method
    def squeeze(self, axis: Any = None) -> Any:
        given = range(self.ndim) if axis is None else movement.listed(axis)
        trace, x = trace_of(self), self._tensor()
        axes = [movement.axis_of(x, one) for one in (given if self.shape else ())]
        if axis is None or self.kind == "torch":  # these leave a longer axis as it is
            axes = [one for one in axes if self.shape[one] == 1]
        for one in axes:
            if example(self.shape[one]) not in (1, None):
                raise ArgumentError(f"cannot squeeze axis {one} of {show(self.shape)}, whose size is not 1")
            x = movement.pinned(trace, x, one, "squeeze", 1)
        return self._view(
            movement.reshaped(trace, x, tuple(n for k, n in enumerate(x.shape) if k not in axes))
        )

    @_method
    def swapaxes(self, axis1: Any, axis2: Any) -> Any:
        a, b = (movement.axis_of(self, axis) if self.shape else 0 for axis in (axis1, axis2))
        return self.transpose([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    @_method
    def transpose(self, *axes: Any) -> Any:
        if self.kind == "torch" and len(axes) == 2 and self.shape:
            return self.swapaxes(*axes)
        order = axes[0] if len(axes) == 1 else axes or None
        return self._view(movement.transpose(trace_of(self), self._tensor(), order))

    @_method
    def permute(self, *dims: Any) -> Any:
        return self.transpose(dims[0] if len(dims) == 1 else dims)

    @_method
    def take(self, indices: Any, axis: Any = None) -> Any:
        return as_new(np.take(self, indices, axis), self)

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        y = indexing.index(trace_of(self), self._tensor(), key)
        arrays = [item for item in key if not indexing.is_basic(item)]
        if self.kind == "torch":  # it takes a tensor with no axes as an int
            return as_new(y, self) if any(map(np.ndim, arrays)) else self._view(y, key)
        if not y.shape and not any(item is ... for item in key):
            return as_new(y, self)
        if self.kind != "scalar" and all([getattr(item, "kind", None) == "scalar" for item in arrays]):
            return self._view(y, key)
        y = as_new(y, self)
        y.kind = "array"
        return y

    def __len__(self) -> int:
        if not self.shape:
            raise trace_error("a tensor with no axes has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter([self[row] for row in range(len(self))])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        trace_of(self)
        name = ufunc.__name__
        what = f"np.{name}" if getattr(np, name, None) is ufunc else name
        if method != "__call__":
            raise _unsupported(f"{what}.{method}", method)
        if ufunc not in FUNCTIONS:
            raise _unsupported(what, name)
        if options:
            raise _unsupported_options(what, options, "assign its result, as in `y = y + x` for `y += x`")
        if self.kind == "torch" and ufunc in _REFLECTED and isinstance(inputs[0], np.generic):
            return getattr(self, _REFLECTED[ufunc])(inputs[0])
        y = FUNCTIONS[ufunc](*inputs)
        return y if type(y) is tuple or self.kind != "torch" else as_new(y, self)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        trace_of(self)
        if function in FUNCTIONS and _takes(function, len(args), tuple(kwargs)):
            return as_numpy(FUNCTIONS[function], *args, **kwargs)
        what = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        if function not in FUNCTIONS:
            raise _unsupported(what, function.__name__)
        known = inspect.signature(FUNCTIONS[function]).parameters
        raise _unsupported_options(what, kwargs.keys() - known.keys(), f"it takes {', '.join(known)}")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch_operator(function, args, kwargs)

    def _other_attribute(self, name: str) -> Any:
        plain = sys.modules["torch"].Tensor if self.kind == "torch" else float if self.weak else np.ndarray
        if not (hasattr(plain, name) or hasattr(np.ndarray, name)):
            raise AttributeError(f"a traced tensor has no attribute {name!r}")
        if self.kind != "torch" and getattr(np, name, None) in FUNCTIONS:
            return partial(getattr(np, name), self)
        raise _unsupported(f".{name}", name)

    def _no_data(self, *_: Any) -> NoReturn:
        trace_of(self)
        raise trace_error(
            "a traced value has no data, so Python cannot branch on it or convert it. Choose with np.where, "
            "or decide outside the function and pass an int or a bool. For np.array([a, b]) write "
            "np.stack([a, b]), for np.float32(x) or np.asarray(x, dtype) write x.astype(dtype), and for "
            "np.ascontiguousarray(x) write x.copy(). np.full needs like=x for a traced value, and a plain "
            "table takes traced indices as np.asarray(table, like=indices)[indices]"
        )

    def __hash__(self) -> int:
        """A number is no key, since a set or a dict would quietly find no equal one."""
        return self._no_data() if self.weak or self.kind == "scalar" else id(self)

    __bool__, __int__, __float__, __round__ = map(_conversion, (bool, int, float, builtins.round))
    __array__, __index__ = _conversion(np.array), _no_data
    __setitem__ = _refuse("assignment to elements", "put")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refuse("a shift", "left_shift")
    __matmul__ = __rmatmul__ = _refuse("@", "matmul")


@cache
def _add_attributes_of(plain: type) -> None:
    """As properties, since a `__getattr__` would slow down the reading of every attribute."""
    for name in dir(plain):
        if not name.startswith("_") and not hasattr(Tracer, name):
            setattr(Tracer, name, property(partial(Tracer._other_attribute, name=name)))


_add_attributes_of(np.ndarray)
_add_attributes_of(float)


def new_trace() -> Trace:
    if tensor_type := getattr(sys.modules.get("torch"), "Tensor", None):
        _add_attributes_of(tensor_type)
    return Trace(Tracer)
