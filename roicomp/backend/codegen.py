"""A `loops` function as LLVM IR, assembly and an object file."""

import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from xdsl.dialects import func

from roicomp.backend.entry_points import Prepare, Run
from roicomp.backend.kernel_info import KernelInfo
from roicomp.backend.targets import Target
from roicomp.errors import IRError
from roicomp.runtime.abi import Binary


class CodeGenerator:
    def __init__(self, function: func.FuncOp, target: Target):
        info, self.target, self.machine = KernelInfo(function), target, target.machine()
        self.signature = info.signature
        self.module = ir.Module("roicomp", ir.Context())
        self.module.triple, self.module.data_layout = target.triple, str(self.machine.target_data)
        self.add_entry_points(info)
        try:
            self._parsed = llvm.parse_assembly(str(self.module), llvm.create_context())
            # Left to the cycle collector, the module's context could be freed first, which is fatal.
            weakref.finalize(self, self._parsed.close).atexit = False
            self._parsed.verify()
        except RuntimeError as error:
            raise IRError(f"the loops stage does not give valid LLVM IR: {error}") from None

    def add_entry_points(self, info: KernelInfo) -> None:
        Prepare(self.module, info, self.target)
        Run(self.module, info, self.target)

    @cached_property
    def optimized(self) -> Any:
        module = self._parsed
        # Vectors and unrolling come from the schedule alone, so that it says what runs.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        passes = llvm.create_pass_builder(self.machine, tuning)
        manager = passes.getModulePassManager()
        manager.run(module, passes)
        # llvmlite's close() overlooks this method, and so leaks the passes.
        llvm.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()
        return module

    def assembly(self) -> str:
        with self.optimized.clone() as module:
            return self.machine.emit_assembly(module)

    def binary(self, symbols: Mapping[str, str] | None = None) -> Binary:
        """`symbols` renames entry points, so that several kernels can link into one program."""
        with self.optimized.clone() as module:
            for old, new in (symbols or {}).items():
                module.get_function(old).name = new
            return Binary(self.signature, self.machine.emit_object(module))
