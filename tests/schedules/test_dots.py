"""The recipes for a geometry's gradient."""

import numpy as np
import pytest

import roicomp as rc
from tests.stored.programs import arrays
from tests.support import assert_close, in_layout


@pytest.mark.parametrize(("channels", "layout"), [(6, "channels_last"), (9, "contiguous")])
def test_adaptive_samples_of_some_channels_take_bins_in_lanes(channels, layout):
    x, boxes = arrays(channels, 30)
    x, boxes[0, 1:], boxes[1, 1:] = in_layout(x, layout), (-90, -70, 80, 60), (9, 9, 3, 3)
    boxes = np.c_[boxes, boxes[:, 1] / 9]
    gradient = rc.grad(lambda x, b: rc.exp(rc.roi_align_rotated(x, b, (2, 5), 0.5)).sum(), 1)
    lowered = rc.jit(gradient).lower(x, boxes)
    assert 'roi-vectorize{on="align_rotated_slope" axis="q"' in str(lowered.schedule)
    assert "relayout" not in str(lowered.schedule)
    assert_close(lowered.compile()(x, boxes), rc.interpret(gradient)(x, boxes), slack=10)
