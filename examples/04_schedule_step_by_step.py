"""From the plain loop nest to a tuned one, a pass at a time, with timings. See docs/schedules.md."""

import numpy as np

import roicomp as rc

rng = np.random.default_rng(0)
features = rng.standard_normal((2, 64, 50, 68), np.float32)
corners = rng.uniform(0, 140, (256, 2))
boxes = np.c_[rng.integers(0, 2, 256), corners, corners + rng.uniform(16, 56, (256, 2))].astype(np.float32)


@rc.jit
def pool(features, boxes):
    return rc.roi_align(features, boxes, 7, spatial_scale=0.25, sampling_ratio=2)


STEPS = {
    # Boxes, channels and bins in scalar loops. fuse only saves the copies of the boxes' columns.
    "plain": lambda s: s.fuse(),
    # Sixteen channels share each tap's pixel and weight, so make them the innermost loop.
    "tile, interchange": lambda s: s.tile("c", 16).group().interchange("n", "c_o", "r", "p", "q", "c_i"),
    # They lie a whole map apart. Copy a block of them to [H, W, 16], once for all of an image's boxes.
    "pack": lambda s: s.pack("maps", at="c_o").pack("bins", at="r"),
    # Now one tap of sixteen channels is one load.
    "vectorize": lambda s: s.vectorize("c_i", 16),
    # What remains is mostly the copies. Transpose them in registers.
    "expand-copies": lambda s: s.expand_copies(8),
    # Most bins have two to four taps each way. Write those cases out.
    "unroll": lambda s: s.unroll("i", "j"),
    "parallelize": lambda s: s.parallelize("n", "c_o"),
}

schedules, schedule = {}, rc.Schedule()
for name, add in STEPS.items():
    schedules[name] = schedule = add(schedule)

for name in ("plain", "vectorize"):
    print(f"== After {name}\n{pool.lower(features, boxes, schedule=schedules[name]).loop_nest()}\n")
print(rc.benchmark(pool, features, boxes, schedules={**schedules, "(the default)": None}, seconds=0.1))

tuned = rc.jit(pool, schedule=schedule)
np.testing.assert_allclose(tuned(features, boxes[:16]), rc.interpret(pool)(features, boxes[:16]), atol=1e-5)
