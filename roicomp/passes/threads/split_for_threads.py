from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf

from roicomp.ir import dsl
from roicomp.ir.analysis import defined_in, loops_around
from roicomp.ir.builder import INDEX, building
from roicomp.ir.dsl import Value, ceil_div, maximum, minimum, product, result_of
from roicomp.ir.rewriting import replace, run_body
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp_dialects import simd


@dataclass(frozen=True)
class SplitForThreads(NestPass):
    """Cut a parallel loop into as few parts as give every thread a task, with the loops outside it.

    for n: for p  ->  for n: for p_part in ceil(threads / N): for p in that part

    Unlike tiles, parts cost nothing on few threads, even where each then packs the maps again.
    """

    name = "roi-split-for-threads"

    axis: str

    def needs(self) -> tuple[str, ...]:
        return (self.axis,)

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.only_loop(nest, self.axis)
        around = loops_around(loop)
        for each in (loop, *around):
            if kind_of(each) != "parallel" or (around and defined_in(each.ub, around[-1])):
                self.refuse(f"{self.axis} and the loops outside it must be parallel, of independent lengths")
        with building(loop):
            count = Value(loop.ub)
            parts = minimum(parts_for_threads(around), count)
            with dsl.loop(axis_of(loop).part("part"), "parallel", parts) as part:
                first, stop = count * part // parts, count * (part + 1) // parts
                with dsl.loop(axis_of(loop), "parallel", stop - first) as k:
                    run_body(loop, first + k, ())
        replace(loop)


def parts_for_threads(tasks: Sequence[scf.ForOp]) -> Value:
    """The parts into which each iteration of these loops must be cut, to give every thread a task."""
    threads = result_of(simd.ThreadCountOp.make([INDEX]))
    return ceil_div(threads, maximum(product([Value(loop.ub) for loop in tasks]), 1))
