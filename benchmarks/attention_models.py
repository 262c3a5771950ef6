"""transformers' Deformable DETR and Mask2Former, unmodified, with and without `roicomp.torch.patch()`.

    python -m benchmarks.attention_models [--models detr] [--work float32 training] [--repeats 3]

The weights are random. Patched and plain runs alternate, after one patched run that warms up and compiles,
and the table gives medians. Peak memory is the rise in resident memory during a run, so this needs Linux.
"""

import argparse
import ctypes
import re
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

import roicomp.torch


def deformable_detr(scale):
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(backbone_config=backbone, num_labels=91)
    boxes = torch.tensor([[0.5, 0.4, 0.4, 0.6], [0.6, 0.5, 0.2, 0.6], [0.45, 0.6, 0.7, 0.7]])
    targets = {"labels": [{"class_labels": torch.tensor([1, 2, 3]), "boxes": boxes}]}
    image = torch.randn(1, 3, round(800 * scale), round(1066 * scale))
    return transformers.DeformableDetrForObjectDetection(config), image, targets, "logits"


def mask2former(scale):
    backbone = transformers.SwinConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    config = transformers.Mask2FormerConfig(backbone_config=backbone, num_labels=80)
    image = torch.randn(1, 3, round(768 * scale), round(768 * scale))
    targets = {"class_labels": [torch.tensor([1, 2, 3])], "mask_labels": [(image[0] > 0).float()]}
    model = transformers.Mask2FormerForUniversalSegmentation(config)
    return model, image, targets, "pixel_decoder_last_hidden_state"


MODELS = {
    "detr": ("Deformable DETR, ResNet-50", deformable_detr),
    "mask2former": ("Mask2Former, Swin-T", mask2former),
}
WORK = {
    "float32": "inference, float32",
    "bfloat16": "inference, bfloat16 autocast",
    "training": "training step, float32",
}


def step(work, model, image, targets, compared):
    """Gives an output that both runs must agree on."""
    torch.manual_seed(1)
    if work == "training":
        loss = model.train()(pixel_values=image, **targets).loss
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.0).step()  # a rate of 0 keeps every run's work the same
        model.zero_grad()
        return loss.detach()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=work == "bfloat16"):
        return model.eval()(pixel_values=image)[compared].float()


def peak_mebibytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(patched, *arguments):
    """One run's output, seconds and peak memory."""
    roicomp.release_memory()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    with roicomp.torch.patch() if patched else nullcontext():
        before, start = peak_mebibytes(), time.perf_counter()
        output = step(*arguments)
        return output, time.perf_counter() - start, peak_mebibytes() - before


def compare(repeats, work, *problem):
    """Median seconds and peak memory, plain and then patched."""
    measure(True, work, *problem)
    runs = {False: [], True: []}
    for _ in range(repeats):
        for patched, found in runs.items():
            found.append(measure(patched, work, *problem))
    expected, actual = (found[0][0] for found in runs.values())
    tolerance = 5e-2 if work == "bfloat16" else 1e-3
    assert (actual - expected).norm() <= tolerance * expected.norm(), "the results differ"
    return [[statistics.median(run[k] for run in found) for k in (1, 2)] for found in runs.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--scale", type=float, default=1.0, help="of the image's sides")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print("| Model | Work | Plain, s | Patched, s | Speed-up | Plain, MiB | Patched, MiB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for title, build in map(MODELS.get, options.models):
        torch.manual_seed(0)
        problem = build(options.scale)
        title += ", {}×{}".format(*problem[1].shape[2:])
        for work in options.work:
            (plain, plain_peak), (patched, patched_peak) = compare(options.repeats, work, *problem)
            times = f"{plain:.2f} | {patched:.2f} | {plain / patched:.2f}×"
            print(f"| {title} | {WORK[work]} | {times} | {plain_peak:.0f} | {patched_peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
