import math
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from roicomp.ir.analysis import is_image, slice_of
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, known_int
from roicomp.ir.effects import has_effects, read_in, roots_of, written_in
from roicomp.ir.rewriting import replace
from roicomp.ir.roles import Sampling, is_sampling
from roicomp.passes.base import NestPass
from roicomp.passes.vectors.interleaved_stores import interleaved_stores, store_together
from roicomp.passes.vectors.wide_loads import read_together, wide_loads
from roicomp_dialects import simd
from roicomp_dialects.syntax import element_of, walk


@dataclass(frozen=True)
class Coalesce(NestPass):
    """Read neighbouring pixels of a map with one load for each lane, in place of a gather for each pixel.

    gather map[c, y, x0], gather map[c, y, x1]  ->  a, b = the run of two at map[c, y, x0];  choose by x0, x1

    Each row takes a run for each channel, or one for all channels if they are interleaved. A vector whose
    columns prove not to be neighbours keeps its gathers. Likewise, the strided stores of a result's
    interleaved channels become one store.

    With `windows`, lanes that share a row first try to pick their pixels out of a few whole vectors of it.
    That pays where the columns stay the same in an inner loop, on a target that has AVX2 or AVX-512.
    """

    name = "roi-coalesce"
    NEEDS = (
        "It must gather several pixels from one row of a map that is contiguous or channels-last. "
        "So vectorize along the bins first, and unroll interleaved channels. "
    )

    windows: bool = False

    def matches(self, nest: simd.NestOp) -> bool:
        return bool(_neighbourhoods(nest, self.windows) or interleaved_stores(nest))

    def rewrite(self, nest: simd.NestOp) -> None:
        for gathers in _neighbourhoods(nest, self.windows):
            for gather in gathers[1:]:
                for op in _index_ops(gather, gathers[0]) or ():
                    op.detach()
                    Rewriter.insert_op(op, InsertPoint.before(gathers[0]))
            with building(gathers[0]):
                readers = list(map(_reader, gathers))
                types = [element_of(reader.results[0]) for reader in readers]
                values = read_together(gathers, types, self.windows)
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


def _neighbourhoods(nest: simd.NestOp, windows: bool) -> list[list[simd.LoadOp]]:
    """For each block, map and sample, its gathers in order, if they can be read together."""
    groups: dict[object, list[simd.LoadOp]] = {}
    columns: dict[object, dict[SSAValue, int]] = {}
    written, width = written_in(nest), _sample_width(nest)
    for op in walk(nest):
        if isinstance(op, simd.LoadOp) and is_image(op.buffer) and written.isdisjoint(roots_of(op.buffer)):
            (channel, _, column), image = op.at, Buffer(op.buffer)
            unrolled = image.strides[2] == 1 or known_int(channel) is not None
            if unrolled and simd.lanes_of(column) and not any(op.option("steps")):
                seen = columns.setdefault(key := (op.parent, op.buffer, op.mask), {})
                sample = width and seen.setdefault(column, len(seen)) // width
                group = groups.setdefault((key, sample), [])
                if not group or _index_ops(op, group[0]) is not None:
                    group.append(op)
    return [gathers for gathers in groups.values() if wide_loads(gathers, windows)]


def _sample_width(nest: simd.NestOp) -> int | None:
    """The columns that one sample taps, if it has several. Those of the next sample may be far away."""
    taps = Sampling.of(nest).taps if is_sampling(nest) and Sampling.of(nest).plan == "computed" else 1
    return math.ceil(math.sqrt(taps)) if taps > 1 else None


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
