"""Splitting a graph into a forward and a backward pass, for `rc.vjp` and for PyTorch's autograd alike.

The forward graph also gives the residuals that its ops declare: a "save" node asks an op for one. The
backward graph is the whole graph again, then a "restore" node for each residual, then a "pull" node.
Differentiation expands that, and whatever the gradients do not need is dropped.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from roicomp.graph.graph import Exact, Graph, Node, TensorKey, as_argument, value_types
from roicomp.runtime.arrays import result_layout
from roicomp_dialects.declarations import definition_of

MAX_SAVED_PIXELS = 2**31 - 1
"""The most pixels of a map whose residual can be saved, since an argmax is an int32."""

Cotangent = tuple[int, str, str]
"""The id of a result, and its cotangent's element type and layout."""


def can_save(shapes: Iterable[Sequence[Any]]) -> bool:
    """Whether arguments of these shapes allow residuals."""
    return all([len(shape) < 4 or shape[-2] * shape[-1] <= MAX_SAVED_PIXELS for shape in shapes])


@dataclass(frozen=True, eq=False)
class Split:
    graph: Graph
    inputs: tuple[int, ...]
    """The ids of the values whose gradients are wanted."""
    forward: Graph
    """It gives the graph's results first."""
    residuals: dict[int, int]
    """By the id of an op's first result, the position of its residual among `forward`'s results."""
    unread: frozenset[int]
    """The positions of the arguments whose values the gradients ignore. A caller need not keep those."""

    def backward(self, cotangents: Sequence[Cotangent]) -> Graph:
        """From the graph's arguments, the cotangents and the residuals to a gradient for each input.

        In place of an `unread` argument it takes an empty uint8 array with one more axis, for its shape.
        """
        builder = _Builder(self.graph.arguments)
        for position in sorted(self.unread):
            builder.replace_by_zeros(position)
        builder.extend(self.graph.nodes)
        types, saved_types, seeds = value_types(self.graph), value_types(self.forward), []
        for id, element, layout in cotangents:
            shape, wanted, _ = types[id]
            seed = builder.argument("cotangent", (shape, element, layout))
            if element != wanted:
                seed = builder.add("roi.cast", [(shape, wanted, result_layout(layout))], input=[seed])
            seeds.append(seed)
        for id, position in self.residuals.items():
            saved = builder.argument("saved", saved_types[self.forward.outputs[position]])
            builder.add("restore", [], input=builder.renumbered([id]), saved=[saved])
        gradients: list[Any] = [(*types[id][:2], result_layout(types[id][2])) for id in self.inputs]
        inputs, outputs = map(builder.renumbered, (self.inputs, [id for id, _, _ in cotangents]))
        first = builder.add("pull", gradients, inputs=inputs, outputs=outputs, cotangents=seeds)
        return builder.graph(self.graph.sizes, range(first, first + len(gradients)))


def split_vjp(graph: Graph, inputs: tuple[int, ...], save: bool, share: bool = False) -> Split:
    """Without `save`, the backward pass computes all that it needs again.

    With `share`, a residual that is a result already is not copied: the caller notices changes to it.
    """
    builder, outputs, residuals = _Builder(graph.arguments), list(graph.outputs), {}
    builder.extend(graph.nodes)
    types = value_types(graph)
    for id, key in (_residual_types(graph, inputs) if save else {}).items():
        if share and id in outputs and types[id] == key:
            residuals[id] = outputs.index(id)
        else:
            residuals[id] = len(outputs)
            outputs.append(builder.add("save", [key], input=[id]))
    unread = _unread_arguments(graph, inputs, bool(residuals))
    return Split(graph, inputs, builder.graph(graph.sizes, outputs), residuals, unread)


def _residual_types(graph: Graph, inputs: Iterable[int]) -> dict[int, TensorKey]:
    """The residual of each op that the inputs' gradients pass through, by the id of its first result."""
    if any(node.op == "pull" for node in graph.nodes):
        return {}
    varying, found, id = set(inputs), {}, 0
    for node in graph.nodes:
        if any(operand in varying for _, ids in node.operands for operand in ids):
            varying.update(range(id, id + len(node.results)))
            shape, element, layout = node.results[0]
            if (op := definition_of(node.op)) and (residual := op.residual(node.options, shape, element)):
                found[id] = tuple(residual[0]), residual[1], layout
        id += len(node.results)
    return found


def _unread_arguments(graph: Graph, inputs: Sequence[int], saved: bool) -> frozenset[int]:
    """The arguments that only the last op reads, and whose values its gradient ignores.

    If any other gradient is wanted there are none, since that one may read them.
    """
    last = graph.nodes[-1] if graph.nodes else None
    if last is None or (op := definition_of(last.op)) is None:
        return frozenset()
    ignored = op.gradient_ignores(last.options, saved)
    groups = [(node is last and name == ignored, ids) for node in graph.nodes for name, ids in node.operands]
    read = {id for is_ignored, ids in groups if not is_ignored for id in ids}
    unread = {id for is_ignored, ids in groups if is_ignored for id in ids if id < 0} - read
    return frozenset(~id for id in unread) if unread.issuperset(inputs) else frozenset()


class _Builder:
    """A graph that is made from another's arguments and nodes, and from new ones."""

    def __init__(self, arguments: Sequence[tuple[str, Any]]):
        self.arguments = list(arguments)
        self.nodes: list[Node] = []
        self.count = 0
        self.zeros: dict[int, int] = {}
        """The ids of replaced arguments, and of the values that stand for them."""

    def argument(self, name: str, key: TensorKey) -> int:
        self.arguments.append((name, as_argument(key, len(self.arguments))))
        return ~(len(self.arguments) - 1)

    def add(
        self, op: str, results: Sequence[TensorKey], attributes: Any = (), **operands: Sequence[int]
    ) -> int:
        """Gives the id of the node's first result."""
        groups = tuple((name, tuple(ids)) for name, ids in operands.items())
        self.nodes.append(Node(op, groups, attributes, (), tuple(results)))
        self.count += len(results)
        return self.count - len(results)

    def replace_by_zeros(self, position: int) -> None:
        name, (shape, element, layout) = self.arguments[position]
        self.arguments[position] = name, ((*shape, 0), "uint8", "contiguous")
        result = (shape, element, result_layout(layout))
        self.zeros[~position] = self.add("roi.full", [result], (("value", Exact(0.0)),))

    def renumbered(self, ids: Iterable[int]) -> tuple[int, ...]:
        """The other graph's ids, in this one. The zeros come before all its nodes."""
        return tuple(id + len(self.zeros) if id >= 0 else self.zeros.get(id, id) for id in ids)

    def extend(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            operands = tuple((name, self.renumbered(ids)) for name, ids in node.operands)
            self.nodes.append(node._replace(operands=operands))
            self.count += len(node.results)

    def graph(self, sizes: Any, outputs: Iterable[int]) -> Graph:
        return Graph(tuple(self.arguments), sizes, tuple(self.nodes), tuple(outputs))
