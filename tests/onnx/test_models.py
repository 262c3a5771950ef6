"""The files, the command, and the library as onnxruntime meets it."""

import io
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import roicomp as rc
from roicomp.backend.targets import find_target
from roicomp.onnx import models, optimize
from roicomp.onnx.library import build_library
from roicomp.workbench.cli import main
from tests.onnx.support import ALIGN, align_inputs, assert_same_answers, op_types, optimized, runner, saved

NESTED = """
<ir_version: 8, opset_import: ["" : 16, "local" : 1]>
nested (float[N, 16, H, W] x, float[K, 4] rois, int64[K] batch, bool flag) => (float[K, 16, 2, 3] y) {
    roicomp_0 = Neg(x)
    y = If (flag) <
        then_branch = one () => (float[K, 16, 2, 3] a) { a = local.pool(x, rois, batch) },
        else_branch = two () => (float[K, 16, 2, 3] b) { b = local.pool(roicomp_0, rois, batch) }
    >
}
<domain: "local", opset_import: ["" : 16]>
pool (x, rois, batch) => (y) {
    y = RoiAlign <output_height = 2, output_width = 3, sampling_ratio = 2, spatial_scale = 0.5>
        (x, rois, batch)
}
"""


@pytest.fixture
def path(tmp_path):
    return saved(ALIGN, tmp_path / "m.onnx")


def test_the_command_reads_standard_input(path, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert main(["onnx", "-", "-o", str(tmp_path / "piped.onnx")]) == 0
    assert (tmp_path / "piped.onnx").read_bytes() == optimized(path).model.read_bytes()


def test_the_command_and_then_a_process_with_no_roicomp(path, tmp_path, capsys):
    before = path.read_bytes()
    assert main(["onnx", str(path), "-o", str(tmp_path / "out" / "fast.onnx")]) == 0
    assert "by RoiAlign" in capsys.readouterr().out
    assert path.read_bytes() == before
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["fast.onnx", "fast.so"]
    np.savez(tmp_path / "inputs", **dict(zip(("x", "rois", "batch"), align_inputs())))
    script = """if True:
        import sys, numpy, onnxruntime
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library("out/fast.so")
        session = onnxruntime.InferenceSession("out/fast.onnx", options)
        numpy.save("result", session.run(None, dict(numpy.load("inputs.npz")))[0])
        assert not {"roicomp", "llvmlite"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), runner(path)(*align_inputs())[0], atol=1e-5)


@pytest.mark.slow
def test_each_variant_and_any_number_of_threads(path, as_users_have_it):
    report, arrays = optimized(path), align_inputs(2, 120, 100, 3000)
    assert_same_answers(path, report, arrays, align_inputs(1, 90, 70, 2), align_inputs(count=0))
    (expected,) = runner(report.model, report.library)(*arrays)
    run = runner(report.model, report.library, threads=3)
    with ThreadPoolExecutor(3) as callers:
        for (found,) in callers.map(lambda _: run(*arrays), range(6)):
            np.testing.assert_array_equal(found, expected)


def test_bad_input_is_an_error_of_onnxruntime(path):
    report, (x, rois, batch) = optimized(path), align_inputs()
    run = runner(report.model, report.library, threads=2)
    for index in (2, -1, 2**40):
        with pytest.raises(Exception, match=rf"INVALID_ARGUMENT.*batch index {index},"):
            run(x, rois, np.r_[batch[:-1], index])
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        run(x, rois, batch[:-1])
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        run(x[:, :, :0], rois, batch)
    assert_same_answers(path, report, (x, rois, batch))


def test_a_tensor_that_is_not_as_the_model_says_is_an_error(tmp_path):
    text = ALIGN.replace("float[K, 4] rois", "float[] rois")
    report, (x, rois, batch) = optimized(saved(text, tmp_path / "m.onnx")), align_inputs()
    for wrong in (rois[:, :3], rois[None], rois[0]):
        with pytest.raises(Exception, match=r"input 1 must be float32\[\?, 4\]"):
            runner(report.model, report.library)(x, wrong, batch)


def test_a_library_serves_only_its_own_operators(path, tmp_path):
    ours = optimized(path)
    other = optimize(
        saved(ALIGN.replace("RoiAlign <", 'RoiAlign <mode = "what", '), path), tmp_path / "other.onnx"
    )
    assert not other.replaced
    runner(saved(ALIGN, path), other.library)
    with pytest.raises(Exception, match="not a registered function/op"):
        runner(ours.model, other.library)


def test_branches_and_functions(tmp_path):
    report = optimized(path := saved(NESTED, tmp_path / "m.onnx"))
    assert [each.operator for each in report.replaced] == ["RoiAlign"] * 2
    assert_same_answers(path, report, *[(*align_inputs(), np.array(flag)) for flag in (True, False)])


def test_names_stay_text(tmp_path):
    model, name = onnx.parser.parse_model(ALIGN), '%n%s"\\\x1b[2J\n{0}é'
    model.graph.node[0].name = model.graph.input[0].name = model.graph.node[0].input[0] = name
    report = optimized(path := saved(model, tmp_path / "m.onnx"))
    assert repr(name) in str(report)
    assert name.encode() not in report.library.read_bytes()
    assert_same_answers(path, report, align_inputs())


def with_external_data(folder):
    model = onnx.parser.parse_model(ALIGN)
    model.graph.initializer.append(onnx.numpy_helper.from_array(align_inputs()[0], "x"))
    del model.graph.input[0]
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="fast.onnx.data")
    return folder / "m.onnx"


def test_external_data_goes_with_the_model(tmp_path):
    path = with_external_data(tmp_path / "in")
    with pytest.raises(rc.ArgumentError, match="would overwrite"):
        optimized(path)
    report = optimize(path, tmp_path / "out" / "fast.onnx")
    assert report.model.stat().st_size < 2000
    (expected,) = runner(path)(*align_inputs()[1:])
    path.with_name("fast.onnx.data").unlink()
    np.testing.assert_allclose(
        runner(report.model, report.library)(*align_inputs()[1:])[0], expected, atol=1e-5
    )


def _truncate(path):
    path.write_bytes(path.read_bytes()[:-30])


def _disconnect(path):
    saved(ALIGN.replace("(x, rois, batch)", "(x, lost, batch)"), path)


@pytest.mark.parametrize(
    "damage",
    [
        _truncate,
        _disconnect,
        lambda path: path.write_bytes(path.read_bytes().replace(b"rois", b"r\xffis")),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_text("not a model"),
        lambda path: path.unlink(),
        lambda path: path.with_name("fast.onnx.data").unlink(),
        lambda path: _truncate(path.with_name("fast.onnx.data")),
    ],
)
def test_a_damaged_model_is_an_error_that_writes_nothing(damage, tmp_path, capsys):
    damage(path := with_external_data(tmp_path / "in"))
    assert main(["onnx", str(path), "-o", str(tmp_path / "out" / "fast.onnx")]) == 1
    assert capsys.readouterr().err.startswith(f"error: cannot read {path} as an ONNX model")
    assert not (tmp_path / "out").exists()


def test_a_missing_linker_is_an_error_that_writes_nothing(path, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "build_library", build_library)
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(rc.Error, match="no-such-cc"):
        optimize(path, tmp_path / "out" / "fast.onnx")
    assert list(tmp_path.iterdir()) == [path]


def test_bad_arguments(path, tmp_path):
    (link := tmp_path / "link.onnx").symlink_to(path)
    for output in (path, link, tmp_path, tmp_path / "fast.so"):
        with pytest.raises(rc.ArgumentError, match="output"):
            optimize(path, output)
    with pytest.raises(rc.ArgumentError, match="must be a CPU"):
        optimize(path, tmp_path / "fast.onnx", target="cuda:sm_90")
    with pytest.raises(rc.ArgumentError, match="already has roicomp's operators"):
        optimize(optimized(path).model, tmp_path / "again.onnx")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86-64 code")
@pytest.mark.slow
def test_a_model_is_the_same_for_any_target(path, tmp_path):
    ours, baseline = optimized(path), optimize(path, tmp_path / "old.onnx", target="cpu:sse2")
    assert op_types(baseline.model) == ["RoiAlign_0"]
    assert baseline.model.read_bytes() == ours.model.read_bytes()
    assert baseline.library.read_bytes() != ours.library.read_bytes()
    assert_same_answers(path, baseline, align_inputs())


@pytest.mark.skipif(not find_target("cpu:avx2").runs_here, reason="the default must need more than SSE")
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.slow
def test_an_older_cpu_cannot_load_the_library(path):
    script = "import sys, onnxruntime; onnxruntime.SessionOptions().register_custom_ops_library(sys.argv[1])"
    command = ["qemu-x86_64", "-cpu", "SandyBridge", sys.executable, "-c", script, optimized(path).library]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "needs a CPU with avx2" in done.stderr
