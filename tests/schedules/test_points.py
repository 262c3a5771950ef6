"""grid_sample's recipes against the interpreter: one kernel each, on maps and grids of awkward sizes."""

from functools import partial

import numpy as np
import pytest

import roicomp as rc
from tests.fuzzing.guards import Guards
from tests.support import assert_close, in_layout, noise

SIZES = [
    (2, 9, 37, 13, 23),
    (1, 1, 1, 3, 5),
    (3, 6, 1, 1, 17),
    (2, 5, 2, 150, 1),
    (1, 4, 3, 0, 4),
    (2, 40, 50, 2, 3),
]
"""Images, the map's height and width, and the grid's."""

CASES = [
    (1, "float32", "contiguous", "dense", "bilinear", "zeros", False),
    (3, "float32", "channels_last", "dense", "bilinear", "border", True),
    (1, "bfloat16", "contiguous", "dense", "bicubic", "reflection", False),
    (4, "float64", "strided", "dense", "nearest", "zeros", True),
    (19, "float16", "contiguous", "dense", "bilinear", "reflection", True),
    (11, "float32", "contiguous", "sparse", "bilinear", "zeros", False),
    (70, "float32", "channels_last", "dense", "bilinear", "zeros", False),
]


def arguments(rng, channels, dtype, layout, images, height, width, rows, columns):
    """A third of the points lie off the map, and a few are not finite or are huge."""
    grid = rng.uniform(-1.3, 1.3, (images, rows, columns, 2)).astype(
        "float64" if dtype == "float64" else "float32"
    )
    wild = rng.random(grid.shape) < 0.02
    grid[wild] = rng.choice([np.nan, np.inf, -np.inf, 1e30, -3e9], wild.sum())
    x = in_layout(noise(rng, (images, channels, height, width), dtype), layout)
    return x, grid, noise(rng, (images, channels, rows, columns), dtype)


def with_gradients(f):
    def both(x, grid, cotangent):
        y, pull = rc.vjp(f, x, grid)
        return y, *pull(cotangent)

    return both


def kernel_for(f, values, variant):
    """For any sizes."""
    return rc.Lowered(rc.jit(f).lower(*values, schedule=rc.Schedule()).source, variant=variant).compile()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_results_and_gradients(case, rng, monkeypatch):
    channels, dtype, layout, variant, mode, padding, aligned = case
    f = with_gradients(partial(rc.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned))
    kernel = kernel_for(f, arguments(rng, channels, dtype, layout, *SIZES[0]), variant)
    guards = Guards(rng)
    guards.install(monkeypatch)
    for sizes in SIZES:
        x, *rest = arguments(rng, channels, dtype, layout, *sizes)
        for actual, expected in zip(kernel(guards.copy(x, layout), *rest), rc.interpret(f)(x, *rest)):
            assert_close(actual, expected, slack=4, scale=1)


def test_a_grid_that_is_a_view_of_a_flow_field(rng):
    x, flow = noise(rng, (2, 3, 9, 11)), rng.uniform(-1.1, 1.1, (2, 2, 7, 19)).astype("float32")
    values = x, flow.transpose(0, 2, 3, 1), noise(rng, (2, 3, 7, 19))
    f = with_gradients(rc.grid_sample)
    for actual, expected in zip(rc.jit(f)(*values), rc.interpret(f)(*values)):
        assert_close(actual, expected, slack=4)


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: rc.relu(y - np.arange(6, dtype="float32").reshape(6, 1, 1)).transpose(2, 0, 3, 1),
        lambda y: y * np.arange(5, dtype="float32").reshape(5, 1),
        lambda y: y.mean(axis=(2, 3)),
        lambda y: y.max(axis=3),
        lambda y: y[:, 2] + 1,
    ],
    ids=["transposed", "by row", "mean", "max", "one channel"],
)
def test_fused_readers(tail, rng):
    values = noise(rng, (2, 6, 9, 11)), rng.uniform(-1.1, 1.1, (2, 5, 21, 2)).astype("float32")

    def f(x, grid):
        return tail(rc.grid_sample(x, grid))

    assert_close(rc.jit(f)(*values), rc.interpret(f)(*values), slack=4)


@pytest.mark.parametrize(("channels", "layout"), [(3, "contiguous"), (9, "channels_last")])
def test_threads_share_one_images_gradient_and_change_no_bit(channels, layout, rng, threads):
    x, scattered, cotangent = arguments(rng, channels, "float32", layout, 1, 23, 9, 40, 30)
    smooth = np.sort(scattered.reshape(1, -1, 2), axis=1).reshape(scattered.shape)
    cotangent[0, 0, 7, 7] = np.inf
    f = rc.jit(lambda x, grid, cotangent: rc.vjp(rc.grid_sample, x, grid, argnums=0)[1](cotangent)[0])
    assert "threads share r*c_o*band" in f.lower(x, smooth, cotangent).loop_nest()
    for grid in (scattered, smooth):
        results = set()
        for count in (1, 2, 5, 30):
            threads(count)
            results.add(f(x, grid, cotangent).tobytes())
        assert len(results) == 1


@pytest.mark.parametrize(
    ("channels", "layout", "size", "ratio"),
    [(3, "channels_last", (2, 19), 2), (2, "contiguous", (9, 2), 0), (3, "contiguous", (3, 37), 1)],
)
def test_deformed_bins_of_few_channels(rng, monkeypatch, channels, layout, size, ratio):
    x, offset = noise(rng, (2, channels, 11, 14)), noise(rng, (4, 2, *size))
    offset[0, 0, 1, 1], offset[1, 1, 0, 1] = np.nan, 1e30
    boxes = np.float32([[0, 1, 2, 9, 10], [1, -6, -5, 40, 30], [1, 3, 3, 3, 3], [0, 0, np.nan, 5, 5]])
    f = partial(rc.deform_roi_pool, output_size=size, sampling_ratio=ratio)
    guards = Guards(rng)
    guards.install(monkeypatch)
    assert_close(f(guards.copy(x, layout), boxes, offset), rc.interpret(f)(x, boxes, offset))


@pytest.mark.parametrize(("channels", "layout"), [(1, "contiguous"), (3, "channels_last")])
def test_long_rows_of_rotated_bins(rng, monkeypatch, channels, layout):
    """Each of a bin's samples is read on its own, whether the next lies on the same pixel or far away."""
    x = noise(rng, (2, channels, 40, 150))
    boxes = np.float32([[0, 70, 20, 9, 4, 0.3], [1, 80, 15, 400, 30, -0.1], [1, 0, 0, np.nan, 5, 1]])
    f = partial(rc.roi_align_rotated, output_size=(3, 35), sampling_ratio=2)
    guards = Guards(rng)
    guards.install(monkeypatch)
    assert_close(f(guards.copy(x, layout), boxes), rc.interpret(f)(x, boxes))
