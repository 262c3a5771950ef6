"""Cutting a loop where its branches change sides, as at the borders of a concatenation's parts."""

from xdsl.dialects import scf

from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, constant, fori_loop, where
from roicomp.ir.rewriting import ValueMap, replace
from roicomp.passes.loops.index_sets import Border, run_part
from roicomp_dialects.syntax import walk


def split_at_borders(along: scf.ForOp) -> scf.ForOp:
    """Gives a loop over one run of indices, within which all lanes of a vector take the same side.

    for k: if k < a: ...  ->  for each run (start, stop): for k in start..stop: if start < a: ...

    Unlike `partition`, it makes one copy of the body however many borders there are.
    """
    tests = [op.cond for op in walk(along) if isinstance(op, scf.IfOp)]
    borders = {test: border for test in tests if (border := Border.of(test, along))}
    if not borders or along.iter_args:
        return along
    parts: list[scf.ForOp] = []

    def run(_: Value, start: Value) -> list[Value]:
        stop, answers = Value(along.ub), ValueMap()
        for (test, border), place in zip(borders.items(), places):
            stop = where((place > start) & (place < stop), place, stop)
            answers[test] = (start < place if border.holds_before else start >= place).ssa
        parts.append(run_part(along, start, stop - start, answers))
        return [stop]

    with building(along):
        places = [border.emit() for border in borders.values()]
        fori_loop("run", "ordered", len(places) + 1, [constant(0)], run)
    replace(along)
    return parts[0]
