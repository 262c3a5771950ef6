"""What `fuse` joins and what it leaves apart, and how the buffers that remain share the workspace."""

import re

import pytest

import roicomp as rc
from tests.support import SIZE, assert_close, noise, random_corners

PLAIN, FUSED = rc.Schedule(), rc.Schedule().fuse()
SHAPE = (2, 5, 7, 13)
BINS = "x5x2x3x"
"""In the type of a [K, C, P, Q] buffer."""


@pytest.fixture
def arrays(rng):
    return noise(rng, SHAPE), random_corners(rng, 11, SHAPE).astype("float32")


def checked(f, arrays, schedule=FUSED):
    lowered = rc.jit(f).lower(*arrays, schedule=schedule)
    assert_close(lowered.compile()(*arrays), rc.interpret(f)(*arrays))
    return lowered


def allocations(lowered, part):
    return sum(part in type for type in re.findall(r"simd\.alloc .* : (.*)", lowered.as_text("loops")))


def test_elementwise_ops_and_casts_go_into_the_gather(arrays, rng):
    gain = noise(rng, (5, 1, 1))

    def f(x, boxes):
        return rc.sigmoid(rc.roi_align(x, boxes, SIZE) * gain + 1).astype("float16")

    assert allocations(rc.jit(f).lower(*arrays, schedule=PLAIN), BINS) == 5
    fused = checked(f, arrays)
    assert allocations(fused, BINS) == allocations(fused, BINS + "f16") == 1


@pytest.mark.parametrize("reduction", ["mean", "max"])
def test_a_reduction_over_bins_never_stores_them(arrays, reduction):
    def f(x, boxes):
        return getattr(rc.relu(rc.roi_align(x, boxes, SIZE)), reduction)(axis=(2, 3))

    assert allocations(rc.jit(f).lower(*arrays, schedule=PLAIN), BINS) == 2
    assert allocations(checked(f, arrays), BINS) == 0


def test_the_default_schedule_needs_less_scratch_than_the_bins(rng):
    x, boxes = noise(rng, (1, 256, 9, 9)), random_corners(rng, 400, (1, 256, 9, 9)).astype("float32")
    head = rc.jit(lambda x, boxes: rc.roi_align(x, boxes, 7).mean(axis=(2, 3)))
    assert head.lower(x, boxes).compile().workspace_size(x, boxes) < 400 * 256 * 7 * 7 * 4 / 8


@pytest.mark.parametrize(("scale", "plans"), [(1.0, 2), (0.5, 4)])
def test_gathers_share_a_plan_only_if_their_taps_are_the_same(arrays, scale, plans):
    def f(x, boxes):
        return rc.roi_align(x, boxes, SIZE) - rc.roi_align(x * x, boxes, SIZE, scale)

    assert checked(f, arrays).as_text("taps").count("= taps.plan") == plans  # one for rows, one for columns


def test_a_gradient_shares_the_plan_of_its_forward(arrays):
    f = rc.grad(lambda x, boxes: (rc.roi_align(x, boxes, SIZE) ** 2).sum())
    assert checked(f, arrays).as_text("taps").count("= taps.plan") == 2


def test_what_would_be_computed_twice_is_stored(arrays):
    def f(x, boxes):
        bins = rc.roi_align(rc.exp(x), boxes, SIZE)
        return bins - bins.mean(axis=(2, 3), keepdims=True)

    lowered = checked(f, arrays)
    assert lowered.as_text("taps").count("taps.gather") == 1
    assert "store exp" in lowered.loop_nest()  # many taps read each pixel


def test_fusing_keeps_the_rounding_of_a_narrow_intermediate(arrays):
    def f(x, boxes):
        return (x.astype("bfloat16").astype("float32") - x) * 256

    assert checked(f, arrays).as_text("taps").count("taps.map") == 1


def test_intermediate_buffers_share_the_workspace(rng):
    def chain(x):
        for _ in range(8):
            x = rc.sigmoid(x)
        return x

    x = noise(rng, (1000, 101))
    unfused = checked(chain, [x], PLAIN)
    assert allocations(unfused, "f32") == 8
    # A step reads one buffer and writes another, so two are alive at a time.
    assert 2 * x.nbytes <= unfused.compile().workspace_size(x) < 2.1 * x.nbytes
    assert checked(chain, [x]).compile().workspace_size(x) < 0.1 * x.nbytes


def test_the_default_schedule_takes_a_sum_that_is_hoisted_out_of_a_broadcast(rng):
    def f(x, g):
        return rc.vjp(lambda x: (x[..., None] + [1.0, 2.0]).sum(axis=(1, 2, 3)), x)[1](g)[0]

    checked(f, (noise(rng, (2, 5, 9)), noise(rng, (2,))), schedule=None)
