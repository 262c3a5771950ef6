"""The driver: takes a module from any stage, through a schedule, to a kernel."""

import difflib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.backend.codegen import CodeGenerator
from roicomp.backend.targets import find_target
from roicomp.errors import ArgumentError, ArgumentTypeError, ScheduleError
from roicomp.lowering.outline import outline
from roicomp.lowering.program import function_of, stage_of
from roicomp.passes import Fuse
from roicomp.passes.base import STAGES, lowerings_to
from roicomp.passes.finish import finish
from roicomp.runtime.abi import Binary
from roicomp.runtime.cache import load_kernel
from roicomp.schedules.defaults import default_schedule
from roicomp.schedules.schedule import Schedule
from roicomp.text import make_context, parse_module, verify

TEXT_STAGES = (*STAGES, "llvm", "asm")


@dataclass(frozen=True)
class Step:
    """One pass or lowering, with the IR before and after it."""

    name: str
    stage: str
    before: str
    ir: str
    seconds: float

    @property
    def diff(self) -> str:
        lines = difflib.unified_diff(
            self.before.splitlines(), self.ir.splitlines(), "before", self.name, lineterm=""
        )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Step {self.name}: {self.stage}, {self.seconds * 1e3:.1f} ms>"


class Lowered:
    """A program on its way to machine code. `wrap` adapts the kernel that `compile` returns."""

    def __init__(
        self,
        module: ModuleOp,
        schedule: Schedule | None = None,
        target: str = "cpu",
        variant: str = "dense",
        wrap: Callable[[Any], Any] = lambda kernel: kernel,
    ):
        if not isinstance(schedule, Schedule | None):
            raise ArgumentTypeError(f"schedule must be an rc.Schedule or None, got {schedule!r}")
        verify(module, "the program")
        self.source, self.target, self.variant, self.wrap = module, find_target(target), variant, wrap
        self._requested = schedule
        applied: list[ModulePass] = []
        self.module = module.clone()
        for each, scheduled in self._passes(self.module):
            self._apply(each, self.module)
            applied += [each] * scheduled
        self.schedule = Schedule(tuple(applied))
        if folder := os.environ.get("ROICOMP_DUMP_DIR"):
            self._dump(Path(folder))

    def _passes(self, module: ModuleOp) -> Iterator[tuple[ModulePass, bool]]:
        """Each pass, once the one before has been applied, and whether it belongs to the schedule."""
        default = self._requested is None and stage_of(module) != "loops"
        for each in self._schedule_for(module) if default else self._requested or ():
            stage = getattr(each, "stage", "loops")
            if stage not in STAGES or STAGES.index(stage) < STAGES.index(stage_of(module)):
                raise ScheduleError(
                    f"{each.name} works on the {stage} stage, but the program is in {stage_of(module)}. Put it earlier"
                )
            yield from ((lowering, False) for lowering in lowerings_to(stage, module))
            yield each, True
            if default and isinstance(each, Fuse):
                yield from ((lowering, False) for lowering in lowerings_to("loops", module))
        yield from ((lowering, False) for lowering in lowerings_to("loops", module))

    def _schedule_for(self, module: ModuleOp) -> Iterator[ModulePass]:
        yield Fuse()
        yield from default_schedule(function_of(module), self.target, self.variant)

    def _apply(self, each: ModulePass, module: ModuleOp) -> None:
        each.apply(make_context(), module)
        if not type(each).__module__.startswith("roicomp."):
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
            steps.append(Step(str(each.spec()), stage_of(module), text, text := str(module), seconds))
        return steps

    @cached_property
    def generator(self) -> CodeGenerator:
        module = self.module.clone()
        finish(module)
        return CodeGenerator(function_of(module), self.target)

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

    def binary(self) -> Binary:
        return self.generator.binary()

    def compile(self) -> Any:
        """A callable kernel. It is cached by the scheduled IR, so edited text and users' passes are never stale."""
        if not self.target.runs_here:
            raise ArgumentError(
                f"this machine cannot run {self.target.name} code; export it, or use target='cpu'"
            )
        return self.wrap(load_kernel(f"{self.target.name} {self.module}", self.binary))

    def _dump(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        own = Path(tempfile.mkdtemp(prefix=time.strftime("%H%M%S-"), dir=folder))
        texts = [
            ("input", str(self.source)),
            *((step.name.partition("{")[0], step.ir) for step in self.steps),
        ]
        for k, (name, text) in enumerate(texts):
            (own / f"{k:02}-{''.join(c if c.isalnum() else '-' for c in name)}.mlir").write_text(
                text, "utf-8"
            )
        (own / "kernel.ll").write_text(self.as_text("llvm"), "utf-8")
        (own / "kernel.s").write_text(self.as_text("asm"), "utf-8")


def parse(text: str, *, schedule: Schedule | None = None, target: str = "cpu") -> Lowered:
    """Resume from the text of any xDSL stage. `roi` and `taps` text gets the default schedule, `loops` text none."""
    return Lowered(parse_module(text), schedule, target)
