"""Copies have a version for short rows and tiny planes, which each call chooses by its sizes."""

import numpy as np
import pytest

import roicomp as rc

MOVES = {
    "transposed": lambda x: x.swapaxes(2, 3),
    "padded": lambda x: np.pad(x, ((0, 0), (0, 0), (1, 2), (2, 1)), constant_values=7),
    "trimmed": lambda x: x[:, 1:, 1:, 1:-1],
}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("uint8", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MOVES)
def test_one_kernel_moves_planes_of_any_size(rng, name, dtype):
    lowered = rc.jit(MOVES[name]).lower(rc.Spec((None,) * 4, dtype))
    assert "roi-specialize" in str(lowered.schedule)
    kernel = lowered.compile()
    for plane in [(2, 3), (7, 7), (13, 13), (14, 14), (5, 17), (18, 18), (70, 9), (67, 131)]:
        x = rng.integers(0, 256, (2, 3, *plane)).astype(dtype)
        np.testing.assert_array_equal(kernel(x), MOVES[name](x))
