"""Long sums stay within 0.1%, whatever the schedule and however boxes crowd."""

from functools import partial

import numpy as np
import pytest

import roicomp as rc
from tests.fuzzing.harness import use_saved_values

PLAIN = rc.Schedule()
OPS = {
    "align": lambda x, b: rc.roi_align(x, b, 2),
    "max": lambda x, b: rc.roi_align(x, b, 2, sampling_ratio=2, mode="max"),
    "rotated": lambda x, b: rc.roi_align_rotated(
        x, rc.concatenate([b[:, :3], b[:, 3:] - b[:, 1:3], b[:, 1:2]], 1), 2
    ),
    "position-sensitive": lambda x, b: rc.ps_roi_pool(x, b, 2),
    "winners": lambda x, b: rc.roi_pool(x, b, 2),
    "pyramid": lambda x, b: rc.multiscale_roi_align(
        [x[:, :, :9, :9], x], b, 2, [1, 1], 1, levels=b[:, 0] * 0 + 1
    ),
}
EXHAUSTIVE = {
    "corner_max": lambda x, b: rc.roi_align(x, b, 2, mode="corner_max"),
    "ps_align": lambda x, b: rc.ps_roi_align(x, b, 2, 1, 2),
    "precise": lambda x, b: rc.precise_roi_pool(x, b, 2),
    "crop": lambda x, b: rc.crop_and_resize(x, b[:, 1:] / 256, 2, batch_index=b[:, 0]),
    "deformed": lambda x, b: rc.deform_roi_pool(x, b, b[:, 1:].reshape(-1, 1, 2, 2)[:, [0, 0]] * 0, 2),
    "winners of many bins": lambda x, b: rc.roi_pool(x, b, 4),
}


def gradient_of(op):
    def gradient(x, boxes, slope):
        y, pull = rc.vjp(lambda x: op(x, boxes), x)
        return pull(y * 0 + slope)[0]

    return gradient


def check_crowd(op, x, schedule, copies=400_000, tolerance=1e-5):
    """Copies of one box give that many times its gradient. It straddles four regions, and has neighbours."""
    box = np.array([[1, 126.3, 126.6, 129.2, 129.4]], "float32")
    others = np.array([[0, 126, 126, 129, 129], [1, 3, 100, 60, 135], [1, 140, 10, 148, 20]], "float32")
    f, slope = rc.jit(gradient_of(op), schedule=schedule), np.full(1, 0.1, x.dtype)
    few = rc.interpret(gradient_of(op))
    wide = x.astype("float32"), slope.astype("float32")
    expected = copies * few(wide[0], box, wide[1]).astype("float64") + few(wide[0], others, wide[1])
    actual = f(x, np.r_[others[:2], box.repeat(copies, 0), others[2:]], slope)
    assert expected.max() > 1000
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-6)
    return actual


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OPS, *EXHAUSTIVE])
def test_a_crowded_gradient(name, rng, request):
    if name in EXHAUSTIVE and not request.config.getoption("exhaustive"):
        pytest.skip("needs --exhaustive")
    x = rng.random((2, 12, 140, 150), "float32")
    check_crowd({**OPS, **EXHAUSTIVE}[name], x, PLAIN, 100_000)


def test_a_crowded_gradient_has_the_same_bits_on_any_threads(rng, threads):
    x = rng.random((2, 11, 140, 150), "float32")
    results = [(threads(n), check_crowd(OPS["align"], x, None))[1] for n in (1, 3)]
    np.testing.assert_array_equal(*results)


def test_a_crowded_half_gradient_is_rounded_once(rng):
    x = rng.random((2, 3, 140, 150), "float32").astype("float16")
    check_crowd(OPS["align"], x, PLAIN, tolerance=1e-3)


def test_a_crowd_with_empty_bins_is_found_when_the_forward_shares_its_plan(rng):
    x, slope = rng.random((1, 1, 9, 11), "float32"), np.full(1, 0.1, "float32")
    boxes = np.float32([[0, 7, 5, 14, 12], [0, np.nan, 1, 4, 4]]).repeat(200_000, 0)
    module = rc.jit(gradient_of(OPS["winners"])).lower(x, boxes, slope, schedule=PLAIN).source
    use_saved_values(module)
    gradient = rc.Lowered(module, variant="sparse").compile()(x, boxes, slope)
    assert gradient.sum() == pytest.approx(200_000 * 0.1, rel=1e-6)


def test_a_few_tiny_boxes_with_many_bins():
    x, boxes = np.ones((1, 1, 300, 300), "float32"), np.array([[0, 7, 7, 7, 7]] * 12, "float32")
    f = gradient_of(
        lambda x, b: rc.roi_align(x, b + np.float32([0, 0.5, 0.5, 0.5, 0.5]), (256, 128), 1, 1, True)
    )
    slope = np.full(1, 0.1, "float32")
    unsized = rc.Spec((None, 1, None, None)), rc.Spec((None, 5)), rc.Spec((1,))
    gradient = rc.jit(f).lower(*unsized).compile()(x, boxes, slope)
    assert gradient[0, 0, 7, 7] == pytest.approx(12 * 256 * 128 * 0.1, rel=1e-6)


@pytest.mark.parametrize("schedule", [PLAIN, None])
@pytest.mark.parametrize("op", [rc.precise_roi_pool, rc.roi_align_rotated])
def test_a_very_long_bin(op, schedule):
    length = 2**21
    f = rc.jit(lambda x, b: op(x, b, 1), schedule=schedule)
    for shape, sides in (((1, 1, 2, length), (length - 2, 1)), ((1, 1, length, 2), (1, length - 2))):
        corners = (
            [0, 0, 0, *sides] if op is rc.precise_roi_pool else [0, *np.divide(sides, 2) + 0.5, *sides, 0]
        )
        y = f(np.full(shape, 0.3, "float32"), np.array([corners], "float32"))
        assert y.item() == pytest.approx(0.3, rel=2e-4)


@pytest.mark.parametrize("period", [1, 64])
def test_many_points_on_one_pixel(rng, period):
    """Every so many points fall on one place, which a census that skipped them in step would miss."""
    grid = rng.uniform(-1, 0.5, (1, 1, 1_600_000, 2)).astype("float32")
    grid[0, 0, period - 1 :: period] = 1
    x, slope = np.zeros((1, 1, 200, 300), "float32"), np.float32([0.1])
    op = partial(rc.grid_sample, align_corners=True)
    corner = rc.jit(gradient_of(op))(x, grid, slope)[0, 0, -1, -1]
    assert corner == pytest.approx(grid.shape[2] // period * float(slope[0]), rel=1e-6)


def test_many_queries_of_one_head_on_one_pixel(rng):
    locations = rng.uniform(0, 0.5, (1, 40_000, 2, 1, 4, 2)).astype("float32")
    locations[:, :, 1] = 31 / 32

    def op(value, locations):
        return rc.deformable_attention(value, [(16, 16)], locations, locations[..., 0] * 0 + 1)

    found = rc.jit(gradient_of(op))(np.zeros((1, 256, 2, 24), "float32"), locations, np.float32([0.1]))
    np.testing.assert_allclose(found[0, -1], [[0] * 24, [16_000] * 24], rtol=1e-6)


def test_fewer_queries_than_terms_on_one_pixel():
    """All the points of one level may meet, so few queries do not rule a crowd out."""
    locations = np.full((1, 15_000, 1, 9, 2), 0.75, "float32")

    def op(value, locations):
        weights = locations[..., 0] * 0 + 1
        return rc.deformable_attention(value, [(1, 1), (2, 2)], locations, weights, num_points=(1, 8))

    found = rc.jit(gradient_of(op))(np.zeros((1, 5, 1, 2), "float32"), locations, np.float32([0.1]))
    np.testing.assert_allclose(found[0, -1], [[12_000] * 2], rtol=1e-6)


def test_fewer_points_than_terms_on_one_pixel():
    """A border folds all sixteen taps of a far point onto the corner. The points come as one column."""
    grid, x = np.full((1, 15_000, 1, 2), 2.3, "float32"), np.zeros((1, 1, 9, 9), "float32")
    op = partial(rc.grid_sample, mode="bicubic", padding_mode="border")
    corner = rc.jit(gradient_of(op))(x, grid, np.float32([0.1]))[0, 0, -1, -1]
    assert corner == pytest.approx(1_500, rel=2e-6)


def crowd_unevenly(places, corner):
    """Move all of `places` to a corner, but for one in each run of 128, which a sample might take for all."""
    run = np.arange(len(places) // 128)
    crowded = np.ones(len(places), bool)
    crowded[run * 128 + ((run * 0x9E3779B9 >> 25) & 127)] = False
    places[:] = np.where(crowded[:, None], corner, places / 2)
    return crowded.sum()


def test_no_point_escapes_the_count(rng):
    grid = rng.random((2, 1000, 1024, 2), "float32")
    terms = crowd_unevenly(grid[0].reshape(-1, 2), 1)
    x, slope = np.zeros((2, 1, 200, 300), "float32"), np.float32([0.1])
    corner = rc.jit(gradient_of(partial(rc.grid_sample, align_corners=True)))(x, grid, slope)[0, 0, -1, -1]
    assert corner == pytest.approx(terms * float(slope[0]), rel=1e-6)


@pytest.mark.parametrize("points", [1, 4])
def test_no_query_escapes_the_count(rng, points):
    places = rng.random((400_000, 2), "float32")
    terms = crowd_unevenly(places, 127.5 / 128)
    locations = rng.random((1, len(places), 2, 1, points, 2), "float32") / 2
    locations[0, :, 1, 0, -1] = places
    value, slope = np.zeros((1, 128 * 128, 2, 2), "float32"), np.float32([0.1])

    def attend(value, locations):
        return rc.deformable_attention(value, [(128, 128)], locations, locations[..., 0] * 0 + 1)

    corner = rc.jit(gradient_of(attend))(value, locations, slope)[0, -1, 1]
    assert corner == pytest.approx([terms * float(slope[0])] * 2, rel=1e-6)
