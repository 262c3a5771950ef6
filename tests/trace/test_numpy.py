"""NumPy's functions give NumPy's results and types in compiled graphs, and have gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roicomp as rc
from tests.trace.test_plain_equality import assert_as_plain
from tests.trace.test_tracing import graph_of

X = np.random.default_rng(0).standard_normal((3, 4, 5))


def wide_range(rng, dtype):
    """Every magnitude of either sign, halves, and the special values."""
    limits = np.finfo(dtype)
    sizes = np.exp2(rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 1, 400))
    usual = [
        *rng.uniform(0, 4, 400),
        *np.arange(0, 9, 0.5),
        0.1,
        np.pi,
        2.0**limits.nmant + 1,
        limits.max,
        np.inf,
        np.nan,
    ]
    return np.concatenate([sizes, usual, -sizes, np.negative(usual)]).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_floats_hold_over_the_whole_range(rng, dtype):
    def close(a, b):
        return np.log(a), np.log2(a), np.tanh(a), np.sin(a), np.cos(a), a**b

    def exact(a, b):
        return np.floor(a), np.ceil(a), np.round(a), a % b, a // b, np.log2(2.0 ** np.floor(a.clip(-99, 99)))

    a = wide_range(rng, dtype)
    pair = np.tile(a, 4), np.concatenate([rng.permutation(a) for _ in range(3)] + [np.full_like(a, 0.1)])
    special = np.array([0, -0.0, 1, -1, 2, -3, 0.5, -0.5, np.inf, -np.inf, np.nan], dtype)
    pair = [np.concatenate([x, every.ravel()]) for x, every in zip(pair, np.meshgrid(special, special))]
    found = rc.jit(lambda a, b: (close(a, b), exact(a, b)))(*pair)
    with np.errstate(all="ignore"):
        for actual, expected in zip(found[0], close(*pair)):
            limits = np.finfo(dtype)
            assert_allclose(actual, expected, 4 * limits.eps, limits.smallest_subnormal, strict=True)
        for actual, expected in zip(found[1], exact(*pair)):
            assert_array_equal(actual, expected, strict=True)
            assert_array_equal(*(np.signbit(x[~np.isnan(x)]) for x in (actual, expected)))


@pytest.mark.parametrize("dtype", ["uint64", pytest.param("int8", marks=pytest.mark.slow), "int64"])
def test_integers_divide_and_compare_exactly(rng, dtype):
    def f(a, b):
        return a // b, a % b, a < b, np.where(a >= 5, a & b, ~a ^ b), a.min(0), a.argmax(1), (a == b).any(1)

    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.min + 1, limits.max, 0, 1, 7, 0], dtype)
    edges[-1:] -= 1
    edges = np.concatenate([edges, rng.integers(limits.min, limits.max, 12, dtype)])
    with np.errstate(all="ignore"):
        assert_as_plain(f, *np.meshgrid(edges, edges), engine=rc.jit)


def test_argmax_takes_the_first_maximum_or_nan():
    x = np.float32([[1, 3, 3], [np.inf, np.nan, np.nan], [-np.inf] * 3, [0, -0.0, 0]])
    assert_as_plain(lambda x: (x.argmax(1), x.argmin(1), x.argmax(0), x.argmax()), x, engine=rc.jit)


def indexed(x, rows):
    best = x.argmax(-1, keepdims=True)
    return x[rows], x[:, rows[:, None], [4, 0]], x[rows, :, rows], np.take_along_axis(x, best, -1)


def test_arrays_of_indices():
    assert_as_plain(indexed, X, np.int32([2, -1, 0, -3]), engine=rc.jit)
    assert_as_plain(indexed, X, np.int32([]), engine=rc.jit)


@pytest.mark.parametrize("engine", [rc.jit, rc.interpret])
@pytest.mark.parametrize(("size", "bad"), [(3, 3), (3, -4), (3, 2**62), (0, 0)])
def test_a_bad_index_is_an_error(engine, size, bad):
    with pytest.raises(rc.ArgumentError, match=f"axis of size {size}"):
        engine(lambda x, k: x[k])(np.ones(size), np.array([0, bad]))


def test_a_plain_table_takes_traced_indices():
    def f(k):
        return np.asarray(X, like=k)[k]

    assert_as_plain(f, np.uint8([[2], [0]]))
    with pytest.raises(rc.TraceError, match="like=indices"):
        rc.jit(lambda k: X[k])(np.uint8([2]))


def test_axes_sizes_and_counts_in_any_form():
    def f(x):
        order = np.argsort([2, 0, 1])
        moved = x.transpose(order), np.moveaxis(x, range(2), order[:2]), x.reshape(np.array([5, -1]))
        taken = np.take(x, 1, 0), x.take(x.shape[1] - 1, 1), np.repeat(x, [2, 0, 1], 0)
        inferred = x.reshape(-2, 2), x.reshape(6, 1 - x.shape[0])
        return moved, taken, inferred, np.split(x, np.array(3)), np.concatenate([x, x[0]], None)

    assert_as_plain(f, X)


@pytest.mark.parametrize("number", [2, 0.5])
def test_clip_gives_a_python_number_a_type_of_its_own(number):
    assert_as_plain(lambda x, a: np.clip(a, x, 1), X.astype("float32"), number)


def test_every_norm_of_no_elements_is_zero():
    assert_array_equal(rc.interpret(lambda x: np.linalg.norm(x, np.inf, 1))(X[:, :0]), np.zeros((3, 5)))


@pytest.mark.parametrize("fill", [300, -1])
def test_a_fill_that_does_not_fit_does_as_in_numpy(fill):
    assert_as_plain(lambda x: np.pad(x, 1, constant_values=fill), np.uint8([1]))
    with pytest.raises(OverflowError):
        rc.interpret(lambda x: np.full_like(x, fill))(np.uint8([1]))


def constructors(x):
    n, size = x.shape[0], np.array([x.shape[1], x.shape[0]])
    ramps = np.arange(n), np.arange(0.5, n + 0.5), np.arange(1, n + 1, dtype="float32"), np.linspace(0, 1, n)
    return [x[:, 0] * ramp for ramp in ramps], x + np.full(x.shape, 2), np.zeros_like(x), x[:, :2] / size


def test_constructors_with_dynamic_sizes_compile_once():
    assert_as_plain(constructors, X[0, :, :3])
    assert graph_of(constructors, np.ones((7, 9))) == graph_of(constructors, np.ones((8, 11)))


@pytest.mark.slow
def test_constructors_with_like_need_no_size_while_tracing():
    def f(x):
        n = x.shape[0]
        return np.arange(1, n, 2, like=x), np.full((n, 2), x.max(), like=x), np.linspace(x[0], 3, n)

    kernel = rc.jit(f).lower(rc.Spec((None,))).compile()
    for x in (np.float32([1]), np.float32([1, 5, 2, 4, 0])):
        for pair in zip(kernel(x), f(x)):
            assert_array_equal(*pair, strict=True)


DIFFERENTIABLE = {
    "functions": lambda x: np.log(x * x + 1) * np.tanh(x) + np.sin(x) * np.cos(2 * x) + np.log2(abs(x)),
    "powers": lambda x: (x * x) ** 0.3 + 2**x + abs(x) ** x[0],
    "rounding": lambda x: x % (x[0] + 4) + x * np.floor(x) + x // 0.7 + np.round(x, 1),
    "choices": lambda x: np.where(x > 0, x, x * x).min(1) + np.linalg.norm(x, axis=1),
    "indices": lambda x: x[[2, 0, 2, -1]][:, [[1], [1]], [0, 4]],
    "along_axis": lambda x: np.take_along_axis(x, x.argmin(1, keepdims=True), 1),
    "pads": lambda x: np.pad(np.pad(x, (0, 2), "reflect"), 1, "edge"),
    "linspace": lambda x: np.linspace(x[0], x[1], 4),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(rng, name):
    f = DIFFERENTIABLE[name]
    weights, direction = rng.standard_normal(f(X).shape), rng.standard_normal(X.shape) * 1e-7
    engine = rc.jit if name == "indices" else rc.interpret
    gradient = engine(rc.grad(lambda x: (f(x) * weights).sum()))(X)
    expected = np.vdot(f(X + direction) - f(X - direction), weights) / 2
    assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (np.linalg.inv, r"np\.linalg\.inv cannot be traced: call it outside"),
        (np.argsort, r"np\.argsort cannot be traced: rc\.nms"),
        (lambda x: x.nonzero(), r"\.nonzero cannot be traced: .*np\.where"),
        (np.add.accumulate, r"np\.add\.accumulate cannot be traced"),
        (lambda x: np.sum(x, dtype=int), r"np\.sum cannot be traced with dtype="),
        (lambda x: x.copy(order="F"), r"\.copy cannot be traced with order="),
        (lambda x: x.sum(0, int), r"\.sum cannot be traced with so many arguments: it takes axis, keepdims"),
        (lambda x: x[x > 0], r"mask .*np\.where"),
        (lambda x: x * 1j, r"test_numpy\.py:\d+: operand must hold"),
        (lambda x: x.astype(complex), "dtype must be one of"),
        (lambda x: np.pad(x, {0: 1}), "pad_width must be an int"),
        (lambda x: x.astype(x.dtype.newbyteorder()), "byte order"),
        (lambda x: f"{x.sum():.2f}", "has no data"),
        (np.float32, r"x\.astype\(dtype\)"),
        (lambda x: x & x, r"np\.bitwise_and does not take float64"),
    ],
)
def test_what_is_left_out_is_named_with_a_remedy(f, message):
    with pytest.raises(rc.TraceError, match=message):
        rc.jit(f)(X)


@pytest.mark.slow
def test_a_detectors_tail_is_one_graph(rng):
    def tail(features, deltas, logits):
        cells = np.arange(deltas.shape[0])
        centres = (np.stack([cells % 6, cells // 6], 1) + 0.5).astype("float32") * 8 + np.tanh(deltas[:, :2])
        halves = np.exp(deltas[:, 2:]) * 6
        boxes, scores = np.hstack([centres - halves, centres + halves]).clip(0, 48), rc.sigmoid(logits).max(1)
        keep = rc.nms(boxes, scores, 0.3, classes=logits.argmax(1), max_output=30)
        found = (keep >= 0) & (scores[keep] > 0.6)
        kept = np.where(found[:, None], boxes[keep], 0)
        masks = rc.sigmoid(rc.roi_align(features, kept, 7, 0.25).mean(1))
        return keep, found, rc.paste_masks(masks, kept, (48, 48), threshold=None)

    arrays = [rng.standard_normal(shape, "float32") for shape in ((1, 4, 12, 12), (36, 4), (36, 2))]
    (keep, found, pasted), expected = rc.jit(tail)(*arrays), rc.interpret(tail)(*arrays)
    assert -1 in keep and 0 < found.sum() < (keep >= 0).sum()
    assert_array_equal([keep, found], expected[:2])
    assert_allclose(pasted, expected[2], atol=1e-4)
