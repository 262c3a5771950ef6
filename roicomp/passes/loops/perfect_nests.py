"""Perfect nests: loops that lie directly inside one another, which a pass may reorder or merge."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from xdsl.dialects import scf
from xdsl.ir import Operation

from roicomp.ir import dsl
from roicomp.ir.analysis import index_of, loops_around
from roicomp.ir.dsl import Value
from roicomp.ir.effects import has_effects, read_in, written_in
from roicomp.ir.rewriting import ValueMap, recompute, run_body
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp_dialects import simd


def loops_between(refuser: NestPass, loops: Sequence[scf.ForOp]) -> list[scf.ForOp]:
    """The loops from the outermost of these to the innermost."""
    innermost = max(loops, key=lambda loop: len(loops_around(loop)))
    chain = [*reversed(loops_around(innermost)), innermost]
    if apart := [loop for loop in loops if loop not in chain]:
        refuser.refuse(f"{axis_of(apart[0])} and {axis_of(innermost)} do not lie inside one another")
    return chain[min(map(chain.index, loops)) :]


def perfect_chain(refuser: NestPass, loops: Sequence[scf.ForOp]) -> list[scf.ForOp]:
    """`loops_between`, but refuses unless only pure values lie between one loop and the next."""
    chain = loops_between(refuser, loops)
    if reason := imperfection(chain):
        refuser.refuse(reason)
    return chain


def imperfection(chain: Sequence[scf.ForOp]) -> str:
    """Why loops that each hold the next are no perfect nest. Empty if they are one."""
    written = written_in(chain[0])
    for loop in chain:
        if loop.iter_args:
            return f"{axis_of(loop)} carries a running value. Name only loops outside it"
    for outer, inner in pairwise(chain):
        for op in outer.body.ops:
            if op is not inner and (op.is_ancestor(inner) or has_effects(op) or written & read_in(op)):
                return f"work is done between {axis_of(outer)} and {axis_of(inner)}: {_cause(op)}"
    return ""


def _cause(work: Operation) -> str:
    if isinstance(work, simd.AllocOp):
        return f"scratch ({work.result.name_hint}) is filled there. Apply this before the pass that made it"
    if isinstance(work, scf.IfOp):
        return "a choice among versions of the loops. Apply this before unroll, vectorize or separate"
    if isinstance(work, scf.ForOp):
        return f"a loop over {axis_of(work)}. Apply this before the pass that made it"
    return f"{work.name}. Apply this pass earlier"


@contextmanager
def copies_of(loops: Sequence[scf.ForOp], scope: Operation) -> Iterator[ValueMap]:
    """Open empty copies of loops from inside `scope`, in this order. Gives their new indices."""
    mapping: ValueMap = {}
    with ExitStack() as stack:
        for old in loops:
            (count,) = recompute([old.ub], scope, mapping)
            mapping[index_of(old)] = stack.enter_context(dsl.loop(axis_of(old), kind_of(old), count)).ssa
        yield mapping


def run_chain(chain: Sequence[scf.ForOp], mapping: ValueMap) -> None:
    """Emit the innermost body for the indices in `mapping`, with the values computed on the way in."""
    between: list[Operation] = [op for loop in chain[:-1] for op in loop.body.ops if op not in chain]
    recompute([result for op in between for result in op.results], chain[0], mapping)
    run_body(chain[-1], Value(mapping[index_of(chain[-1])]), (), mapping)
