from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce

from xdsl.dialects import arith
from xdsl.dialects.builtin import VectorType, i32
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import is_image
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building, clone, emit, known_int, walk
from roicomp.ir.dsl import Value, branch, choose, maximum, minimum, unwrap, where
from roicomp.ir.rewriting import replace
from roicomp.ir.simplify import roots_of, written_in
from roicomp.passes.base import NestPass
from roicomp.passes.lanes import reduce_lanes
from roicomp_dialects import simd

LONGEST_RUN = 16
"""Elements."""


@dataclass(frozen=True)
class Coalesce(NestPass):
    """Read neighbouring pixels of a map with one load for each lane, in place of a gather for each pixel.

    gather map[c, y, x0], gather map[c, y, x1]  ->  a, b = the run of two at map[c, y, x0];  choose by x0, x1

    Each row takes a run for each channel, or one for all channels if they are interleaved. A vector whose
    columns prove not to be neighbours keeps its gathers.
    """

    name = "roi-coalesce"
    NEEDS = (
        "It must gather several pixels from one row of a map that is contiguous or channels-last. "
        "So vectorize along the bins first, and unroll interleaved channels. "
    )

    def matches(self, nest: simd.NestOp) -> bool:
        return bool(_neighbourhoods(nest))

    def rewrite(self, nest: simd.NestOp) -> None:
        for gathers in _neighbourhoods(nest):
            with building(gathers[0]):
                values = _read_together(gathers)
            for gather, value in zip(gathers, values):
                replace(gather, [value])


def _neighbourhoods(nest: simd.NestOp) -> list[list[simd.LoadOp]]:
    """For each block and map, its gathers in order, if runs would take fewer loads."""
    groups: dict[object, list[simd.LoadOp]] = {}
    written = written_in(nest)
    for op in walk(nest):
        if isinstance(op, simd.LoadOp) and is_image(op.buffer) and written.isdisjoint(roots_of(op.buffer)):
            (channel, _, column), depth = op.at, _depth(op)
            unrolled = depth == 1 or known_int(channel) is not None
            if depth and unrolled and simd.lanes_of(column) and not any(op.option("steps")):
                group = groups.setdefault((op.parent, op.buffer, op.mask), [])
                if not group or all(_precedes(position, group[0]) for position in op.at):
                    group.append(op)
    return [
        group
        for group in groups.values()
        if 1 < len(_columns(group)) * (_depth(group[0]) or 0) <= LONGEST_RUN
    ]


def _depth(gather: simd.LoadOp) -> int | None:
    """The elements from one pixel to the next, if they are its channels and nothing lies between."""
    image = Buffer(gather.buffer)
    (channels, _, _), (to_channel, _, to_pixel) = image.shape, image.strides
    return to_pixel if to_pixel == 1 or (to_channel, to_pixel) == (1, channels) else None


def _precedes(value: SSAValue, op: Operation) -> bool:
    owner = value.owner
    return not isinstance(owner, Operation) or owner.parent is not op.parent or owner.is_before_in_block(op)


def _columns(gathers: Sequence[simd.LoadOp]) -> list[SSAValue]:
    return list(dict.fromkeys(gather.at[2] for gather in gathers))


def _read_together(gathers: Sequence[simd.LoadOp]) -> list[Value]:
    first, depth = gathers[0], _depth(gathers[0]) or 1
    image, mask = Buffer(first.buffer), first.mask and Value(first.mask)
    # A map's side fits 32 bits, and vectors of those are half the work.
    columns = {column: Value(column).to(i32) for column in _columns(gathers)}
    count, width = len(columns), image.size(2)
    # At the right-hand border, the run starts early enough to end on the map.
    start = minimum(reduce(minimum, columns.values()), (width - count).to(i32))
    apart = reduce(maximum, columns.values()) - start >= count
    neighbours = (width >= count) & ~reduce_lanes(arith.OrIOp, apart if mask is None else apart & mask)

    @cache
    def run_at(channel: SSAValue | None, row: SSAValue) -> list[Value]:
        place = [Value(row), start.to(INDEX)]
        at = [Value(channel) if channel else 0, *(k if mask is None else where(mask, k, 0) for k in place)]
        types = [VectorType(image.element, [first.lanes])] * (count * depth)
        return list(map(Value, emit(simd.LoadRunsOp.make(types, buffer=image.ssa, at=unwrap(at)))))

    def from_run(channel: SSAValue, row: SSAValue, column: SSAValue) -> Value:
        pixels = run_at(channel, row) if depth == 1 else run_at(None, row)[known_int(channel) :: depth]
        return choose(columns[column] - start, pixels)

    def as_before() -> list[Value]:
        copies: dict[SSAValue, SSAValue] = {}
        clone(gathers, copies)
        return [Value(copies[gather.result]) for gather in gathers]

    return branch(neighbours, lambda: [from_run(*gather.at) for gather in gathers], as_before)
