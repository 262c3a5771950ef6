"""A traced function gives what the plain function gives, effects included, or raises TraceError."""

import copy
import inspect
import operator
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import roicomp as rc
from tests.fuzzing.plain_programs import agrees

X = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])
Pair = namedtuple("Pair", "first second")


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def assert_as_plain(f, *args, engine=rc.interpret, **kwargs):
    plain, traced = copy.deepcopy(args), copy.deepcopy(args)
    assert_same(engine(f)(*traced, **kwargs), f(*plain, **kwargs))
    assert_same(traced, plain)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(("engine", "quick", "all"), [(rc.interpret, 80, 3000), (rc.jit, 5, 200)])
def test_random_programs_equal_the_plain_function(request, library, engine, quick, all):
    torch = request.getfixturevalue("torch") if library == "torch" else None
    first, count = request.config.option.first_seed, all if request.config.option.exhaustive else quick
    equal = sum(agrees(seed, engine, torch) for seed in range(first, first + count))
    assert equal > count / 3  # refusing everything would also keep the rule


def through_another_name(x):
    rows = [x * 2, x * 3]
    for row in rows:
        row /= row.max()
    return rows


def separate_columns(x):
    x1, y1, x2, y2 = (x * 1).T
    x1 -= 4
    x2 += 4
    return np.stack([x1, y1, x2, y2])


def copies_stay_apart(x):
    y = x * 1
    others = [y**1, +y, y.astype(y.dtype), y.sum(axis=()), copy.copy(y), y[0, 0]]
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        others.append(y.clip(None, None))
    y += 1
    return y, others


def scalars_are_rebound(x, s=0.5):
    total = first = x.sum()
    total += np.float64(1)
    s *= 2
    return total, first, s, x.shape[0] ** 2, x / np.sqrt(x.shape[0]), x * (np.int64(2) * x.shape[0])


def sliding_window(x):
    window, row, parts = np.zeros(4, "float32"), [0, 0, 0, 0], []
    for _ in range(3):
        parts += [x * window, x[:, :2] + window[2:], x - row]
        window[1::2] += 4
        row[0] += 1
    return parts


def inner_function_logs(x):
    log = []
    return rc.jit(lambda y, log: log.append(1) or y + 1)(x, log), log


def result_changes_before_its_pull(x):
    y, pull = rc.vjp(rc.interpret(lambda x: x * x), x)
    y *= 3
    return y, pull(x)


@pytest.mark.parametrize(
    "f",
    [
        through_another_name,
        separate_columns,
        copies_stay_apart,
        scalars_are_rebound,
        sliding_window,
        inner_function_logs,
        result_changes_before_its_pull,
    ],
)
def test_mutation_gives_the_plain_result(f):
    assert_as_plain(f, X)


def changes_its_argument(x):
    x += 1


def changes_a_view_of_its_argument(x):
    row = x.reshape(-1)
    row *= 2


def uses_the_base_of_a_changed_view(x):
    y = x * 1
    row = y[0]
    row += 1
    return y


def uses_a_view_of_a_changed_base(x):
    y = x * 1
    flat = y.T.reshape(-1)
    y += 1
    return flat


def adds_to_a_plain_array(x):
    total = np.zeros((2, 4), "float32")
    total += x


def narrows_in_place(x):
    y = x.astype("int32")
    y += 0.5


def catches_the_refusal(x):
    try:
        x += 1
    except TypeError:
        return x


@pytest.mark.parametrize(
    "f",
    [
        changes_its_argument,
        changes_a_view_of_its_argument,
        uses_the_base_of_a_changed_view,
        uses_a_view_of_a_changed_base,
        adds_to_a_plain_array,
        narrows_in_place,
        catches_the_refusal,
    ],
)
@pytest.mark.parametrize(
    "engine", [rc.jit, lambda f: rc.grad(lambda x: f(x).sum()), lambda f: lambda x: rc.vjp(f, x)]
)
def test_other_mutation_is_refused_at_its_line(f, engine):
    lines, first = inspect.getsourcelines(f)
    line = first + next(k for k, text in enumerate(lines) if "+=" in text or "*=" in text)
    with pytest.raises(rc.TraceError, match=f"^.*test_plain_equality.py:{line}: "):
        engine(f)(X.copy())


@pytest.mark.parametrize("size", [4, 2**18])
def test_an_argument_that_changes_through_another_name_is_refused(size):
    x = np.ones(size, "float32")
    for value in (2, 3):
        with pytest.raises(rc.TraceError, match="the argument y changed"):
            rc.jit(lambda y, value=value: (y * 2, x.put(1, value)))(x)


def test_later_calls_still_sample_a_large_argument():
    x = np.ones(2**18, "float32")
    f = rc.interpret(lambda y, count: (y[0], x[:count].fill(0)))
    f(x, 0)
    with pytest.raises(rc.TraceError, match="the argument y changed"):
        f(x, 2**17)


def test_a_large_closed_over_array_is_read_where_it_is_used():
    weights = np.ones(2**18, "float32")
    total, _ = rc.interpret(lambda x: ((x * weights).sum(), weights.put(12345, 0)))(np.float32(1))
    assert total == 2**18


def test_a_pull_refuses_arrays_that_have_changed():
    x, weights = X.copy(), X.copy()
    for changed in (x, weights):
        _, pull = rc.vjp(rc.interpret(lambda x: x * x * weights), x)
        changed[0, 0] = 9
        with pytest.raises(rc.GradientError, match="has changed since vjp"):
            pull(X)


def test_containers_keep_their_type_order_and_identity():
    def f(ordered, default, pair, a, b, **named):
        kinds = [type(x).__name__ for x in (ordered, default, pair)]
        return kinds, default.default_factory(), a is b, a[0] is pair.first, ordered, pair, named

    same = [X]
    args = OrderedDict(b=X + 1, a=X + 2), defaultdict(int, a=X + 3), Pair(X, 2), same, same
    assert_as_plain(f, *args, z=X + 4, y=X + 5)


def test_a_container_of_static_values_may_change():
    assert_as_plain(lambda x, log, sizes: (log.append("called"), x * sizes.pop("n")), X, [], {"n": 2})


@pytest.mark.parametrize("change", [list.pop, list.reverse, lambda maps: maps.append(1)])
@pytest.mark.parametrize("engine", [rc.jit, lambda f: rc.jit(lambda maps: rc.vjp(f, maps)[0])])
def test_a_container_of_arrays_may_not(change, engine):
    with pytest.raises(rc.TraceError, match="the function changed"):
        engine(change)([X, X + 1])


def test_no_tracer_is_left_in_an_argument():
    log = {"calls": 1}
    with pytest.raises(rc.TraceError, match="stored a traced value in log"):
        rc.jit(lambda x, log: log.update(last=[x]))(X, log)
    assert log == {"calls": 1}


def test_a_lowered_kernel_keeps_the_order_of_collected_keywords():
    kernel = rc.jit(lambda a, b, **rest: np.concatenate([a - b, *rest.values()]))
    kernel = kernel.lower(a=X, b=X, z=X, y=X).compile()
    assert_array_equal(kernel(b=X, a=3 * X, z=4 * X, y=5 * X), np.concatenate([2 * X, 4 * X, 5 * X]))
    with pytest.raises(rc.ArgumentTypeError, match="compiled for arguments"):
        kernel(a=X, b=X, y=X, z=X)


def integer_arithmetic(a, b):
    moved = np.concatenate([a, b])[::-1]
    return (
        a * b + 1 - b,
        np.maximum(a, b),
        rc.relu(a),
        abs(a),
        a.sum(),
        a.max(),
        a.sum(0),
        moved,
        a.astype(bool),
    )


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "uint64"])
def test_integers_are_exact(rng, dtype):
    limits = np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 3, 67), dtype, endpoint=True)
    assert_as_plain(integer_arithmetic, a, b, engine=rc.jit)


def test_bools_go_in_and_out():
    mask = np.array([True, False, True])
    assert_as_plain(lambda m: (m + m, m[::-1] * m, m.sum(), m.max(), m + 1), mask, engine=rc.jit)
    assert_same(rc.concatenate([mask, mask]), np.concatenate([mask, mask]))
    assert_same(rc.maximum(np.int64([2**60 + 1, -1]), 0), np.int64([2**60 + 1, 0]))
    kernel, out = rc.jit(lambda m: m + m).lower(rc.Spec((None,), bool)).compile(), np.zeros(3, bool)
    assert kernel(mask, out=out) is out
    assert_same([out, kernel(mask)], [mask, mask])
    with pytest.raises(rc.ArgumentTypeError, match="m must hold bool"):
        kernel(np.uint8([2]))


def test_an_int_that_does_not_fit_is_refused():
    with pytest.raises(rc.TraceError, match="300 does not fit in uint8"):
        rc.jit(lambda x: x + 300)(np.uint8([1]))


def test_tensors_keep_their_own_spellings_and_types(torch):
    def f(x, n):
        scale = torch.tensor(2.0, dtype=torch.float64)
        types = x.dtype == torch.float32, n / 2, n * 0.5, n.sum(), x * n, scale * x, x * np.float64(2)
        return x.transpose(0, 1), x[None].transpose(-1, 0), x.permute(1, 0), x.amax(1), x.sum(()), types

    assert_as_plain(f, torch.tensor(X), torch.tensor(X).to(torch.uint8))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, held: x.max(1),
        lambda x, held: x.squeeze(dim=0),
        lambda x, held: x.size(0),
        lambda x, held: held.add_(x),
        lambda x, held: operator.iadd(held, x),
        lambda x, held: (x * held, held.zero_()),
        lambda x, held: (x * held, held.numpy().fill(0)),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_what_tensors_would_do_differently_is_refused(torch, f, inference):
    with torch.inference_mode(inference), pytest.raises(rc.TraceError, match="test_plain_equality"):
        held = torch.tensor(X)
        rc.jit(lambda x: f(x, held))(torch.tensor(X))


def test_a_tensor_with_no_axes_is_an_int(torch):
    x, boxes = torch.rand(1, 2, 4, 4), torch.tensor([[0, 0, 0, 3, 3.0]])
    rows = torch.tensor(2)
    for _ in range(2):
        size = (rows, torch.tensor(1))
        assert rc.roi_align(x, boxes, size, 1.0, torch.tensor(2)).shape == (1, 2, int(rows), 1)
        rows += 1
