"""The Python in README.md and docs/ runs: each page's blocks in order, in one namespace."""

import importlib.util
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import roicomp as rc
from roicomp import ir
from roicomp.backend.emitter import FORMULAS
from roicomp_dialects.roi import ROI
from roicomp_dialects.simd import SIMD
from roicomp_dialects.taps import TAPS

ROOT = Path(__file__).parents[1]
PYTHON = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SIGNATURES = ROOT / "docs" / "ops.md"
"""Its blocks hold signatures, not statements."""
PAGES = [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - {SIGNATURES})]


def blocks_of(page):
    """Each is padded with newlines, so that tracebacks name the lines of the page."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in PYTHON.finditer(text)]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    blocks = blocks_of(page)
    imported = re.findall(
        r"^(?:import|from) (?:roicomp\.)?(torch\w*|onnx\w*|cupy|jax|cv2)", "".join(blocks), re.MULTILINE
    )
    for library in imported:
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"the page needs {library}")
    monkeypatch.chdir(tmp_path)
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses and pickle look their module up
    for block in blocks:
        exec(compile(block, page, "exec"), vars(module))


def test_the_signatures_are_the_real_ones():
    calls = re.findall(r"^rc\.(\w+)\((.*?)\)$", "".join(blocks_of(SIGNATURES)), re.MULTILINE | re.DOTALL)
    assert len(calls) >= 11
    for name, text in calls:
        shown = inspect.signature(eval(f"(lambda {text}: None)")).parameters.values()
        real = inspect.signature(getattr(rc, name)).parameters.values()
        shared = ("batch_index", "padded", "channels_last", "out")  # described once, for all box ops
        assert list(shown) == [
            each.replace(annotation=each.empty) for each in real if each.name not in shared
        ]


def test_the_page_on_passes_lists_the_toolkit():
    section = (ROOT / "docs" / "passes.md").read_text(encoding="utf-8").partition("## The toolkit")[2]
    assert set(ir.__all__) <= set(re.findall(r"`(?:with )?(\w+)", section))


def test_the_ir_page_lists_every_op():
    def named_in(text):
        return set(re.findall(r"`(\w+)`", text))

    sections = (ROOT / "docs" / "ir.md").read_text(encoding="utf-8").split("\n## ")
    for dialect in (ROI, TAPS, SIMD):
        (section,) = (text for text in sections if text.startswith(dialect.name))
        assert {op.name.partition(".")[2] for op in dialect.operations} <= named_in(section)
    assert {name.partition(".")[2] for name in FORMULAS} <= named_in(section)  # that of simd
