"""The driver: takes a module from any stage, through a schedule, to a kernel.

A first call waits for this file's imports, so what only GPUs, exports and readers need is imported later.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from roicomp.backend.codegen import CodeGenerator
from roicomp.backend.targets import Target, find_target
from roicomp.compiler.files import dump, write_files
from roicomp.errors import ArgumentError, ArgumentTypeError, ScheduleError
from roicomp.ir.program import function_of, stage_of
from roicomp.ir.text.locations import apply_with_notes
from roicomp.ir.text.outline import outline
from roicomp.ir.text.parsing import Source, make_context, verify
from roicomp.ir.text.printing import to_text
from roicomp.passes.base import STAGES
from roicomp.passes.finishing.finish import finish
from roicomp.runtime.abi import Binary
from roicomp.runtime.cache import load_kernel
from roicomp.runtime.kernel import Kernel
from roicomp.runtime.locking import building_a_kernel
from roicomp.schedules.pipeline import Default, Pipeline, Planned
from roicomp.schedules.schedule import Schedule, is_ours
from roicomp_dialects.declarations.size_classes import VARIANTS

if TYPE_CHECKING:
    from roicomp.compiler.steps import Step

TEXT_STAGES = (*STAGES, "mlir", "llvm", "asm")

LOGGER = logging.getLogger("roicomp")

KernelT = TypeVar("KernelT")


class _Applied(NamedTuple):
    step: ModulePass
    scheduled: bool
    stage: str
    """That of the program afterwards."""
    seconds: float


class Lowered(Generic[KernelT]):
    """A program on its way to machine code.

    `wrap` adapts the kernel that `compile` returns. `text` is what the module was parsed from, if anything.
    With `all_variants` it shows `variant`, and its machine code holds every variant that a call could need.
    """

    @building_a_kernel()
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
        self._requested, self.text = schedule, text
        self._applied: list[_Applied] = []
        with self._blamed():
            verify(module, "the program")
            self._chooser, self.variants = module, [variant]
            if all_variants and schedule is None and stage_of(module) == "roi" and not self.target.is_gpu:
                from roicomp.compiler.variants import chooser

                self._chooser, self.variants = chooser(module)
                self.variant = variant if variant in self.variants else self.variants[0]
        # An error in a user's pass must not be blamed on the IR text.
        with self._blamed() if all(map(is_ours, schedule or ())) else nullcontext():
            self.module, context = module.clone(), make_context()
            for each, scheduled in self._passes():
                start = time.perf_counter()
                each.apply(context, self.module)
                seconds = time.perf_counter() - start
                if not is_ours(each):
                    verify(self.module, f"after {each.name}, the program")
                self._applied.append(_Applied(each, scheduled, stage_of(self.module), seconds))
        self.schedule = Schedule(tuple(each.step for each in self._applied if each.scheduled))
        if folder := os.environ.get("ROICOMP_DUMP_DIR"):
            dump(self, Path(folder))

    def _blamed(self) -> AbstractContextManager[None]:
        innocent = () if self._requested is None else (ScheduleError,)
        return self.text.blamed(*innocent) if self.text else nullcontext()

    def _passes(self) -> Iterator[Planned]:
        """Each pass, once the one before has been applied."""
        stage, pipeline = stage_of(self.module), Pipeline(self.module, self.target, self.variant)
        yield from pipeline.preparations()
        if self._requested is not None:
            yield from pipeline.of(self._requested.passes)
        elif stage != "loops":
            yield from pipeline.of([Default()])
        yield from pipeline.lowerings("loops")

    @building_a_kernel()
    def _replayed(self, passes: Iterable[_Applied]) -> ModuleOp:
        """Finding names and locations takes longer than the passes do, so they run again for a reader."""
        module = self.source.clone()
        for each in passes:
            apply_with_notes(each.step, make_context(), module)
        return module

    @cached_property
    def annotated(self) -> ModuleOp:
        """`module`, with names and locations."""
        return self._replayed(self._applied)

    @cached_property
    def steps(self) -> list["Step"]:
        """Each pass and lowering, with the IR that it left."""
        from roicomp.compiler.steps import Step

        module, steps = self.source.clone(), []
        text = to_text(module)
        for each in self._applied:
            apply_with_notes(each.step, make_context(), module)
            steps.append(Step.after(str(each.step.spec()), module, text, each.seconds))
            text = steps[-1].ir
        return steps

    @cached_property
    def generator(self) -> CodeGenerator:
        return self.generate()

    @building_a_kernel()
    def generate(self, target: Target | None = None, last: bool = False) -> CodeGenerator:
        kind = CodeGenerator
        if self.target.is_gpu:
            from roicomp.gpu.ptx import CudaGenerator as kind
        with self._blamed():
            return kind(self.finished(last), target or self.target)

    def finished(self, last: bool = False) -> FuncOp:
        """What the back end gets: the scheduled loops, with their rare paths filled in.

        If this is the `last` use of the program, that is done to `module` itself, which saves a copy.
        """
        module = self.module if last else self.module.clone()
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

    def _whole_generator(self, target: Target) -> CodeGenerator:
        if len(self._carried) == 1:
            return self.generator if target == self.target else self.generate(target)
        from roicomp.backend.variants import VariantsGenerator

        functions = {VARIANTS.index(name): each.finished() for name, each in self._carried.items()}
        choose = Lowered(self._chooser, Schedule(), self.target.name).finished()
        return VariantsGenerator(functions, choose, target)

    def as_text(self, stage: str = "loops", *, nest: str | None = None, locations: bool = False) -> str:
        """The program at the end of a stage: "roi", "taps", "loops" (after the schedule), "llvm" or "asm".

        "mlir" is the scheduled kernel in upstream MLIR's dialects alone.
        `nest` shows only the nest with that label, and what it uses. With `locations`, each op says which
        line of Python it came from.
        """
        available = TEXT_STAGES[STAGES.index(stage_of(self.source)) :]
        if stage not in available:
            raise ArgumentError(f"stage must be one of {', '.join(available)}; got {stage!r}")
        if stage == "mlir":
            if self.target.is_gpu or nest is not None:
                raise ArgumentError("the mlir text is of a whole kernel for a CPU")
            from roicomp.upstream import ToUpstream  # no compile needs it, or its dialects

            module = self.annotated.clone()
            apply_with_notes(ToUpstream(), make_context(), module)
            return to_text(module, locations=locations)
        if stage not in STAGES:
            if nest is not None or locations:
                raise ArgumentError(f"nest= and locations= are for {', '.join(STAGES)}, not for {stage}")
            return str(self.generator.module) if stage == "llvm" else self.generator.assembly()
        if stage == "loops":
            return to_text(self.annotated, nest, locations)
        # Text of the roi stage serves any target, so it has none of a GPU's preparations.
        passes = [each for each in self._applied if each.scheduled or stage != "roi"]
        earlier = [each for each in passes if STAGES.index(each.stage) <= STAGES.index(stage)]
        return to_text(self._replayed(earlier), nest, locations)

    def pseudocode(self, nest: str | None = None) -> str:
        """The scheduled nests, or the one with this label, with infix arithmetic and named values."""
        from roicomp.ir.text.pseudocode import pseudocode

        return "\n".join(map(str, pseudocode(self.annotated, nest)))

    def loop_nest(self, nest: str | None = None) -> str:
        """An outline of the scheduled loops, or of the nest with this label."""
        return outline(function_of(self.module), nest)

    def binary(self, symbols: Mapping[str, str] | None = None) -> Binary:
        """The machine code. With `symbols`, new names for its entry points, it is for a library."""
        return self._whole_generator(self.target.exported if symbols else self.target).binary(symbols)

    def compile(self) -> KernelT:
        """A callable kernel."""
        return self.wrap(self.load(partial(LOGGER.info, "compiled %r in %.2f s, as asked", self)))

    def load(self, announce: Callable[[float], None]) -> Kernel:
        """Its cache key is the scheduled IR, which covers edits and users' passes."""
        if not (self.target.runs_here or self.target.is_gpu):
            raise ArgumentError(
                f"this machine cannot run {self.target.name} code; export it, or use target='cpu'"
            )
        kind = Kernel
        if self.target.is_gpu:
            from roicomp.gpu.launch import CudaKernel as kind
        passes = sum(step.seconds for each in self._carried.values() for step in each._applied)
        key = " ".join([self.target.name, *(str(each.module) for each in self._carried.values())])
        key += f"{self._chooser} {[*self._carried]}" if len(self._carried) > 1 else ""
        return load_kernel(key, self.binary, kind, lambda seconds: announce(passes + seconds))

    def report(self, path: str | os.PathLike[str] | None = None) -> str | Path:
        """One HTML page that steps through the passes. Writes it and gives the path, or gives the text."""
        from roicomp.compiler.report import page

        return page(self) if path is None else write_files({Path(path): page(self).encode()})[0]

    def _repr_html_(self) -> str:
        from roicomp.compiler.report import framed, page

        return framed(page(self))

    def __repr__(self) -> str:
        return f"<Lowered for {self.target.name}, {len(self.schedule.passes)} passes>"

    def export(self, path: str | os.PathLike[str], name: str | None = None) -> list[Path]:
        """Write `path`.o and `path`.h for a C program. C names start with `name`, by default the file's.

        A path that ends in .so, .dylib or .dll gets a shared library in place of the object file.
        """
        from roicomp.backend.export import LIBRARY_SUFFIXES, export

        path = Path(path)
        stem = path.stem if path.suffix in (".o", ".h", *LIBRARY_SUFFIXES) else path.name
        suffix = path.suffix if path.suffix in LIBRARY_SUFFIXES else ".o"
        files = export(self._whole_generator(self.target.exported), stem if name is None else name, suffix)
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
