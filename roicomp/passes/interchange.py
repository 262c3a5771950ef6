from contextlib import ExitStack
from dataclasses import dataclass

from roicomp.ir import dsl
from roicomp.ir.analysis import depends_on, index_of
from roicomp.ir.builder import Mapping, building, recompute
from roicomp.ir.dsl import Value
from roicomp.ir.rewriting import replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.chains import perfect_chain, run_chain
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
