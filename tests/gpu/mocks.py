"""A mock CUDA driver and a mock CuPy. Device memory is host memory, and kernels run on the simulator."""

import ctypes
import sys
import tempfile
import threading
import types
import weakref

import numpy as np
import pytest

from roicomp.gpu import driver as cuda_driver
from roicomp.gpu.ptx import CudaGenerator
from roicomp.runtime import cache, launch_cache
from roicomp.trace import execution
from tests.gpu import simulator

ERRORS = {1: b"invalid argument", 101: b"invalid device ordinal", 201: b"invalid device context"}
ERRORS |= {218: b"a PTX JIT compilation failed", 400: b"invalid resource handle", 701: b"too many resources"}
SOURCES: dict[bytes, str] = {}
"""The LLVM IR behind each PTX text. Kernels are cached, so this outlives a test."""
CACHE = tempfile.TemporaryDirectory(prefix="roicomp-gpu-tests-")
"""A kernel that another process cached would have no entry in SOURCES."""
_modules: dict[str, simulator.Module] = {}


class Driver:
    """The part of cuda.bindings.driver that we use. It refuses a kernel of another context."""

    CUdevice_attribute = types.SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=76
    )

    def __init__(self):
        self.capabilities = [(9, 0), (8, 0)]
        self.failures: dict[str, int] = {}
        """The status that a function is to give."""
        self.loaded, self.launches, self.allocations = [], [], {}
        self.local, self.rng = threading.local(), np.random.default_rng(0)
        self.edit = lambda text: text
        """Applied to LLVM IR before it is simulated."""

    @property
    def contexts(self):
        return vars(self.local).setdefault("contexts", [])

    def allocate(self, owner, address, size, device):
        self.allocations[id(owner)] = address, size, device
        weakref.finalize(owner, self.allocations.pop, id(owner), None)

    def cuGetErrorString(self, status):
        return 0, ERRORS.get(status)

    def cuInit(self, flags):
        return (self.failures.get("cuInit", 0),)

    def cuDeviceGet(self, number):
        return (0, number) if number < len(self.capabilities) else (101, None)

    def cuDeviceGetAttribute(self, attribute, device):
        return 0, self.capabilities[device][attribute - 75]

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, 1000 + device

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuModuleLoadData(self, address):
        if status := self.failures.get("cuModuleLoadData", 0 if self.contexts else 201):
            return status, None
        ptx = ctypes.string_at(address)
        self.loaded.append((self.contexts[-1] - 1000, ptx.decode()))
        text = self.edit(SOURCES[ptx])
        if text not in _modules:
            _modules[text] = simulator.Module(text)
        return 0, (self.contexts[-1], _modules[text])

    def cuModuleGetFunction(self, module, name):
        return 0, (*module, name.decode())

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        context, module, name = function
        size, most_threads = module.kernels[name]
        if self.contexts[-1:] != [context]:
            return (400,)
        plain = (gy, gz, by, bz, shared, extra) == (1, 1, 1, 1, 0, 0)
        if not (plain and 0 < gx < 2**31 and 0 < bx <= most_threads):
            return (1,)
        if status := self.failures.get("cuLaunchKernel"):
            return (status,)
        device, words = context - 1000, ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, size)
        self.launches.append(types.SimpleNamespace(device=device, stream=stream, blocks=gx, words=words))
        memory = [(address, size) for address, size, where in self.allocations.values() if where == device]
        module.launch(name, gx, bx, words, memory, self.rng)
        return (0,)


def mock_cupy(driver):
    """Its arrays cannot be read from the host, except through get()."""
    cupy = types.ModuleType("cupy")
    cupy.current, cupy.streams, cupy.copies = [0], {}, 0

    class Device:
        def __init__(self, id):
            self.id = id

        __hash__ = None

        def __enter__(self):
            cupy.current.append(self.id)

        def __exit__(self, *_):
            cupy.current.pop()

    class ndarray:
        def __init__(self, memory, device):
            self._memory, self.device = memory, device
            self.data = types.SimpleNamespace(ptr=memory.ctypes.data if memory.size else 0)
            for name in ("shape", "strides", "dtype", "itemsize", "ndim", "size", "flags"):
                setattr(self, name, getattr(memory, name))

        def __array__(self, *args, **kwargs):
            raise TypeError("Implicit conversion to a NumPy array is not allowed")

        def __dlpack__(self, **options):
            raise BufferError("Unsupported device")

        def __len__(self):
            return len(self._memory)

        def __getitem__(self, key):
            return ndarray(self._memory[key], self.device)

        def __setitem__(self, key, value):
            assert self.device.id == value.device.id == cupy.current[-1]
            self._memory[key], cupy.copies = value._memory, cupy.copies + 1

        def transpose(self, *axes):
            return ndarray(self._memory.transpose(*axes), self.device)

        def get(self):
            return self._memory.copy("K")

    def asarray(values):
        """Keeps a view's strides."""
        base = values if values.base is None else values.base
        memory = np.frombuffer(base.tobytes("A"), np.uint8).copy()
        driver.allocate(memory, memory.ctypes.data, memory.size, cupy.current[-1])
        offset = values.ctypes.data - base.ctypes.data if values.size else 0
        view = np.ndarray(values.shape, values.dtype, memory, offset, values.strides if values.size else None)
        return ndarray(view, Device(cupy.current[-1]))

    def empty(shape, dtype):
        values = np.empty(shape, dtype)
        values.reshape(-1).view(np.uint8)[:] = 0xFF  # a NaN, or an index of -1
        return asarray(values)

    def get_current_stream():
        return types.SimpleNamespace(ptr=cupy.streams.get(cupy.current[-1], 0))

    cupy.ndarray, cupy.asarray, cupy.empty = ndarray, asarray, empty
    cupy.full = lambda *args: asarray(np.full(*args))
    cupy.concatenate = lambda parts: asarray(np.concatenate([part.get() for part in parts]))
    cupy.cuda = types.SimpleNamespace(Device=Device, get_current_stream=get_current_stream)
    return cupy


def forget_devices():
    for cached in (cuda_driver._api, cuda_driver.find_device, execution.kernel_for, cache._slot):
        cached.cache_clear()
    launch_cache._launches.clear()


def install(monkeypatch):
    """For a fixture to `yield from`. Gives the driver, whose `cupy` is the mock CuPy."""
    if not simulator.AVAILABLE:
        pytest.skip("the simulator needs glibc")
    driver, assembly = Driver(), CudaGenerator.assembly

    def recorded(generator):
        ptx = assembly(generator)
        SOURCES[ptx.encode()] = str(generator.module)
        return ptx

    driver.cupy = mock_cupy(driver)
    monkeypatch.setattr(CudaGenerator, "assembly", recorded)
    monkeypatch.setattr(cuda_driver, "import_module", lambda name: driver)
    monkeypatch.setenv("ROICOMP_CACHE_DIR", CACHE.name)
    monkeypatch.setitem(sys.modules, "cupy", driver.cupy)
    sys.modules.pop("roicomp.gpu.cupy", None)  # it holds another test's mock
    forget_devices()
    yield driver
    forget_devices()
