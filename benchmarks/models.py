"""torchvision's Mask R-CNN on a photograph, with and without `roicomp.torch.patch()`.

    python benchmarks/models.py [--size 800] [--threads 1] [--repeats 5]

The weights are random. Time in ROI pooling is measured inside the running model: both poolers, forward and
backward, and the mask targets. Patched and plain runs alternate, and the table gives medians.
"""

import argparse
import statistics
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import skimage.data
import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn, roi_heads

import roicomp.torch


class PoolingClock:
    """Adds up the time that a model spends in ROI pooling, and keeps the box head's pooled features."""

    def __init__(self, model):
        self.seconds, self.pooled = 0.0, []
        for pooler in (model.roi_heads.box_roi_pool, model.roi_heads.mask_roi_pool):
            pooler.forward = self.timed(pooler.forward)

    def start(self, *_):
        self.seconds -= time.perf_counter()

    def stop(self, *_):
        self.seconds += time.perf_counter()

    def timed(self, function):
        def call(*args):
            self.start()
            pooled = function(*args)
            self.stop()
            self.pooled.append(pooled.detach())
            if pooled.grad_fn:
                self.time_backward(pooled.grad_fn, {x.grad_fn for x in args[0].values()})
            return pooled

        return call

    def time_backward(self, node, seen):
        """Time each autograd node between the pooled features and the maps."""
        if node is not None and node not in seen:
            seen.add(node)
            node.register_prehook(self.start)
            node.register_hook(self.stop)
            for earlier, _ in node.next_functions:
                self.time_backward(earlier, seen)

    @contextmanager
    def running(self):
        self.seconds, self.pooled = 0.0, []
        with mock.patch.object(roi_heads, "roi_align", self.timed(roi_heads.roi_align)):
            yield


def photograph():
    """scikit-image's coffee cup, 400 by 600, with rough targets for the cup, the spoon and the saucer."""
    image = torch.from_numpy(skimage.data.coffee()).permute(2, 0, 1) / 255
    boxes = torch.tensor([[170.0, 15, 412, 305], [322, 65, 425, 328], [75, 70, 482, 390]])
    return image, {"boxes": boxes, "labels": torch.tensor([1, 2, 3]), "masks": (image > 0.5).to(torch.uint8)}


def make_model(size, image):
    torch.manual_seed(0)
    # With random weights no score passes the usual threshold, and the mask head would have nothing to do.
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, min_size=size, box_score_thresh=0.0)
    # Without real statistics in the normalisation layers, features grow until every proposal is degenerate.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        images = model.eval().transform([image])[0].tensors
        model.backbone.train()(images)
    return model


def inference(model, image, target):
    model.eval()
    with torch.inference_mode():
        model([image])


def bfloat16_inference(model, image, target):
    with torch.autocast("cpu", torch.bfloat16):
        inference(model, image, target)


def training_step(model, image, target):
    model.train().zero_grad()
    sum(model([image], [target]).values()).backward()
    torch.optim.SGD(model.parameters(), lr=0.0).step()  # a rate of 0 keeps every run's work the same


CASES = {
    "inference, float32": (inference, torch.contiguous_format),
    "inference, channels-last bfloat16": (bfloat16_inference, torch.channels_last),
    "training step, float32": (training_step, torch.contiguous_format),
}


def compare(step, clock, repeats):
    """Median seconds in pooling and in all, plain and then patched. The first round warms up and checks."""
    times, pooled = {False: [], True: []}, {}
    for _ in range(repeats + 1):
        for patched in times:
            torch.manual_seed(1)
            with roicomp.torch.patch() if patched else nullcontext(), clock.running():
                start = time.perf_counter()
                step()
                times[patched].append((clock.seconds, time.perf_counter() - start))
            pooled[patched] = clock.pooled[0].float()
        assert (pooled[True] - pooled[False]).norm() <= 1e-3 * pooled[False].norm(), "the results differ"
    return [[statistics.median(column) for column in zip(*rows[1:])] for rows in times.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=800, help="the image's shorter side, in pixels")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    image, target = photograph()
    model = make_model(options.size, image)
    clock = PoolingClock(model)
    print(f"Mask R-CNN, shorter side {options.size}, {options.threads} thread(s), in milliseconds\n")
    print("| Work | ROI pooling | patched | speed-up | End to end | patched | speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (step, layout) in CASES.items():
        model.to(memory_format=layout)
        plain, patched = compare(partial(step, model, image, target), clock, options.repeats)
        cells = [f"{1e3 * a:.1f} | {1e3 * b:.1f} | {a / b:.2f}×" for a, b in zip(plain, patched)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
