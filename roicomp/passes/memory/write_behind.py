from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64

from roicomp.ir import dsl
from roicomp.ir.analysis import index_of, sources_of
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building
from roicomp.ir.dsl import Value, ceil_div, constant, iota, maximum, minimum, product, when, where
from roicomp.ir.effects import read_in, roots_of, written_in
from roicomp.ir.rewriting import recompute
from roicomp.ir.roles import kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.memory.prefetch import span_of
from roicomp.passes.vectors.cache_lines import CacheLines
from roicomp_dialects import simd
from roicomp_dialects.syntax import to_attribute


@dataclass(frozen=True)
class WriteBehind(NestPass):
    """Store each iteration's tile during the next, in whole cache lines, a share in each step of `over`.

    for r: for p: ...; copy tile to y[r]  ->  for r: for p: store a share of last to y[r - 1]; ...
                                                     store the rest; copy tile to last

    The stores then overlap the arithmetic, and `stream` can take them. Loop `at` becomes ordered.
    """

    name = "roi-write-behind"
    NEEDS = (
        "Loop `at` must be parallel, hold a fixed loop `over`, and end by copying a tile to a gapless part of"
        ' a result. So apply this between pack("bins") and expand-copies. '
    )

    at: str = "r"
    over: str = "p"

    def needs(self) -> tuple[str, ...]:
        return (self.at, self.over)

    def matches(self, nest: simd.NestOp) -> bool:
        if not super().matches(nest):
            return False
        loop = self.only_loop(nest, self.at)
        return kind_of(loop) == "parallel" and bool(self.steps(loop) and _copies_out(loop))

    def steps(self, loop: scf.ForOp) -> list[scf.ForOp]:
        return [inner for inner in self.loops(loop, self.over) if inner is not loop and Value(inner.ub).known]

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.only_loop(nest, self.at)
        steps = self.steps(loop)
        for copy in _copies_out(loop):
            _delay(copy, loop, steps)
        for each in (loop, *steps):
            each.attributes["kind"] = to_attribute("ordered")


def _delay(copy: simd.CopyOp, loop: scf.ForOp, steps: list[scf.ForOp]) -> None:
    part = Buffer(copy.to)
    with building(loop):
        last = Buffer.allocate("last", part.element, [span_of(part.ssa)])
        done = Buffer.allocate("done", i64, [1])

    def before(position: Value) -> _Pending:
        previous = {index_of(loop): maximum(position - 1, 0).ssa}
        return _Pending(last, done, Buffer(recompute([part.ssa], loop, previous)[0].ssa), position > 0)

    assert loop.body.block.first_op is not None and loop.parent is not None
    with building(loop.body.block.first_op):
        pending = before(Value(index_of(loop)))
    for inner in steps:
        assert inner.body.block.first_op is not None
        with building(inner.body.block.first_op):
            pending.store_lines(ceil_div(pending.whole, Value(inner.ub)))
    with building(copy):
        pending.store_rest()
        copy.operands[1] = last.reshaped(part.sizes()).ssa
    with building(loop.next_op or loop.parent), when(Value(loop.ub) > 0):
        before(Value(loop.ub)).store_rest()


class _Pending(CacheLines):
    """The elements of `last` that belong in `part`, if there are any `yet`. `done` counts stored lines."""

    def __init__(self, last: Buffer, done: Buffer, part: Buffer, yet: Value):
        self.last, self.done, self.target = last, done, part.flat()
        self.count = where(yet, product(part.sizes()), 0)
        super().__init__(self.target, [constant(0)], self.count)
        done[0] = constant(0)
        with when(self.skipped > 0):
            self.target.prefetch([constant(0)])
        with when(self.tail < self.count):
            self.target.prefetch([self.tail])

    def store(self, start: Value, mask: Value | None) -> None:
        self.target.store([start], [1], self.last.load([start], [1], self.lanes, mask), mask)

    def store_lines(self, most: Value) -> None:
        done = self.done[0].to(INDEX)
        count = minimum(self.whole - done, most)
        with dsl.loop("line", "parallel", count) as line:
            self.store(self.first + (done + line) * self.lanes, None)
        self.done[0] = done + count

    def store_rest(self) -> None:
        """With the two lines that the part shares with its neighbours."""
        self.store_lines(self.whole)
        with when(self.skipped > 0):
            position = iota(self.lanes) - self.skipped
            self.store(-self.skipped, (position >= 0) & (position < self.count))
        with when(self.tail < self.count):
            self.store(self.tail, iota(self.lanes) < self.count - self.tail)


def _copies_out(loop: scf.ForOp) -> list[simd.CopyOp]:
    """Those that end the loop's body, to a run of an array that it never reads."""
    read, written = read_in(loop), written_in(loop)

    def fits(copy: simd.CopyOp) -> bool:
        sizes = [size for size in Buffer(copy.to).shape if size != 1]
        if not span_of(copy.to) or None in sizes[1:] or roots_of(copy.to) & read:
            return False
        return not any(written & read_in(op) for op in sources_of([copy.to], loop))

    ops = list(loop.body.ops)
    end = max((k for k, op in enumerate(ops) if op.regions), default=0)
    return [op for op in ops[end:] if isinstance(op, simd.CopyOp) and fits(op)]
