from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import reduce

from xdsl.dialects import arith, scf
from xdsl.ir import Operation

from roicomp.ir.analysis import (
    defined_in,
    depends_on,
    loops_around,
    loops_in,
    slice_of,
    upper_bound,
)
from roicomp.ir.builder import INDEX, building, emit
from roicomp.ir.dsl import Value, branch, constant, fori_loop
from roicomp.ir.rewriting import ValueMap, initial_values, replace, run_body, versions_of
from roicomp.ir.roles import axis_of, kind_of
from roicomp.ir.simplify import simplify
from roicomp.passes.base import NestPass
from roicomp_dialects import simd

SHORT_LOOP = 4
"""Iterations. One more is a large part of so few, so rounding their number up costs most."""


@dataclass(frozen=True)
class Unroll(NestPass):
    """Write a loop's iterations out: all of them, or `factor` at a time with a loop for the rest.

    A loop over a plan's taps has no fixed length, but a few common ones. The code around it, up to loop `at`
    or as far out as those lengths hold, gets an unrolled version for each, and keeps the general one.
    So does the code around a tile that may be cut short. Of several lengths that differ much, the shorter
    are rounded up, so that the versions are few.
    """

    name = "roi-unroll"

    axes: tuple[str, ...]
    factor: int | None = None
    at: str | None = None

    def needs(self) -> tuple[str, ...]:
        return self.axes if self.at is None else (*self.axes, self.at)

    def check_options(self) -> None:
        self.check_range("factor", 1, 256)

    def named_loops(self, scope: Operation) -> list[scf.ForOp]:
        """Each comes after those inside it."""
        found = {loop for axis in self.axes for loop in self.loops(scope, axis)}
        return [loop for loop in reversed(loops_in(scope)) if loop in found]

    def rewrite(self, nest: simd.NestOp) -> None:
        if self.factor is None:
            self.write_versions(nest)
        loops = self.named_loops(nest)
        holders = {outer for loop in loops for outer in loops_around(loop)}.intersection(loops)
        for loop in [loop for loop in loops if loop not in holders]:
            self.unroll(loop)
        if holders:
            simplify(nest)  # what leaves an outer loop need not be copied
        for loop in [loop for loop in loops if loop in holders and loop.parent is not None]:
            self.unroll(loop)

    def unroll(self, loop: scf.ForOp) -> None:
        if (copies := self.factor or Value(loop.ub).known) is None:
            return
        self.check_growth(loop, copies or 1)
        with building(loop):
            if self.factor:
                replace(loop, self.in_groups(loop, copies))
            else:
                replace(loop, _run(loop, constant(0), copies, initial_values(loop)))

    def in_groups(self, loop: scf.ForOp, factor: int) -> list[Value]:
        axis, kind, count = axis_of(loop), kind_of(loop), Value(loop.ub)
        groups = count // factor
        values = fori_loop(
            axis, kind, groups, initial_values(loop), lambda k, *v: _run(loop, k * factor, factor, v)
        )
        done = groups * factor
        return fori_loop(
            axis.part("rest"), kind, count - done, values, lambda k, *v: run_body(loop, done + k, v)
        )

    def write_versions(self, nest: simd.NestOp) -> None:
        scopes: dict[Operation, dict[simd.CasesOp, None]] = {}
        varying = [loop for loop in self.named_loops(nest) if Value(loop.ub).known is None]
        _declare_whole_tiles(varying)
        exact: set[simd.CasesOp] = set()
        for loop in varying:
            sources = slice_of([loop.ub], nest)
            cases = [op for op in sources if isinstance(op, simd.CasesOp)]
            if not cases:
                self.refuse(
                    f"the length of {axis_of(loop)} is known only at run time. Give a factor, or tile it"
                )
            exact.update(op for op in cases if _is_split(op, sources, nest))
            scopes.setdefault(self.widest_scope(loop, cases), {}).update(dict.fromkeys(cases))
        for scope, cases_ops in sorted(scopes.items(), key=lambda item: -len(loops_around(item[0]))):
            version = versions_of(scope, [op.result for op in cases_ops], nest)
            choices = list(dict.fromkeys(_choices([op.option("cases") for op in cases_ops])))
            self.check_growth(scope, len(choices) + 1)
            with building(scope):
                replace(scope, _dispatch(version, list(cases_ops), choices, exact))

    def widest_scope(self, loop: scf.ForOp, cases: Sequence[simd.CasesOp]) -> Operation:
        scope = loop
        for outer in loops_around(loop):
            if axis_of(outer) == self.at or any(defined_in(op.result, outer) for op in cases):
                break
            scope = outer
        return scope


def _declare_whole_tiles(loops: Sequence[scf.ForOp]) -> None:
    """A tile's common length is its full one."""
    for count in dict.fromkeys(loop.ub for loop in loops):
        if isinstance(op := count.owner, arith.MinSIOp) and (bound := upper_bound(count)) and op.next_op:
            with building(op.next_op):
                (whole,) = emit(simd.CasesOp.make([INDEX], value=count, cases=[bound]))
            count.replace_uses_with_if(whole, lambda use: use.operation in loops)


def _run(loop: scf.ForOp, start: Value, count: int, values: Sequence[Value]) -> list[Value]:
    for k in range(count):
        values = run_body(loop, start + k, values)
    return list(values)


def _choices(cases: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
    """The lengths in each version, shortest first: all equal, or if they are short, all but one."""
    for length in sorted(set().union(*cases)):
        for shorter in [*range(len(cases) if length <= SHORT_LOOP else 0), None]:
            limits = [length - (k == shorter) for k in range(len(cases))]
            yield tuple(max([min(own), *(n for n in own if n <= limit)]) for own, limit in zip(cases, limits))


def _is_split(length: simd.CasesOp, sources: Sequence[Operation], nest: simd.NestOp) -> bool:
    """Whether a loop runs only a part of this length. If it were rounded up, the parts could overlap."""
    arithmetic = [op for op in sources if isinstance(op, arith.SignlessIntegerBinaryOperation)]
    return depends_on([op.result for op in arithmetic], length.result, nest)


def _fits(op: simd.CasesOp, length: int, is_exact: bool) -> Value:
    least = length if is_exact else min(op.option("cases"))
    return (Value(op.result) >= least) & (Value(op.result) <= length)


def _dispatch(
    version: Callable[[ValueMap], list[Value]],
    cases: Sequence[simd.CasesOp],
    choices: Sequence[tuple[int, ...]],
    exact: Set[simd.CasesOp],
) -> list[Value]:
    if not choices:
        return version({})
    chosen = list(zip(cases, choices[0]))
    return branch(
        reduce(Value.__and__, (_fits(op, value, op in exact) for op, value in chosen)),
        lambda: version({op.result: constant(value).ssa for op, value in chosen}),
        lambda: _dispatch(version, cases, choices[1:], exact),
    )
