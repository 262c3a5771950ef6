"""Differentiation of whole graphs: the rules, how they compose, and the gradients that are refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roicomp as rc
from tests.support import assert_close, in_layout, noise, random_corners

SHAPE = (2, 3, 7, 8)


@pytest.fixture
def x(rng):
    return noise(rng, SHAPE, "float64")


@pytest.fixture
def boxes(rng):
    return random_corners(rng, 4, SHAPE)


def align(x, boxes):
    return rc.roi_align(x, boxes, 2, sampling_ratio=2, aligned=True)


def interpreted_grad(f, argnums=0):
    return rc.interpret(rc.grad(f, argnums))


def assert_matches_differences(rng, f, *args):
    """Central differences along one random direction for each argument, in float64."""
    f = rc.interpret(f)
    y, pull = rc.vjp(f, *args)
    g = rng.standard_normal(y.shape)
    for position, gradient in enumerate(pull(g)):
        assert gradient.shape == np.shape(args[position])
        step = 1e-6 * rng.standard_normal(gradient.shape)
        ahead, behind = (
            f(*args[:position], args[position] + s, *args[position + 1 :]) for s in (step, -step)
        )
        assert np.vdot(gradient, step) == pytest.approx(np.vdot(g, ahead - behind) / 2, rel=1e-5, abs=1e-13)


RULES = {
    "arithmetic": lambda a, b: (a - b) * a / (b * b + 1) + (-b),
    "functions": lambda a, b: rc.sigmoid(a) * rc.exp(b) + rc.sqrt(a * a + 1) + rc.relu(a),
    "extremes": lambda a, b: rc.minimum(a, b) * rc.maximum(b, a * a) + abs(a),
    "reductions": lambda a, b: (
        a.sum(axis=1, keepdims=True) * a.mean(axis=(0, 2))[:, None] + (a * b).max(axis=0)
    ),
    "reshape": lambda a, b: (a * b).transpose(2, 0, 1).reshape(2, -1),
    "slices": lambda a, b: a[::-1, 1:, ::2] * b[-1] + a[0, :2, 1:4],
    "concatenate": lambda a, b: rc.concatenate([a[0], b, a[1] * b], axis=1) ** 2,
    "temperature": lambda a, b: rc.spatial_soft_argmax(a, 2 + b[0, 0] ** 2),
    "unused": lambda a, b: a * 2,
}


@pytest.mark.parametrize("name", RULES)
def test_rules_match_finite_differences(rng, name):
    assert_matches_differences(rng, RULES[name], *(noise(rng, s, "float64") for s in [(2, 3, 5), (3, 1)]))


@pytest.mark.parametrize("name", sorted(set(RULES) - {"temperature"}))
def test_rules_nest(rng, name):
    gradient = rc.grad(lambda a, b: (RULES[name](a, b) ** 3).sum())
    assert_matches_differences(rng, gradient, *(noise(rng, s, "float64") for s in [(2, 3, 5), (3, 1)]))


@pytest.mark.slow
def test_compiled_gradients_match_the_interpreter(rng):
    gradient = rc.grad(lambda a, b: sum((rule(a, b) ** 2).mean() for rule in RULES.values()), (0, 1))
    a, b = noise(rng, (2, 3, 5)), noise(rng, (3, 1))
    for actual, expected in zip(gradient(a, b), rc.interpret(gradient)(a, b)):
        assert_close(actual, expected)


def test_ties_and_kinks():
    a, b = np.array([0.0, 2.0, 2.0]), np.array([0.0, 2.0, 3.0])
    assert_array_equal(interpreted_grad(lambda a: rc.relu(a).sum())(a), [0, 1, 1])
    assert_array_equal(interpreted_grad(lambda a: a.max())(a), [0, 1, 0])
    assert_array_equal(
        interpreted_grad(lambda *ab: rc.maximum(*ab).sum(), (0, 1))(a, b), [[1, 1, 0], [0, 0, 1]]
    )
    assert_array_equal(
        interpreted_grad(lambda *ab: rc.minimum(*ab).sum(), (0, 1))(a, b), [[1, 1, 1], [0, 0, 0]]
    )


def test_a_16_bit_mean_may_have_more_elements_than_its_type_can_count():
    gradient = interpreted_grad(lambda a: a.mean() * 1024)(np.ones(2**17, "float16"))
    assert_array_equal(gradient, np.full(2**17, 2**-7, "float16"), strict=True)


def test_gradients_reach_maps_and_boxes_through_a_graph(rng, x, boxes):
    def f(x, corners):
        moved = corners * 0.9 + corners[:, :1] * 0.1
        return rc.sigmoid(rc.roi_align(x * x, moved, 2, 1.0, 2, batch_index=boxes[:, 0])).mean(axis=(2, 3))

    assert_matches_differences(rng, f, x, boxes[:, 1:])


def test_the_forms_of_boxes_get_the_same_gradient(x, boxes):
    boxes[:, 0] = [0, 1, 1, 1]
    gradient = interpreted_grad(lambda x, boxes: (align(x, boxes) ** 2).sum(), 1)
    table = gradient(x, boxes)
    assert not table[:, 0].any() and table[:, 1:].any()
    assert_allclose(np.concatenate(gradient(x, [boxes[:1, 1:], boxes[1:, 1:]])), table[:, 1:])


def test_a_float_argument_has_a_gradient(rng, x):
    assert_matches_differences(rng, rc.spatial_soft_argmax, x, 1.5)


def test_only_floats_get_gradients(x, boxes):
    def f(x, corners, index, size):
        return rc.roi_align(x, corners, size, batch_index=index)

    arguments = x, boxes[:, 1:], boxes[:, 0].astype(int), 2
    y, pull = rc.vjp(rc.interpret(f), *arguments)
    assert [gradient is None for gradient in pull(y)] == [False, False, True, True]
    for argnum in (2, 3):
        with pytest.raises(rc.GradientError, match=f"argument {argnum} is int"):
            rc.vjp(f, *arguments, argnums=argnum)


def test_several_results_take_a_cotangent_each(x, boxes):
    f = rc.interpret(lambda x: (*rc.roi_pool(x, boxes, 1, return_argmax=True), x.sum()))
    (pooled, argmax, _), pull = rc.vjp(f, x)
    assert_array_equal(pull((None, None, 2.0))[0], np.full(SHAPE, 2.0))
    assert pull((np.ones_like(pooled), argmax, None))[0].sum() == (argmax >= 0).sum()
    with pytest.raises(rc.ArgumentTypeError, match="tuple like the result"):
        pull(pooled)
    with pytest.raises(rc.ArgumentError, match=r"cotangent\[0\] must have the result's shape \[4, 3, 1, 1\]"):
        pull((pooled[:2], None, None))


def test_a_gradient_leaves_out_other_uses_of_its_argument():
    f = rc.interpret(lambda a: rc.grad(lambda b: (a * b).sum())(a))
    assert_array_equal(f(np.array([3.0])), [3])


def test_pull_keeps_the_function_as_it_was_traced():
    factor = 2.0
    _, pull = rc.vjp(rc.interpret(lambda a: a * factor), np.ones(1))
    factor = 5.0
    assert pull(np.ones(1)) == ([2],) and pull(np.full(1, 3.0)) == ([6],)


def test_transformations_compose_in_any_order(x, boxes):
    def loss(x):
        return (align(x, boxes) ** 2).sum()

    expected = rc.interpret(rc.grad(loss))(x)
    assert_close(rc.grad(rc.interpret(loss))(x), expected)
    assert_close(rc.jit(rc.grad(rc.interpret(loss)))(x), expected)
    assert_close(rc.grad(rc.jit(loss))(x), expected)
    assert_close(rc.interpret(rc.vjp(rc.interpret(loss), x)[1])(1.0)[0], expected)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_gradient_has_the_layout_of_its_map(x, boxes, layout):
    x = in_layout(x, layout)
    assert interpreted_grad(lambda x: align(x, boxes).sum() + x[:, 0].sum())(x).strides == x.strides


def test_a_linear_gradient_does_not_run_the_forward_op(x, boxes):
    text = rc.grad(lambda x, boxes: align(x, boxes).mean()).lower(x, boxes).as_text("roi")
    assert text.count("roi.align") == 1 and 'wrt = "maps"' in text


@pytest.mark.parametrize(
    "op",
    [
        align,
        lambda x, boxes: rc.crop_and_resize(x, boxes * [1, 0.2, 0.2, 0.2, 0.2], 3, fill=7.0),
        lambda x, boxes: rc.multiscale_roi_align([x, x[..., ::2]], boxes, 2, [1.0, 0.5], levels=[0, 1, 1, 0]),
    ],
)
def test_linear_box_ops_have_a_second_derivative(rng, x, boxes, op):
    def backward(g, corners):
        table = rc.concatenate([boxes[:, :1], corners], axis=1)
        return rc.vjp(op, x, table, argnums=0)[1](g)[0]

    assert_matches_differences(rng, backward, rc.interpret(op)(x, boxes), boxes[:, 1:])


def test_the_gradient_of_roi_align_backward_is_roi_align(x, boxes):
    y = rc.interpret(align)(x, boxes)
    _, pull = rc.vjp(rc.interpret(lambda g: rc.roi_align_backward(g, boxes, SHAPE, 1.0, 2, True)), y)
    assert_allclose(pull(x)[0], y)


def squared(op):
    return lambda *args: (op(*args) ** 2).sum()


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x, b: rc.roi_pool(x, b, 2), "roi.pool lacks a gradient for its boxes"),
        (lambda x, b: rc.roi_align(x, b, 2, mode="max"), "roi.align lacks a gradient for its boxes"),
        (lambda x, b: rc.crop_and_resize(x, b, 2, method="nearest"), "for its boxes"),
        (lambda x, b: rc.roi_align(x, b, 2, x.mean()), "for its scale"),
        (lambda x, b: rc.crop_and_resize(x, b, 2, fill=x.mean()), "for its fill"),
        (rc.grad(squared(align), 1), "second derivative"),
        (rc.grad(squared(lambda x, b: rc.roi_pool(x, b, 2))), "second derivative"),
        (rc.grad(squared(lambda x, b: rc.spatial_softmax(x))), "second derivative"),
    ],
)
def test_a_missing_gradient_is_an_error(x, boxes, f, message):
    y, pull = rc.vjp(rc.interpret(f), x, boxes)
    with pytest.raises(rc.GradientError, match=message):
        pull(y)


def test_grad_needs_one_float_and_valid_argnums(x):
    with pytest.raises(rc.GradientError, match="returns one float"):
        rc.grad(rc.relu)(x)
    with pytest.raises(rc.ArgumentError, match="argnums"):
        rc.grad(lambda x: x.sum(), 1)(x)


def test_a_repeated_pull_reads_its_own_arguments():
    def product(pair):
        return pair[0] * pair[1]

    for k in (1, 2):
        a, b = np.full(3, k, np.float32), np.full(3, 10 * k, np.float32)
        ((da, db),) = rc.vjp(product, [a, b])[1](np.full(3, k, np.float32))
        assert (da[0], db[0]) == (10 * k * k, k * k)
