from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Block, Region

from roicomp.errors import ScheduleError
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.builder import INDEX, building, clone, emit
from roicomp.lowering.dsl import (
    Value,
    ceil_div,
    constant,
    fold,
    maximum,
    minimum,
    product,
    result_of,
    unflatten,
)
from roicomp.lowering.rewriting import initial_values, replace, run_body
from roicomp.lowering.tidy import has_effects, read_in, written_in
from roicomp.passes.analysis import axis_of, defined_in, index_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.chains import perfect_chain, run_chain
from roicomp.passes.cooperation import cooperate, shared_bytes, threads
from roicomp.passes.parallelize import Parallelize
from roicomp.passes.vectorize import IDENTITIES, Vectorize
from roicomp_dialects import simd
from roicomp_dialects.syntax import to_attribute

MAX_THREADS = 1024
MAX_SHARED_BYTES = 48 * 1024
"""What a block gets on every GPU without asking for more."""


@dataclass(frozen=True)
class GpuMap(NestPass):
    """Give each iteration of the `blocks` loops to `size` threads, which share the `threads` loops.

    for r: tile = ...; for p: for q: body; copy tile  ->  blocks r: threads p*q: body; barrier; threads: copy

    Scratch outside the `threads` loops becomes shared memory, and the threads copy it together. They can also
    share one reduce loop, in a fixed order. With no `blocks`, outermost loops are cut into blocks of `size`.
    """

    name = "roi-gpu-map"

    threads: tuple[str, ...]
    blocks: tuple[str, ...] = field(default=(), kw_only=True)
    size: int = field(default=128, kw_only=True)

    def needs(self) -> tuple[str, ...]:
        return (*self.blocks, *self.threads)

    def check_options(self) -> None:
        self.check_range("size", 1, MAX_THREADS)
        if not self.threads or len(set(self.needs())) < len(self.needs()):
            self.refuse("name one or more axes for the threads, and each axis once")

    def rewrite(self, nest: simd.NestOp) -> None:
        if isinstance(nest.body.block.last_op, simd.ParallelOp):
            self.refuse(f"{nest.option('label')} is already shared out. Map a nest once, and last")
        _drop_checks(nest)
        reduces = len(self.threads) == 1 and kind_of(self.loops(nest, *self.threads)[0]) == "reduce"
        for axis in self.blocks if reduces else self.needs():
            for loop in self.loops(nest, axis):
                if (kind := kind_of(loop)) != "parallel":
                    remedy = "Apply own-output first" if kind == "accumulate" else "Use a loop outside it"
                    self.refuse(f"along {axis} of {nest.option('label')}, {simd.LOOP_KINDS[kind]}. {remedy}")
        if self.blocks or reduces:
            grid = self.spread(nest, self.blocks) if self.blocks else _one_block(nest)
            share = self.share_reductions if reduces else self.share_loops
            share(grid)
        else:
            grid = self.cut(self.spread(nest, self.threads))
        grid.attributes["threads"] = to_attribute(self.size)
        cooperate(grid, self.refuse)
        if shared_bytes(grid) > MAX_SHARED_BYTES:
            self.refuse(f"scratch must have a fixed size, at most {MAX_SHARED_BYTES} bytes. Shrink the tiles")

    def spread(self, nest: simd.NestOp, axes: tuple[str, ...]) -> simd.ParallelOp:
        try:
            Parallelize(axes).rewrite(nest)
        except ScheduleError as error:
            self.refuse(str(error).partition(": ")[2])
        grid = nest.body.block.last_op
        assert isinstance(grid, simd.ParallelOp)
        return grid

    def cut(self, tasks: simd.ParallelOp) -> simd.ParallelOp:
        """A thread for each task."""
        body, count, axis = Block(arg_types=[INDEX]), Value(tasks.count), tasks.option("axis")
        with building(body):
            start = Value(body.args[0]) * self.size
            with threads(axis, minimum(count - start, self.size)) as thread:
                clone(tasks.body.ops, {tasks.body.block.args[0]: (start + thread).ssa})
        with building(tasks):
            grid = _emit_grid(f"{axis}/{self.size}", ceil_div(count, self.size), body)
        replace(tasks)
        return grid

    def share_loops(self, grid: simd.ParallelOp) -> None:
        named = [self.loops(grid, axis) for axis in self.threads]
        if len(set(map(len, named))) > 1 or not named[0]:
            self.refuse(f"{', '.join(self.threads)} must lie inside the blocks, and inside one another")
        for loops in zip(*named):
            chain = perfect_chain(self, loops)
            if len(chain) > len(loops) or any(defined_in(loop.ub, chain[0]) for loop in chain):
                self.refuse("the threads' loops must be neighbours, of independent lengths. Interchange them")
            with building(chain[0]):
                counts = [maximum(Value(loop.ub), 0) for loop in chain]
                with threads("*".join(map(axis_of, chain)), product(counts)) as item:
                    run_chain(chain, {index_of(f): k.ssa for f, k in zip(chain, unflatten(item, counts))})
            replace(chain[0])

    def share_reductions(self, grid: simd.ParallelOp) -> None:
        for loop in self.loops(grid, *self.threads):
            try:
                combiners = list(map(Vectorize(axis_of(loop)).combiner, loop.body.block.args[1:]))
            except ScheduleError:
                self.refuse(f"{axis_of(loop)} is not a plain sum, minimum or maximum. Use a loop outside it")
            with building(loop):
                replace(loop, self.reduced(loop, combiners))

    def reduced(self, loop: scf.ForOp, combiners: Sequence[type]) -> list[Value]:
        """Each thread folds every `size`-th term. Then all of them fold those parts, in the same order."""
        axis, initial = axis_of(loop), initial_values(loop)
        parts = [Buffer.allocate("parts", value.type, [self.size]) for value in initial]
        identities = [constant(IDENTITIES[op], value.type) for op, value in zip(combiners, initial)]

        def add_term(k: Value, *totals: Value) -> list[Value]:
            return run_body(loop, k * self.size + thread, totals)

        def combine(k: Value, *totals: Value) -> list[Value]:
            return [result_of(op(v.ssa, part[k].ssa)) for op, v, part in zip(combiners, totals, parts)]

        with threads(axis, constant(self.size)) as thread:
            count = ceil_div(Value(loop.ub) - thread, self.size)
            for part, total in zip(parts, fold(axis, "reduce", count, identities, add_term)):
                part[thread] = total
        return fold(f"{axis}_part", "reduce", self.size, initial, combine)


def _emit_grid(axis: str, count: Value, body: Block) -> simd.ParallelOp:
    grid = simd.ParallelOp.make(count=count.ssa, axis=axis, body=Region(body))
    emit(grid)
    return grid


def _one_block(nest: simd.NestOp) -> simd.ParallelOp:
    body = Block(arg_types=[INDEX])
    body.add_ops([nest.body.block.detach_op(op) for op in list(nest.body.ops)])
    with building(nest.body.block):
        return _emit_grid("all", constant(1), body)


def _drop_checks(nest: simd.NestOp) -> None:
    """A GPU cannot raise. A loop that was ordered only to report its first failure is then parallel."""
    for check in [op for op in nest.walk() if isinstance(op, simd.RequireOp)]:
        loop = check.parent_op()
        replace(check)
        if isinstance(loop, scf.ForOp) and _fills_rows(loop):
            loop.attributes["kind"] = to_attribute("parallel")


def _fills_rows(loop: scf.ForOp) -> bool:
    effects = filter(has_effects, loop.body.ops)
    own = all(op.name == "memref.store" and index_of(loop) in op.operands[2:] for op in effects)
    return own and not loop.iter_args and not written_in(loop) & read_in(loop)
