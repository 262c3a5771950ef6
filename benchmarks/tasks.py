"""Whether the workloads would keep many threads busy, from their tasks, on a machine with few cores.

The kernel is prepared for that many threads, and one thread then runs all of its tasks, a nest at a time.
The *bound* is the speed-up if each nest's tasks were equal, and memory and waking a thread cost nothing.
It counts work that tasks repeat, nests that one thread runs, and threads that get no scratch.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import roicomp as rc
from benchmarks.ours import program
from benchmarks.report import amount, markdown, times
from benchmarks.workloads import WORKLOADS, Problem
from roicomp.runtime import abi
from roicomp.runtime.launch import Launch
from roicomp.workbench.profiling import ALL_DONE
from roicomp.workbench.workload import Workload

REPEATS = 9
NAMES = ("box", "mask", "c4", "pyramid", "crop", "target", "aerial", "rfcn", "heatmap")
PROBLEMS = {
    **{name: WORKLOADS[name] for name in NAMES},
    "box channels-last": WORKLOADS["box"].but(layout="nhwc", result_layout="nhwc"),
    **{f"{name} backward": WORKLOADS[name].but(backward=True) for name in NAMES},
}


class Nest(NamedTuple):
    seconds: float
    tasks: int
    """Threads claim tasks in runs, and this counts the runs."""
    workers: int

    @property
    def shared_seconds(self) -> float:
        return self.seconds / self.tasks * math.ceil(self.tasks / self.workers) if self.tasks else 0


class Counting(Launch):
    nests: list[Nest]

    def start(self, block: Any, count: int, owners: list[Any]) -> None:
        first, total = self.kernel.signature.offsets.first_counter, self.kernel.signature.nests

        def run(nest: int, counters: list[int]) -> list[int]:
            """One nest, from these counts of claimed tasks, workers and finished tasks."""
            own, start = type(block).from_buffer_copy(block), first + nest * abi.COUNTERS
            own[first:] = [ALL_DONE] * (total * abi.COUNTERS)
            own[start : start + abi.COUNTERS] = counters
            self.kernel.run(own)
            return own[start : start + abi.COUNTERS]

        self.nests = []
        for nest in range(total):
            began = time.perf_counter()
            tasks = run(nest, [0, 0, 0])[2]
            seconds = time.perf_counter() - began
            # A thread that gets scratch makes a claim, even when no task is left.
            workers = sum(run(nest, [tasks, k, tasks])[0] > tasks for k in range(count))
            self.nests.append(Nest(seconds, tasks, max(workers, 1)))


def nests_of(p: Problem, threads: int) -> list[Nest]:
    function, arguments = program(p)
    workload = Workload.trace(function, arguments, {})
    kernel = workload.lower(None).compile()
    rc.set_num_threads(threads)
    launch, rounds = Counting(kernel, values := kernel.arguments(workload.values)), []
    for _ in range(REPEATS):
        launch(*values)
        rounds.append(launch.nests)
    return [each[0]._replace(seconds=statistics.median(n.seconds for n in each)) for each in zip(*rounds)]


def line(p: Problem, threads: int) -> list[str]:
    alone, nests = sum(nest.seconds for nest in nests_of(p, 1)), nests_of(p, threads)
    main = max(nests, key=lambda nest: nest.seconds)
    bound = alone / sum(nest.shared_seconds for nest in nests)
    return [
        amount(alone),
        str(main.workers),
        str(main.tasks),
        amount(main.seconds / main.tasks),
        times(bound),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("names", nargs="*", default=PROBLEMS, help=", ".join(PROBLEMS))
    parser.add_argument("--threads", type=int, default=32)
    args = parser.parse_args(argv)
    header = ["workload", "one thread", "threads at work", "tasks", "each", "bound"]
    print(markdown(header, [[name, *line(PROBLEMS[name], args.threads)] for name in args.names]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
