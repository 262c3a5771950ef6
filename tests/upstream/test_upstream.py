"""Kernels through upstream MLIR's own tools, which must be on the PATH: conda-forge's `mlir` has them."""

import ctypes
import re
import shutil
import struct
import subprocess
import uuid

import llvmlite.binding as llvm
import numpy as np
import pytest

import roicomp as rc
from roicomp.backend.targets import find_target
from roicomp.ir.text.parsing import Source
from roicomp.runtime.kernel import linker

needs_mlir = pytest.mark.skipif(not shutil.which("mlir-opt"), reason="needs mlir-opt and mlir-translate")

TO_LLVM = (
    "--canonicalize --cse --arith-expand=include-bf16 --convert-vector-to-scf --convert-scf-to-cf"
    " --expand-strided-metadata --lower-affine --convert-vector-to-llvm --convert-to-llvm"
    " --reconcile-unrealized-casts"
)
"""As in docs/ir.md."""

rng = np.random.default_rng(0)
X = rng.random((2, 19, 9, 11), "float32")
FRAME = rng.integers(0, 256, (9, 70, 3), "uint8")
BOXES = np.tile(np.float32([[0, 1, 2, 7, 6], [1, 0.5, 0, 9, 8], [1, -3, 1, 30, 25]]), (12, 1))


def align(x, boxes):
    return rc.roi_align(x, boxes, 3, sampling_ratio=1)


def adaptive(x, boxes):
    return rc.roi_align(x, boxes, 3)


def gradient(x, boxes):
    return rc.grad(lambda x: (rc.roi_align(x, boxes, 2, sampling_ratio=1) ** 2).sum())(x)


def pyramid(x, boxes):
    return rc.multiscale_roi_align(
        [x, x[:, :, ::-2, ::2]], boxes * np.float32([1, 20, 20, 20, 20]), 2, [1 / 16, 1 / 32]
    )


def types(x):
    return (
        ((x * 255).astype("uint8") // 3)
        .astype("float16")
        .transpose(0, 2, 3, 1)
        .max(axis=1)
        .astype("bfloat16")
    )


CASES = {
    "packed": (align, X, BOXES),
    "few channels": (adaptive, (X[:, :3] * 255).astype("uint8"), BOXES[:3]),
    "gradient": (gradient, X, BOXES),
    "pyramid": (pyramid, X[:, :4].copy(), BOXES[:3]),
    "points": (rc.grid_sample, X[:, :2].copy(), rng.uniform(-1.2, 1.2, (2, 5, 21, 2)).astype("float32")),
    "crops": (
        lambda x, b: rc.resized_crop(x, b, (3, 17), antialias=False),
        FRAME,
        BOXES[:3, 1:] * [9, 1, 9, 1],
    ),
    "masks": (lambda m, b: rc.paste_masks(m, b, (9, 40)).astype("uint8"), X[0, :3], BOXES[:3, 1:]),
    "softmax": (rc.spatial_softmax, X),
    "types": (types, X),
}


def tool(command, text):
    done = subprocess.run(command.split(), input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def descriptor(array):
    """A memref, as upstream's C interface takes it."""
    words = [array.ctypes.data] * 2 + [
        0,
        *array.shape,
        *(stride // array.itemsize for stride in array.strides),
    ]
    return struct.pack(f"{len(words)}q", *words)


def run_upstream(text, arrays, like):
    module = llvm.parse_assembly(tool("mlir-translate --mlir-to-llvmir", tool(f"mlir-opt {TO_LLVM}", text)))
    machine, name = find_target("cpu").machine(), "_mlir_ciface_main"
    module.get_function("main").name = "kernel"
    builder = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module)).add_current_process()
    library = builder.export_symbol(name).link(linker(), uuid.uuid4().hex)
    result = (ctypes.c_int64 * (3 + 2 * like.ndim))()
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (1 + len(arrays)))(library[name])(
        result, *map(descriptor, arrays)
    )
    shape, strides = result[3 : 3 + like.ndim], [n * like.itemsize for n in result[3 + like.ndim :]]
    memory = ctypes.string_at(result[1] + result[2] * like.itemsize, like.nbytes)
    return np.ndarray(shape, like.dtype, memory, strides=strides)


@pytest.mark.slow
@needs_mlir
@pytest.mark.parametrize("name", CASES)
def test_upstream_compiles_the_kernel_to_the_same_results(name, request):
    if name in ("few channels", "gradient", "pyramid", "crops") and not request.config.getoption(
        "exhaustive"
    ):
        pytest.skip("a large kernel; run with --exhaustive")
    f, *arrays = CASES[name]
    lowered, expected = rc.jit(f).lower(*arrays), rc.interpret(f)(*arrays)
    hidden = rc.jit(f).trace(tuple(arrays), {})[0].values[len(arrays) :]
    found = run_upstream(lowered.as_text("mlir"), [*arrays, *hidden], expected)
    slack = 1 if name == "crops" else 1e-5  # a pixel halfway between two levels may round to either
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=1e-4, atol=slack)


@pytest.mark.slow
@needs_mlir
@pytest.mark.parametrize("name", ["gradient", "points", "softmax", "masks"])
def test_our_kernels_survive_upstream_s_canonicaliser(name):
    f, *arrays = CASES[name]
    options = '"--allow-unregistered-dialect","--canonicalize","--cse","--mlir-print-op-generic"'
    lowered = rc.jit(f, schedule=rc.Schedule.parse(f"roi-default,mlir-opt{{arguments={options}}}")).lower(
        *arrays
    )
    assert "dense<" in str(lowered.module)
    np.testing.assert_allclose(lowered.compile()(*arrays), rc.interpret(f)(*arrays), rtol=1e-4, atol=1e-5)


def test_the_text_has_only_upstream_s_dialects():
    text = (
        rc.jit(align).lower(X, BOXES, schedule=rc.Schedule().vectorize("q").parallelize("r")).as_text("mlir")
    )
    dialects = set(re.findall(r'^ *(?:%[^=]* = )?"?([a-z]+)\.[a-z_]', text, re.MULTILINE))
    assert dialects == {"builtin", "func", "scf", "cf", "arith", "math", "memref", "vector"}


COMPARING = """
func.func @main(%x: memref<4xf32, strided<[1], offset: ?>>) -> memref<4xf32, strided<[1], offset: ?>>
    attributes {layouts = ["contiguous"]} {
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %y = simd.alloc %c4 {order = array<i64: 0>} : memref<4xf32, strided<[1], offset: ?>>
  simd.nest {label = "compare"} do {
    %first = memref.load %x[%c0] : memref<4xf32, strided<[1], offset: ?>>
    %half = arith.constant 0.5 : f32
    %minus = arith.constant -1 : index
    %unordered = arith.cmpf ult, %first, %half : f32
    %unsigned = arith.cmpi ugt, %minus, %c4 : index
    %both = arith.andi %unordered, %unsigned : i1
    %a = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : vector<4xf32>
    %b = arith.constant dense<7.0> : vector<4xf32>
    %chosen = arith.select %both, %a, %b : vector<4xf32>
    simd.store %chosen buffer(%y) at(%c0) {steps = array<i64: 1>}
  }
  func.return %y : memref<4xf32, strided<[1], offset: ?>>
}
"""


def test_the_back_end_takes_comparisons_and_vector_constants():
    kernel = rc.parse(COMPARING).compile()
    assert [kernel(np.full(4, x, "float32")).tolist() for x in (np.nan, 0.75)] == [[1, 2, 3, 4], [7] * 4]


def test_llvm_text_names_its_cpu():
    text = rc.jit(rc.relu).lower(X, target="cpu:avx2").as_text("llvm")
    assert '"target-cpu"="x86-64-v3"' in text and '"target-features"="+avx2,' in text


def test_a_float_s_bits_in_a_vector_constant_are_no_integer():
    text = "%c = arith.constant dense<[0xFF800000, 0x3F800000, 2.0]> : vector<3xf32>"
    assert Source(text).parse().body.block.first_op.value.get_values() == (-np.inf, 1, 2)


@pytest.mark.parametrize("stage", ["taps", "loops"])
def test_constants_of_unsigned_types_are_valid_ir(stage):
    frame, rows = FRAME[:, :5], np.array([3, -1])
    text = rc.jit(lambda frame, rows: frame[rows]).lower(frame, rows).as_text(stage)
    np.testing.assert_array_equal(rc.parse(text).compile()(frame, rows), frame[rows])
