"""`benchmark`: schedules side by side."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roicomp.errors import ArgumentTypeError
from roicomp.runtime.threads import get_num_threads
from roicomp.schedules.schedule import Schedule
from roicomp.workbench.stopwatch import Time, time_calls
from roicomp.workbench.tables import Table
from roicomp.workbench.workload import Workload, own_schedule, require_positive


class Timings(Table, dict[str, float]):
    """Seconds for a call, by schedule. It prints as a table, with speed-ups over the first row."""

    ALIGNMENT = ("left", "right", "right", "right")

    def __init__(self, names: Sequence[str], times: Sequence[Time]):
        super().__init__(zip(names, (each.seconds for each in times)))
        self.spread = dict(zip(names, (each.spread for each in times)))
        self.threads = get_num_threads()

    def rows(self) -> list[tuple[str, ...]]:
        first = next(iter(self.values()))
        return [
            ("schedule", f"ms (threads: {self.threads})", "spread", "speed-up"),
            *((n, f"{t * 1e3:.3f}", f"{self.spread[n]:.0%}", f"{first / t:.2f}x") for n, t in self.items()),
        ]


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
