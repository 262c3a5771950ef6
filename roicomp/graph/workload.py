"""A graph's sizes in one call, and the variant of its kernel that suits them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roicomp.graph.graph import FOLD, Graph, Node, SizeKey, TensorKey, value_types
from roicomp_dialects.declarations import definition_of
from roicomp_dialects.declarations.base import resolve
from roicomp_dialects.declarations.sampling import SamplingDef
from roicomp_dialects.declarations.size_classes import SizeClasses, Sizes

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


def _leading_ops(graph: Graph) -> list[tuple[Node, SizeClasses]]:
    """The ops that may choose the variant: the sampling ops, or failing those any that have size classes.

    The others stay "dense". So a graph has at most three variants, however many ops it has.
    """
    declared = [(node, definition_of(node.op)) for node in graph.nodes]
    sampling = [(node, op.size_classes) for node, op in declared if isinstance(op, SamplingDef)]
    return sampling or [(node, op.size_classes) for node, op in declared if op and op.size_classes]


def variants_of(graph: Graph) -> list[str]:
    """All that `variant_for` can give."""
    return list(
        dict.fromkeys(["dense", *(name for _, classes in _leading_ops(graph) for name, _ in classes)])
    )


def variant_for(graph: Graph, shapes: Shapes) -> str:
    """The size class of the op that has the most work."""
    types, shape_of = value_types(graph), shape_reader(graph, shapes)
    most, variant = -1, "dense"
    for node, classes in _leading_ops(graph):
        operands = {name: [shape_of(types[id]) for id in ids] for name, ids in node.operands}
        if isinstance(op := definition_of(node.op), SamplingDef):
            (result,) = operands.get("cotangent") or [shape_of(node.results[0])]
            sizes = Sizes(operands["maps"], result, resolve(op.samples, node.options))
        else:
            sizes = Sizes([[1, 1, *operands["input"][0][2:]]], operands["input"][0][2:])
        if not any(None in shape for shape in (*sizes.maps, sizes.result)) and math.prod(sizes.result) > most:
            most = math.prod(sizes.result)
            variant = next((name for name, holds in classes if holds(sizes)), "dense")
    return variant
