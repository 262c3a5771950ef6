"""Learn a soft-argmax temperature by gradient descent, so that noisy heat maps give sub-pixel keypoints.

Too hot, and every estimate drifts to the centre. Too cold, and it snaps to the brightest pixel.
"""

import numpy as np

import roicomp as rc

SIDE, STEPS, RATE = 24, 40, 0.1

rng = np.random.default_rng(0)
keypoints = rng.uniform(4, SIDE - 5, (64, 4, 2)).astype(np.float32)  # [images, fields, (x, y)]
y, x = np.indices((SIDE, SIDE), np.float32)
distances = np.hypot(x - keypoints[..., 0, None, None], y - keypoints[..., 1, None, None])
heat_maps = np.exp(-(distances**2) / 8) + 0.05 * rng.standard_normal(distances.shape, np.float32)


def loss(log_temperature):
    """The mean distance from the true keypoints, in pixels. A logarithm keeps the temperature positive."""
    found = rc.spatial_soft_argmax(heat_maps, rc.exp(log_temperature), normalized=False)
    return rc.sqrt(((found - keypoints) ** 2).sum(axis=-1)).mean()


@rc.jit
def step(log_temperature):
    """The loss, its gradient and the update are one kernel."""
    return loss(log_temperature), log_temperature - RATE * rc.grad(loss)(log_temperature)


log_temperature, errors = np.zeros((), np.float32), []
for k in range(STEPS + 1):
    error, updated = step(log_temperature)
    if k % 5 == 0:
        print(f"step {k:2}: temperature {np.exp(log_temperature):.3f}, error {error:.2f} pixels")
    log_temperature = updated
    errors.append(error)

assert errors[-1] < errors[0] / 10
