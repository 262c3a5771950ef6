"""Tracing: graphs compute what NumPy does, freeze nothing by surprise, and refuse the rest."""

import gc
import inspect
import itertools
import math
import pickle
import subprocess
import sys
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roicomp as rc
from roicomp.lowering.to_roi import build_module
from roicomp.runtime.arrays import numpy_dtype
from tests.support import assert_close, in_layout, noise, random_corners


def graph_of(f, *args):
    trace, results = rc.jit(f).trace(args, {})
    return trace.graph(results.tensors)


def ir_of(f, *args):
    return str(build_module(graph_of(f, *args)))


def scene(rng, images=2, height=9, width=11, count=3):
    shape = (images, 3, height, width)
    return noise(rng, shape), random_corners(rng, count, shape).astype("float32")


@rc.jit
def head(x, boxes, scale=1.0):
    return rc.relu(rc.roi_align(x, boxes, 2, scale)).mean(axis=(2, 3))


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @rc.jit
    def scale(self, x):
        return x * self.factor


def double(x):
    return 2 * x


EXPRESSIONS = {
    "arithmetic": lambda a, b: (a + b) * (2 - a) / (b * b + 1) - (-a) + 3 / (1 + a**2),
    "numpy_on_the_left": lambda a, b: np.arange(5, dtype="float32") - a * np.float32(2),
    "ufuncs": lambda a, b: np.maximum(np.exp(a), np.sqrt(np.abs(b))) + np.minimum(a, 0) + np.square(b),
    "powers": lambda a, b: a**3 + a**0 + (b * b + 1) ** -2 + (b * b) ** 0.5,
    "clip": lambda a, b: np.clip(a, -0.5, b) + a.clip(max=0.1),
    "reductions": lambda a, b: a.sum(axis=0) * a.max(axis=(0, -1), keepdims=True) - np.mean(a),
    "reshape": lambda a, b: a.reshape(a.shape[0], -1).reshape((-1, 2, a.shape[2])),
    "transpose": lambda a, b: a.transpose(1, -1, 0) + a.T.transpose((1, 0, 2)),
    "indexing": lambda a, b: a[1, ::-1, None, 1:-1] + a[..., -2:, ::2][0, :1] * b[-1],
    "joins": lambda a, b: np.concatenate([a, np.stack([b[:, 0], b[:, 0]])[..., None] + a[..., :2]], axis=-1),
    "sizes": lambda a, b: a[:, : a.shape[1] // 2 + 1] / a.shape[0] + (a.shape[2] - 8) // 2 + a.size % 7,
    "casts": lambda a, b: (a * 9).astype("int16").astype(np.float64) + b.astype("float16"),
}


@pytest.mark.parametrize("engine", [rc.interpret, rc.jit], ids=["interpreted", "compiled"])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions_match_numpy(rng, engine, name):
    a, b = noise(rng, (2, 3, 5)), noise(rng, (3, 1))
    assert_close(engine(EXPRESSIONS[name])(a, b), EXPRESSIONS[name](a, b))


@pytest.mark.parametrize("length", [0, 1, 4])
def test_every_slice_of_a_dynamic_axis_matches_numpy(length):
    bounds = [None, -9, -2, 0, 1, 9]
    slices = [slice(*s) for s in itertools.product(bounds, bounds, [1, 3, -1, -2])]
    x = np.arange(length, dtype="int32")
    for actual, index in zip(rc.interpret(lambda x: [x[s] for s in slices])(x), slices):
        assert_array_equal(actual, x[index], str(index), strict=True)


def test_box_columns_unpack_and_stack(rng):
    def grow(boxes):
        image, x1, y1, x2, y2 = boxes.T
        return np.stack([image, x1 - 1, y1 - 1, x2 + 1, y2 + 1], axis=1)

    boxes = scene(rng)[1]
    assert_array_equal(rc.interpret(grow)(boxes), grow(boxes), strict=True)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("uint8", 0.5, "float64"),
        ("int64", "int32", "int64"),
        ("uint8", "bfloat16", "bfloat16"),
        ("int16", "bfloat16", "float32"),
        ("int32", "float64", "float64"),
        ("float16", 0.5, "float16"),
        ("float16", "bfloat16", "float32"),
        ("float32", np.float64(0.5), "float64"),
    ],
)
def test_type_promotion(a, b, expected):
    other = np.ones(2, numpy_dtype(b)) if isinstance(b, str) else b
    assert rc.interpret(lambda a, b: a * (b * 2))(np.ones(2, numpy_dtype(a)), other).dtype == expected


def test_an_elementwise_result_keeps_channels_last(rng):
    x = in_layout(scene(rng)[0], "channels_last")
    f = rc.interpret(lambda x, mean: mean - x)
    assert f(x, noise(rng, (3, 1, 1))).strides == x.strides
    assert f(x[:1], noise(rng, x.shape)).flags.c_contiguous


def test_sizes_and_scales_do_not_change_the_graph(rng):
    mean = noise(rng, (1, 3, 1, 1))

    def f(x, boxes, scale):
        pooled = rc.roi_align(x, boxes[::-1] * boxes[:, :1], 2, scale / 2) - mean
        return pooled.reshape(boxes.shape[0], -1) / x.shape[2], rc.spatial_soft_argmax(x, scale)

    sizes = [(2, 9, 11, 3), (1, 1, 1, 1), (3, 4, 5, 0), (5, 3, 3, 5)]
    assert len({graph_of(f, *scene(rng, *size), 1.0 + size[0]) for size in sizes}) == 1


def test_the_shape_for_a_backward_pass_does_not_change_the_graph(rng):
    grad, boxes = noise(rng, (3, 3, 2, 2)), scene(rng)[1]
    shapes = [(2, 3, 9, 11), (4, 3, 1, 1)]
    assert len({graph_of(rc.roi_align_backward, grad, boxes, shape) for shape in shapes}) == 1


def test_constants_that_compare_equal_stay_distinct():
    x = np.ones(1, "float32")
    graphs = [graph_of(lambda x, c=c: x / c, x) for c in (0.0, -0.0, float("nan"), float("nan"))]
    assert len(set(graphs)) == len(set(map(repr, graphs))) == 3
    assert rc.interpret(lambda x: (x / 0.0, x / -0.0))(x) == (np.inf, -np.inf)


def test_ir_has_names_and_no_repeated_or_unused_op(rng):
    def f(features, rois):
        rc.roi_pool(features, rois, 2)
        return rc.roi_align(features, rois, 2) + rc.roi_align(features, rois, 2)

    text = ir_of(f, *scene(rng))
    assert "%features" in text and text.count("roi.align") == 1 and "roi.pool" not in text


def test_closed_over_state_is_read_at_every_call():
    scaler, x = Scaler(np.full(2, 2.0)), np.ones(2)
    assert_array_equal(scaler.scale(x), [2, 2])
    scaler.factor[0] = 5
    assert_array_equal(scaler.scale(x), [5, 2])
    scaler.factor = np.full(2, 7.0)
    assert_array_equal(scaler.scale(x), [7, 7])
    for scaler.factor in (2.0, 3.0):
        assert_array_equal(scaler.scale(x), scaler.factor * x)


def test_nested_arguments_and_results():
    Pair = namedtuple("Pair", "first second")

    def f(maps, *, gains, label):
        total = sum(x * gain for x, gain in zip(maps.values(), gains))
        return {"pair": Pair(total, maps["a"]), "rest": [label, None, total.shape[0]]}

    a = np.ones(3)
    result = rc.interpret(f)({"a": a, "b": 2 * a}, label="sum", gains=[0.5, 2])
    assert_array_equal(result["pair"].first, 4.5 * a)
    assert_array_equal(result["pair"].second, a)
    assert not np.shares_memory(result["pair"].second, a)
    assert result["rest"] == ["sum", None, 3]


def test_ops_on_closed_over_arrays_join_the_graph(rng):
    x, boxes = scene(rng)
    assert "roi.align" in ir_of(lambda: head(x, boxes))


def test_eager_elementwise_functions(rng):
    a = noise(rng, (2, 3))
    assert_array_equal(rc.maximum(a, 0.25), np.maximum(a, np.float32(0.25)), strict=True)
    assert_array_equal(rc.concatenate([a, a[:1]]), np.concatenate([a, a[:1]]), strict=True)


def test_a_lowered_kernel_takes_other_sizes_and_binds_hidden_arrays(rng):
    bias = np.zeros(3, "float32")
    f = rc.jit(lambda x, boxes, size: [rc.roi_align(x, boxes, size).mean(axis=(2, 3)) + bias])
    kernel = f.lower(rc.Spec((None, 3, None, None)), rc.Spec((None, 5)), 2).compile()
    bias += 1
    x, boxes = scene(rng)
    assert_close(kernel(x, boxes, 2)[0], rc.interpret(f)(x, boxes, 2)[0])
    assert len(kernel.inputs) == 2 and kernel.workspace_size(x, boxes, 2) >= 0
    with pytest.raises(rc.ArgumentError, match="compiled for 2 where it got 3"):
        kernel(x, boxes, 3)
    with pytest.raises(rc.ArgumentTypeError, match="compiled for arguments"):
        kernel(x, boxes)
    with pytest.raises(rc.Error):
        kernel(x[:, :2].copy(), boxes, 2)


def test_specs_are_only_for_lowering():
    with pytest.raises(rc.ArgumentTypeError, match="lower"):
        rc.jit(double)(rc.Spec((3,)))
    with pytest.raises(rc.ArgumentError, match="input needs a static size on axis 1"):
        head.lower(rc.Spec((1, None, 8, 8)), rc.Spec((None, 5)))


def test_functions_pickle():
    assert pickle.loads(pickle.dumps(head)) is head
    x = np.ones(2)
    assert_array_equal(pickle.loads(pickle.dumps(rc.interpret(double)))(x), [2, 2])
    assert_array_equal(pickle.loads(pickle.dumps(Scaler(3 * x).scale))(x), [3, 3])
    assert pickle.loads(pickle.dumps(rc.grad(double)))(np.array(1.0)) == 2


def test_threads_trace_at_once(rng):
    scenes = [scene(rng, count=count) for count in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: head(*arrays, 0.5), scenes))
    for result, arrays in zip(results, scenes):
        assert_allclose(result, rc.interpret(head)(*arrays, 0.5), atol=1e-5)


def test_a_call_keeps_no_array_alive(rng):
    x, boxes = scene(rng)
    head(x.copy(), boxes, 0.5)
    alive = weakref.ref(x)
    gc.disable()
    try:
        head(x, boxes[:2], 0.5)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_warm_process_imports_neither_xdsl_nor_a_framework():
    script = (
        "import sys, numpy as np, roicomp as rc\n"
        "x = np.ones(3)\n"
        "assert rc.relu(x).sum() == 3 and rc.jit(rc.grad(lambda x: x.sum()))(x).sum() == 3\n"
        "print(*{'xdsl', 'torch', 'jax'} & set(sys.modules))"
    )
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert outputs[0] in ("\n", "xdsl\n") and outputs[1] == "\n"


UNTRACEABLE = [
    lambda x: 1 if x.sum() else 0,
    lambda x: x[x > 0],
    lambda x: float(x[0]),
    lambda x: setattr(x * 2, "shape", (1, 3)),
    lambda x: x.astype(int)[0] * [1, 2],
    lambda x: np.clip(x, 0, 1, x),
    lambda x: np.asarray(x),
    lambda x: np.tan(x),
    lambda x: np.sort(x),
    lambda x: np.add.reduce(x),
    lambda x: x.argsort(),
    lambda x: x.sum(dtype="float64"),
    lambda x: x @ x,
    lambda x: 2 ** x.astype(int),
    lambda x: x[x],
    lambda x: {1.0: x}.get(x[0]),
    lambda x: x[x.argmax() :],
    lambda x: x.__setitem__(0, 1),
    lambda x: rc.roi_align(x[None, None, None], [[0, 0, 1, 1]], x[0]),
    lambda x: rc.roi_align(x[None, None, None], [[0, 0, 1, 1]], 1, out=np.ones((1, 1, 1, 1))),
]


@pytest.mark.parametrize("f", UNTRACEABLE)
def test_untraceable_code_names_its_line(f):
    with pytest.raises(rc.TraceError, match=f"test_tracing.py:{inspect.getsourcelines(f)[1]}: "):
        rc.jit(f)(np.ones(3))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x + x.T, r"shapes \[2, 3\] and \[3, 2\] do not broadcast"),
        (lambda x: x.reshape(4, -1), r"cannot reshape \[2, 3\] to \[4, -1\]"),
        (lambda x: x.reshape(-1, -1), "at most one -1"),
        (lambda x: x[:0].reshape(0, -1), "ambiguous"),
        (lambda x: x.sum(axis=2), "from -2 to 1, got 2"),
        (lambda x: x.sum(axis=(0, -2)), "at most once"),
        (lambda x: x[:0].max(), "no element"),
        (lambda x: x.transpose(0, 0), "each axis"),
        (lambda x: x[2], "index 2 is outside axis 0"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[::0], "step"),
        (lambda x: x[(None,) * 7], "more than 8 axes"),
        (lambda x: rc.concatenate([x, x.T]), "cannot concatenate"),
        (lambda x: object(), "returns arrays"),
    ],
)
def test_mistakes_are_found_while_tracing(f, message):
    with pytest.raises(rc.Error, match=message):
        rc.interpret(f)(np.ones((2, 3)))


@pytest.mark.parametrize(
    "use",
    [
        lambda leaked: leaked + 1,
        lambda leaked: leaked.shape[0] + 1,
        rc.relu,
        rc.interpret(double),
        lambda leaked: rc.interpret(lambda x: x * leaked)(np.ones(3)),
        lambda leaked: rc.interpret(lambda x: x.reshape(leaked.shape))(np.ones(3)),
    ],
)
def test_a_leaked_tracer_is_refused(use):
    leaks = []
    rc.interpret(leaks.append)(np.ones(3))
    with pytest.raises(rc.TraceError, match="leaked"):
        use(leaks[0])


def reads_sizes(x):
    n = x.shape[1]
    facts = [0] * n, n in {4}, n > 3, f"{n} {n / 3:.1f}", x.shape == (2, 4), n.bit_length(), math.trunc(n / 2)
    return sum(x[:, k] for k in range(n // 2)) / len(x), *facts


@pytest.mark.parametrize("shape", [(2, 4), (3, 3, 1, 2)])
def test_python_may_read_a_size(rng, shape):
    x = noise(rng, shape)
    (total, *facts), expected = rc.interpret(reads_sizes)(x), reads_sizes(x)
    assert_close(total, expected[0])
    assert tuple(facts) == expected[1:]


def test_a_lowered_kernel_takes_only_the_sizes_that_python_read():
    f = rc.jit(lambda x: x * np.array(x.shape[0] * 2))
    assert [spec.shape for spec in f.lower(np.ones((2, 3))).compile().inputs] == [(2, None)]
    with pytest.raises(rc.TraceError, match="put it in the Spec"):
        f.lower(rc.Spec((None, 3)))


def test_an_axis_is_static_only_where_an_op_needs_that(rng):
    assert len({graph_of(double, noise(rng, (2, rows, 3, 2))) for rows in (2, 3)}) == 1


def test_a_lowered_kernel_takes_a_list_of_numbers():
    kernel = rc.jit(lambda a: a + a).lower(np.ones((1, 2), np.float32)).compile()
    assert kernel([[1, 2.5]]).tolist() == [[2, 5]]


@pytest.mark.parametrize(
    "f",
    [
        lambda rows: rows + [[5.0, 6.0]],
        lambda rows: [[5.0, 6.0]] + rows[1:],
        lambda rows: rows[0] + rows[1],
        lambda rows: 2 * rows,
        lambda rows: rows * len(rows),
        lambda rows: rows[0] == rows[1],
    ],
)
def test_a_list_is_not_taken_for_an_array_where_their_operators_differ(f):
    with pytest.raises(rc.TraceError, match="arrives as an array"):
        rc.jit(f)([[1.0, 2.0], [3.0, 4.0]])


def test_a_list_meets_arrays_and_numpy_as_it_would():
    def f(rows, x):
        return rows + x, np.multiply(rows, 2), rows[1][0] * 2, np.concatenate([rows, rows]) * 2

    arguments = [[1.0, 2.0], [3.0, 4.0]], np.ones(2)
    for found, expected in zip(rc.jit(f)(*arguments), f(*arguments)):
        np.testing.assert_array_equal(found, expected)
