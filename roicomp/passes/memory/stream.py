from dataclasses import dataclass

from roicomp.ir.analysis import is_scratch, lane_distance, sources_of
from roicomp.ir.buffers import CACHE_LINE_BITS, Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, branch, product
from roicomp.ir.effects import read_in, roots_of
from roicomp.ir.rewriting import replace
from roicomp.passes.base import NestPass
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk

LONG_ROW_LINES = 256


@dataclass(frozen=True)
class Stream(NestPass):
    """Write large arrays with non-temporal stores, which saves reading each line before it is overwritten.

    store v  ->  if the array has more than `megabytes`: streaming store v, else store v

    A line that is only partly streamed is slow. So short rows that share lines are left alone, unless a pass
    has aligned their vectors, and a masked store streams only in rows of whole lines.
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
                self.guard(store, nest)
            replace(store)

    def guard(self, store: simd.StoreOp, nest: simd.NestOp) -> None:
        def write(stream: bool) -> list[Value]:
            at, mask = list(map(Value, store.at)), None if store.mask is None else Value(store.mask)
            Buffer(store.buffer).store(at, store.option("steps"), Value(store.value), mask, stream)
            return []

        (array,) = map(Buffer, roots_of(store.buffer))
        worthwhile = product(array.sizes()) * array.element.bitwidth > self.megabytes * 2**23
        if not _is_aligned(store, nest):
            row = Buffer(store.buffer).size(_axis(store)) * array.element.bitwidth
            worthwhile &= (row % CACHE_LINE_BITS).equals(0) | (row > LONG_ROW_LINES * CACHE_LINE_BITS)
        branch(worthwhile, lambda: write(True), lambda: write(False))


def _axis(store: simd.StoreOp) -> int:
    return next(axis for axis, step in enumerate(store.option("steps")) if step)


def _is_aligned(store: simd.StoreOp, nest: simd.NestOp) -> bool:
    offsets = [op for op in sources_of(store.at, nest) if isinstance(op, simd.LineOffsetOp)]
    return any(op.source is store.buffer for op in offsets)


def _fills_lines(store: simd.StoreOp) -> bool:
    buffer = Buffer(store.buffer)
    length = buffer.shape[_axis(store)]
    return length is not None and length * buffer.element.bitwidth % CACHE_LINE_BITS == 0


def _streamable(nest: simd.NestOp) -> list[simd.StoreOp]:
    """Gapless vectors that go to one array that the nest never reads."""
    read = read_in(nest)

    def fits(store: simd.StoreOp) -> bool:
        root, *others = roots_of(store.buffer)
        shared = isinstance(root.owner, simd.AllocOp) and not is_scratch(root)
        if not shared or others or root in read or store.stream is not None:
            return False
        return lane_distance(store) == 1 and (store.mask is None or _fills_lines(store))

    return [op for op in walk(nest) if type(op) is simd.StoreOp and fits(op)]
