from dataclasses import dataclass
from functools import partial

from xdsl.dialects import func
from xdsl.dialects.builtin import f64
from xdsl.ir import Attribute

from roicomp.ir.dsl import wrap
from roicomp.ir.tensors import Tensor, generate, retype
from roicomp.passes.base import TapsPass
from roicomp_dialects import taps
from roicomp_dialects.syntax import element_of


@dataclass(frozen=True)
class WidenSums(TapsPass):
    """Sum the maps' gradients in float64, for pixels that take more terms than float32 can add in a row.

    y = accumulate : f32  ->  wide = accumulate : f64;  y = map { round wide[..] }
    """

    name = "roi-widen-sums"

    def rewrite(self, function: func.FuncOp) -> None:
        for accumulate in [op for op in function.body.ops if isinstance(op, taps.AccumulateOp)]:
            for k, result in enumerate(accumulate.results):
                if element_of(result) != f64:
                    sizes = wrap(accumulate.shapes[4 * k : 4 * k + 4])
                    retype(result, f64, sizes, partial(_narrowed, element_of(result)))


def _narrowed(element: Attribute, wide: Tensor) -> Tensor:
    return generate("narrow", wide.sizes, lambda *at: wide[at].to(element), layout=wide.layout)
