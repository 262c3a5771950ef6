from dataclasses import dataclass

from xdsl.dialects import func

from roicomp.ir.effects import has_effects
from roicomp.passes.base import TapsPass
from roicomp.passes.tensors.fuse import gathers, recompute_at
from roicomp_dialects import taps


@dataclass(frozen=True)
class Inline(TapsPass):
    """Compute the map with this `label` wherever it is read, even if that computes an element many times.

    y = map { exp(x[..]) };  z = map { y[..] / sum(y) }  ->  z = map { exp(x[..]) / sum(exp(x)) }
    """

    name = "roi-inline"

    label: str

    def rewrite(self, function: func.FuncOp) -> None:
        maps = [op for op in function.body.ops if isinstance(op, taps.MapOp)]
        plain = {op.option("label"): op for op in maps if not has_effects(op) and not gathers(op)}
        if self.label not in plain:
            self.refuse(f"the maps that can be inlined are {', '.join(plain)}")
        for use in [use for result in plain[self.label].results for use in result.uses]:
            if isinstance(use.operation, taps.ReadOp):
                recompute_at(plain[self.label], [use.operation])
