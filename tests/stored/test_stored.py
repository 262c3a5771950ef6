"""What users stored with a release opens in every later one, and gives the results that it gave then."""

import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import roicomp as rc
from tests import stored
from tests.stored import programs, scheduled
from tests.stored.programs import as_list, call_module
from tests.support import assert_close, in_layout

VERSIONS = sorted(Path(__file__).parent.glob("v*"))


def files(pattern):
    paths = [path for version in VERSIONS for path in sorted(version.glob(pattern))]
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}-{path.stem}")


def recorded(folder, name, role):
    with np.load(folder / "arrays.npz") as arrays:
        return [arrays[key] for key in arrays if key.startswith(f"{name}:{role}:")]


def assert_as_recorded(results, folder, name):
    for actual, expected in zip(as_list(results), recorded(folder, name, "out"), strict=True):
        assert_close(np.asarray(actual), expected, slack=3, scale=1)


def tensors_for(path):
    torch = pytest.importorskip("torch")
    return list(map(torch.from_numpy, recorded(path.parent, path.name, "in")))


@pytest.mark.slow
@files("*.mlir")
def test_roi_text(path):
    kernel = rc.parse(path.read_text()).compile()
    assert_as_recorded(kernel(*recorded(path.parent, path.name, "in")), path.parent, path.name)


SCHEDULES = [
    pytest.param(version, name, saved, id=f"{version.name}-{name}")
    for version in VERSIONS
    for name, saved in json.loads((version / "schedules.json").read_text()).items()
]


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "name", "saved"), SCHEDULES)
def test_schedule_text(request, folder, name, saved):
    schedule, inputs = rc.Schedule.parse(saved["schedule"]), recorded(folder, name, "in")
    if saved["target"].startswith("cuda"):
        cupy = request.getfixturevalue("driver").cupy
        kernel = rc.parse(saved["roi"], schedule=schedule, target=saved["target"]).compile()
        results = kernel(*[cupy.asarray(in_layout(x, spec.layout)) for x, spec in zip(inputs, kernel.inputs)])
        results = results.get()
    else:
        results = rc.parse(saved["roi"], schedule=schedule).compile()(*inputs)
    assert_as_recorded(results, folder, name)


TEXTS = json.loads((VERSIONS[0] / "scheduled.json").read_text())
QUICK = "align-both-dense frames-forward-dense frames-forward-cuda expectation-both-dense"


@pytest.mark.parametrize("name", TEXTS)
def test_schedule_text_on_a_traced_function(request, name):
    if name not in QUICK.split() and not (request.config.option.slow or request.config.option.exhaustive):
        pytest.skip("needs --slow")
    f, inputs, target = scheduled.program(name)
    compiled = rc.jit(f, schedule=rc.Schedule.parse(TEXTS[name]))
    if target.startswith("cuda"):
        cupy = request.getfixturevalue("driver").cupy
        results = [y.get() for y in as_list(compiled(*map(cupy.asarray, inputs)))]
    else:
        results = as_list(compiled(*inputs))
    for actual, expected in zip(results, as_list(rc.interpret(f)(*inputs)), strict=True):
        # Every input is at most float32, so a float64 result is no more accurate than that.
        assert_close(actual, expected, slack=1e8 if expected.dtype == np.float64 else 10)


def test_only_an_outdated_schedule_gives_way_to_the_default(caplog):
    def lower(name, text):
        f, inputs, target = scheduled.program(name)
        return rc.jit(f).lower(*inputs, schedule=rc.Schedule.parse(text), target=target).schedule

    text = TEXTS["frames-forward-dense"]
    upgraded = lower("frames-forward-dense", text)
    assert "roicomp 0.1.0" in caplog.text and "roi-parallelize" in str(upgraded)
    stored = [step for step in rc.Schedule.parse(text) if getattr(step, "on", None) == "align"]
    assert [step for step in upgraded if getattr(step, "on", None) == "align"] == stored
    by_hand = str(lower("align_fixed-both-dense", TEXTS["align-both-channels"]))
    assert 'roi-parallelize{on="align_grad" axes="c"}' in by_hand
    assert 'roi-parallelize{on="align_slope" axes="r"' in by_hand
    caplog.clear()
    assert lower("frames-forward-dense", str(upgraded)) == upgraded and "0.1.0" not in caplog.text
    for name, wrong, label in [
        ("frames-forward-dense", text.replace('"plan"', '"plna"'), "plna"),
        ("align-forward-dense", 'roi-parallelize{on="cast" axes="d0"}', "cast"),
        ("align-forward-dense", 'roi-parallelize{on="align_slope_2" axes="r"}', "align_slope_2"),
    ]:
        with pytest.raises(rc.ScheduleError, match=f"None has the label {label}"):
            lower(name, wrong)


def test_each_pass_is_found_under_the_name_that_a_pickle_gives_it():
    names = "BlankBadBoxes Collapse ExpandCopies Fuse GpuMap Group Inline Interchange Join OwnOutput Pack"
    names += " Parallelize PlacePlan Prefetch Separate StagePlan Stream Tile Unroll Vectorize WidenSums Sort"
    for name in names.split():
        module = "group" if name == "Sort" else re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
        assert pickle.loads(f"croicomp.passes.{module}\n{name}\n.".encode()).__name__ == name


@files("*.pickle")
def test_pickle(path, monkeypatch):
    for module in (stored, programs):  # as the pickles name them
        monkeypatch.setitem(sys.modules, module.__name__.removeprefix("tests."), module)
    inputs = tensors_for(path)
    results = as_list(call_module(pickle.loads(path.read_bytes()), *inputs))
    assert_as_recorded([y.detach() for y in results], path.parent, path.name)


@pytest.mark.slow
@files("*.pt2")
def test_exported_program(path):
    inputs = tensors_for(path)
    import torch

    import roicomp.torch  # noqa: F401

    assert_as_recorded(torch.export.load(path).module()(*inputs), path.parent, path.name)


def test_saved_roi_text_and_pipelines_stay_readable():
    """docs/ir.md promises this, so change the reader and never these strings."""
    text = """
    builtin.module {
      func.func @main(%x: tensor<?x2x?x?xf32>, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>)
          -> tensor<?x2xf32> {
        %0 = arith.constant 5.000000e-01 : f64
        %1 = roi.full %0 : tensor<f64>
        %2 = roi.align %x boxes(%boxes) batch(%batch) scalars(%1) {size = array<i64: 2, 3>, padded = false,
            ratio = 2 : i64, aligned = true, mode = "avg"} : tensor<?x2x2x3xf32>
        %3 = roi.mean %2 {axes = array<i64: 2, 3>} : tensor<?x2xf32>
        func.return %3 : tensor<?x2xf32>
      }
    }"""
    pipeline = 'roi-fuse,roi-tile{on="align" axis="c" size=2},roi-vectorize{axis="c_i" lanes=2}'
    kernel = rc.parse(text, schedule=rc.Schedule.parse(pipeline)).compile()
    ramps = np.indices((8, 8), "float32")[None]  # the mean of y and of x over a box is its centre
    centre = kernel(ramps, np.array([[2, 4, 8, 12]], "float32"), np.zeros(1, "int32"))
    np.testing.assert_allclose(centre, [[3.5, 2]], rtol=1e-6)
