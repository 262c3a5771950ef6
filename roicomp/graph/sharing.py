"""Graphs that give the same results as a traced one, and whose kernels serve more calls.

Each choice depends on a call's own arguments, never on what has been compiled before.
"""

from collections.abc import Sequence

from roicomp.graph.graph import Graph, Node, TensorKey, value_types
from roicomp.graph.workload import Shapes, shape_reader
from roicomp.runtime.arrays import FLOATS
from roicomp_dialects.declarations import definition_of
from roicomp_dialects.declarations.image_ops import PASTE_MASKS
from roicomp_dialects.declarations.sampling import SamplingDef
from roicomp_dialects.declarations.sampling_ops import ALIGN, ALIGN_ANY_SIZE, CROP_AND_RESIZE
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

MOVES = ("roi.slice", "roi.reshape")
"""The ops that split a table of boxes into coordinates and batch indices."""

EXACT_INDICES = 2**24
"""Of images. A batch index past this does not survive as a float32."""

TINY_CALL, SMALL_CALL = 100, 2048
"""Rows of bins, over all boxes and channels."""
LONG_ROW, FILLED_ROW = 12, 7
"""Bins."""
PIXELS_PER_SAMPLE = 20
"""Across a box. Where there may be more, a kernel that knows its size reads just the pixels that it taps."""


def with_usual_boxes(graph: Graph) -> Graph:
    """Arguments that serve only as boxes become contiguous, in the type that geometry would cast them to."""
    types, wanted = value_types(graph), {id: {""} for id in graph.outputs}
    first_results = [0]
    for node in graph.nodes:
        first_results.append(first_results[-1] + len(node.results))
    for node, first in reversed(list(zip(graph.nodes, first_results))):
        for group, ids in node.operands:
            for position, id in enumerate(ids):
                uses = wanted.get(first, set()) if node.op in MOVES else {_use(node, group, position, types)}
                wanted.setdefault(id, set()).update(uses)
    elements = {id: element for id, uses in wanted.items() if id < 0 and (element := _usual(uses, types[id]))}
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
    return graph._replace(arguments=tuple(arguments), nodes=tuple(nodes))


def _use(node: Node, group: str, position: int, types: Sequence[TensorKey]) -> str:
    """The type that an operand is read as, "index" for batch indices, or "" for any other use."""
    definition, operands = definition_of(node.op), dict(node.operands)
    if node.op == "roi.nms" and group != "threshold":
        element = types[operands[group][0]][1]
        return "float32" if group == "boxes" and element != "float64" else element
    if not isinstance(definition, SamplingDef):
        return ""
    is_place = definition is PASTE_MASKS and (group, position) == ("params", 1)
    if group not in ("boxes", "batch") and not is_place:
        return ""
    if definition is CROP_AND_RESIZE and group == "boxes" and types[operands[group][0]][1] not in FLOATS:
        return ""  # its kernel checks that integers are no pixels
    is_double = types[operands["maps"][0]][1] == "float64"
    return "index" if group == "batch" else "float64" if is_double else "float32"


def _usual(uses: set[str], key: TensorKey | None) -> str | None:
    if key is None or "" in uses or len(uses - {"index"}) > 1:
        return None
    if uses == {"index"}:
        return key[1] if key[1] in FLOATS or key[1] == "uint64" else "int64"
    return next(iter(uses - {"index"}), None)


def with_any_size(graph: Graph) -> Graph | None:
    """For a lone RoIAlign: the graph that takes P and Q as the shape [P, Q, 0] of one more argument.

    The maps' channel count is dynamic too, unless they are channels-last.
    """
    if [node.op for node in graph.nodes if node.op not in (*MOVES, "roi.full")] != [ALIGN.name]:
        return None
    *others, node = graph.nodes
    types, position = value_types(graph), len(graph.arguments)
    if node.op != ALIGN.name:
        return None
    operands, options = dict(node.operands), node.options
    (maps,), ((shape, element, layout),) = operands["maps"], node.results
    if maps >= 0 or graph.outputs != (len(others),) or layout != "contiguous" or "wrt" in options:
        return None
    is_shared = any(maps in ids for other in others for _, ids in other.operands)
    if options["mode"] != "avg" or 0 in shape or is_shared:
        return None
    sizes, pixels, maps_layout = types[maps]
    channels = shape[1] if "channels" in maps_layout else (~maps, 1)
    arguments = [
        *graph.arguments,
        ("output_size", (((position, 0), (position, 1), 0), "uint8", "contiguous")),
    ]
    arguments[~maps] = arguments[~maps][0], ((sizes[0], channels, *sizes[2:]), pixels, maps_layout)
    shared = Node(
        ALIGN_ANY_SIZE.name,
        (*node.operands, ("params", (~position,))),
        tuple((name, value) for name, value in node.attributes if name != "size"),
        (),
        (((shape[0], channels, (position, 0), (position, 1)), element, layout),),
    )
    return graph._replace(arguments=tuple(arguments), nodes=(*others, shared))


def suits_any_size(graph: Graph, shapes: Shapes, variant: str) -> bool:
    """Whether this call takes at most about 1.3 times as long on the kernel of `with_any_size(graph)`."""
    node, shape_of = graph.nodes[-1], shape_reader(graph, shapes)
    maps = value_types(graph)[dict(node.operands)["maps"][0]]
    boxes, channels, rows, columns = shape_of(node.results[0])
    interleaved, samples = "channels" in maps[2], node.options["ratio"] * columns
    if samples and shape_of(maps)[3] > samples * PIXELS_PER_SAMPLE // (2 if interleaved else 1):
        return False
    if interleaved:
        return channels <= FEW_CHANNELS and columns >= LONG_ROW
    if channels <= FEW_CHANNELS and (columns >= LONG_ROW or channels == 1):
        return True
    return boxes * channels * rows <= (
        SMALL_CALL if variant == "sparse" and columns >= FILLED_ROW else TINY_CALL
    )
