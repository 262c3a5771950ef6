from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f64
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from roicomp.ir.builder import building
from roicomp.ir.dsl import Value
from roicomp.ir.program import expect_stage
from roicomp.ir.tensors import Tensor, generate, sized_type
from roicomp.passes.base import lower_to
from roicomp_dialects import taps
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import element_of


@dataclass(frozen=True)
class WidenSums(ModulePass):
    """Sum the maps' gradients in float64, for pixels that take more terms than float32 can add in a row.

    y = spread : f32  ->  wide = spread : f64;  y = map { round wide[..] }
    """

    name = "roi-widen-sums"
    stage: ClassVar[str] = "taps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower_to("taps", ctx, op)
        for spread in [
            op for op in expect_stage(op, "taps", self.name).body.ops if isinstance(op, taps.AccumulateOp)
        ]:
            for k in range(len(spread.results)):
                if element_of(spread.results[k]) != f64:
                    _widen(spread, k)


def _widen(spread: taps.AccumulateOp, k: int) -> None:
    result, sizes = spread.results[k], tuple(map(Value, spread.shapes[4 * k : 4 * k + 4]))
    element, layout, users = element_of(result), layout_of(result), list(result.uses)
    wide = Tensor(Rewriter.replace_value_with_new_type(result, sized_type(f64, sizes, layout)), sizes)
    assert spread.next_op is not None
    with building(spread.next_op):
        narrow = generate("narrow", sizes, lambda *at: wide[at].to(element), layout=layout)
    for use in users:
        use.operation.operands[use.index] = narrow.ssa
