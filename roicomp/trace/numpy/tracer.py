"""What a traced function gets in place of an array: its methods, and the hooks that NumPy calls."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.runtime.arrays import numpy_dtype
from roicomp.trace.numpy import computation, manipulation  # noqa: F401  (they fill FUNCTIONS)
from roicomp.trace.numpy.aliasing import as_new, as_view, new_ndarray
from roicomp.trace.numpy.operators import Operators, refusal
from roicomp.trace.numpy.registry import FUNCTIONS, call_or_refuse, unsupported, unsupported_arguments
from roicomp.trace.primitives import arithmetic, indexing, movement, promotion
from roicomp.trace.scope import torch_operator, trace_error, trace_of
from roicomp.trace.sizes import Size, example, product, show
from roicomp.trace.tracing import Tensor, Trace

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


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    what = f".{function.__name__}"
    return wraps(function)(lambda *args, **kwargs: call_or_refuse(what, function, args, kwargs))


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: "Tracer", axis: Any = None, *, keepdims: bool = False) -> Any:
        if self.kind == "torch" and name in ("max", "min") and not isinstance(axis, tuple | list | None):
            raise trace_error(f"PyTorch's {name}(dim) gives two results; use a{name}(dim) and arg{name}(dim)")
        return computation.reduce(name, self, axis, keepdims=keepdims)

    method.__name__ = name
    return _method(method)


class Tracer(Operators):
    """Has a shape and a type but no data. A size in `.shape` is an int, or a `Dim` if it is dynamic."""

    __slots__ = ()
    shape: Any = property(vars(Tensor)["shape"].__get__, refusal("assignment to .shape", "shape"))

    def _tensor(self) -> Tensor:
        return trace_of(self).tensor(self)

    def _view(self, y: Tensor, key: tuple[Any, ...] = ()) -> Any:
        if self.is_scalar:  # a scalar has no views: NumPy copies it
            return y if y is self else as_new(y, self)
        return as_view(y, self, key)

    def __repr__(self) -> str:
        return f"Tracer({self.element}{list(self.shape)})"

    @property
    def dtype(self) -> Any:
        if self.kind == "torch":
            return getattr(sys.modules["torch"], self.element)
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

    sum, mean, max, min = map(_reduction, ("sum", "mean", "max", "min"))
    argmax, argmin, any, all = map(_reduction, ("argmax", "argmin", "any", "all"))

    @_method
    def amax(self, dim: Any = None, keepdim: bool = False) -> Any:
        return computation.reduce("max", self, dim, keepdims=keepdim)

    @_method
    def amin(self, dim: Any = None, keepdim: bool = False) -> Any:
        return computation.reduce("min", self, dim, keepdims=keepdim)

    @_method
    def round(self, decimals: int = 0) -> Any:
        return np.round(self, decimals)

    @_method
    def clip(self, min: Any = None, max: Any = None) -> Any:
        return as_new(arithmetic.clip(trace_of(self), self, min, max, native=True), self)

    @_method
    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        """Floats become integers by truncation, and saturate."""
        trace, element = trace_of(self), promotion.element_named(dtype)
        x = movement.as_typed(trace, self)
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
        """NumPy gives a view or a copy, depending on strides. To be safe, this counts as a view."""
        sizes = shape[0] if len(shape) == 1 else shape
        return self._view(movement.reshape(trace_of(self), self._tensor(), sizes))

    @_method
    def ravel(self) -> Any:
        return self.reshape(-1)

    @_method
    def flatten(self, *given: Any, start_dim: Any = 0, end_dim: Any = -1) -> Any:
        if self.kind != "torch" or not self.shape:
            if given not in ((), ("C",)):
                raise unsupported_arguments(".flatten", ["order"], "transpose the array first")
            return self.reshape(-1) if self.kind == "torch" else self.reshape(-1).copy()
        ends = (*given, *(start_dim, end_dim)[len(given) :])
        first, last = (movement.normalize_axis(axis, self.ndim) for axis in ends)
        merged = product(self.shape[first : last + 1])
        return self.reshape(*self.shape[:first], merged, *self.shape[last + 1 :])

    @_method
    def squeeze(self, axis: Any = None) -> Any:
        trace, x = trace_of(self), self._tensor()
        axes = movement.normalize_axes(
            range(self.ndim) if axis is None or not self.shape else axis, self.ndim
        )
        if axis is None or self.kind == "torch":  # these leave a longer axis as it is
            axes = [one for one in axes if self.shape[one] == 1]
        for one in axes:
            if example(self.shape[one]) not in (1, None):
                raise ArgumentError(f"cannot squeeze axis {one} of {show(self.shape)}, whose size is not 1")
            x = movement.pinned(trace, x, one, "squeeze", 1)
        kept = tuple(size for k, size in enumerate(x.shape) if k not in axes)
        return self._view(movement.reshaped(trace, x, kept))

    @_method
    def swapaxes(self, axis1: Any, axis2: Any) -> Any:
        a, b = (movement.normalize_axis(axis, self.ndim) if self.shape else 0 for axis in (axis1, axis2))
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
        """Ints and slices give a view, and arrays of indices a copy. One element of an array is a scalar."""
        key = key if isinstance(key, tuple) else (key,)
        y = indexing.index(trace_of(self), self._tensor(), key)
        arrays = [item for item in key if not indexing.is_basic(item)]
        if self.kind == "torch":  # it takes a tensor with no axes as an int
            return as_new(y, self) if any(map(np.ndim, arrays)) else self._view(y, key)
        if not y.shape and not any(item is ... for item in key):
            return as_new(y, self)
        if self.kind != "scalar" and all([getattr(item, "kind", None) == "scalar" for item in arrays]):
            y = self._view(y, key)
            y.is_list = self.is_list and len(key) == 1
            return y
        return new_ndarray(as_new(y, self))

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
            raise unsupported(f"{what}.{method}", method)
        if ufunc not in FUNCTIONS:
            raise unsupported(what, name)
        if options:
            raise unsupported_arguments(what, options, "assign its result, as in `y = y + x` for `y += x`")
        if self.kind == "torch" and ufunc in _REFLECTED and isinstance(inputs[0], np.generic):
            return getattr(self, _REFLECTED[ufunc])(inputs[0])
        y = FUNCTIONS[ufunc](*inputs)
        return y if type(y) is tuple or self.kind != "torch" else as_new(y, self)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        trace_of(self)
        what = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        if function not in FUNCTIONS:
            raise unsupported(what, function.__name__)
        return call_or_refuse(what, FUNCTIONS[function], args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch_operator(function, args, kwargs)

    def _other_attribute(self, name: str) -> Any:
        """An attribute that the plain value may have, and that this class does not define."""
        plain = sys.modules["torch"].Tensor if self.kind == "torch" else float if self.weak else np.ndarray
        if not (hasattr(plain, name) or hasattr(np.ndarray, name)):
            raise AttributeError(f"a traced tensor has no attribute {name!r}")
        if self.kind != "torch" and getattr(np, name, None) in FUNCTIONS:
            return partial(getattr(np, name), self)
        raise unsupported(f".{name}", name)


@cache
def _add_attributes_of(plain: type) -> None:
    """They are properties, because a `__getattr__` would slow down every attribute of a tracer."""
    for name in dir(plain):
        if not name.startswith("_") and not hasattr(Tracer, name):
            setattr(Tracer, name, property(partial(Tracer._other_attribute, name=name)))


_add_attributes_of(np.ndarray)
_add_attributes_of(float)


def new_trace(function: object = None) -> Trace:
    if tensor_type := getattr(sys.modules.get("torch"), "Tensor", None):
        _add_attributes_of(tensor_type)
    return Trace(Tracer, function)
