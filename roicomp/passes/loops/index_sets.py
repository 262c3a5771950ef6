"""Index-set splitting: where a test of a loop's index changes its answer, and running a part of the loop."""

from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import Linear, index_of, is_invariant, sources_of
from roicomp.ir.dsl import Value
from roicomp.ir.rewriting import ValueMap, clone, recompute
from roicomp.ir.roles import axis_of, kind_of
from roicomp_dialects import simd


@dataclass(frozen=True)
class Border:
    """The first index at which a test gives the other answer."""

    loop: scf.ForOp
    place: Linear
    holds_before: bool

    @classmethod
    def of(cls, test: SSAValue, loop: scf.ForOp) -> "Border | None":
        """For `a ± index < b` or `>= b`, where a and b are arithmetic on values from outside the loop."""
        op = test.owner
        if not isinstance(op, simd.CompareOp) or op.option("predicate") not in ("lt", "ge"):
            return None
        excess = Linear.of(op.operands[0]).plus(Linear.of(op.operands[1]), -1)
        if (step := excess.terms.get(index_of(loop), 0)) not in (1, -1):
            return None
        place = Linear({index_of(loop): 1}, int(step < 0)).plus(excess, -step)
        fixed = is_invariant(place.terms, loop)
        if not fixed or any(each.dialect_name() != "arith" for each in sources_of(place.terms, loop)):
            return None
        return cls(loop, place, (op.option("predicate") == "lt") == (step == 1))

    def emit(self) -> Value:
        """Ahead of the loop."""
        terms = recompute(self.place.terms, self.loop, {})
        return sum(
            (term * n for term, n in zip(terms, self.place.terms.values())), dsl.constant(self.place.offset)
        )


def run_part(loop: scf.ForOp, start: Value, count: Value, mapping: ValueMap) -> scf.ForOp:
    """Emit a loop over some of the indices, and extend `mapping` by the copies of the body's values."""
    with dsl.loop(axis_of(loop), kind_of(loop), count) as k:
        mapping[index_of(loop)] = (start + k).ssa
        clone(list(loop.body.ops)[:-1], mapping)
    part = k.ssa.owner.parent_op()
    assert isinstance(part, scf.ForOp)
    return part
