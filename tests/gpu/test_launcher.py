"""The launcher against a mock driver: arguments, streams, contexts, memory and errors."""

import ctypes.util
import importlib
import shutil
import struct
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import roicomp as rc
from roicomp.gpu import driver as cuda_driver
from roicomp.gpu.driver import CudaError
from tests.support import assert_close, in_layout, interpreted, noise, random_corners

SHAPE = (2, 3, 2, 19)
"""Unlike any other test's, since PyTorch calls remember their launches by shape."""
X = noise(np.random.default_rng(0), SHAPE)
BOXES = random_corners(np.random.default_rng(1), 4, SHAPE).astype("float32")


def align(x, boxes, scale=1.0, **options):
    return rc.roi_align(x, boxes, 2, scale, 2, **options)


@rc.jit
def scaled(x, factor):
    return x * factor


@pytest.fixture
def cupy(driver):
    return driver.cupy


def test_arrays_go_in_and_out_in_place(driver, cupy):
    x, boxes = cupy.asarray(X), cupy.asarray(BOXES)
    assert_close(align(X, BOXES), interpreted(align, X, BOXES))  # the same shapes on the host, first
    for scale in (1.0, 0.375):
        y = align(x, boxes, scale)
        assert isinstance(y, cupy.ndarray) and cupy.copies == 0
        assert_close(y.get(), interpreted(align, X, BOXES, scale))
        arguments = struct.pack("QdQQ", x.data.ptr, scale, boxes.data.ptr, y.data.ptr)
        assert driver.launches[-1].words.endswith(arguments)
    assert len(driver.loaded) == 1
    assert len(driver.allocations) == 3, "the workspace goes back to its allocator"


def test_the_arrays_device_and_its_current_stream(driver, cupy):
    cupy.streams = {0: 70, 1: 71}
    driver.contexts.append("the caller's")
    for number, target in ((1, "sm_80"), (0, "sm_90"), (1, "sm_80")):
        with cupy.cuda.Device(number):
            x = cupy.asarray(X)
        cupy.streams[number] += 10
        y = scaled(x, 2.0)
        launch = driver.launches[-1]
        assert (launch.device, y.device.id, launch.stream) == (number, number, cupy.streams[number])
        assert f".target {target}" in dict(driver.loaded)[number]
        assert driver.contexts == ["the caller's"] and cupy.current == [0]
        np.testing.assert_array_equal(y.get(), X * 2)
    assert len(driver.loaded) == 2


def test_a_thread_with_no_context(driver, cupy):
    x, results = cupy.asarray(X), []
    scaled(x, 1.0)
    thread = threading.Thread(target=lambda: results.extend([scaled(x, 3.0), driver.contexts]))
    thread.start()
    thread.join()
    np.testing.assert_array_equal(results[0].get(), X * 3)
    assert results[1] == []


@pytest.mark.parametrize(("capability", "target"), [((7, 5), 75), ((8, 7), 86), ((12, 0), 90)])
def test_the_target_follows_the_capability(driver, cupy, capability, target):
    driver.capabilities[0] = capability
    assert cuda_driver.find_device("cuda:0").target == f"cuda:sm_{target}"


def test_forms_of_boxes_and_backward(driver, cupy):
    x, tables = cupy.asarray(X), [BOXES[:1, 1:], BOXES[1:, 1:]]
    assert_close(align(x, list(map(cupy.asarray, tables))).get(), interpreted(align, X, tables))
    assert align(x, []).shape == (0, 3, 2, 2)
    grad = noise(np.random.default_rng(2), (4, 3, 2, 2))
    expected = rc.interpret(rc.roi_align_backward)(grad, BOXES, SHAPE)
    assert_close(rc.roi_align_backward(cupy.asarray(grad), cupy.asarray(BOXES), SHAPE).get(), expected)


def test_no_work_launches_nothing(driver, cupy):
    assert align(cupy.asarray(X), cupy.asarray(BOXES[:0])).shape == (0, 3, 2, 2)
    assert driver.launches == []


def test_out(cupy):
    x, boxes, expected = cupy.asarray(X), cupy.asarray(BOXES), interpreted(align, X, BOXES)
    for layout, copies in (("contiguous", 0), ("strided", 1)):
        out = cupy.asarray(in_layout(np.zeros_like(expected), layout))
        assert align(x, boxes, out=out) is out and cupy.copies == copies
        assert_close(out.get(), expected)
    assert scaled.lower(X, 1.0, target="cuda:sm_90").compile()(x, 2.0, out=x) is x and cupy.copies == 2
    np.testing.assert_array_equal(x.get(), X * 2)
    with pytest.raises(rc.ArgumentTypeError, match="out must be a CuPy array"):
        align(x, boxes, out=expected)
    with pytest.raises(rc.ArgumentError, match="out must have shape"):
        align(x, boxes, out=x)


def test_mixed_places(driver, cupy):
    x = cupy.asarray(X)
    align(x, cupy.asarray(BOXES))
    with cupy.cuda.Device(1):
        elsewhere = cupy.asarray(BOXES)
    driver.launches.clear()
    with pytest.raises(rc.ArgumentTypeError, match=r"input on cuda:0 \(CuPy\) and boxes on cuda:1"):
        align(x, elsewhere)
    with pytest.raises(rc.ArgumentTypeError, match="boxes in host memory"):
        align(x, BOXES)
    with pytest.raises(rc.ArgumentTypeError, match="host memory"):
        scaled.lower(X, 1.0).compile()(x, 1.0)
    with pytest.raises(rc.ArgumentTypeError, match="host memory"):
        rc.interpret(align)(x, elsewhere)
    with pytest.raises(rc.ArgumentTypeError, match="are for CPUs, so x must be in host memory"):
        rc.verify(scaled, x, 1.0)
    assert driver.launches == []


def test_a_compiled_kernel_checks_its_arguments(driver, cupy):
    kernel = scaled.lower(X, 1.0, target="cuda:sm_90").compile()
    bad = {
        "arrays are in host memory": X,
        "got float64": cupy.asarray(X.astype("float64")),
        "got shape": cupy.asarray(X[0].copy()),
    }
    for message, x in bad.items():
        with pytest.raises(rc.Error, match=message):
            kernel(x, 1.0)
    add = rc.jit(lambda a, b: a + b).lower(rc.Spec([None]), rc.Spec([None]), target="cuda:sm_90").compile()
    with pytest.raises(rc.ArgumentError, match="must agree, got 3 and 4"):
        add(cupy.empty(3, "float32"), cupy.empty(4, "float32"))
    assert driver.launches == []
    np.testing.assert_array_equal(kernel(cupy.asarray(in_layout(X, "strided")), 2.0).get(), X * 2)


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("cuInit", 999, r"could not start: unknown error \(error 999\)"),
        ("cuModuleLoadData", 218, "could not load a kernel on device 0: a PTX JIT compilation failed"),
        ("cuLaunchKernel", 701, "could not launch 2 blocks of 128 threads on device 0: too many resources"),
    ],
)
def test_driver_failures(driver, cupy, function, status, message):
    driver.failures[function], x = status, cupy.asarray(X)
    with pytest.raises(CudaError, match=message):
        scaled(x, 2.0)
    assert driver.contexts == []
    driver.failures.clear()
    np.testing.assert_array_equal(scaled(x, 2.0).get(), X * 2)


def test_no_bindings_or_an_old_gpu(driver, cupy, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(CudaError, match="pip install cuda-bindings"):
        patch.setattr(cuda_driver, "import_module", importlib.import_module)
        patch.setitem(sys.modules, "cuda.bindings.driver", None)
        scaled(cupy.asarray(X), 2.0)
    driver.capabilities[0] = (6, 1)
    with pytest.raises(CudaError, match=r"compute capability 6\.1"):
        scaled(cupy.asarray(X), 2.0)


PROGRAM = """
import sys, numpy as np, roicomp as rc
from types import SimpleNamespace as Fake

class Device:
    id = 1
    __init__ = lambda *_: None
    __enter__ = __exit__ = lambda *_: None

class Array:
    __dlpack__ = None

    def __init__(self, shape, dtype="float32"):
        host = np.empty(shape, dtype)
        for name in ("shape", "strides", "dtype", "flags", "itemsize"):
            setattr(self, name, getattr(host, name))
        self.device, self.data = Device(), Fake(ptr=256)

cuda = Fake(Device=Device, get_current_stream=lambda: Fake(ptr=77))
sys.modules["cupy"] = Fake(ndarray=Array, empty=Array, cuda=cuda)
try:
    rc.jit(lambda x: -x)(Array((300,)))
except rc.Error as error:
    print(error)
print("xdsl" in sys.modules)
"""


def run_program():
    return subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).splitlines()


def test_the_real_bindings_and_a_warm_start(tmp_path, monkeypatch):
    """NVIDIA's bindings convert our arguments for a driver that only prints them."""
    pytest.importorskip("cuda.bindings")
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    source = Path(__file__).with_name("mock_driver.c")
    subprocess.check_call(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("ROICOMP_CACHE_DIR", str(tmp_path))
    calls = ["push 1001", "load sm_86", "find roicomp_nest_0 in 5", "pop", "push 1001"]
    calls += ["launch 6: 3x1x1 of 128x1x1, shared 0, stream 77, size 300, input 256, extra 0", "pop"]
    assert run_program() == [*calls, "True"]
    assert run_program() == [*calls, "False"]
    monkeypatch.setenv("MOCK_STATUS", "701")
    assert "could not launch 3 blocks of 128 threads on device 1: mock error" in run_program()[-2]


def test_the_real_bindings_with_no_driver():
    pytest.importorskip("cuda.bindings")
    if ctypes.util.find_library("cuda") or sys.platform != "linux":
        pytest.skip("needs Linux with no NVIDIA driver")
    assert run_program()[0].startswith("CUDA arrays need NVIDIA's driver")


@pytest.fixture
def torch(driver, monkeypatch):
    """PyTorch, with its CPU tensors passing for those of device 1."""
    torch = pytest.importorskip("torch")

    from roicomp.torch.adapter import TORCH, allocator

    def address(x):
        storage = x.untyped_storage()
        driver.allocate(storage, storage.data_ptr(), storage.nbytes(), 1)
        return x.data_ptr()

    monkeypatch.setattr(TORCH, "device", lambda x: "cuda:1")
    monkeypatch.setattr(TORCH, "allocator", lambda *type: allocator(*type[:3], "cpu"))
    monkeypatch.setattr(TORCH, "address", address)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 77, raising=False)
    return torch


def test_tensors_and_autograd(driver, torch):
    x, boxes = torch.tensor(X).to(memory_format=torch.channels_last).requires_grad_(), torch.tensor(BOXES)
    y = align(x, boxes)
    forward_launches = len(driver.launches)
    y.sum().backward()
    assert 0 < forward_launches < len(driver.launches)
    assert {(launch.device, launch.stream) for launch in driver.launches} == {(1, 77)}
    assert_close(y.detach().numpy(), interpreted(align, X, BOXES))
    assert_close(x.grad.numpy(), interpreted(rc.grad(lambda x: align(x, BOXES).sum()), X))
    assert x.grad.is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(rc.ArgumentTypeError, match="compiled for the CPU"):
        scaled.lower(X, 1.0).compile()(x, 1.0)


def test_pytorch_traces_cuda_tensors_and_patch_leaves_them_alone():
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchvision")
    from torch._subclasses import FakeTensorMode

    import roicomp.torch

    with FakeTensorMode():
        y = align(torch.empty(SHAPE, device="cuda"), torch.empty(4, 5, device="cuda"))
        assert (y.device.type, y.shape) == ("cuda", (4, 3, 2, 2))
        with pytest.raises(rc.ArgumentTypeError, match="one device"):
            align(torch.empty(SHAPE, device="cuda"), torch.empty(4, 5))

    def registrations():
        lines = torch._C._dispatch_dump("torchvision::roi_align").splitlines()
        return [line for line in lines if "CUDA" in line]

    before = registrations()
    with roicomp.torch.patch():
        assert registrations() == before


def test_the_gpu_command_on_stand_ins(monkeypatch, capsys):
    """Its tensors stay on the CPU and its clock is fixed, so this checks only that it runs and compares."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchvision")
    from benchmarks import gpu

    event = types.SimpleNamespace(record=int, synchronize=int, elapsed_time=lambda other: 1.0)
    cuda = {
        "Event": lambda **_: event,
        "synchronize": int,
        "get_device_name": str,
        "is_available": lambda: True,
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    small = gpu.BOX.but(shape=(1, 4, 40, 40), boxes=3, size=(2, 2))
    sections = {"small": ({"forward": small, "backward": small.but(backward=True)}, 4)}
    for name, value in {"DEVICE": "cpu", "FLUSH_BYTES": 8, "SECTIONS": sections}.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setenv("PATH", "")
    assert gpu.main(["--quick", "--only", "memcheck", "benchmark"]) == 1
    printed = capsys.readouterr().out
    assert "memcheck: FAILED, benchmark: passed" in printed
    assert all(column in printed for column in ("torchvision", "floor", "host", "geometric mean"))
