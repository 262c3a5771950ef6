"""Steps, dumps and the HTML report."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from itertools import pairwise

import pytest
from xdsl.passes import ModulePass

import roicomp as rc

MARKUP = "</script><img src=x onerror=document.title=1><!-- $DATA"
SPECS = rc.Spec((None, 8, None, None)), rc.Spec((None, 5))


@dataclass(frozen=True)
class Idle(ModulePass):
    name = MARKUP

    def apply(self, ctx, op):
        pass


@rc.jit
def pool(x, boxes):
    return rc.roi_align(x, boxes, 2, 1.0, 2)


@pytest.fixture(scope="module")
def lowered():
    return pool.lower(*SPECS, schedule=rc.Schedule().tile("c", 4).then(Idle()))


def test_steps_chain_from_the_input_to_the_scheduled_loops(lowered):
    steps = lowered.steps
    assert [step.stage for step in steps] == ["taps", "loops", "loops", "loops"]
    assert (steps[0].before, steps[-1].ir) == (lowered.as_text("roi"), lowered.as_text("loops"))
    assert all(first.ir == second.before for first, second in pairwise(steps))
    assert steps[-1].loop_nest == lowered.loop_nest()


def test_a_diff_ignores_renumbering(lowered):
    tile, idle = lowered.steps[-2:]
    added = [line for line in tile.diff.splitlines() if line.startswith("+ ")]
    assert any('axis = "c_i"' in line for line in added) and len(added) < 20
    assert idle.diff == ""


def test_the_dump_has_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("ROICOMP_DUMP_DIR", str(tmp_path))
    lowered = pool.lower(*SPECS, schedule=rc.Schedule().then(Idle()))
    (folder,) = tmp_path.iterdir()
    files = sorted(folder.iterdir())
    assert [path.suffix for path in files] == [".mlir"] * 4 + [".ll", ".s"]
    assert files[3].read_text() == lowered.as_text("loops")


def test_the_report_holds_every_stage_as_text(lowered):
    page = lowered.report()
    assert "<img" not in page and not re.search(r"https?:|<link", page)
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    texts = {
        step["name"]: [data["lines"][k] for mark, k in step["ir"] if mark != "-"] for step in data["steps"]
    }
    assert texts[MARKUP] == lowered.as_text("loops").splitlines()
    assert texts["code generation"] == lowered.as_text("asm").splitlines()


def test_the_report_links_pseudocode_to_the_traced_function_alone(lowered):
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', lowered.report())[1])
    (_, _, header, _), (_, _, body, place) = data["source"]
    assert (header, body.strip()) == ("def pool(x, boxes):", "return rc.roi_align(x, boxes, 2, 1.0, 2)")
    stores = [row for row in data["steps"][4]["pseudocode"] if "align[" in data["lines"][row[1]]]
    assert [row[2] for row in stores] == [[place]]


def test_a_notebook_gets_a_frame_of_its_own(lowered):
    frame = re.fullmatch(r'<iframe sandbox=[^<>]* srcdoc="([^"<>]*)"></iframe>', lowered._repr_html_())
    assert html.unescape(frame[1]).startswith("<!DOCTYPE html>")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_in_a_browser(lowered, tmp_path):
    path = lowered.report(tmp_path / "report.html")
    clicks = "for (let k = 0; k < 4; k++) document.querySelector('#next').click()"
    path.write_text(path.read_text("utf-8") + f"<script>{clicks}</script>", "utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    run = subprocess.run(["chromium", *flags, "--dump-dom", path.as_uri()], capture_output=True, check=True)
    page = run.stdout.decode()
    assert re.search(r"<h2>roi-tile\{", page) and 'class="row added"' in page and 'class="fold"' in page
    assert f'<span class="">{html.escape(MARKUP)}</span>' in page
