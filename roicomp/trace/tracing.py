"""Recording ops into a `Graph`. Every call does this, so it is light and needs no xDSL."""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, Self

import numpy as np

from roicomp.errors import ArgumentError, TraceError
from roicomp.graph.graph import FOLD, Exact, Graph, Node, TensorKey
from roicomp.runtime.adapters import adapter_for, adapter_of
from roicomp.runtime.arrays import DTYPE_NAMES, FLOATS, Spec, is_ready, layout_of
from roicomp.trace.pytorch import is_torch_tensor
from roicomp.trace.scope import ACTIVE, trace_error, trace_of, user_place
from roicomp.trace.sizes import Dim, Shape, Size
from roicomp.trace.snapshots import Snapshot
from roicomp_dialects.declarations.size_classes import VECTOR_CHANNELS
from roicomp_dialects.limits import MAX_RANK, MAX_TRACED_OPS

TensorType = tuple[Shape, str, str]
"""Shape, element type and layout."""

Check = tuple[Callable[..., None], list[Any]]
"""A function that raises for bad float arguments. Its operands are arguments' positions, or floats."""

_ID, _KEY = attrgetter("id"), repeat("key")
"""With `map`, they spare a Python frame for each operand and each shape. An int is its own key."""


def check_again(checks: list[Check], values: Sequence[Any]) -> None:
    for require, operands in checks:
        require(*[values[x] if type(x) is int else x for x in operands])


class Tensor:
    """A value in a trace. Users meet its subclass `Tracer`, which adds NumPy's methods.

    A `weak` tensor stands for a Python float: it takes the type of what it meets. If it is a float argument
    itself, `number` holds this call's value, for checks only, and `Trace.tensor` makes a real tensor of it.
    If it comes from sizes and constants alone, Python may `read` it as it may read those sizes.

    `kind` is what the plain function would hold: an "array", a NumPy "scalar" or a "torch" tensor.
    `origin` and `views` are `aliasing`'s. Only here is "bool" an element type: graphs hold it as uint8.
    """

    __slots__ = (
        "element",
        "id",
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

    def __init__(self, owner: object, id: int, shape: Shape, element: str, layout: str, kind: str = "array"):
        self.owner, self.id, self.kind = owner, id, kind
        self.element, self.layout = element, layout
        set_shape(self, shape)
        self.weak = False
        self.number: float | None = None
        self.read: Callable[[], Any] | None = None
        self.origin: tuple[Tensor, tuple[Any, ...]] | None = None
        self.views: list[Tensor] | None = None

    def twin(self) -> Self:
        """The same value, which an in-place operator on this tensor leaves as it is."""
        twin = type(self)(self.owner, self.id, self.shape, self.element, self.layout, self.kind)
        twin.weak, twin.number = self.weak, self.number
        return twin


set_shape = vars(Tensor)["shape"].__set__
"""`Tracer` refuses assignment to `.shape`, which in NumPy reshapes in place."""


def is_bool(array: Any) -> bool:
    """For an array of any library."""
    dtype = getattr(array, "dtype", None)
    return dtype.kind == "b" if isinstance(dtype, np.dtype) else str(dtype) == "torch.bool"


def is_number(value: Any) -> bool:
    """Whether the value is no tensor yet and has no type of its own. NumPy's floats do have one."""
    if isinstance(value, Tensor):
        return value.number is not None
    return isinstance(value, (float, int, Dim, np.integer)) and not isinstance(value, np.floating)


class Trace:
    """The ops recorded so far. Within `with trace:`, roicomp's functions add to it instead of running."""

    def __init__(self, tensor_class: type[Tensor]):
        self.tensor_class = tensor_class
        # Values point at this token, not at the trace: a cycle would keep the caller's arrays alive.
        self.owner = object()
        self.arguments: list[tuple[str, TensorType | None]] = []
        self.values: list[Any] = []
        """For each argument, its array, PyTorch tensor, float or Spec."""
        self.captured: dict[int, tuple[Any, Tensor]] = {}
        self.snapshots: dict[int, tuple[Snapshot, Any]] = {}
        """By an argument's position: how it was, and the value that it was converted from."""
        self.exposed: set[int] = set()
        """The arguments that the function holds tracers for, and so may use at any time."""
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
        if error is None:
            if self.refusal:
                raise TraceError(self.refusal)
            for check in self.on_exit:
                check()
            for position, (snapshot, source) in list(self.snapshots.items()):
                if position in self.exposed:
                    self._is_current(position, source)
                elif self.reused or not isinstance(snapshot.array, np.ndarray):
                    self._is_current(position, snapshot.array)
                else:  # as quick to read as the array, and it needs no comparing
                    self._use_copy(position)

    def _is_current(self, position: int, now: Any) -> bool:
        """Whether the argument is as when it was taken. If not, the graph gets its copy from then."""
        if position not in self.snapshots:
            return True
        snapshot, name = self.snapshots[position][0], self.arguments[position][0]
        if snapshot.matches(now if now is snapshot.array else adapter_of(now).accept(now, name)):
            return True
        if position in self.exposed or not isinstance(snapshot.array, np.ndarray):
            what = f"the argument {name}" if not snapshot.whole else "a closed-over array"
            raise trace_error(
                f"{what} changed while the function was traced, and the graph would read only its last "
                "value. Change a copy of it instead"
            )
        self._use_copy(position)
        del self.snapshots[position]
        return False

    def _use_copy(self, position: int) -> None:
        copy, (name, type) = self.snapshots[position][0].copy, self.arguments[position]
        assert type is not None and copy is not None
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
            given, kind = value, "array"
            if is_ready(value):
                sizes, element, layout = value.shape, DTYPE_NAMES[value.dtype], layout_of(value)
            else:
                adapter = adapter_of(value)
                kind = (
                    "torch" if is_torch_tensor(value) else "scalar" if isinstance(value, np.generic) else kind
                )
                self.on_torch |= kind == "torch"
                value = adapter.accept(value, name)
                sizes, element, layout = adapter.describe(value, name)
                given = given if hasattr(given, "dtype") or element != "uint8" else np.asarray(given)
            element = "bool" if element == "uint8" and is_bool(given) else element
            shape = [Dim(owner, (position, axis), size) for axis, size in enumerate(sizes)]
            # These are short and innermost, so a kernel gains most from knowing them. Ops pin any others.
            is_table = len(sizes) == 2 and sizes[1] in (4, 5, 6)
            if is_table or ("channels" in layout and sizes[1] in range(VECTOR_CHANNELS + 1)):
                shape[1] = sizes[1]
            tensor = self.tensor_class(owner, ~position, tuple(shape), element, layout, kind)
        self.arguments.append((name, None if tensor.weak else (tensor.shape, tensor.element, tensor.layout)))
        self.values.append(value)
        return tensor

    def watched_argument(self, value: Any, name: str, hidden: bool = False) -> Tensor:
        """An array that the function could change before the kernel reads it."""
        position, tensor = len(self.values), self.argument(value, name)
        if not isinstance(value, (Spec, np.generic)):
            self.snapshots[position] = Snapshot(self.values[position], whole=hidden), value
        if not hidden:
            self.exposed.add(position)
        return tensor

    def exposed_tensor(self, value: Any, name: str) -> Tensor:
        """`tensor`, for handing to the user's code."""
        tensor = self.tensor(value, name)
        if tensor.id < 0:
            self.exposed.add(~tensor.id)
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
        if id(value) not in self.captured or not self._is_current(~self.captured[id(value)][1].id, value):
            # The entry keeps the value alive, so that nothing else takes its id.
            self.captured[id(value)] = value, self.watched_argument(value, name, hidden=True)
        return self.captured[id(value)][1]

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
            # A float would round it. An index has 64 bits, which an unsigned type reads as they are.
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
        groups, kind = [], "array"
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
        """Types are read only now, since a later op may have pinned a size that an earlier one used."""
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


def _type_key(tensor_type: TensorType) -> TensorKey:
    shape, element, layout = tensor_type
    keys: Any = map(getattr, shape, _KEY, shape)
    return (*keys,), "uint8" if element == "bool" else element, layout


def to_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError as error:
        raise ArgumentError("an int operand is too large for a float") from error
