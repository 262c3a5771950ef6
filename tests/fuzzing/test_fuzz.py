"""Random programs, schedules and inputs against the interpreter, with every buffer against a guard page.

A case is one call of a kernel. `--cases=100000` runs more seeds, and many more cases for each kernel.
`--first-seed` moves on to seeds that have not been tried. If a test kills the process, `-v` shows its seed.
"""

import math
import os

import numpy as np
import pytest

from roicomp.passes import base
from tests.fuzzing import programs
from tests.fuzzing.harness import Trial
from tests.fuzzing.pictures import PictureTrial
from tests.fuzzing.points import PointTrial

pytestmark = pytest.mark.skipif(os.name != "posix", reason="guard pages need mprotect")

TESTS = 4


def pytest_generate_tests(metafunc):
    """Compiling costs as much as hundreds of cases, so seeds grow only as the root of the cases."""
    first, cases = metafunc.config.getoption("--first-seed"), metafunc.config.getoption("--cases")
    seeds = max(math.isqrt(cases) // 6, 1)
    metafunc.parametrize("seed", range(first, first + seeds))
    metafunc.parametrize("cases", [math.ceil(cases / seeds / TESTS)], ids=["cases"])


def test_the_default_schedule_runs_any_graph(seed, cases, monkeypatch):
    rng = np.random.default_rng([0, seed])
    trial = Trial(rng, programs.graph(rng), monkeypatch)
    trial.compile(static=0.3)
    for case in range(cases):
        if case % 2 and not trial.is_static:
            trial.check_random_shape(valid=False)
        else:
            trial.check_traced_shape()


@pytest.mark.slow
def test_a_schedule_is_refused_or_right(seed, cases, monkeypatch):
    rng = np.random.default_rng([1, seed])
    monkeypatch.setattr(base, "MAX_OPS", 5000)  # larger kernels take long to compile
    single = rng.random() < 0.7
    trial = Trial(rng, programs.one_op(rng) if single else programs.graph(rng), monkeypatch)
    trial.compile(scheduled=True)
    trial.check_traced_shape()
    for _ in range(cases - 1):
        trial.check_random_shape(valid=single)


@pytest.mark.slow
def test_one_kernel_takes_any_shapes_strides_and_boxes(seed, cases, monkeypatch):
    rng = np.random.default_rng([2, seed])
    trial = Trial(rng, programs.one_op(rng), monkeypatch)
    trial.compile()
    for case in range(cases):
        trial.check_random_shape(valid=True)
        if case % 8 == 0:
            trial.check_vast_boxes()


@pytest.mark.slow
def test_ops_that_read_operands_take_any_coordinates(seed, cases, monkeypatch):
    trial = PointTrial(np.random.default_rng([3, seed]), seed, monkeypatch)
    trial.compile(scheduled=trial.rng.random() < 0.2)
    for case in range(cases):
        trial.check_random_shape(valid=True)
        if case % 8 == 0:
            trial.check_vast_boxes()


@pytest.mark.slow
def test_ops_on_pictures_take_any_frames_and_boxes(seed, cases, monkeypatch):
    op = PictureTrial.OPS[seed % len(PictureTrial.OPS)]
    trial = PictureTrial(np.random.default_rng([4, seed]), op, monkeypatch)
    for _ in range(cases // 2):
        trial.check()
