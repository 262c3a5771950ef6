"""Awkward arrays, recycled memory, and the size of the workspace."""

import gc
import mmap
import os
import sys

import numpy as np
import pytest

import roicomp as rc
from roicomp.runtime import memory
from tests.children import in_child
from tests.support import OPS, SIZE, assert_close, noise, random_corners

SHAPE = (2, 5, 9, 11)
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory management")


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(bytearray(b"-" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


def field_of_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", "u1")])
    records["value"] = array
    return records["value"]


FORMS = {
    "read-only": read_only,
    "unaligned": unaligned,
    "odd strides": field_of_records,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "negative strides": lambda array: np.flip(np.flip(array).copy()),
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
}


@pytest.fixture
def x(rng):
    return noise(rng, SHAPE)


@pytest.fixture
def boxes(rng):
    return random_corners(rng, 6, SHAPE).astype("float32")


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_awkward_inputs_give_what_their_copies_give(x, boxes, form):
    grad = rc.roi_align(x, boxes, SIZE)
    awkward = [FORMS[form](array) for array in (x, boxes, grad)]
    seen = [
        (rc.roi_align(x, boxes, SIZE), rc.roi_align_backward(grad, boxes, SHAPE))
        for x, boxes, grad in (awkward, [np.array(a, "float32", order="C") for a in awkward])
    ]
    for actual, expected in zip(*seen):
        assert_close(actual, expected)


@pytest.mark.parametrize("form", FORMS)
def test_an_awkward_out_is_filled_or_refused(x, boxes, form):
    expected = rc.roi_align(x, boxes, SIZE)
    out = FORMS[form](np.zeros_like(expected))
    if out.flags.writeable:
        assert rc.roi_align(x, boxes, SIZE, out=out) is out
        np.testing.assert_array_equal(out, expected)
    else:
        with pytest.raises(rc.ArgumentError, match="out must be writable"):
            rc.roi_align(x, boxes, SIZE, out=out)
        assert not out.any()


@pytest.mark.parametrize("start", [0, 400, 980], ids=["the map's start", "its middle", "the boxes"])
def test_out_may_overlap_an_input(x, boxes, start):
    expected = rc.roi_align(x, boxes, SIZE)
    shared = np.concatenate([x.ravel(), boxes.ravel(), expected.ravel()])
    x, boxes, _ = np.split(shared, [x.size, x.size + boxes.size])
    out = shared[start : start + expected.size].reshape(expected.shape)
    rc.roi_align(x.reshape(SHAPE), boxes.reshape(-1, 5), SIZE, out=out)
    np.testing.assert_array_equal(out, expected)


def test_equal_results_get_memory_of_their_own(x):
    results = rc.jit(lambda x: (x, x, x.T.T, x + 0, (x.T.T + 0).reshape(-1)))(x)
    assert [y.tobytes() for y in results] == [x.tobytes()] * 5
    assert len({y.ctypes.data for y in (x, *results)}) == 6


def untouched(shape, dtype):
    """Zeros that take no memory until they are written."""
    size, no_reserve = int(np.prod(shape)) * np.dtype(dtype).itemsize, 0x4000
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve), dtype).reshape(shape)


@linux
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [(1, 2, 47_000, 47_000), (40, 8, 4096, 4096)], ids=["a map", "a batch"])
def test_offsets_past_2_to_the_32(rng, shape, layout):
    n, c, h, w = shape
    huge = untouched(shape, "uint8") if layout == "contiguous" else untouched((n, h, w, c), "uint8")
    huge = huge if layout == "contiguous" else huge.transpose(0, 3, 1, 2)
    huge[-1:, :, -16:, -16:] = corner = rng.integers(1, 256, (1, c, 16, 16), "uint8")
    box = np.array([[0, 2, 4, 14, 12]], "float32")
    moved = box + np.array([n - 1, w - 16, h - 16, w - 16, h - 16], "float32")
    expected = rc.interpret(rc.roi_align)(corner, box, SIZE)
    assert huge.size > 2**32
    assert_close(rc.roi_align(huge, moved, SIZE), expected)


@linux
def test_a_loop_runs_past_2_to_the_31():
    huge = untouched((2**31 + 77,), "uint8")
    huge[[5, 2**31 + 1, -1]] = 1, 2, 4
    assert rc.jit(lambda x: x.sum())(huge) == 7


VIEWS = {
    "slice": lambda y: y[-1:],
    "reinterpreted": lambda y: y.view("uint8").reshape(2, -1).T,
    "memoryview": memoryview,
    "dlpack": np.from_dlpack,
    "as_strided": np.lib.stride_tricks.as_strided,
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_result_is_recycled_only_when_its_last_view_dies(view):
    x = np.ones(memory.SMALLEST_BLOCK, "float32")
    memory.release_memory()
    y = rc.relu(x)
    address, kept = y.ctypes.data, VIEWS[view](y)
    before = np.array(kept)
    del y
    gc.collect()
    others = [rc.relu(2 * x) for _ in range(memory.MOST_IDLE_BLOCKS + 1)]
    assert address not in [other.ctypes.data for other in others]
    np.testing.assert_array_equal(kept, before)
    del kept
    assert rc.relu(x).ctypes.data == address


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MOST_IDLE_BYTES", 2**22)
    memory.release_memory()
    for size in range(2**16, 2**21, 2**16):
        rc.relu(np.ones(size, "float32"))
        assert sum(block.size for block in memory._idle) <= 2**22 + memory.SMALLEST_BLOCK


@pytest.mark.slow
@linux
def test_a_long_run_does_not_grow():
    def body():
        from roicomp.runtime.kernel import Kernel

        def megabytes_grown(step, count):
            """The least of three rounds. A leak shows in each, and the allocator's own swings do not."""
            sizes = []
            for start in range(0, 4 * count, count):
                for k in range(start, start + count):
                    step(k)
                gc.collect()
                with open("/proc/self/statm") as file:
                    sizes.append(int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20)
            return np.diff(sizes).min()

        x, boxes = np.ones((1, 5, 9, 20_000), "float32"), np.ones((6, 5), "float32") * np.arange(5, dtype="f")
        rc.roi_align(x[..., 1:], boxes, (2, 3))  # the longest maps have a variant, whose compile is no growth
        assert megabytes_grown(lambda k: rc.roi_align(x[..., : k + 2], boxes, (2, 3)), 4096) < 3
        assert megabytes_grown(lambda k: rc.jit(lambda x: x + k).lower(x[0, 0, 0]).binary(), 100) < 3
        binary = rc.jit(rc.relu).lower(x).binary()
        assert megabytes_grown(lambda k: Kernel(binary), 400) < 1

    in_child(body)


WORKSPACES = [
    ("align", (2, 256, 200, 272), 1000, "float32", False),
    ("align", (2, 256, 200, 272), 1000, "float16", True),
    ("align", (1, 3, 2160, 3840), 100, "uint8", False),
    ("pool", (1, 64, 800, 1200), 4, "float32", False),
    ("rotated", (1, 64, 800, 1200), 4, "float32", False),
    ("align", (1, 64, 800, 1200), 4, "float16", True),
]


@pytest.mark.slow
@pytest.mark.parametrize(("op", "shape", "count", "dtype", "backward"), WORKSPACES)
def test_the_workspace_is_bounded(monkeypatch, op, shape, count, dtype, backward):
    """By one copy of the input as float32, the plans, and 4 MB for each thread.

    A few boxes may reserve a second copy, of which they touch only the windows that they cover.
    """
    copies = 2 if count < 10 else 1
    monkeypatch.setattr("roicomp.runtime.threads._count", threads := 16)
    x, forward = np.empty(shape, dtype), OPS[op].bind((7, 7))
    arrays = x, OPS[op].boxes(np.zeros((count, 5)), shape), np.empty((count, shape[1], 7, 7), dtype)

    def program(x, boxes, grad):
        return rc.vjp(forward, x, boxes, argnums=0)[1](grad) if backward else forward(x, boxes)

    plans = count * 8 * (shape[2] + shape[3] + 256)
    size = rc.jit(program).lower(*arrays).compile().workspace_size(*arrays)
    assert size <= copies * 4 * x.size + plans + threads * 4e6


@pytest.mark.parametrize("none", [[], np.array([])])
def test_a_lowered_kernel_takes_an_empty_list_for_no_boxes(x, none):
    kernel = rc.jit(lambda x, boxes: rc.roi_align(x, boxes, SIZE)).lower(x, rc.Spec((None, 5))).compile()
    assert kernel(x, none).shape == (0, x.shape[1], *SIZE)
