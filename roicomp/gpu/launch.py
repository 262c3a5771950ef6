"""What CUDA changes in a launch. Nothing here waits for the device or copies to the host."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, cast

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.gpu import abi as cuda_abi
from roicomp.gpu.driver import find_device
from roicomp.runtime.adapters import Adapter
from roicomp.runtime.arrays import HOST, Spec
from roicomp.runtime.kernel import Kernel
from roicomp.runtime.launch import Launch

MAX_BLOCKS = 2**31 - 1


class CudaAdapter(Protocol):
    """What the adapter of a library with arrays on a GPU has besides."""

    def stream(self, number: int) -> int:
        """The library's current stream on that device."""

    def upload(self, dtype: str, device: str, scalar: Any) -> Any:
        """Copy a scalar by a kernel, which neither waits for the device nor spoils a graph's capture."""


class CudaKernel(Kernel):
    """Its machine code is the host object of gpu/abi.py, which holds the PTX."""

    def bind(self, examples: Sequence[Any]) -> "CudaLaunch":
        return CudaLaunch(self, examples)


class CudaLaunch(Launch):
    def __init__(self, kernel: Kernel, examples: Sequence[Any]):
        super().__init__(kernel, examples)
        self.gpu, sizes, nests = find_device(self.device), self.sizes_for(1), kernel.signature.nests
        table = (ctypes.c_int64 * (cuda_abi.FIRST_LAUNCH + 2 * nests))(ctypes.addressof(sizes))
        kernel.run(table)
        functions = self.gpu.load(ctypes.string_at(table[cuda_abi.PTX]), nests)
        blocks, threads = table[cuda_abi.FIRST_LAUNCH :: 2], table[cuda_abi.FIRST_LAUNCH + 1 :: 2]
        if max(blocks, default=0) > MAX_BLOCKS:
            raise ArgumentError(
                f"a CUDA launch has at most {MAX_BLOCKS} blocks, but this call needs more; split it"
            )
        self.grids = [grid for grid in zip(functions, blocks, threads) if grid[1] > 0]
        self.stream = partial(cast(CudaAdapter, self.adapter).stream, self.gpu.number)
        size = self.workspace_size()
        self.scratch = self.adapter.allocator([size], "uint8", "contiguous", self.device) if size else None
        # Only addresses and floats change from call to call.
        self.sizes = bytes(sizes)
        self.format = struct.Struct(f"{len(self.sizes)}s{kernel.signature.offsets.address_format}")
        self.parameter = ctypes.c_int64 * (self.format.size // 8)

    def require_device(self) -> None:
        if not self.device.startswith("cuda:"):
            raise ArgumentTypeError("this kernel was compiled for CUDA, but its arrays are in host memory")

    def take_array(self, position: int, adapter: Adapter, spec: Spec) -> Callable[[Any], int]:
        if spec.shape or self.arrays[position].device != HOST:
            return super().take_array(position, adapter, spec)
        self.converters[position] = partial(cast(CudaAdapter, self.adapter).upload, spec.dtype, self.device)
        return self.adapter.address

    def threads_for(self, allowed: int) -> int:
        return 1

    def execute(self, words: Sequence[float], owners: list[Any]) -> None:
        # Allocators reuse memory in stream order, so this may be dropped while the kernels are queued.
        workspace = self.scratch() if self.scratch else None
        address, parameter = 0 if workspace is None else self.adapter.address(workspace), self.parameter()
        self.format.pack_into(parameter, 0, self.sizes, address, *words)
        self.gpu.launch(self.grids, parameter, self.stream())
