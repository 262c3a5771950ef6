"""Recording ops into a `Graph`. Every call does this, so it is light and needs no xDSL."""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, Literal, Self

import numpy as np

from roicomp.errors import ArgumentError, TraceError
from roicomp.graph.graph import FOLD, Exact, Graph, Node, TensorKey
from roicomp.runtime.adapters import adapter_for, adapter_of
from roicomp.runtime.arrays import DTYPE_NAMES, FLOATS, Spec, as_numpy, is_ready, layout_of
from roicomp.trace.pytorch import is_torch_tensor
from roicomp.trace.scope import ACTIVE, trace_error, trace_of, user_place
from roicomp.trace.sizes import Dim, Shape, Size
from roicomp.trace.snapshots import Snapshot
from roicomp_dialects.declarations.size_classes import VECTOR_CHANNELS
from roicomp_dialects.limits import MAX_RANK, MAX_TRACED_OPS

TensorType = tuple[Shape, str, str]
"""Shape, element type and layout."""

Kind = Literal["array", "scalar", "torch"]
"""What the plain function would hold: a NumPy array, a NumPy scalar or a PyTorch tensor."""

Check = tuple[Callable[..., None], list[int | float]]
"""A function that raises for bad float arguments, and its operands: floats, or positions of arguments."""

_ID, _KEY = attrgetter("id"), repeat("key")
"""For `map`, which is quicker than a comprehension. An int has no `key`, and is its own."""


class Tensor:
    """A value in a trace. Users meet its subclass `Tracer`, which adds NumPy's methods.

    Attributes:
        element: the element type. It may be "bool", which a graph holds as uint8.
        weak: it stands for a Python number, and so takes the type of the array that it meets.
        is_list: it stands for a Python list of numbers, or of rows of them.
        number: for a float argument, its value in this call. Only checks may read it.
        read: for a number that comes from sizes and constants alone, a function that gives it to Python.
        origin, views: the tensors that may share its memory. See `numpy/aliasing.py`.
    """

    __slots__ = (
        "element",
        "id",
        "is_list",
        "kind",
        "layout",
        "number",
        "origin",
        "owner",
        "read",
        "shape",
        "views",
        "weak",
    )
    shape: Shape

    def __init__(self, owner: object, id: int, shape: Shape, element: str, layout: str, kind: Kind = "array"):
        self.owner, self.id, self.kind = owner, id, kind
        self.element, self.layout = element, layout
        set_shape(self, shape)
        self.weak = self.is_list = False
        self.number: float | None = None
        self.read: Callable[[], Any] | None = None
        self.origin: tuple[Tensor, tuple[Any, ...]] | None = None
        self.views: list[Tensor] | None = None

    @property
    def is_scalar(self) -> bool:
        """Whether it stands for a Python number or a NumPy scalar, which cannot change in place."""
        return self.weak or self.kind == "scalar"

    def twin(self) -> Self:
        """Another tensor with the same value, which an in-place operator on this one does not affect."""
        twin = type(self)(self.owner, self.id, self.shape, self.element, self.layout, self.kind)
        twin.weak, twin.number = self.weak, self.number
        return twin


set_shape = vars(Tensor)["shape"].__set__
"""Sets the slot itself. `Tracer` refuses assignment to `.shape`, which in NumPy reshapes in place."""


def is_bool(array: Any) -> bool:
    """For an array of any library."""
    dtype = getattr(array, "dtype", None)
    return dtype.kind == "b" if isinstance(dtype, np.dtype) else str(dtype) == "torch.bool"


def is_number(value: Any) -> bool:
    """Whether the value is an integer, a size or a Python float, be that traced or not."""
    if isinstance(value, Tensor):
        return value.number is not None
    return isinstance(value, (float, int, Dim, np.integer)) and not isinstance(value, np.floating)


class Trace:
    """The ops recorded so far. Within `with trace:`, roicomp's functions add to it instead of running."""

    def __init__(self, tensor_class: type[Tensor], function: object):
        self.tensor_class, self.function = tensor_class, function
        # Values point at this token, not at the trace: a cycle would keep the caller's arrays alive.
        self.owner = object()
        self.arguments: list[tuple[str, TensorType | None]] = []
        self.values: list[Any] = []
        """For each argument, its array, PyTorch tensor, float or Spec."""
        self.captured: dict[int, tuple[Any, Tensor]] = {}
        """By its id, each closed-over value and its tensor. Holding the value keeps the id from reuse."""
        self.snapshots: dict[int, Snapshot] = {}
        """By an argument's position."""
        self.on_exit: list[Callable[[], None]] = []
        self.refusal: str | None = None
        self.sizes: list[tuple[Dim, str, Size, Size]] = []
        self.sizes_read: list[Dim] = []
        self.nodes: list[tuple[Any, ...]] = []
        self.reused = False
        """Whether the graph will serve other calls than this one, as after `lower`."""
        self.lines: list[tuple[str, int]] | None = None
        """The user's file and line for each node. Only `lower` asks for them."""
        self.checks: list[Check] = []
        self.on_torch = False
        """Whether an argument is a PyTorch tensor, which makes the results tensors too."""
        self.result_count = 0
        self.interpreted = False
        """Whether a function from `interpret` took part."""

    def __enter__(self) -> Self:
        self.reset = ACTIVE.set(self)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        ACTIVE.reset(self.reset)
        if error is not None:
            return
        if self.refusal:
            raise TraceError(self.refusal)
        for check in self.on_exit:
            check()
        for position, snapshot in self.snapshots.items():
            if not snapshot.replaceable:
                snapshot.require_current()
            elif not (self.reused and snapshot.matches(snapshot.array)):
                self._use_copy(position)  # a lowered kernel keeps the array itself, unless that has changed

    def _use_copy(self, position: int) -> None:
        copy, (name, type) = self.snapshots[position].copy, self.arguments[position]
        assert type is not None
        self.values[position], self.arguments[position] = copy, (name, (*type[:2], layout_of(copy)))

    def argument(self, value: Any, name: str) -> Tensor:
        """Add a kernel argument: a Python float, a Spec, or an array of any kind."""
        position, owner = len(self.arguments), self.owner
        if type(value) is float:
            tensor = self.tensor_class(owner, ~position, (), "float64", "contiguous")
            tensor.weak, tensor.number = True, value
        elif isinstance(value, Spec):
            shape = [Dim(owner, (position, a), None) if n is None else n for a, n in enumerate(value.shape)]
            tensor = self.tensor_class(owner, ~position, tuple(shape), value.dtype, value.layout)
        else:
            value, (sizes, element, layout), kind = _accept(value, name)
            self.on_torch |= kind == "torch"
            shape = [Dim(owner, (position, axis), size) for axis, size in enumerate(sizes)]
            # A kernel gains most from knowing a short innermost axis. The ops pin any other that they need.
            is_table = len(sizes) == 2 and sizes[1] in (4, 5, 6)
            if is_table or ("channels" in layout and sizes[1] in range(VECTOR_CHANNELS + 1)):
                shape[1] = sizes[1]
            tensor = self.tensor_class(owner, ~position, tuple(shape), element, layout, kind)
        self.arguments.append((name, None if tensor.weak else (tensor.shape, tensor.element, tensor.layout)))
        self.values.append(value)
        return tensor

    def watched_argument(self, value: Any, name: str, closed_over: bool = False) -> Tensor:
        """Add an array that the function could change before the kernel reads it."""
        position, tensor = len(self.values), self.argument(value, name)
        if not isinstance(value, (Spec, np.generic)):
            self.snapshots[position] = Snapshot(
                value, self.values[position], name, closed_over, self.function
            )
        return tensor

    def exposed_tensor(self, value: Any, name: str) -> Tensor:
        """A tensor for the user's code. That may use it at any time, so no copy can stand for its array."""
        tensor = self.tensor(value, name)
        if ~tensor.id in self.snapshots:
            self.snapshots[~tensor.id].replaceable = False
        return tensor

    def tensor(self, value: Any, name: str = "operand") -> Tensor:
        """Any operand as a tensor of this trace. A closed-over array becomes a hidden argument."""
        if isinstance(value, Tensor) and value.number is None:
            if value.owner is not self.owner:
                trace_of(value)
            return value
        if type(value) is float or is_number(value):
            tensor = self.full(value, (), "float64")
            tensor.weak = True
            return tensor
        if id(value) not in self.captured or self._has_changed(~self.captured[id(value)][1].id):
            self.captured[id(value)] = value, self.watched_argument(value, name, closed_over=True)
        return self.captured[id(value)][1]

    def _has_changed(self, position: int) -> bool:
        """Whether a closed-over array differs from when it was taken. Its earlier uses then read the copy."""
        snapshot = self.snapshots.get(position)
        if snapshot is None or snapshot.is_current():
            return False
        if not snapshot.replaceable:
            snapshot.require_current()
        self._use_copy(position)
        del self.snapshots[position]
        return True

    def full(self, number: Any, shape: Shape, element: str, layout: str = "contiguous") -> Tensor:
        """A tensor filled with a Python number, a dynamic size or a float argument."""
        result = (shape, element, layout)
        if type(number) is float:
            return self.emit_many("roi.full", (result,), (("value", Exact(number)),), (), {})[0]
        if isinstance(number, Tensor):
            return trace_of(number).emit("roi.full", result, value=number)
        if isinstance(number, Dim):
            return trace_of(number).emit("roi.full", result, sizes=(("value", number),))
        if element not in FLOATS and not isinstance(number, float) and abs(int(number)) > 2**53:
            # A float would round it, so it goes as a signed size, whose bits a uint64 reads correctly.
            return self.emit("roi.full", result, sizes=(("value", (int(number) + 2**63) % 2**64 - 2**63),))
        return self.full(to_float(number), *result)

    def emit(
        self, op: str, result: TensorType, attributes: Any = (), sizes: Any = (), **operands: Any
    ) -> Tensor:
        """Record an op with one result. Each operand group is a tensor or a list of them."""
        return self.emit_many(op, (result,), attributes, sizes, operands)[0]

    def emit_many(
        self,
        op: str | type,
        results: Sequence[TensorType],
        attributes: tuple[tuple[str, Any], ...],
        sizes: tuple[tuple[str, Size], ...],
        operands: dict[str, Any],
    ) -> list[Tensor]:
        if len(self.nodes) >= MAX_TRACED_OPS:
            raise trace_error(
                f"a graph holds at most {MAX_TRACED_OPS} ops. Python loops are unrolled, so loop outside it"
            )
        groups = []
        kind: Kind = "array"
        for name, group in operands.items():
            groups.append((name, (*map(_ID, group),) if type(group) is list else (group.id,)))
            if self.on_torch and "torch" in [t.kind for t in (group if type(group) is list else [group])]:
                kind = "torch"
        tensors = []
        for shape, element, layout in results:
            if len(shape) > MAX_RANK:
                raise trace_error(f"a graph holds no array of more than {MAX_RANK} axes, got {len(shape)}")
            tensors.append(self.tensor_class(self.owner, self.result_count, shape, element, layout, kind))
            self.result_count += 1
        self.nodes.append((op, tuple(groups), attributes, sizes, results))
        if self.lines is not None:
            self.lines.append(user_place())
        return tensors

    def depend_on(self, version: int | None) -> None:
        """Make the graph, and so every cache that it keys, differ with a user's op or pass."""
        if version is not None:
            self.emit_many("version", (), (("number", version),), (), {})

    def sources_of(self, sizes: Sequence[Size]) -> list[Dim]:
        """The dynamic sizes of arguments that these come from."""
        found = {id(size): size for size in sizes}
        for result, _, *operands in reversed(self.sizes):
            if found.pop(id(result), None) is not None:
                found |= {id(size): size for size in operands}
        return [size for size in found.values() if isinstance(size, Dim) and isinstance(size.key, tuple)]

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        """What has been recorded. Sizes are read only now, since a later op may pin an earlier one's."""
        if self.sizes_read and (self.reused or adapter_for(self.values).records(self.values)):
            for size in self.sources_of(self.sizes_read):  # a size that Python has read becomes static
                size.key = size.key if size.example is None else size.example
        table: list[Any] = []
        for size, operation, a, b in self.sizes:
            x, y = getattr(a, "key", a), getattr(b, "key", b)
            table.append((operation, x, y))
            if type(x) is int and type(y) is int:
                size.key = FOLD[operation](x, y)
        nodes = []
        for op, operands, attributes, sizes, results in self.nodes:
            indices = sizes and tuple([(name, getattr(size, "key", size)) for name, size in sizes])
            nodes.append(
                tuple.__new__(Node, (op, operands, attributes, indices, (*map(_type_key, results),)))
            )
        arguments = [(name, given and _type_key(given)) for name, given in self.arguments]
        return Graph(tuple(arguments), tuple(table), tuple(nodes), (*map(_ID, outputs),))


def as_given(value: Any) -> Any:
    """What the caller passed, if the value is an argument's tracer. That may be more than an array."""
    snapshot = trace_of(value).snapshots.get(~value.id) if isinstance(value, Tensor) else None
    return snapshot.source if snapshot else value


def _accept(value: Any, name: str) -> tuple[Any, tuple[tuple[Any, ...], str, str], Kind]:
    """The value as an array that kernels can read, with its type and its kind."""
    if is_ready(value):
        return value, (value.shape, DTYPE_NAMES[value.dtype], layout_of(value)), "array"
    adapter = adapter_of(value)
    value = value if hasattr(value, "dtype") else as_numpy(value, name)
    array = adapter.accept(value, name)
    shape, element, layout = adapter.describe(array, name)
    if element == "uint8" and is_bool(value):
        element = "bool"
    kind: Kind = "torch" if is_torch_tensor(value) else "scalar" if isinstance(value, np.generic) else "array"
    return array, (shape, element, layout), kind


def _type_key(tensor_type: TensorType) -> TensorKey:
    shape, element, layout = tensor_type
    keys: Any = map(getattr, shape, _KEY, shape)
    return (*keys,), "uint8" if element == "bool" else element, layout


def to_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError as error:
        raise ArgumentError("an int operand is too large for a float") from error
