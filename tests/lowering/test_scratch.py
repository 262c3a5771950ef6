"""Scratch is at most one float32 copy of the maps, plus the boxes' taps, plus 4 MiB for each thread."""

import numpy as np
import pytest

import roicomp as rc
from tests.support import assert_close

BINS, SIDE, BOXES = 7, 2048, 20_000
TAPS = BOXES * 2 * BINS * 6 * 8
"""Boxes of up to four pixels a bin: on two axes, a bin has six taps of eight bytes."""


def gradient_of(op):
    def gradient(x, boxes):
        y, pull = rc.vjp(lambda x: op(x, boxes), x)
        return y, pull(y)[0]

    return gradient


def align(x, boxes):
    return rc.roi_align(x, boxes, BINS)


def largest(x, boxes):
    return rc.roi_align(x, boxes, BINS, 1, 2, mode="max")


def pool(x, boxes):
    return rc.roi_pool(x, boxes, BINS)


def scattered(rng, count, side, longest):
    start = rng.uniform(-2, side - 2, (count, 2))
    return np.c_[np.zeros(count), start, start + rng.uniform(1, longest, (count, 2))].astype("float32")


CASES = {
    "padded channels": (align, 3, "float32", "dense"),
    "a shared copy": (align, 12, "float16", "single"),
    "parts of an image": (align, 32, "float32", "dense"),
    "padded gradient": (gradient_of(align), 9, "float32", "dense"),
    "windows": (gradient_of(align), 32, "float16", "sparse"),
    "two tiles": (gradient_of(largest), 16, "float32", "dense"),
    "a tile of features": (gradient_of(largest), 3, "float32", "dense"),
    "pool": (pool, 5, "float32", "sparse"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("f", "channels", "dtype", "variant"), CASES.values(), ids=CASES)
def test_a_kernel_for_any_sizes_keeps_to_the_bound(f, channels, dtype, variant, threads):
    text = rc.jit(f).lower(rc.Spec((None, channels, None, None), dtype), rc.Spec((None, 5))).as_text("roi")
    kernel = rc.parse(text, variant=variant).compile()
    # Never touched, so these take no memory.
    x, boxes = np.empty((1, channels, SIDE, SIDE), dtype), np.empty((BOXES, 5), "float32")
    for count in (1, 8):
        threads(count)
        assert kernel.workspace_size(x, boxes) <= 4 * x.size + TAPS + count * 2**22


@pytest.mark.slow
@pytest.mark.parametrize("f", [gradient_of(align), pool], ids=["align", "pool"])
def test_boxes_that_overflow_their_rows_give_the_same_result(f, rng):
    """Alone, a large box has room for its lists. Among many rows of no box, it must list them again."""
    x, boxes = rng.random((1, 8, 90, 110), "float32"), scattered(rng, 12, 60, 90)
    many = np.r_[boxes, np.tile(np.float32([0, 500, 500, 501, 501]), (20_000, 1))]
    kernel = rc.jit(f).lower(x, many).compile()
    for run in (kernel, rc.jit(f, schedule=rc.Schedule())):
        alone, among = (y if isinstance(y, tuple) else (y,) for y in (run(x, boxes), run(x, many)))
        for a, b in zip(alone, among):
            np.testing.assert_array_equal(a, b[: len(a)])
    expected = rc.interpret(f)(x, boxes)
    assert_close(among[0][:12], expected[0] if isinstance(expected, tuple) else expected)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["dense", "large"])
def test_a_large_tile_goes_unpadded_and_fewer_threads_share_it(variant, rng, threads):
    x, f = rng.random((1, 5, 600, 700), "float32"), gradient_of(align)
    boxes = np.r_[scattered(rng, 30, 600, 20), np.float32([[0, 0, 0, 700, 600]])]
    kernel = rc.parse(rc.jit(f).lower(x, boxes).as_text("roi"), variant=variant).compile()
    results = []
    for count in (1, 4):
        threads(count)
        results.append(kernel(x, boxes))
    for one, several, expected in zip(*results, rc.interpret(f)(x, boxes)):
        np.testing.assert_array_equal(one, several)
        assert_close(one, expected)


def test_a_channels_last_softmax_keeps_one_copy(threads):
    kernel = (
        rc.jit(rc.spatial_softmax).lower(rc.Spec((None, 4, None, None), "float32", "channels_last")).compile()
    )
    x = np.empty((2, SIDE, SIDE, 4), "float32").transpose(0, 3, 1, 2)
    threads(8)
    assert kernel.workspace_size(x) <= x.nbytes + 8 * 2**22


@pytest.mark.parametrize(
    ("shape", "variant"), [((3, 720, 1280), "dense"), ((3, 1080, 1920), "large"), ((4, 1080, 1920), "dense")]
)
def test_only_a_tile_that_padding_would_swell_changes_a_gradients_variant(shape, variant):
    x, boxes = np.empty((1, *shape), "float32"), np.empty((BOXES, 5), "float32")
    assert rc.jit(gradient_of(align)).lower(x, boxes, schedule=rc.Schedule()).variant == variant


def test_a_tall_narrow_map_needs_no_grid_of_its_size(rng, threads):
    x = rng.standard_normal((1, 1, 40_000, 100), "float32")
    kernel = rc.jit(rc.spatial_soft_argmax).lower(x).compile()
    threads(1)
    assert kernel.workspace_size(x) <= 2**22
    assert_close(kernel(x), rc.interpret(rc.spatial_soft_argmax)(x), scale=1)
