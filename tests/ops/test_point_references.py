"""The references of grid_sample, deformable_attention and deform_roi_pool, against independent code."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import roicomp as rc
from tests.support import attention_inputs, interpreted, noise, with_gradients

torch = pytest.importorskip("torch")

GRID_OPTIONS = list(product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (0, 1)))


def assert_agrees(ours, theirs, arrays, rng):
    """In the result, and in the gradient of each array."""
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = theirs(*tensors)
    cotangent = noise(rng, y.shape, "float64")
    expected = y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(cotangent), materialize_grads=True)
    for actual, wanted in zip(interpreted(with_gradients(ours), cotangent, *arrays), expected, strict=True):
        assert_allclose(actual, wanted, atol=1e-11)


@pytest.mark.parametrize(("mode", "padding", "aligned"), GRID_OPTIONS)
def test_grid_sample_agrees_with_torch(rng, mode, padding, aligned):
    options = {"mode": mode, "padding_mode": padding, "align_corners": bool(aligned)}
    theirs = partial(torch.nn.functional.grid_sample, **options)
    for shape in (2, 3, 5, 8), (2, 1, 1, 2):
        grid = rng.uniform(-1.5, 1.5, (2, 6, 7, 2))
        grid[:, 0] *= 5
        grid[:, 1:3] = rng.integers(-32, 33, (2, 2, 7, 2)) / 8  # on pixels, ties, borders and mirrors
        assert_agrees(partial(rc.grid_sample, **options), theirs, (noise(rng, shape, "float64"), grid), rng)


def test_attention_agrees_with_transformers(rng):
    theirs = pytest.importorskip("transformers.models.mask2former.modeling_mask2former")
    value, shapes, locations, weights = attention_inputs(rng, dtype="float64")
    locations[:, 0] = rng.integers(-2, 11, locations[:, 0].shape) / 8
    assert_agrees(
        lambda value, *samples: rc.deformable_attention(value, shapes, *samples),
        lambda value, *samples: theirs.multi_scale_deformable_attention(value, shapes, *samples),
        (value, locations, weights),
        rng,
    )


@pytest.mark.parametrize("method", ["default", "discrete"])
def test_attention_with_uneven_counts_agrees_with_transformers(rng, method):
    theirs = pytest.importorskip("transformers.models.d_fine.modeling_d_fine")
    counts = [1, 3, 2]
    value, shapes, *samples = attention_inputs(rng, points=counts, dtype="float64")
    assert_agrees(
        lambda value, *samples: rc.deformable_attention(
            value, shapes, *samples, num_points=counts, method=method
        ),
        lambda value, *samples: theirs.multi_scale_deformable_attention_v2(
            value, shapes, *samples, counts, method
        ),
        (value, *samples),
        rng,
    )


@pytest.mark.parametrize("ratio", [0, 2])
def test_deform_roi_pool_is_torchvisions_roi_align_of_each_moved_box(rng, ratio):
    roi_align = pytest.importorskip("torchvision.ops").roi_align
    x, offset = noise(rng, (2, 3, 9, 11), "float64"), 3 * noise(rng, (3, 2, 2, 3), "float64")
    boxes = np.array([[0, 2.3, 1.1, 15.2, 12.9], [1, -4.2, 3.3, 9.1, 21.7], [1, 8.4, 7.6, 9.9, 8.3]])

    def theirs(x, offset):
        y = np.empty((3, 3, 2, 3))
        for p, q in np.ndindex(2, 3):
            moved = boxes.copy()
            moved[:, 1:] += np.tile(0.2 * offset[:, :, p, q] * (boxes[:, 3:] - boxes[:, 1:3]), 2)
            y[..., p, q] = roi_align(torch.tensor(x), torch.tensor(moved), (2, 3), 0.5, ratio, True)[
                ..., p, q
            ]
        return y

    f = with_gradients(lambda x, offset: rc.deform_roi_pool(x, boxes, offset, (2, 3), 0.5, ratio, 0.2))
    cotangent, step = noise(rng, (3, 3, 2, 3), "float64"), noise(rng, offset.shape, "float64")
    y, dx, d_offset = interpreted(f, cotangent, x, offset)
    assert_allclose(y, theirs(x, offset), atol=1e-12)
    assert np.vdot(dx, x) == pytest.approx(np.vdot(y, cotangent))
    change = theirs(x, offset + 1e-7 * step) - theirs(x, offset - 1e-7 * step)
    assert np.vdot(d_offset, step) == pytest.approx(np.vdot(change, cotangent) / 2e-7, rel=1e-5)
