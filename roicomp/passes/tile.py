from dataclasses import dataclass

from xdsl.dialects import scf

from roicomp.lowering.builder import building
from roicomp.lowering.dsl import Value, ceil_div, constant, fold, minimum
from roicomp.lowering.rewriting import initial_values, replace, run_body
from roicomp.passes.analysis import axis_of, kind_of, loops_in
from roicomp.passes.base import NestPass
from roicomp_dialects import simd


@dataclass(frozen=True)
class Tile(NestPass):
    """Split a loop in two:  for c in C  ->  for c_o in ceil(C/size): for c_i in min(size, the rest)."""

    name = "roi-tile"

    axis: str
    size: int

    def needs(self) -> tuple[str, ...]:
        return (self.axis,)

    def check_options(self) -> None:
        self.check_range("size", 1, 2**30)

    def rewrite(self, nest: simd.NestOp) -> None:
        if {f"{self.axis}_o", f"{self.axis}_i"} & set(map(axis_of, loops_in(nest))):
            self.refuse(f"{self.axis} is already tiled. Tile {self.axis}_o or {self.axis}_i")
        for loop in self.loops(nest, self.axis):
            with building(loop):
                replace(loop, self.tiled(loop))

    def tiled(self, loop: scf.ForOp) -> list[Value]:
        count, kind = Value(loop.ub), kind_of(loop)

        def run_tile(tile: Value, *carried: Value) -> list[Value]:
            start = tile * self.size
            if count.known is not None and (count.known <= self.size or count.known % self.size == 0):
                length = constant(min(count.known, self.size))
            else:
                length = minimum(count - start, self.size)
            return fold(f"{self.axis}_i", kind, length, carried, lambda k, *v: run_body(loop, start + k, v))

        return fold(f"{self.axis}_o", kind, ceil_div(count, self.size), initial_values(loop), run_tile)
