"""A graph's sizes in one call, and the variant of its kernel that suits them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roicomp.graph.graph import FOLD, Graph, SizeKey, TensorKey
from roicomp.runtime.variants import BoxWork, MapWork, choose_variant
from roicomp_dialects.limits import PADDING_BYTES

VECTOR_CHANNELS = 16

Shapes = Sequence[Sequence[Any]]
"""For each argument, its shape. A float has (), and a size that is not known is None."""


def value_types(graph: Graph) -> list[Any]:
    """The type of each value, indexed by its id: the arguments are at the end, where ~k finds them."""
    results = [result for node in graph.nodes for result in node.results]
    return results + [key for _, key in reversed(graph.arguments)]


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


def _outgrows_padding(maps: Shapes) -> bool:
    """Whether a float32 tile of a whole image would go unpadded, which is slow to add to."""
    channels = maps[0][1]
    padded = (1 << (channels - 1).bit_length()) * max(h * w for _, _, h, w in maps)
    return channels < VECTOR_CHANNELS and 4 * (padded - sum(map(math.prod, maps))) > PADDING_BYTES


def variant_for(graph: Graph, shapes: Shapes) -> str:
    types, shape_of = value_types(graph), shape_reader(graph, shapes)
    workloads: list[BoxWork | MapWork] = []
    for node in graph.nodes:
        operands = {name: [types[id] for id in ids] for name, ids in node.operands}
        if "maps" in operands:
            maps, count = list(map(shape_of, operands["maps"])), shape_of(operands["boxes"][0])[0]
            if count is not None and not any(None in shape for shape in maps):
                options = dict(node.attributes)
                rows, columns = options["size"]
                pixels = sum(n * h * w for n, _, h, w in maps)
                pooled = operands["cotangent"][0] if operands.get("cotangent") else node.results[0]
                channels = shape_of(pooled)[1]
                side = max(size for shape in maps for size in shape[2:])
                fixed = bool(options.get("ratio") or options.get("method"))
                sizes = (count, rows * columns, pixels, channels, channels != maps[0][1], side, fixed)
                workloads.append(BoxWork(*sizes, _outgrows_padding(maps)))
        elif "temperature" in operands:
            height, width = shape_of(operands["input"][0])[2:]
            if height is not None and width is not None:
                workloads.append(MapWork(height * width))
    return choose_variant(workloads)
