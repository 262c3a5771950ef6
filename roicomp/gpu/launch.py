"""CUDA kernels, callable on the arrays of a GPU. Nothing here waits for the device or copies to the host."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.gpu import abi as cuda_abi
from roicomp.gpu.arrays import place_of, shared_place
from roicomp.gpu.driver import find_device
from roicomp.runtime import abi
from roicomp.runtime.arrays import Spec, has_layout, is_broadcast, require_shape
from roicomp.runtime.kernel import Geometry, Kernel, Launch

MAX_BLOCKS = 2**31 - 1


def target_for(values: Sequence[Any]) -> str:
    """The target that suits the first array on a GPU, or "cpu"."""
    return next((find_device(place[1]).target for place in map(place_of, values) if place), "cpu")


class CudaKernel:
    """Like `Kernel`, for CUDA tensors or CuPy arrays. `host` is its loaded host object (see cuda_abi.py)."""

    def __init__(self, host: Kernel):
        self.host, self.signature = host, host.signature
        self.inputs, self.outputs, self.options = host.inputs, host.outputs, host.options

    def __repr__(self) -> str:
        return repr(self.host).replace("Kernel", "CudaKernel", 1)

    def __call__(self, *args: Any, out: Any = None) -> Any:
        results = self.bind(*args)(*args, out=out)
        return results[0] if len(results) == 1 else tuple(results)

    def workspace_size(self, *args: Any) -> int:
        return self.bind(*args).workspace[0][0]

    def bind(self, *args: Any) -> "CudaLaunch":
        if len(args) != len(self.inputs):
            raise ArgumentTypeError(f"{self!r} takes {len(self.inputs)} arguments, got {len(args)}")
        return CudaLaunch(self, args)


class CudaLaunch:
    """A kernel, prepared for arrays of the examples' library, device, shapes and strides."""

    def __init__(self, kernel: CudaKernel, examples: Sequence[Any]):
        named = list(zip(kernel.signature.names, examples, kernel.inputs))
        for name, x, spec in named:
            if not (hasattr(x, "shape") if spec else isinstance(x, int | float)):
                raise ArgumentTypeError(f"{name} must be {spec or 'a number'}, got {type(x).__name__}")
        self.library, number = shared_place([(name, x) for name, x, spec in named if spec])
        self.device = find_device(number)
        self.arrays = [k for k, x in enumerate(examples) if place_of(x)]
        self.filled = [k for k, (_, x, spec) in enumerate(named) if spec and 0 not in x.shape]
        self.scalars = [k for k in self.filled if k not in self.arrays]
        """Those in host memory, which each call sends to the device."""
        host = Launch(kernel.host, [self.geometry(name, x, spec) for name, x, spec in named if spec])
        sizes = host.sizes_for(1)
        self.results = [(shape, spec.dtype, spec.layout) for shape, spec in zip(host.shapes, kernel.outputs)]
        self.workspace = ((sizes[abi.WORKSPACE_BYTES],), "uint8", "contiguous")

        nests = kernel.signature.nests
        table = (ctypes.c_int64 * (cuda_abi.FIRST_LAUNCH + 2 * nests))(ctypes.addressof(sizes))
        kernel.host.run(table)
        functions = self.device.load(ctypes.string_at(table[cuda_abi.PTX]), nests)
        grids = table[cuda_abi.FIRST_LAUNCH :]
        self.launches = [launch for launch in zip(functions, grids[::2], grids[1::2]) if launch[1] > 0]
        if max(grids[::2], default=0) > MAX_BLOCKS:
            raise ArgumentError(
                f"a CUDA launch has at most {MAX_BLOCKS} blocks, but this call needs more; split it"
            )

        # Only addresses and floats change from call to call.
        self.sizes = bytes(sizes)
        self.numbers = [k for k, spec in enumerate(kernel.inputs) if spec is None]
        arguments = "".join("Q" if spec else "d" for spec in kernel.inputs) + "Q" * len(kernel.outputs)
        self.format = struct.Struct(f"{len(self.sizes)}sQ{arguments}")
        self.words = ctypes.c_int64 * (self.format.size // 8)

    def geometry(self, name: str, x: Any, spec: Spec) -> Geometry:
        on_device = place_of(x) is not None
        if 0 not in x.shape and (element := self.library.element(x).replace("bool", "uint8")) != spec.dtype:
            raise ArgumentTypeError(f"{name} must be {spec}, got {element}")
        shape, strides = tuple(x.shape), self.library.strides(x) if on_device else [0] * len(x.shape)
        require_shape(shape, spec, name)
        if not has_layout(shape, strides, spec.layout):
            raise ArgumentError(f"{name} must have the {spec.layout} layout, got strides {tuple(strides)}")
        return shape, strides

    def run(self, values: Sequence[Any], out: Any = None) -> list[Any]:
        """`out` must suit the first result, and overlap no argument."""
        library, like = self.library, values[self.arrays[0]]
        results = [] if out is None else [out]
        results += [library.empty(like, *result) for result in self.results[len(results) :]]
        # Both allocators reuse memory in stream order, so this may be dropped while the kernels are queued.
        workspace = library.empty(like, *self.workspace) if self.workspace[0][0] else None
        if self.scalars:
            values = [library.upload(like, x) if k in self.scalars else x for k, x in enumerate(values)]
        arguments: list[Any] = [0] * len(values)
        for k in self.numbers:
            arguments[k] = values[k]
        for k in self.filled:
            arguments[k] = library.address(values[k])
            if not arguments[k]:
                raise ArgumentError("an array has elements but no memory; its storage was freed")
        words = self.words()
        arguments += map(library.address, results)
        self.format.pack_into(
            words, 0, self.sizes, 0 if workspace is None else library.address(workspace), *arguments
        )
        self.device.launch(self.launches, words, library.stream(like))
        return results

    def __call__(self, *values: Any, out: Any = None) -> list[Any]:
        if out is None:
            return self.run(values)
        shape, element, _ = self.results[0]
        if place_of(out) != (self.library, self.device.number) or self.library.element(out) != element:
            raise ArgumentTypeError(f"out must hold {element}, in the arguments' library and on their device")
        if tuple(out.shape) != shape:
            raise ArgumentError(f"out must have shape {shape}, got {tuple(out.shape)}")
        if self.can_write(out, values):
            return self.run(values, out)
        first, *others = self.run(values)
        self.library.copy(first, out)
        return [out, *others]

    def can_write(self, out: Any, values: Sequence[Any]) -> bool:
        def span(x: Any) -> tuple[int, int]:
            reaches = [(n - 1) * stride * x.itemsize for n, stride in zip(x.shape, self.library.strides(x))]
            start = self.library.address(x) + sum(min(reach, 0) for reach in reaches)
            return start, start + sum(map(abs, reaches)) + x.itemsize

        strides, (start, end) = self.library.strides(out), span(out)
        if is_broadcast(out.shape, strides):
            raise ArgumentError("out must have memory for each element; got a broadcast array")
        arrays = [values[k] for k in self.filled if k not in self.scalars]
        apart = all(high <= start or end <= low for low, high in map(span, arrays))
        return apart and has_layout(out.shape, strides, self.results[0][2])
