from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

from xdsl.dialects import scf
from xdsl.ir import Operation

from roicomp.lowering import dsl
from roicomp.lowering.builder import Mapping, building, recompute
from roicomp.lowering.dsl import Value
from roicomp.lowering.rewriting import replace, run_body
from roicomp.lowering.tidy import has_effects, read_in, written_in
from roicomp.passes.analysis import axis_of, depends_on, index_of, kind_of, loops_around
from roicomp.passes.base import NestPass
from roicomp_dialects import simd


@dataclass(frozen=True)
class Interchange(NestPass):
    """Put the named loops in this order, outermost first:  for r: for c  ->  for c: for r."""

    name = "roi-interchange"

    axes: tuple[str, ...]

    def needs(self) -> tuple[str, ...]:
        return self.axes

    def check_options(self) -> None:
        if len(set(self.axes)) != len(self.axes) or len(self.axes) < 2:
            self.refuse("name two or more axes, each once")

    def rewrite(self, nest: simd.NestOp) -> None:
        named = [self.only_loop(nest, axis) for axis in self.axes]
        chain = perfect_chain(self, named)
        moving = iter(named)
        order = [next(moving) if loop in named else loop for loop in chain]
        for depth, loop in enumerate(order):
            if kind_of(loop) == "ordered" and loop is not chain[depth]:
                self.refuse(f"along {axis_of(loop)}, {simd.LOOP_KINDS['ordered']}. Leave it in place")
            for inner in order[depth + 1 :]:
                if depends_on([loop.ub], index_of(inner), chain[0]):
                    self.refuse(
                        f"the length of {axis_of(loop)} depends on {axis_of(inner)}, so it must lie inside it"
                    )
        mapping: Mapping = {}
        with building(chain[0]), ExitStack() as stack:
            for loop in order:
                (count,) = recompute([loop.ub], chain[0], mapping)
                mapping[index_of(loop)] = stack.enter_context(
                    dsl.loop(axis_of(loop), kind_of(loop), Value(count))
                ).ssa
            run_chain(chain, mapping)
        replace(chain[0])


def perfect_chain(refuser: NestPass, loops: Sequence[scf.ForOp]) -> list[scf.ForOp]:
    """The loops from the outermost of these to the innermost, if only pure values lie between them."""
    innermost = max(loops, key=lambda loop: len(loops_around(loop)))
    chain = [*reversed(loops_around(innermost)), innermost]
    if not set(loops) <= set(chain):
        refuser.refuse("these loops do not lie inside one another")
    chain = chain[min(map(chain.index, loops)) :]
    written = written_in(chain[0])
    for loop in chain:
        if loop.iter_args:
            refuser.refuse(f"{axis_of(loop)} carries a running value. Name only loops outside it")
    for outer, inner in pairwise(chain):
        between = [op for op in outer.body.ops if op is not inner]
        if inner.parent_op() is not outer or any(has_effects(op) or written & read_in(op) for op in between):
            refuser.refuse(
                f"work is done between {axis_of(outer)} and {axis_of(inner)}. Apply this pass earlier"
            )
    return chain


def run_chain(chain: Sequence[scf.ForOp], mapping: Mapping) -> None:
    """Emit the innermost body for the indices in `mapping`, with the values computed on the way in."""
    between: list[Operation] = [op for loop in chain[:-1] for op in loop.body.ops if op not in chain]
    recompute([result for op in between for result in op.results], chain[0], mapping)
    run_body(chain[-1], Value(mapping[index_of(chain[-1])]), (), mapping)
