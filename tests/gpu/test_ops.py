"""Every op under its default GPU schedule, against the interpreter.

Each test runs on the simulator, where ptxas also assembles its PTX, and on fake CUDA tensors.
With --gpu it runs on hardware too.
"""

import importlib.util
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from xdsl.irdl import irdl_op_definition

import roicomp as rc
from roicomp import extend
from roicomp.gpu.lowering.footprints import MOST_STRIPS
from tests.gpu import mocks
from tests.support import (
    BOX_OPS,
    OPS,
    SPATIAL_OPS,
    assert_close,
    attention_inputs,
    in_layout,
    interpreted,
    noise,
    random_corners,
    random_map,
)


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


def to_device(array):
    """With the same strides, which `.cuda()` would make dense. PyTorch has no negative ones."""
    import torch

    from roicomp.torch.tensors import to_tensor

    strides = [abs(stride) // array.itemsize for stride in array.strides]
    values = to_tensor(array.copy(), "array")
    return torch.empty_strided(array.shape, strides, dtype=values.dtype, device="cuda").copy_(values)


def on_hardware(f, *arrays):
    from roicomp.torch.tensors import to_numpy

    return [to_numpy(result.cpu()) for result in f(*map(to_device, arrays))]


def assert_same_types_on_fake_tensors(f, arrays, results):
    """Only these have a device of their own, so only they show a stray array in host memory."""
    import torch
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        fakes = [
            torch.empty_strided(
                x.shape,
                [abs(stride) // x.itemsize for stride in x.strides],
                dtype=getattr(torch, x.dtype.name),
                device="cuda",
            )
            for x in arrays
        ]
        found = [(y.device.type, y.shape, str(y.dtype)) for y in f(*fakes)]
    assert found == [("cuda", y.shape, f"torch.{y.dtype.name}") for y in results]


@pytest.fixture(params=["simulated", "hardware"])
def gpu(request, monkeypatch, tmp_path):
    """`gpu(f, *arrays)` gives the results of f, which returns a tuple."""
    if request.param == "hardware":
        if not request.config.getoption("gpu"):
            pytest.skip("needs a GPU and --gpu")
        yield lambda f, *arrays, **options: on_hardware(rc.jit(f, **options), *arrays)
        return
    for driver in mocks.install(monkeypatch):

        def run(f, *arrays, driver=driver, **options):
            # PTX for sm_80 suits both architectures. Channels-last tests try LLVM's sm_90 output instead.
            early = all(array.flags.c_contiguous for array in arrays)
            driver.capabilities[0] = (8, 0) if early else (9, 0)
            results = [y.get() for y in rc.jit(f, **options)(*map(driver.cupy.asarray, arrays))]
            while driver.loaded and find_ptxas():
                assemble(driver.loaded.pop()[1], ["sm_80", "sm_90"] if early else ["sm_90"], tmp_path)
            if importlib.util.find_spec("torch"):
                assert_same_types_on_fake_tensors(rc.jit(f, **options), arrays, results)
            return results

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


@pytest.mark.slow
def test_box_op_and_its_gradients(request, gpu, rng, case):
    op, (layout, channels), dtype = case
    shape = op.shape(2, channels, 7, 11)
    x, (boxes, clean) = in_layout(random_map(rng, shape, dtype), layout), awkward_boxes(rng, op, shape, dtype)
    # A box gradient is slow to simulate, and much alike in all ops.
    wants_boxes = (layout, channels) == SHAPES[0] and op.name in ("align_fixed", "rotated")
    wants_boxes |= request.config.getoption("exhaustive")
    argnums = (0,) * (dtype != "uint8") + (1,) * (op.box_gradient and wants_boxes)
    y, *_ = check(gpu, rng, op.bind(), [x, boxes], argnums, [x, clean])
    assert np.isnan(y[-5:].astype(float)).all()


@pytest.mark.slow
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


def test_a_crop_of_few_channels_is_filled_off_the_map(gpu, rng):
    boxes = np.float32([[0, 0.2, 0.1, 1.5, 0.9], [0, 2, 2, 3, 3]])
    (y,) = check(gpu, rng, OPS["crop"].bind(), [noise(rng, (1, 3, 5, 9)), boxes], ())
    assert (y[1] == 0.5).all()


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


def test_bins_that_overlap_have_no_limit(gpu):
    def pool(x, boxes):
        return extend.apply_box_op(WholeBoxOp, x, boxes, output_size=(1, 4), spatial_scale=1.0)

    x, boxes = np.ones((1, 9, 2, 70), "float32"), np.array([[0, 0, 0, 3, 2], [0, 0, 0, 70, 2]], "float32")
    y, gradient = gpu(with_gradients(pool, (0,)), np.ones((2, 9, 1, 4), "float32"), x, boxes)
    assert (y[0] == 6).all() and (y[1] == 140).all()
    assert (gradient[..., :3] == 8).all() and (gradient[..., 3:] == 4).all()
    # A schedule of one's own gets the CPU's plans, whose room is bounded.
    (y,) = gpu(lambda *arrays: (pool(*arrays),), x, boxes, schedule=rc.Schedule())
    assert (y[0] == 6).all() and np.isnan(y[1]).all()


@pytest.mark.parametrize("name", ["align", "pool", "precise"])
def test_bins_too_long_for_their_lists(gpu, rng, name):
    """Samples off the map must not bring in the NaN beside the last box."""
    x = noise(rng, (1, 9, 3, 120))
    x[..., -1] = np.nan
    boxes = np.float32([[0, 2, 0, 9, 2], [0, -90, -9, 110, 2], [0, 50, 0, 500, 1]])
    check(gpu, rng, OPS[name].bind((1, 32)), [x, boxes], ())


@pytest.mark.slow
@pytest.mark.parametrize("size", [(256, 2), (0, 3), (2, 300)])
@pytest.mark.parametrize("channels", [2, 9])
def test_long_and_empty_sides(gpu, rng, size, channels):
    x = noise(rng, (1, channels, 4, 5))
    check(gpu, rng, OPS["align"].bind(size), [x, random_corners(rng, 1, x.shape)], (0,))


def test_a_gradient_on_a_map_whose_strips_wrap_round(gpu, rng):
    shape = (1, 1, 2, 8 * MOST_STRIPS + 40)
    boxes = np.float32([[0, left, 0, left + width, 1] for left, width in ((3, 9), (2040, 30), (0, 2088))])
    grad = noise(rng, (3, 1, 1, 3))
    grad[0, 0, 0, 1] = np.inf  # which must reach only its own taps

    def backward(grad, boxes):
        return (rc.roi_align_backward(grad, boxes, shape, 1.0, 2),)

    (actual,), (expected,) = gpu(backward, grad, boxes), interpreted(backward, grad, boxes)
    assert np.array_equal(np.isfinite(actual), np.isfinite(expected))
    assert_close(*(np.where(np.isfinite(y), y, 0) for y in (actual, expected)))


@pytest.mark.parametrize("schedule", [None, rc.Schedule().own_output(1, 1, 1)], ids=["default", "own_output"])
def test_a_crowded_gradient_stays_accurate(gpu, schedule):
    """Added one by one in float32, the small terms would all be lost beside the first."""
    grad = np.ones((2, 1, 128, 128), "float32")
    grad[0, 0, 0, 0] = 2.0**24

    def backward(grad, boxes):
        return (rc.roi_align_backward(grad, boxes, (1, 1, 1, 1), 1.0, 1),)

    (gradient,) = gpu(backward, grad, np.float32([[0, 0, 0, 1, 1]] * 2), schedule=schedule)
    assert gradient.item() == pytest.approx(grad.sum(dtype="float64"), rel=2e-4)


def test_scalars_and_empty_arrays_may_be_in_host_memory(gpu, rng):
    def f(x, boxes):
        return rc.roi_align(x, boxes, 2, np.float32(0.5)) * np.array(3, "float32"), rc.roi_align(x, [], 2)

    arrays = noise(rng, (1, 2, 5, 6)), random_corners(rng, 3, (1, 2, 5, 6)).astype("float32")
    for actual, expected in zip(gpu(f, *arrays), interpreted(f, *arrays), strict=True):
        assert_close(actual, expected)


def test_argmax(gpu, rng):
    x = in_layout(random_map(rng, (2, 9, 7, 11)), "channels_last")
    arrays = x, random_corners(rng, 5, x.shape).astype("int32")

    def pool(x, boxes):
        return rc.roi_pool(x, boxes, (2, 3), return_argmax=True)

    for actual, expected in zip(gpu(pool, *arrays), interpreted(pool, *arrays), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        ("softmax", (23, 29), "float16"),
        ("softmax", (182, 183), "float32"),
        ("soft_argmax", (67, 71), "float32"),
        ("joint_yx_pixels", (3, 5), "float64"),
    ],
)
def test_spatial_op_and_its_gradients(gpu, rng, name, size, dtype):
    arrays = [noise(rng, (2, 3, *size), dtype), np.array([0.5, 1, 2], dtype)]
    check(gpu, rng, SPATIAL_OPS[name], arrays, (0, 1))


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integers_are_exact(gpu, rng, dtype):
    def f(a, b):
        wide = a.astype("int64")  # NumPy sums uint8 as uint64, and PyTorch as int64
        return a * b + 1, np.maximum(a, b), wide.sum(1), np.max(a, axis=1), wide.sum(0)

    a, b = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 3, 700), dtype)
    for actual, expected in zip(gpu(f, a, b), f(a, b)):
        np.testing.assert_array_equal(actual, expected, strict=True)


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


def at_points(name, rng):
    """An op and its arrays, with one coordinate that is NaN."""
    x, (value, levels, *samples) = noise(rng, (2, 3, 9, 11)), attention_inputs(rng)
    f, *arrays = {
        "grid": (rc.grid_sample, x, noise(rng, (2, 3, 5, 2))),
        "attention": (rc.deformable_attention, value, np.array(levels), *samples),
        "pool": (
            lambda *arrays: rc.deform_roi_pool(*arrays, 2),
            x,
            random_corners(rng, 3, x.shape).astype("float32"),
            noise(rng, (3, 2, 2, 2)),
        ),
    }[name]
    arrays[min(len(arrays) - 1, 2)].flat[0] = np.nan
    return f, arrays


@pytest.mark.parametrize(("name", "argnums"), [("grid", (0, 1)), ("attention", (2, 3)), ("pool", (2,))])
def test_sampling_at_points(gpu, rng, name, argnums):
    check(gpu, rng, *at_points(name, rng), argnums)


@pytest.mark.parametrize("name", ["attention", "pool"])
def test_gradients_that_a_gpu_lacks_are_refused(rng, name):
    f, arrays = at_points(name, rng)
    with pytest.raises(rc.ScheduleError, match="CUDA has no gradient for this op's features"):
        rc.jit(rc.grad(lambda *arrays: f(*arrays).sum())).lower(*arrays, target="cuda:sm_80")


@pytest.mark.slow
def test_numpy_round_an_op(gpu, rng):
    def f(frame, boxes, rows):
        maps = frame[None, :, :, ::-1].transpose(0, 3, 1, 2).astype("float32")
        y = rc.roi_align(maps, boxes[rows] % 7.5, 2)[..., ::-1]
        return np.where(y > 100, np.log(y), np.pad(y, 1)[1:-1, 1:-1, 2:, 2:]), y.argmax(1)

    arrays = rng.integers(0, 256, (9, 11, 3), np.uint8), np.float32([[1, 2, 6, 7], [0, 8, 4, 12]])
    for pair in zip(gpu(f, *arrays, np.int32([1, -2, 1])), interpreted(f, *arrays, np.int32([1, -2, 1]))):
        assert_close(*pair)
    (taken,) = gpu(lambda x, rows: (x[rows],), np.float32([1, 2]), np.int32([1, 2]))
    np.testing.assert_array_equal(taken, [2, np.nan])
    with pytest.raises(rc.ArgumentError, match="cannot compute a sine"):
        rc.jit(np.sin).lower(np.ones(2), target="cuda:sm_80").as_text("llvm")


def test_crops_warps_and_pasting(gpu, rng):
    image = noise(rng, (12, 14, 3), "float32")
    boxes = np.float32([[1, 2, 13.5, 11], [-4, 3, 5, 20], [np.nan, 0, 1, 1]])
    matrices = np.float32([[[1, 0, -1], [0, 1, 1]], [[1.1, 0, 2.3], [0.1, 0.9, -9.4]]])
    check(gpu, rng, lambda x, b: rc.resized_crop(x, b, (3, 4), fill=2), (image, boxes), (0,))
    check(gpu, rng, lambda x, m: rc.warp(x, m, (3, 4), fill=2), (image, matrices), (0, 1))
    check(gpu, rng, lambda m, b: rc.paste_masks(m, b, (9, 8), threshold=None), (image[:3], boxes), (0,))
