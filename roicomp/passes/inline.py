from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.errors import ScheduleError
from roicomp.ir.program import expect_stage
from roicomp.ir.simplify import has_effects, simplify
from roicomp.passes.base import lower_to
from roicomp.passes.fuse import gathers, recompute_at
from roicomp_dialects import taps


@dataclass(frozen=True)
class Inline(ModulePass):
    """Compute the map with this `label` wherever it is read, even if that computes an element many times.

    y = map { exp(x[..]) };  z = map { y[..] / sum(y) }  ->  z = map { exp(x[..]) / sum(exp(x)) }
    """

    name = "roi-inline"
    stage: ClassVar[str] = "taps"

    label: str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower_to("taps", ctx, op)
        function = expect_stage(op, "taps", self.name)
        maps = [op for op in function.body.ops if isinstance(op, taps.MapOp)]
        plain = {op.option("label"): op for op in maps if not has_effects(op) and not gathers(op)}
        if not isinstance(self.label, str) or self.label not in plain:
            raise ScheduleError(f"{self.name}: the maps that can be inlined are {', '.join(plain)}")
        for use in [use for result in plain[self.label].results for use in result.uses]:
            if isinstance(use.operation, taps.ReadOp):
                recompute_at(plain[self.label], [use.operation])
        simplify(function)
