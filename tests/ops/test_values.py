"""Box ops on inputs small or plain enough to work the answer out on paper."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roicomp as rc
from roicomp.runtime.arrays import numpy_dtype
from tests.support import OPS, assert_close, gradient, noise

RAMP = np.arange(1, 21, dtype=np.float32).reshape(1, 1, 4, 5)
"""Pixel (y, x) holds 1 + 5y + x."""


def rows(*boxes):
    return np.array([[0, *box] for box in boxes], np.float32)


def one_bin(name, **options):
    return OPS[name].bind((1, 1), **options)


def test_the_border_repeats_for_one_pixel_and_then_drops_to_zero(run):
    step = 2.0**-20
    xs = [-1 - step, -1, -0.5, 1.25, 4.5, 5, 5 + step]
    points = rows(*[(x + 0.5, 0.5, x + 0.5, 0.5) for x in xs])
    assert_array_equal(run(one_bin("align_fixed"), RAMP, points).ravel(), [0, 1, 1, 2.25, 5, 5, 0])


def test_outside_samples_count_in_the_divisor(run):
    assert run(one_bin("align"), np.ones_like(RAMP), rows((-5, 0, 3, 2))).item() == 0.5


def test_the_largest_box_is_still_finite(run):
    boxes = rows((-(2**22), 0, 2**22, 1), (0, 0, 2**22 + 1, 1))
    assert_allclose(run(one_bin("align"), np.ones_like(RAMP), boxes).ravel(), [6 / 2**23, np.nan], rtol=0.2)


def test_a_tap_of_zero_weight_is_in_the_footprint(run):
    x = RAMP.copy()
    x[0, 0, 1, 2] = np.nan
    points = rows((1.5, 1.5, 1.5, 1.5), (3.5, 1.5, 3.5, 1.5))
    assert_array_equal(run(one_bin("align_fixed"), x, points).ravel(), [np.nan, 9])


def test_unaligned_boxes_grow_to_one_pixel_from_their_start(run):
    assert_array_equal(run(one_bin("align"), RAMP, rows((2, 1, 2, 1), (2, 1, 0, 0), (2, 1, 3, 2))), 11)


def test_an_inverted_box_mirrors_with_a_fixed_ratio(run):
    y = run(OPS["align_fixed"].bind(), RAMP, rows((1, 1, 4, 3), (4, 1, 1, 3)))
    assert_array_equal(y[1], y[0, :, :, ::-1])


@pytest.mark.parametrize("name", ["max", "ps_align", "precise"])
def test_a_box_with_no_samples_or_area_gives_zero(run, name):
    assert_array_equal(run(one_bin(name), -RAMP, rows((2, 1, 2, 3), (3, 1, 1, 3), (3, 3, 1, 1))), 0)


def test_max_compares_samples_and_corner_max_compares_taps(run):
    ones = np.ones_like(RAMP)
    assert run(one_bin("max"), ones, rows((1, 1, 3, 3))).item() == 1
    assert run(one_bin("corner_max"), ones, rows((1, 1, 3, 3))).item() == 0.25
    assert run(one_bin("max"), -RAMP, rows((1, 1, 3, 3))).item() == -7


@pytest.mark.parametrize(
    ("name", "box", "winner"),
    [("max", (1, 1, 4, 3), (1, 1)), ("corner_max", (1, 0, 3, 2), (0, 1)), ("pool", (1, 1, 4, 3), (1, 1))],
)
def test_the_first_maximum_wins_a_tie(run, name, box, winner):
    dx = gradient(run, one_bin(name), (np.ones_like(RAMP), rows(box)), np.ones((1, 1, 1, 1), np.float32))
    assert np.argwhere(dx[0, 0]).tolist() == [list(winner)]


def test_an_outside_sample_enters_a_maximum_as_zero_in_its_place(run):
    boxes, cotangent = rows((-4, 0, 2, 1), (3, 0, 9, 1)), np.ones((2, 1, 1, 1), np.float32)
    assert_array_equal(run(one_bin("max"), -RAMP, boxes), 0)
    assert_array_equal(gradient(run, one_bin("max"), (-RAMP, boxes), cotangent), 0)
    dx = gradient(run, one_bin("max"), (0 * RAMP, boxes), cotangent)
    assert np.argwhere(dx[0, 0]).tolist() == [[0, 3]]  # only the second box starts on the map


def pool_with_argmax(run, x, boxes):
    y, argmax = run(one_bin("pool", return_argmax=True, padded=True), x, boxes)
    assert argmax.dtype == np.int32
    return y.ravel(), argmax.ravel().tolist()


def test_argmax_of_ordinary_empty_bad_and_padded_boxes(run):
    boxes = rows((0, 0, 2, 1), (7, 0, 9, 1), (np.nan, 0, 2, 1), (0, 0, 2, 1), (3, 2, 0, 0))
    boxes[3, 0] = -1
    y, argmax = pool_with_argmax(run, RAMP, boxes)
    assert_array_equal(y, [8, 0, np.nan, 0, 14])
    assert argmax == [7, -1, -1, -1, 13]


def test_argmax_of_nan_and_of_minus_infinity(run):
    x = np.full_like(RAMP, -np.inf)
    x[0, 0, 3] = [9, np.nan, np.inf, np.nan, 9]
    y, argmax = pool_with_argmax(run, x, rows((1, 1, 3, 2), (0, 0, 4, 3)))
    assert_array_equal(y, [-np.inf, np.nan])
    assert argmax == [6, 16]


def test_pool_rounds_halves_away_from_zero(run):
    below_half = np.nextafter(np.float32(0.5), 0)
    _, argmax = pool_with_argmax(run, RAMP, rows(*[(x, 0, x, 0) for x in (0.5, 2.5, below_half, -0.5)]))
    assert argmax == [1, 3, 0, -1]


def test_pool_uses_float_bin_edges(run):
    """In float32, 7 * (57 / 7) is above 57, so the last bin reads one pixel beyond the box."""
    x = np.arange(60, dtype=np.float32).reshape(1, 1, 1, 60)
    assert run(OPS["pool"].bind((1, 7)), x, rows((0, 0, 56, 0)))[0, 0, 0, -1] == 57


def test_ps_pool_never_reads_the_last_row_or_column(run):
    assert run(one_bin("ps_pool"), RAMP, rows((0, 0, 5, 4))).item() == pytest.approx(RAMP[..., :3, :4].mean())


def test_precise_pool_integrates_a_map_padded_with_zeros(run):
    y = run(one_bin("precise"), RAMP, rows((0.5, 1, 3, 2.5), (-1, 0, 0, 2), (-3, -3, 7, 7)))
    assert_allclose(y.ravel(), [1 + 5 * 1.75 + 1.75, 3, RAMP.sum() / 100], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_precise_pool_of_boxes_far_thinner_than_a_pixel(run, dtype):
    """The map is 5 + |x - 300|, and so is a bin's value at its middle, unless it holds the kink."""
    x = np.broadcast_to(5 + np.abs(np.arange(400) - 300), (1, 1, 4, 400)).astype(dtype)
    step = np.spacing(np.dtype(dtype).type(300))
    spans = [(310.25, 310.25 + n * step) for n in (1, 7, 100, 10**4)] + [
        (0, 1e-30),
        (300 - step, 300 + 3 * step),
    ]
    boxes = np.array([[0, start, 1, end, 2.5] for start, end in spans], dtype)
    f, middles = OPS["precise"].bind((1, 3)), np.linspace(*boxes[:, 1::2].T.astype(float), 7)[1::2].T
    y = run(f, x, boxes)
    assert_allclose(y[:-1, 0, 0], 5 + np.abs(middles[:-1] - 300), rtol=1e-6)
    # The last box's mean is (a^2 + b^2) / 2(a + b), with a pixels before the kink and b = 3a after it.
    expected = [[0.5, 0.5]] * 4 + [[-0.5, -0.5], [1 / 16, 7 / 16]]
    slopes = gradient(run, f, (x, boxes), np.full_like(y, 1 / 3), 1)
    assert_allclose(slopes[:, 1::2], expected, atol=1e-4)


def test_crop_keeps_its_last_sample_on_the_map(run, rng):
    start = rng.uniform(0, 0.9, (300, 2))
    boxes = np.c_[np.zeros(300), start, np.ones((300, 2))].astype(np.float32)
    assert_allclose(run(OPS["crop"].bind((7, 7)), np.ones((1, 1, 38, 50), np.float32), boxes), 1, rtol=1e-6)


def test_a_quarter_turn_rotates_the_crop(run, rng):
    x = noise(rng, (1, 1, 12, 12))
    boxes = rows((6.2, 5.7, 5, 5, 0), (6.2, 5.7, 5, 5, np.pi / 2))
    for clockwise in (False, True):
        y = run(OPS["rotated"].bind((3, 3), clockwise=clockwise), x, boxes)[:, 0]
        assert_allclose(y[1], np.rot90(y[0], 1 if clockwise else -1), atol=1e-5)


def test_unaligned_rotated_boxes_grow_about_their_centre(run):
    f = one_bin("rotated", aligned=False, sampling_ratio=2)
    assert_allclose(run(f, RAMP**2, rows((2, 1, 0, -3, 0), (2, 1, 1, 1, 0))), 64 + (1 + 25) / 4)


def constant_levels(run, boxes, *levels):
    """Pools from a pyramid in which level k holds k + 1 everywhere."""

    def f(boxes, *rest):
        chosen = rest[4] if levels else None
        scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
        return rc.multiscale_roi_align(list(rest[:4]), boxes, 1, scales, 2, levels=chosen, padded=True)

    maps = [np.full((1, 1, 256 >> k, 256 >> k), k + 1, np.float32) for k in range(4)]
    return run(f, boxes, *maps, *levels).ravel()


def test_a_box_goes_to_the_level_of_its_size(run):
    boxes = rows(*[(0, 0, side, side) for side in (448, 0, 111.9, 112, 223.9, 224, 1000)])
    assert_allclose(constant_levels(run, boxes), [4, 1, 1, 2, 2, 3, 4], rtol=1e-6)


def test_a_box_of_negative_area_has_no_level(run):
    assert_allclose(constant_levels(run, rows((300, 0, 0, 300), (300, 300, 0, 0))), [0, 3], rtol=1e-6)


def test_given_levels_are_used_and_checked(run):
    boxes = rows(*[(0, 0, 50, 50)] * 3)
    with pytest.raises(rc.ArgumentError, match=r"row 1\b"):
        constant_levels(run, boxes, np.array([3, 4, 0]))
    boxes[1, 0] = -1
    assert_allclose(constant_levels(run, boxes, np.array([3, 4, 0])), [4, 0, 1], rtol=1e-6)


def test_minus_one_is_a_bad_batch_index_without_padded(run):
    with pytest.raises(rc.ArgumentError, match=r"row 0\b"):
        run(one_bin("align"), RAMP, np.array([[-1, 0, 0, 1, 1]], np.float32))


@pytest.mark.parametrize("name", ["align", "rotated", "precise", "ps_pool"])
def test_a_million_terms_lose_no_accuracy(run, name):
    x = np.full((1, 1, 1026, 1026), 0.1, np.float32)
    boxes = OPS[name].boxes([0, 1, 1, 1024, 1024], x.shape, angle=0)
    assert run(one_bin(name), x, boxes).item() == pytest.approx(0.1, rel=2e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1, 2**20), (1, 5, 2**20, 1)])
def test_a_million_terms_in_one_line_lose_no_accuracy(run, shape):
    x, boxes = np.full(shape, 0.1, np.float32), rows((0, 0, shape[3], shape[2]))
    assert run(one_bin("align"), x, boxes) == pytest.approx(0.1, rel=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 5])
def test_two_million_bins_on_one_pixel_lose_no_accuracy(channels):
    cotangent = np.broadcast_to(np.float32(0.1), (10_000, channels, 14, 14))
    dx = rc.roi_align_backward(cotangent, [[0, 0, 0, 1, 1]] * 10_000, (1, channels, 1, 1))
    assert dx == pytest.approx(196_000, rel=1e-6)
    total = rc.grad(lambda x, boxes: (rc.roi_align(x, boxes, 14) * 0.1).sum())
    assert total(dx, np.tile(rows((0, 0, 1, 1)), (10_000, 1))) == pytest.approx(196_000, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_maps_are_summed_in_float32(run, dtype):
    x = np.ones((1, 1, 100, 100), numpy_dtype(dtype))
    boxes = rows(*[(0, 0, 100, 100)] * 3000)
    assert_close(run(one_bin("align"), x, boxes[:1]), x[..., :1, :1])
    boxes[:, 1:] = 0.5, 0.5, 1.5, 1.5
    dx = gradient(run, one_bin("align"), (x, boxes), np.ones((3000, 1, 1, 1), x.dtype))
    assert dx[0, 0, 1, 1] == x.dtype.type(3000)


def test_boxes_never_pass_through_16_bits(run):
    x = (np.arange(3000) % 2).astype(np.float16).reshape(1, 1, 1, -1)
    assert run(one_bin("align"), x, rows((2500.75, 0, 2501.75, 1))).item() == 0.75


def test_boxes_may_be_integers(run):
    assert run(one_bin("align"), RAMP, np.array([[0, 1, 0, 3, 2]])).item() == 8
