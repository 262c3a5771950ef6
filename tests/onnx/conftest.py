from functools import cache, partial
from importlib.util import find_spec

import pytest

import roicomp as rc

collect_ignore_glob = [] if all(map(find_spec, ("onnx_ir", "onnxruntime"))) else ["*.py"]
_libraries = {}


@pytest.fixture
def as_users_have_it():
    """Asks for the default schedules, with all their variants, which take seconds to compile."""


@pytest.fixture(autouse=True)
def compile_quickly(request, monkeypatch):
    """Other tests get plain nests. A domain names its operators, so each library is built once."""
    if "as_users_have_it" in request.fixturenames:
        return
    from roicomp.onnx import library, models, nodes

    def build_once(domain, kernels, target):
        if (domain, target) not in _libraries:
            _libraries[domain, target] = library.build_library(domain, kernels, target)
        return _libraries[domain, target]

    monkeypatch.setattr(nodes, "jit", partial(rc.jit, schedule=rc.Schedule()))
    monkeypatch.setattr(nodes.Operator, "lower", cache(nodes.Operator.lower))
    monkeypatch.setattr(models, "build_library", build_once)
