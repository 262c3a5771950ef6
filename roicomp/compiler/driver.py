"""The driver: takes a module from any stage, through a schedule, to a kernel."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from roicomp.backend.codegen import CodeGenerator
from roicomp.backend.export import LIBRARY_SUFFIXES, export
from roicomp.backend.targets import find_target
from roicomp.backend.variants import VariantsGenerator
from roicomp.compiler import report
from roicomp.compiler.files import dump, write_files
from roicomp.compiler.steps import Step
from roicomp.compiler.variants import chooser
from roicomp.errors import ArgumentError, ArgumentTypeError, IRError, ScheduleError
from roicomp.gpu.blank_bad_boxes import BlankBadBoxes, blanks_bad_boxes
from roicomp.gpu.launch import CudaKernel
from roicomp.gpu.ptx import CudaGenerator
from roicomp.ir.outline import outline
from roicomp.ir.program import function_of, stage_of
from roicomp.ir.text import Source, make_context, verify
from roicomp.lowering.to_loops import LowerToLoops
from roicomp.lowering.to_taps import LowerToTaps
from roicomp.passes.base import STAGES, lowerings_to
from roicomp.passes.finish import finish
from roicomp.runtime.abi import Binary
from roicomp.runtime.cache import load_kernel
from roicomp.runtime.kernel import Kernel
from roicomp.schedules.defaults import default_schedule, tensor_schedule
from roicomp.schedules.gpu import gpu_schedule, gpu_tensor_schedule
from roicomp.schedules.schedule import Schedule, is_ours
from roicomp_dialects.declarations.size_classes import VARIANTS

TEXT_STAGES = (*STAGES, "llvm", "asm")
_LOWERS_FROM: dict[type, str] = {LowerToTaps: "roi", LowerToLoops: "taps"}

KernelT = TypeVar("KernelT")


class Lowered(Generic[KernelT]):
    """A program on its way to machine code.

    `wrap` adapts the kernel that `compile` returns. `text` is what the module was parsed from, if anything.
    With `all_variants` it shows `variant`, and its machine code holds every variant that a call could need.
    """

    def __init__(
        self,
        module: ModuleOp,
        schedule: Schedule | None = None,
        target: str = "cpu",
        variant: str = "dense",
        wrap: Callable[[Any], KernelT] = lambda kernel: kernel,
        text: Source | None = None,
        all_variants: bool = False,
    ):
        if not isinstance(schedule, Schedule | None):
            raise ArgumentTypeError(f"schedule must be an rc.Schedule or None, got {schedule!r}")
        if variant not in VARIANTS:
            raise ArgumentError(f"variant must be one of {', '.join(VARIANTS)}; got {variant!r}")
        self.source, self.target, self.variant, self.wrap = module, find_target(target), variant, wrap
        self._requested, self._text = schedule, text
        applied: list[ModulePass] = []
        with self._blamed():
            verify(module, "the program")
            self._chooser, self.variants = module, [variant]
            if all_variants and schedule is None and stage_of(module) == "roi" and not self.target.is_gpu:
                self._chooser, self.variants = chooser(module)
                self.variant = variant if variant in self.variants else self.variants[0]
        # A fault in a user's pass is none of the text's.
        with self._blamed() if all(map(is_ours, schedule or ())) else nullcontext():
            self.module = module.clone()
            for each, scheduled in self._passes(self.module):
                self._apply(each, self.module)
                applied += [each] * scheduled
        self.schedule = Schedule(tuple(applied))
        if folder := os.environ.get("ROICOMP_DUMP_DIR"):
            dump(self, Path(folder))

    def _blamed(self) -> AbstractContextManager[None]:
        innocent = () if self._requested is None else (ScheduleError,)
        return self._text.blamed(*innocent) if self._text else nullcontext()

    def _passes(self, module: ModuleOp) -> Iterator[tuple[ModulePass, bool]]:
        """Each pass, once the one before has been applied, and whether it belongs to the schedule."""
        default = self._requested is None and stage_of(module) != "loops"
        if self.target.is_gpu and stage_of(module) == "roi":
            yield BlankBadBoxes(), False
        elif self.target.is_gpu and not blanks_bad_boxes(module):
            raise IRError(
                "this text was lowered for a CPU, whose checks a GPU cannot raise. Parse its roi text"
            )
        if default:
            first = (
                gpu_tensor_schedule(module) if self.target.is_gpu else tensor_schedule(module, self.variant)
            )
            yield from self._staged(first, module)
        yield from self._staged(self._for_loops(module) if default else self._requested or (), module)

    def _staged(self, passes: Iterable[ModulePass], module: ModuleOp) -> Iterator[tuple[ModulePass, bool]]:
        """The passes, with the lowerings that they need, and then those that reach the loops stage."""
        for each in passes:
            stage = getattr(each, "stage", _LOWERS_FROM.get(type(each), "loops"))
            if stage not in STAGES or STAGES.index(stage) < STAGES.index(stage_of(module)):
                raise ScheduleError(
                    f"{each.name} works on the {stage} stage, but the program is in {stage_of(module)}."
                    " Put it earlier"
                )
            yield from self._lowerings(stage, module)
            yield each, True
        yield from self._lowerings("loops", module)

    def _lowerings(self, stage: str, module: ModuleOp) -> Iterator[tuple[ModulePass, bool]]:
        for lowering in lowerings_to(stage, module):
            wide = self.target.is_gpu and isinstance(lowering, LowerToLoops)
            yield LowerToLoops(wide=True) if wide else lowering, False

    def _for_loops(self, module: ModuleOp) -> Iterator[ModulePass]:
        if self.target.is_gpu:
            yield from gpu_schedule(function_of(module), self.target, self.variant)
        else:
            yield from default_schedule(function_of(module), self.target, self.variant)

    def _apply(self, each: ModulePass, module: ModuleOp) -> None:
        each.apply(make_context(), module)
        if not is_ours(each):
            verify(module, f"after {each.name}, the program")

    @cached_property
    def steps(self) -> list[Step]:
        """Printing the IR takes longer than most passes, so they are run again to record it."""
        module, steps = self.source.clone(), []
        text = str(module)
        for each, _ in self._passes(module):
            start = time.perf_counter()
            self._apply(each, module)
            seconds = time.perf_counter() - start
            stage = stage_of(module)
            nest = outline(function_of(module)) if stage == "loops" else ""
            steps.append(Step(str(each.spec()), stage, text, text := str(module), seconds, nest))
        return steps

    @cached_property
    def generator(self) -> CodeGenerator:
        return self.generate()

    def generate(self) -> CodeGenerator:
        with self._blamed():
            return (CudaGenerator if self.target.is_gpu else CodeGenerator)(self._finished(), self.target)

    def _finished(self) -> FuncOp:
        module = self.module.clone()
        finish(module, self.target.is_gpu)
        return function_of(module)

    @cached_property
    def _carried(self) -> dict[str, "Lowered[Any]"]:
        """The variants in the machine code. One that is scheduled like the first needs no code of its own."""
        lowered = {
            name: self if name == self.variant else Lowered(self.source, None, self.target.name, name)
            for name in self.variants
        }
        first, *others = self.variants
        same = [name for name in others if lowered[name].schedule == lowered[first].schedule]
        return {name: each for name, each in lowered.items() if name not in same}

    def _whole_generator(self) -> CodeGenerator:
        if len(self._carried) == 1:
            return self.generator
        functions = {VARIANTS.index(name): each._finished() for name, each in self._carried.items()}
        choose = Lowered(self._chooser, Schedule(), self.target.name)._finished()
        return VariantsGenerator(functions, choose, self.target)

    def as_text(self, stage: str = "loops") -> str:
        """The program at the end of a stage: "roi", "taps", "loops" (after the schedule), "llvm" or "asm"."""
        available = TEXT_STAGES[STAGES.index(stage_of(self.source)) :]
        if stage not in available:
            raise ArgumentError(f"stage must be one of {', '.join(available)}; got {stage!r}")
        if stage not in STAGES:
            return str(self.generator.module) if stage == "llvm" else self.generator.assembly()
        if stage == "loops":
            return str(self.module)
        module = self.source.clone()
        for each, scheduled in self._passes(module):
            if not scheduled and stage_of(module) == stage:
                break
            self._apply(each, module)
        return str(module)

    def loop_nest(self) -> str:
        """An outline of the scheduled loops."""
        return outline(function_of(self.module))

    def binary(self, symbols: Mapping[str, str] | None = None) -> Binary:
        """The machine code. `symbols` renames its entry points."""
        return self._whole_generator().binary(symbols)

    def compile(self) -> KernelT:
        """A callable kernel. Its cache key is the scheduled IR, which covers edits and users' passes."""
        if not (self.target.runs_here or self.target.is_gpu):
            raise ArgumentError(
                f"this machine cannot run {self.target.name} code; export it, or use target='cpu'"
            )
        kind = CudaKernel if self.target.is_gpu else Kernel
        key = " ".join([self.target.name, *(str(each.module) for each in self._carried.values())])
        key += f"{self._chooser} {[*self._carried]}" if len(self._carried) > 1 else ""
        return self.wrap(load_kernel(key, self.binary, kind))

    def report(self, path: str | os.PathLike[str] | None = None) -> str | Path:
        """One HTML page that steps through the passes. Writes it and gives the path, or gives the text."""
        if path is None:
            return report.page(self)
        return write_files({Path(path): report.page(self).encode()})[0]

    def _repr_html_(self) -> str:
        return report.framed(report.page(self))

    def __repr__(self) -> str:
        return f"<Lowered for {self.target.name}, {len(self.schedule.passes)} passes>"

    def export(self, path: str | os.PathLike[str], name: str | None = None) -> list[Path]:
        """Write `path`.o and `path`.h for a C program. C names start with `name`, by default the file's.

        A path that ends in .so, .dylib or .dll gets a shared library in place of the object file.
        """
        path = Path(path)
        stem = path.stem if path.suffix in (".o", ".h", *LIBRARY_SUFFIXES) else path.name
        suffix = path.suffix if path.suffix in LIBRARY_SUFFIXES else ".o"
        files = export(self._whole_generator(), stem if name is None else name, suffix)
        return write_files({path.parent / (stem + suffix): data for suffix, data in files.items()})


def parse(
    text: str | bytes,
    *,
    schedule: Schedule | None = None,
    target: str = "cpu",
    variant: str | None = None,
    name: str = "<text>",
) -> Lowered[Kernel]:
    """Resume from the text of any xDSL stage. `loops` text gets no default schedule: it has had one.

    `variant` fixes which default schedule it gets. Otherwise a kernel from `roi` text chooses by each call's
    sizes, and other text is "dense". Errors call the text `name`.
    """
    text_source = Source(text, name)
    lowered: Lowered[Kernel] = Lowered(
        text_source.parse(),
        schedule,
        target,
        "dense" if variant is None else variant,
        text=text_source,
        all_variants=variant is None,
    )
    lowered.generator  # noqa: B018  (so that bad text fails here, not at some later call)
    return lowered
