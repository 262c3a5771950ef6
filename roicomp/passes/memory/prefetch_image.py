from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import (
    index_of,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, ceil_div, constant, product, where
from roicomp.passes.base import NestPass
from roicomp.passes.memory.look_ahead import in_next_iteration, per_line
from roicomp_dialects import simd

CACHED_LINES = 2**13
"""Half of a second-level cache."""


@dataclass(frozen=True)
class PrefetchImage(NestPass):
    """While loop `at` works on one image, fetch the whole of the next, if the cache has room for it.

    for r: for q: ... map[r][y, x]  ->  for r: for q: prefetch a share of map[r + 1];  ... map[r][y, x]

    The shares go along the inner loop `over`. It suits points that could lie anywhere in their image.
    """

    name = "roi-prefetch-image"
    NEEDS = "Loop `at` must choose an image that is dense along some axis, and hold the loop `over`. "

    at: str
    over: str

    def needs(self) -> tuple[str, ...]:
        return self.at, self.over

    def matches(self, nest: simd.NestOp) -> bool:
        loop = super().matches(nest) and self.only_loop(nest, self.at)
        return bool(loop and _images(loop) and self.loops(loop, self.over))

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.only_loop(nest, self.at)
        inner = self.only_loop(nest, self.over)
        assert inner.body.block.first_op is not None
        for image in _images(loop):
            with building(inner.body.block.first_op):
                ahead = Buffer(in_next_iteration(loop, [image])[0].ssa)
                lines = ceil_div(product(ahead.sizes()), per_line(image))
                wanted = (Value(index_of(loop)) + 1 < Value(loop.ub)) & (lines <= CACHED_LINES)
                share = where(wanted, lines // Value(inner.ub) + 1, 0)
                with dsl.loop("line", "parallel", share) as line:
                    at = [constant(0)] * len(ahead.shape)
                    at[ahead.strides.index(1)] = (Value(index_of(inner)) * share + line) * per_line(image)
                    ahead.prefetch(at)


def _images(loop: scf.ForOp) -> list[SSAValue]:
    return [
        op.result for op in loop.body.ops if isinstance(op, simd.ImageOp) and 1 in Buffer(op.result).strides
    ]
