"""`profile`: where a kernel's time goes."""

import time
from collections.abc import Callable
from typing import Any

from roicomp.ir.analysis import nests_of
from roicomp.ir.program import make_labels_unique
from roicomp.runtime import abi
from roicomp.runtime.launch import Launch
from roicomp.schedules.schedule import Schedule
from roicomp.workbench.stopwatch import FEWEST_ROUNDS, Time, clock
from roicomp.workbench.timing import Timings
from roicomp.workbench.workload import Workload, own_schedule, require_positive

ALL_DONE = 2**62
"""More tasks than any nest has."""


class Profile(Timings):
    """Seconds by nest, in the order in which they run. It prints as a table."""

    def rows(self) -> list[tuple[str, ...]]:
        total = sum(self.values())
        return [
            ("nest", f"ms (threads: {self.threads})", "spread", "share"),
            *((n, f"{t * 1e3:.4f}", f"{self.spread[n]:.0%}", f"{t / total:.0%}") for n, t in self.items()),
            ("all", f"{total * 1e3:.4f}", "", ""),
        ]


class _NestByNest(Launch):
    """Runs the ordinary kernel once for each nest, with counters that say that all the others are done."""

    seconds: list[float]

    def start(self, block: Any, count: int, owners: list[Any]) -> None:
        signature, now, self.seconds = self.kernel.signature, clock(), []
        first = signature.offsets.first_counter
        for nest in range(signature.nests):
            own = type(block).from_buffer_copy(block)
            own[first:] = [
                ALL_DONE * (k != nest) for k in range(signature.nests) for _ in range(abi.COUNTERS)
            ]
            start = now()
            super().start(own, count, owners)
            self.seconds.append(now() - start)


def profile(
    function: Callable[..., Any],
    /,
    *args: Any,
    schedule: Schedule | None = None,
    seconds: float = 0.2,
    **kwargs: Any,
) -> Profile:
    """Time each nest of `function(*args, **kwargs)`, over about `seconds` in all.

    `schedule` is by default the function's own, or else the default one.
    """
    require_positive("seconds", seconds)
    workload = Workload.trace(function, args, kwargs)
    lowered = workload.lower(own_schedule(function) if schedule is None else schedule)
    kernel = lowered.compile()
    workload.bind(kernel)()  # an ordinary call raises for bad arguments, before a nest can act on them
    launch = _NestByNest(kernel, values := kernel.arguments(workload.values))
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < end:
        launch(*values)
        rounds.append(launch.seconds)
    nests = nests_of(lowered.finished())
    make_labels_unique(list(nests))
    return Profile([nest.option("label") for nest in nests], list(map(Time, zip(*rounds))))
