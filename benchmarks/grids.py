"""grid_sample against torch, onnxruntime and OpenVINO. With `backward`, a call also gives both gradients."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import roicomp as rc
from benchmarks import peers
from benchmarks.compare import Case, Section
from benchmarks.ours import ONE_THREAD, call_on_tensors
from benchmarks.timing import Contender
from benchmarks.workloads import Call, laid_out, noise


@dataclass(frozen=True)
class Grid(Call):
    op: str = "grid_sample"
    mode: str = "bilinear"
    padding: str = "zeros"
    aligned: bool = False
    scattered: bool = False
    """Whether the points are random, rather than a smooth warp of the whole map."""

    def operands(self) -> tuple[np.ndarray, ...]:
        kind = "float64" if self.dtype == "float64" else "float32"
        return noise(self.shape, self.dtype, self.layout, self.seed), laid_out(
            _points(self).astype(kind), "nchw"
        )

    def cotangent(self) -> np.ndarray:
        return noise((*self.shape[:2], *self.size), self.dtype, "nchw", self.seed + 1)

    def function(self, x: Any, grid: Any) -> Any:
        return rc.grid_sample(x, grid, self.mode, self.padding, self.aligned)

    @property
    def share_read(self) -> float:
        return min(math.prod(self.size) / math.prod(self.shape[2:]), 1)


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


def _points(p: Grid) -> np.ndarray:
    """A warp turns, zooms and ripples, and leaves the map at its edges."""
    rng, images = np.random.default_rng([p.seed, *p.size]), p.shape[0]
    if p.scattered:
        return rng.uniform(-1, 1, (images, *p.size, 2))
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in p.size), indexing="ij")
    turn, zoom, phase = rng.uniform([-0.2, 0.9, 0], [0.2, 1.1, 6], (images, 1, 1, 3)).transpose(3, 0, 1, 2)
    points = zoom * np.exp(1j * turn) * (x + 1j * y) + 0.03 * np.exp(1j * (5 * x + 7 * y + phase))
    return np.stack([points.real, points.imag], -1)


def _close(p: Grid) -> dict[str, float]:
    """A point within an ulp of a pixel's edge may round, or take its slope, on the other side."""
    return {"tolerance": peers.REORDERED, "outliers": 1e-3 if p.backward or p.mode == "nearest" else 0}


def torch(p: Grid) -> Contender:
    from torch.nn.functional import grid_sample

    options = p.mode, p.padding, p.aligned

    def plain(x: Any, grid: Any) -> Any:
        return grid_sample(x, grid, *options)

    def widened(x: Any, grid: Any) -> Any:
        """A 16-bit map would need a 16-bit grid, so autocast computes in float32."""
        return grid_sample(x.to(grid.dtype), grid, *options).to(x.dtype)

    return call_on_tensors("torch", widened if "16" in p.dtype else plain, p, **_close(p))


def _as_onnx(p: Grid, x: np.ndarray, grid: np.ndarray) -> bytes:
    options = {"mode": p.mode, "padding_mode": p.padding, "align_corners": int(p.aligned)}
    return peers.one_node("GridSample", {"x": x, "grid": grid}, options)


def onnxruntime(p: Grid) -> Contender | None:
    if p.backward or p.dtype != "float32":
        return None
    x, grid = p.operands()
    session = peers.onnxruntime_session(_as_onnx(p, x, grid), p.threads)
    return Contender(
        "onnxruntime", lambda: session.run(None, {"x": np.ascontiguousarray(x), "grid": grid})[0], **_close(p)
    )


def openvino(p: Grid) -> Contender | None:
    if p.backward or p.dtype != "float32":
        return None
    x, grid = p.operands()
    infer, _ = peers.openvino_call(peers.openvino_core().read_model(_as_onnx(p, x, grid)), p.threads)
    return Contender("OpenVINO", lambda: infer(np.ascontiguousarray(x), grid), **_close(p))


PEERS = (torch, onnxruntime, openvino)


def cases(workloads: dict[str, Grid], target: float | None, note: str = "", **changes: Any) -> list[Case]:
    rivals = [ONE_THREAD] if "threads" in changes else PEERS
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
    Section("grid", "grid_sample", cases(WORKLOADS, 2), 3),
    Section("grid-backward", "grid_sample and both gradients", cases(WORKLOADS, None, **TRAINING), 4),
    Section(
        "grid-small",
        "grid_sample on small maps, or at few points",
        cases(SMALL, 2) + cases(SMALL, 2, "backward", **TRAINING),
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
    ),
    Section(
        "grid-threads",
        "grid_sample of one image, on two threads against one",
        cases(PHOTO, 1.5, threads=2) + cases(PHOTO, 1.5, "backward", threads=2, backward=True),
    ),
]
