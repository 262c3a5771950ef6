"""Every CPU target: the x86 ones run where this machine allows, and all of them compile."""

import re

import numpy as np
import pytest

import roicomp as rc
from roicomp.backend.targets import find_target
from roicomp.runtime.arrays import numpy_dtype
from tests.support import SIZE, assert_close, in_layout, noise, random_corners, random_map

X86 = ("cpu:avx512", "cpu:avx2", "cpu:sse2")


@pytest.fixture(params=X86)
def target(request):
    if not find_target(request.param).runs_here:
        pytest.skip(f"this machine cannot run {request.param}")
    return request.param


def align(x, boxes):
    return rc.roi_align(x, boxes, SIZE, 1.0, 1)


def align_last(x, boxes):
    return rc.roi_align(x, boxes, SIZE, channels_last=True)


def position_sensitive(x, boxes):
    return rc.ps_roi_pool(x, boxes, (1, 2))


def pool_gradient(x, boxes):
    pooled, pull = rc.vjp(rc.roi_pool, x, boxes, SIZE, argnums=0)
    return pull(pooled)[0]


def soft_argmax(x, boxes):
    return rc.spatial_soft_argmax(x)


KERNELS = {
    "packed images": (align, "float32", (2, 19, 7, 13), "contiguous", 23),
    "packed windows": (pool_gradient, "float16", (1, 11, 97, 131), "contiguous", 2),
    "in place": (align_last, "bfloat16", (2, 37, 7, 13), "channels_last", 23),
    "along rows": (align, "uint8", (1, 3, 23, 41), "channels_last", 5),
    "bin by bin": (position_sensitive, "float64", (2, 22, 7, 13), "contiguous", 23),
    "no boxes": (soft_argmax, "float32", (2, 3, 7, 13), "contiguous", 0),
}
"""One for each family of vectorised default schedules, with the element types spread over them."""


def case(name, rng):
    f, dtype, shape, layout, count = KERNELS[name]
    x = in_layout(random_map(rng, shape, dtype), layout)
    return rc.jit(f), (x, random_corners(rng, count, shape).astype("float32"))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_agree_with_the_interpreter(target, name, rng):
    f, arrays = case(name, rng)
    assert_close(f.lower(*arrays, target=target).compile()(*arrays), rc.interpret(f)(*arrays))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_compile_for_neon(name, rng):
    f, arrays = case(name, rng)
    assembly = f.lower(*arrays, target="cpu:neon").as_text("asm")
    assert re.search(r"\bv\d+\.(4s|2d)", assembly) and "xmm" not in assembly


def bits_with_one_nan(array):
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(array), -1, array.view(f"u{array.itemsize}").astype(np.int64))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_16_bit_number_widens_and_every_tie_rounds_to_even(target, name):
    """SSE2 has no instruction for either type, so there both ways are integer arithmetic of our own."""
    narrow = np.arange(2**16, dtype="uint16").view(numpy_dtype(name))
    with np.errstate(all="ignore"):
        wide = narrow.astype("float32")
        # Each number and midpoint, that which rounds to infinity included, and the floats either side.
        largest = np.sort(wide[np.isfinite(wide)])[-2:].astype("float64")
        midpoints = np.append((wide[:-1].astype("float64") + wide[1:]) / 2, largest @ [-0.5, 1.5])
        edges = np.concatenate([wide, midpoints.astype("float32"), np.float32([1e-45, 1e30, -3.4e38])])
        floats = (edges.view("uint32") + np.uint32([0, 1, 2**32 - 1])[:, None]).view("float32").ravel()
        rounded = floats.astype(narrow.dtype)

    convert = rc.jit(lambda narrow, floats: (narrow.astype("float32"), floats.astype(narrow.dtype)))
    results = convert.lower(narrow, floats, target=target).compile()(narrow, floats)
    for actual, expected in zip(results, (wide, rounded)):
        np.testing.assert_array_equal(bits_with_one_nan(actual), bits_with_one_nan(expected))


@pytest.mark.parametrize(
    ("name", "bits", "registers"),
    [
        ("cpu:avx512", 512, "zmm"),
        ("cpu:avx2", 256, "ymm"),
        ("cpu:sse2", 128, "xmm"),
        ("cpu:neon", 128, ".4s"),
    ],
)
def test_the_vector_width_follows_the_target(name, bits, registers):
    lowered = rc.jit(lambda x: x * x).lower(rc.Spec((None,)), target=name)
    assert set(re.findall(r"vector<(\d+)xf32>", lowered.as_text("loops"))) == {str(bits // 32)}
    assembly = lowered.as_text("asm")
    assert next(kind for kind in ("zmm", "ymm", "xmm", ".4s") if kind in assembly) == registers


def test_code_for_another_cpu_is_refused_not_run(rng):
    foreign = next(name for name in ("cpu:neon", "cpu:sse2") if not find_target(name).runs_here)
    with pytest.raises(rc.ArgumentError, match=f"cannot run {foreign} code"):
        rc.jit(rc.relu).lower(noise(rng, 3), target=foreign).compile()


@pytest.mark.parametrize(
    ("source", "dtype", "lanes"), [("int32", "uint8", 16), ("int64", "int32", 8), ("int64", "int8", 2)]
)
def test_a_remainder_of_one_lane_writes_one_narrow_element(source, dtype, lanes):
    x, memory = np.arange(lanes + 1).astype(source), np.full(lanes + 9, 99, dtype)
    narrow = rc.jit(lambda x: x.astype(dtype), schedule=rc.Schedule().vectorize("d0", lanes))
    narrow.lower(rc.Spec(x.shape, source)).compile()(x, out=memory[: lanes + 1])
    assert memory.tolist() == [*range(lanes + 1), *[99] * 8]
