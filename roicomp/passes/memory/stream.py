from dataclasses import dataclass

from roicomp.ir.analysis import is_scratch
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, branch, product
from roicomp.ir.effects import read_in, roots_of
from roicomp.ir.rewriting import replace
from roicomp.passes.base import NestPass
from roicomp.passes.memory.prefetch import CACHE_LINE_BITS
from roicomp_dialects import simd

LONG_ROW_LINES = 256


@dataclass(frozen=True)
class Stream(NestPass):
    """Write large arrays round the caches, which saves reading each line before it is overwritten.

    store v  ->  if the array has more than `megabytes`: streaming store v, else store v

    Short rows that share cache lines are left alone, since a line that is only partly streamed is slow.
    """

    name = "roi-stream"
    NEEDS = "It must store whole vectors along memory, so apply this after vectorize. "

    megabytes: int = 24

    def check_options(self) -> None:
        self.check_range("megabytes", 0, 2**30)

    def matches(self, nest: simd.NestOp) -> bool:
        return bool(_streamable(nest))

    def rewrite(self, nest: simd.NestOp) -> None:
        for store in _streamable(nest):
            with building(store):
                self.guard(store)
            replace(store)

    def guard(self, store: simd.StoreOp) -> None:
        def write(stream: bool) -> list[Value]:
            Buffer(store.buffer).store(
                list(map(Value, store.at)), store.option("steps"), Value(store.value), None, stream
            )
            return []

        (array,) = map(Buffer, roots_of(store.buffer))
        bits = product(array.sizes()) * array.element.bitwidth
        (axis,) = (axis for axis, step in enumerate(store.option("steps")) if step)
        row = Buffer(store.buffer).size(axis) * array.element.bitwidth
        whole_lines = (row % CACHE_LINE_BITS).equals(0) | (row > LONG_ROW_LINES * CACHE_LINE_BITS)
        branch((bits > self.megabytes * 2**23) & whole_lines, lambda: write(True), lambda: write(False))


def _streamable(nest: simd.NestOp) -> list[simd.StoreOp]:
    """Whole, gapless vectors that go to one array that the nest never reads."""
    read = read_in(nest)

    def fits(store: simd.StoreOp) -> bool:
        (root, *others), steps = roots_of(store.buffer), store.option("steps")
        moving = [(stride, step) for stride, step in zip(Buffer(store.buffer).strides, steps) if step]
        shared = isinstance(root.owner, simd.AllocOp) and not is_scratch(root)
        whole = moving == [(1, 1)] and store.mask is None and not any(map(simd.lanes_of, store.at))
        return shared and whole and not others and root not in read and store.stream is None

    return [op for op in nest.walk() if isinstance(op, simd.StoreOp) and fits(op)]
