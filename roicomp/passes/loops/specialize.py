from dataclasses import dataclass

from roicomp.ir.analysis import is_invariant
from roicomp.ir.builder import building
from roicomp.ir.rewriting import copy_under, recompute
from roicomp.passes.base import NestPass
from roicomp_dialects import simd


@dataclass(frozen=True)
class Specialize(NestPass):
    """Give a loop a second version for when it proves shorter than `below`, to be scheduled on its own.

    for q in Q: ...  ->  if Q < below: for short_q in Q: ...;  else: for q in Q: ...

    With `at`, that loop around it is the one to get two versions. Each loop of the copy gains the prefix.
    """

    name = "roi-specialize"

    axis: str
    below: int
    at: str | None = None

    def needs(self) -> tuple[str, ...]:
        return (self.axis, self.at or self.axis)

    def check_options(self) -> None:
        self.check_range("below", 1, 2**30)

    def rewrite(self, nest: simd.NestOp) -> None:
        loop, outer = (self.only_loop(nest, axis) for axis in self.needs())
        if not outer.is_ancestor(loop):
            self.refuse(f"{self.axis} is not inside {self.at}. Name a loop around it")
        if not is_invariant([loop.ub], outer):
            self.refuse(f"the length of {self.axis} varies inside {self.at}. Name a loop further in")
        self.check_growth(outer, 2)
        with building(outer):
            is_short = recompute([loop.ub], outer, {})[0] < self.below
        copy_under(is_short, outer, "short_")
