"""Random arguments for the random programs."""

import numpy as np

from tests.fuzzing.programs import pick
from tests.support import random_corners, random_map

NOT_FINITE = (np.nan, np.inf, -np.inf, 1e30, -3e9, 2.0**31, 2.0**23 + 2)


def random_shape(rng, channels):
    sides = pick(rng, (1, 2, 3, 5), (1, 7, 11, 13), (2, 16, 17, 33), (1, 3, 8, 70))
    if rng.random() < 0.3 / max(channels, 6):  # past a band of pixels, and a block of a sum
        sides = (67, 131)
    return pick(rng, 1, 1, 2, 3), channels, pick(rng, *sides), pick(rng, *sides)


def wild_corners(rng, count, shape, reach):
    """Ordinary boxes, and ones that are inverted, empty, on pixels, on edges, huge, distant or not finite."""
    boxes = random_corners(rng, count, shape)
    extent = np.array([shape[3], shape[2]] * 2)
    for box in boxes[:, 1:]:
        match rng.integers(14):
            case 0:
                box[:] = box[pick(rng, [2, 3, 0, 1], [2, 1, 0, 3])]
            case 1:
                box[2:] = box[:2] + pick(rng, 0, 1 / 32)
            case 2:
                box[:] = np.round(box * 2) / 2
            case 3:
                box[:] = extent * [0, 0, 1, 1] + rng.choice([-1, -0.5, 0, 0.5, 1], 4)
            case 4:
                box[:] += [-1, -1, 1, 1] * rng.uniform(0, 60, 4)
            case 5:
                box[:] += np.tile(rng.choice([-1e6, -40, 0, 40, 1e6], 2), 2)
            case 6:
                box[rng.integers(4)] = pick(rng, *NOT_FINITE)
            case 7:
                box[rng.integers(4)] = rng.uniform(-reach, reach)
            case 8 if reach > 1000:
                box[:] = [-1, -1, 1, 1] * reach ** rng.uniform(0.8, 1, 4)
    return boxes


def arguments(rng, program, shape, count, wild, reach=1000):
    """Values for `programs.ARGUMENTS`. Wild boxes stretch up to `reach` pixels."""
    scale = pick(rng, 1.0, 0.5, 0.7)
    corners = wild_corners(rng, count, shape, reach) if wild else random_corners(rng, count, shape)
    batch, start, end = np.split(corners, [1, 3], axis=1)
    if program.padded:
        batch[rng.random(count) < 0.2] = -1
    angles = rng.choice([0, np.pi / 2, *rng.uniform(-7, 7, 4)], (count, 1))
    last = np.maximum([shape[3] - 1, shape[2] - 1], 1)
    with np.errstate(invalid="ignore"):
        tables = (
            [batch, start / scale, end / scale],
            [batch, (start + end) / 2 / scale, (end - start) / scale, angles],
            [batch, start / last, end / last],
        )
    boxes = [
        np.hstack(table).astype("float64" if program.dtype == "float64" else "float32") for table in tables
    ]
    return [random_map(rng, shape, program.dtype), *boxes, scale]
