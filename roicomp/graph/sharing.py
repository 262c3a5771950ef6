"""Graphs that give the same results as a traced one, and whose kernels serve more calls.

Each choice depends on a call's own arguments, never on what has been compiled before.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np

from roicomp.graph.graph import Graph, Node, TensorKey, as_argument, value_types
from roicomp.graph.variants import Shapes, shape_reader
from roicomp.runtime.arrays import FLOATS
from roicomp.runtime.converting import Test
from roicomp_dialects.declarations import definition_of
from roicomp_dialects.declarations.base import resolve
from roicomp_dialects.declarations.image_ops import PASTE_MASKS
from roicomp_dialects.declarations.sampling import SamplingDef
from roicomp_dialects.declarations.sampling_ops import ANY_SIZE, CROP_AND_RESIZE
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS, is_handful

MOVES = ("roi.slice", "roi.reshape")
"""The ops that split a table of boxes into coordinates and batch indices."""

MEANINGS = {"index", "fraction"}
"""Of numbers in boxes: a batch index, and a coordinate from 0 to 1."""

EXACT_INDICES = 2**24
"""Of images. A batch index past this does not survive as a float32."""

NO_CALL, TINY_CALL, SMALL_CALL, ANY_CALL = -1, 100, 2048, math.inf
"""Rows of bins, over all boxes and channels."""
MANY_MASKS = 64
"""Boxes. A kernel of its own shrinks them twice as fast, and training asks for one size only."""
LONG_ROW, FILLED_ROW = 12, 7
"""Bins."""
PIXELS_PER_SAMPLE, NARROW_MAP = 20, 64
"""Across a box. Where there may be more, a kernel that knows its size reads just the pixels that it taps."""


def with_usual_boxes(graph: Graph) -> tuple[Graph, dict[int, Test]]:
    """Arguments that serve only as boxes become contiguous, in the type that geometry would cast them to.

    Also gives the tests that some arguments must pass, since a cast would hide an error in them.
    """
    types, wanted = value_types(graph), {id: {""} for id in graph.outputs}
    first_results = [0]
    for node in graph.nodes:
        first_results.append(first_results[-1] + len(node.results))
    for node, first in reversed(list(zip(graph.nodes, first_results))):
        for group, ids in node.operands:
            for position, id in enumerate(ids):
                uses = wanted.get(first, set()) if node.op in MOVES else _uses(node, group, position, types)
                wanted.setdefault(id, set()).update(uses)
    elements = {id: element for id, uses in wanted.items() if id < 0 and (element := _usual(uses, types[id]))}
    tests = {~id: test for id in elements if (test := _test_for(wanted[id], types[id][1]))}
    nodes = []
    for node, first in zip(graph.nodes, first_results):
        if node.op in MOVES and (element := elements.get(node.operands[0][1][0])):
            elements[first] = element
            node = node._replace(results=((node.results[0][0], element, "contiguous"),))
        nodes.append(node)
    arguments = [
        (name, (key[0], elements[~k], "contiguous") if key and ~k in elements else key)
        for k, (name, key) in enumerate(graph.arguments)
    ]
    return graph._replace(arguments=tuple(arguments), nodes=tuple(nodes)), tests


def _uses(node: Node, group: str, position: int, types: Sequence[TensorKey]) -> set[str]:
    """The type that an operand is read as, any of MEANINGS that it has, or "" for any other use."""
    definition, operands = definition_of(node.op), dict(node.operands)
    if node.op == "roi.nms" and group != "threshold":
        element = types[operands[group][0]][1]
        return {"float32" if group == "boxes" and element != "float64" else element}
    is_place = definition is PASTE_MASKS and (group, position) == ("params", 1)
    if not isinstance(definition, SamplingDef) or (group not in ("boxes", "batch") and not is_place):
        return {""}
    if group == "batch":
        return {"index"}
    real = "float64" if types[operands["maps"][0]][1] == "float64" else "float32"
    return {real, "fraction"} if definition is CROP_AND_RESIZE else {real}


def _usual(uses: set[str], key: TensorKey | None) -> str | None:
    if key is None or not uses or "" in uses or len(uses - MEANINGS) > 1:
        return None
    return next(iter(uses - MEANINGS), "int64")


def _test_for(uses: set[str], element: str) -> Test | None:
    if uses == {"index"} and (element in FLOATS or element == "uint64"):
        return lambda x: bool(((np.abs(x) <= EXACT_INDICES) & (np.trunc(x) == x)).all())
    if "fraction" in uses and element not in FLOATS:  # the kernel for integers checks that they are no pixels
        return lambda x: bool((x <= 2).all())
    return None


class AnySize:
    """For a lone op or its gradient, the graph that serves any output size and channel count.

    That takes P and Q as the shape [P, Q, 0] of one more argument. The channel count stays compiled in only
    for crops of a picture, whose few interleaved channels are picked apart by shuffles.
    """

    def __init__(self, graph: Graph, op: Node):
        self.original, self.op = graph, op
        self.definition = cast(SamplingDef, definition_of(op.op))
        self.maps = value_types(graph)[dict(op.operands)["maps"][0]]
        self.bins = (self.maps[0][1], *op.options["size"])
        # A gradient that is an op of its own has no maps, and its result says how they lie.
        self.interleaved = "channels" in (op.results[0] if "wrt" in op.options else self.maps)[2]
        self.is_gradient = "wrt" in op.options or graph.nodes[-1].op == "pull"
        self.searches = not self.definition.is_linear(op.options) and (
            self.is_gradient or len(graph.outputs) > 1
        )
        """Whether it finds or follows each bin's argmax."""
        blends = self.definition.is_linear(op.options) and not self.is_gradient
        self.crops_picture = blends and self.interleaved and self.bins[0] <= FEW_CHANNELS

    @classmethod
    def of(cls, graph: Graph) -> "AnySize | None":
        types = value_types(graph)
        ops = [node for node in graph.nodes if not _only_serves(node, types)]
        if len(ops) != 1 or definition_of(ops[0].op) not in ANY_SIZE:
            return None
        shared = cls(graph, ops[0])
        plane = shared.maps[0][1:]
        if 0 in shared.bins or int in map(type, plane[1:]) or ops[0].options.get("mode", "avg") != "avg":
            return None
        # Each tensor must be a table of boxes, maps or bins, and an argument must give the channel count.
        shapes = [key[0] for key in types if key and len(key[0]) > 2]
        known = all([shape[1:] == shared.bins or shape[1:4] == plane for shape in shapes])
        return shared if known and any([key and len(key[0]) > 2 for _, key in graph.arguments]) else None

    @cached_property
    def graph(self) -> Graph:
        original, op, last = self.original, self.op, len(self.original.arguments)
        first = next(k for k, (_, key) in enumerate(original.arguments) if key and len(key[0]) > 2)
        channels = self.bins[0] if self.crops_picture else (first, 1)

        def widened(key: TensorKey) -> TensorKey:
            shape, element, layout = key
            rest = ((last, 0), (last, 1)) if shape[1:] == self.bins else shape[2:]
            return ((shape[0], channels, *rest), element, layout) if len(shape) > 2 else key

        twin = op._replace(
            op=ANY_SIZE[self.definition].name,
            operands=(*op.operands, ("params", (~last,))),
            attributes=tuple((name, value) for name, value in op.attributes if name != "size"),
        )
        nodes = [twin if node is op else node for node in original.nodes]
        nodes = [node._replace(results=tuple(map(widened, node.results))) for node in nodes]
        arguments = [
            (name, key and as_argument(widened(key), k)) for k, (name, key) in enumerate(original.arguments)
        ]
        size = ("output_size", (((last, 0), (last, 1), 0), "uint8", "contiguous"))
        return original._replace(arguments=(*arguments, size), nodes=tuple(nodes))

    def suits(self, shapes: Shapes, variant: str) -> bool:
        """Whether this call takes at most about 1.3 times as long as on a kernel of its own."""
        shape_of, (channels, rows, _) = shape_reader(self.original, shapes), self.bins
        boxes = shape_of(value_types(self.original)[dict(self.op.operands)["boxes"][0]])[0]
        return boxes * channels * rows <= self._most_work(variant == "sparse", shape_of(self.maps)[3])

    def _most_work(self, sparse: bool, width: int) -> float:
        """In rows of bins. With few boxes on a map, a kernel of its own has little to gain from vectors."""
        (channels, rows, columns), few = self.bins, self.bins[0] <= FEW_CHANNELS
        if self.searches:
            if few and sparse and not self.interleaved:
                return SMALL_CALL
            return TINY_CALL if self.is_gradient or channels == 1 or not few else NO_CALL
        if self.interleaved and not self.crops_picture:
            return TINY_CALL if few else SMALL_CALL
        if self.is_gradient:
            return ANY_CALL if channels == 1 or (sparse and few) else SMALL_CALL if sparse else TINY_CALL
        ratio = resolve(self.definition.samples, self.op.options) or 0
        if is_handful(channels, rows * columns, ratio**2):
            return TINY_CALL
        widest = max(ratio * columns * PIXELS_PER_SAMPLE, NARROW_MAP) // (2 if self.interleaved else 1)
        if ratio and width > widest:
            return NO_CALL
        if channels == 1 and not ratio and self.definition.is_linear(self.op.options):
            return MANY_MASKS * rows
        if few:
            return ANY_CALL if columns >= LONG_ROW or channels == 1 else TINY_CALL
        return SMALL_CALL if sparse and columns >= FILLED_ROW else TINY_CALL


def _only_serves(node: Node, types: Sequence[TensorKey]) -> bool:
    """Whether it prepares an op's boxes or scale, or is a step in taking the gradient for a map."""
    ranks = {len(shape) for shape, _, _ in node.results}
    if node.op in MOVES:
        return max(*ranks, len(types[node.operands[0][1][0]][0])) <= 2
    return node.op == "roi.full" or (node.op in ("watch", "save", "restore", "pull") and ranks <= {4})
