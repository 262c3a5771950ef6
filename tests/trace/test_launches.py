"""Launches are kept for calls of one form, and never serve a call of another."""

import gc
import math
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import roicomp as rc
from roicomp.runtime import launch_cache
from tests.support import assert_close
from tests.trace.test_plain_equality import assert_same

X = np.array([1, 2, 3], "float32")
MAPS = np.arange(32, dtype="float32").reshape(1, 2, 4, 4) / 8
BOXES = np.array([[0, 0, 0, 3, 2]], "float32")
WEIGHTS = np.array([2, 3, 4], "float32")


def scaled(x, gain=2.0):
    return x * gain


def warmed(f, *args):
    f(*args)
    return f(*args)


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


def test_a_pull_belongs_to_its_own_call():
    weights = WEIGHTS

    def f(a, b):
        return a * b * weights

    warmed(lambda: rc.vjp(f, X, X + 1, argnums=0)[1](X))
    pulls = [rc.vjp(f, X, X + 1, argnums=k)[1] for k in (0, 1)]
    weights = None
    assert_same([pull(X) for pull in pulls], [(X * (X + 1) * WEIGHTS,), (X * X * WEIGHTS,)])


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


def test_the_launches_are_bounded(monkeypatch):
    monkeypatch.setattr(launch_cache, "MAX_LAUNCHES", 8)
    assert [len(rc.jit(scaled)(np.ones(n, "float32"))) for n in range(20)] == list(range(20))
    assert len(launch_cache._launches) <= 8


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


def test_tensors_repeat_with_and_without_autograd(torch):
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
    head.weights = torch.nn.Parameter(torch.full((3,), 2.0))
    head(x.requires_grad_()).sum().backward()
    assert_array_equal(x.grad, 2 * WEIGHTS)
    assert_array_equal(head.weights.grad, X * WEIGHTS)
