"""Machine code, loaded and callable on arrays."""

import ctypes
import math
import struct
import sys
import uuid
from collections.abc import Callable, Sequence
from functools import cache
from operator import call
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.runtime import abi, memory, threads
from roicomp.runtime.arrays import (
    DTYPE_NAMES,
    FLOATS,
    Spec,
    as_array,
    element_strides,
    has_layout,
    is_broadcast,
    numpy_dtype,
    require_shape,
)
from roicomp.runtime.locking import compiling

SHARED_ELEMENTS = 2**17
"""Calls on fewer elements are over before another thread could wake."""
THREAD_SCRATCH = 4_000_000
"""Bytes. Beyond this each, extra threads together get no more scratch than the arrays take as float32."""

Geometry = tuple[Sequence[int], Sequence[int]]
"""An array's shape, and its strides in elements."""


@cache
def linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants separately. In a process as large as PyTorch's they can land
    # over 2 GiB apart, and it aborts. JITLink keeps them together.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


_word_at = ctypes.c_size_t.from_address
_DATA = object.__basicsize__
"""NumPy's C interface puts an array's address right after its object header. `array.ctypes` takes 1 µs."""


class Kernel:
    """A compiled program. `inputs` (None for a float), `outputs` and `options` describe it."""

    def __init__(self, binary: abi.Binary):
        self.binary, self.signature = binary, binary.signature
        self.inputs, self.outputs, self.options = (
            self.signature.inputs,
            self.signature.outputs,
            self.signature.options,
        )
        builder = llvm.JITLibraryBuilder().add_object_img(binary.code).add_current_process()
        with compiling:
            # The code stays mapped while this is referenced.
            self.library = (
                builder.export_symbol(abi.PREPARE).export_symbol(abi.RUN).link(linker(), uuid.uuid4().hex)
            )
        self.prepare = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self.library[abi.PREPARE])
        self.run: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.library[abi.RUN])
        vars(self.run)["library"] = self.library  # a late thread may outlive the kernel
        arguments = "".join("d" if spec is None else "Q" for spec in self.inputs) + "Q" * len(self.outputs)
        self.call_format = struct.Struct(f"Q32xQ{arguments}{8 * abi.COUNTERS * self.signature.nests}x")
        self.call_block = ctypes.c_int64 * (self.call_format.size // 8)
        self.dtypes = [numpy_dtype(spec.dtype) for spec in self.outputs]

    def __reduce__(self) -> Any:
        raise ArgumentTypeError(
            "machine code suits one CPU and cannot be pickled; pickle the rc.jit function"
        )

    def __repr__(self) -> str:
        inputs = ", ".join(
            f"{name}: {spec or 'float'}" for name, spec in zip(self.signature.names, self.inputs)
        )
        return f"<Kernel ({inputs}) -> {', '.join(map(str, self.outputs))}>"

    def __call__(self, *args: Any, out: np.ndarray | None = None) -> Any:
        values = self.checked(args)
        results = self.bind(*values)(*values, out=out)
        return results[0] if len(results) == 1 else tuple(results)

    def workspace_size(self, *args: Any) -> int:
        """The bytes of scratch that a call on these arguments needs, at the current number of threads."""
        launch = self.bind(*self.checked(args))
        return launch.workspace(launch.threads_for(threads.get_num_threads()))

    def checked(self, args: Sequence[Any]) -> list[Any]:
        if len(args) != len(self.inputs):
            raise ArgumentTypeError(f"{self!r} takes {len(self.inputs)} arguments, got {len(args)}")
        return [_checked(*argument) for argument in zip(args, self.signature.names, self.inputs)]

    def bind(self, *args: Any) -> "Launch":
        return Launch(
            self, [(arg.shape, element_strides(arg)) for arg, spec in zip(args, self.inputs) if spec]
        )


def _checked(value: Any, name: str, spec: Spec | None) -> Any:
    if spec is None and type(value) is float:
        return value
    array = as_array(value, name)
    if spec is None:
        if array.ndim:
            raise ArgumentTypeError(f"{name} must be a number, got an array of shape {array.shape}")
        return float(array)
    if isinstance(value, list | tuple) and spec.dtype in FLOATS:  # Python's numbers have no type of their own
        array = array.astype(numpy_dtype(spec.dtype))
    if DTYPE_NAMES[array.dtype] != spec.dtype:
        raise ArgumentTypeError(f"{name} must be {spec}, got {array.dtype}")
    require_shape(array.shape, spec, name)
    if has_layout(array.shape, element_strides(array), spec.layout):
        return array
    copy = memory.empty(
        array.shape, array.dtype, "channels_last" if "channels" in spec.layout else "contiguous"
    )
    copy[...] = array
    return copy


class Launch:
    """A kernel, prepared for arrays of given shapes and strides. Calls check nothing more about them."""

    def __init__(self, kernel: Kernel, arrays: Sequence[Geometry]):
        self.kernel = kernel
        self.words = [word for shape, strides in arrays for word in (*shape, *strides)]
        self.prepared: dict[int, Any] = {}
        sizes = iter(self.sizes_for(1)[abi.FIRST_SIZE + len(self.words) :])
        self.shapes = [tuple(next(sizes) for _ in spec.shape) for spec in kernel.outputs]
        elements = sum(math.prod(shape) for shape in (*self.shapes, *(shape for shape, _ in arrays)))
        self.most_threads = max(elements // SHARED_ELEMENTS, 1) if kernel.signature.parallel else 1
        self.most_workspace = self.workspace(1) + 4 * elements
        self.results = list(zip(self.shapes, kernel.dtypes, (spec.layout for spec in kernel.outputs)))
        self.allocators = [memory.allocator(*result) for result in self.results]
        self.plans: dict[int, tuple[int, Any, int, int]] = {}

    def _plan(self, allowed: int) -> tuple[int, Any, int, int]:
        """The threads to use, the sizes for them and their address, and the size of the workspace's block."""
        count = self.threads_for(allowed)
        sizes = self.sizes_for(count)
        self.plans[allowed] = count, sizes, ctypes.addressof(sizes), memory.block_size(self.workspace(count))
        return self.plans[allowed]

    def threads_for(self, allowed: int) -> int:
        """Fewer than allowed where work is small, or where each would reserve scratch as large as a map."""
        count = min(allowed, self.most_threads)
        while count > 1 and self.workspace(count) > self.most_workspace + count * THREAD_SCRATCH:
            count -= 1
        return count

    def workspace(self, count: int) -> int:
        return self.sizes_for(count)[abi.WORKSPACE_BYTES]

    def sizes_for(self, count: int) -> Any:
        if (sizes := self.prepared.get(count)) is None:
            words = [count, *[0] * (abi.FIRST_SIZE - 1), *self.words]
            words += [0 for spec in self.kernel.outputs for _ in spec.shape]
            sizes = (ctypes.c_int64 * len(words)).from_buffer_copy(struct.pack(f"{len(words)}q", *words))
            if status := self.kernel.prepare(sizes):
                self.fail(status, sizes)
            self.prepared[count] = sizes
        return sizes

    def fail(self, status: int, block: Any) -> None:
        values = struct.unpack_from("3d", block, 8 * abi.FAILURE_VALUES)
        raise ArgumentError(self.kernel.signature.failure(status, values))

    def __call__(self, *args: Any, out: np.ndarray | None = None) -> list[np.ndarray]:
        direct = out is not None and self.can_write(out, args)
        results: list[Any] = (
            [out, *map(call, self.allocators[1:])] if direct else [*map(call, self.allocators)]
        )
        values = [*args, *results]
        addresses = [_word_at(id(x) + _DATA).value if isinstance(x, np.ndarray) else x for x in values]
        self.execute(addresses, values, threads.get_num_threads())
        if out is not None and not direct:
            out[...], results[0] = results[0], out
        return results

    def execute(
        self,
        addresses: Sequence[float],
        owners: Any,
        allowed: int,
        share: Callable[..., None] = threads.run_shared,
    ) -> None:
        """Run on the inputs and results at these addresses, which `owners` keeps alive."""
        count, sizes, sizes_address, block_size = self.plans.get(allowed) or self._plan(allowed)
        kernel, workspace = self.kernel, memory.take(block_size)
        block = kernel.call_block()
        kernel.call_format.pack_into(block, 0, sizes_address, workspace.address, *addresses)
        if count == 1:
            kernel.run(block)
        else:
            share(kernel.run, block, count, [owners, sizes, workspace])
        memory.give_back(workspace)
        if status := block[abi.STATUS]:
            self.fail(status, block)

    def can_write(self, out: Any, args: Sequence[Any]) -> bool:
        """Check `out`, and say whether the kernel can write it in place."""
        shape, dtype, layout = self.results[0]
        if not isinstance(out, np.ndarray) or out.dtype.newbyteorder("=") != dtype:
            raise ArgumentTypeError(
                f"out must be a NumPy array of {dtype}, got {getattr(out, 'dtype', type(out).__name__)}"
            )
        if out.shape != shape:
            raise ArgumentError(f"out must have shape {shape}, got {out.shape}")
        if not out.flags.writeable or is_broadcast(shape, out.strides):
            raise ArgumentError(
                "out must be writable, with memory for each element; got a read-only or broadcast array"
            )
        plain = out.dtype.isnative and out.flags.aligned and has_layout(shape, element_strides(out), layout)
        return plain and not any(
            isinstance(arg, np.ndarray) and np.may_share_memory(arg, out) for arg in args
        )
