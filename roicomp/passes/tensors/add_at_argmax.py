from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from roicomp.errors import ScheduleError
from roicomp.passes.base import TapsPass
from roicomp_dialects import taps
from roicomp_dialects.syntax import walk


def scatters_with_argmax(scope: Operation) -> list[taps.ScatterOp]:
    return [op for op in walk(scope) if isinstance(op, taps.ScatterOp) and op.argmax and len(op.plans) == 2]


@dataclass(frozen=True)
class AddAtArgmax(TapsPass):
    """Add each bin of a gradient straight to its saved argmax, so that no plan is built and no bin searched.

    for y, x in bin: sums[y, x] += value if (y, x) == argmax else 0  ->  sums[argmax] += value

    Each channel then adds to a pixel of its own, so channels no longer suit vectors.
    """

    name = "roi-add-at-argmax"

    def rewrite(self, function: func.FuncOp) -> None:
        if not (scatters := scatters_with_argmax(function)):
            raise ScheduleError(f"{self.name}: no gradient here has a saved argmax")
        for op in scatters:
            Rewriter.replace_op(op, taps.IndexedAddOp.create(operands=op.operands, attributes=op.attributes))
