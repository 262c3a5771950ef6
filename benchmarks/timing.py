"""Checking that calls agree, and timing them in turns."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
TURN_SECONDS = 0.02


class Disagreement(Exception):
    """Two results that should be equal are not."""


@dataclass
class Contender:
    name: str
    call: Callable[[], Any]
    comparable: bool = True
    """Whether it computes what we do, and not just something of like cost."""
    tolerance: float = 1e-5
    """The largest error allowed, relative to the largest value."""
    scale: float = 0.0
    """What the tolerance is relative to, if more: sums that cancel have errors far above their own size."""
    outliers: float = 0.0
    """The share of values that may differ, for a peer that rounds a discontinuous choice another way."""
    region: Any = ...
    enter: Callable[[], Any] | None = None
    """Runs before each turn, and `before` before each call. Neither is timed."""
    before: Callable[[], Any] | None = None
    clock: Callable[[], float] | None = None
    """The last call's seconds, where only a part of it counts."""

    def parts(self) -> Sequence[Any]:
        """What one call gives."""
        if self.enter:
            self.enter()
        result = self.call()
        return result if isinstance(result, list | tuple) else [result]

    def result(self) -> list[np.ndarray]:
        return list(map(to_numpy, self.parts()))


class Effort(NamedTuple):
    rounds: int
    least_rounds: int
    seconds: float
    """A contender that would take longer than this sits out some rounds."""


FULL, QUICK = Effort(7, 3, 0.4), Effort(3, 1, 0.15)


def to_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach()
        value = (value.float() if value.element_size() == 2 else value).numpy()
    value = np.asarray(value)
    return value.astype(np.float32) if value.itemsize == 2 else value


def check(ours: Sequence[np.ndarray], rival: Contender, dtype: str = "float32") -> None:
    """Raise unless the rival's results are ours."""
    tolerance = max(rival.tolerance, TOLERANCES.get(dtype, 0))
    for actual, expected in zip(ours, rival.result(), strict=True):
        actual, expected = actual[rival.region], expected[rival.region]
        if actual.shape != expected.shape:
            raise Disagreement(f"our shape is {actual.shape}, and {rival.name}'s {expected.shape}")
        if not actual.size:
            continue
        error = np.abs(np.subtract(actual, expected, dtype=np.result_type(actual, expected, np.float32)))
        largest = max(float(expected.max()), -float(expected.min()), rival.scale)
        wrong = 1 - np.count_nonzero(error <= tolerance * largest) / error.size
        if wrong > rival.outliers:
            raise Disagreement(
                f"{wrong:.3%} of values differ from {rival.name}'s, by up to {error.max():.3g}"
            )


def _turn(contender: Contender) -> list[float]:
    call, before, clock, now = contender.call, contender.before, contender.clock, time.perf_counter
    if contender.enter:
        contender.enter()
    samples: list[float] = []
    end = now() + TURN_SECONDS
    while not samples or now() < end:
        if before:
            before()
        start = now()
        call()
        seconds = now() - start
        samples.append(clock() if clock else seconds)
    return samples


def medians(contenders: Sequence[Contender], effort: Effort) -> dict[str, float]:
    """Each contender's median seconds. Every one has been called before."""
    samples: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    rounds: dict[str, set[int]] = {}
    gc.disable()
    try:
        for number in range(effort.rounds):
            for contender in contenders:
                if number and number not in rounds[contender.name]:
                    continue
                start = time.perf_counter()
                samples[contender.name] += _turn(contender)
                if not number:
                    count = int(effort.seconds / (time.perf_counter() - start))
                    count = min(max(count, effort.least_rounds), effort.rounds)
                    rounds[contender.name] = {k * effort.rounds // count for k in range(count)}
    finally:
        gc.enable()
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
