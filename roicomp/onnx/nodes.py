"""Reading a model's nodes, and what a matcher gives for those that a kernel can replace."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from roicomp.compiler.driver import Lowered
from roicomp.runtime.arrays import FLOATS, Spec
from roicomp.trace.functions import jit


class Mismatch(Exception):
    """Why some nodes are not known to compute what a kernel does."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Mismatch(reason)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def operand(node: ir.Node, position: int) -> ir.Value:
    value = node.inputs[position] if position < len(node.inputs) else None
    if value is None:
        raise Mismatch(f"a {node.op_type} lacks input {position}")
    return value


def has_operand(node: ir.Node, position: int) -> bool:
    return position < len(node.inputs) and node.inputs[position] is not None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    if name not in node.attributes:
        return default
    value = node.attributes[name].value
    require(default is None or type(value) is type(default), f"a {node.op_type}'s {name} has the wrong type")
    return value


def origin(value: ir.Value) -> ir.Value:
    """The value that this one is a plain copy of, or itself."""
    while node := value.producer():
        same_type = is_op(node, "Cast") and attribute(node, "to") == operand(node, 0).dtype
        if not (same_type or is_op(node, "Identity") or (is_op(node, "Concat") and len(node.inputs) == 1)):
            break
        value = operand(node, 0)
    return value


def producer(value: ir.Value, role: str, *op_types: str) -> ir.Node:
    """The node that computes the value, which must be one of these ops."""
    node = origin(value).producer()
    if node is None or not is_op(node, *op_types):
        raise Mismatch(f"no {' or '.join(op_types)} gives {role}")
    return node


def constant(value: ir.Value) -> np.ndarray | None:
    """The value, if it is constant. An initializer that is also an input is not, being a default."""
    value = origin(value)
    is_constant = is_op(value.producer(), "Constant") or not (value.producer() or value.is_graph_input())
    tensor = ir.convenience.get_const_tensor(value) if is_constant else None
    return None if tensor is None else tensor.numpy()


def is_number(value: ir.Value, number: float) -> bool:
    array = constant(value)
    return array is not None and array.shape in ((), (1,)) and array.item() == number


def integers(node: ir.Node, position: int, name: str = "", default: Iterable[int] | None = None) -> list[int]:
    """A constant input, which older opsets have as the attribute `name`."""
    if has_operand(node, position):
        array = constant(operand(node, position))
        found = None if array is None or array.dtype.kind != "i" else array.ravel().tolist()
    else:
        found = attribute(node, name, ()) or default
    if found is None:
        raise Mismatch(f"input {position} of a {node.op_type} is not constant")
    return list(found)


def float_type(value: ir.Value, role: str) -> str:
    require(value.dtype not in (None, ir.DataType.UNDEFINED), f"the model does not give the type of {role}")
    name = value.dtype.numpy().name  # type: ignore[union-attr]
    require(name in FLOATS, f"{role} holds {name}")
    return name


def map_spec(value: ir.Value) -> Spec:
    """A kernel is compiled for one count of channels. The other sizes stay dynamic."""
    dtype, shape = float_type(value, "its input"), value.shape
    require(shape is None or len(shape) == 4, "its input is not [N, C, H, W]")
    if shape is None or not isinstance(channels := shape[1], int):
        raise Mismatch("the model does not fix the number of its input's channels")
    return Spec((None, channels, None, None), dtype)


class Nodes(list[ir.Node]):
    """New nodes, not yet in a graph. `names` gives names that the model does not use."""

    def __init__(self, names: Iterator[str]):
        self._names = names

    def put(self, node: ir.Node) -> ir.Value:
        self.append(node)
        node.name, node.outputs[0].name = node.name or next(self._names), next(self._names)
        return node.outputs[0]

    def constant(self, numbers: Sequence[int] | int) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.array(numbers, np.int64)))

    def add(self, op_type: str, *inputs: ir.Value | Sequence[int] | int, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        return self.put(ir.node(op_type, values, attributes))


@dataclass(frozen=True)
class Operator:
    """A kernel, before it is compiled: `function` of arrays like `specs`, with constant `options`."""

    name: str
    function: Callable[..., Any] = field(repr=False)
    specs: tuple[Spec, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, name: str, function: Any, specs: Sequence[Spec], options: Mapping[str, Any]) -> "Operator":
        return cls(name, function, tuple(specs), tuple(options.items()))

    def lower(self, target: str) -> Lowered[Any]:
        return jit(partial(self.function, **dict(self.options))).lower(*self.specs, target=target)


@dataclass(frozen=True)
class Match:
    """`result` is the operator's for the inputs that `make_inputs` gives."""

    operator: Operator
    result: ir.Value
    samplers: Sequence[ir.Node]
    """The RoiAlign, MaxRoiPool or GridSample nodes whose work it does."""
    make_inputs: Callable[[Nodes], Sequence[ir.Value]]
    make_guard: Callable[[Nodes], ir.Value] | None = None
    """Gives a bool that must be true as well, where the proof rests on sizes known only at run time."""
