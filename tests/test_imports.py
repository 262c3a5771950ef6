"""Imports run one way between all packages, those inside functions too."""

import ast
from pathlib import Path

import pytest

import roicomp
import roicomp_dialects

PACKAGE, DIALECTS = (Path(package.__file__).parent for package in (roicomp, roicomp_dialects))

MAY_IMPORT = {
    "errors": "",
    "runtime": "errors",
    "graph": "errors runtime",
    "ir": "errors",
    "reference": "errors runtime.arrays",
    "lowering": "errors runtime.arrays graph ir",
    "passes": "errors ir lowering",
    "backend": "errors runtime",
    "gpu": "errors runtime ir lowering passes backend",
    "schedules": "errors graph ir lowering passes backend.targets gpu",
    "upstream": "ir passes",
    "compiler": "errors runtime graph ir reference lowering passes backend gpu schedules upstream",
    "trace": "errors runtime graph reference lowering gpu schedules compiler",
    "ops": "errors runtime graph trace",
    "extend": "ir reference lowering schedules ops",
    "torch": "errors runtime graph schedules trace ops",
    "jax": "errors runtime graph trace",
    "onnx": "errors runtime backend compiler trace ops",
    "workbench": "errors runtime graph ir reference lowering passes backend gpu schedules compiler trace"
    " onnx",
}
"""From the bottom up. The back end sees no schedule, and the interpreter shares nothing with the lowering."""


def imports_of(place):
    """Every dotted name that a file or a folder imports or gives to import_module, with the file's name."""
    for path in [place.with_suffix(".py")] if not place.is_dir() else place.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((f"{prefix}{alias.name}.", path.name) for alias in node.names)
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "import_module":
                yield f"{getattr(node.args[0], 'value', '')}.", path.name


def importing(place, *prefixes):
    return {(name, file) for name, file in imports_of(place) if name.startswith(prefixes)}


def test_every_package_has_a_place_above_those_that_it_imports():
    entry_points = {"__init__", "migrations", "plugins", "universe"}
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == {
        *MAY_IMPORT,
        *entry_points,
    }
    for height, allowed in enumerate(MAY_IMPORT.values()):
        assert {name.partition(".")[0] for name in allowed.split()} <= set(list(MAY_IMPORT)[:height])


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_imports_run_one_way(name):
    allowed = [name, *MAY_IMPORT[name].split()]
    found = importing(PACKAGE / name, "roicomp.")
    assert found or name == "errors", "the search for imports is broken"
    assert found == importing(PACKAGE / name, *(f"roicomp.{part}." for part in allowed))


def test_the_dialects_need_no_compiler_the_back_end_no_op_and_the_runtime_no_xdsl():
    assert not importing(DIALECTS, "roicomp.")
    assert not importing(PACKAGE / "backend", "roicomp_dialects.roi.", "roicomp_dialects.taps.")
    assert not importing(PACKAGE / "runtime", "xdsl.", "roicomp_dialects.")
