"""A custom-op library for onnxruntime: our kernels, and the code that presents each as an operator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import llvmlite.binding as llvm
import onnx_ir
from llvmlite import ir

from roicomp.backend.accesses import VOID
from roicomp.backend.export import cpu_test, wrong_cpu
from roicomp.backend.linker import link
from roicomp.backend.numbers import F64, I32, I64, POINTER, call, lanewise
from roicomp.backend.targets import Target
from roicomp.compiler.driver import Lowered
from roicomp.onnx.c_api import (
    API,
    API_VERSION,
    BYTE,
    INVALID_ARGUMENT,
    NULL,
    Function,
    define_global,
    define_string,
)
from roicomp.runtime import abi
from roicomp.runtime.arrays import Spec, numpy_dtype
from roicomp.runtime.launch import SHARED_ELEMENTS
from roicomp.runtime.threads import MAX_THREADS

MESSAGE_BYTES = 256
_CPU_TEST = "roicomp_cpu_suits"


class _Compute(Function):
    """An operator's `KernelComputeV2`: fills the two blocks of runtime/abi.py, and runs the kernel."""

    def __init__(
        self, module: ir.Module, symbols: Mapping[str, str], signature: abi.Signature, cpus: ir.Value
    ):
        super().__init__(module, POINTER, [POINTER, POINTER])
        self.symbols, self.signature, builder, offsets = symbols, signature, self.builder, signature.offsets
        self.api, self.context = self.function.args
        self.sizes = self.local(ir.ArrayType(I64, offsets.size_words))
        self.block = self.local(ir.ArrayType(I64, offsets.call_words))
        tensors = [self.take_input(k, spec) for k, spec in enumerate(signature.inputs) if spec]
        self.prepare(I64(1))
        (words,) = offsets.result_shapes
        shape = self.word(self.sizes, words.start), I64(words.stop - words.start)
        self.pass_data(
            self.fetch("KernelContext_GetOutput", self.context, I64(0), *shape), offsets.first_result
        )

        elements = reduce(builder.add, map(self.elements, [*offsets.input_shapes.values(), words]))
        shares = lanewise(builder, "smin", builder.sdiv(elements, I64(SHARED_ELEMENTS)), builder.load(cpus))
        threads = lanewise(builder, "smax", shares, I64(1))
        self.prepare(threads)
        self.run(threads, self.fetch("GetTensorMemoryInfo", tensors[0]))
        self.report(self.read(self.block, abi.STATUS), self.block)
        builder.ret(NULL)

    def take_input(self, position: int, spec: Spec) -> ir.Value:
        builder, offsets, rank = self.builder, self.signature.offsets, len(spec.shape)
        first = offsets.input_shapes[position].start
        tensor = self.fetch("KernelContext_GetInput", self.context, I64(position))
        info = self.fetch("GetTensorTypeAndShape", tensor)
        fits = builder.icmp_signed("==", self.fetch("GetDimensionsCount", info, type=I64), I64(rank))
        self.pass_on(self.invoke("GetDimensions", info, self.word(self.sizes, first), I64(rank)))
        self.release("TensorTypeAndShapeInfo", info)
        stride = I64(1)
        for axis, expected in reversed(list(enumerate(spec.shape))):
            size = self.read(self.sizes, first + axis)
            if expected is not None:
                fits = builder.and_(fits, builder.icmp_signed("==", size, I64(expected)))
            builder.store(stride, self.word(self.sizes, offsets.input_strides[position].start + axis))
            stride = builder.mul(stride, size)
        with builder.if_then(builder.not_(fits), likely=False):
            self.fail(f"input {position} must be {spec}", self.sizes)
        self.pass_data(tensor, abi.FIRST_ARGUMENT + position)
        return tensor

    def pass_data(self, tensor: ir.Value, position: int) -> None:
        self.pass_on(self.invoke("GetTensorMutableData", tensor, self.word(self.block, position)))

    def elements(self, shape: slice) -> ir.Value:
        sizes = [self.read(self.sizes, position) for position in range(shape.start, shape.stop)]
        return reduce(self.builder.mul, sizes)

    def prepare(self, threads: ir.Value) -> None:
        self.builder.store(threads, self.word(self.sizes, abi.THREADS))
        self.report(call(self.builder, self.symbols[abi.PREPARE], I64, [self.sizes]), self.sizes)

    def run(self, threads: ir.Value, memory_info: ir.Value) -> None:
        """The workspace comes from onnxruntime's arena, so it is reused from run to run.

        onnxruntime does not say how many threads it has. With fewer, the later turns find no task left.
        """
        builder, turn = self.builder, Function(self.module, VOID, [POINTER, I64])
        call(turn.builder, self.symbols[abi.RUN], VOID, turn.function.args[:1])
        turn.builder.ret_void()

        allocator = self.fetch("KernelContext_GetAllocator", self.context, memory_info)
        size = builder.add(self.read(self.sizes, abi.WORKSPACE_BYTES), I64(abi.ALIGNMENT))
        answer = self.local(I64)
        status = self.invoke("AllocatorAlloc", allocator, size, answer)
        with builder.if_then(builder.icmp_unsigned("==", status, NULL), likely=True):
            start = builder.and_(
                builder.add(self.read(answer, 0), I64(abi.ALIGNMENT - 1)), I64(-abi.ALIGNMENT)
            )
            builder.store(start, self.word(self.block, abi.WORKSPACE))
            builder.store(self.sizes, self.word(self.block, abi.SIZES))
            ran = self.invoke(
                "KernelContext_ParallelFor", self.context, turn.function, threads, I64(0), self.block
            )
            self.invoke("AllocatorFree", allocator, self.read(answer, 0, POINTER))
            self.release("Allocator", allocator)
            self.pass_on(ran)
        with builder.if_then(builder.icmp_unsigned("!=", status, NULL), likely=False):
            self.release("Allocator", allocator)
            builder.ret(status)

    def report(self, status: ir.Value, block: ir.Value) -> None:
        """Return the kernel's error message, unless its status is 0."""
        for number, message in enumerate(self.signature.messages, 1):
            with self.builder.if_then(self.builder.icmp_signed("==", status, I64(number)), likely=False):
                self.fail(message, block)

    def fail(self, message: str, block: ir.Value) -> None:
        """Return an error, with a failure value of `block` in place of each {0}, {1} and {2}."""
        values = [
            self.read(block, abi.FAILURE_VALUES + int(k), F64) for k in abi.FAILURE_FIELD.findall(message)
        ]
        text = define_string(self.module, abi.FAILURE_FIELD.sub("%.16g", message.replace("%", "%%")))
        buffer = self.local(ir.ArrayType(BYTE, MESSAGE_BYTES))
        self.builder.call(self.module.globals["snprintf"], [buffer, I64(MESSAGE_BYTES), text, *values])
        self.builder.ret(self.invoke("CreateStatus", I32(INVALID_ARGUMENT), buffer))


def _getter(module: ir.Module, value: ir.Value) -> ir.Value:
    getter = Function(module, value.type)
    getter.builder.ret(value)
    return getter.function


def _element_types(module: ir.Module, specs: Sequence[Any]) -> ir.Value:
    """A function from a tensor's position to ONNX's code for its type."""
    codes = [I32(int(onnx_ir.DataType.from_numpy(numpy_dtype(spec.dtype)))) for spec in specs]
    table, getter = (
        define_global(module, ir.Constant.literal_array(codes)),
        Function(module, I32, [POINTER, I64]),
    )
    getter.builder.ret(getter.builder.load(getter.builder.gep(table, [I64(0), getter.function.args[1]])))
    return getter.function


def _operator(module: ir.Module, name: str, signature: abi.Signature, compute: ir.Value) -> ir.Value:
    """An `OrtCustomOp`. A kernel's only state is the address of the API table."""
    create, destroy = Function(module, POINTER, [POINTER] * 4), Function(module, VOID)
    _, api, _, state = create.function.args
    create.builder.store(api, state)
    create.builder.ret(NULL)
    destroy.builder.ret_void()
    zero, one = _getter(module, I32(0)), _getter(module, I32(1))
    fields = {
        "version": I32(API_VERSION),
        "CreateKernel": NULL,
        "GetName": _getter(module, define_string(module, name)),
        "GetExecutionProviderType": _getter(module, NULL),  # the CPU
        "GetInputType": _element_types(module, signature.inputs),
        "GetInputTypeCount": _getter(module, I64(len(signature.inputs))),
        "GetOutputType": _element_types(module, signature.outputs),
        "GetOutputTypeCount": _getter(module, I64(len(signature.outputs))),
        "KernelCompute": NULL,
        "KernelDestroy": destroy.function,
        "GetInputCharacteristic": zero,  # required
        "GetOutputCharacteristic": zero,
        "GetInputMemoryType": zero,  # the default
        "GetVariadicInputMinArity": one,
        "GetVariadicInputHomogeneity": one,
        "GetVariadicOutputMinArity": one,
        "GetVariadicOutputHomogeneity": one,
        "CreateKernelV2": create.function,
        "KernelComputeV2": compute,
        "InferOutputShapeFn": NULL,
        "GetStartVersion": one,
        "GetEndVersion": _getter(module, I32(2**31 - 1)),
    }
    return define_global(module, ir.Constant.literal_struct(list(fields.values())))


def _count_cpus(builder: ir.IRBuilder, target: Target) -> ir.Value:
    online = 58 if "apple" in target.triple else 84  # _SC_NPROCESSORS_ONLN
    return lanewise(builder, "smin", call(builder, "sysconf", I64, [I32(online)]), I64(MAX_THREADS))


def _register(
    module: ir.Module, domain_name: str, operators: Sequence[Any], cpus: ir.Value, target: Target
) -> None:
    """The entry point, which onnxruntime calls when it loads the library."""
    entry = Function(module, POINTER, [POINTER, POINTER], exported_as="RegisterCustomOps")
    builder, (options, api_base) = entry.builder, entry.function.args
    entry.api = entry.call_slot(api_base, 0, [I32(API_VERSION)])
    with builder.if_then(builder.icmp_unsigned("==", entry.api, NULL)):
        message = define_string(module, f"roicomp's kernels need onnxruntime 1.{API_VERSION} or later")
        oldest_api = entry.call_slot(api_base, 0, [I32(1)])
        builder.ret(entry.call_slot(oldest_api, API["CreateStatus"], [I32(INVALID_ARGUMENT), message]))
    with builder.if_then(builder.icmp_signed("==", call(builder, _CPU_TEST, I32, []), I32(0))):
        builder.ret(
            entry.invoke("CreateStatus", I32(INVALID_ARGUMENT), define_string(module, wrong_cpu(target)))
        )
    builder.store(_count_cpus(builder, target), cpus)
    domain = entry.fetch("CreateCustomOpDomain", define_string(module, domain_name))
    for operator in operators:
        entry.pass_on(entry.invoke("CustomOpDomain_Add", domain, operator))
    builder.ret(entry.invoke("AddCustomOpDomain", options, domain))


def build_library(domain: str, kernels: Mapping[str, Lowered[Any]], target: Target) -> bytes:
    """A shared library with an operator for each kernel, by name. Each takes arrays, and gives one."""
    target = target.exported
    # This module's code runs before the CPU is tested.
    module, machine = ir.Module("operators", ir.Context()), replace(target, cpu="", features="").machine()
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    ir.Function(module, ir.FunctionType(I32, [POINTER, I64, POINTER], var_arg=True), "snprintf")
    cpus, objects, operators = define_global(module, I64(1), constant=False), [], []
    for name, lowered in kernels.items():
        # With the domain in them, the symbols of two libraries in one process never clash.
        symbols = {entry: f"{domain}.{target.cpu}.{name}.{entry}" for entry in (abi.PREPARE, abi.RUN)}
        binary = lowered.binary(symbols)
        objects.append(binary.code)
        compute = _Compute(module, symbols, binary.signature, cpus)
        operators.append(_operator(module, name, binary.signature, compute.function))
    _register(module, domain, operators, cpus, target)
    with llvm.parse_assembly(str(module)) as parsed:
        parsed.verify()
        test = f'__attribute__((visibility("hidden"))) int {_CPU_TEST}(void) {{ return {cpu_test(target)}; }}'
        return link([machine.emit_object(parsed), *objects], target, test.encode())
