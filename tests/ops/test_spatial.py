"""Spatial softmax and soft-argmax on inputs whose answer is known."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roicomp as rc
from roicomp.reference import evaluate
from roicomp.runtime.arrays import numpy_dtype
from tests.support import (
    SPATIAL_OPS,
    assert_close,
    assert_identical_for_any_thread_count,
    gradient,
    interpreted,
    noise,
)

ONES = np.ones(3, np.float32)


def peaks(background=0.0, height=1e4):
    """[1, 3, 5, 9], with peaks at (y, x) = (0, 8), (4, 2) and (2, 4)."""
    x = np.full((1, 3, 5, 9), background, np.float32)
    x[0, [0, 1, 2], [0, 4, 2], [8, 2, 4]] = height
    return x


@pytest.mark.parametrize(
    "x", [peaks(), peaks(-3e38, 3e38), peaks(-np.inf, -5)], ids=["large", "huge", "masked"]
)
def test_soft_argmax_finds_a_peak(run, x):
    assert_allclose(run(rc.spatial_soft_argmax, x, ONES), [[[1, -1], [-0.5, 1], [0, 0]]], atol=1e-6)


def test_a_joint_softmax_shares_the_mass_among_the_fields(run):
    y = run(SPATIAL_OPS["joint_yx_pixels"], peaks(), ONES)
    assert_allclose(y, np.array([[[0, 8], [4, 2], [2, 4]]]) / 3, atol=1e-6)


def test_without_softmax_the_logits_are_the_weights(run):
    def f(x, temperature):
        return rc.spatial_soft_argmax(x, temperature, softmax=False, normalized=False)

    assert_allclose(run(f, peaks(height=6), 2 * ONES), 3 * np.array([[[8, 0], [2, 4], [4, 2]]]), rtol=1e-6)


def test_an_axis_of_one_pixel_sits_at_minus_one(run):
    y = run(rc.spatial_soft_argmax, np.zeros((1, 3, 1, 7), np.float32), ONES)
    assert_allclose(y, [[[0, -1]] * 3], atol=1e-6)


def test_leading_axes_are_optional(run, rng):
    x = noise(rng, (2, 2, 3, 4, 5))
    expected = np.exp(x / 2) / np.exp(x / 2).sum((-2, -1), keepdims=True)
    for index in ((), (1, 0)):
        assert_close(run(lambda x: rc.spatial_softmax(x, 2.0), x[index]), expected[index])


@pytest.mark.parametrize("name", ["softmax", "soft_argmax"])
def test_a_masked_logit_is_like_a_very_low_one(run, rng, name):
    f, x = SPATIAL_OPS[name], noise(rng, (2, 3, 5, 9))
    mask = rng.random(x.shape) < 0.5
    mask[:, :, :2] = True  # so that a running maximum starts at -inf
    masked, low = np.where(mask, -np.inf, x), np.where(mask, -1e4, x)
    y = run(f, masked, ONES)
    assert_close(y, run(f, low, ONES))
    cotangent = noise(rng, y.shape)
    for argnum in (0, 1):
        assert_close(*(gradient(run, f, (z, ONES), cotangent, argnum) for z in (masked, low)), slack=10)
    assert_array_equal(gradient(run, f, (masked, ONES), cotangent)[mask], 0)


@pytest.mark.parametrize("name", ["softmax", "soft_argmax"])
def test_nan_or_a_full_mask_spoils_only_its_own_map(run, name):
    x = peaks()
    x[0, 0], x[0, 1, 3, 3] = -np.inf, np.nan
    y = run(SPATIAL_OPS[name], x, ONES)
    assert np.isnan(y[0, :2]).all() and np.isfinite(y[0, 2]).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_positions_in_a_16_bit_map_are_float32(run, dtype):
    def f(x):
        return rc.spatial_soft_argmax(x, normalized=False)

    x = np.full((1, 1, 1, 3000), -100, numpy_dtype(dtype))
    x[..., 2501:2503] = 0
    y = run(f, x)
    assert y.dtype == np.float32 and y.tolist() == [[[2501.5, 0]]]
    slopes = gradient(run, f, (x,), np.ones_like(y))
    assert slopes.dtype == x.dtype and slopes[0, 0, 0, 2500:2504].tolist() == [0, -0.25, 0.25, 0]


@pytest.mark.parametrize("bad", [-1, 0, np.inf, np.nan, 1e-40])
@pytest.mark.parametrize("name", SPATIAL_OPS)
def test_a_bad_temperature_in_an_array_is_an_error(run, name, bad):
    with pytest.raises(rc.ArgumentError, match=r"temperature must be finite and positive .* for field 1"):
        run(SPATIAL_OPS[name], peaks(), np.float32([1, bad, 1]))


@pytest.mark.parametrize("name", SPATIAL_OPS)
def test_a_bad_temperature_gives_nan_on_a_gpu(driver, name):
    y = SPATIAL_OPS[name](*map(driver.cupy.asarray, (peaks(), np.float32([-1, 1, np.inf])))).get()
    assert np.isnan(y[0, ::2]).all()
    assert np.isnan(y[0, 1]).all() if "joint" in name else np.isfinite(y[0, 1]).all()


@pytest.mark.parametrize("argnum", [0, 1])
def test_a_gradient_checks_a_computed_temperature(run, argnum):
    def f(x, t):
        return rc.spatial_soft_argmax(x, t - 2)

    with pytest.raises(rc.ArgumentError, match="got -1 for field 0"):
        gradient(run, f, (peaks(), ONES), np.ones((1, 3, 2), np.float32), argnum)


@pytest.mark.parametrize("shape", [(3, 1), (1, 3, 1), (1, 3, 1, 1), (1, 1, 1)])
def test_a_temperature_may_have_further_axes_of_size_one(run, rng, shape):
    x, t = noise(rng, (2, 3, 5, 9)), rng.uniform(0.5, 2, shape).astype(np.float32)
    assert_close(run(rc.spatial_softmax, x, t), run(rc.spatial_softmax, x / t.reshape(-1, 1, 1), ONES))
    assert gradient(interpreted, rc.spatial_softmax, (x, t), x, 1).shape == shape


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 3), (1, 2, 1), (3, 3, 1)])
def test_a_temperature_along_another_axis_is_refused(shape):
    with pytest.raises(rc.ArgumentError, match="one per field"):
        rc.spatial_softmax(np.ones((3, 3, 3, 3)), np.ones(shape))


@pytest.mark.parametrize("op", [rc.spatial_softmax, rc.spatial_soft_argmax])
def test_a_lowered_kernel_refuses_maps_with_no_pixels(op):
    lowered = rc.jit(lambda x: op(x[:, :, 3:])).lower(peaks())
    for kernel in (lowered.compile(), partial(evaluate, lowered.source)):
        with pytest.raises(rc.ArgumentError, match="H and W must be 1 or more, got 0 and 9"):
            kernel(peaks()[:, :, :3].copy())


def test_a_million_terms_lose_no_accuracy(run):
    x = np.full((1, 3, 1024, 1024), -2.3, np.float32)
    x[..., 0, 0] = 0
    assert_allclose(run(rc.spatial_softmax, x, ONES).sum((2, 3), dtype=np.float64), 1, rtol=2e-5)
    assert_allclose(run(rc.spatial_soft_argmax, x, ONES), -(np.exp(2.3) - 1) / 2**20, atol=2e-5)


@pytest.mark.parametrize("name", SPATIAL_OPS)
def test_compiled_results_are_identical_for_any_thread_count(rng, name):
    f, arrays = SPATIAL_OPS[name], (noise(rng, (4, 3, 200, 300)), ONES)
    assert_identical_for_any_thread_count(f, arrays, noise(rng, f(*arrays).shape), [0, 1])
