"""Deformable attention against its composition from grid_sample; deform_roi_pool; box gradients."""

import io
import warnings
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

import roicomp as rc
from benchmarks import peers
from benchmarks.compare import Case, Section, Settings, time_into
from benchmarks.ours import ONE_THREAD, US, as_tensor, call_on_tensors
from benchmarks.report import Row
from benchmarks.timing import Contender, check
from benchmarks.workloads import WORKLOADS, Call, arrays, laid_out, noise


@dataclass(frozen=True)
class Attention(Call):
    """`shape` is the batch, a head's channels, and the finest level. Each further level is half its size.

    A decoder has `boxes` queries. With none, it is an encoder, with a query on each pixel.
    """

    op: str = "deformable_attention"
    heads: int = 8
    points: tuple[int, ...] = (4, 4, 4, 4)
    """Of each level."""

    @property
    def levels(self) -> list[tuple[int, int]]:
        return [(-(-self.shape[2] // 2**k), -(-self.shape[3] // 2**k)) for k in range(len(self.points))]

    @property
    def pixels(self) -> int:
        return sum(h * w for h, w in self.levels)

    def operands(self) -> tuple[np.ndarray, ...]:
        return _operands(self)

    def cotangent(self) -> np.ndarray:
        shape = self.shape[0], self.boxes or self.pixels, self.heads * self.shape[1]
        return noise(shape, self.dtype, "nchw", self.seed + 1)

    def function(self, value: Any, locations: Any, weights: Any) -> Any:
        return rc.deformable_attention(value, self.levels, locations, weights, num_points=self.points)

    @property
    def share_read(self) -> float:
        return min((self.boxes or self.pixels) * self.points[0] / self.pixels, 1)


ENCODERS = {
    "encoder": Attention((1, 32, 100, 134)),
    "segmenter": Attention((1, 32, 96, 96), points=(4, 4, 4)),
    "deep heads": Attention((2, 64, 48, 64), heads=4, points=(8, 8, 8)),
    "thin heads": Attention((3, 16, 40, 56), heads=12, points=(2, 2, 2, 2)),
}
DECODERS = {
    "decoder": Attention((1, 32, 100, 134), 300),
    "900 queries": Attention((2, 32, 100, 134), 900),
    "uneven points": Attention((1, 32, 80, 80), 300, points=(3, 6, 3)),
    "one level": Attention((4, 16, 40, 40), 300, heads=16, points=(2,)),
}


@lru_cache(1)
def _operands(p: Attention) -> tuple[np.ndarray, ...]:
    """The value, locations and weights. An encoder samples about 3 pixels around each query."""
    rng, (batch, depth, _, _) = np.random.default_rng([p.seed, *p.shape]), p.shape
    if p.boxes:
        centres, spread = rng.uniform(0, 1, (batch, p.boxes, 2)), 0.1
    else:
        grids = [np.stack(np.meshgrid(*((np.arange(n) + 0.5) / n for n in (w, h))), -1) for h, w in p.levels]
        centres = np.concatenate([grid.reshape(1, -1, 2) for grid in grids], 1)
        spread = 3 / np.repeat(p.levels, p.points, 0)[:, ::-1]
    samples = (batch, centres.shape[1], p.heads, sum(p.points))
    locations = centres[:, :, None, None] + rng.standard_normal((*samples, 2), np.float32) * spread
    weights = np.exp(rng.standard_normal(samples, np.float32))
    weights /= weights.sum(-1, keepdims=True)
    value = noise((batch, p.pixels, p.heads, depth), p.dtype, "nchw", p.seed)
    return value, laid_out(locations.astype(np.float32), "nchw"), laid_out(weights, "nchw")


def composed(p: Attention, value: Any, locations: Any, weights: Any) -> Any:
    """As models write it: a grid_sample for each level, with heads as images, then a weighted sum."""
    import torch

    batch, _, heads, depth = value.shape
    maps = value.float().permute(0, 2, 3, 1).split([h * w for h, w in p.levels], -1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(p.points, 2)
    samples = [
        torch.nn.functional.grid_sample(level.reshape(-1, depth, *size), grid, align_corners=False)
        for level, size, grid in zip(maps, p.levels, grids)
    ]
    summed = (torch.cat(samples, -1) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return summed.reshape(batch, heads * depth, -1).transpose(1, 2).contiguous().to(value.dtype)


def torch(p: Attention) -> Contender:
    outliers = (
        1e-3 if p.backward else 0
    )  # a point within an ulp of a pixel may take its slope on the other side
    return call_on_tensors("torch", partial(composed, p), p, tolerance=peers.REORDERED, outliers=outliers)


@lru_cache(1)
def _exported(p: Attention) -> bytes:
    import torch

    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = lambda value, locations, weights: composed(p, value, locations, weights)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), tuple(map(as_tensor, p.operands())), file, dynamo=False)
    return file.getvalue()


def onnxruntime(p: Attention) -> Contender | None:
    if p.backward or p.dtype != "float32":
        return None
    session = peers.onnxruntime_session(_exported(p), p.threads)
    feed = {each.name: array for each, array in zip(session.get_inputs(), p.operands())}
    return Contender("onnxruntime", lambda: session.run(None, feed)[0], tolerance=peers.REORDERED)


def openvino(p: Attention) -> Contender | None:
    if p.backward or p.dtype != "float32":
        return None
    infer, _ = peers.openvino_call(peers.openvino_core().read_model(_exported(p)), p.threads)
    return Contender("OpenVINO", partial(infer, *p.operands()), tolerance=peers.REORDERED)


PEERS = (torch, onnxruntime, openvino)


def measure_pooling(case: Case, settings: Settings, row: Row) -> None:
    """With no offsets the two ops agree. The timed ones move a bin by about a tenth of its box."""
    p, ((x,), boxes, _, _) = case.problem, arrays(case.problem)
    rc.set_num_threads(p.threads)
    offset, options = noise((p.boxes, 2, *p.size), "float32", "nchw", p.seed), (p.size, p.scale, p.ratio)
    align = Contender("roi_align", partial(rc.roi_align, x, boxes, *options, aligned=True))
    check([rc.deform_roi_pool(x, boxes, 0 * offset, *options)], align, p.dtype)
    time_into(row, settings, Contender(US, partial(rc.deform_roi_pool, x, boxes, offset, *options)), [align])


def measure_box_gradient(case: Case, settings: Settings, row: Row) -> None:
    """No peer has this gradient, so the interpreter checks that of the first boxes."""
    p, ((x,), boxes, _, cotangent) = case.problem, arrays(case.problem)
    rc.set_num_threads(p.threads)

    def pool(x: Any, boxes: Any) -> Any:
        return getattr(rc, p.op)(x, boxes, p.size, p.scale, p.ratio)

    gradient = rc.jit(lambda x, boxes, cotangent: rc.vjp(pool, x, boxes, argnums=1)[1](cotangent)[0])
    interpreted = partial(rc.interpret(gradient), x, boxes[:2], cotangent[:2])
    check([gradient(x, boxes, cotangent)[:2]], Contender("the interpreter", interpreted, tolerance=1e-3))
    forward = Contender("forward", partial(pool, x, boxes))
    forward.result()
    time_into(row, settings, Contender(US, partial(gradient, x, boxes, cotangent)), [forward])


def cases(workloads: dict[str, Attention], target: float, note: str = "", **changes: Any) -> list[Case]:
    rivals = [ONE_THREAD] if "threads" in changes else PEERS
    return [Case(f"{name} {note}".strip(), p.but(**changes), rivals, target) for name, p in workloads.items()]


TRAINING = {"backward": True, "interface": "torch"}
ENCODER, DECODER = {"encoder": ENCODERS["encoder"]}, {"decoder": DECODERS["decoder"]}

SECTIONS = [
    Section("attention", "Deformable attention", cases(ENCODERS, 15) + cases(DECODERS, 25)),
    Section(
        "attention-backward",
        "Deformable attention and its three gradients",
        cases(ENCODERS, 25, **TRAINING) + cases(DECODERS, 10, **TRAINING),
    ),
    Section(
        "attention-types",
        "Deformable attention on tensors of 16 bits",
        [
            case
            for dtype in ("bfloat16", "float16")
            for workload, forward, backward in ((ENCODER, 15, 25), (DECODER, 25, 10))
            for case in cases(workload, forward, dtype, dtype=dtype, interface="torch")
            + cases(workload, backward, f"{dtype} backward", dtype=dtype, **TRAINING)
        ],
    ),
    Section(
        "attention-threads",
        "Deformable attention of one image, on two threads against one",
        cases(ENCODER | DECODER, 1.5, threads=2)
        + cases(ENCODER | DECODER, 1.5, "backward", threads=2, backward=True),
    ),
    Section(
        "deformable-pool",
        "deform_roi_pool against our own roi_align",
        [
            Case(f"deformed {name}", WORKLOADS[name], target=1 / 3)
            for name in ("box", "mask", "c4", "sparse", "crop")
        ],
        measure=measure_pooling,
    ),
    Section(
        "slopes",
        "The gradient for the boxes, against the op itself",
        [
            Case(f"slopes of {name}", WORKLOADS[name].but(backward=True))
            for name in ("box", "mask", "c4", "crop", "target")
        ],
        measure=measure_box_gradient,
    ),
]
