from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Block, Region

from roicomp.gpu.passes.cooperation import cooperate, share_grid, shared_bytes, threads
from roicomp.ir.analysis import defined_in, index_of
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building, emit
from roicomp.ir.dsl import Value, ceil_div, constant, fori_loop, minimum, result_of
from roicomp.ir.effects import has_effects, read_in, written_in
from roicomp.ir.reductions import IDENTITIES, combiner_of
from roicomp.ir.rewriting import clone, initial_values, replace, run_body
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.loops.perfect_nests import perfect_chain, run_chain
from roicomp.passes.threads.parallelize import share_as_tasks
from roicomp_dialects import simd
from roicomp_dialects.syntax import to_attribute

MAX_THREADS = 1024
FAN_IN = 16
"""The parts of a shared reduction that one thread combines."""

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
        if len(set(self.needs())) < len(self.needs()):
            self.refuse("name each axis once")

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
            grid = share_as_tasks(self, nest, self.blocks) if self.blocks else _one_block(nest)
            share = self.share_reductions if reduces else self.share_loops
            share(grid)
        else:
            grid = self.cut(share_as_tasks(self, nest, self.threads))
        grid.attributes["threads"] = to_attribute(self.size)
        cooperate(grid, self.refuse)
        if shared_bytes(grid) > MAX_SHARED_BYTES:
            self.refuse(f"scratch must have a fixed size, at most {MAX_SHARED_BYTES} bytes. Shrink the tiles")

    def cut(self, tasks: simd.ParallelOp) -> simd.ParallelOp:
        """Give each task a thread, in blocks of `size`."""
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

                def run(at: Sequence[Value], chain: list[scf.ForOp] = chain) -> None:
                    run_chain(chain, {index_of(loop): k.ssa for loop, k in zip(chain, at)})

                share_grid("*".join(map(axis_of, chain)), [Value(loop.ub) for loop in chain], run)
            replace(chain[0])

    def share_reductions(self, grid: simd.ParallelOp) -> None:
        for loop in self.loops(grid, *self.threads):
            combiners = list(filter(None, map(combiner_of, loop.body.block.args[1:])))
            if len(combiners) < len(loop.results):
                self.refuse(f"{axis_of(loop)} is not a plain sum, minimum or maximum. Use a loop outside it")
            with building(loop):
                replace(loop, self.reduced(loop, combiners))

    def reduced(self, loop: scf.ForOp, combiners: Sequence[type]) -> list[Value]:
        """Each thread folds every `size`-th term. A tree of fewer threads combines those parts."""
        axis, initial = axis_of(loop), initial_values(loop)
        identities = [constant(IDENTITIES[op], value.type) for op, value in zip(combiners, initial)]

        def in_parts(name: str, count: Value, size: int, add: Callable[..., list[Value]]) -> list[Buffer]:
            parts = [Buffer.allocate("parts", value.type, [size]) for value in initial]
            with threads(name, constant(size)) as thread:
                turns = ceil_div(count - thread, size)
                totals = fori_loop(
                    name, "reduce", turns, identities, lambda k, *v: add(k * size + thread, *v)
                )
                for part, total in zip(parts, totals):
                    part[thread] = total
            return parts

        def combine(k: Value, *totals: Value) -> list[Value]:
            return [result_of(op(v.ssa, part[k].ssa)) for op, v, part in zip(combiners, totals, parts)]

        size = self.size
        parts = in_parts(axis, Value(loop.ub), size, lambda k, *totals: run_body(loop, k, totals))
        while size > FAN_IN:
            count, size = size, -(-size // FAN_IN)
            parts = in_parts(f"{axis}_part", constant(count), size, combine)
        return fori_loop(f"{axis}_part", "reduce", size, initial, combine)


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
