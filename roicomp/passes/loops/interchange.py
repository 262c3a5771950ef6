from dataclasses import dataclass

from xdsl.dialects import scf

from roicomp.ir.analysis import depends_on, index_of, loops_around
from roicomp.ir.builder import building
from roicomp.ir.rewriting import replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.loops.perfect_nests import copies_of, loops_between, perfect_chain, run_chain
from roicomp.passes.loops.sinking import sink
from roicomp_dialects import simd


@dataclass(frozen=True)
class Interchange(NestPass):
    """Put the named loops in this order, outermost first:  for r: for c  ->  for c: for r.

    A parallel loop can move inside a reduction, which then keeps a running value for each of its iterations.
    """

    name = "roi-interchange"

    axes: tuple[str, ...]

    def needs(self) -> tuple[str, ...]:
        return self.axes

    def check_options(self) -> None:
        if len(set(self.axes)) != len(self.axes) or len(self.axes) < 2:
            self.refuse("name two or more axes, each once")

    def rewrite(self, nest: simd.NestOp) -> None:
        named = [self.only_loop(nest, axis) for axis in self.axes]
        chain = loops_between(self, named)
        moving = iter(named)
        order = [next(moving) if loop in named else loop for loop in chain]
        reductions = [loop for loop in chain if loop.iter_args]
        if not reductions:
            return self.permute(perfect_chain(self, named), order)
        if (wanted := [loop for loop in named if loop.iter_args]) != sorted(wanted, key=chain.index):
            if any(kind_of(loop) == "ordered" for loop in wanted):
                self.refuse(f"along these axes, {simd.LOOP_KINDS['ordered']}. Keep their order")
            self.refuse("the reductions carry values into each other. Keep their order")
        free = [loop for loop in order if not loop.iter_args]
        if chain[: len(free)] != sorted(free, key=chain.index):
            self.refuse(
                f"a loop lies inside {axis_of(reductions[0])}, which carries a value. It cannot move out"
            )
        # For each reduction from the outermost, the axes that go inside it.
        inside = [
            [axis_of(f) for f in order[k:] if f in free] for k, loop in enumerate(order) if loop.iter_args
        ]
        if len(free) > 1:
            self.permute(perfect_chain(self, free), free)
        for axes, reduction in zip(inside, list(map(axis_of, reductions))):
            if axes:
                target = self.only_loop(nest, reduction)
                loops = perfect_chain(self, loops_around(target)[: len(axes)])
                if list(map(axis_of, loops)) != axes:
                    self.refuse(f"{reduction} does not vary with {axes[-1]}, and already lies outside it")
                sink(self, nest, loops, target)

    def permute(self, chain: list[scf.ForOp], order: list[scf.ForOp]) -> None:
        for depth, loop in enumerate(order):
            if kind_of(loop) == "ordered" and loop is not chain[depth]:
                self.refuse(f"along {axis_of(loop)}, {simd.LOOP_KINDS['ordered']}. Leave it in place")
            for inner in order[depth + 1 :]:
                if depends_on([loop.ub], index_of(inner), chain[0]):
                    self.refuse(
                        f"the length of {axis_of(loop)} depends on {axis_of(inner)}, so it must lie inside it"
                    )
        with building(chain[0]), copies_of(order, chain[0]) as mapping:
            run_chain(chain, mapping)
        replace(chain[0])
