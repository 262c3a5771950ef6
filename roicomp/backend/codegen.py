"""A `loops` function as LLVM IR, assembly and an object file."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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

X86_OPTIONS = {
    "disable-lsr": (0, 1),  # loop strength reduction
    "disable-post-ra": (0, 1),  # scheduling after register allocation
    "cgpp-huge-func": (10000, 0),  # the blocks past which CodeGenPrepare revisits only what it has changed
}
"""LLVM's defaults, and our values. These halve the back end's time, and the code is as fast."""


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
        self.optimize(self._parsed)
        return self._parsed

    def optimize(self, module: Any) -> None:
        """Our passes and the builder have done the large work. O1 takes five times as long as this."""
        for function in [function for function in module.functions if not function.is_declaration]:
            manager = llvm.create_new_function_pass_manager()
            manager.add_sroa_pass()
            manager.add_simplify_cfg_pass()
            manager.add_instruction_combine_pass()
            manager.add_simplify_cfg_pass()
            run_passes(manager, function, self.pass_builder(1))

    def pass_builder(self, level: int) -> Any:
        """Each serves one run, which leaves it with pointers into the stack."""
        # Vectors and unrolling come from the schedule alone, so that it says what runs.
        tuning = llvm.create_pipeline_tuning_options(speed_level=level)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        return llvm.create_pass_builder(self.machine, tuning)

    def assembly(self) -> str:
        with self.optimized.clone() as module, _back_end_options(self.target):
            return self.machine.emit_assembly(module)

    def binary(self, symbols: Mapping[str, str] | None = None) -> Binary:
        """`symbols` renames entry points, so that several kernels can link into one program."""
        with self.optimized.clone() as module, _back_end_options(self.target):
            for old, new in (symbols or {}).items():
                module.get_function(old).name = new
            return Binary(self.signature, self.machine.emit_object(module))


def run_passes(manager: Any, unit: Any, builder: Any) -> None:
    manager.run(unit, builder)
    # llvmlite's close() overlooks this method, and so leaks the passes.
    llvm.newpassmanagers.NewPassManager._dispose(manager)
    manager.detach()


@contextmanager
def _back_end_options(target: Target) -> Iterator[None]:
    """They are the whole process's, so llvmlite's lock keeps LLVM's other users out until they are reset."""
    options = X86_OPTIONS if target.is_x86 else {}
    with llvm.ffi.lib._lock:
        try:
            for name, (_, ours) in options.items():
                llvm.set_option("roicomp", f"-{name}={ours}")
            yield
        finally:
            for name, (default, _) in options.items():
                llvm.set_option("roicomp", f"-{name}={default}")
