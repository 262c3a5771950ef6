from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import f64
from xdsl.rewriter import Rewriter

from roicomp.ir.builder import building
from roicomp.ir.dsl import Value
from roicomp.ir.tensors import Tensor, generate, sized_type
from roicomp.passes.base import TapsPass
from roicomp_dialects import taps
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import element_of


@dataclass(frozen=True)
class WidenSums(TapsPass):
    """Sum the maps' gradients in float64, for pixels that take more terms than float32 can add in a row.

    y = accumulate : f32  ->  wide = accumulate : f64;  y = map { round wide[..] }
    """

    name = "roi-widen-sums"

    def rewrite(self, function: func.FuncOp) -> None:
        for accumulate in [op for op in function.body.ops if isinstance(op, taps.AccumulateOp)]:
            for k in range(len(accumulate.results)):
                if element_of(accumulate.results[k]) != f64:
                    _widen(accumulate, k)


def _widen(accumulate: taps.AccumulateOp, k: int) -> None:
    result, sizes = accumulate.results[k], tuple(map(Value, accumulate.shapes[4 * k : 4 * k + 4]))
    element, layout, users = element_of(result), layout_of(result), list(result.uses)
    wide = Tensor(Rewriter.replace_value_with_new_type(result, sized_type(f64, sizes, layout)), sizes)
    assert accumulate.next_op is not None
    with building(accumulate.next_op):
        narrow = generate("narrow", sizes, lambda *at: wide[at].to(element), layout=layout)
    for use in users:
        use.operation.operands[use.index] = narrow.ssa
