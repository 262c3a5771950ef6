"""What every schedule ends with, on the way to LLVM."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from roicomp.lowering.program import function_of
from roicomp.lowering.tidy import delete_unread_plans, tidy
from roicomp.passes.analysis import nests_of
from roicomp.passes.expand_copies import ExpandCopies
from roicomp_dialects import simd


def finish(module: ModuleOp, on_gpu: bool = False) -> None:
    """Expand the copies that are left. Drop the declarations for passes, and whatever only they needed."""
    function, copies = function_of(module), ExpandCopies()
    for nest in filter(copies.matches, nests_of(function)):
        copies.rewrite(nest)
    for op in [op for op in function.walk() if isinstance(op, simd.WithinOp | simd.CasesOp)]:
        Rewriter.replace_op(op, [], [op.value])
    tidy(function)
    delete_unread_plans(function)
