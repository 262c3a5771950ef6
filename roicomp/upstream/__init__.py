"""Conversion to upstream MLIR: a scheduled kernel in func, scf, cf, arith, math, memref and vector alone."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import cse

from roicomp.ir.program import function_of
from roicomp.passes.finishing.finish import finish
from roicomp.upstream.memory import lower_memory
from roicomp.upstream.nests import lower_nests
from roicomp.upstream.numbers import lower_numbers


@dataclass(frozen=True)
class ToUpstream(ModulePass):
    """From the loops stage. The result is only for printing: xDSL's verifier knows too little of vectors."""

    name = "roi-to-upstream"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        finish(op)
        function = function_of(op)
        lower_nests(function)
        lower_memory(function)
        lower_numbers(function)  # last, since the others compute with our own ops
        cse(op)
        function.attributes["llvm.emit_c_interface"] = UnitAttr()
