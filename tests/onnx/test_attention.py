"""Deformable attention, as transformers writes it and as we export it."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import roicomp as rc
from tests.onnx.support import assert_same_answers, check_mutants, export, op_types, optimized, runner, saved

deformable_detr = pytest.importorskip("transformers.models.deformable_detr.modeling_deformable_detr")
rt_detr_v2 = pytest.importorskip("transformers.models.rt_detr_v2.modeling_rt_detr_v2")

LEVELS = [(3, 4), (2, 2)]
DYNAMIC = [{0: "B"}, {0: "B", 1: "Q"}, {0: "B", 1: "Q"}]


def inputs(batch=2, queries=2, pixels=16):
    """All sizes start alike, so that a mutant which swaps two axes still runs."""
    rng = np.random.default_rng(queries)
    shapes = (batch, pixels, 2, 2), (batch, queries, 2, 2, 2, 2), (batch, queries, 2, 2, 2)
    return [rng.uniform(-0.2, 1.2, shape).astype(np.float32) for shape in shapes]


def first_version(value, locations, weights, levels=LEVELS):
    return deformable_detr.MultiScaleDeformableAttention().forward(
        value, None, levels, None, locations, weights, 64
    )


def second_version(value, locations, weights):
    return rt_detr_v2.multi_scale_deformable_attention_v2(
        value, LEVELS, locations.flatten(3, 4), weights.flatten(3), [2, 2]
    )


def ours(value, locations, weights):
    return rc.deformable_attention(value, LEVELS, locations, weights)


def ops_that_run(report, arrays, folder):
    run = runner(report.model, report.library, profile=folder / "profile")
    run(*arrays)
    events = json.loads(Path(run.session.end_profiling()).read_text())
    return {event["args"]["op_name"] for event in events if event["cat"] == "Node"}


@pytest.mark.parametrize("function", [first_version, second_version, ours])
@pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["TorchScript", "dynamo"]
)
def test_it_becomes_one_kernel(function, dynamo, tmp_path):
    report = optimized(path := export(function, inputs(3, 5), DYNAMIC, dynamo, tmp_path / "m.onnx"))
    assert ([each.operator for each in report.replaced], report.left) == (["DeformableAttention"], ())
    assert_same_answers(path, report, inputs(3, 5), inputs(1, 40))
    assert {"DeformableAttention_0", "GridSample"} & ops_that_run(report, inputs(), tmp_path) == {
        "DeformableAttention_0"
    }


@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (2, 3)])
@pytest.mark.slow
def test_fixed_sizes_need_no_check(batch, queries, tmp_path):
    arrays = inputs(batch, queries)
    report = optimized(path := export(first_version, arrays, [{}] * 3, False, tmp_path / "m.onnx"))
    assert [kind for kind in op_types(report.model) if kind not in ("Constant", "Reshape")] == [
        "DeformableAttention_0"
    ]
    assert_same_answers(path, report, arrays)


def test_levels_of_any_size_and_the_original_where_the_sizes_do_not_fit(tmp_path):
    def function(value, locations, weights, fine, coarse):
        return first_version(value, locations, weights, [fine.shape, coarse.shape])

    def with_levels(levels, extra=0):
        return [
            *inputs(2, 3, extra + sum(h * w for h, w in levels)),
            *[np.zeros(each, np.float32) for each in levels],
        ]

    dynamic = [{0: "B", 1: "S"}, *DYNAMIC[1:], {0: "H0", 1: "W0"}, {0: "H1", 1: "W1"}]
    report = optimized(path := export(function, with_levels(LEVELS), dynamic, False, tmp_path / "m.onnx"))
    assert [each.guarded for each in report.replaced] == [True]
    fitting, too_long = with_levels([(7, 5), (1, 3)]), with_levels(LEVELS, extra=1)
    assert_same_answers(path, report, fitting, too_long)
    assert "GridSample" not in ops_that_run(report, fitting, tmp_path)
    assert "GridSample" in ops_that_run(report, too_long, tmp_path)


@pytest.mark.slow
def test_what_is_not_attention_has_its_nodes_replaced_singly(tmp_path):
    model = onnx.load(path := export(first_version, inputs(), DYNAMIC, False, tmp_path / "m.onnx"))
    next(node for node in model.graph.node if node.op_type == "Sub").op_type = "Add"
    report = optimized(saved(model, path))
    assert [each.operator for each in report.replaced] == ["GridSample"] * 2
    assert [(x.subject, x.reason) for x in report.left] == [
        ("deformable attention", "its grid is not 2 * locations - 1")
    ]
    assert_same_answers(path, report, inputs())


@pytest.mark.parametrize("function", [first_version, second_version])
@pytest.mark.timeout(900)
def test_no_near_miss_changes_the_answer(function, request, tmp_path):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("it tries hundreds of models; pass --exhaustive")
    path = export(function, inputs(), DYNAMIC, False, tmp_path / "m.onnx")
    left, replaced = check_mutants(path, inputs(), "DeformableAttention")
    assert min(left, replaced) > 0
