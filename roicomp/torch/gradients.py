"""The program that gives another's gradients. It adds a "pull" node, for `frontend.autodiff` to expand."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from roicomp.graph.graph import Exact, Graph, Node, as_argument
from roicomp.graph.saving import with_restores, with_saves, worth_saving
from roicomp.runtime.arrays import result_layout
from roicomp.trace.execution import Program, program_for


def _ignores_maps(node: Node, saved: bool) -> bool:
    """Whether the op's gradient does: it is linear, or its winners were saved."""
    if node.op == "roi.pool":
        return saved
    return isinstance(node.op, str) and dict(node.attributes).get("mode", "avg") == "avg"


@lru_cache(maxsize=1024)
def unread_maps(program: Program, wanted: tuple[bool, ...], saved: bool) -> frozenset[int]:
    """The arguments whose values the wanted gradients ignore: the maps of a box op that ends the graph.

    Autograd must not save those. As with torchvision, a model may free them, or change them in place.
    """
    graph = program.graph
    last = graph.nodes[-1] if graph.nodes else None
    maps = dict(last.operands).get("maps", ()) if last and _ignores_maps(last, saved) else ()
    elsewhere = {
        id
        for node in graph.nodes
        for name, ids in node.operands
        if node is not last or name != "maps"
        for id in ids
    }
    unread = frozenset(~id for id in maps if id < 0 and id not in elsewhere)
    return unread if all(k in unread for k, needed in enumerate(wanted) if needed) else frozenset()


def _without_values(graph: Graph, positions: Sequence[int]) -> tuple[Graph, dict[int, int]]:
    """Take only the shapes of these arguments, and use zeros for their values. Also give the zeros' ids."""
    arguments, zeros = list(graph.arguments), []
    for position in positions:
        name, key = arguments[position]
        assert key is not None
        shape, element, layout = key
        arguments[position] = name, ((*shape, 0), "uint8", "contiguous")
        result = (shape, element, result_layout(layout))
        zeros.append(Node("roi.full", (), (("value", Exact(0.0)),), (), (result,)))
    replaced = {~position: id for id, position in enumerate(positions)}

    def renumber(ids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(id + len(zeros) if id >= 0 else replaced.get(id, id) for id in ids)

    nodes = [
        node._replace(operands=tuple((name, renumber(ids)) for name, ids in node.operands))
        for node in graph.nodes
    ]
    return Graph(tuple(arguments), graph.sizes, (*zeros, *nodes), renumber(graph.outputs)), replaced


@lru_cache(maxsize=1024)
def gradient_program(
    program: Program, wanted: tuple[bool, ...], layouts: tuple[str | None, ...], saved: bool
) -> Program:
    """It takes the program's arguments, then a cotangent for each result that has a layout here, not None,
    then what `saving_program` has `saved`, if that ran.

    It gives a gradient for each wanted argument. For `unread_maps` it takes shape carriers.
    """
    graph, replaced = _without_values(program.graph, sorted(unread_maps(program, wanted, saved)))
    arguments, outputs, cotangents = list(graph.arguments), [], []
    for id, (shape, element, _), layout in zip(graph.outputs, program.outputs, layouts):
        if layout is not None:
            position = len(arguments)
            arguments.append(("grad", as_argument((shape, element, result_layout(layout)), position)))
            outputs.append(id)
            cotangents.append(~position)
    positions = [position for position, needed in enumerate(wanted) if needed]
    inputs = tuple(replaced.get(~position, ~position) for position in positions)
    keys: list[Any] = [program.graph.arguments[position][1] for position in positions]
    operands = (("inputs", inputs), ("outputs", tuple(outputs)), ("cotangents", tuple(cotangents)))
    types = tuple((shape, element, result_layout(layout)) for shape, element, layout in keys)
    pull = Node("pull", operands, (), (), types)
    first = sum(len(node.results) for node in graph.nodes)
    results = tuple(range(first, first + len(inputs)))
    graph = Graph(tuple(arguments), graph.sizes, (*graph.nodes, pull), results)
    if saved:
        graph = with_restores(graph, worth_saving(graph._replace(nodes=graph.nodes[:-1]), inputs))
    return program_for(graph, None, program.interpreted)


@lru_cache(maxsize=1024)
def saving_program(program: Program, wanted: tuple[bool, ...]) -> tuple[Program, list[int]]:
    """The program that also gives what is worth saving, and which of its results that is."""
    saves = worth_saving(program.graph, [~position for position, needed in enumerate(wanted) if needed])
    if not saves or program.schedule is not None or program.interpreted or program.kernel:
        return program, []  # a schedule or a kernel fits only the graph as it is
    graph, positions = with_saves(program.graph, saves, shared=True)
    return program_for(graph, None, False), positions
