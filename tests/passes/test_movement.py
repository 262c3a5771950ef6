"""Graphs that move data give NumPy's bytes, however their loops are merged, cut and reversed."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import roicomp as rc

MOVES = {
    "window": lambda x: x[1:-1, 2:],
    "backwards": lambda x: (x[::-1, ::-2], x[..., ::-1].transpose(2, 0, 1), x[..., 1][:, ::-1]),
    "pads": lambda x: np.pad(x, ((1, 0), (2, 70), (0, 0)), constant_values=7),
    "joins": lambda x: np.concatenate([x[:, 3:], x[:, :0], x[::-1], x[:, :1]], 1),
    "rows": lambda x: np.pad(np.moveaxis(x, -1, 0).copy()[:, None], ((0, 0), (0, 0), (1, 0), (1, 2))),
    "columns": lambda x: np.stack([x[..., 2], x[..., 0], x[..., [1, 0]].max(-1)], -1),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(MOVES, ["uint8", "float32"] * 3)))
def test_moves_match_numpy(rng, name, dtype):
    def parts(result):
        return result if isinstance(result, tuple) else (result,)

    for shape in [(5, 151, 3), (2, 1, 3), (0, 9, 3)]:
        x = rng.integers(0, 256, shape).astype(dtype)
        for pair in zip(parts(rc.jit(MOVES[name])(x)), parts(MOVES[name](x))):
            assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("key", [np.s_[1:, 2:-1], np.s_[..., ::-1], np.s_[:, ::-2]])
def test_a_view_of_an_image_is_copied_whatever_its_pixels_stride(rng, key):
    x = rng.integers(0, 256, (4, 150, 3), np.uint8)[key]
    assert_array_equal(rc.jit(lambda x: x.copy())(x), x)


@pytest.mark.parametrize("name", ["window", "pads"])
def test_whole_pixels_are_copied_as_runs_of_bytes(name):
    text = rc.jit(MOVES[name]).lower(rc.Spec((None, None, None), "uint8")).as_text("llvm")
    assert "masked.gather" not in text and "masked.scatter" not in text
    assert "x i8>" in text
