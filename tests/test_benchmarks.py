"""The benchmarks' agreement checks, on tiny sizes. Nothing here is judged by its speed."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import roicomp as rc

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))  # the benchmarks are not installed

from benchmarks import deformable, draws, grids, images, ours, peers, sweep  # noqa: E402
from benchmarks.__main__ import select  # noqa: E402
from benchmarks.compare import Case, Section, Settings, checked  # noqa: E402
from benchmarks.report import Row  # noqa: E402
from benchmarks.sections import SECTIONS, UINT8_CROP  # noqa: E402
from benchmarks.timing import QUICK, Contender  # noqa: E402
from benchmarks.workloads import WORKLOADS, Problem, unseen  # noqa: E402

TINY = Problem((2, 18, 32, 40), 12, (16, 100), (3, 3), 1 / 4, 2)
PHOTO = Problem((1, 3, 60, 80), 5, (16, 40), (32, 16), 1.0, 1)


@pytest.fixture(autouse=True)
def keep_thread_count():
    count = rc.get_num_threads()
    yield
    rc.set_num_threads(count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "peer", "problem"),
    [
        ("torchvision", peers.torchvision, TINY),
        ("torchvision", peers.torchvision, TINY.but(backward=True)),
        ("torchvision", peers.torchvision, TINY.but(op="multiscale_roi_align")),
        ("onnx onnxruntime", peers.onnxruntime, TINY),
        ("openvino", peers.openvino_kernel, TINY.but(reuse_output=True)),
        ("kornia", peers.kornia, TINY.but(op="spatial_soft_argmax")),
        ("torch", peers.softmax_matmul, TINY.but(op="spatial_soft_argmax")),
        ("cv2", peers.opencv, PHOTO.but(**UINT8_CROP)),
        ("torch", grids.torch, grids.Grid((1, 3, 9, 11), size=(5, 7), backward=True)),
        ("torch", deformable.torch, deformable.Attention((1, 8, 6, 5), 3, heads=2, points=(2,))),
        ("cv2", images.opencv, images.Picture(PHOTO.shape, 2, (16, 40), (8, 8), antialias=False)),
        ("", ours.then_numpy, TINY.but(tail="mean")),
    ],
)
def test_peers_agree(modules, peer, problem):
    for module in modules.split():
        if not find_spec(module):  # importing OpenVINO is left to the benchmark, which checks for telemetry
            pytest.skip(f"{module} is not installed")
    _, rivals, _ = checked(Case("", problem, [peer]), Settings())
    assert [rival.comparable for rival in rivals] == [True]


@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_a_row_that_disagrees_is_not_timed(error):
    def wrong(p):
        result = ours.ours(p).call()
        result[-1, -1, -1, -1] += error
        return Contender("wrong", lambda: result)

    row = Section("", "", ()).run(Case("", TINY, [wrong]), Settings(QUICK))
    assert row.error.startswith("Disagreement")
    assert row.ours is None


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("nchw box", {"nchw": ["box"]}),
        ("nchw backward c4", {"nchw": ["c4"], "backward": ["c4 backward"]}),
        ("passes crop", {"passes": ["crop"]}),
    ],
)
def test_filters(filters, expected):
    assert {s.name: [case.label for case in s.cases] for s in select(SECTIONS, filters.split())} == expected


def test_random_problems_are_reproducible():
    assert unseen(WORKLOADS["box"], 1) == unseen(WORKLOADS["box"], 1) != unseen(WORKLOADS["box"], 2)
    for number in range(50):
        problem = draws.random_case(0, number).problem
        assert eval(str(problem), vars(draws)) == draws.random_case(0, number).problem


def test_the_sweep_judges_each_case_by_its_peer_and_floor():
    def row(op, ours, peer, floor, target=2):
        return Row(
            op, "", "", ours * 1e-6, {"peer": peer * 1e-6}, {"floor, reused": floor * 1e-6}, target=target
        )

    too_short, slower, at_floor = row("nms", 40, 20, 1), row("nms", 50, 40, 1), row("nms", 120, 130, 100)
    text = sweep.summary([too_short, slower, at_floor, row("warp", 100, 150, 10, target=1)], 0)
    (total,) = (line for line in text.splitlines() if line.startswith("| all"))
    assert [cell.strip() for cell in total.split("|")[4:7]] == [
        "1 of 3 (33%)",
        "1 of 2 (50%)",
        "2 of 2 (100%)",
    ]


def test_the_command_runs_without_peers(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "benchmarks",
        "small",
        "tiny",
        "--quick",
        "--no-peers",
    ]
    done = subprocess.run([*command, "--json", tmp_path / "rows.json"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout
    assert not re.search(rb"\| +torch\s", done.stderr)
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert row["ours"] > 0


def test_chart(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    labels = {(section.name, case.label) for section in SECTIONS for case in section.cases}
    assert set(chart.BARS) <= labels
    rows = [dict(section=s, label=name, ours=0.01, rivals={"peer": 0.2}, ratio=20) for s, name in labels]
    chart.draw({"machine": "cpu", "rows": rows}, tmp_path / "chart.svg")
    assert "20.0× peer" in (tmp_path / "chart.svg").read_text("utf-8")
