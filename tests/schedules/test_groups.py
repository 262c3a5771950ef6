"""The recipes for channel groups and for a geometry's gradient: which one applies, and that it is right."""

from itertools import product

import numpy as np
import pytest

import roicomp as rc
from tests.schedules.test_recipes import scheduled
from tests.support import (
    assert_close,
    assert_identical_for_any_thread_count,
    attention_inputs,
    interpreted,
    noise,
    with_gradients,
)

LEVELS = [(20, 24), (3, 4), (1, 2)]
MANY, FEW = 181, 3
"""Queries."""


def attention(value, locations, weights):
    return rc.deformable_attention(value, LEVELS, locations, weights)


def attention_specs(queries, heads=8):
    samples = (1, queries, heads, 3, 4)
    return (
        rc.Spec((1, queries, heads * 32)),
        rc.Spec((1, 494, heads, 32)),
        rc.Spec((*samples, 2)),
        rc.Spec(samples),
    )


TABLES = "precompute vectorize vectorize prefetch"
PARTS = "split-for-threads maps"
THREE_STEPS = "precompute precompute vectorize vectorize vectorize"


@pytest.mark.parametrize(
    ("queries", "expected"),
    [
        (
            MANY,
            [
                f"packed_groups: tile tile interchange {PARTS} {TABLES} expand-copies stream parallelize",
                f"packed_groups: tile tile interchange maps {TABLES} expand-copies stream parallelize",
                f"in_three_steps: tile interchange {PARTS} {THREE_STEPS} expand-copies prefetch parallelize",
            ],
        ),
        (
            FEW,
            [
                f"groups_in_place: tile tile interchange {TABLES} parallelize",
                f"packed_groups: tile tile interchange maps {TABLES} expand-copies stream parallelize",
                f"in_three_steps: tile {THREE_STEPS} parallelize",
            ],
        ),
    ],
)
def test_an_attention_is_three_nests_and_copies_nothing(queries, expected, monkeypatch):
    found = scheduled(monkeypatch, with_gradients(attention).function, *attention_specs(queries))
    assert [recipe for label, recipe in found.items() if not label.startswith("check")] == expected


def pytest_generate_tests(metafunc):
    if "depth" in metafunc.fixturenames:
        cases = [(MANY, 2, 37, 3, "float32"), (FEW, 3, 32, 6, "bfloat16")]
        if metafunc.config.getoption("--exhaustive"):
            cases += product((MANY, FEW), (1, 3), (1, 6, 160), (1, 7), ("float16", "float64"))
        metafunc.parametrize(("queries", "heads", "depth", "points", "dtype"), cases)


def test_attention_on_awkward_sizes(rng, queries, heads, depth, points, dtype):
    value, _, *samples = attention_inputs(rng, LEVELS, points, queries, heads, depth, dtype)
    f, arrays = with_gradients(attention), (noise(rng, (2, queries, heads * depth), dtype), value, *samples)
    for actual, expected in zip(f(*arrays), interpreted(f, *arrays), strict=True):
        assert_close(actual, expected, slack=3)


@pytest.mark.parametrize("points", [1, 4])
def test_a_softmax_and_offsets_are_computed_inside_the_attention(rng, points):
    def layer(value, boxes, offsets, logits):
        shape = (*boxes.shape[:2], 2, 3, points)
        logits = logits.reshape(*shape[:3], 3 * points)
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        weights = (weights / weights.sum(axis=-1, keepdims=True)).reshape(shape)
        centres, sides = boxes[:, :, None, :, None, :2], boxes[:, :, None, :, None, 2:]
        return attention(value, centres + offsets.reshape(*shape, 2) / points * sides * 0.5, weights)

    value, boxes = noise(rng, (2, 494, 2, 8)), rng.random((2, 19, 3, 4), "float32")
    arrays = value, boxes, noise(rng, (2, 19, 12 * points)), noise(rng, (2, 19, 6 * points))
    assert_close(rc.jit(layer)(*arrays), layer(*arrays))
    text = rc.jit(layer).lower(*arrays).as_text("loops")
    assert text.count("simd.nest") == 2 and 'label = "check"' in text


def test_more_threads_than_heads_give_the_same_bits(rng, monkeypatch):
    monkeypatch.setattr("roicomp.runtime.launch.SHARED_ELEMENTS", 1)
    value, _, *samples = attention_inputs(rng, LEVELS, 3, MANY, 2, 20)
    arrays, cotangent = [x[:1] for x in (value, *samples)], noise(rng, (1, MANY, 40))
    assert_identical_for_any_thread_count(attention, arrays, cotangent, (1,))


def test_a_reader_may_reduce_over_heads(rng):
    value, _, *samples = attention_inputs(rng, LEVELS)

    def f(*arrays):
        return rc.relu(attention(*arrays)).sum(axis=2)

    assert_close(rc.jit(f)(value, *samples), f(value, *samples))


@pytest.mark.parametrize("scale", [1.0, -1.0])
def test_box_gradients_on_whole_pixels_take_the_side_of_increasing_coordinates(rng, scale):
    x, boxes = noise(rng, (1, 9, 12, 12)), np.float32([[0, 1, 2, 9, 10], [0, 0, 0, 4, 8]]) * scale
    f = with_gradients(lambda x, boxes: rc.roi_align(x, boxes, 4, scale, 1))
    arrays = noise(rng, (2, 9, 4, 4)), x, boxes
    assert_close(f(*arrays)[2], interpreted(f, *arrays)[2], slack=10)
