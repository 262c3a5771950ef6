"""Calls that skip tracing: those that users write do, and none can tell that it did."""

import gc
import math
import operator
import random
import types
import weakref
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_close

import roicomp as rc
from roicomp.frontend import execution, repeats
from roicomp.frontend.tracing import Trace

X = np.array([1, 2, 3], "float32")
MAPS = np.arange(32, dtype="float32").reshape(1, 2, 4, 4) / 8
BOXES = np.array([[0, 0, 0, 3, 2]], "float32")
WEIGHTS = np.array([2, 3, 4], "float32")
LARGE = np.ones(repeats.MAX_BYTES, "float32")
TABLE = {"gains": [2.0], "weights": WEIGHTS}
GAIN = 2.0
WARM = 4
"""Calls after which one that can repeat does."""

Pair = namedtuple("Pair", "first second")


@pytest.fixture
def traces(monkeypatch):
    """Grows with each trace."""
    started, enter = [], Trace.__enter__
    monkeypatch.setattr(Trace, "__enter__", lambda trace: started.append(1) or enter(trace))
    return started


def warmed(f, *args, **kwargs):
    for _ in range(WARM):
        result = f(*args, **kwargs)
    return result


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert_close(actual, expected)
    else:
        assert actual == expected


def scaled(x, gain=2.0):
    return x * gain


def power(x, n):
    return x if n == 1 else x * power(x, n - 1)


@rc.jit
def weighted(x):
    return x * WEIGHTS


@dataclass
class Layer:
    weights: np.ndarray
    gain: float = 2.0

    def helper(self, x):
        return x * self.gain

    @rc.jit
    def apply(self, x):
        return self.helper(x) * self.weights


LAYER = Layer(WEIGHTS)

USUAL = {
    "nested": (lambda a: a["x"][0] * a["y"].second, ({"x": [X], "y": Pair(None, X)},), {}),
    "ordered": (lambda a: a["x"] * 2.0, (OrderedDict(x=X),), {}),
    "static": (lambda x, n, on, how: x * n if on and how == "mul" else x, (X, 2, True, "mul"), {}),
    "keywords": (lambda *, b, a: a - b, (), {"b": X, "a": WEIGHTS}),
    "numpy_float": (scaled, (X, np.float32(3)), {}),
    "function_argument": (lambda x, f: f(x), (X, weighted), {}),
    "results": (lambda x: {"pair": Pair(x * 2.0, "two"), "rest": [None, x]}, (X,), {}),
    "helpers": (lambda x: scaled(power(x, 2)), (X,), {}),
    "partial": (partial(scaled, gain=WEIGHTS), (X,), {}),
    "jit": (lambda x: weighted(x), (X,), {}),
    "op": (rc.relu, (X,), {}),
    "grad": (lambda x: rc.grad(lambda y: weighted(y).sum())(x), (X,), {}),
    "vjp": (lambda x: rc.vjp(scaled, x)[1](x), (X,), {}),
    "libraries": (lambda x: np.maximum(x, math.sqrt(4)).astype(np.float32) * np.float32(2), (X,), {}),
    "made_array": (lambda x: x * np.arange(3, dtype="float32"), (X,), {}),
    "large_array": (lambda x: LARGE * x.sum() / len(LARGE), (X,), {}),
    "computed_array": (lambda x: x * (1 / WEIGHTS) * float(WEIGHTS[0]) + rc.relu(LARGE).max(), (X,), {}),
    "containers": (lambda x: x * TABLE["gains"][0] * TABLE["weights"], (X,), {}),
    "method": (LAYER.apply, (X,), {}),
    "comprehension": (lambda x: sum([x * gain for gain in (1.0, GAIN)]), (X,), {}),
}


@pytest.mark.parametrize("name", USUAL)
def test_usual_calls_repeat(traces, name):
    f, args, kwargs = USUAL[name]
    warmed(rc.jit(f), *args, **kwargs)
    traces.clear()
    result = rc.jit(f)(*args, **kwargs)
    assert not traces
    assert_same(result, rc.interpret(f)(*args, **kwargs))


def test_a_repeat_reads_new_elements_and_floats(traces):
    weights = WEIGHTS.copy()
    f = rc.jit(lambda x, gain: x * gain * weights)
    warmed(f, X, 1.0)
    traces.clear()
    weights += 1
    assert_array_equal(f(X + 1, 2.0), (X + 1) * 2 * weights)
    weights = WEIGHTS * 5
    assert_array_equal(f(X, 3.0), X * 3 * weights)
    assert not traces


def test_gradients_repeat_with_a_new_lambda_each_time(traces):
    def both(x, weights):
        y, pull = rc.vjp(lambda x: {"y": x * x * weights}, x)
        return y["y"], pull({"y": x})[0], rc.grad(lambda x: (x * weights).sum())(x)

    warmed(both, X, WEIGHTS)
    traces.clear()
    assert_same(both(WEIGHTS, X), (WEIGHTS**2 * X, 2 * WEIGHTS**2 * X, X))
    assert not traces


def test_a_pull_repeats_where_its_function_is_traced(traces):
    def gradient():
        return rc.vjp(lambda x: id(x) and x * 2.0, X)[1](X)

    warmed(gradient)
    traces.clear()
    assert_same(gradient(), (2 * X,))
    assert len(traces) == 1


DIFFERENT_ARGUMENTS = {
    "int": (lambda x, n: x * n, (X, 2), (X, 3)),
    "int_and_bool": (lambda x, n: (x, str(n)), (X, 1), (X, True)),
    "string": (lambda x, s: (x, s), (X, "a"), (X, "b")),
    "numpy_int": (lambda x, n: x * n, (X, np.int64(2)), (X, np.int64(3))),
    "dtype": (lambda x, t: x.astype(t), (X, np.dtype("float32")), (X, np.dtype("float64"))),
    "element": (scaled, (X,), (X.view("int32"),)),
    "shape": (scaled, (X,), (X[:2],)),
    "strides": (scaled, (X,), (X[::-1],)),
    "byte_order": (scaled, (X,), (X.astype(X.dtype.newbyteorder()),)),
    "unaligned": (scaled, (X,), (np.rec.fromarrays([X, X.astype("uint8")]).f0.view(np.ndarray),)),
    "number": (lambda x, k: x * k.number, (X, 2.0), (X, 3.0)),
    "float_and_array": (scaled, (X, 2.0), (X, np.float64(2))),
    "container": (lambda a: a, ([X],), ((X,),)),
    "nesting": (lambda a: a, ([[X], X],), ([[X, X]],)),
    "position": (lambda a: a, ([X, 1],), ([1, X],)),
    "keys": (lambda a: a, ({"a": X},), ({"b": X},)),
    "table": (lambda x, t: x * t[0], (X, [[1.0, 2.0, 3.0]]), (X, [[4.0, 5.0, 6.0]])),
    "function": (lambda x, f: f(x), (X, np.exp), (X, np.sqrt)),
}


@pytest.mark.parametrize("name", DIFFERENT_ARGUMENTS)
def test_other_arguments_are_another_call(name):
    f, *calls = DIFFERENT_ARGUMENTS[name]
    for args in calls:
        assert_same(warmed(rc.jit(f), *args), rc.interpret(f)(*args))


def test_keywords_go_by_name():
    f = rc.jit(lambda a=0.0, b=0.0: a - b)
    assert_array_equal(warmed(f, a=X, b=WEIGHTS), X - WEIGHTS)
    assert_array_equal(f(b=WEIGHTS, a=X), X - WEIGHTS)
    assert_array_equal(warmed(f, a=X), X)
    assert_array_equal(f(b=X), -X)


# Each program defines f, and each change alters what it computes.
CHANGES = {
    "global": ("k = 2.0\nf = lambda x: x * k", "k = 3.0"),
    "sign_of_zero": ("k = 0.0\nf = lambda x: x * math.copysign(2, k)", "k = -0.0"),
    "numpy_float": ("k = np.float32(2)\nf = lambda x: x * k", "k = np.float32(3)"),
    "cell": ("f = (lambda k: lambda x: x * k)(2.0)", "f.__closure__[0].cell_contents = 3.0"),
    "inner_function": ("k = 2.0\nf = lambda x: [x * k for _ in 'a'][0]", "k = 3.0"),
    "shadowed_builtin": ("f = lambda x: x * abs(2.0)", "abs = lambda k: 3.0"),
    "code": ("f = lambda x: x * 2.0", "f.__code__ = (lambda x: x * 3.0).__code__"),
    "default": ("f = lambda x, k=2.0: x * k", "f.__defaults__ = (3.0,)"),
    "keyword_default": ("f = lambda x, *, k=2.0: x * k", "f.__kwdefaults__['k'] = 3.0"),
    "helper": ("k = 2.0\ng = lambda x: x * k\nf = lambda x: g(x)", "k = 3.0"),
    "jit": ("k = 2.0\ng = rc.jit(lambda x: x * k)\nf = lambda x: g(x)", "k = 3.0"),
    "argnums": (
        "h = lambda a, b: (a * b * b).sum()\ng = rc.grad(h)\nf = lambda x: g(x, x)",
        "g = rc.grad(h, 1)",
    ),
    "partial": ("g = partial(scaled, gain=2.0)\nf = lambda x: g(x)", "g.keywords['gain'] = 3.0"),
    "list": ("k = [2.0]\nf = lambda x: x * k[0]", "k[0] = 3.0"),
    "dict": ("k = {'a': (2.0,)}\nf = lambda x: x * k.get('a', (3.0,))[0]", "k['b'] = k.pop('a')"),
    "same_list": ("a, b = [], []\nf = lambda x: x * (3.0 if a is b else 2.0)", "b = a"),
    "same_tuple": ("a, b = (GAIN,), (GAIN,)\nf = lambda x: x * (3.0 if a is b else 2.0)", "b = a"),
    "class": ("k = 2.0\ndef f(x):\n class C: gain = k\n return x * C.gain", "k = 3.0"),
    "set": ("k = {2.0}\nf = lambda x: x * max(k)", "k.add(3.0)"),
    "list_subclass": (
        "class L(list):\n def __getitem__(s, i): return k\nk, g = 2.0, L()\nf = lambda x: x * g[0]",
        "k = 3.0",
    ),
    "tuple_subclass": (
        "class T(Pair):\n def __getitem__(s, i): return k\nk, g = 2.0, T(0, 0)\nf = lambda x: x * g[0]",
        "k = 3.0",
    ),
    "tuple_default": ("T = namedtuple('T', 'w', defaults=[w])\nf = lambda x: x * (1 / T().w)", "w += 1"),
    "module": ("m = types.ModuleType('m')\nm.k = 2.0\nf = lambda x: x * m.k", "m.k = 3.0"),
    "whole_module": ("m = types.ModuleType('m')\nm.k = 2.0\nf = lambda x: x * [m][0].k", "m.k = 3.0"),
    "attribute": ("g = Layer(w)\nf = lambda x: x * g.gain", "g.gain = 3.0"),
    "whole_object": ("g = Layer(w)\nf = lambda x: x * g.weights * [g][0].gain", "g.gain = 3.0"),
    "method": ("g = Layer(w)\nf = g.apply", "g.gain = 3.0"),
    "class_attribute": ("class C: k = 2.0\ng = C()\nf = lambda x: x * g.k", "C.k = 3.0"),
    "function_attribute": ("g = lambda: 0\ng.k = 2.0\nf = lambda x: x * g.k", "g.k = 3.0"),
    "jit_attribute": ("g = rc.jit(scaled)\ng.k = 2.0\nf = lambda x: x * g.k", "g.k = 3.0"),
    "partial_attribute": ("g = partial(scaled)\ng.k = 2.0\nf = lambda x: x * g.k", "g.k = 3.0"),
    "special_attribute": ("k, g = 2.0, lambda: 0\nf = lambda x: x * g.__globals__['k']", "k = 3.0"),
    "import": (
        "def f(x):\n import random\n return x * random.Random(random.getstate()[1][-1]).random()",
        "random.random()",
    ),
    "impure_builtin": ("k = 2.0\nf = lambda x: x * globals()['k']", "k = 3.0"),
    "python_ufunc": ("k, g = 2.0, np.frompyfunc(lambda _: k, 1, 1)\nf = lambda x: x * g(0)", "k = 3.0"),
    "array_shape": ("f = lambda x: x * w", "w = w[:1] + 1"),
    "same_array": ("v = w\nf = lambda x: x * v + w", "v = w + 1"),
    "which_array": ("a, b = w, w + 1\nc = a\nf = lambda x: x * a * b + c", "c = b"),
    "computed_array": ("f = lambda x: x * (1 / w)", "w += 1"),
    "computed_by_numpy": ("f = lambda x: x * np.sqrt(w)", "w += 1"),
    "computed_from_two": ("v = w + 1\nf = lambda x: x * (w * v)", "v += 1"),
    "element": ("f = lambda x: x * float(w[0])", "w += 1"),
    "read_and_passed": ("f = lambda x: x * w + float(w.sum())", "w += 1"),
    "truth": ("w = w[:1]\nf = lambda x: x * (2.0 if w else 3.0)", "w *= 0"),
    "comparison": ("w = w[:1]\nf = lambda x: x * (3.0 if w == 0 else 2.0)", "w *= 0"),
    "text": ("f = lambda x: (x * 2.0, f'{w}')", "w += 1"),
    "unlisted_operator": ("f = lambda x: x * (w // 2)", "w += 2"),
    "view": ("f = lambda x: x * w[:]", "old, w = w, w.copy()\nold += 1"),
    "base": ("w[2] = w[0]\nv = w[:1]\nf = lambda x: x * v.base[-1]", "w[2] = 9"),
    "strided_view": ("w = np.arange(12, dtype='f')[::2]\nf = lambda x: x * w[::2]", "pass"),
    "other_elements_in_a_replica": ("f = lambda x: x * (w + w.flags.writeable)", "pass"),
    "other_array_in_a_replica": (
        "u, v = w + 0, w + 0\nf = lambda x: x * (u if w.flags.writeable else v)",
        "u += 1",
    ),
    "other_graph_in_a_replica": ("f = lambda x: x * 2.0 if w.flags.writeable else [x * 3.0]", "pass"),
    "inequality": ("w = w[:1]\nf = lambda x: x * (2.0 if w != 0 else 3.0)", "w *= 0"),
    "caught_read": (
        "def f(x):\n try: return x * max(2.0, float((w // 2)[0]))\n except TypeError: return x * 2.0",
        "w += 4",
    ),
    "type_test": ("f = lambda x: x * (float(w[0]) if isinstance(w, np.ndarray) else 2.0)", "w += 1"),
    "read_on_a_new_path": (
        "v = w * 0\nf = lambda x: x * (1 / w if v[0] else w)",
        "v += 1\nwarmed(jit, X)\nw += 1",
    ),
    "large_array": ("w = LARGE + 1\nf = lambda x: x * float(w[0])", "w += 1"),
    "exponent": ("w = np.array(2)\nf = lambda x: x**w", "w += 1"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    program, change = CHANGES[name]
    scope = {**globals(), "w": WEIGHTS.copy(), "types": types, "random": random}
    exec(program, scope)
    scope["jit"] = f = rc.jit(scope["f"])
    warmed(f, X)
    exec(change, scope)
    expected = rc.interpret(scope["f"])(X)
    for _ in range(WARM):
        assert_same(f(X), expected)


# Each f adds 1 to what `count()` gives, once `reset()` has run.
EFFECTS = {
    "append": "log = []\nf = lambda x: log.append(1) or x\ncount, reset = log.__len__, log.clear",
    "item": "d = {}\ndef f(x): d['n'] = 1; return x\ncount, reset = d.__len__, d.clear",
    "global": "n = 0\ndef f(x): global n; n = 1; return x\n"
    "count, reset = lambda: n, partial(exec, 'n = 0', globals())",
    "nonlocal": "def g(n=0):\n def f(x): nonlocal n; n = x; return x\n return f\nf = g()\n"
    "cell = f.__closure__[0]\n"
    "count, reset = lambda: cell.cell_contents is not file, partial(setattr, cell, 'cell_contents', file)",
    "attribute": "g = lambda: 0\ndef f(x): g.__doc__ = 1; return x\n"
    "count, reset = lambda: g.__doc__, partial(setattr, g, '__doc__', 0)",
    "deleted_global": "def f(x): global n; del n; return x\n"
    "count, reset = lambda: 'n' not in globals(), partial(globals().update, n=0)",
    "deleted_attribute": "g = lambda: 0\ndef f(x): del g.__doc__; return x\n"
    "count, reset = lambda: g.__doc__ is None, partial(setattr, g, '__doc__', 0)",
    "pickle": "f = lambda x: w.dump(path) or x\ncount, reset = file.exists, partial(file.unlink, True)",
    "array": "def f(x): w[0] = 1; return x",
    "array_in_place": "def f(x): v = w; v += 1; return x",
    "ufunc_at": "f = lambda x: np.add.at(w, 0, 1) or x",
    "swap": "a = w + 1\nd = [w, a]\nf = lambda x: d.reverse() or x\n"
    "count, reset = lambda: d[0][0], partial(d.__setitem__, slice(2), [w, a])",
    "callback": "log = []\ng = partial(log.append, 1)\nf = lambda x: g() or x\n"
    "count, reset = log.__len__, log.clear",
    "file": "f = lambda x: w.tofile(path) or x\ncount, reset = file.exists, partial(file.unlink, True)",
    "property": "class C:\n @property\n def k(s): w[0] += 1; return 1\ng = C()\nf = lambda x: g.k and x",
    "getattr": "class C:\n def __getattr__(s, n): w[0] += 1; return 1\ng = C()\nf = lambda x: g.k and x",
    "getattribute": "class C:\n k = 1\n def __getattribute__(s, n): w[0] += n == 'k'; return 1\n"
    "g = C()\nf = lambda x: g.k and x",
}


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_happens_once_at_every_call(tmp_path, name):
    w, file = np.zeros(1), tmp_path / "saved"
    scope = {"np": np, "partial": partial, "w": w, "file": file, "path": str(file)}
    scope |= {"count": partial(operator.getitem, w, 0), "reset": partial(w.fill, 0)}
    exec(EFFECTS[name], scope)
    f = rc.jit(scope["f"])
    for _ in range(WARM + 1):
        scope["reset"]()
        f(X)
        assert scope["count"]() == 1


def test_random_numbers_are_drawn_at_every_call():
    f = rc.jit(lambda x: x * np.random.rand(3).astype("float32"))
    assert len({f(X).tobytes() for _ in range(WARM + 1)}) == WARM + 1


def test_a_list_that_is_returned_is_new():
    f = rc.jit(lambda x: (x, [[1, 2]]))
    warmed(f, X)[1].clear()
    assert f(X)[1] == [[1, 2]]


def test_float_arguments_are_checked_at_every_call():
    soft = rc.jit(lambda x, t: rc.spatial_softmax(x, t))
    warmed(soft, MAPS, 1.0)
    for bad in (0.0, math.inf, math.nan):
        with pytest.raises(rc.ArgumentError, match="temperature must be finite and positive"):
            soft(MAPS, bad)
    pyramid = rc.jit(lambda x, boxes, a, b: rc.multiscale_roi_align([x, x, x], boxes, 1, [a, b, 0.25]))
    warmed(pyramid, MAPS, BOXES, 1.0, 0.5)
    for scales in ((0.5, 1.0), (1.0, 0.125)):
        with pytest.raises(rc.ArgumentError, match="finest"):
            pyramid(MAPS, BOXES, *scales)


def test_a_lowered_kernel_checks_its_float_arguments():
    kernel = rc.jit(lambda x, t: rc.spatial_softmax(x, t)).lower(MAPS, 1.0).compile()
    for bad in (0.0, math.nan, -1, np.float32(0)):  # a first call, a repeat, and numbers that are converted
        with pytest.raises(rc.ArgumentError, match="temperature must be finite and positive"):
            kernel(MAPS, bad)
        assert_close(kernel(MAPS, 2.0), rc.spatial_softmax(MAPS, 2.0))
    with pytest.raises(rc.ArgumentTypeError, match="t must be a number"):
        kernel(MAPS, X)


def test_each_schedule_and_engine_has_its_own_repeats(traces):
    warmed(rc.jit(scaled), X)
    for other in (rc.jit(scaled, schedule=rc.Schedule()), rc.interpret(scaled), rc.interpret(scaled)):
        traces.clear()
        other(X)
        assert traces


def test_a_pull_belongs_to_its_own_call():
    weights = WEIGHTS

    def f(a, b):
        return a * b * weights

    warmed(lambda: rc.vjp(f, X, X + 1, argnums=0)[1](X))
    pulls = [rc.vjp(f, X, X + 1, argnums=k)[1] for k in (0, 1)]
    weights = None
    assert_same([pull(X) for pull in pulls], [(X * (X + 1) * WEIGHTS,), (X * X * WEIGHTS,)])


def test_pulls_of_two_functions_differ():
    for gain in (2.0, 3.0):
        assert_same(warmed(rc.vjp(partial(scaled, gain=gain), X)[1], X), (gain * X,))


def test_pulls_of_one_graph_nest_like_their_own_arguments_and_results():
    assert_same(warmed(rc.vjp(lambda a: a[0] * 2.0, [X])[1], X), ([2 * X],))
    assert_same(rc.vjp(lambda a: a[0] * 2.0, (X,))[1](X), ((2 * X,),))
    assert_same(warmed(rc.vjp(lambda x: (x * 2.0, None), X)[1], (X, None)), (2 * X,))
    assert_same(rc.vjp(lambda x: (None, x * 2.0), X)[1]((X, None)), (0 * X,))


def test_a_lowered_kernel_checks_each_new_form():
    kernel = rc.jit(lambda x, n: x * n).lower(X, 2).compile()
    strided = np.arange(6, dtype="float32")[::2]
    for x in (X, strided, X[:2]):
        assert_array_equal(warmed(kernel, x, 2), 2 * x)
    with pytest.raises(rc.ArgumentError, match="compiled for 2"):
        kernel(X, 3)


def test_a_repeat_keeps_no_array_alive():
    def call():
        x, passed, read, returned, inner = (X.copy() for _ in range(5))
        warmed(lambda: rc.vjp(lambda x, g: (g(x), returned), x, lambda x: x * inner)[1]((x, None)))
        warmed(lambda: rc.vjp(lambda x: x * passed * read[:], x)[1](x))
        return [weakref.ref(array) for array in (x, passed, read, returned, inner)]

    arrays = call()
    gc.collect()
    assert [array() for array in arrays] == [None] * 5


def test_a_large_array_that_tracing_makes_is_not_kept(traces):
    f = rc.jit(lambda x: x.sum() * np.ones(2**14, "float32"))
    warmed(f, X)
    traces.clear()
    f(X)
    assert traces


def test_the_repeats_are_bounded(monkeypatch):
    monkeypatch.setattr(execution, "MAX_LAUNCHES", 8)
    f = rc.jit(lambda x, n: (x, n))
    assert [f(X, n)[1] for n in range(20)] == list(range(20))
    assert len(execution._launches) <= 8


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_tensors_repeat_with_and_without_autograd(torch, traces):
    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.ones(3))

        @rc.jit
        def forward(self, x):
            return x * self.weights * WEIGHTS

    head, x = Head(), torch.tensor(X)
    with torch.no_grad():
        assert not warmed(head, x).requires_grad
    traces.clear()
    head.weights = torch.nn.Parameter(torch.full((3,), 2.0))
    head(x.requires_grad_()).sum().backward()
    assert not traces
    assert_array_equal(x.grad, 2 * WEIGHTS)
    assert_array_equal(head.weights.grad, X * WEIGHTS)


def test_what_python_computes_from_a_tensor_is_computed_at_every_call(torch):
    weights = torch.ones(3)
    f = rc.jit(lambda x: x * weights.exp())
    warmed(f, X)
    weights.zero_()
    assert_array_equal(f(X), X)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tensors_that_only_look_alike_do_not_repeat(torch):
    f, x = rc.jit(scaled), torch.tensor(X)
    warmed(f, x)
    assert_array_equal(f(torch._neg_view(x)), -2 * X)
    assert f(x.to("meta")).is_meta
    assert_array_equal(f(torch.tensor(X).repeat_interleave(2)[::2]), 2 * X)
    assert_array_equal(torch.vmap(f)(torch.stack([x, 2 * x])), [2 * X, 4 * X])
    with pytest.raises(rc.TraceError, match="cannot record"):
        torch.jit.trace(lambda x: f(x), x)


def test_a_mode_sees_a_call_that_has_repeated(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    f, x = rc.jit(scaled), torch.tensor(X)
    warmed(f, x)
    assert_array_equal(make_fx(lambda x: f(x))(x)(2 * x), 4 * X)


def test_an_array_beside_tensors_may_become_read_only(torch):
    f, x, strided = rc.jit(scaled), torch.tensor(X), np.arange(6, dtype="float32")[::2]
    warmed(f, x, strided)
    strided.flags.writeable = False
    assert_array_equal(f(x, strided), X * strided)
