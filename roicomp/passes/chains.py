"""Perfect nests: loops that lie directly inside one another, which a pass may reorder or merge."""

from collections.abc import Sequence
from itertools import pairwise

from xdsl.dialects import scf
from xdsl.ir import Operation

from roicomp.ir.analysis import index_of, loops_around
from roicomp.ir.builder import Mapping, recompute
from roicomp.ir.dsl import Value
from roicomp.ir.rewriting import run_body
from roicomp.ir.roles import axis_of
from roicomp.ir.simplify import has_effects, read_in, written_in
from roicomp.passes.base import NestPass


def perfect_chain(refuser: NestPass, loops: Sequence[scf.ForOp]) -> list[scf.ForOp]:
    """The loops from the outermost of these to the innermost, if only pure values lie between them."""
    innermost = max(loops, key=lambda loop: len(loops_around(loop)))
    chain = [*reversed(loops_around(innermost)), innermost]
    if not set(loops) <= set(chain):
        refuser.refuse("these loops do not lie inside one another")
    chain = chain[min(map(chain.index, loops)) :]
    written = written_in(chain[0])
    for loop in chain:
        if loop.iter_args:
            refuser.refuse(f"{axis_of(loop)} carries a running value. Name only loops outside it")
    for outer, inner in pairwise(chain):
        between = [op for op in outer.body.ops if op is not inner]
        if inner.parent_op() is not outer or any(has_effects(op) or written & read_in(op) for op in between):
            refuser.refuse(
                f"work is done between {axis_of(outer)} and {axis_of(inner)}. Apply this pass earlier"
            )
    return chain


def run_chain(chain: Sequence[scf.ForOp], mapping: Mapping) -> None:
    """Emit the innermost body for the indices in `mapping`, with the values computed on the way in."""
    between: list[Operation] = [op for loop in chain[:-1] for op in loop.body.ops if op not in chain]
    recompute([result for op in between for result in op.results], chain[0], mapping)
    run_body(chain[-1], Value(mapping[index_of(chain[-1])]), (), mapping)
