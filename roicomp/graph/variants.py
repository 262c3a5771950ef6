"""A graph's sizes in one call, and the variant of its kernel that suits them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from roicomp.graph.graph import FOLD, Graph, SizeKey, TensorKey, value_types
from roicomp_dialects.declarations import definition_of
from roicomp_dialects.declarations.base import resolve
from roicomp_dialects.declarations.sampling import SamplingDef
from roicomp_dialects.declarations.size_classes import VARIANTS, Sizes, choose_variant

Op = TypeVar("Op")
Shapes = Sequence[Sequence[Any]]
"""For each argument, its shape. A float has (), and a size that is not known is None."""


def shape_reader(
    graph: Graph, shapes: Shapes, fold: Mapping[str, Callable[[Any, Any], Any]] = FOLD
) -> Callable[[TensorKey], list[Any]]:
    """A function from a value's type to its shape, in a call with arguments of these shapes."""
    rows: list[Any] = []

    def size(key: SizeKey) -> Any:
        if isinstance(key, int):
            return key
        return rows[key[0]] if len(key) == 1 else shapes[key[0]][key[1]]

    for operation, a, b in graph.sizes:
        x, y = size(a), size(b)
        rows.append(None if x is None or y is None else fold[operation](x, y))
    return lambda key: list(map(size, key[0]))


def leading_ops(declared: Sequence[tuple[Op, Any]]) -> list[tuple[Op, Any]]:
    """Of ops with their definitions, those that may choose the variant:
    the sampling ops, or failing those any that have size classes.

    The others stay "dense". So a graph has few variants, however many ops it has.
    """
    sampling = [(op, definition) for op, definition in declared if isinstance(definition, SamplingDef)]
    return sampling or [
        (op, definition) for op, definition in declared if definition and definition.size_classes
    ]


def sizes_of(
    definition: Any, options: Any, maps: Shapes, result: Sequence[Any], backward: bool, saved: bool
) -> Sizes:
    """What a leading op's size classes go by. The `result` of a gradient is its cotangent."""
    if isinstance(definition, SamplingDef):
        follows = backward and bool(definition.residual_flag)
        samples = resolve(definition.samples, options)
        searches = backward and not (definition.is_linear(options) or (follows and saved))
        return Sizes(maps, result, samples, backward, searches, follows and saved, follows and not saved)
    return Sizes([[1, 1, *maps[0][2:]]], maps[0][2:])


def variant_for(graph: Graph, shapes: Shapes) -> str:
    """The size class of the op that has the most work, of those whose sizes are known."""
    types, shape_of = value_types(graph), shape_reader(graph, shapes)
    known, saved = [], any([node.op == "restore" for node in graph.nodes])
    backward = any([node.op == "pull" or dict(node.operands).get("cotangent") for node in graph.nodes])
    for node, definition in leading_ops([(node, definition_of(node.op)) for node in graph.nodes]):
        operands = dict(node.operands)
        maps = [shape_of(types[id]) for id in operands.get("maps") or operands["input"]]
        result = types[operands["cotangent"][0]] if operands.get("cotangent") else node.results[0]
        sizes = sizes_of(definition, node.options, maps, shape_of(result), backward, saved)
        if not any([None in shape for shape in (*sizes.maps, sizes.result)]):
            known.append((definition.size_classes, sizes))
    return VARIANTS[choose_variant(known)]
