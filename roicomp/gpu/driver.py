"""The CUDA driver, through NVIDIA's cuda-bindings: devices, their contexts, and loading and launching PTX."""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

from roicomp.backend.targets import COMPUTE_CAPABILITIES
from roicomp.errors import Error
from roicomp.gpu.abi import kernel_name


class CudaError(Error, RuntimeError):
    """The CUDA driver is missing, or it refused a call."""


def _checked(api: Any, doing: str, returned: Sequence[Any]) -> Any:
    """The bindings give a status, then any result."""
    if status := int(returned[0]):
        text = api.cuGetErrorString(returned[0])[1] or b"unknown error"
        raise CudaError(f"CUDA could not {doing}: {text.decode()} (error {status})")
    return returned[-1]


@cache
def _api() -> Any:
    try:
        api = import_module("cuda.bindings.driver")
    except ImportError as error:
        raise CudaError("CUDA arrays need NVIDIA's cuda-bindings: pip install cuda-bindings") from error
    try:
        started = api.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise CudaError(f"CUDA arrays need NVIDIA's driver, which did not load: {error}") from error
    _checked(api, "start", started)
    return api


class Device:
    """A GPU in its primary context, which PyTorch and CuPy use too."""

    def __init__(self, name: str):
        self.api = api = _api()
        number = int(name.removeprefix("cuda:"))
        self.number, handle = number, _checked(api, f"find device {number}", api.cuDeviceGet(number))
        major, minor = (
            _checked(api, f"describe device {number}", api.cuDeviceGetAttribute(attribute, handle))
            for attribute in (
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        suitable = [each for each in COMPUTE_CAPABILITIES if each <= 10 * major + minor]
        if not suitable:
            raise CudaError(f"device {number} has compute capability {major}.{minor}; the least is 7.0")
        self.target = f"cuda:sm_{suitable[-1]}"
        self.context = _checked(api, f"open device {number}", api.cuDevicePrimaryCtxRetain(handle))
        # Never unloaded: a queued launch or a captured graph may still refer to one.
        self.modules: dict[bytes, list[Any]] = {}

    def check(self, doing: str, returned: Sequence[Any]) -> Any:
        return _checked(self.api, f"{doing} on device {self.number}", returned)

    def __enter__(self) -> None:
        """The calling thread may be on another device, or on none."""
        if (returned := self.api.cuCtxPushCurrent(self.context))[0]:
            self.check("make its context current", returned)

    def __exit__(self, *_: object) -> None:
        self.api.cuCtxPopCurrent()

    def load(self, ptx: bytes, nests: int) -> list[Any]:
        """The kernel of each nest."""
        if ptx not in self.modules:
            text, api = ctypes.create_string_buffer(ptx), self.api
            with self:
                module = self.check("load a kernel", api.cuModuleLoadData(ctypes.addressof(text)))
                found = (api.cuModuleGetFunction(module, kernel_name(nest).encode()) for nest in range(nests))
                self.modules[ptx] = [self.check("find a kernel", each) for each in found]
        return self.modules[ptx]

    def launch(self, launches: Sequence[tuple[Any, int, int]], words: Any, stream: int) -> None:
        """Queue kernels, each with its blocks and threads. The driver copies `words` before it returns."""
        parameters, launch = (ctypes.c_void_p * 1)(ctypes.addressof(words)), self.api.cuLaunchKernel
        address = ctypes.addressof(parameters)
        with self:
            for kernel, blocks, threads in launches:
                returned = launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, address, 0)
                if returned[0]:
                    self.check(f"launch {blocks} blocks of {threads} threads", returned)


find_device = cache(Device)
