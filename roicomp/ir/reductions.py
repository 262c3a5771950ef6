"""What the running values of a loop compute, and so whether a pass may regroup their terms."""

import math

from xdsl.dialects import arith, scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from roicomp.ir.roles import kind_of
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk

IDENTITIES: dict[type, float] = {
    arith.AddfOp: 0.0,
    arith.AddiOp: 0,
    arith.OrIOp: 0,
    arith.MaximumfOp: -math.inf,
    arith.MaxSIOp: -(2**63),
    arith.MinSIOp: 2**63 - 1,
}
"""The ops that a reduction may combine its terms with, and the term that changes nothing."""


def combiner_of(carried: BlockArgument) -> type[Operation] | None:
    """The one op of `IDENTITIES` that folds terms into a loop's running value.

    None if the loop does anything else with that value, since it then cannot be regrouped.
    """
    running: list[SSAValue] = [carried]
    combiners: set[type[Operation] | None] = set()
    for op in carried.block.ops:
        uses = [k for k, operand in enumerate(op.operands) if operand in running]
        if op.regions and any(value in running for inner in walk(op)[1:] for value in inner.operands):
            return None
        match op, uses:
            case scf.YieldOp(), [k] if k == carried.index - 1 and len(combiners) == 1:
                return combiners.pop()
            case _, []:
                continue
            case scf.ForOp() as inner, [k] if k >= 3:
                combiners.add(combiner_of(inner.body.block.args[k - 2]))
                running.append(inner.results[k - 3])
                continue
            case simd.SelectOp(), [1, 2]:  # a term that some iterations skip
                pass
            case simd.MulAddOp(), [2]:
                combiners.add(arith.AddfOp)
            case _, [_] if type(op) in IDENTITIES:
                combiners.add(type(op))
            case _:
                return None
        running += op.results
    return None


def sums_of(loop: scf.ForOp) -> list[bool]:
    """For each running value, whether it is a float sum that may be taken in any order."""
    reduces = kind_of(loop) == "reduce"
    return [reduces and combiner_of(carried) is arith.AddfOp for carried in loop.body.block.args[1:]]
