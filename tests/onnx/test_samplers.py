"""RoiAlign, MaxRoiPool and GridSample, each on its own."""

from importlib import import_module

import numpy as np
import onnx
import pytest

import roicomp as rc
from tests.onnx.support import ALIGN, align_inputs, assert_same_answers, op_types, optimized, runner, saved


def one_node(opset, signature, node, path, result="float"):
    imports = f'"" : {opset}, "com.microsoft" : 1'
    return saved(
        f"<ir_version: 8, opset_import: [{imports}]> g ({signature}) => ({result}[] y) {{ y = {node} }}", path
    )


def test_sizes_stay_dynamic(tmp_path):
    report = optimized(path := saved(ALIGN, tmp_path / "m.onnx"))
    assert op_types(report.model) == ["RoiAlign_0"]
    sizes = (2, 9, 11, 6), (1, 90, 70, 2), (3, 5, 4, 300), (1, 4, 4, 0)
    assert_same_answers(path, report, *[align_inputs(*each) for each in sizes])


@pytest.mark.parametrize(("opset", "aligned"), [(10, False), (15, False), (16, True), (22, True)])
def test_omitted_attributes_mean_what_the_opset_says(opset, aligned, tmp_path):
    signature = "float[N, 16, H, W] x, float[K, 4] rois, int64[K] batch"
    report = optimized(one_node(opset, signature, "RoiAlign(x, rois, batch)", tmp_path / "m.onnx"))
    x, rois, batch = align_inputs()
    expected = rc.interpret(lambda: rc.roi_align(x, rois, 1, 1.0, 0, aligned, batch_index=batch))()
    np.testing.assert_allclose(runner(report.model, report.library)(x, rois, batch)[0], expected, atol=1e-5)


def test_max_roi_pool_truncates_a_batch_index(tmp_path):
    node = "MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (x, rois)"
    path = one_node(13, "float[N, 16, H, W] x, float[K, 5] rois", node, tmp_path / "m.onnx")
    x, rois, batch = align_inputs()
    report = optimized(path)
    assert op_types(report.model) == ["MaxRoiPool_0"]
    assert_same_answers(path, report, (x, np.c_[batch + 0.6, rois].astype(np.float32)))


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (16, "GridSample"),
        (13, "com.microsoft.GridSample"),
        (20, 'GridSample <mode = "linear">'),
        (20, 'GridSample <mode = "cubic">'),
        (20, 'GridSample <mode = "nearest", padding_mode = "border">'),
        (16, 'GridSample <mode = "bicubic", padding_mode = "border", align_corners = 1>'),
        (20, 'GridSample <mode = "cubic", padding_mode = "border", align_corners = 1>'),
    ],
)
@pytest.mark.slow
def test_grid_sample(opset, node, rng, tmp_path):
    signature = "float[N, 16, H, W] x, float[N, P, Q, 2] grid"
    path = one_node(opset, signature, f"{node} (x, grid)", tmp_path / "m.onnx")
    report, grid = optimized(path), rng.uniform(-1.3, 1.3, (2, 5, 7, 2)).astype(np.float32)
    grid[0, 0, :4, 0] = 40, -3e4, 1e7, -1e8
    assert op_types(report.model) == ["GridSample_0"]
    assert_same_answers(path, report, (align_inputs()[0], grid))


@pytest.mark.slow
def test_the_node_cases_of_onnx(tmp_path):
    """They all go in one model."""
    for name in ("roialign", "gridsample"):
        import_module(f"onnx.backend.test.case.node.{name}")
    cases = import_module("onnx.backend.test.case.node")._NodeTestCases
    cases = [case for case in cases if case.data_sets[0][0][0].ndim == 4 and "expanded" not in case.name]
    assert len(cases) >= 15
    model = onnx.compose.add_prefix(cases[0].model, "case0_")
    for k, case in enumerate(cases[1:], 1):
        model = onnx.compose.merge_models(model, onnx.compose.add_prefix(case.model, f"case{k}_"), [])
    model.ir_version = 10
    report = optimized(saved(model, tmp_path / "m.onnx"))
    assert (len(report.replaced), report.left) == (len(cases), ())
    results = runner(report.model, report.library)(*[x for case in cases for x in case.data_sets[0][0]])
    for case, found in zip(cases, results, strict=True):
        np.testing.assert_allclose(found, case.data_sets[0][1][0], rtol=1e-3, atol=1e-4, err_msg=case.name)


@pytest.mark.parametrize("dtype", ["float16", "double"])
@pytest.mark.slow
def test_other_floats(dtype, tmp_path):
    path = saved(ALIGN.replace("float[", f"{dtype}["), tmp_path / "m.onnx")
    report, (x, rois, batch) = optimized(path), align_inputs()
    arrays = x.astype(dtype), rois.astype(dtype), batch
    (found,), (expected,) = runner(report.model, report.library)(*arrays), runner(path)(*arrays)
    assert op_types(report.model) == ["RoiAlign_0"]
    np.testing.assert_allclose(found, expected, atol=5 * np.finfo(dtype).resolution, strict=True)


@pytest.mark.parametrize(
    ("signature", "node", "reason"),
    [
        (
            "float[1, 2, 3, 4, 5] x, float[1, 2, 3, 4, 3] g",
            "GridSample(x, g)",
            "its input is not [N, C, H, W]",
        ),
        ("float[1, C, 3, 4] x, float[1, 2, 3, 2] g", "GridSample(x, g)", "number of its input's channels"),
        ("int32[1, 2, 3, 4] x, float[1, 2, 3, 2] g", "GridSample(x, g)", "its input holds int32"),
        (
            "float[1, 2, 3, 4] x, float[1, 2, 3, 2] g",
            'GridSample <mode = "bicubic"> (x, g)',
            "its mode is 'bicubic'",
        ),
        ("float[1, 2, 3, 4] x, float[1, 5] r", "MaxRoiPool <pooled_shape = [2, 2, 2]> (x, r)", "output_size"),
        (
            "float[1, 2, 3, 4] x, float[1, 4] r, int64[1] b",
            "RoiAlign <sampling_ratio = -1> (x, r, b)",
            "negative",
        ),
        (
            "float[1, 2, 3, 4] x, float[1, 4] r, int64[1] b",
            "RoiAlign <sampling_ratio = 5000> (x, r, b)",
            "1024",
        ),
        (
            "float[1, 2, 3, 4] x, float[1, 4] r, int64[1] b",
            'RoiAlign <output_width = "7"> (x, r, b)',
            "wrong type",
        ),
        ("float[1, 2, 3, 4] x, float[1, 4] r", "RoiAlign(x, r)", "lacks input 2"),
    ],
)
def test_what_it_cannot_take_is_left_with_the_reason(signature, node, reason, tmp_path):
    report = optimized(path := one_node(20, signature, node, tmp_path / "m.onnx"))
    (left,) = report.left
    assert reason in left.reason
    assert op_types(report.model) == op_types(path)
