"""Writes what users can store, with its results: `python -m tests.stored.programs FOLDER`.

Run it once for each new format version, with the release that introduces it, and never edit what it wrote.
Pickles name functions of this module, so those keep their names and what they compute.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np

import roicomp as rc

SIZE = (2, 3)
OPS = {
    "align": lambda x, b: rc.roi_align(x, b, SIZE, 0.5),
    "align_fixed": lambda x, b: rc.roi_align(x, b, SIZE, 0.5, 2, True, padded=True, channels_last=True),
    "align_max": lambda x, b: rc.roi_align(x, b, SIZE, 0.5, mode="max"),
    "align_corner_max": lambda x, b: rc.roi_align(x, b, SIZE, 0.5, 2, mode="corner_max"),
    "multiscale": lambda x, b: rc.multiscale_roi_align(
        [x, x[:, :, ::2, ::2]], b, SIZE, [0.5, 0.25], 2, canonical_scale=8, canonical_level=1
    ),
    "multiscale_levels": lambda x, b: rc.multiscale_roi_align([x, x * 2], b, SIZE, [1, 0.5], levels=b[:, 0]),
    "rotated": lambda x, b: rc.roi_align_rotated(x, rc.concatenate([b, b[:, 1:2]], 1), SIZE, 0.5),
    "ps_align": lambda x, b: rc.ps_roi_align(x, b, SIZE, 0.5, 2),
    "pool": lambda x, b: rc.roi_pool(x, b, SIZE, 0.5),
    "ps_pool": lambda x, b: rc.ps_roi_pool(x, b, SIZE, 0.5),
    "precise": lambda x, b: rc.precise_roi_pool(x, b, SIZE, 0.5),
    "crop": lambda x, b: rc.crop_and_resize(x, b[:, 1:] / 20, SIZE, fill=0.5, batch_index=b[:, 0]),
    "crop_nearest": lambda x, b: rc.crop_and_resize(
        x, b[:, 1:] / 20, SIZE, method="nearest", batch_index=b[:, 0]
    ),
    "softmax": lambda x, b: rc.spatial_softmax(x, b[0, 3]),
    "softmax_joint": lambda x, b: rc.spatial_softmax(x, b[0, 3], joint=True),
    "soft_argmax": lambda x, b: rc.spatial_soft_argmax(x, b[0, 3], normalized=False, order="yx"),
    "expectation": lambda x, b: rc.spatial_soft_argmax(x, b[0, 3], softmax=False),
    "arithmetic": lambda x, b: rc.maximum(
        rc.sigmoid(-x) * rc.exp(x) - rc.sqrt(rc.relu(x) + 1), rc.minimum(x / b[0, 3], 0.5)
    ),
    "movement": lambda x, b: rc.concatenate(
        [x.max(axis=(2, 3)).T[::-2].reshape(-1), x.mean(axis=(0, 2, 3)), b[1:].astype("float64").sum(0)]
    ),
}
NO_BOX_GRADIENT = ("align_max", "align_corner_max", "pool", "ps_pool", "crop_nearest")
SCHEDULE = (
    rc.Schedule()
    .fuse()
    .tile("c", 8)
    .group()
    .interchange("n", "c_o", "r", "p", "q", "c_i")
    .pack("maps", at="c_o")
    .vectorize("c_i")
    .parallelize("n", "c_o")
)


def arrays(channels=6, boxes=4, dtype="float32"):
    rng = np.random.default_rng(0)
    start = rng.uniform(0, 9, (boxes, 2))
    table = np.c_[np.arange(boxes) % 2, start, start + rng.uniform(2, 12, (boxes, 2))]
    return rng.standard_normal((2, channels, 7, 9)).astype(dtype), table.astype("float32")


def head(x, boxes):
    return rc.relu(rc.roi_align(x, boxes, SIZE, 0.5)).mean(axis=(2, 3))


def pool(x, boxes):
    return rc.roi_align(x, boxes, SIZE, 0.5)


def loss(x, boxes):
    return head(x, boxes).sum()


def with_gradients(f, argnums):
    def both(x, b):
        y, pull = rc.vjp(f, x, b, argnums=argnums)
        return y, *pull(y)

    return both


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


class Store:
    def __init__(self, folder):
        self.folder, self.arrays = Path(folder), {}
        self.folder.mkdir(parents=True)

    def keep(self, name, inputs, results):
        for role, values in (("in", inputs), ("out", as_list(results))):
            for k, value in enumerate(values):
                self.arrays[f"{name}:{role}:{k}"] = value.detach() if hasattr(value, "detach") else value

    def text(self, name, f, *inputs):
        text = rc.jit(f).lower(*inputs).as_text("roi")
        (self.folder / f"{name}.mlir").write_text(text + "\n")
        self.keep(f"{name}.mlir", inputs, rc.parse(text).compile()(*inputs))


def write_ir(store):
    x, boxes = arrays()
    for name, f in OPS.items():
        store.text(name, with_gradients(f, (0,) if name in NO_BOX_GRADIENT else (0, 1)), x, boxes)
    store.text("argmax", lambda x, b: rc.roi_pool(x, b, SIZE, 0.5, return_argmax=True), x, boxes)
    store.text("half_soft_argmax", rc.spatial_soft_argmax, x.astype("float16"))
    pixels = (x * 40 + 128).clip(0, 255).astype("uint8").transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    store.text("integers", lambda x, b: (pool(x, b), (x * 2).astype("int16")), pixels, boxes.astype("int64"))


def write_schedules(store):
    """Each with the `roi` text that it was made for."""
    found = {}

    def add(name, f, inputs, schedule=None, target="cpu:avx2"):
        lowered = rc.jit(f).lower(*inputs, schedule=schedule, target=target)
        found[name] = {"target": target, "schedule": str(lowered.schedule), "roi": lowered.as_text("roi")}
        store.keep(name, inputs, rc.interpret(f)(*inputs))

    def backward(x, b):
        return with_gradients(pool, (0,))(x, b)[1]

    x, boxes = arrays(24, 30)
    last = x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    add("by_hand", pool, (x, boxes), SCHEDULE)
    add("packed", pool, (x, boxes))
    add("in_place", OPS["align_fixed"], (last, boxes))
    add("separated", lambda x, b: rc.roi_align(x, b, (3, 17)), arrays(3))
    add("gradient", backward, (x, boxes))
    add("widened", backward, (x, boxes), rc.Schedule().fuse().widen_sums())
    add("owned", backward, (x, boxes), rc.Schedule().own_output(2, 4, 8).parallelize("n", "y_o"))
    add("fused", head, (x, boxes))
    add("softmax", OPS["softmax"], arrays())
    add("cuda", pool, (last, boxes), target="cuda:sm_80")
    add("cuda_gradient", backward, (x, boxes), target="cuda:sm_80")
    (store.folder / "schedules.json").write_text(json.dumps(found, indent=1) + "\n")


def call_module(module, x, boxes):
    kind = type(module).__name__
    if kind == "MultiScaleRoIAlign":
        return module({"0": x, "1": x[:, :, ::2, ::2]}, [boxes[:, 1:], boxes[:, 1:] * 1.5], [(14, 18)] * 2)
    if kind == "RoIAlignRotated":
        return module(x, boxes[:, [0, 1, 2, 3, 4, 1]])
    return module(x) if kind == "SpatialSoftArgmax" else module(x, boxes)


def write_torch(store):
    import torch

    import roicomp.torch as rt

    inputs = tuple(map(torch.from_numpy, arrays()))
    modules = {
        "RoIAlign": rt.RoIAlign(SIZE, 0.5, 2, True),
        "RoIPool": rt.RoIPool(SIZE, 0.5),
        "PSRoIAlign": rt.PSRoIAlign(SIZE, 0.5, 2),
        "PSRoIPool": rt.PSRoIPool(SIZE, 0.5),
        "RoIAlignRotated": rt.RoIAlignRotated(SIZE, 0.5, clockwise=True),
        "PreciseRoIPool": rt.PreciseRoIPool(SIZE, 0.5),
        "SpatialSoftArgmax": rt.SpatialSoftArgmax(0.7, fields=6),
        "MultiScaleRoIAlign": rt.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=8, canonical_level=1),
        "jit": rc.jit(head),
        "jit_scheduled": rc.jit(pool, schedule=SCHEDULE),
        "interpret": rc.interpret(head),
        "grad": rc.grad(loss, (0, 1)),
    }
    modules["MultiScaleRoIAlign_unused"] = pickle.loads(pickle.dumps(modules["MultiScaleRoIAlign"]))
    for name, module in modules.items():
        result = call_module(pickle.loads(pickle.dumps(module)) if "unused" in name else module, *inputs)
        (store.folder / f"{name}.pickle").write_bytes(pickle.dumps(module))
        store.keep(f"{name}.pickle", inputs, result)

    class Everything(torch.nn.Module):
        def forward(self, x, boxes):
            graphs = [rc.jit(f)(x, boxes) for f in OPS.values()]
            others = [call_module(modules[name], x, boxes) for name in ("RoIAlign", "jit_scheduled")]
            half = rc.spatial_soft_argmax(x.half())
            return *graphs, *others, half, *modules["grad"](x, boxes)

    rows = {0: torch.export.Dim("K", min=3)}
    exported = torch.export.export(Everything(), inputs, dynamic_shapes=(None, rows))
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(exported, store.folder / "model.pt2")
    inputs = tuple(map(torch.from_numpy, arrays(boxes=6)))
    store.keep("model.pt2", inputs, exported.module()(*inputs))


def write(folder):
    store = Store(folder)
    for part in (write_ir, write_schedules, write_torch):
        part(store)
    np.savez_compressed(store.folder / "arrays.npz", **store.arrays)


if __name__ == "__main__":
    from tests.stored import programs  # so that pickles name this module, and not __main__

    programs.write(sys.argv[1])
