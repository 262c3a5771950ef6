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


AHEAD = {
    "hwc": (FRAME, lambda x: x.transpose(2, 0, 1)[None]),
    "bgr_as_float": (FRAME, lambda x: x[None, ..., ::-1].astype("float32").transpose(0, 3, 1, 2)),
    "two_channels_as_double": (FRAME, lambda x: x[..., 1:].T[None].astype("float64")),
    "reversed_argument": (FRAME[:, :, ::-1], lambda x: x[None].transpose(0, 3, 1, 2)),
    "window": (BATCH, lambda x: x[1:, 2:-1, 3:, ::2]),
    "mirrored": (BATCH, lambda x: x[2, None, :, ::-1, ::-1].copy()),
    "narrowed": (BATCH.astype("float64"), lambda x: x.astype("float32")[..., 1:]),
}


@pytest.mark.parametrize("name", AHEAD)
def test_a_sampling_op_reads_in_place(name):
    x, move = AHEAD[name]
    assert buffers(lambda x: align(move(x)), x) == buffers(align, move(x).copy())
    assert_close(rc.jit(lambda x: align(move(x)))(x), rc.interpret(align)(move(x)))


def test_gradients_read_in_place_too():
    def loss(x, boxes):
        maps = x[:, 3:0:-1].astype("float64")
        return (rc.roi_align(maps, boxes, 2) ** 2).sum() + rc.roi_pool(maps, BOXES, 2).sum()

    gradient = rc.grad(loss, argnums=(0, 1))
    for pair in zip(rc.jit(gradient)(BATCH, BOXES), rc.interpret(gradient)(BATCH, BOXES)):
        assert_close(*pair, 10)


def test_a_cast_that_rounds_is_kept():
    def f(x):
        return align(x.astype("float16").astype("float32"))

    assert_close(rc.jit(f)(BATCH), rc.interpret(align)(BATCH.astype("float16").astype("float32")))


@pytest.mark.parametrize("op", [rc.spatial_softmax, rc.spatial_soft_argmax])
def test_a_softmax_reads_in_place(op):
    def f(x):
        return op(x[:, :17, 1:].astype("float64"))

    assert buffers(f, BATCH) <= buffers(op, BATCH)
    assert_close(rc.jit(f)(BATCH), rc.interpret(op)(BATCH[:, :17, 1:].astype("float64")))
