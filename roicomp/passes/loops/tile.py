from dataclasses import dataclass

from roicomp.ir.analysis import loops_in
from roicomp.ir.rewriting import split
from roicomp.ir.roles import axis_of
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
            split(loop, self.size, axis_of(loop).part("o"), axis_of(loop).part("i"))
