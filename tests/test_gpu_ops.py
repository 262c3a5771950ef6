"""Every op under its default GPU schedule, against the interpreter.

Each test runs on the simulator, where ptxas also assembles its PTX, and on hardware if there is any.
"""

import importlib.util
import itertools
import shutil
import subprocess
from pathlib import Path

import gpu_mocks
import numpy as np
import pytest
from support import (
    BOX_OPS,
    OPS,
    SPATIAL_OPS,
    assert_close,
    in_layout,
    interpreted,
    noise,
    random_corners,
    random_map,
)
from xdsl.irdl import irdl_op_definition

import roicomp as rc
from roicomp import extend
from roicomp.runtime import cuda_driver


def find_ptxas():
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    wheels = (path for folder in folders for path in Path(folder).glob("*/bin/ptxas"))
    return shutil.which("ptxas") or next(wheels, None)


def assemble(ptx, architectures, folder):
    (folder / "kernel.ptx").write_text(ptx)
    for architecture in architectures:
        command = [find_ptxas(), f"-arch={architecture}", "-O0", "--warning-as-error", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def on_hardware(f, *arrays):
    from roicomp.torch.tensors import to_numpy, to_tensor

    results = f(*(to_tensor(array, "array").cuda() for array in arrays))
    return [to_numpy(result.cpu()) for result in results]


@pytest.fixture(params=["simulated", "hardware"])
def gpu(request, monkeypatch, tmp_path):
    """`gpu(f, *arrays)` gives the results of f, which returns a tuple."""
    if request.param == "hardware":
        if not (shutil.which("nvidia-smi") and pytest.importorskip("torch").cuda.is_available()):
            pytest.skip("needs a GPU")
        yield lambda f, *arrays: on_hardware(rc.jit(f), *arrays)
        return
    # So few blocks must each take several tasks, which tests the reuse of their shared memory.
    monkeypatch.setattr(cuda_driver, "MAX_BLOCKS", 5)
    for driver in gpu_mocks.install(monkeypatch):

        def run(f, *arrays, driver=driver):
            # PTX for sm_80 suits both architectures. Channels-last tests try LLVM's sm_90 output instead.
            early = all(array.flags.c_contiguous for array in arrays)
            driver.capabilities[0] = (8, 0) if early else (9, 0)
            results = rc.jit(f)(*map(driver.cupy.asarray, arrays))
            while driver.loaded and find_ptxas():
                assemble(driver.loaded.pop()[1], ["sm_80", "sm_90"] if early else ["sm_90"], tmp_path)
            return [result.get() for result in results]

        yield run


def with_gradients(f, argnums):
    def both(cotangent, *arrays):
        y, pull = rc.vjp(f, *arrays, argnums=argnums)
        return y, *pull(cotangent)

    return both


def check(gpu, rng, f, arrays, argnums, clean=None):
    """`clean` are the arrays that the interpreter gets, if they differ."""
    clean = arrays if clean is None else clean
    y = interpreted(f, *clean)
    cotangent, both = noise(rng, y.shape, y.dtype.name), with_gradients(f, argnums)
    if not argnums:
        both = lambda cotangent, *arrays: (f(*arrays),)  # noqa: E731
    results, expected = gpu(both, cotangent, *arrays), interpreted(both, cotangent, *clean)
    for k, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        long_sum = k > 0 and actual.ndim != 4
        assert_close(actual, wanted, 10 if long_sum else 1, scale=long_sum)
    return results


def awkward_boxes(rng, op, shape, dtype, count=6):
    """The GPU's boxes, and the interpreter's, in which NaN coordinates stand for bad batch indices."""
    special = [[0, np.nan, 1, 4, 5], [1, 3, 3, 3, 3], [0, 7, 6, 2, 1], [1, -40, -30, 50, 60]]
    bad = [[index, 1, 1, 6, 5] for index in (-1, shape[0], 0.5, np.nan, 1e12)]
    corners = np.r_[random_corners(rng, count, shape), special, bad]
    boxes = op.boxes(corners, shape, dtype="float64" if dtype == "float64" else "float32")
    clean = boxes.copy()
    clean[-len(bad) :, 0], clean[-len(bad) :, 1:] = 0, np.nan
    return boxes, clean


SHAPES = [("contiguous", 13), ("channels_last", 11), ("contiguous", 3), ("channels_last", 3), ("strided", 10)]
DTYPES = ["float32", "float16", "bfloat16", "float64", "uint8"]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = list(itertools.product(BOX_OPS, SHAPES, DTYPES))
        if not metafunc.config.getoption("exhaustive"):
            # Each op takes NCHW, and each kind of plan one other form.
            cases = [(op, SHAPES[0], DTYPES[k % 4]) for k, op in enumerate(BOX_OPS)]
            cases += [(op, SHAPES[1 + k % 4], DTYPES[(k + 2) % 5]) for k, op in enumerate(BOX_OPS[:8])]
        metafunc.parametrize("case", cases, ids=lambda case: f"{case[0]}-{case[1][0]}{case[1][1]}-{case[2]}")


def test_box_op_and_its_gradients(request, gpu, rng, case):
    op, (layout, channels), dtype = case
    shape = op.shape(2, channels, 7, 11)
    x, (boxes, clean) = in_layout(random_map(rng, shape, dtype), layout), awkward_boxes(rng, op, shape, dtype)
    # A box gradient is four more gathers, and much alike in all ops.
    wants_boxes = (layout, channels) == SHAPES[0] and op.name in ("align_fixed", "rotated")
    wants_boxes |= request.config.getoption("exhaustive")
    argnums = (0,) * (dtype != "uint8") + (1,) * (op.box_gradient and wants_boxes)
    y, *_ = check(gpu, rng, op.bind(), [x, boxes], argnums, [x, clean])
    assert np.isnan(y[-5:].astype(float)).all()


@pytest.mark.parametrize(
    ("channels", "layout", "channels_last"),
    [
        (128, "channels_last", False),
        (64, "channels_last", True),
        (136, "contiguous", True),
        (1, "contiguous", False),
    ],
)
def test_wide_and_single_channels(gpu, rng, channels, layout, channels_last):
    shape = (1, channels, 5, 9)
    x, boxes = in_layout(noise(rng, shape), layout), random_corners(rng, 4, shape).astype("float32")
    check(gpu, rng, OPS["align_fixed"].bind((4, 3), channels_last=channels_last), [x, boxes], (0,))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_one_box_on_a_large_map(gpu, rng, layout):
    x = in_layout(noise(rng, (1, 40, 13, 23)), layout)
    check(gpu, rng, OPS["align"].bind(), [x, random_corners(rng, 1, x.shape)], ())


def test_a_crowded_gradient_has_the_same_bits_in_any_order_of_threads(gpu, rng):
    shape = (3, 9, 5, 9)
    boxes, grad = random_corners(rng, 150, shape).astype("float32"), noise(rng, (150, 9, 2, 3))

    def backward(grad, boxes):
        return (rc.roi_align_backward(grad, boxes, shape),)

    (first,), (second,) = gpu(backward, grad, boxes), gpu(backward, grad, boxes)
    assert first.tobytes() == second.tobytes()
    assert_close(first, interpreted(backward, grad, boxes)[0])


def test_pyramid_with_levels_padding_and_no_boxes(gpu, rng):
    maps = [noise(rng, (2, 9, *size)) for size in ((9, 17), (5, 9), (2, 3))]
    boxes, levels = random_corners(rng, 9, maps[0].shape).astype("float32"), np.arange(9) % 3
    boxes[0, 0], levels[1] = -1, 3

    def pool(a, b, c, boxes, levels):
        return rc.multiscale_roi_align([a, b, c], boxes, 2, [1, 0.5, 0.25], levels=levels, padded=True)

    clean = boxes.copy()
    clean[1, 1:] = np.nan
    y, *_ = check(gpu, rng, pool, [*maps, boxes, levels], (0, 1, 2), [*maps, clean, levels % 3])
    assert not y[0].any() and np.isnan(y[1]).all()
    _, *gradients = check(gpu, rng, pool, [*maps, boxes[:0], levels[:0]], (0, 1, 2))
    assert not any(gradient.any() for gradient in gradients)


@irdl_op_definition
class WholeBoxOp(extend.BoxOp):
    name = "test.whole_box"


@extend.geometry_of(WholeBoxOp)
class WholeBox(extend.Separable):
    """Every bin sums the whole box, so a wide box has more taps than its plan holds."""

    def along(self, span, p, u):
        first, stop = (extend.clamp(end.to(extend.INDEX), 0, span.size) for end in (span.start, span.end))
        return extend.Sample(stop - first, [(first + u, None)])


def test_a_box_that_overflows_its_plan_gives_nan(gpu):
    def pool(x, boxes):
        return extend.apply_box_op(WholeBoxOp, x, boxes, output_size=(1, 4), spatial_scale=1.0)

    x, boxes = np.ones((1, 1, 2, 40), "float32"), np.array([[0, 0, 0, 3, 2], [0, 0, 0, 40, 2]], "float32")
    y, gradient = gpu(with_gradients(pool, (0,)), np.ones((2, 1, 1, 4), "float32"), x, boxes)
    assert (y[0] == 6).all() and np.isnan(y[1]).all()
    assert (gradient[..., :3] == 4).all() and not gradient[..., 3:].any()
    with pytest.raises(rc.ArgumentError, match="overlap too much"):
        rc.jit(pool, schedule=rc.Schedule())(x, boxes)


def test_argmax(gpu, rng):
    x = in_layout(random_map(rng, (2, 9, 7, 11)), "channels_last")
    arrays = x, random_corners(rng, 5, x.shape).astype("int32")

    def pool(x, boxes):
        return rc.roi_pool(x, boxes, (2, 3), return_argmax=True)

    for actual, expected in zip(gpu(pool, *arrays), interpreted(pool, *arrays), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        ("softmax", (23, 29), "float16"),
        ("soft_argmax", (67, 71), "float32"),
        ("joint_yx_pixels", (3, 5), "float64"),
    ],
)
def test_spatial_op_and_its_gradients(gpu, rng, name, size, dtype):
    arrays = [noise(rng, (2, 3, *size), dtype), np.array([0.5, 1, 2], dtype)]
    check(gpu, rng, SPATIAL_OPS[name], arrays, (0, 1))


def head(x, boxes):
    return rc.relu(rc.roi_align(x, boxes, (2, 3), 0.5)).mean(axis=(2, 3))


def normalised_crops(x, boxes):
    return ((rc.roi_align(x, boxes, (5, 4), 1.0, 1) - 120.0) / 60.0).transpose(0, 2, 3, 1)


def tensor_ops(x, boxes):
    peaks = rc.sigmoid(x[:, ::2]).max(axis=(1, 2, 3))
    return rc.concatenate([peaks, rc.sqrt(rc.exp(x).sum()).reshape(1), boxes[:, 1]])


@pytest.mark.parametrize(
    ("f", "channels", "dtype"),
    [(head, 10, "float32"), (normalised_crops, 3, "uint8"), (tensor_ops, 3, "float32")],
)
def test_fused_graph(gpu, rng, f, channels, dtype):
    x = in_layout(random_map(rng, (2, channels, 7, 11), dtype), "channels_last")
    boxes = random_corners(rng, 5, x.shape).astype("float32")
    check(gpu, rng, f, [x, boxes], (0,) * (dtype != "uint8"))


@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas")
@pytest.mark.parametrize("target", ["cuda:sm_75", "cuda:sm_86", "cuda:sm_89"])
def test_other_targets_assemble_and_never_fuse_a_product_with_a_sum(tmp_path, target):
    """ptxas may fuse any pair that lacks a rounding mode, which would move samples by an ulp."""
    x = rc.Spec([None], "float32")
    ptx = rc.jit(lambda a, b, c: rc.sqrt(a * b + c) / c).lower(x, x, x, target=target).as_text("asm")
    assemble(ptx, [target.removeprefix("cuda:")], tmp_path)
    assert all(f"{op}.rn.f32" in ptx for op in ("mul", "add", "sqrt", "div")) and "fma" not in ptx
