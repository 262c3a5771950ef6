"""Compiled code against the interpreter, on seeded random input in every type and layout.

Each combination costs a compile, so by default an op meets three types, layouts and channel counts,
each time with one variant of its kernel. --exhaustive tries every type in every layout, with both.
"""

import zlib

import numpy as np
import pytest

import roicomp as rc
from tests.support import (
    BOX_OPS,
    SPATIAL_OPS,
    assert_matches_interpreter,
    in_layout,
    random_corners,
    random_map,
)

DTYPES = ["float32", "float64", "float16", "bfloat16", "uint8"]
LAYOUTS = ["contiguous", "channels_last", "strided"]
CHANNELS = [1, 3, 16, 19, 80]
SIZES = [(2, 3), (7, 7), (1, 1), (5, 2), (3, 17)]

# (images, height, width, boxes): kernels differ between many boxes on a small map and few on a large one.
DENSE = [(2, 11, 13, 40), (3, 2, 5, 7), (2, 4, 2, 1)]
SPARSE = [(1, 67, 101, 2), (3, 41, 59, 5)]
WORKLOADS = DENSE + SPARSE


def pytest_generate_tests(metafunc):
    if "dtype" not in metafunc.fixturenames:
        return
    exhaustive = metafunc.config.getoption("--exhaustive")
    ops = BOX_OPS if "box" in metafunc.function.__name__ else SPATIAL_OPS
    cases = [
        (op, dtype, layout, CHANNELS[(i + k + j * exhaustive) % len(CHANNELS)])
        for i, op in enumerate(ops)
        for j, dtype in enumerate(DTYPES)
        for k, layout in enumerate(LAYOUTS)
        if exhaustive or k == (i + j) % len(DTYPES)
    ]
    metafunc.parametrize(("op", "dtype", "layout", "channels"), cases, ids=str)


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.mark.slow
def test_compiled_box_op(request, rng, op, dtype, layout, channels):
    exhaustive = request.config.getoption("--exhaustive")
    sparse = (BOX_OPS.index(op) + 2 * DTYPES.index(dtype)) % 5 < 2
    size = SIZES[rng.integers(1 if op.position_sensitive and channels > 3 else len(SIZES))]
    channels_last = bool(rng.random() < (0.75 if layout == "channels_last" else 0.25))
    scale = float(rng.choice([1, 0.25, 0.7]))
    f = op.bind(size, scale, channels_last=channels_last)
    argnums = [0] * (dtype != "uint8") + [1] * (op.box_gradient and (exhaustive or dtype == "float32"))
    if op.name == "multiscale" and dtype in ("float16", "bfloat16"):
        argnums.remove(0)  # one map on two levels would round twice; test_compiled_pyramid has these
    for images, height, width, count in WORKLOADS if exhaustive else SPARSE if sparse else DENSE:
        shape = op.shape(images, channels, height, width, size)
        x = in_layout(random_map(rng, shape, dtype), layout)
        boxes = op.boxes(random_corners(rng, count, shape), shape, scale, np.promote_types(x.dtype, "f4"))
        assert_matches_interpreter(rng, f, (x, boxes), argnums)
        assert f(x, boxes).transpose((0, 2, 3, 1) if channels_last else (0, 1, 2, 3)).flags.c_contiguous


@pytest.mark.slow
def test_compiled_spatial_op(rng, op, dtype, layout, channels):
    for images, height, width, _ in WORKLOADS:
        x = in_layout(random_map(rng, (images, channels, height, width), dtype), layout)
        temperature = rng.uniform(0.5, 2, channels) * (64 if dtype == "uint8" else 1)
        arrays = x, temperature.astype(np.promote_types(x.dtype, "f4"))
        assert_matches_interpreter(rng, SPATIAL_OPS[op], arrays, [1] if dtype == "uint8" else [0, 1], slack=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("storage", "layouts", "depth"),
    [("float32", LAYOUTS, 3), ("float16", ["contiguous"] * 3, 19), ("bfloat16", ["channels_last"] * 3, 16)],
)
def test_compiled_pyramid(rng, storage, layouts, depth):
    def f(fine, middle, coarse, boxes):
        scales = [1, 0.5, 0.25]
        return rc.multiscale_roi_align([fine, middle, coarse], boxes, 3, scales, -1, True, canonical_scale=64)

    shapes = [(2, depth, 45, 37), (2, depth, 23, 19), (2, depth, 12, 10)]
    maps = [in_layout(random_map(rng, shape, storage), layout) for shape, layout in zip(shapes, layouts)]
    for count in (60, 2) if storage == "float32" else (60,):
        boxes = random_corners(rng, count, shapes[0]).astype(np.float32)
        assert_matches_interpreter(rng, f, (*maps, boxes), [0, 2])
