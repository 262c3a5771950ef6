"""Up to the stated limits things work. Past them the refusal is clear, and needs little memory."""

import sys

import numpy as np
import pytest

import roicomp as rc
from roicomp.lowering import to_taps
from roicomp_dialects.limits import MAX_BINS, MAX_SAMPLING_RATIO
from tests.children import in_child
from tests.support import assert_close, noise

BOX = np.array([[0, 1, 1, 6, 7]], "float32")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a working cap on address space")
def test_refusals_under_a_memory_cap():
    def body():
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
        x, box = np.ones((1, 256, 8, 8), "float32"), np.array([[0, 1, 1, 6, 7]], "float32")

        def endless(x):
            while True:
                x = x + 1

        def scheduled(schedule):
            return rc.jit(lambda x, box: rc.roi_align(x, box, 256), schedule=schedule)(x, box)

        refusals = {
            "output_size must be from 0 to 16384": lambda: rc.roi_align(x, box, 10**9),
            "sampling_ratio must be at most 1024": lambda: rc.roi_align(x, box, 7, 1.0, 10**6),
            "input_shape must": lambda: rc.roi_align_backward(x, box, (2**30,) * 4),
            "at most 4096 ops": lambda: rc.jit(endless)(x),
            "factor must be an int from 1 to 256": lambda: rc.Schedule().unroll("c", factor=10**6),
            "would pass 50000 ops": lambda: scheduled(rc.Schedule().unroll("c", "p", "q")),
        }
        for message, call in refusals.items():
            with pytest.raises(rc.Error, match=message):
                call()
        with pytest.raises(MemoryError, match="GiB"):
            rc.roi_align(x, box, 16384)

    in_child(body)


def test_a_plan_is_not_placed_inside_itself_for_ever(rng):
    align = rc.jit(rc.roi_align, schedule=rc.Schedule().place_plan("b", on="plan"))
    with pytest.raises(rc.ScheduleError, match="no shared plan is read inside b"):
        align(noise(rng, (1, 1, 8, 8)), BOX, 2)


def test_a_program_with_too_many_ops_is_refused(monkeypatch):
    text = rc.jit(lambda x: x**64).lower(rc.Spec([4])).as_text("roi")
    monkeypatch.setattr(to_taps, "MAX_PROGRAM_OPS", 5)
    with pytest.raises(rc.IRError, match="at most 5 ops, got 6"):
        rc.parse(text)


@pytest.mark.parametrize(("size", "ratio"), [((1, MAX_BINS), -1), (2, MAX_SAMPLING_RATIO)])
def test_the_largest_options_work(rng, size, ratio):
    x = noise(rng, (1, 5, 8, 8))
    expected = rc.interpret(rc.roi_align)(x, BOX, size, 1.0, ratio)
    assert_close(rc.roi_align(x, BOX, size, 1.0, ratio), expected, slack=10)


def test_a_long_chain_is_cut_into_nests(rng):
    @rc.jit
    def chain(x):
        for _ in range(40):
            x = rc.sigmoid(x) * 3
        return x

    x = noise(rng, (37,))
    lowered = chain.lower(x)
    assert 1 < lowered.as_text("loops").count("simd.nest") < 10
    assert_close(lowered.compile()(x), rc.interpret(chain)(x))


def test_a_size_may_depend_on_hundreds_of_others():
    def widened(x):
        size = x.shape[0]
        for _ in range(1000):
            size = size + x.shape[0]
        return x.reshape(size // 1001)[::-1]

    assert rc.jit(widened)(np.arange(3.0)).tolist() == [2, 1, 0]
