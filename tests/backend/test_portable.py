"""What differs between systems: linking machine code, the calls that it makes, and sharing it among threads.

These tests start no process, so that they also run under an emulator.
"""

import llvmlite.binding as llvm
import numpy as np
import pytest

import roicomp as rc
from roicomp.backend import targets
from roicomp.runtime import launch, launch_cache, threads
from tests.backend.test_targets import KERNELS, case
from tests.support import assert_close


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_the_hosts_kernels_agree_with_the_interpreter_on_any_threads(name, rng, monkeypatch):
    f, arrays = case(name, rng)
    alone = f(*arrays)
    assert_close(alone, rc.interpret(f)(*arrays))
    monkeypatch.setattr(launch, "SHARED_ELEMENTS", 1)
    monkeypatch.setattr(threads, "_count", 3)
    launch_cache._launches.clear()
    np.testing.assert_array_equal(f(*arrays), alone)


def test_the_baseline_target_links_with_the_c_library():
    """Without later instructions, LLVM calls functions such as floorf."""
    target = "cpu:sse2" if targets.find_target("cpu").is_x86 else "cpu:neon"
    x, boxes = np.arange(40, dtype="float32").reshape(1, 1, 5, 8), np.array([[0, 0.5, 1, 6, 3.5]], "float32")
    f = rc.jit(lambda x, boxes: rc.roi_align(x, boxes, 2))
    kernel = f.lower(x, boxes, schedule=rc.Schedule(), target=target).compile()
    assert_close(kernel(x, boxes), rc.interpret(f)(x, boxes))


def test_apple_silicon_runs_neon_though_llvm_lists_no_features(monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin24.0.0")
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "apple-m1")
    monkeypatch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)
    monkeypatch.setattr(targets, "_host", targets._host.__wrapped__)
    assert targets.find_target("cpu:neon").runs_here and not targets.find_target("cpu:sse2").runs_here
    mach_o = b"\xcf\xfa\xed\xfe"
    assert rc.jit(rc.relu).lower(rc.Spec([None])).binary().code.startswith(mach_o)
