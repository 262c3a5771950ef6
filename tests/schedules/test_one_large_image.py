"""One large image of few channels is packed once, and all threads gather from that copy."""

import numpy as np
import pytest

import roicomp as rc
from tests.support import BOX_OPS, OPS, SIZE, assert_close, interpreted, noise, random_corners, random_map

WIDE = [
    pytest.param(op.name, 9, "float32", marks=pytest.mark.slow) for op in BOX_OPS if not op.position_sensitive
]


@pytest.mark.parametrize("channels_last", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "channels", "dtype"), [("align", 12, "float16"), ("pool", 16, "float32"), *WIDE]
)
def test_any_number_of_threads_matches_the_interpreter(rng, threads, name, channels, dtype, channels_last):
    op, shape = OPS[name], (2, channels, 19, 37)
    f = op.bind(channels_last=channels_last)
    x, boxes = random_map(rng, shape).astype(dtype), op.boxes(random_corners(rng, 70, shape), shape)
    text = rc.jit(f).lower(x, boxes, schedule=rc.Schedule()).as_text("roi")
    lowered = rc.parse(text, variant="single")
    assert "roi-pack-shared" in str(lowered.schedule)
    kernel, results = lowered.compile(), []
    for count in (1, 3):
        threads(count)
        results.append(kernel(x, boxes))
    np.testing.assert_array_equal(*results)
    assert_close(results[0], interpreted(f, x, boxes))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["max", "corner_max", "pool"])
@pytest.mark.parametrize(("channels", "variant"), [(1, "dense"), (3, "single"), (5, "sparse")])
def test_threads_share_the_rows_of_a_maximums_gradient(rng, threads, name, channels, variant):
    op, shape = OPS[name], (1, channels, 41, 23)

    def gradient(x, boxes, cotangent):
        return rc.vjp(op.bind(), x, boxes, argnums=0)[1](cotangent)[0]

    x, boxes = random_map(rng, shape), op.boxes(random_corners(rng, 30, shape), shape)
    arguments = x, boxes, noise(rng, (30, channels, *SIZE))
    text = rc.jit(gradient).lower(*arguments, schedule=rc.Schedule()).as_text("roi")
    lowered = rc.parse(text, variant=variant)
    assert "roi-own-rows" in str(lowered.schedule)
    kernel, results = lowered.compile(), []
    for count in (1, 5):
        threads(count)
        results.append(kernel(*arguments))
    np.testing.assert_array_equal(*results)
    assert_close(results[0], interpreted(gradient, *arguments))


def test_a_search_takes_three_channels_of_four_in_place(rng):
    def gradient(x, boxes):
        return rc.grad(lambda x: rc.roi_pool(x, boxes, 2).sum())(x)

    x = random_map(rng, (1, 21, 23, 4)).transpose(0, 3, 1, 2)[:, :3]
    boxes = random_corners(rng, 9, x.shape).astype("float32")
    text = rc.jit(gradient).lower(x, boxes, schedule=rc.Schedule()).as_text("roi")
    assert_close(rc.parse(text, variant="single").compile()(x, boxes), interpreted(gradient, x, boxes))


def test_scratch_does_not_grow_by_an_image_for_each_thread(threads):
    x, boxes = np.empty((1, 16, 600, 800), "float32"), np.empty((2000, 5), "float32")
    lowered = rc.jit(lambda x, boxes: rc.roi_align(x, boxes, 7)).lower(x, boxes)
    assert lowered.variant == "single"
    threads(8)
    assert lowered.compile().workspace_size(x, boxes) < x.nbytes + 2**22
