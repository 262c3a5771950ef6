from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.ir.builder import walk
from roicomp.ir.program import expect_stage
from roicomp.ir.rewriting import replace
from roicomp.ir.simplify import simplify
from roicomp.passes.base import lower_to
from roicomp_dialects import simd


@dataclass(frozen=True)
class DropChecks(ModulePass):
    """Delete the checks on data, which a GPU cannot raise, so that their maps can be inlined.

    map { require valid; yield image }  ->  map { yield image }

    Checks on sizes stay, since the host makes those.
    """

    name = "roi-drop-checks"
    stage: ClassVar[str] = "taps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower_to("taps", ctx, op)
        function = expect_stage(op, "taps", self.name)
        for check in walk(function):
            if isinstance(check, simd.RequireOp) and check.parent_op() is not function:
                replace(check)
        simplify(function)
