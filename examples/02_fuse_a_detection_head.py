"""Compile RoIAlign, an activation and a mean over the bins as one kernel, which never stores the bins."""

import numpy as np

import roicomp as rc

rng = np.random.default_rng(0)
features = rng.standard_normal((1, 256, 38, 50), np.float32)
corners = rng.uniform(0, 400, (300, 2))
boxes = np.c_[corners, corners + rng.uniform(32, 200, (300, 2))].astype(np.float32)
gain, bias = rng.standard_normal((2, 256, 1, 1), np.float32)


@rc.jit
def head(features, boxes):
    bins = rc.roi_align(features, boxes, 7, spatial_scale=1 / 16, sampling_ratio=2)
    return rc.relu(bins * gain + bias).mean(axis=(2, 3))


for title, schedule in {"Op by op": rc.Schedule(), "Fused": rc.Schedule().fuse()}.items():
    lowered = head.lower(features, boxes, schedule=schedule)
    scratch = lowered.compile().workspace_size(features, boxes)
    print(f"== {title}: {scratch / 2**20:.1f} MiB of scratch\n{lowered.loop_nest()}\n")

# The default schedule starts with fuse, then adds tiles, vectors and threads.
scores = head(features, boxes)
np.testing.assert_allclose(scores[:8], rc.interpret(head)(features, boxes[:8]), atol=1e-5)
print(f"With the default schedule: {scores.shape} scores, which agree with the interpreter's")
