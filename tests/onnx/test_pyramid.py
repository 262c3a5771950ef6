"""torchvision's MultiScaleRoIAlign, from both exporters."""

from contextlib import nullcontext

import numpy as np
import onnx
import pytest

from tests.onnx.support import assert_same_answers, check_mutants, export, op_types, optimized, runner, saved

torchvision = pytest.importorskip("torchvision")

DYNAMIC = [{}, {}, {0: "first"}, {0: "second"}]


def inputs(first=5, second=4):
    """Boxes of both levels, and one whose area is negative, and which so has no level."""
    rng = np.random.default_rng(first)
    corners = rng.uniform(0, 100, (first + second, 2))
    boxes = np.c_[
        corners, corners + rng.uniform(1, 1.2, (len(corners), 2)) * rng.choice([60, 240], (len(corners), 1))
    ]
    boxes[2:3, 2] = -5
    arrays = rng.normal(size=(2, 16, 32, 32)), rng.normal(size=(2, 16, 16, 16)), *np.split(boxes, [first])
    return [x.astype(np.float32) for x in arrays]


EXPORTERS = {"TorchScript": (False, None), "opset 11": (False, 11), "dynamo": (True, None)}


@pytest.fixture(
    scope="module",
    params=["TorchScript", *(pytest.param(x, marks=pytest.mark.slow) for x in ("opset 11", "dynamo"))],
)
def exported(request, tmp_path_factory):
    pool = torchvision.ops.MultiScaleRoIAlign(["a", "b"], (2, 3), 2)

    def function(a, b, *boxes):
        return pool({"a": a, "b": b}, list(boxes), [(256, 256)])

    (dynamo, opset), path = EXPORTERS[request.param], tmp_path_factory.mktemp("pyramid") / "m.onnx"
    return onnx.load(export(function, inputs(), DYNAMIC, dynamo, path, opset))


@pytest.fixture
def path(exported, tmp_path):
    return saved(exported, tmp_path / "m.onnx")


def test_it_becomes_one_kernel(path):
    report = optimized(path)
    assert [each.operator for each in report.replaced] == ["MultiScaleRoiAlign"]
    assert not {"RoiAlign", "NonZero", "ScatterND", "ScatterElements"} & set(op_types(report.model))
    assert_same_answers(path, report, inputs(), inputs(2, 7), inputs(1, 0), inputs(0, 0))
    if "ScatterElements" in op_types(path):  # dynamo's exporter fixes the sum of two images' counts
        assert_same_answers(path, report, inputs(40, 70))


@pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["TorchScript", "dynamo"]
)
@pytest.mark.parametrize("patched", [False, True], ids=["our module", "patched torchvision"])
@pytest.mark.slow
def test_our_own_export_becomes_one_kernel(patched, dynamo, tmp_path):
    import roicomp.torch

    pool = (torchvision.ops if patched else roicomp.torch).MultiScaleRoIAlign(["a", "b"], (2, 3), 2)

    def function(a, b, *boxes):
        return pool({"a": a, "b": b}, list(boxes), [(256, 256)])

    with roicomp.torch.patch() if patched else nullcontext():
        report = optimized(path := export(function, inputs(), DYNAMIC, dynamo, tmp_path / "m.onnx"))
    assert ([each.operator for each in report.replaced], report.left) == (["MultiScaleRoiAlign"], ())
    assert_same_answers(path, report, inputs(2, 7))


@pytest.mark.slow
def test_a_level_that_something_else_reads_is_still_computed(path):
    model = onnx.load(path)
    level = next(node.output[0] for node in model.graph.node if node.op_type == "RoiAlign")
    model.graph.output.append(onnx.helper.make_tensor_value_info(level, onnx.TensorProto.FLOAT, None))
    report = optimized(saved(model, path))
    assert [each.operator for each in report.replaced] == ["MultiScaleRoiAlign", "RoiAlign"]
    assert_same_answers(path, report, inputs())


@pytest.mark.parametrize("fill", [0, 1])
@pytest.mark.slow
def test_it_may_start_from_more_rows_but_only_of_zeros(fill, path):
    model = onnx.load(path)
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.full((20, 16, 2, 3), fill, np.float32), "start")
    )
    next(node for node in model.graph.node if node.op_type.startswith("Scatter")).input[0] = "start"
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    report = optimized(saved(model, path))
    assert {each.reason for each in report.left} == ({"it does not start from zeros"} if fill else set())
    assert_same_answers(path, report, inputs())
    for run in (runner(path), runner(report.model, report.library)):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(*inputs(20, 4))


@pytest.mark.timeout(900)
def test_no_near_miss_changes_the_answer(path, request):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("it compiles a kernel for each changed attribute; pass --exhaustive")
    left, replaced = check_mutants(path, inputs(), "MultiScaleRoiAlign")
    assert min(left, replaced) > 0


def test_mask_r_cnn(tmp_path, request):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("it exports a whole model; pass --exhaustive")
    import torch
    from torchvision.models import detection

    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    options = {"rpn_post_nms_top_n_test": 30, "box_detections_per_img": 5, "box_score_thresh": 0.0}
    model = detection.MaskRCNN(backbone, 3, min_size=128, max_size=200, **options).eval()
    images = [np.random.default_rng(0).random((3, 100, side), np.float32) for side in (120, 150)]
    model.requires_grad_(False)
    path = export(
        lambda x: model([x])[0], images[:1], [{1: "height", 2: "width"}], False, tmp_path / "m.onnx"
    )
    report = optimized(path)
    assert ([each.operator for each in report.replaced], report.left) == (["MultiScaleRoiAlign"] * 2, ())
    for image in images:
        for found, expected in zip(
            runner(report.model, report.library)(image), runner(path)(image), strict=True
        ):
            np.testing.assert_allclose(found, expected, atol=1e-2, rtol=1e-3)
