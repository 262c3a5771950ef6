"""Run a transformers model with deformable attention, plain and then patched, and compare the two.

With no MODEL, it builds a Deformable DETR with random weights, which takes as long as a trained one.
"""

import argparse
import inspect
import time

import torch
import transformers

import roicomp.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", metavar="MODEL", help="a model's name on the hub, or its folder")
parser.add_argument("--size", type=int, nargs=2, default=(512, 672), metavar=("HEIGHT", "WIDTH"))
parser.add_argument("--bfloat16", action="store_true", help="run under autocast")
options = parser.parse_args()

torch.manual_seed(0)
if options.model is None:
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(backbone_config=backbone)
    model = transformers.DeformableDetrForObjectDetection(config).eval()
else:
    try:
        config = transformers.AutoConfig.from_pretrained(options.model)
        model_class = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        model = model_class.from_pretrained(options.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
try:
    inspect.signature(model.forward).bind(pixel_values=None)
except TypeError as error:
    parser.error(f"this example passes only an image, but the model's forward is {error}")
image = torch.randn(1, 3, *options.size)


def run():
    """The model's first float output, and the seconds of a second call: the first warms up and compiles."""
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=options.bfloat16):
        model(pixel_values=image)
        start = time.perf_counter()
        outputs = model(pixel_values=image)
        seconds = time.perf_counter() - start
    return next(y for y in outputs.values() if torch.is_tensor(y) and y.is_floating_point()).float(), seconds


expected, plain_seconds = run()
with roicomp.torch.patch():
    print("Patched:", *roicomp.torch.patched(), sep="\n  ")
    actual, patched_seconds = run()

error = ((actual - expected).norm() / expected.norm()).item()
print(f"The outputs differ by {error:.1e} of their norm")
print(f"Plain {plain_seconds:.2f} s, patched {patched_seconds:.2f} s: {plain_seconds / patched_seconds:.2f}x")
