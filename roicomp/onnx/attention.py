"""Matching multi-scale deformable attention, which PyTorch exports as a GridSample for each level.

    ReduceSum(Concat(GridSample(a level of value, its part of 2 * locations - 1), ...) * weights)

Between those nodes data only moves. The proof follows it, and compares each view with what attention reads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import sympy

from roicomp.onnx.nodes import (
    Match,
    Nodes,
    Operator,
    attribute,
    float_type,
    integers,
    is_number,
    is_op,
    operand,
    origin,
    producer,
    require,
)
from roicomp.onnx.samplers import grid_options, is_sampler
from roicomp.onnx.sizes import Shape, Size, quotient
from roicomp.onnx.views import MOVES, Run, View, Views, moves_to
from roicomp.ops.point_ops import deformable_attention
from roicomp.runtime.arrays import Spec

_OPTIONS = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": False}


class _Read(NamedTuple):
    """What a node reads of a tensor from outside the subgraph."""

    source: ir.Value
    view: View


def _parts(sampled: ir.Value) -> Sequence[ir.Value]:
    """The levels' samples, which a Concat joins if there are several."""
    node = moves_to(sampled)[0].producer()
    return (
        [operand(node, k) for k in range(len(node.inputs))] if node and is_op(node, "Concat") else [sampled]
    )


def _sampler(part: ir.Value) -> ir.Node | None:
    node = moves_to(part)[0].producer()
    return node if node and is_sampler(node) and node.op_type == "GridSample" else None


def _factors(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The samples and the weights, if the node sums their product."""
    product = origin(operand(node, 0)).producer() if is_op(node, "ReduceSum") else None
    if product and is_op(product, "Mul"):
        a, b = operand(product, 0), operand(product, 1)
        return next(((x, y) for x, y in ((a, b), (b, a)) if all(map(_sampler, _parts(x)))), None)
    return None


def ends_attention(node: ir.Node) -> bool:
    return _factors(node) is not None


def _read(views: Views, source: ir.Value, steps: list[ir.Value]) -> _Read:
    """A leading Reshape moves no data, so it can be the source. It must fix all but two of its sizes."""
    while steps and is_op(steps[0].producer(), "Reshape") and (shape := steps[0].shape) is not None:
        if sum(not isinstance(size, int) for size in shape) > 2:
            break
        source, *steps = steps
    return _Read(source, views.follow(source, steps))


def _read_locations(views: Views, grid: ir.Value) -> _Read:
    reason = "its grid is not 2 * locations - 1"
    shifted, after = moves_to(grid)
    shift = producer(shifted, "its grid", "Sub", "Add")
    require(is_number(operand(shift, 1), 1 if shift.op_type == "Sub" else -1), reason)
    doubled, between = moves_to(operand(shift, 0))
    a, b = (operand(producer(doubled, "its grid", "Mul"), k) for k in (0, 1))
    require(is_number(a, 2) or is_number(b, 2), reason)
    source, before = moves_to(a if is_number(b, 2) else b)
    return _read(views, source, [*before, doubled, *between, shifted, *after])


def _join(views: Views, sampled: ir.Value, rows: Size) -> View:
    """The view of a dense [rows, points] that holds each level's samples in turn."""
    joined, steps = moves_to(sampled)
    if (concat := joined.producer()) and is_op(concat, "Concat"):
        axis, shapes = attribute(concat, "axis", 0), list[Shape]()
        for source, moves in map(moves_to, _parts(sampled)):
            view = views.follow(source, moves)
            leading = views.resolved(sympy.prod(view.shape[:axis]) - rows) == 0
            require(leading and views.keeps_order(view, source), "it does not join the levels' points")
            shapes.append(view.shape)
        length = sympy.Add(*[shape[axis] for shape in shapes])
        views.shapes[joined] = (*shapes[0][:axis], length, *shapes[0][axis:][1:])
    return views.follow(joined, steps)


def _result(views: Views, total: ir.Value, expected: View) -> ir.Value:
    """The value further on that holds the sums as [B, Nq, M*D]."""
    value = total
    while not views.same(views.follow(*moves_to(value)), expected):
        users = [node for node, position in value.uses() if position == 0 and node.graph is total.graph]
        moved = [node.outputs[0] for node in users if is_op(node, *MOVES, "Identity")]
        require(len(moved) == 1 and moves_to(moved[0])[0] is total, "its result does not become [B, Nq, M*D]")
        value = moved[0]
    return value


def _attention(value: Any, shapes: Any, locations: Any, weights: Any, num_points: tuple[int, ...]) -> Any:
    return deformable_attention(value, shapes, locations, weights, num_points=num_points)


class _Sizes(NamedTuple):
    """Those of the attention that a subgraph seems to compute."""

    batch: Size
    pixels: Size
    queries: Size
    heads: Size
    depth: Size
    sides: list[Shape]
    counts: list[Size]
    """Each level's (H, W), and its number of points."""

    @property
    def shapes(self) -> tuple[list[Size], ...]:
        """Of the value, the locations and the weights."""
        weights = [self.batch, self.queries, self.heads, sum(self.counts)]
        return [self.batch, self.pixels, self.heads, self.depth], [*weights, 2], weights


def _guess_sizes(views: Views, maps: list[_Read], grids: list[_Read]) -> _Sizes:
    """Each size comes from one place. The checks that follow prove the guesses, or refuse them."""
    first = views.normal(maps[0].view)
    (images, depth, _, _), queries = first.shape, grids[0].view.shape[1]
    heads = next((run.size for run in first.axes[0][-1:] if run.stride == depth), sympy.Integer(1))
    batch, sides = quotient(images, heads), [read.view.shape[2:] for read in maps]
    counts = [views.resolved(read.view.shape[2]) for read in grids]
    require(all(n.is_Integer for n in (heads, depth, *counts)), "its heads, channels or points are not fixed")
    area = sum(height * width for height, width in sides)
    pixels = quotient(views.resolved(sympy.prod(views.shape(maps[0].source))), batch * heads * depth) or area
    views.assume_equal(pixels, area, "its levels are not all of the value")
    return _Sizes(batch, pixels, queries, heads, depth, sides, counts)


def _check_operands(
    views: Views, sizes: _Sizes, maps: list[_Read], grids: list[_Read], weights: _Read
) -> None:
    """Each level must read its own part of one value, and of one tensor of locations."""
    for reads, shape, name in zip((maps, grids, [weights]), sizes.shapes, ("value", "locations", "weights")):
        reason = f"the levels do not share one tensor of {name}, and use all of it"
        require(all(read.source is reads[0].source for read in reads), reason)
        views.assume_equal(sympy.prod(views.shape(reads[0].source)), sympy.prod(shape), reason)

    def per_point(size: int, first: Size, count: Size) -> View:
        """Of a dense [B, Nq, M, T, size], some points as [B*M, Nq, count, size]."""
        b, q, m, (t,), last = View.dense([*sizes.shapes[2], size]).axes
        return View((b + m, q, (Run(count, t.stride),), last), first * size)

    b, _, m, d = View.dense(sizes.shapes[0]).axes
    channels, start, counts = sizes.heads * sizes.depth, 0, sizes.counts
    for level, (height, width) in enumerate(sizes.sides):
        expected = View((b + m, d, (Run(height, width * channels),), (Run(width, channels),)), start)
        require(views.same(maps[level].view, expected), f"level {level} is not the next part of [B, S, M, D]")
        expected = per_point(2, sum(counts[:level]), counts[level])
        require(views.same(grids[level].view, expected), f"level {level} does not take the next locations")
        start += height * width * channels
    bm, q, t, _ = per_point(1, 0, sum(counts)).axes
    require(views.same(weights.view, View((bm, (), q, t))), "its weights are not [B, Nq, M, T]")


def _check_sum(
    views: Views, sizes: _Sizes, samplers: list[ir.Node], sampled: ir.Value, total: ir.Node
) -> ir.Value:
    """The samples must be joined in order, and summed over the points. Gives the result, as [B, Nq, M*D]."""
    rows = sizes.batch * sizes.heads, sizes.depth, sizes.queries
    for node, count in zip(samplers, sizes.counts):
        views.shapes[node.outputs[0]] = *rows, count
    samples = _join(views, sampled, sympy.prod(rows))
    require(views.same(samples, View.dense([*rows, sum(sizes.counts)])), "it rearranges the samples")
    require(integers(total, 1, "axes") in ([3], [-1]), "it does not sum over the points")
    views.shapes[total.outputs[0]] = *rows, *[sympy.Integer(1)] * attribute(total, "keepdims", 1)
    b, c, q = View.dense([sizes.batch, sizes.heads * sizes.depth, sizes.queries]).axes
    return _result(views, total.outputs[0], View((b, q, c)))


def match_attention(total: ir.Node, opset: int) -> Match:
    factors = _factors(total)
    assert factors is not None
    sampled, weighted = factors
    samplers = [node for node in map(_sampler, _parts(sampled)) if node]
    for node in samplers:
        require(grid_options(node, opset) == _OPTIONS, "it does not sample bilinearly, unaligned, with zeros")
    views = Views()
    maps = [_read(views, *moves_to(operand(node, 0))) for node in samplers]
    grids = [_read_locations(views, operand(node, 1)) for node in samplers]
    weights = _read(views, *moves_to(weighted))
    require(all(len(read.view.axes) == 4 for read in (*maps, *grids, weights)), "a tensor in it is not 4-D")
    sizes = _guess_sizes(views, maps, grids)
    _check_operands(views, sizes, maps, grids, weights)
    result = _check_sum(views, sizes, samplers, sampled, total)

    shapes, sides, counts = sizes.shapes, sizes.sides, sizes.counts
    dtype = float_type(maps[0].source, "its value")
    require(dtype == float_type(grids[0].source, "its grid"), "its value and its grid differ in type")
    require(dtype in ("float32", "float64"), "it rounds its coordinates to 16 bits")
    value, locations, weighting = (Spec((None, None, *map(int, shape[2:])), dtype) for shape in shapes)
    specs = value, Spec((len(sides), 2), "int64"), locations, weighting
    operator = Operator.of("DeformableAttention", _attention, specs, {"num_points": tuple(map(int, counts))})
    conditions = views.conditions()

    def make_inputs(nodes: Nodes) -> list[ir.Value]:
        sources = maps[0].source, grids[0].source, weights.source
        value, *others = (nodes.add("Reshape", x, views.emit(nodes, to)) for x, to in zip(sources, shapes))
        return [value, nodes.add("Reshape", views.emit(nodes, [*sum(sides, ())]), [-1, 2]), *others]

    def make_guard(nodes: Nodes) -> ir.Value:
        return nodes.add("Greater", nodes.add("ReduceMin", views.emit(nodes, conditions), keepdims=0), -1)

    return Match(operator, result, samplers, make_inputs, make_guard if conditions else None)
