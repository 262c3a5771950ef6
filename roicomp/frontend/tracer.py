"""What a traced function gets for an array, with the part of NumPy that graphs can express."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from roicomp.frontend import arithmetic, movement
from roicomp.frontend.scope import trace_error, trace_of
from roicomp.frontend.sizes import Size, product
from roicomp.frontend.tracing import Tensor, Trace
from roicomp.runtime.arrays import Spec, numpy_dtype

SUPPORTED = (
    "Graphs have + - * / **, abs, clip, relu, sigmoid, exp, sqrt, minimum, maximum, astype, sum, mean, max, "
    "reshape, transpose, concatenate, stack and basic indexing"
)

_UFUNC_OPS = {
    "add": "roi.add",
    "subtract": "roi.sub",
    "multiply": "roi.mul",
    "divide": "roi.div",
    "negative": "roi.neg",
    "exp": "roi.exp",
    "sqrt": "roi.sqrt",
    "minimum": "roi.minimum",
    "maximum": "roi.maximum",
}
_OTHER_UFUNCS: dict[str, Callable[..., Any]] = {
    "power": arithmetic.power,
    "square": lambda trace, x: x * x,
    "absolute": lambda trace, x: abs(x),
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: lambda trace, a, *args, **kwargs: a.sum(*args, **kwargs),
    np.mean: lambda trace, a, *args, **kwargs: a.mean(*args, **kwargs),
    np.max: lambda trace, a, *args, **kwargs: a.max(*args, **kwargs),
    np.reshape: lambda trace, a, shape: a.reshape(shape),
    np.transpose: lambda trace, a, axes=None: a.transpose(axes),
    np.clip: lambda trace, a, a_min=None, a_max=None: arithmetic.clip(trace, a, a_min, a_max),
    np.concatenate: movement.concatenate,
    np.stack: movement.stack,
    np.shape: lambda trace, a: a.shape,
    np.ndim: lambda trace, a: a.ndim,
}


def _unsupported(what: str) -> Exception:
    return trace_error(f"{what} cannot be traced. {SUPPORTED}")


def _refuse(what: str) -> Callable[..., NoReturn]:
    def method(*_: Any) -> NoReturn:
        raise _unsupported(what)

    return method


def _operators(op: str) -> tuple[Any, Any]:
    """A binary method and its reflection."""
    return (
        lambda self, other: arithmetic.elementwise(trace_of(self), op, self, other),
        lambda self, other: arithmetic.elementwise(trace_of(self), op, other, self),
    )


def _reduction(op: str) -> Callable[..., Any]:
    def method(self: "Tracer", axis: Any = None, *others: Any, keepdims: bool = False, **named: Any) -> Any:
        if others or named:
            raise _unsupported("a reduction with options other than axis and keepdims=")
        return arithmetic.reduction(trace_of(self), op, self._tensor(), axis, keepdims)

    return method


class Tracer(Tensor):
    """Has a shape and a type but no data. A size in `.shape` is an int, or a `Dim` if it is dynamic."""

    __slots__ = ()

    def _tensor(self) -> Tensor:
        return trace_of(self).tensor(self)

    def __repr__(self) -> str:
        return f"Tracer({self.element}{list(self.shape)})"

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.element)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    __add__, __radd__ = _operators("roi.add")
    __sub__, __rsub__ = _operators("roi.sub")
    __mul__, __rmul__ = _operators("roi.mul")
    __truediv__, __rtruediv__ = _operators("roi.div")
    sum, mean, max = _reduction("roi.sum"), _reduction("roi.mean"), _reduction("roi.max")

    def __neg__(self) -> Any:
        return arithmetic.elementwise(trace_of(self), "roi.neg", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self.clip(0.0 - self) + 0.0  # the sum turns -0 into 0

    def __pow__(self, exponent: Any) -> Any:
        return arithmetic.power(trace_of(self), self, exponent)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return arithmetic.clip(trace_of(self), self, min, max)

    def astype(self, dtype: Any) -> Any:
        """Floats become integers by truncation, and saturate."""
        trace, x, element = trace_of(self), self._tensor(), Spec((), dtype).dtype
        if x.weak:  # a cast fixes the type, even to float64
            return trace.emit("roi.cast", ((), element, "contiguous"), input=x)
        return movement.cast(trace, x, element)

    def reshape(self, *shape: Any) -> Any:
        return movement.reshape(trace_of(self), self._tensor(), shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list | None) else axes or None
        return movement.transpose(trace_of(self), self._tensor(), order)

    def __getitem__(self, key: Any) -> Any:
        return movement.index(trace_of(self), self._tensor(), key)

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
            return arithmetic.elementwise(trace, _UFUNC_OPS[name], *inputs)
        if name in _OTHER_UFUNCS:
            return _OTHER_UFUNCS[name](trace, *inputs)
        raise _unsupported(f"np.{name}")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        trace = trace_of(self)
        if function not in _FUNCTIONS or {"out", "dtype", "order", "casting"} & set(kwargs):
            raise _unsupported(f"np.{function.__name__}" + (f" with {', '.join(kwargs)}" if kwargs else ""))
        return _FUNCTIONS[function](trace, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced tensor has no attribute {name!r}")
        raise _unsupported(f".{name}")

    def _no_data(self, *_: Any, **__: Any) -> NoReturn:
        trace_of(self)
        raise trace_error(
            "a traced value has no data, so Python cannot branch on it, compare it or convert it. "
            "Use rc.minimum, rc.maximum or rc.relu, or decide outside the function and pass an int or a bool"
        )

    def __hash__(self) -> int:
        """A float argument is no key, since a set or a dict would quietly find no equal number."""
        return id(self) if self.number is None else self._no_data()

    __bool__ = __int__ = __float__ = __index__ = __array__ = _no_data
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _no_data
    __setitem__ = _refuse("assignment to elements")
    __matmul__ = __rmatmul__ = _refuse("@")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __round__ = _refuse("rounding (//, % or round)")
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _refuse("a bitwise operator")
    __rpow__ = _refuse("a run-time exponent")


def new_trace() -> Trace:
    return Trace(Tracer)
