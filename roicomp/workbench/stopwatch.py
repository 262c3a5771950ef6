"""Timing calls on a machine that may be busy with other work."""

import math
import random
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from roicomp.runtime.threads import get_num_threads

FEWEST_ROUNDS = 5
TURN_SECONDS = 3e-4
"""Far less than a time slice, so that most turns of a short call are not interrupted."""


@dataclass(frozen=True)
class Time:
    """Other work can only add to a call's time, so the lower quartile of its samples stands for it."""

    samples: Sequence[float]

    def __add__(self, other: "Time") -> "Time":
        return Time([*self.samples, *other.samples])

    def _ranked(self, fraction: float, offset: float = 0) -> float:
        last = len(self.samples) - 1
        return sorted(self.samples)[min(max(round(fraction * last + offset), 0), last)]

    @property
    def seconds(self) -> float:
        return self._ranked(0.25)

    @property
    def spread(self) -> float:
        """How much longer than `seconds` the upper quartile is, as a fraction."""
        return self._ranked(0.75) / self.seconds - 1

    @property
    def bounds(self) -> tuple[float, float]:
        """A 95% confidence interval for `seconds`: the number of samples below a quantile is binomial."""
        margin = 2 * math.sqrt(len(self.samples) * 0.25 * 0.75)
        return self._ranked(0.25, -margin), self._ranked(0.25, margin)


def clock() -> Callable[[], float]:
    """On one thread, its CPU time, which stops while other programs run. Windows counts that too coarsely."""
    return time.thread_time if get_num_threads() == 1 and sys.platform != "win32" else time.perf_counter


def time_calls(calls: Sequence[Callable[[], object]], seconds: float) -> list[Time]:
    """Over about `seconds` in all. The calls take turns in a random order, so that noise favours none."""
    now, chance = clock(), random.Random(0)
    turns: list[tuple[Callable[[], object], list[float]]] = [(call, []) for call in calls]
    for call in calls:
        call()
    end = time.perf_counter() + seconds
    while len(turns[0][1]) < FEWEST_ROUNDS or time.perf_counter() < end:
        for call, samples in chance.sample(turns, len(turns)):
            start, count, stop = now(), 0, time.perf_counter() + TURN_SECONDS
            while not count or time.perf_counter() < stop:
                call()
                count += 1
            samples.append((now() - start) / count)
    return [Time(samples) for _, samples in turns]
