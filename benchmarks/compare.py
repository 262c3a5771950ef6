"""One comparison: check the results, time the calls, and judge the ratio."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.ours import US, check_with_interpreter, floors, ours
from benchmarks.report import Row, table
from benchmarks.timing import FULL, QUICK, Contender, Effort, check, medians
from benchmarks.workloads import Problem

Rival = Callable[[Problem], Contender | None]

TINY_SECONDS = 200e-6
"""Where a rival takes less, tracing would show, and users call `lower(...).compile()` instead of `jit`."""


@dataclass(frozen=True)
class Settings:
    effort: Effort = FULL
    peers: bool = True


@dataclass(frozen=True)
class Case:
    label: str
    problem: Problem
    rivals: Sequence[Rival] = ()
    """The fastest of these sets the ratio. Those `beside` are only shown."""
    target: float | None = None
    beside: Sequence[Rival] = ()


def _is_tiny(case: Case, rivals: list[Contender]) -> bool:
    """A case with no target stays a jit call, and so shows the cost of tracing."""
    if not (rivals and case.target and case.problem.traced):
        return False
    for rival in rivals:
        rival.result()  # a first call may compile
    return min(medians(rivals, QUICK).values()) < TINY_SECONDS


def checked(case: Case, settings: Settings) -> tuple[Contender, list[Contender], list[Contender]]:
    """Us, the rivals and those beside them, each called once. Raises if any result differs from ours."""

    def build(rivals: Sequence[Rival]) -> list[Contender]:
        wanted = [rival for rival in rivals if settings.peers or rival.__module__ == ours.__module__]
        return [contender for rival in wanted if (contender := rival(case.problem))]

    p, rivals, beside = case.problem, build(case.rivals), build(case.beside)
    us = ours(p, lowered=_is_tiny(case, rivals))
    result = us.result()
    for contender in rivals + beside:
        if contender.comparable:
            check(result, contender, p.dtype)
        else:
            contender.result()
    if not any(contender.comparable for contender in rivals + beside):
        check_with_interpreter(p, result)
    for floor in floors(p, us):
        floor.call()
        beside.append(floor)
    return us, rivals, beside


def time_into(
    row: Row, settings: Settings, us: Contender, rivals: Sequence[Contender], beside: Sequence[Contender] = ()
) -> None:
    seconds = medians([us, *rivals, *beside], settings.effort)
    row.ours = seconds[US]
    row.rivals = {contender.name: seconds[contender.name] for contender in rivals}
    row.beside = {contender.name: seconds[contender.name] for contender in beside}


def compare(case: Case, settings: Settings, row: Row) -> None:
    time_into(row, settings, *checked(case, settings))


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    cases: Sequence[Case]
    mean_target: float | None = None
    measure: Callable[[Case, Settings, Row], None] = compare
    show: Callable[[Sequence[Row], float | None], str] = table

    def run(self, case: Case, settings: Settings) -> Row:
        row = Row(self.name, case.label, str(case.problem), target=case.target)
        try:
            self.measure(case, settings, row)
        except Exception as error:  # one failure should not cost the other rows; the exit status tells
            row.error = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        return row
