from dataclasses import dataclass

from xdsl.dialects import func

from roicomp.ir.rewriting import replace
from roicomp.passes.base import TapsPass
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk


@dataclass(frozen=True)
class DropChecks(TapsPass):
    """Delete the checks on data, which a GPU cannot raise, so that their maps can be inlined.

    map { require valid; yield image }  ->  map { yield image }

    Checks on sizes stay, since the host makes those.
    """

    name = "roi-drop-checks"

    def rewrite(self, function: func.FuncOp) -> None:
        for check in walk(function):
            if isinstance(check, simd.RequireOp) and check.parent_op() is not function:
                replace(check)
