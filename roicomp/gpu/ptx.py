"""A `loops` function for CUDA: a PTX kernel for each nest, and a host object that sizes their launches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from roicomp.backend.accesses import OVERREAD, VOID, Accesses, MemRef
from roicomp.backend.codegen import CodeGenerator, run_passes
from roicomp.backend.entry_points import EntryPoint, Prepare
from roicomp.backend.kernel_info import KernelInfo
from roicomp.backend.numbers import I32, I64, POINTER, bytes_of, call, constant, llvm_type
from roicomp.backend.targets import Target, find_target
from roicomp.errors import ArgumentError, IRError
from roicomp.gpu import abi as cuda_abi
from roicomp.runtime import abi
from roicomp_dialects import simd
from roicomp_dialects.syntax import element_of, enclosing, shape_of

INTRINSICS = {
    "thread": "llvm.nvvm.read.ptx.sreg.tid.x",
    "block": "llvm.nvvm.read.ptx.sreg.ctaid.x",
    "barrier": "llvm.nvvm.barrier.cta.sync.aligned.all",
}
"""All that a kernel asks of the GPU, besides shared memory."""
SHARED = 3
"""The address space of shared memory."""
MAX_PARAMETER_BYTES = 4096

RESIDENT_THREADS = 1024
"""On one multiprocessor, at least. Left alone, ptxas spends registers until too few hide memory's latency."""

LIBRARY_CALLS = {"math.sin": "a sine", "math.cos": "a cosine", "math.powf": "this power"}
"""On a CPU these call the C library."""


def _grid_of(nest: simd.NestOp) -> tuple[simd.ParallelOp | None, int]:
    """A nest's blocks, and the threads of each. One thread runs a nest that has not been mapped."""
    grid = nest.body.block.last_op
    return (grid, grid.option("threads") or 1) if isinstance(grid, simd.ParallelOp) else (None, 1)


class LaneAccesses(Accesses):
    """A GPU thread has no vector registers, so each lane is an access of its own."""

    def each_lane(
        self, memory: MemRef, at: Sequence[Any], steps: Sequence[int], value: Any, mask: Any, access: Any
    ) -> Any:
        builder, base = self.builder, self.address(memory, at)
        offsets = self.lane_offsets(memory, at, steps, value.type.count)
        for lane in map(I32, range(value.type.count)):
            pointer = builder.gep(base, [builder.extract_element(offsets, lane)], source_etype=memory.element)
            if mask is None:
                value = access(value, lane, pointer)
                continue
            before = value, builder.block
            with builder.if_then(builder.extract_element(mask, lane)):
                taken = access(value, lane, pointer), builder.block
            value = builder.phi(value.type)
            value.add_incoming(*before)
            value.add_incoming(*taken)
        return value

    def load(self, memory: MemRef, at: Sequence[Any], steps: Sequence[int], type: Any, mask: Any) -> Any:
        def read(vector: Any, lane: Any, pointer: Any) -> Any:
            element = self.builder.load(pointer, typ=memory.element, align=bytes_of(memory.element))
            return self.builder.insert_element(vector, element, lane)

        return self.each_lane(memory, at, steps, constant(type, 0), mask, read)

    def store(
        self, memory: MemRef, at: Sequence[Any], steps: Sequence[int], value: Any, mask: Any, stream: bool
    ) -> None:
        def write(vector: Any, lane: Any, pointer: Any) -> Any:
            self.builder.store(self.builder.extract_element(vector, lane), pointer, bytes_of(memory.element))
            return vector

        self.each_lane(memory, at, steps, value, mask, write)


class NestKernel(EntryPoint):
    """One nest as a kernel. gpu/abi.py lays out its parameter."""

    def __init__(self, module: Any, info: KernelInfo, target: Target, nest: simd.NestOp):
        super().__init__(module, cuda_abi.kernel_name(info.nests.index(nest)), VOID, info, target)
        builder, words, offsets = self.builder, self.argument, info.signature.offsets
        self.accesses, self.size = LaneAccesses(builder, target), _grid_of(nest)[1]
        shift = offsets.size_words - abi.WORKSPACE  # of the call block's words
        self.declare(shift + offsets.first_counter)
        self.bind_arguments(words, self.read_inputs(words, shift + abi.FIRST_ARGUMENT))
        self.lay_out()
        workspace = self.read(words, shift + abi.WORKSPACE, POINTER)
        for alloc, offset in self.offsets.items():
            self.bases[alloc] = builder.gep(workspace, [offset], source_etype=ir.IntType(8))
        for k, alloc in enumerate(info.results):
            self.bases[alloc] = self.read(words, shift + offsets.first_result + k, POINTER)
        for op in nest.walk():
            if isinstance(op, simd.AllocOp):
                self.bases[op] = self.scratch(op)
        for op in info.function.body.block.ops:
            if op is nest:
                break
            if not isinstance(op, simd.NestOp):
                self.emit(op)
        self.block(nest.body.block)
        builder.ret_void()

    def declare(self, words: int) -> None:
        if 8 * words > MAX_PARAMETER_BYTES:
            raise ArgumentError("this graph has too many arrays for one CUDA launch; concatenate some first")
        function = self.builder.function
        function.calling_convention = "ptx_kernel"
        # llvmlite knows neither maxntid nor byval.
        set.add(function.attributes, f'"nvvm.maxntid"="{self.size}"')
        set.add(function.attributes, f'"nvvm.minctasm"="{min(max(RESIDENT_THREADS // self.size, 1), 16)}"')
        self.argument.attributes = _ByValue(words)

    def scratch(self, alloc: simd.AllocOp) -> Any:
        """Private to a thread inside the threads' loops, and shared by the block outside them."""
        shape, element = shape_of(alloc.result), llvm_type(element_of(alloc.result))
        if None in shape:
            raise IRError("on a GPU, scratch inside a nest needs a fixed size; use the default schedule")
        type, module = ir.ArrayType(element, math.prod(size or 0 for size in shape)), self.builder.module
        if enclosing(alloc, simd.ThreadsOp) or self.size == 1:
            pointer = self.builder.alloca(type)
            pointer.type = POINTER
            return pointer
        shared = ir.GlobalVariable(module, type, f"shared{len(module.globals)}", SHARED)
        shared.linkage, shared.initializer, shared.align = "internal", ir.Constant(type, ir.Undefined), 8
        return self.builder.addrspacecast(shared, POINTER)

    def position(self, name: str) -> Any:
        return self.builder.zext(call(self.builder, INTRINSICS[name], I32, []), I64)

    def simd_parallel(self, op: Any, count: Any) -> None:
        """Each task has a block. A loop over tasks would fill registers with what LLVM hoists out of it."""
        self.block(op.body.block, [self.position("block")])

    def simd_threads(self, op: Any, count: Any) -> None:
        bounds = [self.position("thread"), count, I64(self.size)]
        self.builder.counted_loop("item", bounds, [], lambda item: self.block(op.body.block, [item]))

    def simd_barrier(self, op: Any) -> None:
        call(self.builder, INTRINSICS["barrier"], VOID, [I32(0)])

    def emit(self, op: Any) -> None:
        if op.name in LIBRARY_CALLS:
            raise ArgumentError(
                f"a GPU kernel cannot compute {LIBRARY_CALLS[op.name]} in float64; use float32"
            )
        super().emit(op)

    def simd_require(self, op: Any, *operands: Any) -> None:
        """The host has checked the sizes, and a check on data cannot raise from here."""

    def simd_prefetch(self, op: Any, memory: MemRef, *at: Any) -> None:
        """Other warps hide a load's latency."""


class _ByValue(ir.values.ArgumentAttributes):
    """Makes the kernel's pointer argument stand for a block of words that is passed by value."""

    def __init__(self, words: int):
        super().__init__()
        self.words = words

    def __bool__(self) -> bool:
        return True

    def _to_list(self, type: Any) -> list[str]:
        return [f"byval([{self.words} x i64]) align 8"]


class PrepareLaunches(Prepare):
    def lay_out(self) -> Any:
        """A GPU never reads past a buffer, so most calls need no workspace at all."""
        return self.builder.sub(super().lay_out(), I64(OVERREAD))


class DescribeLaunches(EntryPoint):
    """The host object's `run`. It gives the PTX, and each nest's blocks and threads."""

    def __init__(self, module: Any, info: KernelInfo, target: Target, ptx: str):
        super().__init__(module, abi.RUN, VOID, info, target)
        text = ir.Constant(ir.ArrayType(ir.IntType(8), len(ptx) + 1), bytearray(ptx.encode("ascii") + b"\0"))
        code = ir.GlobalVariable(module, text.type, "ptx")
        code.linkage, code.initializer, code.global_constant = "private", text, True
        self.bind_arguments(self.read(self.argument, abi.SIZES, POINTER))
        words = [self.builder.ptrtoint(code, I64)]
        for grid, size in map(_grid_of, info.nests):
            words += [self.evaluate(grid.count) if grid else I64(1), I64(size)]
        for k, word in enumerate(words):
            self.builder.store(word, self.word(self.argument, cuda_abi.PTX + k))
        self.builder.ret_void()


class CudaGenerator(CodeGenerator):
    """Its module and assembly are the device's."""

    def add_entry_points(self, info: KernelInfo) -> None:
        # Scratch inside nests lives on the chip, not in the workspace.
        info.private = {nest: [] for nest in info.nests}
        self.info = info
        for nest in info.nests:
            NestKernel(self.module, info, self.target, nest)

    def optimize(self, module: Any) -> None:
        builder = self.pass_builder(2)
        run_passes(builder.getModulePassManager(), module, builder)

    def binary(self, symbols: Mapping[str, str] | None = None) -> abi.Binary:
        if symbols:
            raise ArgumentError("only CPU kernels can be exported; as_text('asm') gives a CUDA kernel's PTX")
        host, module = find_target("cpu"), ir.Module("roicomp", ir.Context())
        module.triple = host.triple
        PrepareLaunches(module, self.info, host)
        DescribeLaunches(module, self.info, host, self.assembly())
        parsed = llvm.parse_assembly(str(module), llvm.create_context())
        return abi.Binary(self.signature, host.machine().emit_object(parsed))
