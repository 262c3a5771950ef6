"""How the CPU kernels scale: their time on 1, 2, 4, ... threads, up to the machine's, and the speed-up.

The calls are on tensors, so they run on PyTorch's threads. The floor is a copy by PyTorch, on all the
threads, that moves as many bytes as the inputs and results hold.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

import torch

import roicomp as rc
from benchmarks import peers
from benchmarks.ours import ours
from benchmarks.report import amount, markdown, times
from benchmarks.timing import QUICK, Contender, check, medians
from benchmarks.workloads import WORKLOADS, Problem, arrays

HEADS = {name: WORKLOADS[name] for name in ("box", "mask", "c4", "pyramid")}
PROBLEMS = {
    **HEADS,
    **{f"{name} backward": p.but(backward=True) for name, p in HEADS.items()},
    "box channels-last": HEADS["box"].but(layout="nhwc", result_layout="nhwc"),
    **{name: WORKLOADS[name] for name in ("crop", "target", "heatmap")},
}


def line(p: Problem, counts: Sequence[int]) -> list[str]:
    p = p.but(interface="torch")
    contenders = [ours(p.but(threads=count), str(count)) for count in counts]
    results = contenders[-1].result()
    rival = peers.torchvision(p) or peers.softmax_matmul(p)
    check(results, rival, p.dtype)
    moved = sum(x.nbytes for x in (*results, *([arrays(p).grad] if p.backward else arrays(p).maps)))
    source, target = torch.ones((2, moved // 2), dtype=torch.uint8)
    floor = Contender(
        "floor", partial(target.copy_, source), enter=partial(torch.set_num_threads, counts[-1])
    )
    for contender in contenders:
        contender.result()
    seconds = medians([*contenders, floor], QUICK)
    speed_ups = [times(seconds["1"] / seconds[str(count)]) for count in counts[1:]]
    return [amount(seconds["1"]), *speed_ups, amount(seconds[str(counts[-1])]), amount(seconds["floor"])]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("names", nargs="*", default=PROBLEMS, help=", ".join(PROBLEMS))
    names = parser.parse_args(argv).names
    counts = [2**k for k in range(rc.get_num_threads().bit_length())]
    header = ["workload", "1 thread", *map(str, counts[1:]), f"{counts[-1]} threads", "floor"]
    print(markdown(header, [[name, *line(PROBLEMS[name], counts)] for name in names]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
