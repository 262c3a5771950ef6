"""What each pass of the default schedule is worth: the same kernel with that pass left out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import roicomp as rc
from benchmarks.compare import Case, Settings
from benchmarks.ours import US, program
from benchmarks.report import Row, amount, markdown, times
from benchmarks.timing import Contender, check, medians

EMPTY = "every pass: `Schedule()`"
THREADED = "nothing, on two threads"
UNTHREADED = "parallelize, on two threads"


def _kind(each: Any) -> str:
    name = f"{each.name.removeprefix('roi-')} {getattr(each, 'buffers', '')}".strip()
    return UNTHREADED if name == "parallelize" else name


def switch_off(case: Case, settings: Settings, row: Row) -> None:
    function, arguments = program(case.problem)
    lower = partial(rc.jit(function).lower, *arguments)

    def contender(name: str, lowered: "rc.Lowered") -> Contender:
        enter = partial(rc.set_num_threads, 2 if name in (THREADED, UNTHREADED) else 1)
        return Contender(name, partial(lowered.compile(), *arguments), tolerance=1e-4, enter=enter)

    default = lower()
    schedules = {
        kind: rc.Schedule().then(*(each for each in default.schedule if _kind(each) != kind))
        for kind in map(_kind, default.schedule)
    } | {EMPTY: rc.Schedule()}
    contenders = [contender(US, default), contender(THREADED, default)]
    result = contenders[0].result()
    for name, schedule in schedules.items():
        try:
            contenders.append(contender(name, lower(schedule=schedule)))
        except rc.ScheduleError:
            row.refused.append(name)
    for each in contenders[1:]:
        check(result, each)
    row.beside = medians(contenders, settings.effort)
    row.ours = row.beside.pop(US)


def show(rows: Sequence[Row], _: float | None) -> str:
    """A line for each pass. A cell is empty where the default schedule has no such pass."""

    def cell(row: Row, name: str) -> str:
        if name not in row.beside:
            return "needed by later passes" if name in row.refused else ""
        seconds, base = row.beside[name], row.beside[THREADED] if name == UNTHREADED else row.ours
        return amount(seconds) + ("" if name == THREADED else f" ({times(seconds / base)})")

    last = [EMPTY, THREADED, UNTHREADED]
    names = dict.fromkeys(name for row in rows for name in [*row.refused, *row.beside] if name not in last)
    lines = [["nothing", *(f"**failed**: {row.error}" if row.error else amount(row.ours) for row in rows)]]
    lines += [[name, *(cell(row, name) for row in rows)] for name in [*names, *last]]
    return markdown(["switched off", *(row.label for row in rows)], lines)
