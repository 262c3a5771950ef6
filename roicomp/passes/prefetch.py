import math
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from roicomp.lowering import dsl
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.builder import building, emit, recompute
from roicomp.lowering.dsl import Value, constant, minimum, unwrap
from roicomp.passes.analysis import defined_in, index_of, upper_bound
from roicomp.passes.base import NestPass
from roicomp_dialects import simd

CACHE_LINE = 64


@dataclass(frozen=True)
class Prefetch(NestPass):
    """While loop `at` works on one tile, fetch the memory that its next tile will be copied to or from.

    Each iteration of the inner loop `over` fetches an equal share, since a burst would stall.
    """

    name = "roi-prefetch"
    NEEDS = (
        "Loop `at` must copy a gapless tile and hold a loop `over` of fixed length, "
        'so apply this after pack("bins") and before expand-copies. '
    )

    at: str = "r"
    over: str = "p"

    def needs(self) -> tuple[str, ...]:
        return (self.at, self.over)

    def matches(self, nest: simd.NestOp) -> bool:
        return super().matches(nest) and bool(self.places(self.only_loop(nest, self.at)))

    def places(self, loop: scf.ForOp) -> list[tuple[scf.ForOp, SSAValue]]:
        copies = [op for op in loop.walk() if isinstance(op, simd.CopyOp)]
        parts = [view for copy in copies for view in copy.operands if defined_in(view, loop) and _span(view)]
        return [
            (inner, part)
            for inner in self.loops(loop, self.over)
            for part in parts
            if inner is not loop and upper_bound(inner.ub) and part.owner.parent.is_ancestor(inner)
        ]

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.only_loop(nest, self.at)
        for inner, part in self.places(loop):
            self.fetch(loop, inner, part)

    def fetch(self, loop: scf.ForOp, inner: scf.ForOp, part: SSAValue) -> None:
        per_line = CACHE_LINE * 8 // Buffer(part).element.bitwidth
        share = math.ceil(_span(part) / per_line / (upper_bound(inner.ub) or 1))
        assert inner.body.block.first_op is not None
        with building(inner.body.block.first_op):
            following = minimum(Value(index_of(loop)) + 1, Value(loop.ub) - 1)
            (ahead,) = recompute([part], loop, {index_of(loop): following.ssa})
            unit = Buffer(part).strides.index(1)
            with dsl.loop("line", "parallel", share) as line:
                offset = (Value(index_of(inner)) * share + line) * per_line
                at = [offset if axis == unit else constant(0) for axis in range(len(Buffer(part).shape))]
                emit(simd.PrefetchOp.make(buffer=ahead, at=unwrap(at)))


def _span(view: SSAValue) -> int:
    """The elements of a view into an array, if they form one run of bounded length. Else 0."""
    op = view.owner
    if not isinstance(op, simd.ViewOp) or (
        isinstance(op.source.owner, simd.AllocOp) and op.source.owner.capacity
    ):
        return 0
    axes = [(stride, upper_bound(size)) for stride, size in zip(Buffer(view).strides, op.sizes)]
    span = 1
    for stride, size in reversed(axes):
        if size != 1 and (size is None or stride != span):
            return 0
        span *= size or 0
    return span if span > 1 else 0
