"""On few channels, boxes whose samples lie far apart take a path of their own."""

import numpy as np
import pytest

import roicomp as rc
from tests.support import assert_close, interpreted, random_corners, random_map


@pytest.mark.parametrize("ratio", [2, *(pytest.param(ratio, marks=pytest.mark.slow) for ratio in (1, 3))])
def test_narrow_and_wide_boxes_in_one_call(rng, ratio):
    def f(x, boxes):
        return rc.roi_align(x, boxes, (19, 18), 1.0, ratio)[..., ::-1] + 1

    x = random_map(rng, (2, 3, 23, 2000))
    wide = [[0, 3, 1, 1990, 20], [1, -300, -4, 1700, 9], [1, 900, 5, 2600, 6]]
    boxes = np.r_[random_corners(rng, 5, (2, 3, 23, 60)), wide].astype("float32")
    lowered = rc.jit(f).lower(x, boxes)
    assert '"wide_i","wide_j"' in str(lowered.schedule)
    assert_close(lowered.compile()(x, boxes), interpreted(f, x, boxes))
