"""The launcher: a kernel, prepared for the arrays of one call, and run on those of any call like it."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.runtime import abi, memory, threads
from roicomp.runtime.adapters import Adapter, adapter_for, adapter_of
from roicomp.runtime.arrays import HOST, ArrayInfo, Spec, byte_range, dense_strides, has_layout
from roicomp.runtime.checks import check_arguments, check_out

if TYPE_CHECKING:
    from roicomp.runtime.kernel import Kernel

SHARED_ELEMENTS = 2**17
"""Calls on fewer elements are over before another thread could wake."""
THREAD_SCRATCH = 4_000_000
"""Bytes. Beyond this each, extra threads together get no more scratch than the arrays take as float32."""


class Launch:
    """It is for values with the examples' libraries, devices, shapes and strides, and checks those once."""

    def __init__(self, kernel: "Kernel", examples: Sequence[Any]):
        self.kernel, signature = kernel, kernel.signature
        self.arrays, self.device = check_arguments(signature.names, signature.inputs, examples)
        self.require_device()
        self.adapter = adapter_for([examples[k] for k, x in self.arrays.items() if x.device == self.device])
        self.converters: dict[int, Callable[[Any], Any]] = {}
        """By position, for the arguments that the kernel cannot read where they are."""
        self.constants: Sequence[Any] = ()
        """The kernel's last arguments, which callers leave out."""
        self.readers: list[Callable[[Any], float]] = [
            self.take_array(k, adapter_of(x), spec) if spec else float
            for k, (x, spec) in enumerate(zip(examples, signature.inputs))
        ]
        """What gives the word in the call block, for each argument and then each result."""
        self.prepared: dict[int, Any] = {}
        self.plans: dict[int, tuple[int, Any, int, int]] = {}
        sizes, self.allocators = self.sizes_for(1), []
        for spec, words in zip(signature.outputs, signature.offsets.result_shapes):
            shape = tuple(sizes[words])
            strides = dense_strides(shape, spec.layout)
            self.arrays[len(self.readers)] = ArrayInfo(shape, strides, spec.dtype, self.device)
            self.readers.append(self.adapter.address)
            self.allocators.append(self.adapter.allocator(shape, spec.dtype, spec.layout, self.device))
        self.pool = self.adapter.thread_pool or threads
        self.ranges: dict[int, tuple[int, int]] | None = None

    def require_device(self) -> None:
        if self.device != HOST:
            raise ArgumentTypeError(
                f"this kernel was compiled for the CPU, so it needs arrays in host memory; got {self.device}"
            )

    def take_array(self, position: int, adapter: Adapter, spec: Spec) -> Callable[[Any], int]:
        """Arrange to copy the argument if it has another layout. Gives the function for its address."""
        shape, strides, _, device = self.arrays[position]
        if not has_layout(shape, strides, spec.layout):
            layout = "channels_last" if "channels" in spec.layout else "contiguous"
            allocate = adapter.allocator(shape, spec.dtype, layout, device)
            self.converters[position] = partial(copied, adapter, allocate)
            self.arrays[position] = ArrayInfo(shape, dense_strides(shape, layout), spec.dtype, device)
        return adapter.address

    def sizes_for(self, count: int) -> Any:
        """The sizes block for this many threads, which the kernel has checked and completed."""
        if (sizes := self.prepared.get(count)) is None:
            offsets = self.kernel.signature.offsets
            sizes = self.kernel.sizes_block()
            sizes[abi.THREADS] = count
            for k, words in offsets.input_shapes.items():
                sizes[words], sizes[offsets.input_strides[k]] = self.arrays[k][:2]
            if status := self.kernel.prepare(sizes):
                self.fail(status, sizes)
            self.prepared[count] = sizes
        return sizes

    def variant(self) -> int | None:
        """The one that the kernel has chosen, if it carries several."""
        signature = self.kernel.signature
        return self.sizes_for(1)[signature.offsets.variant] if signature.has_variants else None

    def fail(self, status: int, block: Any) -> None:
        values = struct.unpack_from("3d", block, 8 * abi.FAILURE_VALUES)
        raise ArgumentError(self.kernel.signature.failure(status, values))

    def threads_for(self, allowed: int) -> int:
        """Fewer than allowed where work is small, or where each would reserve scratch as large as a map."""
        elements = sum([math.prod(x.shape) for x in self.arrays.values()])
        if not self.kernel.signature.parallel or elements < 2 * SHARED_ELEMENTS:
            return 1
        count = allowed if self.pool.ALL_OR_ONE else min(allowed, elements // SHARED_ELEMENTS)
        most_workspace = self.workspace(1) + 4 * elements
        while count > 1 and self.workspace(count) > most_workspace + count * THREAD_SCRATCH:
            count -= 1
        return count

    def workspace(self, count: int) -> int:
        return self.sizes_for(count)[abi.WORKSPACE_BYTES]

    def workspace_size(self) -> int:
        return self.workspace(self.threads_for(self.pool.get_num_threads()))

    def converted(self, values: Sequence[Any]) -> list[Any]:
        return [self.converters[k](x) if k in self.converters else x for k, x in enumerate(values)]

    def __call__(self, *given: Any, out: Any = None) -> list[Any]:
        values = self.converted(given) if self.converters else given
        if out is None:
            return self.run(values, [*map(call, self.allocators)])
        if self.can_write(out, values):
            return self.run(values, [out, *map(call, self.allocators[1:])])
        first, *others = self.run(values, [*map(call, self.allocators)])
        self.adapter.copy(first, out)
        return [out, *others]

    def can_write(self, out: Any, values: Sequence[Any]) -> bool:
        """Check `out`, and say whether the kernel can write it in place: it must overlap no argument."""
        first = len(values) + len(self.constants)
        found = check_out(self.adapter, out, self.arrays[first])
        fits = found == self.arrays[first] or has_layout(*found[:2], self.kernel.outputs[0].layout)
        if not (self.adapter.begin_write(out) and fits):
            return False
        if self.ranges is None:
            self.ranges = {k: byte_range(x) for k, x in self.arrays.items()}
        start = self.adapter.address(out)
        end = start + self.ranges[first][1]
        for k, x in enumerate(values):
            if k in self.ranges:
                address, (low, high) = self.readers[k](x), self.ranges[k]
                if start < address + high and address + low < end:
                    return False
        return True

    def run(self, values: Sequence[Any], results: list[Any]) -> list[Any]:
        """Fill the results, from arguments that need no converting."""
        owners = [*values, *self.constants, *results]
        words = [*map(call, self.readers, owners)]
        if not all(words) and any([not words[k] and 0 not in x.shape for k, x in self.arrays.items()]):
            raise ArgumentError("an array has elements but no memory; its storage was freed or never filled")
        self.execute(words, owners)
        return results

    def execute(self, words: Sequence[float], owners: list[Any]) -> None:
        """Run on these floats and addresses, which `owners` keeps alive."""
        allowed = self.pool.get_num_threads()
        count, sizes, sizes_address, block_size = self.plans.get(allowed) or self._plan(allowed)
        kernel, workspace = self.kernel, memory.take(block_size)
        block = kernel.call_block()
        kernel.call_format.pack_into(block, 0, sizes_address, workspace.address, *words)
        self.start(block, count, [owners, sizes, workspace])
        memory.give_back(workspace)
        if status := block[abi.STATUS]:
            self.fail(status, block)

    def start(self, block: Any, count: int, owners: list[Any]) -> None:
        """Run the kernel on this many threads, and wait for it."""
        if count == 1:
            self.kernel.run(block)
        else:
            self.pool.run_shared(self.kernel.run, block, count, owners)

    def _plan(self, allowed: int) -> tuple[int, Any, int, int]:
        """The threads to use, the sizes for them and their address, and the size of the workspace's block."""
        count = self.threads_for(allowed)
        sizes = self.sizes_for(count)
        self.plans[allowed] = count, sizes, ctypes.addressof(sizes), memory.block_size(self.workspace(count))
        return self.plans[allowed]


def copied(adapter: Adapter, allocate: Callable[[], Any], x: Any) -> Any:
    copy = allocate()
    adapter.copy(x, copy)
    return copy
