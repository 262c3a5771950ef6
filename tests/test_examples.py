"""The examples run as scripts, and check their own results. The one for torchrun is tested apart."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import roicomp as rc
from tests.support import assert_close

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    """`example(number, *arguments)` runs one in an empty folder, and gives its globals."""
    monkeypatch.chdir(tmp_path)

    def run(number, *arguments):
        (path,) = EXAMPLES.glob(f"{number:02}_*.py")
        monkeypatch.setattr(sys, "argv", [str(path), *arguments])
        return runpy.run_path(str(path), run_name="__main__")

    return run


@pytest.fixture
def images():
    pytest.importorskip("matplotlib")
    pytest.importorskip("skimage")
    return pytest.importorskip("PIL.Image")


def test_the_stock_photograph(example, images, capsys):
    assert example(1)["crops"].shape == (4, 3, 64, 64)
    assert "align:" in capsys.readouterr().out
    with images.open("crops.png") as picture:
        assert np.asarray(picture.convert("RGB")).std() > 30


@pytest.mark.parametrize(("mode", "colour"), [("L", 51), ("RGBA", (51, 51, 51, 255)), ("I;16", 51 * 257)])
def test_your_own_photograph(example, images, mode, colour):
    images.new(mode, (50, 30), colour).save("mine.png")
    crops = example(1, "mine.png", "--box", "5", "5", "40", "25", "--output", "out.png")["crops"]
    np.testing.assert_allclose(crops, np.full((1, 3, 64, 64), 0.2), rtol=1e-5)
    assert Path("out.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("notes.txt", "notes.txt"), ("depth.tif", "32-bit pixels"), ("--box 200 100 50 50", "X1 < X2")],
)
def test_mistakes_with_a_photograph(example, images, capsys, arguments, message):
    Path("notes.txt").write_text("no pixels")
    images.new("F", (5, 3), 0.2).save("depth.tif")
    with pytest.raises(SystemExit, match="2"):
        example(1, *arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "printed"),
    [
        (2, "agree with the interpreter's"),
        (3, "step 40: temperature 0."),
        (4, "speed-up"),
        (5, "wrong after pass 1 of 3, multiply-by-reciprocal"),
        (9, "The mask's gradient is within"),
        pytest.param(7, "from C:", marks=pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")),
    ],
)
def test_example(example, capsys, number, printed):
    example(number)
    assert printed in capsys.readouterr().out


def test_a_new_op_is_short_and_gets_everything(example, capsys):
    assert len((EXAMPLES / "06_add_an_op.py").read_text().splitlines()) < 80
    names = example(6)
    printed = capsys.readouterr().out
    assert ".vectorize(" in printed and ".parallelize(" in printed

    bicubic, features, boxes = (names[name] for name in ("bicubic", "features", "boxes"))
    slopes = rc.grad(lambda features, boxes: bicubic(features, boxes).sum(), argnums=1)
    compiled = rc.jit(slopes, schedule=rc.Schedule().fuse())
    assert_close(compiled(features, boxes), rc.interpret(slopes)(features, boxes), slack=10)


def test_a_transformers_model_from_its_folder(example, capsys):
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4])
    layers = {"encoder_layers": 1, "decoder_layers": 2, "d_model": 32, "num_queries": 5}
    config = transformers.DeformableDetrConfig(backbone_config=backbone, **layers)
    transformers.DeformableDetrForObjectDetection(config).save_pretrained("model")
    assert example(10, "model", "--size", "96", "128")["error"] < 1e-4
    assert "deformable_detr.MultiScaleDeformableAttention.forward" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        example(10, ".")
    assert "cannot load ." in capsys.readouterr().err


def test_a_batch_from_a_frame(example, images):
    made = example(11)
    assert made["batch"].shape == (4, 3, 128, 96) and made["batch"].flags.c_contiguous
    with images.open("batch.png") as picture:
        assert np.asarray(picture.convert("RGB")).std() > 30


def test_a_detectors_tail_finds_each_coin(example, images):
    made = example(12)
    assert made["found"].sum() == made["masks"].any(axis=(1, 2)).sum() == 24
    assert Path("objects.png").exists()
