"""A program's two entry points (see runtime/abi.py): sizing its memory, and running its nests."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from llvmlite import ir
from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Operation, SSAValue

from roicomp.backend.accesses import OVERREAD, VOID, MemRef
from roicomp.backend.builder import Builder, known
from roicomp.backend.emitter import Emitter
from roicomp.backend.kernel_info import KernelInfo
from roicomp.backend.numbers import F64, I32, I64, POINTER, bytes_of, call, lanewise, llvm_type
from roicomp.backend.targets import Target
from roicomp.errors import IRError
from roicomp.runtime import abi
from roicomp_dialects import simd
from roicomp_dialects.limits import BYTES_PER_THREAD
from roicomp_dialects.syntax import element_of, walk

NULL = ir.Constant(POINTER, None)
MOST_ELEMENTS = 2.0**48
CLAIMS_PER_THREAD = 32
"""Threads claim tasks in runs: enough runs to balance uneven tasks, few enough that claiming is cheap."""


class EntryPoint(Emitter):
    """What both entry points do: read the sizes block, and lay out the workspace."""

    def __init__(self, module: Any, name: str, result: Any, info: KernelInfo, target: Target):
        function = ir.Function(module, ir.FunctionType(result, [POINTER]), name)
        function.attributes.add("nounwind")
        texts = {
            "prefer-vector-width": 512,  # or LLVM splits 512-bit vectors on Intel CPUs
            # So that the text compiles to the same code in other tools.
            "target-cpu": target.cpu,
            "target-features": target.features,
            "tune-cpu": target.tuned_for,
        }
        # llvmlite knows no string attributes.
        set.update(function.attributes, [f'"{key}"="{text}"' for key, text in texts.items() if text])
        super().__init__(Builder(function.append_basic_block("entry")), target)
        self.info, self.argument = info, function.args[0]
        self.bases: dict[Operation, Any] = {}

    def word(self, block: Any, position: int) -> Any:
        return self.builder.gep(block, [I64(position)], source_etype=I64)

    def read(self, block: Any, position: int, type: Any = I64) -> Any:
        return self.builder.load(self.word(block, position), typ=type)

    def read_words(self, block: Any, words: slice) -> list[Any]:
        return [self.read(block, position) for position in range(words.start, words.stop)]

    def read_inputs(self, block: Any, first: int) -> list[Any]:
        inputs = self.info.signature.inputs
        return [self.read(block, first + k, POINTER if spec else F64) for k, spec in enumerate(inputs)]

    def bind_arguments(self, sizes: Any, values: Sequence[Any] | None = None) -> None:
        """Without `values`, the addresses and floats, only sizes can be computed."""
        signature = self.info.signature
        values = values or [NULL if spec else F64(0) for spec in signature.inputs]
        self.threads = self.read(sizes, abi.THREADS)
        for k, (argument, value) in enumerate(zip(self.info.function.args, values)):
            if signature.inputs[k]:
                shape = self.read_words(sizes, signature.offsets.input_shapes[k])
                strides = self.read_words(sizes, signature.offsets.input_strides[k])
                value = self.described(argument, value, shape, strides)
            self.values[argument] = value

    def evaluate(self, value: SSAValue) -> Any:
        """A value that depends on sizes alone, emitted here whatever its place in the program."""
        if value not in self.values and value not in self.info.sizes:
            raise IRError("a buffer's size or capacity, and a check outside nests, may depend on sizes alone")
        pending = [value]  # a stack, since a long chain of sizes would overflow Python's
        while value not in self.values:
            op = pending[-1].owner
            assert isinstance(op, Operation)
            if missing := [operand for operand in op.operands if operand not in self.values]:
                pending.append(missing[0])
            else:
                self.emit(op)
                pending.pop()
        return self.values[value]

    def simd_thread_count(self, op: Any) -> Any:
        return self.threads

    def simd_alloc(self, op: Any, *operands: Any) -> MemRef:
        if op.option("stages") == "sums":
            # On the stack, where LLVM can promote its elements to registers.
            with self.builder.goto_entry_block():
                base = self.builder.alloca(
                    llvm_type(element_of(op.result)), math.prod(op.result.type.get_shape())
                )
            base.type = POINTER
            return self.dense(op, base)
        return replace(self.dense(op, self.bases.get(op, NULL)), in_workspace=op not in self.info.results)

    def emit(self, op: Operation) -> None:
        if type(op) is simd.SelectOp and isinstance(op.result.type, MemRefType):
            # Between rows of one plan, which both lie in the workspace and differ only in their place.
            condition, a, b = self.get(op.operands)
            self.values[op.result] = replace(a, base=self.builder.select(condition, a.base, b.base))
        else:
            super().emit(op)

    def factors(self, alloc: simd.AllocOp) -> list[Any]:
        return [self.evaluate(size) for size in ([alloc.capacity] if alloc.capacity else alloc.sizes)]

    def padded_bytes(self, alloc: simd.AllocOp) -> Any:
        builder = self.builder
        size = reduce(builder.mul, self.factors(alloc), I64(bytes_of(llvm_type(element_of(alloc.result)))))
        return builder.and_(builder.add(size, I64(abi.ALIGNMENT - 1)), I64(-abi.ALIGNMENT))

    def largest(self, values: Sequence[Any]) -> Any:
        """At least 0."""
        floor = I64(max([0, *(known(value) or 0 for value in values)]))
        varying = [value for value in values if known(value) is None]
        return reduce(lambda a, b: lanewise(self.builder, "smax", a, b), varying, floor)

    def lay_out(self) -> Any:
        """Shared slots come first, then the running nest's scratch for each thread. Gives the total bytes."""
        builder, end = self.builder, I64(0)
        self.offsets: dict[Operation, Any] = {}
        for slot in self.info.slots:
            self.offsets.update(dict.fromkeys(slot, end))
            end = builder.add(end, self.largest([self.padded_bytes(alloc) for alloc in slot]))
        self.private_start, self.private_bytes, self.workers, totals = end, {}, {}, []
        for nest in self.info.nests:
            size = I64(0)
            for alloc in self.info.private[nest]:
                self.offsets[alloc], size = size, builder.add(size, self.padded_bytes(alloc))
            self.private_bytes[nest], self.workers[nest] = size, self.count_workers(nest, size)
            totals.append(builder.mul(size, self.workers[nest]))
        return builder.add(builder.add(end, self.largest(totals)), I64(OVERREAD))

    def count_workers(self, nest: simd.NestOp, private_bytes: Any) -> Any:
        """How many threads may work on a nest: fewer, where each has a tile as large as a map."""
        builder, shared = self.builder, nest.body.block.last_op
        if not isinstance(shared, simd.ParallelOp):
            return I64(1)
        most = lanewise(builder, "smin", self.threads, self.evaluate(shared.count))
        images = [op for op in walk(nest) if isinstance(op, simd.ImageOp)]
        if not (images and self.info.private[nest]):
            return most
        copy = self.largest([reduce(builder.add, map(self.widened_bytes, op.batches)) for op in images])
        budget = builder.add(copy, builder.mul(self.threads, I64(BYTES_PER_THREAD)))
        affordable = builder.sdiv(budget, self.largest([private_bytes, I64(1)]))
        return lanewise(builder, "smin", most, self.largest([affordable, I64(1)]))

    def widened_bytes(self, buffer: SSAValue) -> Any:
        """In the type of its sums, which is at least float32."""
        memory = self.evaluate(buffer)
        return reduce(self.builder.mul, memory.sizes, I64(max(bytes_of(memory.element), 4)))

    def record_failure(self, block: Any, values: Sequence[Any]) -> None:
        for k, value in enumerate(values):
            number = (
                self.builder.sitofp(value, F64)
                if isinstance(value.type, ir.IntType)
                else self.builder.fpext(value, F64)
            )
            self.builder.store(number, self.word(block, abi.FAILURE_VALUES + k))


class Prepare(EntryPoint):
    def __init__(self, module: Any, info: KernelInfo, target: Target, name: str = abi.PREPARE):
        super().__init__(module, name, I64, info, target)
        builder, sizes = self.builder, self.argument
        self.bind_arguments(sizes)
        for op in info.function.body.block.ops:
            if isinstance(op, simd.RequireOp):
                condition, *values = map(self.evaluate, op.operands)
                self.fail_unless(condition, op.option("message"), values)
        for alloc in (op for op in walk(info.function) if isinstance(op, simd.AllocOp)):
            self.check_size(alloc)
        builder.store(self.lay_out(), self.word(sizes, abi.WORKSPACE_BYTES))
        shapes = [self.evaluate(result).sizes for result in info.returned]
        for shape, words in zip(shapes, info.signature.offsets.result_shapes):
            for position, size in enumerate(shape, words.start):
                builder.store(size, self.word(sizes, position))
        builder.ret(I64(0))

    def check_size(self, alloc: simd.AllocOp) -> None:
        """In floats, which cannot overflow."""
        builder, sizes = self.builder, self.factors(alloc)
        if math.prod(max(known(size) or math.inf, 1) for size in sizes) > MOST_ELEMENTS:
            factors = [builder.sitofp(self.largest([size, I64(1)]), F64) for size in sizes]
            elements = reduce(builder.fmul, factors)
            fits = builder.fcmp_ordered("<=", elements, F64(MOST_ELEMENTS))
            self.fail_unless(fits, KernelInfo.TOO_LARGE, [elements])

    def fail_unless(self, condition: Any, message: str, values: Sequence[Any]) -> None:
        with self.builder.if_then(self.builder.not_(condition)):
            self.record_failure(self.argument, values)
            self.builder.ret(I64(self.info.status_of(message)))


class Run(EntryPoint):
    def __init__(self, module: Any, info: KernelInfo, target: Target, name: str = abi.RUN):
        super().__init__(module, name, VOID, info, target)
        block = self.argument
        words = self.read_inputs(block, abi.FIRST_ARGUMENT)
        self.bind_arguments(self.read(block, abi.SIZES, POINTER), words)
        self.workspace = self.read(block, abi.WORKSPACE, POINTER)
        arguments = dict(self.values)
        self.lay_out()
        self.values = arguments
        for k, alloc in enumerate(info.results):
            self.bases[alloc] = self.read(block, info.signature.offsets.first_result + k, POINTER)
        self.place([alloc for slot in info.slots for alloc in slot], I64(0))
        for op in info.function.body.block.ops:
            if not isinstance(op, simd.RequireOp | func.ReturnOp):
                self.emit(op)
        self.builder.ret_void()

    def place(self, allocs: Sequence[simd.AllocOp], start: Any) -> None:
        for alloc in allocs:
            offset = self.builder.add(start, self.offsets[alloc])
            self.bases[alloc] = self.builder.gep(self.workspace, [offset], source_etype=ir.IntType(8))

    def atomic_add(self, pointer: Any, amount: Any) -> Any:
        return self.builder.atomic_rmw("add", pointer, amount, "acq_rel")

    def simd_nest(self, nest: simd.NestOp) -> None:
        """A thread waits for the nest's tasks to be done, never for other threads to arrive."""
        builder = self.builder
        first = self.info.signature.offsets.first_counter + abi.COUNTERS * self.info.nests.index(nest)
        claimed, workers, done = (self.word(self.argument, first + k) for k in range(abi.COUNTERS))
        shared = nest.body.block.last_op
        count = self.evaluate(shared.count) if isinstance(shared, simd.ParallelOp) else I64(1)
        several = builder.icmp_signed(">", self.threads, I64(1))
        most = builder.select(several, builder.mul(self.threads, I64(CLAIMS_PER_THREAD)), I64(1))
        runs = lanewise(builder, "smin", count, most)
        # A thread that finds no scratch left claims nothing.
        worker = self.atomic_add(workers, I64(1))
        has_scratch = builder.icmp_signed("<", worker, self.workers[nest])
        claim = self.atomic_add(claimed, builder.zext(has_scratch, I64))
        with builder.if_then(builder.and_(has_scratch, builder.icmp_signed("<", claim, runs))):
            own = builder.mul(worker, self.private_bytes[nest])
            self.place(self.info.private[nest], builder.add(self.private_start, own))
            for op in nest.body.ops:
                if not isinstance(op, simd.ParallelOp):
                    self.emit(op)
            if isinstance(shared, simd.ParallelOp):
                self.work(shared, claim, runs, count, claimed, done)
            else:
                self.atomic_add(done, runs)
        self.wait(done, runs)
        if any(isinstance(op, simd.RequireOp) for op in walk(nest)):
            with builder.if_then(builder.icmp_signed("!=", self.status(), I64(0))):
                builder.ret_void()

    def work(
        self, shared: simd.ParallelOp, first: Any, runs: Any, count: Any, claimed: Any, done: Any
    ) -> None:
        builder, before = self.builder, self.builder.block
        again, after = builder.append_basic_block("claim"), builder.append_basic_block("claimed")
        builder.branch(again)
        builder.position_at_end(again)
        claim = builder.phi(I64)
        run = self.far_apart(claim, runs)
        start, stop = (builder.udiv(builder.mul(k, count), runs) for k in (run, builder.add(run, I64(1))))
        builder.counted_loop(
            "task", [start, stop, I64(1)], [], lambda task: self.block(shared.body.block, [task])
        )
        self.atomic_add(done, I64(1))
        following = self.atomic_add(claimed, I64(1))
        claim.add_incoming(first, before)
        claim.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, runs), again, after)
        builder.position_at_end(after)

    def far_apart(self, claim: Any, runs: Any) -> Any:
        """The run for a claim. Claims take turns among one region for each thread, since threads on
        neighbouring tasks write neighbouring memory, and their prefetchers take it from each other."""
        builder, regions = self.builder, self.threads
        region, turn = builder.urem(claim, regions), builder.udiv(claim, regions)
        longer = lanewise(builder, "smin", region, builder.urem(runs, regions))
        return builder.add(builder.add(builder.mul(region, builder.udiv(runs, regions)), longer), turn)

    def wait(self, done: Any, count: Any) -> None:
        builder = self.builder
        check, pause, after = map(builder.append_basic_block, ("wait", "pause", "finished"))
        builder.branch(check)
        builder.position_at_end(check)
        builder.cbranch(
            builder.icmp_signed("<", builder.load_atomic(done, "acquire", 8, typ=I64), count), pause, after
        )
        builder.position_at_end(pause)
        call(builder, "SwitchToThread" if self.target.is_windows else "sched_yield", I32, [])
        builder.branch(check)
        builder.position_at_end(after)

    def status(self) -> Any:
        return self.builder.load_atomic(self.word(self.argument, abi.STATUS), "monotonic", 8, typ=I64)

    def simd_require(self, op: Any, condition: Any, *values: Any) -> None:
        builder = self.builder
        with (
            builder.if_then(builder.not_(condition), likely=False),
            builder.if_then(builder.icmp_signed("==", self.status(), I64(0))),
        ):
            self.record_failure(self.argument, values)
            status = I64(self.info.status_of(op.option("message")))
            builder.atomic_rmw("xchg", self.word(self.argument, abi.STATUS), status, "monotonic")
