"""JAX arrays in and out, on their own and under jit, grad and vmap."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import roicomp as rc
from tests.support import assert_close, noise, random_corners

jax = pytest.importorskip("jax")
jnp = jax.numpy

SHAPE = (2, 3, 9, 11)
X = noise(np.random.default_rng(0), SHAPE)
BOXES = random_corners(np.random.default_rng(1), 4, SHAPE).astype("float32")
WAYS = pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jit"])


def align(x, boxes, **options):
    return rc.roi_align(x, boxes, 2, 0.9, 2, **options)


def pool(x, boxes):
    return rc.roi_pool(x, boxes, 2)


def assert_is(found, expected):
    assert isinstance(found, jax.Array) and found.dtype == expected.dtype
    assert_close(np.asarray(found), np.asarray(expected))


@WAYS
def test_arrays_in_give_arrays_out(stage):
    assert_is(stage(align)(jnp.asarray(X), jnp.asarray(BOXES)), align(X, BOXES))
    x = jnp.asarray(X, "bfloat16")
    assert_is(stage(rc.relu)(x), jnp.maximum(x, 0))


@WAYS
def test_subnormal_numbers_are_kept(stage):
    tiny = np.full(4, 1e-40, "float32")
    assert np.asarray(stage(rc.jit(lambda x: x + x))(jnp.asarray(tiny))).tobytes() == (tiny + tiny).tobytes()


@WAYS
def test_other_forms_of_arguments(stage):
    f, x, tables = rc.interpret(align), jnp.asarray(X), [BOXES[:1, 1:], BOXES[1:, 1:]]
    assert_is(stage(f)(x, list(map(jnp.asarray, tables))), f(X, tables))
    assert stage(f)(x, jnp.zeros((0, 5))).shape == (0, 3, 2, 2)
    kernel = rc.jit(partial(align, channels_last=True)).lower(x, BOXES, schedule=rc.Schedule()).compile()
    assert_is(stage(kernel)(x, BOXES), f(X, BOXES))


@WAYS
def test_floats_and_numpy_arrays_keep_their_64_bits(stage):
    small = np.array([1 + 2**-40, 1.0])[::-1]
    f = rc.interpret(lambda x, a, b: ((a - 1) * (b - 1) * 2.0**80).astype("float32") + x)
    assert_array_equal(stage(lambda x: f(x, small, 1 + 2**-40))(jnp.zeros(2)), [0, 1])


@WAYS
def test_bools_and_results_of_64_bits(stage):
    f = rc.jit(lambda mask, n: (mask[::-1], n / 2))
    flipped, half = stage(f)(jnp.array([True, False]), jnp.array([3]))
    assert (flipped.tolist(), half.tolist(), half.dtype) == ([False, True], [1.5], "float32")
    assert flipped.dtype == bool


@WAYS
@pytest.mark.parametrize(
    ("f", "argnums"),
    [(rc.interpret(align), (0, 1)), (align, (0,)), pytest.param(pool, (0,), marks=pytest.mark.slow)],
)
def test_gradients(stage, f, argnums):
    found = stage(jax.grad(lambda *args: (f(*args) ** 2).sum(), argnums))(jnp.asarray(X), jnp.asarray(BOXES))
    y, pull = rc.vjp(rc.interpret(f), X, BOXES, argnums=argnums)
    for actual, expected in zip(found, pull(2 * y), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)


def test_a_closed_over_parameter_and_an_unused_result():
    def loss(gain):
        return rc.interpret(lambda x: {"used": x * gain, "unused": rc.exp(x * gain)})(X)["used"].sum()

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(2.0), X.sum(), 1e-5)


@pytest.mark.slow
def test_a_second_derivative():
    def loss(x):
        return (align(x, BOXES) ** 2).sum() / 2

    gradient = jax.grad(loss)  # linear, and symmetric
    found = jax.grad(lambda x: jnp.vdot(gradient(x), X))(jnp.ones(SHAPE))
    assert_is(found, gradient(jnp.asarray(X)))


@pytest.mark.slow
@WAYS
def test_vmap(stage):
    xs, boxes = jnp.stack([X, 2 * X], 1), jnp.asarray(BOXES)
    y = align(X, BOXES)
    assert_is(stage(jax.vmap(align, (1, None)))(xs, boxes), np.stack([y, 2 * y]))
    gradient = jax.grad(lambda x: (align(x, boxes) ** 2).sum())
    expected = np.asarray(gradient(xs[:, 0]))
    assert_is(stage(jax.vmap(gradient, 1))(xs), np.stack([expected, 2 * expected]))


def test_a_large_result_is_not_recycled_under_its_array():
    x = jnp.ones(2**16)
    y = rc.relu(x)
    assert rc.relu(2 * x).min() == 2 and y.max() == 1


def test_errors():
    x, boxes = jnp.asarray(X), jnp.asarray(BOXES)
    with pytest.raises(rc.GradientError, match="boxes"):
        jax.jit(jax.grad(lambda boxes: pool(x, boxes).sum()))(boxes)
    with pytest.raises(rc.ArgumentError, match="boxes must be"):
        jax.jit(align)(x, boxes[:, :3])
    with pytest.raises(rc.ArgumentError, match="row 0"):
        align(x, boxes + 7)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="row 0"):
        jax.jit(align)(x, boxes + 7).block_until_ready()
    with pytest.raises(rc.ArgumentTypeError, match="cannot change"):
        align(x, boxes, out=np.empty((4, 3, 2, 2), "float32"))
    with pytest.raises(rc.ArgumentTypeError, match="input must hold"):
        align(x.astype("complex64"), boxes)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: align(x, boxes), [x], [x])


def test_tensors_cannot_stand_beside_its_arrays():
    torch = pytest.importorskip("torch")
    x, boxes = np.ones((1, 2, 4, 4), "float32"), np.float32([[0, 0, 0, 2, 2]])
    for mixed in ((torch.tensor(x), jnp.array(boxes)), (jnp.array(x), torch.tensor(boxes))):
        with pytest.raises(rc.ArgumentTypeError, match="one library, besides NumPy; got JAX and PyTorch"):
            rc.roi_align(*mixed, 2)
