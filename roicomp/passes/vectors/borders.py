"""Cutting a loop where its branches change sides, as at the borders of a concatenation's parts."""

from xdsl.dialects import scf
from xdsl.ir import Operation

from roicomp.ir.analysis import Linear, depends_on, index_of, loops_in, sources_of
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, constant, fori_loop, loop, where
from roicomp.ir.rewriting import ValueMap, clone, recompute, replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk


def split_at_borders(along: scf.ForOp) -> scf.ForOp:
    """Gives a loop over one run of indices, within which all lanes of a vector take the same side.

    for k: if k < a: ...  ->  for each run (start, stop): for k in start..stop: if start < a: ...
    """
    conditions = [op.cond.owner for op in walk(along) if isinstance(op, scf.IfOp)]
    tests = [op for op in conditions if isinstance(op, simd.CompareOp) and _is_border(op, along)]
    if not tests or along.iter_args:
        return along

    def run(_: Value, start: Value) -> list[Value]:
        stop = Value(along.ub)
        for border in borders:
            stop = where((border > start) & (border < stop), border, stop)
        mapping: ValueMap = {test.result: (start < border).ssa for test, border in zip(tests, borders)}
        with loop(axis_of(along), kind_of(along), stop - start) as k:
            mapping[index_of(along)] = (start + k).ssa
            clone(list(along.body.ops)[:-1], mapping)
        return [stop]

    with building(along):
        at_zero: ValueMap = {index_of(along): constant(0).ssa}
        sides = [recompute(test.operands, along, at_zero) for test in tests]
        borders = [right - left for left, right in sides]
        (end,) = fori_loop("run", "ordered", len(borders) + 1, [constant(0)], run)
    replace(along)
    assert isinstance(end.ssa.owner, Operation)
    return loops_in(end.ssa.owner)[1]


def _is_border(test: simd.CompareOp, along: scf.ForOp) -> bool:
    """Whether it is `index + a < b`, where a and b are arithmetic on values from outside the loop."""
    position, terms = index_of(along), Linear.of(test.operands[0]).terms
    others = [test.operands[1], *(term for term in terms if term is not position)]
    sources = sources_of(others, along)
    inner = {index_of(each) for each in loops_in(along)}
    fixed = not any(depends_on(others, index, along) for index in inner)
    arithmetic = all(op.dialect_name() == "arith" for op in sources)
    return test.option("predicate") == "lt" and terms.get(position) == 1 and fixed and arithmetic
