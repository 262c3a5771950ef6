"""Writes schedule text for many programs: `python -m tests.stored.scheduled FOLDER`, with a release."""

import json
import sys
from pathlib import Path

import roicomp as rc
from tests.stored.programs import OPS, arrays, pool, with_gradients


def last(x):
    return x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


def frames(x, b):
    return pool(x.transpose(0, 3, 1, 2).astype("float32"), b)


GRAPHS = {
    "frames": frames,
    "sliced": lambda x, b: pool(x[:, 2:, ::-1], b * 0.5).transpose(0, 2, 3, 1),
    "cast": lambda x, b: pool(x.astype("float64"), b).astype("float32"),
    "keypoints": lambda x, b: rc.spatial_soft_argmax(rc.roi_align(x, b, 8, 0.5, 2)),
    "transposed": lambda x, b: x.transpose(0, 2, 3, 1) * b[0, 3],
}


BY_HAND = {
    "channels": rc.Schedule().fuse().interchange("c", "r").parallelize("c"),
    "grouped": rc.Schedule().fuse().group(on="align_slope").vectorize("c", 8, on="align_slope"),
}
NAMES = [
    "align-both-dense",
    "align-both-cuda",
    "align_fixed-both-dense",
    "multiscale-both-dense",
    "multiscale_levels-both-dense",
    "rotated-both-dense",
    "crop-both-few",
    "precise-both-dense",
    "align-both-channels",
    "align-both-grouped",
    "frames-forward-dense",
    "frames-forward-cuda",
    "sliced-forward-dense",
    "sliced-features-dense",
    "sliced-features-cuda",
    "cast-forward-dense",
    "cast-features-dense",
    "cast-features-cuda",
    "multiscale-features-dense",
    "multiscale-features-cuda",
    "softmax-both-dense",
    "soft_argmax-both-dense",
    "expectation-both-dense",
    "softmax-features-last",
    "softmax-features-cuda",
    "align-features-crowded",
    "align-features-half",
    "pool-features-dense",
    "pool-features-few",
    "pool-features-cuda",
    "transposed-features-dense",
    "movement-features-dense",
    "keypoints-features-dense",
]


def program(name):
    """A function, its arguments and its target. The name says which op, gradients and arguments."""
    op, gradients, size = name.split("-")
    x, boxes = arrays(3 if size == "few" or op == "frames" else 24, 50_000 if size == "crowded" else 30)
    x = last(x) if size == "last" else x.astype("float16") if size == "half" else x
    if op == "frames":
        x = (x * 40 + 128).clip(0, 255).astype("uint8").transpose(0, 2, 3, 1).copy()
    boxes = boxes * 2 if op == "sliced" else boxes  # it halves the batch indices too
    f = (OPS | GRAPHS)[op]
    f = f if gradients == "forward" else with_gradients(f, (0, 1) if gradients == "both" else (0,))
    return f, (x, boxes), "cuda:sm_80" if size == "cuda" else "cpu:avx2"


def text_of(name):
    f, inputs, target = program(name)
    return str(rc.jit(f).lower(*inputs, schedule=BY_HAND.get(name.split("-")[2]), target=target).schedule)


if __name__ == "__main__":
    texts = {name: text_of(name) for name in NAMES}
    Path(sys.argv[1], "scheduled.json").write_text(json.dumps(texts, indent=1) + "\n")
