"""Views, copies and in-place operators.

A graph has values and no memory, so `y += 1` points the tracer `y` at a new value. Every name for that tracer
sees the change. Other views of the same memory would miss it, so they are marked, and using one is an error.
"""

from collections.abc import Iterator
from typing import Any

from roicomp.trace.primitives.movement import as_typed, copied
from roicomp.trace.scope import Overwritten, current_trace, trace_error, trace_of, user_line
from roicomp.trace.tracing import Tensor, set_shape


def as_view(y: Tensor, x: Tensor, key: tuple[Any, ...] = ()) -> Tensor:
    """Note that `y` may share memory with `x`. `key` is the index that chose it, if one did."""
    y = y.twin() if y is x else y
    y.origin = x, key
    base = _base(x)
    if base.views is None:
        base.views = []
    base.views.append(y)
    return y


def as_new(y: Tensor, *operands: Any) -> Any:
    """`y` as the result of a computation, which shares no memory. With no axes, NumPy's is a scalar."""
    for x in operands:
        if y is x:
            y = y.twin() if y.weak else copied(trace_of(y), y, y.element)
        if isinstance(x, Tensor) and x.kind == "torch":
            y.kind = "torch"
    if y.kind != "torch":
        y.kind = "array" if y.shape else "scalar"
    return y


def as_ndarray(value: Any, dtype: Any = None) -> Any:
    """`np.asarray` for any operand: a tracer that has a type, and whose methods have NumPy's meaning."""
    x: Any = as_typed(current_trace(), value)
    if x.kind != "array":
        x = new_ndarray(as_view(x, x) if x.kind == "torch" else x.twin())
    return x if dtype is None else x.astype(dtype, copy=False)


def new_ndarray(y: Tensor) -> Any:
    """`y` as the result of a function that gives a NumPy array, even from tensors or with no axes."""
    y.kind = "array"
    return y


def overwrite(x: Tensor, value: Tensor) -> None:
    """`x[...] = value`."""
    base = _base(x)
    if base.id < 0:
        raise trace_error(
            "an in-place operator would change the caller's array, which a graph only reads. "
            "Write `y = y + 1` for `y += 1`, or work on a .copy()"
        )
    if base.views:
        mark = Overwritten(user_line())
        for other in (base, *base.views):
            if other is not x and other.owner is x.owner and not _are_disjoint(x, other):
                other.owner = mark
    x.id, x.layout = value.id, value.layout
    set_shape(x, value.shape)


def _base(x: Tensor) -> Tensor:
    while x.origin:
        x = x.origin[0]
    return x


def _origins(x: Tensor) -> Iterator[tuple[Tensor, tuple[Any, ...]]]:
    while x.origin:
        yield x.origin
        x = x.origin[0]


def _are_disjoint(a: Tensor, b: Tensor) -> bool:
    """Whether they come from different rows or columns of one array, as after `x1, y1, x2, y2 = boxes.T`."""
    keys = {id(parent): key for parent, key in _origins(a)}
    return any(_pick_apart(keys.get(id(parent), ()), key) for parent, key in _origins(b))


def _pick_apart(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    """Whether two indices of one array have different ints on the same axis."""
    alike = list(map(type, a)) == list(map(type, b))
    return alike and any(type(i) is int and i != j and (i < 0) == (j < 0) for i, j in zip(a, b))
