"""Models exported from PyTorch, in onnxruntime, before and after `roicomp onnx`.

Whole models have random weights. Exporting one takes minutes, so set ROICOMP_BENCHMARK_MODELS to a folder in
which to keep them.
"""

import hashlib
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.compare import Case, Section, Settings, time_into
from benchmarks.ours import US
from benchmarks.report import Row
from benchmarks.timing import Contender, check
from benchmarks.workloads import WORKLOADS, Problem, arrays


@dataclass(frozen=True)
class Exported(Problem):
    dynamo: bool = False
    """Whether the exporter is the one built on torch.export, rather than on TorchScript."""


def _photograph(p: Problem) -> np.ndarray:
    import skimage

    image = skimage.transform.resize(skimage.data.coffee(), p.shape[2:]).astype(np.float32)
    return image.transpose(2, 0, 1)[None].copy()


def inputs(p: Problem) -> list[np.ndarray]:
    if not p.boxes:
        return [_photograph(p)]
    maps, rois, _, _ = arrays(p)
    if p.op != "multiscale_roi_align":
        return [*maps, rois]
    return [*maps, *(rois[rois[:, 0] == image, 1:] for image in range(p.shape[0]))]


def module_for(p: Problem) -> Any:
    import torch
    import torchvision

    class Pyramid(torch.nn.Module):
        def forward(self, tensors: list[Any]) -> Any:
            maps = {str(level): x for level, x in enumerate(tensors[: len(p.scales)])}
            sides = [(int(p.shape[2] / p.scale), int(p.shape[3] / p.scale))]
            pool = torchvision.ops.MultiScaleRoIAlign(list(maps), p.size, p.ratio)
            return pool(maps, tensors[len(maps) :], sides)

    class OneOp(torch.nn.Module):
        def forward(self, tensors: list[Any]) -> Any:
            ratio = [p.ratio] if p.op == "roi_align" else []
            return getattr(torchvision.ops, p.op)(*tensors, p.size, p.scale, *ratio)

    class FasterRCNN(torch.nn.Module):
        """It also gives the mean of the box head's logits, since random weights detect nothing."""

        def __init__(self) -> None:
            super().__init__()
            build = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn
            self.model, self.logits = build(weights=None, weights_backbone=None), []
            self.model.roi_heads.box_predictor.register_forward_hook(
                lambda *call: self.logits.append(call[2])
            )
            for layer in self.model.modules():  # without real statistics, features vanish
                if isinstance(layer, torch.nn.BatchNorm2d):
                    layer.momentum = 1.0
            self.model.backbone.train()(self.model.eval().transform(torch.tensor(_photograph(p)))[0].tensors)

        def forward(self, tensors: list[Any]) -> Any:
            (found,) = self.model([tensors[0][0]])
            return *found.values(), self.logits.pop()[0].mean(0)

    class DeformableDetr(torch.nn.Module):
        def __init__(self) -> None:
            import transformers

            super().__init__()
            resnet = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
            config = transformers.DeformableDetrConfig(backbone_config=resnet)
            self.model = transformers.DeformableDetrForObjectDetection(config)

        def forward(self, tensors: list[Any]) -> Any:
            return self.model(tensors[0])[:2]

    torch.manual_seed(p.seed)
    kinds = {"multiscale_roi_align": Pyramid, "faster_rcnn": FasterRCNN, "deformable_detr": DeformableDetr}
    with torch.no_grad():
        return kinds.get(p.op, OneOp)().eval()


def export(p: Exported, folder: Path) -> Path:
    """The count of boxes stays dynamic."""
    import torch

    path = folder / f"{p.op}-{hashlib.sha256(repr(p.but(threads=1)).encode()).hexdigest()[:8]}.onnx"
    if not path.exists():
        tensors = list(map(torch.tensor, inputs(p)))
        names = [f"input{k}" for k in range(len(tensors))]
        if p.dynamo:
            options = {
                "dynamic_shapes": [[{0: torch.export.Dim.DYNAMIC} if x.ndim == 2 else None for x in tensors]]
            }
        else:
            options = {"dynamic_axes": {name: {0: name} for name, x in zip(names, tensors) if x.ndim == 2}}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module_for(p), (tensors,), path, input_names=names, dynamo=p.dynamo, verbose=False, **options
            )
    return path


def in_session(name: str, model: Path, library: Path | None, p: Problem, **options: Any) -> Contender:
    session = peers.onnxruntime_session(model, p.threads, library)
    feed = {each.name: x for each, x in zip(session.get_inputs(), inputs(p), strict=True)}
    return Contender(name, lambda: session.run(None, feed), **options)


def measure(case: Case, settings: Settings, row: Row) -> None:
    from roicomp.onnx import optimize

    with tempfile.TemporaryDirectory() as folder:
        p = case.problem
        model = export(p, Path(os.environ.get("ROICOMP_BENCHMARK_MODELS", folder)))
        report = optimize(model, Path(folder, "fast.onnx"))
        if report.left or not report.replaced:
            raise RuntimeError(str(report))
        us = in_session(US, report.model, report.library, p)
        rival = in_session("onnxruntime", model, None, p, tolerance=peers.REORDERED if p.boxes else 1e-3)
        check(us.result(), rival)
        us.call(), rival.call()  # onnxruntime lays its memory out anew for a second run
        time_into(row, settings, us, [rival])


def _case(name: str, target: float | None, note: str = "", **changes: Any) -> Case:
    return Case(f"{name} {note}".strip(), Exported(**vars(WORKLOADS[name]) | changes), target=target)


IMAGE = (1, 3, 800, 1200)
SECTIONS = [
    Section(
        "onnxruntime",
        "Inside onnxruntime, against its own kernels",
        [
            *(_case(name, 15) for name in ("box", "mask", "c4")),
            _case("pyramid", 15, "TorchScript"),
            _case("pyramid", 15, "dynamo", dynamo=True),
            _case("box", 15, "two threads", threads=2),
            _case("mask", None, "roi_pool", op="roi_pool"),
            *(_case(name, None) for name in ("tiny", "sparse", "crop")),
        ],
        measure=measure,
    ),
    Section(
        "onnx-models",
        "Whole models inside onnxruntime",
        [
            Case("MobileNet Faster R-CNN", Exported(IMAGE, op="faster_rcnn"), target=1.25),
            Case("Deformable DETR", Exported(IMAGE, op="deformable_detr", dynamo=True), target=1.3),
        ],
        measure=measure,
    ),
]
