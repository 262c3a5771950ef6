"""What a forward kernel saves, so that its gradient need not work it out again.

A "save" node makes an op give its second result. In the gradient's graph, "restore" hands that back.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from roicomp.graph.graph import Graph, Node, TensorKey, as_argument
from roicomp.graph.workload import value_types

MOST_PIXELS = 2**31 - 1
"""Of a map whose winners can be saved."""


def _saved_type(node: Node) -> TensorKey | None:
    shape, element, layout = node.results[0]
    if node.op == "roi.pool":
        return shape, "int32", layout
    wide = "float64" if element == "float64" else "float32"
    if node.op == "roi.spatial_softmax":
        return shape, wide, layout
    if node.op == "roi.soft_argmax" and dict(node.attributes)["softmax"]:
        return (4, *shape[:2]), wide, layout
    return None


def worth_saving(graph: Graph, sources: Iterable[int] = ()) -> dict[int, TensorKey]:
    """For gradients of the watched values and `sources`: what each op can save, by its first result."""
    if any(node.op == "pull" for node in graph.nodes):
        return {}
    varying, found, id = set(sources), {}, 0
    for node in graph.nodes:
        if node.op == "watch" or any(operand in varying for _, ids in node.operands for operand in ids):
            varying.update(range(id, id + len(node.results)))
            if type := _saved_type(node):
                found[id] = type
        id += len(node.results)
    return found


def can_save(shapes: Iterable[Sequence[Any]]) -> bool:
    """Whether arguments of these shapes allow it."""
    return all([len(shape) < 4 or shape[-2] * shape[-1] <= MOST_PIXELS for shape in shapes])


def with_saves(graph: Graph, saves: dict[int, TensorKey], shared: bool) -> tuple[Graph, list[int]]:
    """The graph with the saved values among its results, and their positions there.

    A value that is a result already is not copied if it may be `shared`, as where changes to it are noticed.
    """
    nodes, outputs, positions, types = list(graph.nodes), list(graph.outputs), [], value_types(graph)
    for id, type in saves.items():
        if shared and id in outputs and types[id] == type:
            positions.append(outputs.index(id))
        else:
            positions.append(len(outputs))
            outputs.append(sum(len(node.results) for node in nodes))
            nodes.append(Node("save", (("input", (id,)),), (), (), (type,)))
    return graph._replace(nodes=tuple(nodes), outputs=tuple(outputs)), positions


def with_restores(graph: Graph, saves: dict[int, TensorKey]) -> Graph:
    """A graph that ends in a "pull", taking the saved values after its own arguments."""
    arguments, nodes = list(graph.arguments), []
    for id, key in saves.items():
        position = len(arguments)
        arguments.append(("saved", as_argument(key, position)))
        nodes.append(Node("restore", (("input", (id,)), ("saved", (~position,))), (), (), ()))
    first = next(k for k, node in enumerate(graph.nodes) if node.op == "pull")
    return graph._replace(
        arguments=tuple(arguments), nodes=(*graph.nodes[:first], *nodes, *graph.nodes[first:])
    )
