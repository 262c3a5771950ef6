"""Cases that other projects publish in their test suites. Give the file with --vectors=PATH.

Each line says that `getattr(rc, call)(**arrays, **options)` is `expected` within `atol`, and may add that
pulling `grad` back gives `expected_grads`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import roicomp as rc
from tests.support import gradient


def pytest_generate_tests(metafunc):
    path = metafunc.config.getoption("--vectors")
    if path is None:
        cases = [pytest.param(None, marks=pytest.mark.skip(reason="needs --vectors=PATH"))]
    else:
        lines = map(json.loads, Path(path).read_text().splitlines())
        cases = [pytest.param(case, id=case["name"]) for case in lines]
    metafunc.parametrize("case", cases)


def load(array):
    return np.array(array["data"], array["dtype"]).reshape(array["shape"])


def test_published_case(run, case):
    names = list(case["arrays"])
    arrays = [load(array) for array in case["arrays"].values()]

    def f(*arrays):
        return getattr(rc, case["call"])(**dict(zip(names, arrays)), **case["options"])

    def check(actual, expected):
        np.testing.assert_allclose(actual, load(expected), rtol=0, atol=case["atol"], strict=True)

    check(run(f, *arrays), case["expected"])
    for name, expected in case.get("expected_grads", {}).items():
        check(gradient(run, f, arrays, load(case["grad"]), names.index(name)), expected)
