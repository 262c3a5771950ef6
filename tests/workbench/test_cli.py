"""The roicomp command, and the plug-in for xDSL's tools."""

import io
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import roicomp as rc
from roicomp import universe
from roicomp.schedules import registry
from roicomp.schedules.registry import PASSES
from roicomp.workbench import npy
from roicomp.workbench.cli import main
from tests.support import passes_checks

X = np.random.default_rng(0).random((2, 4, 9, 11), "float32")
BOXES = np.array([[0, 1, 2, 7, 6], [1, 3, 0, 9, 8]], "float32")
TILE = 'roi-tile{axis="c" size=2}'
SCRIPTS = Path(sysconfig.get_path("scripts"))


@rc.jit
def pool(x, boxes, scale):
    return rc.relu(rc.roi_align(x, boxes, 2, scale, 2))


@pytest.fixture(scope="module")
def text():
    return pool.lower(X, BOXES, 0.5, schedule=rc.Schedule()).as_text("roi")


@pytest.fixture
def roicomp(text, tmp_path, monkeypatch, capsys):
    """Runs the command among sample files. Gives its output, or its error if it is meant to fail."""
    monkeypatch.chdir(tmp_path)
    Path("pool.mlir").write_text(text)
    np.save("x.npy", X)
    np.save("boxes.npy", BOXES)

    def run(*words, fails=False):
        before = set(tmp_path.iterdir())
        assert main(words) == int(fails)
        output, error = capsys.readouterr()
        if fails:
            assert not output and set(tmp_path.iterdir()) == before
        return error if fails else output

    return run


def test_opt_output_compiles(roicomp, text):
    Path("saved.txt").write_text(text, "utf-8-sig", newline="\r\n")
    assert "taps.gather" in roicomp("opt", "saved.txt", "-p", "roi-to-taps,cse", "-o", "-")
    roicomp("opt", "pool.mlir", "-p", TILE, "-o", "tiled.mlir")
    assert "for c_i in 2" in roicomp("compile", "tiled.mlir", "--emit", "nest")


def test_one_nest_can_be_shown_alone(roicomp):
    plain = ("compile", "pool.mlir", "-p", "", "--nest")
    whole, part = roicomp(*plain[:-1], "--emit", "nest"), roicomp(*plain, "align", "--emit", "nest")
    assert part.startswith("align:") and part in whole and "plan:" in whole.replace(part, "")
    assert "nest must be one of" in roicomp(*plain, "none", "--emit", "nest", fails=True)
    assert "not for schedule" in roicomp(*plain, "align", "--emit", "schedule", fails=True)


@pytest.mark.slow
def test_the_walk_through_of_a_pass_passes_its_own_checks(roicomp, monkeypatch):
    monkeypatch.setattr(registry, "_users", {})
    page = (Path(__file__).parents[2] / "docs" / "passes.md").read_text("utf-8")
    for name, language in (("peel.py", "python"), ("peel.mlir", "mlir")):
        Path(name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1])
    _, *words = shlex.split(re.search(r"RUN: (.*) \|", page)[1].replace("%s", "peel.mlir"))
    assert passes_checks(Path("peel.mlir"), roicomp(*words))
    assert not passes_checks(Path("peel.mlir"), roicomp("opt", "peel.mlir", "-p", "roi-to-loops"))
    pipeline = ("--load", "peel.py", "-p", "cse,roi-fuse,peel-first{axis=q},roi-default")
    assert "peel-first{" in roicomp("compile", "pool.mlir", *pipeline, "--emit", "schedule")
    assert "agrees" in roicomp("run", "pool.mlir", "x.npy", "boxes.npy", "0.5", *pipeline, "--check")


def test_load_adds_ops(roicomp, monkeypatch):
    monkeypatch.setattr(registry, "_users", {})
    Path("mine.py").write_text(
        "from xdsl.irdl import IRDLOperation, irdl_op_definition\n"
        "@irdl_op_definition\nclass MarkOp(IRDLOperation):\n    name = 'mine.mark'\n"
    )
    Path("marked.mlir").write_text('"mine.mark"() : () -> ()')
    assert "mine" in roicomp("opt", "marked.mlir", fails=True)
    assert "mine.mark" in roicomp("opt", "marked.mlir", "--load", "mine.py")


def test_a_dash_is_a_standard_stream(text, tmp_path, monkeypatch, capsysbinary):
    def piped(data, *words):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        assert main(words) == 0
        return capsysbinary.readouterr().out

    monkeypatch.chdir(tmp_path)
    Path("loops.mlir").write_bytes(piped(text.encode(), "opt", "-", "-p", "roi-to-loops"))
    np.save("boxes.npy", BOXES)
    result = piped(npy.to_bytes(X), "run", "loops.mlir", "-", "boxes.npy", "0.5", "-o", "-")
    np.testing.assert_allclose(np.load(io.BytesIO(result)), rc.interpret(pool)(X, BOXES, 0.5), rtol=1e-5)


@pytest.mark.parametrize("command", ["opt", "compile", "run"])
def test_help_lists_the_passes_with_their_options(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert "roi-tile{axis: str, size: int, on: str|None = None}" in capsys.readouterr().out


def test_each_pass_is_listed_under_its_own_name():
    assert [make().name for make in universe.UNIVERSE.all_passes.values()] == list(PASSES)


@pytest.mark.skipif(not shutil.which("xdsl-opt", path=SCRIPTS), reason="needs the installed commands")
def test_stock_xdsl_opt_pipes_into_the_installed_command(text):
    for command in (
        [SCRIPTS / "xdsl-opt", "-p", TILE],
        [SCRIPTS / "roicomp", "compile", "-", "--emit", "nest"],
    ):
        text = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "for c_i in 2" in text


def test_the_plug_in_is_lazy():
    script = "import sys, roicomp.universe; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "xdsl.universe" in modules
    assert {"llvmlite", "roicomp.passes", "roicomp_dialects.roi"}.isdisjoint(modules)


@pytest.mark.parametrize(
    ("emit", "part"),
    [("roi", "roi.align"), ("taps", "taps.gather"), ("llvm", "define"), ("schedule", "roi-to-taps,roi-tile")],
)
def test_compile_emits_stages(roicomp, emit, part):
    assert part in roicomp("compile", "pool.mlir", "-p", f"roi-to-taps,{TILE}", "--emit", emit, "-o", "-")


@pytest.mark.parametrize(
    ("output", "written", "part"),
    [("a.S", "a.S", b"fmadd"), ("a.html", "a.html", b"<html"), ("out/a.o", "out/a.h", b"mine_run")],
)
def test_the_suffix_chooses_what_to_emit(roicomp, output, written, part):
    roicomp("compile", "pool.mlir", "-p", "", "--target", "cpu:neon", "--name", "mine", "-o", output)
    assert part in Path(written).read_bytes()


@pytest.mark.parametrize("dtype", ["float32", "float64", ">f8", "int64", "uint8"])
def test_run_takes_boxes_as_people_save_them(roicomp, dtype):
    np.save("boxes.npy", np.asfortranarray(BOXES.astype(dtype)))
    roicomp("run", "pool.mlir", "-p", "", "x.npy", "boxes.npy", "-5e-2", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), rc.interpret(pool)(X, BOXES, -0.05), rtol=1e-5)


def test_run_takes_the_shape_of_a_gradient(roicomp):
    def backward(grad, boxes):
        return rc.roi_align_backward(grad, boxes, (2, 4, 5, 7), 1.0, 1)

    Path("backward.mlir").write_text(rc.jit(backward).lower(X, BOXES, schedule=rc.Schedule()).as_text("roi"))
    roicomp("run", "backward.mlir", "-p", "", "x.npy", "boxes.npy", "2x4x5x7", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), rc.interpret(backward)(X, BOXES), rtol=1e-5)


def test_run_checks(roicomp):
    assert "agrees with the interpreter" in roicomp("run", "pool.mlir", "x.npy", "boxes.npy", "1", "--check")
    roicomp("opt", "pool.mlir", "-p", TILE, "-o", "tiled.mlir")
    assert "needs roi text" in roicomp("run", "tiled.mlir", "x.npy", "boxes.npy", "1", "--check", fails=True)


def test_run_converts_to_integers_only_exactly(roicomp):
    Path("half.mlir").write_text(rc.jit(lambda x: x / 2).lower(rc.Spec((None,), "uint8")).as_text("roi"))
    np.save("x.npy", [2, 255])
    assert "127.5" in roicomp("run", "half.mlir", "x.npy")
    np.save("x.npy", [2, 256])
    assert "do not fit" in roicomp("run", "half.mlir", "x.npy", fails=True)


@pytest.mark.parametrize(
    "command",
    [["opt", "-p", "roi-to-taps"], ["compile"], ["run", "x.npy", "boxes.npy", "1"]],
    ids=lambda c: c[0],
)
@pytest.mark.parametrize(
    ("old", "new"), [("roi.relu", "roi.rely"), ('"avg"', '"median"'), ("roi.relu", "math.sin")]
)
def test_a_bad_file_gets_its_line(roicomp, text, command, old, new):
    Path("bad.mlir").write_text(text.replace(old, new))
    line = text[: text.index(old)].count("\n") + 1
    error = roicomp(command[0], "bad.mlir", *command[1:], "-o", "result", fails=True)
    assert error.startswith(f"error: bad.mlir:{line}:")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("opt missing.mlir", "No such file"),
        ("opt pool.mlir -p roi-tyle", "roi-tile"),
        ("opt pool.mlir -p roi-tile{", "roi-tile"),
        ("opt pool.mlir -p roi-parallelize{axes=z}", "no nest matches"),
        ("opt pool.mlir -t llvm", "pool.mlir:2:3"),
        ("compile x.npy", "x.npy:1:1"),
        ("compile pool.mlir -p roi-tyle", "roi-tile"),
        ("compile pool.mlir --emit object", "add -o"),
        ("compile pool.mlir -o ./pool.mlir", "would overwrite the program"),
        ("compile pool.mlir -o pool.exe", "with --emit"),
        ("compile pool.mlir -p roi-fuse -o my-pool.o", "name must be"),
        ("run pool.mlir x.npy -p roi-fuse", "takes 3 inputs, got 1"),
        ("run pool.mlir x.npy pool.mlir 1 -p roi-fuse", "pool.mlir must be an array"),
        ("run pool.mlir 2x4x9x11 boxes.npy 1 -p roi-fuse", "got the shape 2x4x9x11"),
        ("run pool.mlir x.npy x.npy 1 -p roi-fuse", "boxes must be float32[?, 5]"),
        ("run pool.mlir x.npy boxes.npy 1 -p roi-fuse -o a -o b", "each of its 1 results"),
    ],
)
def test_mistakes(roicomp, command, message):
    assert message in roicomp(*command.split(), fails=True)


def test_cache(roicomp, tmp_path, monkeypatch):
    monkeypatch.setenv("ROICOMP_CACHE_DIR", str(tmp_path))
    rc.jit(lambda x: x * 0.8671875)(X)
    assert "1 kernels" in roicomp("cache", "info")
    roicomp("cache", "clear")
    assert "0 kernels" in roicomp("cache") and Path("pool.mlir").exists()
