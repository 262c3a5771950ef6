from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from xdsl.dialects import arith
from xdsl.dialects.builtin import VectorType, i32
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from roicomp.ir.analysis import is_image, slice_of
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building, emit, known_int
from roicomp.ir.dsl import Value, branch, choose, maximum, minimum, unwrap, where
from roicomp.ir.effects import has_effects, read_in, roots_of, written_in
from roicomp.ir.rewriting import replace
from roicomp.passes.base import NestPass
from roicomp.passes.vectors.lanes import reduce_lanes
from roicomp.passes.vectors.packed_pixels import Words, interleaved_stores, pixels_in_word, store_together
from roicomp_dialects import simd
from roicomp_dialects.syntax import element_of, walk

LONGEST_RUN = 16
"""Elements."""


@dataclass(frozen=True)
class Coalesce(NestPass):
    """Read neighbouring pixels of a map with one load for each lane, in place of a gather for each pixel.

    gather map[c, y, x0], gather map[c, y, x1]  ->  a, b = the run of two at map[c, y, x0];  choose by x0, x1

    Each row takes a run for each channel, or one for all channels if they are interleaved. A vector whose
    columns prove not to be neighbours keeps its gathers. Likewise, the strided stores of a result's
    interleaved channels become one store.
    """

    name = "roi-coalesce"
    NEEDS = (
        "It must gather several pixels from one row of a map that is contiguous or channels-last. "
        "So vectorize along the bins first, and unroll interleaved channels. "
    )

    def matches(self, nest: simd.NestOp) -> bool:
        return bool(_neighbourhoods(nest) or interleaved_stores(nest))

    def rewrite(self, nest: simd.NestOp) -> None:
        for gathers in _neighbourhoods(nest):
            for gather in gathers[1:]:
                for op in _index_ops(gather, gathers[0]) or ():
                    op.detach()
                    Rewriter.insert_op(op, InsertPoint.before(gathers[0]))
            with building(gathers[0]):
                readers = list(map(_reader, gathers))
                values = _read_together(gathers, readers)
            for reader, value in zip(readers, values):
                replace(reader, [value])
        for stores in interleaved_stores(nest):
            with building(stores[-1]):
                store_together(stores)
            for store in stores:
                replace(store)


def _reader(gather: simd.LoadOp) -> Operation:
    """The gather, or the cast that widens it. Narrow vectors would cost a shuffle to carry past a branch."""
    user = gather.result.get_user_of_unique_use()
    return user if isinstance(user, simd.CastOp) else gather


def _neighbourhoods(nest: simd.NestOp) -> list[list[simd.LoadOp]]:
    """For each block and map, its gathers in order, if they fit a run."""
    groups: dict[object, list[simd.LoadOp]] = {}
    written = written_in(nest)
    for op in walk(nest):
        if isinstance(op, simd.LoadOp) and is_image(op.buffer) and written.isdisjoint(roots_of(op.buffer)):
            (channel, _, column), image = op.at, Buffer(op.buffer)
            unrolled = image.strides[2] == 1 or known_int(channel) is not None
            if unrolled and simd.lanes_of(column) and not any(op.option("steps")):
                group = groups.setdefault((op.parent, op.buffer, op.mask), [])
                if not group or _index_ops(op, group[0]) is not None:
                    group.append(op)
    return [
        group
        for group in groups.values()
        if pixels_in_word(Buffer(group[0].buffer))
        or 0 < len(_columns(group)) * (_depth(group[0]) or 0) <= LONGEST_RUN
    ]


def _depth(gather: simd.LoadOp) -> int | None:
    """The elements from one pixel to the next, if they are its channels and nothing lies between."""
    image = Buffer(gather.buffer)
    (channels, _, _), (to_channel, _, to_pixel) = image.shape, image.strides
    return to_pixel if to_pixel == 1 or (to_channel, to_pixel) == (1, channels) else None


def _index_ops(gather: simd.LoadOp, first: simd.LoadOp) -> list[Operation] | None:
    """The ops after `first` that a later gather's indices need. None unless they can move ahead of it."""
    scope = first.parent_op()
    assert scope is not None
    late = [
        op
        for op in slice_of(gather.at, scope)
        if op.parent is first.parent and not op.is_before_in_block(first)
    ]
    reads = set().union(*map(read_in, late))
    movable = reads.isdisjoint(written_in(scope) | roots_of(first.buffer)) if reads else True
    return late if movable and not any(map(has_effects, late)) else None


def _columns(gathers: Sequence[simd.LoadOp]) -> list[SSAValue]:
    return list(dict.fromkeys(gather.at[2] for gather in gathers))


class _Runs:
    """Reads a run of whole pixels for each lane, and chooses among them. The strides must be static."""

    def __init__(self, gathers: Sequence[simd.LoadOp], mask: Value | None):
        self.image, self.mask = Buffer(gathers[0].buffer), mask
        self.depth, self.lanes = _depth(gathers[0]) or 1, gathers[0].lanes
        # A map's side fits 32 bits, and vectors of those are half the work.
        self.columns = {column: Value(column).to(i32) for column in _columns(gathers)}
        count, width = len(self.columns), self.image.size(2)
        # At the right-hand border, the run starts early enough to end on the map.
        self.start = minimum(reduce(minimum, self.columns.values()), (width - count).to(i32))
        apart = reduce(maximum, self.columns.values()) - self.start >= count
        self.fits = (width >= count) & ~reduce_lanes(arith.OrIOp, apart if mask is None else apart & mask)
        self.run_at = cache(self._run_at)

    def _run_at(self, channel: SSAValue | None, row: SSAValue) -> list[Value]:
        at = [Value(channel) if channel else 0, *_on_map([Value(row), self.start.to(INDEX)], self.mask)]
        types = [VectorType(self.image.element, [self.lanes])] * (len(self.columns) * self.depth)
        return list(map(Value, emit(simd.LoadRunsOp.make(types, buffer=self.image.ssa, at=unwrap(at)))))

    def read(self, channel: SSAValue, row: SSAValue, column: SSAValue) -> Value:
        run = self.run_at(channel if self.depth == 1 else None, row)
        pixels = run if self.depth == 1 else run[known_int(channel) :: self.depth]
        return choose(self.columns[column] - self.start, pixels)


def _on_map(place: Sequence[Value], mask: Value | None) -> list[Value]:
    """Lanes off the mask read the first pixel. Skipping them would take a branch for each."""
    return [where(mask, k, 0) if mask is not None and simd.lanes_of(k.ssa) else k for k in place]


def _read_together(gathers: Sequence[simd.LoadOp], readers: Sequence[Operation]) -> list[Value]:
    image, mask = Buffer(gathers[0].buffer), Value(gathers[0].mask) if gathers[0].mask else None
    loads = Words(image, _columns(gathers), mask) if pixels_in_word(image) else _Runs(gathers, mask)

    def alone(channel: SSAValue, *place: SSAValue) -> Value:
        at = [Value(channel), *_on_map(list(map(Value, place)), mask)]
        pixels = image.load(at, [0, 0, 0], gathers[0].lanes, None)
        return pixels if pixels.is_float else pixels.to(i32)

    def by(read: Callable[..., Value]) -> list[Value]:
        return [read(*op.at).to(element_of(reader.results[0])) for op, reader in zip(gathers, readers)]

    extent = sum(abs(image.stride(axis)) * image.size(axis) for axis in range(3))
    return branch(loads.fits & (extent < 2**31), lambda: by(loads.read), lambda: by(alone))
