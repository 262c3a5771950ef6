"""A transpose, slice, flip or cast beside an op costs no copy."""

import numpy as np
import pytest

import roicomp as rc
from tests.support import assert_close

FRAME = np.random.default_rng(0).integers(0, 256, (37, 45, 3), np.uint8)
BATCH = np.random.default_rng(1).standard_normal((3, 20, 21, 26)).astype("float32")
BOXES = np.float32([[0, 1, 2, 15, 9], [0, 3.5, 0, 9, 12.25]])


def align(x):
    return rc.roi_align(x, BOXES, (3, 5), sampling_ratio=2)


def buffers(f, *args):
    """Those of the tensor stage, where each map that is left has one."""
    return rc.jit(f).lower(*args, schedule=rc.Schedule().fuse()).as_text("loops").count("simd.alloc")


def slow_but(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


AHEAD = {
    "hwc": (FRAME, lambda x: x.transpose(2, 0, 1)[None]),
    "bgr_as_float": (FRAME, lambda x: x[None, ..., ::-1].astype("float32").transpose(0, 3, 1, 2)),
    "two_channels_as_double": (FRAME, lambda x: x[..., 1:].T[None].astype("float64")),
    "reversed_argument": (FRAME[:, :, ::-1], lambda x: x[None].transpose(0, 3, 1, 2)),
    "window": (BATCH, lambda x: x[1:, 2:-1, 3:, ::2]),
    "mirrored": (BATCH, lambda x: x[2, None, :, ::-1, ::-1].copy()),
    "narrowed": (BATCH.astype("float64"), lambda x: x.astype("float32")[..., 1:]),
}


@pytest.mark.parametrize("name", slow_but(AHEAD, "bgr_as_float", "window"))
def test_a_sampling_op_reads_in_place(name):
    x, move = AHEAD[name]
    assert buffers(lambda x: align(move(x)), x) == buffers(align, move(x).copy())
    assert_close(rc.jit(lambda x: align(move(x)))(x), rc.interpret(align)(move(x)))


@pytest.mark.slow
def test_gradients_read_in_place_too():
    def loss(x, boxes):
        maps = x[:, 3:0:-1].astype("float64")
        return (rc.roi_align(maps, boxes, 2) ** 2).sum() + rc.roi_pool(maps, BOXES, 2).sum()

    gradient = rc.grad(loss, argnums=(0, 1))
    for pair in zip(rc.jit(gradient)(BATCH, BOXES), rc.interpret(gradient)(BATCH, BOXES)):
        assert_close(*pair, 10)


@pytest.mark.slow
def test_a_cast_that_rounds_is_kept():
    def f(x):
        return align(x.astype("float16").astype("float32"))

    assert_close(rc.jit(f)(BATCH), rc.interpret(align)(BATCH.astype("float16").astype("float32")))


@pytest.mark.parametrize("op", [rc.spatial_softmax, rc.spatial_soft_argmax])
def test_a_softmax_reads_in_place(op):
    def f(x):
        return op(x.astype("float64")[::-1, 2:])

    assert buffers(f, BATCH) <= buffers(op, BATCH)
    assert_close(rc.jit(f)(BATCH), rc.interpret(op)(BATCH[::-1, 2:].astype("float64")))


CORNERS, GRID = BOXES[:, 1:], np.random.default_rng(2).uniform(-1.1, 1.1, (3, 9, 21, 2)).astype("float32")
MANY = np.tile(BOXES, (60, 1))
POINTS = np.random.default_rng(3).uniform(0, 1, (3, 5, 2, 1, 4, 2)).astype("float32")
OPS = {
    "align": lambda: rc.roi_align(BATCH, MANY, (6, 7), sampling_ratio=2),
    "resized_crop": lambda: rc.resized_crop(FRAME, CORNERS, (20, 19), dtype="float32"),
    "sparse": lambda: rc.roi_align(BATCH, BOXES[:1], 4),
    "channels_last": lambda: rc.roi_align(np.moveaxis(BATCH, 3, 1), MANY, 4, channels_last=True),
    "few_channels": lambda: rc.roi_align(BATCH[:, :3].copy(), MANY, (40, 36), sampling_ratio=1),
    "pool": lambda: rc.roi_pool(BATCH, MANY, 5),
    "ps_align": lambda: rc.ps_roi_align(BATCH[:, :18].copy(), MANY, (2, 3)),
    "rotated": lambda: rc.roi_align_rotated(BATCH, np.c_[MANY, MANY[:, 1]], 4, sampling_ratio=2),
    "grid_sample": lambda: rc.grid_sample(BATCH, GRID),
    "grid_sample_colours": lambda: rc.grid_sample(BATCH[:, :3].copy(), GRID),
    "warp": lambda: rc.warp(FRAME, np.float32([[[1, 0.2, 0], [0, 0.9, -3]]]), (20, 19), dtype="float32"),
    "paste_masks": lambda: rc.paste_masks(BATCH[0, :2], CORNERS, (17, 40), threshold=None)[:, None],
    "attention": lambda: rc.deformable_attention(
        BATCH[..., :2, :16].copy(), [(4, 5)], POINTS, POINTS[..., 0].copy()
    )[..., None, :],
}


def pytest_generate_tests(metafunc):
    if "op_name" in metafunc.fixturenames:
        metafunc.parametrize(
            "op_name", OPS if metafunc.config.option.exhaustive else slow_but(["align", "warp"], "align")
        )


def test_flips_and_slices_after_an_op_fold_into_its_stores(op_name):
    def f():
        return OPS[op_name]()[:, ::-1, ::-1, 1::2]

    assert buffers(f) <= buffers(OPS[op_name]) + (
        op_name in ("paste_masks", "attention")
    )  # these keep a copy
    assert_close(rc.jit(f)(), rc.interpret(f)())
