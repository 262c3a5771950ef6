from dataclasses import dataclass

from xdsl.dialects import memref, scf

from roicomp.ir.analysis import Access, Linear, accesses_in, index_of, is_image, is_scratch, loops_in
from roicomp.ir.buffers import CACHE_LINE_BITS, Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, constant, iota, loop, when, where
from roicomp.ir.rewriting import recompute, replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.vectors.cache_lines import CacheLines
from roicomp.passes.vectors.lanes import Lanes
from roicomp_dialects import simd


@dataclass(frozen=True)
class Peel(NestPass):
    """Vectorize an innermost loop a cache line at a time, with a masked first vector that ends at a line.

    for c: y[c] = x[c]  ->  y[0:12] = x[0:12];  for c_line: y[12:28] = x[12:28], ...;  a masked rest

    It aligns the loads from the maps if their pixels are whole lines, and otherwise the first store.
    Loops over the axis that hold other loops are left for `vectorize`.
    """

    name = "roi-peel"
    NEEDS = "The loop must be parallel, hold no other, and store along memory. Apply this after unroll. "

    axis: str

    def needs(self) -> tuple[str, ...]:
        return (self.axis,)

    def matches(self, nest: simd.NestOp) -> bool:
        return any(map(_guide, self.loops(nest, self.axis)))

    def rewrite(self, nest: simd.NestOp) -> None:
        for each in self.loops(nest, self.axis):
            if guide := _guide(each):
                self.check_growth(each, 2)
                with building(each):
                    self.in_lines(each, guide)
                replace(each)

    def in_lines(self, scalar: scf.ForOp, guide: Access) -> None:
        buffer, *origin = recompute(
            [guide.memref, *guide.indices], scalar, {index_of(scalar): constant(0).ssa}
        )
        count = Value(scalar.ub)
        lines = CacheLines(Buffer(buffer.ssa), origin, count)
        body, lanes = Lanes(scalar, lines.lanes, self.refuse), lines.lanes
        # The two masked vectors share one copy of the body, which is quicker to compile.
        with loop(axis_of(scalar).part("end"), "parallel", 2) as end:
            is_head = end.equals(0)
            start = where(is_head, -lines.skipped, lines.tail)
            with when(where(is_head, lines.skipped > 0, lines.tail < count)):
                body.run(start, (), (iota(lanes) >= -start) & (iota(lanes) < count - start))
            with loop(axis_of(scalar).part("line"), "parallel", where(is_head, lines.whole, 0)) as line:
                body.run(lines.first + line * lanes, (), None)


def _guide(scalar: scf.ForOp) -> Access | None:
    """The access to align, if the loop can be peeled."""
    accesses = accesses_in(scalar)
    # A vector in scratch goes unmasked, on the understanding that it starts inside its tile.
    if kind_of(scalar) != "parallel" or loops_in(scalar)[1:] or any(is_scratch(a.memref) for a in accesses):
        return None
    runs = [access for access in accesses if _runs_along_memory(access, scalar)]
    stores = [access for access in runs if isinstance(access, memref.StoreOp)]
    taps = [access for access in runs if is_image(access.memref) and _has_whole_lines(Buffer(access.memref))]
    return (*taps, *stores)[0] if stores else None


def _runs_along_memory(access: Access, scalar: scf.ForOp) -> bool:
    steps = [Linear.of(position).terms.get(index_of(scalar)) for position in access.indices]
    moving = [pair for pair in zip(Buffer(access.memref).strides, steps) if pair[1]]
    return moving == [(1, 1)] and access.parent_op() is scalar


def _has_whole_lines(image: Buffer) -> bool:
    """Whether every pixel starts at the same place in a cache line."""
    stride = image.strides[-1]
    return stride is not None and stride * image.element.bitwidth % CACHE_LINE_BITS == 0
