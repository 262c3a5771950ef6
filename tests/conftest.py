import gc
import os
import tempfile

import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption("--vectors", metavar="PATH", help="check published cases; write it as --vectors=PATH")
    parser.addoption("--slow", action="store_true", help="run the tests that are marked slow too")
    parser.addoption("--exhaustive", action="store_true", help="try every op x type x layout, not a cover")
    parser.addoption(
        "--gpu", action="store_true", help="run the GPU tests on hardware too; they fail without"
    )
    parser.addoption("--cases", type=int, default=1600, help="how many random cases test_fuzz.py runs")
    parser.addoption("--first-seed", type=int, default=0, help="where the seeds of test_fuzz.py start")


def pytest_configure(config):
    # xdist's workers start later and inherit the variable, so that they share one cache.
    if "ROICOMP_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="roicomp-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["ROICOMP_CACHE_DIR"] = cache.name
    gc.set_threshold(50_000)  # compiling makes many objects, and collecting took a quarter of the run
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--slow") or config.getoption("--exhaustive")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def threads(monkeypatch):
    """`threads(n)` sets their number for this test, and they share even the smallest call."""
    import roicomp as rc

    monkeypatch.setattr("roicomp.runtime.launch.SHARED_ELEMENTS", 1)
    before = rc.get_num_threads()
    yield rc.set_num_threads
    rc.set_num_threads(before)


@pytest.fixture
def driver(monkeypatch):
    """A mock of the CUDA driver, which runs kernels on the simulator."""
    from tests.gpu import mocks

    yield from mocks.install(monkeypatch)


@pytest.fixture(params=["interpreted", "compiled"])
def run(request):
    """`run(f, *arrays)` calls f one way or the other. Choose with -k interpreted or -k compiled."""
    from tests import support

    return getattr(support, request.param)
