"""What a traced function gets for an array, with the part of NumPy that graphs can express."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn

import numpy as np

from roicomp.runtime.arrays import FLOATS, Spec, numpy_dtype
from roicomp.trace import aliasing, arithmetic, movement, promotion
from roicomp.trace.scope import torch_operator, trace_error, trace_of
from roicomp.trace.sizes import Size, product, shapes_agree, show
from roicomp.trace.tracing import Tensor, Trace

SUPPORTED = (
    "Graphs have + - * / **, abs, clip, relu, sigmoid, exp, sqrt, minimum, maximum, astype, sum, mean, max, "
    "copy, reshape, transpose, concatenate, stack and basic indexing"
)

_UFUNC_OPS = {
    "add": "roi.add",
    "subtract": "roi.sub",
    "multiply": "roi.mul",
    "divide": "roi.div",
    "negative": "roi.neg",
    "minimum": "roi.minimum",
    "maximum": "roi.maximum",
}
_OPERATOR_UFUNCS = ("add", "subtract", "multiply", "divide")
_OTHER_UFUNCS: dict[str, Callable[..., Any]] = {
    "power": arithmetic.power,
    "square": lambda trace, x: arithmetic.power(trace, x, 2),
    "absolute": lambda trace, x: arithmetic.absolute(trace, x._array()),
    "exp": lambda trace, x: arithmetic.float_function(trace, "roi.exp", x),
    "sqrt": lambda trace, x: arithmetic.float_function(trace, "roi.sqrt", x),
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: lambda trace, a, *args, **kwargs: a.sum(*args, **kwargs),
    np.mean: lambda trace, a, *args, **kwargs: a.mean(*args, **kwargs),
    np.max: lambda trace, a, *args, **kwargs: a._max(*args, **kwargs),
    np.amax: lambda trace, a, *args, **kwargs: a._max(*args, **kwargs),
    np.reshape: lambda trace, a, shape: a.reshape(shape),
    np.transpose: lambda trace, a, axes=None: a.transpose(axes),
    np.clip: lambda trace, a, a_min=None, a_max=None: _computed(arithmetic.clip(trace, a, a_min, a_max), a),
    np.concatenate: lambda trace, arrays, axis=0: _joined(movement.concatenate(trace, arrays, axis)),
    np.stack: lambda trace, arrays, axis=0: _joined(movement.stack(trace, arrays, axis)),
    np.shape: lambda trace, a: a.shape,
    np.ndim: lambda trace, a: a.ndim,
}


@cache
def _takes(function: Any, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(_FUNCTIONS[function]).bind(*[None] * (count + 1), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _unsupported(what: str) -> Exception:
    return trace_error(f"{what} cannot be traced. {SUPPORTED}")


def _refuse(what: str) -> Callable[..., NoReturn]:
    def method(*_: Any) -> NoReturn:
        raise _unsupported(what)

    return method


def _computed(y: Tensor, x: Any) -> Any:
    """What an operator, ufunc or reduction of `x` gives: never `x` itself, and in NumPy no 0-d array."""
    if y is x:
        y = y.twin() if y.weak else movement.copied(trace_of(y), y, y.element)
    if isinstance(x, Tensor) and x.kind == "torch":
        y.kind = "torch"
    elif y.kind != "torch":
        y.kind = "array" if y.shape else "scalar"
    return y


def _joined(y: Tensor) -> Tensor:
    y.kind = "array"  # NumPy's, also from tensors
    return y


def _operators(op: str) -> tuple[Any, Any, Any]:
    """A binary method, its reflection and its in-place form."""

    def method(self: "Tracer", other: Any) -> Any:
        return _computed(arithmetic.elementwise(trace_of(self), op, self, other, native=True), self)

    def reflected(self: "Tracer", other: Any) -> Any:
        return _computed(arithmetic.elementwise(trace_of(self), op, other, self, native=True), self)

    return method, reflected, lambda self, other: self._assign(method(self, other))


def _reduction(op: str) -> Callable[..., Any]:
    def method(self: "Tracer", axis: Any = None, *others: Any, keepdims: bool = False, **named: Any) -> Any:
        if others or named:
            raise _unsupported("a reduction with options other than axis and keepdims=")
        if self.kind == "torch" and isinstance(axis, tuple | list) and not axis:
            axis = None  # PyTorch takes no axes to mean all
        if not self.shape and type(axis) is int and axis in (0, -1):
            axis = None  # both libraries allow these for a scalar
        return _computed(arithmetic.reduction(trace_of(self), op, self._array(), axis, keepdims), self)

    return method


class Tracer(Tensor):
    """Has a shape and a type but no data. A size in `.shape` is an int, or a `Dim` if it is dynamic."""

    __slots__ = ()
    shape: Any = property(vars(Tensor)["shape"].__get__, _refuse("assignment to .shape"))

    def _tensor(self) -> Tensor:
        return trace_of(self).tensor(self)

    def _array(self) -> Tensor:
        """NumPy's functions give a Python float a type."""
        x = self._tensor()
        return movement.copied(trace_of(x), x, x.element) if x.weak else x

    def _view(self, y: Tensor, key: tuple[Any, ...] = ()) -> Any:
        if self.weak or self.kind == "scalar":  # these cannot change, so NumPy copies them
            return y if y is self else _computed(y, self)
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

    __add__, __radd__, __iadd__ = _operators("roi.add")
    __sub__, __rsub__, __isub__ = _operators("roi.sub")
    __mul__, __rmul__, __imul__ = _operators("roi.mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("roi.div")
    sum, mean, _max = _reduction("roi.sum"), _reduction("roi.mean"), _reduction("roi.max")

    def max(self, axis: Any = None, *others: Any, **named: Any) -> Any:
        if self.kind == "torch" and not isinstance(axis, tuple | list | None):
            raise trace_error("PyTorch's max(dim) also gives indices, which cannot be traced; use amax(dim)")
        return self._max(axis, *others, **named)

    def amax(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self._max(dim, keepdims=keepdim)

    def __neg__(self) -> Any:
        return _computed(arithmetic.elementwise(trace_of(self), "roi.neg", self, native=True), self)

    def __pos__(self) -> Any:
        trace_of(self)
        return self if self.kind == "torch" else _computed(self, self)

    def __abs__(self) -> Any:
        return _computed(arithmetic.absolute(trace_of(self), self, native=True), self)

    def __pow__(self, exponent: Any) -> Any:
        return _computed(arithmetic.power(trace_of(self), self, exponent, native=True), self)

    def __ipow__(self, exponent: Any) -> Any:
        return self._assign(self**exponent)

    def clip(self, min: Any = None, max: Any = None, *others: Any, **named: Any) -> Any:
        if others or named:
            raise _unsupported("clip with options other than its bounds")
        return _computed(arithmetic.clip(trace_of(self), self, min, max, native=True), self)

    def astype(self, dtype: Any, *others: Any, **named: Any) -> Any:
        """Floats become integers by truncation, and saturate."""
        if others or named:
            raise _unsupported("astype with options other than the type")
        trace, x, element = trace_of(self), self._array(), Spec((), dtype).dtype
        y = movement.copied(trace, x, element) if element == x.element else movement.cast(trace, x, element)
        y.kind = "scalar" if self.weak else self.kind
        return y

    def copy(self) -> Any:
        return self if self.weak else self.astype(self.element)

    clone = __copy__ = copy

    def __deepcopy__(self, _: Any) -> Any:
        return self.copy()

    def reshape(self, *shape: Any, **named: Any) -> Any:
        """Whether this is a view depends on strides, so it counts as one."""
        if named:
            raise _unsupported(f"reshape with {', '.join(named)}")
        return self._view(
            movement.reshape(trace_of(self), self._tensor(), shape[0] if len(shape) == 1 else shape)
        )

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list | None) else axes or None
        if self.kind == "torch" and len(axes) == 2 and self.shape:  # PyTorch swaps the two
            a, b = (movement.axis_of(self, axis) for axis in axes)
            order = [{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)]
        return self._view(movement.transpose(trace_of(self), self._tensor(), order))

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        y = movement.index(trace_of(self), self._tensor(), key)
        if not y.shape and self.kind != "torch":
            if not any(item is ... for item in key):
                return _computed(y, self)
            if self.kind == "scalar":
                y = self.copy()
                y.kind = "array"
                return y
        return self._view(y, key)

    def __len__(self) -> int:
        if not self.shape:
            raise trace_error("a tensor with no axes has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter([self[row] for row in range(len(self))])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        trace, name = trace_of(self), ufunc.__name__
        if method != "__call__" or options:
            raise _unsupported(f"np.{name} with {', '.join(options) or method}")
        if name in _UFUNC_OPS:
            # A NumPy scalar on the left of an operator leaves it to a tensor on the right.
            native = self.kind == "torch" and name in _OPERATOR_UFUNCS and isinstance(inputs[0], np.generic)
            return _computed(arithmetic.elementwise(trace, _UFUNC_OPS[name], *inputs, native=native), self)
        if name in _OTHER_UFUNCS:
            return _computed(_OTHER_UFUNCS[name](trace, *inputs), self)
        raise _unsupported(f"np.{name}")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        trace = trace_of(self)
        if function not in _FUNCTIONS or not _takes(function, len(args), tuple(kwargs)):
            raise _unsupported(f"np.{function.__name__}" + (f" with {', '.join(kwargs)}" if kwargs else ""))
        return _FUNCTIONS[function](trace, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch_operator(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        plain = sys.modules["torch"].Tensor if self.kind == "torch" else float if self.weak else np.ndarray
        if name.startswith("_") or not (hasattr(plain, name) or hasattr(np.ndarray, name)):
            raise AttributeError(f"a traced tensor has no attribute {name!r}")
        raise _unsupported(f".{name}")

    def _no_data(self, *_: Any, **__: Any) -> NoReturn:
        trace_of(self)
        raise trace_error(
            "a traced value has no data, so Python cannot branch on it, compare it or convert it. "
            "Use rc.minimum, rc.maximum or rc.relu, or decide outside the function and pass an int or a bool"
        )

    def __hash__(self) -> int:
        """A number is no key, since a set or a dict would quietly find no equal one."""
        return self._no_data() if self.weak or self.kind == "scalar" else id(self)

    __bool__ = __int__ = __float__ = __index__ = __array__ = _no_data
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _no_data
    __setitem__ = _refuse("assignment to elements")
    __divmod__ = __rdivmod__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refuse(
        "divmod or a shift"
    )
    __matmul__ = __rmatmul__ = _refuse("@")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __round__ = _refuse("rounding (//, % or round)")
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _refuse("a bitwise operator")
    __rpow__ = _refuse("a run-time exponent")


def new_trace() -> Trace:
    return Trace(Tracer)
