"""grid_sample against torch, onnxruntime and OpenVINO. With `backward`, a call also gives both gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import roicomp as rc
from benchmarks import peers
from benchmarks.compare import Case, Section, Settings
from benchmarks.ours import US, as_tensor
from benchmarks.report import Row
from benchmarks.timing import Contender, check, medians
from benchmarks.workloads import Problem, laid_out, noise


@dataclass(frozen=True)
class Grid(Problem):
    op: str = "grid_sample"
    mode: str = "bilinear"
    padding: str = "zeros"
    aligned: bool = False
    scattered: bool = False
    """Whether the points are random, rather than a smooth warp of the whole map."""


WORKLOADS = {
    "features": Grid((1, 64, 128, 224), size=(128, 224)),
    "photos": Grid((8, 3, 256, 256), size=(256, 256)),
    "masks": Grid((100, 1, 256, 256), size=(12544, 1), scattered=True),
    "points": Grid((1, 256, 100, 136), size=(8192, 1), scattered=True),
}
SMALL = {
    "digits": Grid((64, 1, 28, 28), size=(28, 28)),
    "face": Grid((1, 3, 112, 112), size=(96, 96)),
    "keypoints": Grid((1, 256, 60, 80), size=(1, 300), scattered=True),
    "queries": Grid((16, 32, 25, 34), size=(300, 4), scattered=True),
    "lookup": Grid((3000, 1, 23, 39), size=(9, 9)),
}


def inputs(p: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The map, the grid and a cotangent. A warp turns, zooms and ripples, and leaves the map at its edges."""
    rng, (images, channels, _, _) = np.random.default_rng([p.seed, *p.size]), p.shape
    if p.scattered:
        grid = rng.uniform(-1, 1, (images, *p.size, 2))
    else:
        y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in p.size), indexing="ij")
        turn, zoom, phase = rng.uniform([-0.2, 0.9, 0], [0.2, 1.1, 6], (images, 1, 1, 3)).transpose(
            3, 0, 1, 2
        )
        points = zoom * np.exp(1j * turn) * (x + 1j * y) + 0.03 * np.exp(1j * (5 * x + 7 * y + phase))
        grid = np.stack([points.real, points.imag], -1)
    kind = "float64" if p.dtype == "float64" else "float32"
    cotangent = noise((images, channels, *p.size), p.dtype, "nchw", p.seed + 1)
    return noise(p.shape, p.dtype, p.layout, p.seed), laid_out(grid.astype(kind), "nchw"), cotangent


def on_tensors(name: str, function: Callable[..., Any], p: Grid, **options: Any) -> Contender:
    import torch

    x, grid, cotangent = map(as_tensor, inputs(p))
    x, grid = x.requires_grad_(p.backward), grid.requires_grad_(p.backward)

    def call() -> Any:
        y = function(x, grid, p.mode, p.padding, p.aligned)
        return (y, *torch.autograd.grad(y, (x, grid), cotangent)) if p.backward else y

    return Contender(name, call, enter=partial(torch.set_num_threads, p.threads), **options)


def ours(p: Grid) -> Contender:
    if p.interface == "torch":
        return on_tensors(US, rc.grid_sample, p)
    x, grid, cotangent = inputs(p)
    function = partial(rc.grid_sample, mode=p.mode, padding_mode=p.padding, align_corners=p.aligned)

    def both_ways() -> Any:
        y, pull = rc.vjp(function, x, grid)
        return y, *pull(cotangent)

    call = both_ways if p.backward else partial(function, x, grid)
    return Contender(US, call, enter=partial(rc.set_num_threads, p.threads))


def _close(p: Grid) -> dict[str, float]:
    """A point within an ulp of a pixel's edge may round, or take its slope, on the other side."""
    return {"tolerance": peers.REORDERED, "outliers": 1e-3 if p.backward or p.mode == "nearest" else 0}


def torch(p: Grid) -> Contender:
    from torch.nn.functional import grid_sample

    def widened(x: Any, grid: Any, *options: Any) -> Any:
        """A 16-bit map would need a 16-bit grid, so autocast computes in float32."""
        return grid_sample(x.to(grid.dtype), grid, *options).to(x.dtype)

    return on_tensors("torch", grid_sample if "16" not in p.dtype else widened, p, **_close(p))


def onnxruntime(p: Grid) -> Contender | None:
    if p.backward or p.dtype != "float32":
        return None
    x, grid, _ = inputs(p)
    options = {"mode": p.mode, "padding_mode": p.padding, "align_corners": int(p.aligned)}
    session = peers.onnx_session("GridSample", {"x": x, "grid": grid}, options, p.threads)
    return Contender(
        "onnxruntime", lambda: session.run(None, {"x": np.ascontiguousarray(x), "grid": grid})[0], **_close(p)
    )


def openvino(p: Grid) -> Contender | None:
    if p.backward or p.dtype != "float32":
        return None
    core = peers.openvino_core()
    from openvino import Model
    from openvino import opset15 as ops

    x, grid, _ = inputs(p)
    parameters = [ops.parameter(array.shape, np.float32) for array in (x, grid)]
    node = ops.grid_sample(
        *parameters, {"mode": p.mode, "padding_mode": p.padding, "align_corners": p.aligned}
    )
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": p.threads}
    request = core.compile_model(Model([node], parameters), "CPU", config).create_infer_request()

    def call() -> np.ndarray:
        return request.infer([np.ascontiguousarray(x), grid], share_inputs=True, share_outputs=True)[0]

    return Contender("OpenVINO", call, **_close(p))


def one_thread(p: Grid) -> Contender:
    contender = ours(p.but(threads=1))
    contender.name = "one thread"
    return contender


def measure(case: Case, settings: Settings, row: Row) -> None:
    p, us = case.problem, ours(case.problem)
    wanted = [rival for rival in case.rivals if settings.peers or rival is one_thread]
    rivals, result = [contender for rival in wanted if (contender := rival(p))], us.result()
    for rival in rivals:
        check(result, rival, p.dtype)
    row.rivals = medians([us, *rivals], settings.effort)
    row.ours = row.rivals.pop(US)


def cases(workloads: dict[str, Grid], target: float | None, note: str = "", **changes: Any) -> list[Case]:
    rivals = [one_thread] if "threads" in changes else [torch, onnxruntime, openvino]
    return [Case(f"{name} {note}".strip(), p.but(**changes), rivals, target) for name, p in workloads.items()]


TWO = {name: WORKLOADS[name] for name in ("features", "photos")}
VARIED = {
    "tensors": {"interface": "torch"},
    "channels-last": {"layout": "nhwc"},
    "nearest": {"mode": "nearest"},
    "bicubic": {"mode": "bicubic"},
    "border, aligned": {"padding": "border", "aligned": True},
    "reflection": {"padding": "reflection"},
    "bfloat16": {"dtype": "bfloat16"},
    "float64": {"dtype": "float64"},
}
TRAINING = {"backward": True, "interface": "torch"}
PHOTO = {"photo": Grid((1, 3, 720, 1280), size=(720, 1280)), "features": WORKLOADS["features"]}

SECTIONS = [
    Section("grid", "grid_sample", cases(WORKLOADS, 2), 3, measure),
    Section(
        "grid-backward", "grid_sample and both gradients", cases(WORKLOADS, None, **TRAINING), 4, measure
    ),
    Section(
        "grid-small",
        "grid_sample on small maps, or at few points",
        cases(SMALL, 2) + cases(SMALL, 2, "backward", **TRAINING),
        measure=measure,
    ),
    Section(
        "grid-options",
        "grid_sample in its other modes, types and layouts",
        [
            case
            for note, changes in VARIED.items()
            for case in cases(TWO, 2, note, **changes)
            + cases(TWO, 2, f"{note} backward", **changes | TRAINING)
            if case.label.split()[1:] != ["tensors", "backward"]
        ],
        measure=measure,
    ),
    Section(
        "grid-threads",
        "grid_sample of one image, on two threads against one",
        cases(PHOTO, 1.5, threads=2) + cases(PHOTO, 1.5, "backward", threads=2, backward=True),
        measure=measure,
    ),
]
