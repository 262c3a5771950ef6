"""Recording ops into a `Graph`. Every call does this, so it is light and needs no xDSL."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.frontend.graph import Exact, Graph, Node, TensorKey
from roicomp.frontend.pytorch import is_torch_tensor, torch_calls
from roicomp.frontend.scope import ACTIVE, trace_error, trace_of
from roicomp.frontend.sizes import FOLD, Dim, Shape, Size
from roicomp.runtime.arrays import DTYPE_NAMES, DTYPES, Spec, as_array, is_ready, layout_of
from roicomp.runtime.cuda_arrays import is_cupy_array
from roicomp_dialects.limits import MAX_TRACED_OPS

TensorType = tuple[Shape, str, str]
"""Shape, element type and layout."""

Check = tuple[Callable[..., None], list[Any]]
"""A function that raises for bad float arguments. Its operands are arguments' positions, or floats."""


def check_again(checks: list[Check], values: Sequence[Any]) -> None:
    for require, operands in checks:
        require(*[values[x] if type(x) is int else x for x in operands])


class Tensor:
    """A value in a trace. Users meet its subclass `Tracer`, which adds NumPy's methods.

    A `weak` tensor stands for a Python float: it takes the type of what it meets. If it is a float argument
    itself, `number` holds this call's value, for checks only, and `Trace.tensor` makes a real tensor of it.
    """

    __slots__ = ("element", "id", "layout", "number", "owner", "shape", "weak")

    def __init__(self, owner: object, id: int, shape: Shape, element: str, layout: str):
        self.owner, self.id, self.shape, self.element, self.layout = owner, id, shape, element, layout
        self.weak = False
        self.number: float | None = None

    def key(self) -> TensorKey:
        return tuple([s if isinstance(s, int) else s.key for s in self.shape]), self.element, self.layout


def host_array(value: Any, name: str) -> np.ndarray:
    """Every array that is neither plain NumPy nor a PyTorch tensor enters here, traced or not."""
    if is_cupy_array(value) and value.dtype.name in DTYPES:
        DTYPE_NAMES[value.dtype] = value.dtype.name
        return value
    return as_array(value, name)


def is_number(value: Any) -> bool:
    """Whether the value is no tensor yet and has no type of its own. NumPy's floats do have one."""
    if isinstance(value, Tensor):
        return value.number is not None
    return isinstance(value, (float, int, Dim, Integral)) and not isinstance(value, np.floating)


class Trace:
    """The ops recorded so far. Within `with trace:`, roicomp's functions add to it instead of running."""

    def __init__(self, tensor_class: type[Tensor]):
        self.tensor_class = tensor_class
        # Values point at this token, not at the trace: a cycle would keep the caller's arrays alive.
        self.owner = object()
        self.arguments: list[tuple[str, Tensor]] = []
        self.values: list[Any] = []
        """For each argument, its array, PyTorch tensor, float or Spec."""
        self.captured: dict[int, tuple[Any, Tensor]] = {}
        self.sizes: list[tuple[Dim, str, Size, Size]] = []
        self.nodes: list[tuple[Any, ...]] = []
        self.checks: list[Check] = []
        self.on_torch = False
        """Whether an argument is a PyTorch tensor, which makes the results tensors too."""
        self.result_count = 0
        self.interpreted = False
        """Whether a function from `interpret` took part."""

    def __enter__(self) -> Self:
        self.reset = ACTIVE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        ACTIVE.reset(self.reset)

    def fork(self) -> "Trace":
        """A trace that goes on from here, and leaves this one as it is."""
        fork = Trace(self.tensor_class)
        vars(fork).update({k: v.copy() if isinstance(v, list | dict) else v for k, v in vars(self).items()})
        return fork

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
            if is_torch_tensor(value):
                self.on_torch = True
                sizes, element, layout = torch_calls().describe(value, name)
            else:
                value = value if is_ready(value) else host_array(value, name)
                sizes, element, layout = value.shape, DTYPE_NAMES[value.dtype], layout_of(value)
            shape = [Dim(owner, (position, axis), size) for axis, size in enumerate(sizes)]
            # Channels and box columns are fixed in a model, and Python code often needs their count.
            if (len(shape) == 4 and sizes[1] is not None) or (len(shape) == 2 and sizes[1] in (4, 5, 6)):
                shape[1] = sizes[1]
            tensor = self.tensor_class(owner, ~position, tuple(shape), element, layout)
        self.arguments.append((name, tensor))
        self.values.append(value)
        return tensor

    def tensor(self, value: Any, name: str = "operand") -> Tensor:
        """Any operand as a tensor of this trace. A closed-over array becomes a hidden argument."""
        if isinstance(value, Tensor) and value.number is None:
            if value.owner is not self.owner:
                trace_of(value)
            return value
        if is_number(value):
            tensor = self.full(value, (), "float64")
            tensor.weak = True
            return tensor
        if id(value) not in self.captured:
            # The entry keeps the value alive, so that nothing else takes its id.
            self.captured[id(value)] = value, self.argument(value, name)
        return self.captured[id(value)][1]

    def full(self, number: Any, shape: Shape, element: str, layout: str = "contiguous") -> Tensor:
        """A tensor filled with a Python number, a dynamic size or a float argument."""
        result = (shape, element, layout)
        if isinstance(number, Tensor):
            return trace_of(number).emit("roi.full", result, value=number)
        if isinstance(number, Dim):
            return trace_of(number).emit("roi.full", result, sizes=(("value", number),))
        return self.emit("roi.full", result, (("value", Exact(to_float(number))),))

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
        for name, group in operands.items():
            groups.append((name, tuple([t.id for t in group]) if type(group) is list else (group.id,)))
        tensors = []
        for shape, element, layout in results:
            tensors.append(self.tensor_class(self.owner, self.result_count, shape, element, layout))
            self.result_count += 1
        self.nodes.append((op, tuple(groups), attributes, sizes, tuple(tensors)))
        return tensors

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        """Types are read only now, since a later op may have pinned a size that an earlier one used."""
        table = []
        for size, operation, a, b in self.sizes:
            x, y = _key(a), _key(b)
            table.append((operation, x, y))
            if isinstance(x, int) and isinstance(y, int):
                size.key = FOLD[operation](x, y)
        nodes = []
        for op, operands, attributes, sizes, results in self.nodes:
            indices = sizes and tuple([(name, _key(size)) for name, size in sizes])
            nodes.append(Node(op, operands, attributes, indices, tuple(map(Tensor.key, results))))
        arguments = [(name, None if tensor.weak else tensor.key()) for name, tensor in self.arguments]
        return Graph(tuple(arguments), tuple(table), tuple(nodes), tuple([tensor.id for tensor in outputs]))


def _key(size: Size) -> Any:
    return size if isinstance(size, int) else size.key


def to_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError as error:
        raise ArgumentError("an int operand is too large for a float") from error
