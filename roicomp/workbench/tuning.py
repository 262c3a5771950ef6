"""`tune`: hill climbing from the default schedules, one small change at a time."""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from difflib import ndiff
from functools import partial
from itertools import zip_longest
from textwrap import fill, shorten
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from roicomp.compiler.variants import chooser
from roicomp.errors import ScheduleError
from roicomp.passes.base import NestPass
from roicomp.passes.loops.interchange import Interchange
from roicomp.passes.loops.tile import Tile
from roicomp.passes.loops.unroll import Unroll
from roicomp.passes.tensors.fuse import Fuse
from roicomp.passes.threads.parallelize import Parallelize
from roicomp.passes.vectors.vectorize import Vectorize
from roicomp.runtime.abi import Binary
from roicomp.runtime.kernel import Kernel
from roicomp.schedules.schedule import Schedule
from roicomp.workbench.checking import MismatchError, Standard
from roicomp.workbench.child import Crash, in_child
from roicomp.workbench.stopwatch import Time, time_calls
from roicomp.workbench.tables import Table
from roicomp.workbench.workload import Workload, own_schedule, require_positive

LEAST_GAIN = 1.03
"""A smaller speed-up may be noise."""
TRIAL_SECONDS = 0.1
FINAL_SECONDS = 0.2
MOST_TURNS = 6
"""Of those lengths, for a comparison that stays undecided."""

Change = dict[int, Any]
"""The passes to put at some positions of a schedule. None leaves one out."""


def neighbours(schedule: Schedule) -> list[Schedule]:
    """Schedules one change away, legal or not. Kinds of change alternate, so a short search tries each."""
    passes = schedule.passes
    kinds: list[list[Change]] = [
        [change for k in range(len(passes)) for change in _resized(passes, k)],
        [{k: None} for k, each in enumerate(passes) if not isinstance(each, Fuse)],
        [{k: variation} for k, each in enumerate(passes) for variation in _varied(each)],
    ]
    return [_changed(schedule, change) for turn in zip_longest(*kinds) for change in turn if change]


def _changed(schedule: Schedule, change: Change) -> Schedule:
    passes = (change.get(k, each) for k, each in enumerate(schedule))
    return Schedule(tuple(each for each in passes if each is not None))


def _resized(passes: tuple[Any, ...], k: int) -> Iterator[Change]:
    """A tile, doubled and halved, with the lanes of the vector that covers it."""
    if isinstance(tile := passes[k], Tile):
        covering = Vectorize(f"{tile.axis}_i", tile.size, on=tile.on)
        for size in filter(None, (tile.size * 2, tile.size // 2)):
            vectors = {j: replace(covering, lanes=size) for j, each in enumerate(passes) if each == covering}
            yield {k: replace(tile, size=size), **vectors}


def _varied(each: Any) -> Iterator[Any]:
    """One of our passes, with a number doubled or halved, or with other axes."""
    for name, value in vars(each).items() if isinstance(each, NestPass) else ():
        if type(value) is int:
            yield from (replace(each, **{name: number}) for number in (value * 2, value // 2) if number)
    match each:
        case Interchange(axes=axes):
            for k in range(len(axes) - 1):
                yield replace(each, axes=(*axes[:k], axes[k + 1], axes[k], *axes[k + 2 :]))
        case Parallelize(axes=(*outer, _)) if outer:
            yield replace(each, axes=tuple(outer))
        case Unroll(axes=(_, *inner)) if inner:
            yield replace(each, axes=tuple(inner))


class Trial(NamedTuple):
    """A schedule that `tune` tried. `speed_up` is over the default, and None if it never ran."""

    schedule: Schedule
    speed_up: float | None
    outcome: str


class Trials(Table, list[Trial]):
    """It prints as a table, in which a schedule goes by how it differs from the first."""

    ALIGNMENT = ("right", "right", "left", "left")

    def rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("", "speed-up", "outcome", "against the default")]
        for k, (schedule, speed_up, outcome) in enumerate(self):
            old, new = ([str(each.spec()) for each in passes] for passes in (self[0].schedule, schedule))
            changes = "\n".join(line for line in ndiff(old, new) if line[0] in "+-")
            rows.append((str(k), f"{speed_up:.2f}x" if speed_up else "", fill(outcome, 40), changes))
        return rows


@dataclass(frozen=True, eq=False, repr=False)
class Tuned(Schedule):
    """A schedule, with the table of all that `tune` tried."""

    trials: Trials = field(default_factory=Trials)


def compare(workload: Workload, best: Binary, candidate: Binary, seconds: float) -> tuple[float, bool]:
    """The candidate's speed-up, and whether it clearly wins. The noisier the times, the longer this takes."""
    calls = [workload.bind(Kernel(binary)) for binary in (best, candidate)]
    theirs = own = Time([])
    for turn in range(MOST_TURNS):
        more = time_calls(calls, seconds)
        theirs, own = theirs + more[0], own + more[1]
        # One of many candidates will be lucky, so none wins in its first turn.
        if theirs.bounds[1] / own.bounds[0] < LEAST_GAIN or (
            turn and theirs.bounds[0] / own.bounds[1] > LEAST_GAIN
        ):
            break
    gain = theirs.seconds / own.seconds
    return gain, gain > LEAST_GAIN and theirs.bounds[0] / own.bounds[1] > LEAST_GAIN**0.5


def _trial(standard: Standard, best: Binary, candidate: Binary) -> tuple[Binary, float, bool]:
    standard.check(candidate)
    return candidate, *compare(standard.workload, best, candidate, TRIAL_SECONDS)


class _Search:
    """The best schedule so far, and those that have been tried."""

    def __init__(self, workload: Workload):
        lowered = workload.lower(None)
        kernel = lowered.compile()
        # On a workload worth tuning, the interpreter alone could take the whole budget.
        self.workload, self.standard = workload, Standard(workload, workload.results(kernel))
        self.default = self.best = lowered.schedule
        self.default_binary = self.best_binary = kernel.binary
        self.trials, self.speed_up = Trials([Trial(self.default, 1.0, "the default")]), 1.0

    def is_new(self, candidate: Schedule) -> bool:
        return all(candidate != trial.schedule for trial in self.trials)

    def attempt(self, candidate: Schedule, deadline: float) -> Trial:
        trial, left = partial(_trial, self.standard, self.best_binary), deadline - time.monotonic()
        try:
            binary, gain, wins = in_child(lambda: self.workload.lower(candidate).binary(), trial, left)
        except ScheduleError as error:
            return Trial(candidate, None, shorten(f"refused: {error}", 160))
        except (MismatchError, Crash) as error:
            if time.monotonic() >= deadline:
                return Trial(candidate, None, "out of time")
            warnings.warn(f"tune skipped a wrong kernel: {error}\n{candidate!r}", stacklevel=3)
            return Trial(candidate, None, f"wrong: {error}")
        if not wins:
            return Trial(
                candidate, self.speed_up * gain, "no clear gain" if gain > 1 / LEAST_GAIN else "slower"
            )
        self.best, self.best_binary, self.speed_up = candidate, binary, self.speed_up * gain
        return Trial(candidate, self.speed_up, "best so far")

    def status(self) -> str:
        return f"{len(self.trials)} tried, {self.speed_up:.2f}x the default"

    def confirm(self) -> None:
        """Gains that were measured one by one need not add up."""
        if self.best is not self.default:
            gain, wins = compare(self.workload, self.default_binary, self.best_binary, FINAL_SECONDS)
            self.trials.append(Trial(self.best, gain, "confirmed" if wins else "not confirmed"))
            self.best, self.speed_up = (self.best, gain) if wins else (self.default, 1.0)


def tune(
    function: Callable[..., Any], /, *args: Any, seconds: float = 30, progress: bool = True, **kwargs: Any
) -> Tuned:
    """Search for about `seconds` for a faster schedule of `function(*args, **kwargs)`, at this thread count.

    Each candidate runs in a child process and must give the default schedule's results. Gives the default
    schedule if none is clearly faster. The result's `repr` is code to paste, and its `trials` a table.
    """
    require_positive("seconds", seconds)
    start, workload = time.monotonic(), Workload.trace(function, args, kwargs)
    layout = "tune {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s{postfix}"
    with tqdm(total=seconds, bar_format=layout, disable=not progress) as bar:
        search, own = _Search(workload), own_schedule(function)
        others = [
            replace(workload, variant=other)
            for other in chooser(workload.module)[1]
            if other != workload.variant
        ]
        starts = [*([] if own is None else [own]), *(other.lower(None).schedule for other in others)]
        while time.monotonic() < start + seconds:
            # When the best has no untried neighbour, those of another start may still beat it.
            origins = (search.best, search.default, *starts)
            candidates = (*starts, *(each for origin in origins for each in neighbours(origin)))
            if (candidate := next((each for each in candidates if search.is_new(each)), None)) is None:
                break
            search.trials.append(search.attempt(candidate, start + seconds))
            bar.n = min(time.monotonic() - start, seconds)
            bar.set_postfix_str(search.status())
        search.confirm()
        bar.n = seconds
        bar.set_postfix_str(search.status())
    return Tuned(search.best.passes, search.trials)
