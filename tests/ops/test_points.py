"""The sampling ops that read further operands: grid_sample, deformable_attention and deform_roi_pool."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import roicomp as rc
from roicomp.trace.execution import kernel_for
from tests.support import (
    assert_close,
    assert_identical_for_any_thread_count,
    attention_inputs,
    compiled,
    in_layout,
    interpreted,
    noise,
    random_corners,
    random_map,
    with_gradients,
)

SHAPE, LEVELS, UNEVEN = (2, 3, 9, 11), [(5, 7), (3, 4), (1, 2)], [1, 3, 2]
DTYPES, LAYOUTS = ("float32", "float16", "float64", "bfloat16"), ("contiguous", "channels_last", "strided")
BOXES = random_corners(np.random.default_rng(1), 4, SHAPE).astype("float32")


@dataclass(frozen=True)
class Case:
    name: str
    f: Callable
    """Of the map, the coordinates and any weights."""
    inputs: Callable
    """(rng, dtype)"""
    zeros_beyond: bool = False

    def __str__(self):
        return self.name


def grid_case(mode, padding, aligned=False):
    def inputs(rng, dtype="float32"):
        grid = rng.uniform(-1.4, 1.4, (2, 5, 19, 2)).astype("float64" if dtype == "float64" else "float32")
        return random_map(rng, SHAPE, dtype), grid

    def f(x, grid):
        return rc.grid_sample(x, grid, mode, padding, aligned)

    return Case(f"{mode}-{padding}-{aligned}", f, inputs, padding == "zeros")


def attention_case(points, method="default"):
    def inputs(rng, dtype="float32"):
        value, _, *samples = attention_inputs(rng, LEVELS, points, dtype=dtype)
        return value, *samples

    def f(value, *samples):
        return rc.deformable_attention(value, LEVELS, *samples, num_points=points, method=method)

    return Case(f"attention-{method}-{points}", f, inputs, method == "default")


def deform_case(ratio):
    def inputs(rng, dtype="float32"):
        return random_map(rng, SHAPE, dtype), noise(
            rng, (4, 2, 2, 3), "float64" if dtype == "float64" else "float32"
        )

    return Case(
        f"deform-{ratio}",
        lambda x, offset: rc.deform_roi_pool(x, BOXES, offset, (2, 3), 1.0, ratio, 0.3),
        inputs,
    )


BASIC = [grid_case("bilinear", "zeros"), attention_case(2), deform_case(0)]
COVER = [
    *BASIC,
    grid_case("bicubic", "reflection", True),
    grid_case("nearest", "border"),
    attention_case(UNEVEN),
    attention_case(UNEVEN, "discrete"),
    deform_case(2),
]
GRID_OPTIONS = product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True))
ALL = list({case.name: case for case in (*COVER, *(grid_case(*each) for each in GRID_OPTIONS))}.values())


def pytest_generate_tests(metafunc):
    if "layout" in metafunc.fixturenames:
        cover = [(case, "float32", "contiguous") for case in BASIC]
        cover += [(case, DTYPES[k % 4], LAYOUTS[k % 3]) for k, case in enumerate(COVER[3:], 1)]
        exhaustive = metafunc.config.getoption("--exhaustive")
        cases = list(product(ALL, DTYPES, LAYOUTS)) if exhaustive else cover
        metafunc.parametrize(("case", "dtype", "layout"), cases, ids=str)


def outcome(run, case, arrays):
    """The result and every gradient, for a cotangent that is the same in each call."""
    y = interpreted(case.f, *arrays)
    return run(with_gradients(case.f), noise(np.random.default_rng(2), y.shape, y.dtype.name), *arrays)


def test_compiled_results_and_gradients_match_the_interpreter(rng, case, dtype, layout):
    x, *others = case.inputs(rng, dtype)
    arrays = in_layout(x, layout), *others
    for actual, expected in zip(
        outcome(compiled, case, arrays), outcome(interpreted, case, arrays), strict=True
    ):
        assert_close(actual, expected, slack=3)


@pytest.mark.parametrize("case", BASIC, ids=str)
def test_uint8_maps_and_16_bit_coordinates_are_read_as_float32(rng, case):
    x, *others = case.inputs(rng, "uint8")
    others = [array.astype("float16") for array in others]
    assert_close(
        case.f(x, *others), interpreted(case.f, *(array.astype("float32") for array in (x, *others)))
    )


@pytest.mark.parametrize("case", BASIC, ids=str)
def test_any_thread_count_gives_the_same_bits(rng, case, monkeypatch):
    monkeypatch.setattr("roicomp.runtime.launch.SHARED_ELEMENTS", 1)
    arrays = case.inputs(rng)
    assert_identical_for_any_thread_count(
        lambda *_: np.concatenate([y.ravel() for y in outcome(compiled, case, arrays)]), arrays, None, ()
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30, -3e9])
@pytest.mark.parametrize(
    ("run", "case"),
    [*product([interpreted], COVER), *product([compiled], BASIC)],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_wild_coordinate_affects_its_own_output_alone(rng, run, case, bad):
    x, coordinates, *weights = case.inputs(rng)
    wild, clean = coordinates.copy(), outcome(run, case, (x, coordinates, *weights))
    wild.flat[0] = bad
    y, dx, slopes, *_ = outcome(run, case, (x, wild, *weights))
    own = np.zeros(y.shape, bool)
    own[np.s_[0, 0, : x.shape[3]] if weights else np.s_[0, :, 0, 0]] = True
    assert_array_equal(y[~own], clean[0][~own])
    is_invalid = not (case.zeros_beyond and np.isfinite(bad))
    assert_array_equal(np.isnan(y), own & is_invalid)
    assert np.isnan(slopes).sum() == 2 * is_invalid
    # The gradient is that of the result, less the wild point's part.
    if not weights:
        cotangent = np.where(own, 0, noise(np.random.default_rng(2), y.shape))
        assert_close(dx, run(with_gradients(case.f), cotangent, x, coordinates)[1])
    assert np.isfinite(dx).all()


def test_no_points_give_an_empty_result_and_zero_gradients(rng, run):
    grid, attention = BASIC[:2]
    (x, points), (value, *samples) = grid.inputs(rng), attention.inputs(rng)
    for case, arrays in (
        (grid, (x, points[:, :0])),
        (attention, (value, *(each[:, :0] for each in samples))),
    ):
        y, dx, *_ = outcome(run, case, arrays)
        assert y.size == 0 and dx.shape == arrays[0].shape and not dx.any()


@pytest.mark.parametrize("counts", [[0, 6, 0], [0, 0, 0]])
def test_a_level_may_have_no_points(rng, run, counts):
    value, _, *samples = attention_inputs(rng, LEVELS, UNEVEN)
    samples = [x[:, :, :, : sum(counts)] for x in samples]
    middle = interpreted(
        rc.deformable_attention, value[:, 35:47], LEVELS[1:2], *(x[:, :, :, None] for x in samples)
    )
    assert_close(run(attention_case(counts).f, value, *samples), middle)
    assert middle.any() == any(counts)


def test_new_grids_levels_and_query_counts_compile_nothing(rng):
    def call(levels, queries):
        rc.grid_sample(noise(rng, (2, 3, *levels[0])), noise(rng, (2, queries, queries + 1, 2)))
        arrays = attention_inputs(rng, levels, queries=queries)
        assert_close(rc.deformable_attention(*arrays), interpreted(rc.deformable_attention, *arrays))

    call(LEVELS, 5)
    before = kernel_for.cache_info().misses
    call([(6, 5), (2, 7), (3, 1)], 6)
    assert kernel_for.cache_info().misses == before


def test_attention_takes_each_form_of_its_arguments(rng):
    value, shapes, locations, weights = attention_inputs(rng)
    flat_locations, flat_weights = locations.reshape(2, 5, 2, 6, 2), weights.reshape(2, 5, 2, 6)
    expected = interpreted(rc.deformable_attention, value, shapes, locations, weights)
    for arrays, num_points in [
        ((np.array(shapes, "uint8"), locations, flat_weights), None),
        ((tuple(map(list, shapes)), locations.tolist(), weights), [2, 2, 2]),
        ((list(map(np.array, shapes)), flat_locations, flat_weights), 2),
        ((np.array(shapes).T.copy().T, flat_locations, flat_weights), np.array([2, 2, 2])),
    ]:
        call = rc.interpret(lambda: rc.deformable_attention(value, *arrays, num_points=num_points))  # noqa: B023
        assert_array_equal(call(), expected)
    out = np.empty_like(expected)
    assert rc.deformable_attention(value, shapes, locations, weights, out=out) is out
    assert_close(out, expected)


def test_a_graph_may_take_the_levels_from_its_maps_and_work_out_the_samples(rng, run):
    def layer(maps, reference, offsets, logits):
        value = rc.concatenate([x.reshape(2, -1, 2, 3) for x in maps], axis=1)
        weights = rc.exp(logits - logits.max(axis=-1, keepdims=True))
        weights = weights / weights.sum(axis=-1, keepdims=True)
        locations = reference[:, :, None, None, None, :] + offsets * 0.1
        return rc.deformable_attention(value, [x.shape[1:3] for x in maps], locations, weights)

    maps = [noise(rng, (2, *level, 6)) for level in LEVELS]
    arrays = maps, rng.random((2, 5, 2), "float32"), noise(rng, (2, 5, 2, 3, 2, 2)), noise(rng, (2, 5, 2, 6))
    assert_close(run(rc.jit(layer), *arrays), layer(*arrays))


@pytest.mark.parametrize(
    "levels",
    [
        [(5, 7), (3, 4), (1, 3)],
        [(5, 7), (-3, -4), (1, 2)],
        [(7, 7), (0, 9), (9, 0)],
        [(2**32, 2**32), (7, 6), (1, 7)],
    ],
)
def test_levels_must_make_up_the_value(rng, run, levels):
    value, _, *samples = attention_inputs(rng)
    with pytest.raises(rc.ArgumentError, match=r"spatial_shapes .* add up to the value's length, 49"):
        run(rc.deformable_attention, value, levels, *samples)


X, GRID, OFFSET = np.ones(SHAPE), np.ones((2, 4, 5, 2)), np.ones((4, 2, 2, 3))
VALUE, _, LOCATIONS, WEIGHTS = attention_inputs(np.random.default_rng(0))
FLAT = LOCATIONS.reshape(2, 5, 2, 6, 2), WEIGHTS.reshape(2, 5, 2, 6)
attend = rc.deformable_attention


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rc.grid_sample(X, GRID[0]), r"grid must have shape \[N, P, Q, 2\], got \[4, 5, 2\]"),
        (lambda: rc.grid_sample(X, GRID[:1]), r"grid must have shape \[2, 4, 5, 2\], got \[1,"),
        (lambda: rc.grid_sample(X, GRID[..., :1]), r"grid must have shape \[2, 4, 5, 2\]"),
        (lambda: rc.grid_sample(X, None), "grid must"),
        (lambda: rc.grid_sample(X[None], GRID), r"input must have shape \[N, C, H, W\]"),
        (lambda: rc.grid_sample(X[:, :, :0], GRID), "input needs N, H and W of 1 or more"),
        (lambda: rc.grid_sample(X, GRID, "linear"), "mode must be one of 'bilinear'"),
        (lambda: rc.grid_sample(X, GRID, padding_mode="wrap"), "padding_mode must be one of"),
        (lambda: rc.deform_roi_pool(X, BOXES, OFFSET, (3, 2)), r"offset must have shape \[4, 2, 3, 2\]"),
        (lambda: rc.deform_roi_pool(X, BOXES[:3], OFFSET, (2, 3)), r"offset must have shape \[3, 2,"),
        (lambda: rc.deform_roi_pool(X, BOXES, OFFSET, (2, 3), gamma=np.nan), "gamma must be finite"),
        (lambda: attend(VALUE[0], LEVELS, LOCATIONS, WEIGHTS), r"value must have shape \[B, S, M, D\]"),
        (lambda: attend(VALUE.astype(int), LEVELS, LOCATIONS, WEIGHTS), "value must hold"),
        (lambda: attend(VALUE, [35, 12, 2], LOCATIONS, WEIGHTS), r"one \(H, W\) for each level"),
        (lambda: attend(VALUE, np.array(LEVELS, float), LOCATIONS, WEIGHTS), "must hold integers"),
        (lambda: attend(VALUE, [(7, 7)], LOCATIONS, WEIGHTS), "on the 1 levels of spatial_shapes, got 3 x 2"),
        (lambda: attend(VALUE, LEVELS, LOCATIONS[:, :, :1], WEIGHTS), r"\[2, Nq, 2, levels, points, 2\]"),
        (
            lambda: attend(VALUE, LEVELS, LOCATIONS, WEIGHTS[:, :4]),
            r"weights must have shape \[2, 5, 2, 3, 2",
        ),
        (lambda: attend(VALUE, LEVELS, LOCATIONS, None), "attention_weights must"),
        (lambda: attend(VALUE, LEVELS, *FLAT), "need num_points"),
        (lambda: attend(VALUE, LEVELS, *FLAT, num_points=[3, 3]), "a count for each of the 3 levels"),
        (lambda: attend(VALUE, LEVELS, *FLAT, num_points=3), r"must have \(3, 3, 3\) points"),
        (lambda: attend(VALUE, LEVELS, *FLAT, num_points=[7, -2, 1]), "num_points must be from"),
        (
            lambda: attend(VALUE, LEVELS, LOCATIONS, WEIGHTS, num_points=UNEVEN),
            r"must have \(1, 3, 2\) points",
        ),
        (lambda: attend(VALUE, LEVELS, LOCATIONS, WEIGHTS, method="nearest"), "method must be one of"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(rc.Error, match=message):
        call()


def test_the_boxes_of_deform_roi_pool_have_no_gradient():
    with pytest.raises(rc.GradientError, match="a gradient for its boxes"):
        rc.grad(lambda boxes: rc.deform_roi_pool(X, boxes, OFFSET, (2, 3)).sum())(BOXES)
