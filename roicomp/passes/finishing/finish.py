"""What every schedule ends with, on the way to LLVM."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import InsertPoint, Rewriter

from roicomp.ir.analysis import loops_in, nests_of, upper_bound
from roicomp.ir.program import function_of
from roicomp.ir.roles import axis_of, role_of
from roicomp.ir.simplify import delete_unread_plans, simplify
from roicomp.passes.finishing.long_sums import block_long_sums
from roicomp.passes.finishing.spill import spill
from roicomp.passes.memory.expand_copies import ExpandCopies
from roicomp.passes.memory.prefetch import Prefetch
from roicomp.passes.threads.parallelize import Parallelize
from roicomp.passes.vectors.vectorize import DEFAULT_LANES, Vectorize, power_of_two_above
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk

DECLARATIONS = (simd.WithinOp, simd.CasesOp, simd.SpecialOp, simd.UnboundedOp)


def finish(module: ModuleOp, on_gpu: bool = False) -> None:
    """Expand the copies that are left, and the rare paths that bound memory and rounding.

    Drop the declarations for passes, and whatever only they needed.
    """
    function, copies = function_of(module), ExpandCopies()
    for nest in nests_of(function):
        if copies.matches(nest):
            copies.rewrite(nest)
        block_long_sums(nest)
    for op in list(function.body.block.ops):
        if on_gpu and isinstance(op, simd.FallbackOp | simd.SpillOp):
            Rewriter.erase_op(op)
        elif isinstance(op, simd.FallbackOp):
            _inline(op)
    for op in walk(function):
        if type(op) in DECLARATIONS:
            Rewriter.replace_op(op, [], [op.operands[0]])
    simplify(function)
    delete_unread_plans(function)
    _spill_plans(function)


def _inline(fallback: simd.FallbackOp) -> None:
    """Put a fallback's nests in its place, and schedule them as their loops' roles say."""
    nests = [op for op in fallback.body.ops if isinstance(op, simd.NestOp)]
    Rewriter.inline_block(fallback.body.block, InsertPoint.before(fallback))
    Rewriter.erase_op(fallback)
    for nest in nests:
        if lanes := [loop for loop in loops_in(nest) if role_of(loop) == "lane"]:
            width = power_of_two_above(max(upper_bound(loop.ub) or 1 for loop in lanes))
            Vectorize(axis_of(lanes[0]), min(width, DEFAULT_LANES)).rewrite(nest)
        for rows in [axis_of(loop) for loop in loops_in(nest) if role_of(loop) == "bin_row"]:
            Prefetch(rows, apart=True).rewrite(nest)
        if tasks := [axis_of(loop) for loop in loops_in(nest) if role_of(loop) == "task"]:
            Parallelize(tuple(tasks)).rewrite(nest)


def _spill_plans(function: func.FuncOp) -> None:
    """It comes after the last `simplify`, which cannot see through a choice between two buffers."""
    for op in [op for op in function.body.block.ops if isinstance(op, simd.SpillOp)]:
        spill(function, op)
        Rewriter.erase_op(op)
