"""Gradients that use what their forward saved equal those that work everything out again."""

import numpy as np
import pytest

import roicomp as rc
from roicomp.runtime import launch_cache
from roicomp.trace import execution
from tests.support import (
    SPATIAL_OPS,
    WINNERS_GRADIENT,
    assert_close,
    gradient,
    in_layout,
    interpreted,
    noise,
    random_corners,
    random_map,
)


@pytest.fixture
def graphs(monkeypatch):
    """The ops of each graph that gets a kernel."""
    seen, kernel_for = [], execution.kernel_for

    def record(graph, *rest):
        seen.append({node.op for node in graph.nodes})
        return kernel_for(graph, *rest)

    launch_cache._launches.clear()
    monkeypatch.setattr(execution, "kernel_for", record)
    return seen


def assert_pull_matches_interpreter(rng, graphs, f, arrays, argnum=0):
    y, pull = rc.vjp(f, *arrays, argnums=argnum)
    assert_close(y, interpreted(f, *arrays))
    cotangent = noise(rng, y.shape, y.dtype.name)
    y[...] = 7  # the result is the caller's to change
    (found,) = pull(cotangent)
    assert "save" in graphs[0] and "restore" in graphs[1]
    expected = gradient(interpreted, f, arrays, cotangent, argnum)
    assert_close(found, expected, *(() if found.ndim == 4 else (10, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("channels", "size", "dtype", "layout", "variant"),
    [
        (3, (5, 7), "float16", "channels_last", "sparse"),
        (19, 2, "float64", "strided", "sparse"),
        (2, 3, "bfloat16", "contiguous", "crowded"),
        (19, (5, 7), "float32", "contiguous", "dense"),
        (19, (1, 2), "float32", "channels_last", "dense"),
    ],
)
def test_winners(rng, graphs, monkeypatch, channels, size, dtype, layout, variant):
    """A sparse gradient goes straight to each winner. A dense one visits a bin's pixels, if they are few."""
    monkeypatch.setattr(execution, "variant_for", lambda *_: variant)
    x = in_layout(random_map(rng, (2, channels, 19, 27), dtype), layout)
    boxes = np.r_[random_corners(rng, 11, x.shape), [[0, np.nan, 0, 1, 1], [-1, 0, 0, 3, 3]]].astype(
        "float32"
    )

    def f(x, boxes):
        return rc.relu(rc.roi_pool(x, boxes, size, padded=True)[:-2])

    assert_pull_matches_interpreter(rng, graphs, f, (x, boxes))


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "layout", "argnum"),
    [
        ("softmax", (2, 3, 5, 9), "float32", "contiguous", 0),
        ("softmax", (2, 11, 5, 9), "float16", "channels_last", 0),
        ("softmax", (2, 3, 2, 3), "float64", "strided", 1),
        ("soft_argmax", (2, 3, 5, 9), "bfloat16", "channels_last", 0),
        ("soft_argmax", (1, 2, 171, 193), "float32", "contiguous", 0),
        ("joint_yx_pixels", (2, 11, 5, 9), "float32", "channels_last", 0),
        ("joint_yx_pixels", (2, 3, 5, 9), "float64", "contiguous", 1),
    ],
)
def test_softmaxes(rng, graphs, op, shape, dtype, layout, argnum):
    x, temperature = in_layout(noise(rng, shape, dtype), layout), rng.uniform(0.5, 2, shape[1])
    x[0, 0, 0, 0] = -np.inf
    assert_pull_matches_interpreter(rng, graphs, SPATIAL_OPS[op], (x, temperature), argnum)


def test_an_op_that_no_gradient_passes_through_saves_nothing(rng, graphs):
    x = noise(rng, (1, 2, 5, 9))
    rc.vjp(lambda x, y: rc.spatial_softmax(x) * y, x, x, argnums=1)
    assert "save" not in graphs[0]


def test_autograd_saves_a_softmax_without_a_copy_and_notices_a_change_to_it(rng):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(noise(rng, (1, 2, 5, 9))).requires_grad_()
    y = rc.spatial_softmax(x)
    assert y.grad_fn.saved_tensors[-1].data_ptr() == y.data_ptr()
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_winners_off_the_map_add_nothing():
    x, g = np.zeros((1, 1, 2, 2), "float32"), np.float32([[[[1, 2, 3, 4]]]])
    winners = np.int32([[[[-(2**31), 3, 4, 2**31 - 1]]]])
    dx = rc.parse(WINNERS_GRADIENT).compile()(
        x, np.zeros((1, 4), "float32"), np.int32([0]), np.float32(1), g, winners
    )
    assert dx.ravel().tolist() == [0, 0, 0, 2]


def test_winners_outside_a_large_bin_add_nothing():
    text = WINNERS_GRADIENT.replace("1x1x2x2", "1x1x8x32")
    x, g = np.zeros((1, 1, 8, 32), "float32"), np.float32([[[[1, 2, 3, 4]]]])
    winners = np.int32([[[[-(2**31), 32 + 9, 0, 2**31 - 1]]]])
    kernel = rc.parse(text, schedule=rc.Schedule()).compile()
    dx = kernel(x, np.float32([[0, 0, 31, 7]]), np.int32([0]), np.float32(1), g, winners)
    assert dx[0, 0, 1, 9] == dx.sum() == 2


@pytest.mark.parametrize("side", [2, 600], ids=["wide sums", "census"])
def test_a_crowd_of_winners_is_summed_accurately(rng, side):
    x, count = random_map(rng, (1, 1, side, side)), 200_000
    _, pull = rc.vjp(lambda x: rc.roi_pool(x, np.zeros((count, 5), "float32"), 1), x)
    assert pull(np.full((count, 1, 1, 1), 0.1, "float32"))[0].max() == pytest.approx(0.1 * count, rel=1e-6)


def test_only_a_saved_winner_can_be_added_to():
    with pytest.raises(rc.ScheduleError, match="no gradient here has a saved argmax"):
        rc.jit(rc.relu, schedule=rc.Schedule().add_at_argmax())(np.ones(2))


@pytest.mark.parametrize("op", ["softmax", "soft_argmax"])
def test_a_saturated_softmax_has_a_gradient_of_exactly_zero(rng, op):
    y, pull = rc.vjp(SPATIAL_OPS[op], noise(rng, (2, 3, 5, 9)), 1e-7, argnums=0)
    assert not pull(noise(rng, y.shape))[0].any()


def test_autograd_lets_the_map_of_a_roi_pool_change(rng):
    torch = pytest.importorskip("torch")
    x, boxes = random_map(rng, (1, 2, 5, 9)), np.float32([[0, 1, 0, 7, 4]])
    leaf = torch.from_numpy(x).requires_grad_()
    features = leaf.clone()
    y = rc.roi_pool(features, boxes, 2)
    features.zero_()
    y.sum().backward()
    expected = gradient(interpreted, lambda x: rc.roi_pool(x, boxes, 2), (x,), np.ones(y.shape, "float32"))
    assert_close(leaf.grad.numpy(), expected)


def test_a_gradient_that_used_saved_values_has_gradients_of_its_own(rng):
    torch = pytest.importorskip("torch")
    x, w = (torch.from_numpy(noise(rng, (1, 2, 5, 9))).requires_grad_() for _ in range(2))
    y = rc.jit(lambda x, w: rc.spatial_softmax(x) * w * w)(x, w)
    dx, dw = torch.autograd.grad(y.sum(), (x, w), create_graph=True)
    with pytest.raises(rc.GradientError, match="second derivative"):
        dx.sum().backward(retain_graph=True)
    (second,) = torch.autograd.grad(dw.sum(), w)
    assert_close(second.numpy(), 2 * rc.spatial_softmax(x.detach().numpy()))


def test_a_gpu_says_what_to_do_about_saved_winners():
    with pytest.raises(rc.Error, match="Leave out add_at_argmax"):
        rc.parse(
            WINNERS_GRADIENT, target="cuda:sm_90", schedule=rc.Schedule().add_at_argmax().default()
        ).as_text("loops")
