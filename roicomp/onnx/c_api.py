"""Calling onnxruntime's C API from LLVM IR.

The numbers here are positions in the tables of onnxruntime_c_api.h. Those tables only ever grow.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from roicomp.backend.accesses import VOID
from roicomp.backend.numbers import I64, POINTER

API_VERSION = 17
"""That of onnxruntime 1.17, the first to lend its threads."""

API = {
    "CreateStatus": 0,
    "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27,
    "AddCustomOpDomain": 28,
    "GetTensorMutableData": 51,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetTensorTypeAndShape": 65,
    "AllocatorAlloc": 75,
    "AllocatorFree": 76,
    "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91,
    "ReleaseTensorTypeAndShapeInfo": 99,
    "ReleaseAllocator": 132,
    "GetTensorMemoryInfo": 194,
    "KernelContext_GetAllocator": 253,
    "KernelContext_ParallelFor": 274,
}
"""The functions that we use of the table `OrtApi`."""

INVALID_ARGUMENT = 2
NULL, BYTE = ir.Constant(POINTER, None), ir.IntType(8)


class Function:
    """A function under construction, which calls onnxruntime through the table at `api`."""

    def __init__(
        self, module: ir.Module, result: ir.Type, parameters: Sequence[Any] = (), exported_as: str = ""
    ):
        name = exported_as or module.get_unique_name("function")
        self.function = ir.Function(module, ir.FunctionType(result, parameters), name)
        self.function.linkage = "" if exported_as else "internal"
        self.module, self.builder = module, ir.IRBuilder(self.function.append_basic_block("entry"))
        self.api: Any = None

    def local(self, type: ir.Type) -> ir.Value:
        """The address of a variable that starts as zeros."""
        with self.builder.goto_entry_block():
            self.builder.position_at_start(self.builder.block)
            variable = self.builder.alloca(type)
            self.builder.store(ir.Constant(type, None), variable)
        variable.type = POINTER
        return variable

    def word(self, block: ir.Value, position: int) -> ir.Value:
        return self.builder.gep(block, [I64(position)], source_etype=I64)

    def read(self, block: ir.Value, position: int, type: ir.Type = I64) -> ir.Value:
        return self.builder.load(self.word(block, position), typ=type)

    def call_slot(
        self, table: ir.Value, position: int, arguments: Sequence[Any], result: ir.Type = POINTER
    ) -> ir.Value:
        function = self.read(
            table, position, ir.FunctionType(result, [x.type for x in arguments]).as_pointer()
        )
        return self.builder.call(function, arguments)

    def invoke(self, name: str, *arguments: ir.Value) -> ir.Value:
        """Gives the API function's status, which is NULL for success."""
        return self.call_slot(self.api, API[name], arguments)

    def release(self, kind: str, handle: ir.Value) -> None:
        self.call_slot(self.api, API[f"Release{kind}"], [handle], VOID)

    def pass_on(self, status: ir.Value) -> None:
        """Return the status from this function, unless it means success."""
        with self.builder.if_then(self.builder.icmp_unsigned("!=", status, NULL), likely=False):
            self.builder.ret(status)

    def fetch(self, name: str, *arguments: ir.Value, type: ir.Type = POINTER) -> ir.Value:
        """What an API function writes to its last argument. If it fails, this function does too."""
        answer = self.local(type)
        self.pass_on(self.invoke(name, *arguments, answer))
        return self.builder.load(answer, typ=type)


def define_global(module: ir.Module, value: ir.Value, constant: bool = True) -> ir.Value:
    variable = ir.GlobalVariable(module, value.type, module.get_unique_name("data"))
    variable.initializer, variable.global_constant, variable.linkage = value, constant, "private"
    return variable


def define_string(module: ir.Module, text: str) -> ir.Value:
    data = bytearray(text.encode() + b"\0")
    return define_global(module, ir.Constant(ir.ArrayType(BYTE, len(data)), data))
