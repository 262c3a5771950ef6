"""Crops, warps and pasted masks: compiled kernels against the references, and their gradients."""

from functools import partial

import numpy as np
import pytest

import roicomp as rc
from roicomp.trace.execution import kernel_for
from tests.support import gradient, interpreted

MEAN, STD = np.float32([124, 116, 104]), np.float32([58, 57, 56])


def image_of(shape, dtype="uint8", seed=0):
    return (np.random.default_rng(seed).random(shape) * 255).astype(dtype)


def boxes_in(height, width, count=8, seed=1):
    """Fractional, from under a pixel to twice the image, and partly off it."""
    rng = np.random.default_rng(seed)
    halves = np.geomspace(0.3, [width, height], count) * rng.uniform(0.5, 1, (count, 2))
    centres = rng.uniform(0, [width, height], (count, 2))
    return np.r_[np.c_[centres - halves, centres + halves], [[0, 0, width, height]]].astype("float32")


def transforms_in(height, width, form):
    rng = np.random.default_rng(2)
    corners = boxes_in(height, width)[2:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    if form == "corners":
        return (corners + rng.uniform(-0.2, 0.2, corners.shape) * np.ptp(corners, 1, keepdims=True)).astype(
            "f"
        )
    matrices = np.eye(3) + rng.normal(size=(5, 3, 3)) * [[0.5, 0.5, 9], [0.5, 0.5, 9], [0.002, 0.002, 0]]
    return matrices[:, :2].copy() if form == "affine" else matrices


def assert_matches(f, *arrays, tolerance=0.02):
    """A sum that is near a half may round either way, but few are."""
    result, expected = f(*arrays), interpreted(f, *arrays)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "ub":
        differences = np.abs(result.astype(int) - expected)
        assert differences.max(initial=0) <= 1 and differences.sum() <= 0.01 * differences.size
    else:
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol=0, atol=tolerance)


def views_of(frame):
    """All but the first share one kernel."""
    wide = np.dstack([frame, frame[..., :1]])
    planar = frame.transpose(2, 0, 1).copy().transpose(1, 2, 0)
    yield from (frame, frame[..., ::-1], wide[::-1, 3:, 2::-1], frame[:, ::-1, ::-1], planar)
    yield from (np.rot90(frame)[..., ::-1], frame[:, :2, ::-1])


SIZES = [(19, 37), (1, 1), (33, 70)]


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.slow
def test_crops_of_any_view(antialias):
    for image in views_of(image_of((50, 171, 3))):
        for size in SIZES:
            boxes = boxes_in(*image.shape[:2])
            assert_matches(partial(rc.resized_crop, output_size=size, antialias=antialias), image, boxes)


def test_warps_of_any_view():
    for image in views_of(image_of((50, 171, 3))):
        for size in SIZES:
            corners = transforms_in(*image.shape[:2], "corners")
            assert_matches(partial(rc.warp, output_size=size), image, corners)


@pytest.mark.parametrize(("step", "options"), [(1, {}), (-1, {"filter": "bicubic", "fill": 114})])
def test_warps_that_lie_mostly_off_the_image(step, options):
    """Blocks of bins that cannot reach the image are skipped."""
    turns = np.exp(1j * np.pi * np.arange(16) / 8) * np.resize([0.2, 1, 7], 16)
    rows = np.stack([turns, 1j * turns, 10 + 7j - turns * (250 + 21j)], -1).round(6)
    matrices, image = np.float32(np.stack([rows.real, rows.imag], 1)), image_of((14, 20, 3))
    matrices[4, 1] = [0, 1, -4]  # the first row lies exactly on the bound

    def warp(image, matrices):
        return rc.warp(image, matrices, (40, 300), inverse=True, **options)[:, :, ::step]

    assert_matches(warp, image, matrices)
    assert "q_i_out" in rc.jit(warp).lower(image, matrices).pseudocode()


def test_warps_across_the_borders_of_thin_images():
    """Integer pixels are read in adjacent pairs, which a side of one or two pixels barely holds."""
    shift = np.float32([[[3, 0.4, 9], [-0.3, 3, 7]], [[-2, 0, 30], [0, 5, 6]]])
    for sides in [(1, 1), (1, 9), (9, 1), (2, 2), (2, 3), (3, 12)]:
        assert_matches(partial(rc.warp, output_size=(20, 37)), image_of((*sides, 3)), shift)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((40, 90), "uint8", {"filter": "nearest", "fill": 9}),
        ((40, 90, 4), "uint16", {"filter": "area", "antialias": False, "fill": (1, 2, 3, 4)}),
        ((3, 40, 90), "float32", {"filter": "bicubic", "layout": "CHW", "fill": np.nan}),
        ((40, 90, 2), "float16", {"filter": "area", "dtype": "float32"}),
        ((40, 90, 19), "float64", {"filter": "bicubic", "antialias": False}),
    ],
)
@pytest.mark.slow
def test_crops_of_other_kinds(shape, dtype, options):
    assert_matches(
        lambda x, b: rc.resized_crop(x, b, (19, 21), **options), image_of(shape, dtype), boxes_in(40, 90)
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "form", "options"),
    [
        ((40, 90), "uint8", "affine", {"filter": "bicubic", "border": "replicate"}),
        ((40, 90, 4), "uint16", "perspective", {"filter": "nearest", "fill": (1, 2, 3, 4)}),
        ((3, 40, 90), "float32", "perspective", {"layout": "CHW", "fill": np.nan, "inverse": True}),
        ((40, 90, 3), "float32", "affine", {"border": "reflect"}),
        ((40, 90, 19), "float64", "corners", {"fill": 3}),
    ],
)
@pytest.mark.slow
def test_warps_of_other_kinds(shape, dtype, form, options):
    transforms = transforms_in(40, 90, form)
    assert_matches(lambda x, t: rc.warp(x, t, (19, 21), **options), image_of(shape, dtype), transforms)


@pytest.mark.parametrize("options", [{}, {"threshold": None}, {"threshold": 99.0, "covers": "image"}])
def test_pasting(options):
    for size in [(50, 171), (3, 5)]:
        masks = image_of((9, 7, 40), "float32") / (1 if "covers" in options else 255)
        assert_matches(
            partial(rc.paste_masks, image_size=size, **options), masks, boxes_in(*size), tolerance=1e-4
        )


@pytest.mark.parametrize(
    ("op", "rows"), [(rc.resized_crop, boxes_in(50, 171)), (rc.warp, transforms_in(50, 171, "affine"))]
)
def test_normalising_is_one_kernel_that_copies_nothing_and_serves_every_size(op, rows):
    f = rc.jit(lambda frame, rows, size: ((op(frame, rows, size) - MEAN) / STD).transpose(0, 3, 1, 2))
    frame = image_of((50, 171, 3))
    expected = ((op(frame, rows, (19, 37)) - MEAN) / STD).transpose(0, 3, 1, 2)
    batch = f(frame, rows, (19, 37))
    np.testing.assert_array_equal(batch, expected, strict=True)
    assert batch.flags.c_contiguous

    kernels, large = kernel_for.cache_info().misses, image_of((1080, 1920, 3))
    assert f(large, rows[:1], (64, 48)).shape == (1, 3, 64, 48)
    assert op(large, rows.repeat(9, axis=0), (1, 4)).shape == (9 * len(rows), 1, 4, 3)
    assert kernel_for.cache_info().misses == kernels
    few = (large, rows[:1], (64, 48))
    assert f.lower(*few).compile().workspace_size(*few) / rc.get_num_threads() < 4e6 < large.nbytes


@pytest.mark.parametrize(
    ("f", "rows", "shape"),
    [
        (lambda x, b: rc.resized_crop(x, b, (5, 7), fill=3), boxes_in(20, 30), (20, 30, 3)),
        (lambda x, t: rc.warp(x, t, (5, 7), fill=3), transforms_in(20, 30, "corners"), (20, 30, 3)),
        (lambda x, b: rc.paste_masks(x, b, (20, 30), threshold=None), boxes_in(20, 30), (9, 4, 5)),
    ],
)
@pytest.mark.slow
def test_the_images_gradient_is_the_adjoint(f, rows, shape):
    x = image_of(shape, "float32")
    linear = interpreted(f, x, rows).astype(float) - interpreted(f, 0 * x, rows)
    cotangent = image_of(linear.shape, "float32", seed=3)
    pulled = gradient(lambda g, *arrays: g(*arrays), f, (x, rows), cotangent)
    assert np.vdot(pulled.astype(float), x) == pytest.approx(np.vdot(linear, cotangent), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("affine", {"fill": (300, 0, -50)}),
        ("perspective", {"border": "reflect"}),
        ("corners", {"filter": "bicubic"}),
    ],
)
def test_the_transforms_gradient_is_a_finite_difference(form, options):
    def f(x, transforms):
        return rc.warp(x, transforms, (5, 7), **options)

    x, transforms = image_of((20, 30, 3), "float64"), transforms_in(20, 30, form).astype(float)
    cotangent = image_of((len(transforms), 5, 7, 3), "float64", seed=3)
    step = np.random.default_rng(4).normal(size=transforms.shape) * 1e-8
    change = interpreted(f, x, transforms + step) - interpreted(f, x, transforms - step)
    for run in (interpreted, lambda g, *arrays: g(*arrays)):
        pulled = gradient(run, f, (x, transforms), cotangent, argnum=1)
        assert np.vdot(pulled, 2 * step) == pytest.approx(np.vdot(change, cotangent), rel=1e-3)


@pytest.mark.slow
def test_tensors_give_tensors_with_gradients():
    torch = pytest.importorskip("torch")
    x, boxes = image_of((3, 20, 30), "float32"), boxes_in(20, 30)
    tensor = torch.tensor(x, requires_grad=True)
    crops = rc.resized_crop(tensor, torch.from_numpy(boxes[-1:]), (5, 6), layout="CHW")
    expected = torch.nn.functional.interpolate(tensor[None], (5, 6), mode="bilinear", antialias=True)
    torch.testing.assert_close(crops, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), tensor) for y in (crops, expected)))
    pasted = rc.paste_masks(tensor / 255, torch.from_numpy(boxes[-3:]), (20, 30))
    assert (
        pasted.dtype == torch.bool and (pasted.numpy() == rc.paste_masks(x / 255, boxes[-3:], (20, 30))).all()
    )


def test_verify_allows_a_level_of_rounding():
    frame, boxes = image_of((40, 50, 3)), np.float32([[5, 5, 20, 9], [0, 0, 36, 30]])
    f = rc.jit(lambda frame, boxes: rc.resized_crop(frame, boxes, (6, 9)))
    assert rc.verify(f, frame, boxes, schedule=rc.Schedule()).error == pytest.approx(
        1 / f(frame, boxes).max()
    )


def test_a_crop_is_planned_only_where_it_is_used():
    crop = rc.jit(partial(rc.resized_crop, output_size=(8, 8)))
    text = crop.lower(np.zeros((40, 50, 3), "uint8"), np.float32([[1, 2, 30, 35]])).as_text("loops")
    assert 'role = "gather"' in text and 'role = "plan"' not in text
