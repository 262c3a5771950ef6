"""On a GPU: run the op tests, then again under compute-sanitizer, then time roicomp against torchvision.

Times are medians between CUDA events, with L2 flushed before each call, so they include any gaps between our
launches. The floor is one copy that moves as many bytes as the inputs and results hold. "host" is how long
a call takes to return. Results are compared first. The exit status is 1 if a step failed or could not run.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchvision import ops

import roicomp as rc
from benchmarks.ours import US, as_tensor, forward
from benchmarks.report import Row, table
from benchmarks.timing import FULL, QUICK, Contender, Disagreement, Effort, check, medians, to_numpy
from benchmarks.workloads import WORKLOADS, Problem, arrays, unseen

DEVICE = "cuda"
FLUSH_BYTES = 2**28
TESTS = ["-m", "pytest", "-q", "tests/gpu/test_ops.py", "--gpu", "--slow", "-k", "hardware", "--timeout=0"]

BOX = WORKLOADS["box"]
MAIN = {"box": BOX, "box8": BOX.but(shape=(8, *BOX.shape[1:]), boxes=4096)}
MAIN |= {name: WORKLOADS[name] for name in ("mask", "c4")}
OTHERS = {name: WORKLOADS[name] for name in ("rfcn", "crop", "target", "token", "tiny", "heatmap")}
OTHERS |= {"roi_pool box": BOX.but(op="roi_pool"), "ps_roi_pool": WORKLOADS["rfcn"].but(op="ps_roi_pool")}


def varied(**changes: Any) -> dict[str, Problem]:
    return {name: p.but(**changes) for name, p in MAIN.items()}


SECTIONS = {
    "forward, NCHW": (MAIN, 4),
    "forward, channels-last": (varied(layout="nhwc"), 6),
    "forward, float16": (varied(dtype="float16"), 7),
    "backward": (varied(backward=True), 4),
    "pyramid": ({"forward": WORKLOADS["pyramid"], "backward": WORKLOADS["pyramid"].but(backward=True)}, 6),
    "other ops": (OTHERS, 2),
    "other gradients": ({name: p.but(backward=True) for name, p in OTHERS.items()}, 2),
    "channels-last gradient": ({"box": BOX.but(layout="nhwc", backward=True)}, 4),
}
"""Each table's problems, and the target for their geometric mean."""


def lower(p: Problem, target: str) -> Any:
    """The problem's kernel, which needs neither a GPU nor arrays."""
    layout = "channels_last" if p.layout == "nhwc" else "contiguous"
    maps = [rc.Spec(shape, p.dtype, layout) for shape in p.map_shapes]
    boxes, function = rc.Spec((p.boxes, 6 if p.op == "roi_align_rotated" else 5)), forward(p)
    if not p.backward:
        return rc.jit(function).lower(maps, boxes, target=target)
    backward = rc.jit(lambda maps, boxes, grad: rc.vjp(function, maps, boxes, argnums=0)[1](grad)[0])
    return backward.lower(maps, boxes, rc.Spec(p.result_shape, p.dtype), target=target)


def peer(p: Problem) -> Callable[..., Any]:
    """torchvision's op, or PyTorch's softmax for a heatmap, as a function of (maps, boxes)."""
    if p.op == "spatial_soft_argmax":
        axes = [torch.linspace(-1, 1, length, device=DEVICE) for length in p.shape[2:]]
        grid = torch.cartesian_prod(*axes).flip(1)
        return lambda maps, _: maps[0].flatten(2).softmax(-1) @ grid
    if p.op == "multiscale_roi_align":
        names, (n, _, h, w) = list(map(str, p.scales)), p.shape
        pooler, images = ops.MultiScaleRoIAlign(names, p.size, p.ratio), [(h / p.scale, w / p.scale)] * n
        return lambda maps, boxes: pooler(dict(zip(names, maps)), list(boxes[:, 1:].chunk(n)), images)
    options = {"roi_align": (p.ratio, True), "ps_roi_align": (p.ratio,)}.get(p.op, ())
    return lambda maps, boxes: getattr(ops, p.op)(maps[0], boxes, p.size, p.scale, *options)


def bound(function: Callable[..., Any], maps: list[Any], boxes: Any, grad: Any) -> Callable[[], Any]:
    if grad is None:
        return lambda: [function(maps, boxes)]
    result = function(maps, boxes)
    return partial(torch.autograd.grad, result, maps, grad, retain_graph=True, materialize_grads=True)


def on_device(name: str, call: Callable[[], Any], flush: Callable[[], Any]) -> Contender:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timed() -> None:
        start.record()
        call()
        stop.record()

    def seconds() -> float:
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    return Contender(name, timed, before=flush, clock=seconds)


def measure(row: Row, p: Problem, effort: Effort) -> None:
    data = arrays(p)
    maps = [as_tensor(x).to(DEVICE).requires_grad_(p.backward) for x in data.maps]
    boxes, grad = (None if x is None else as_tensor(x).to(DEVICE) for x in (data.boxes, data.grad))
    ours = bound(forward(p), maps, boxes, grad)
    # torchvision's 16-bit kernel is the one to time, but its 16-bit coordinates are wrong by whole pixels.
    theirs = bound(peer(p), maps, boxes.to(maps[0].dtype), grad)
    exact, results = bound(peer(p), [x.float() for x in maps], boxes, grad), ours()
    # Its GPU kernels fuse products and sums in coordinates, which can move a sample over an edge.
    reference = Contender("torchvision", lambda: [y.cpu() for y in exact()], tolerance=1e-3, outliers=1e-3)
    check([to_numpy(y.cpu()) for y in results], reference, p.dtype)
    theirs()

    moved = sum(x.nbytes for x in (*results, *([grad] if p.backward else maps)))
    source, target = torch.empty((2, moved // 2), dtype=torch.uint8, device=DEVICE)
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=DEVICE).zero_
    calls = {US: ours, "torchvision": theirs, "floor": partial(target.copy_, source)}
    contenders = [on_device(name, call, flush) for name, call in calls.items()]
    seconds = medians([*contenders, Contender("host", ours, before=torch.cuda.synchronize)], effort)
    row.ours, row.rivals, row.beside = seconds.pop(US), {"torchvision": seconds.pop("torchvision")}, seconds


def benchmark(effort: Effort, seed: int | None) -> bool:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    failed = False
    for title, (problems, target) in SECTIONS.items():
        rows = [Row(title, label) for label in problems]
        for row, problem in zip(rows, problems.values()):
            try:
                measure(row, problem if seed is None else unseen(problem, seed), effort)
            except Disagreement as error:
                row.error, failed = str(error), True
        print(f"\n### {title}\n\n{table(rows, target)}", flush=True)
    return not failed


def run_tests(tool: str | None) -> bool:
    prefix = []
    if tool:
        if not shutil.which("compute-sanitizer"):
            print(f"{tool} did not run: put the CUDA toolkit's compute-sanitizer on PATH")
            return False
        prefix = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--kernel-name",
            "kns=roicomp",
        ]
    # In PyTorch's pooled memory, a stray access would land in another tensor, unseen.
    environment = os.environ | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool else {})
    root = Path(__file__).parent.parent
    return subprocess.run([*prefix, sys.executable, *TESTS], cwd=root, env=environment).returncode == 0


def main(argv: Sequence[str] | None = None) -> int:
    steps = ("tests", "memcheck", "racecheck", "benchmark")
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=steps, nargs="+", default=steps)
    parser.add_argument("--quick", action="store_true", help="fewer repeats")
    parser.add_argument("--seed", type=int, help="perturb every shape by up to a quarter")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    passed = {}
    for step in args.only:
        if step == "benchmark":
            passed[step] = benchmark(QUICK if args.quick else FULL, args.seed)
        else:
            passed[step] = run_tests(None if step == "tests" else step)
    print("\n" + ", ".join(f"{step}: {'passed' if ok else 'FAILED'}" for step, ok in passed.items()))
    return int(not all(passed.values()))


if __name__ == "__main__":
    sys.exit(main())
