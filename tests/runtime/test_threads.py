"""Threads, fork, Ctrl-C and the garbage collector. Each body runs in a process of its own."""

import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import roicomp as rc
from tests.children import in_child

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.mark.slow
def test_many_threads_compile_once_and_call_at_once(tmp_path):
    def body():
        from concurrent.futures import ThreadPoolExecutor

        from roicomp.backend.codegen import CodeGenerator

        built, binary = [], CodeGenerator.binary
        CodeGenerator.binary = lambda self: built.append(1) or binary(self)
        rc.set_num_threads(3)
        rng, together = np.random.default_rng(0), threading.Barrier(8)
        x = rng.random((1, 16, 150, 150), "float32")
        boxes = np.sort(rng.uniform(0, 150, (64, 4)).astype("float32"))
        functions = [rc.relu, rc.spatial_soft_argmax, lambda x: rc.roi_pool(x, boxes, 2)]

        def work(number):
            together.wait()
            mine = x + number
            return [{f(mine).tobytes() for _ in range(30)} for f in functions[:: -1 if number % 2 else 1]]

        with ThreadPoolExecutor(8) as pool:
            seen = list(pool.map(work, range(8)))
        for number, results in enumerate(seen):
            assert results[:: -1 if number % 2 else 1] == [{f(x + number).tobytes()} for f in functions]
        assert len(built) == len(functions)

    in_child(body, ROICOMP_CACHE_DIR=tmp_path)


def test_helper_threads_do_not_pile_up():
    def body():
        rc.set_num_threads(4)
        x = np.ones(2**19, "float32")
        for _ in range(3000):
            rc.relu(x)
        assert 1 < threading.active_count() <= 4

    in_child(body)


@pytest.mark.parametrize("busy_with", ["compiling", "calling"])
@posix
def test_fork_while_another_thread_is_busy(tmp_path, busy_with):
    def body(compiling):
        import warnings

        warnings.simplefilter("ignore", DeprecationWarning)  # of fork beside threads
        warnings.filterwarnings("ignore", "roicomp has compiled")  # which is the point here
        rc.set_num_threads(3)
        x, done = np.ones(2**19, "float32"), threading.Event()
        if not compiling:
            rc.relu(x)

        def keep_busy(k=0):
            while not done.is_set():
                k += 1
                assert (rc.jit(lambda x, k: x[:4] + k)(x, k) - k if compiling else rc.relu(x))[3] == 1

        (other := threading.Thread(target=keep_busy)).start()
        try:
            for round in range(4):
                time.sleep(0.03 * round)
                if not (child := os.fork()):
                    signal.alarm(30)
                    os._exit(int(not (rc.jit(lambda x, k: x * k)(x, round) == round).all()))
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
            other.join()

    in_child(body, busy_with == "compiling", ROICOMP_CACHE_DIR=tmp_path)


@posix
def test_ctrl_c_at_any_moment_of_a_threaded_call():
    def body():
        rc.set_num_threads(4)
        rng = np.random.default_rng(0)
        x = rng.random(2**21, "float32")
        other, expected = x + 1, rc.relu(x).copy()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finaliser
        for delay in rng.uniform(1e-5, 2e-3, 300):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    rc.relu(other)
                time.sleep(0.001)
            # A helper that went on writing to recycled memory would spoil this.
            assert np.array_equal(rc.relu(x), expected)

    in_child(body)


def test_a_process_can_exit_while_helpers_are_at_work():
    def body():
        from roicomp.runtime import threads

        run_shared = threads.run_shared

        def interrupted(entry, call, count, memory):
            def all_but_the_caller(call):
                if threading.current_thread() is threading.main_thread():
                    time.sleep(0.002)
                    sys.exit()
                entry(call)

            run_shared(all_but_the_caller, call, count, memory)

        threads.run_shared = interrupted
        rc.set_num_threads(4)
        rc.relu(np.ones(2**25, "float32"))
        raise AssertionError("the call was not shared")

    assert in_child(body) == ""


def test_a_lowered_program_can_die_in_a_reference_cycle():
    def body():
        lowered = rc.jit(rc.relu).lower(rc.Spec([None]))
        assert lowered.as_text("asm")
        lowered.cycle = lowered, lowered.compile()
        del lowered
        assert gc.collect()

    in_child(body)
