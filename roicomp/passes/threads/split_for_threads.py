from collections.abc import Sequence
from dataclasses import dataclass

from roicomp.ir import dsl
from roicomp.ir.analysis import defined_in, loops_around
from roicomp.ir.builder import INDEX, building
from roicomp.ir.dsl import Value, ceil_div, maximum, minimum, product, result_of, wrap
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
            parts = minimum(parts_for_threads(wrap(each.ub for each in around)), count)
            with dsl.loop(axis_of(loop).part("part"), "parallel", parts) as part:
                first, stop = count * part // parts, count * (part + 1) // parts
                with dsl.loop(axis_of(loop), "parallel", stop - first) as k:
                    run_body(loop, first + k, ())
        replace(loop)


def parts_for_threads(tasks: Sequence[Value]) -> Value:
    """The parts into which to cut each iteration of loops of these lengths, so that no thread is idle."""
    threads = result_of(simd.ThreadCountOp.make([INDEX]))
    return ceil_div(threads, maximum(product(tasks), 1))
