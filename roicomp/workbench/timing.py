"""`benchmark`: schedules side by side."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from roicomp.errors import ArgumentTypeError
from roicomp.runtime.threads import get_num_threads
from roicomp.schedules.schedule import Schedule
from roicomp.workbench.workload import Workload, own_schedule, require_positive

FEWEST_ROUNDS = 3
TURN_SECONDS = 2e-3


def time_calls(calls: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """Each call's median time, over about `seconds` in all. They take turns, to share any noise."""
    samples: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    end = time.perf_counter() + seconds
    while len(samples[0]) < FEWEST_ROUNDS or time.perf_counter() < end:
        for call, times in zip(calls, samples):
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < TURN_SECONDS or not count:
                call()
                count += 1
            times.append(elapsed / count)
    return list(map(statistics.median, samples))


class Timings(dict[str, float]):
    """Seconds for a call, by schedule. It prints as a table, with speed-ups over the first row."""

    def __init__(self, names: Sequence[str], seconds: Sequence[float]):
        super().__init__(zip(names, seconds))
        self.threads = get_num_threads()

    def _table(self, style: str) -> str:
        first = next(iter(self.values()))
        rows = [(name, f"{seconds * 1e3:.3f}", f"{first / seconds:.2f}x") for name, seconds in self.items()]
        headers = ("schedule", f"ms (threads: {self.threads})", "speed-up")
        return tabulate(rows, headers, style, disable_numparse=True, colalign=("left", "right", "right"))

    def __repr__(self) -> str:
        return self._table("simple")

    def _repr_html_(self) -> str:
        return self._table("html")


def benchmark(
    function: Callable[..., Any],
    /,
    *args: Any,
    schedules: Mapping[str, Schedule | None] | Sequence[Schedule | None] | None = None,
    seconds: float = 0.2,
    **kwargs: Any,
) -> Timings:
    """Time `function(*args, **kwargs)` under each schedule, for about `seconds` each. None is the default.

    Without `schedules`, it compares the plain nest, the default schedule and any of the function's own.
    """
    require_positive("seconds", seconds)
    if schedules is None:
        own = own_schedule(function)
        schedules = {"plain": Schedule(), "default": None, **({} if own is None else {"own": own})}
    if isinstance(schedules, list | tuple):
        schedules = {"default" if each is None else f"schedule {k}": each for k, each in enumerate(schedules)}
    if not isinstance(schedules, Mapping) or not schedules:
        raise ArgumentTypeError(f"schedules must be a dict or a list of one or more, got {schedules!r}")
    workload = Workload.trace(function, args, kwargs)
    calls = [workload.bind(workload.lower(each).compile()) for each in schedules.values()]
    return Timings(list(schedules), time_calls(calls, seconds * len(calls)))
