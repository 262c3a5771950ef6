"""From a schedule to the passes that run: the lowerings that each needs, and the default's own steps.

A first call waits for this file's imports, so what only GPUs and users' schedules need is imported later.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.backend.targets import Target, find_target
from roicomp.errors import IRError, ScheduleError
from roicomp.ir.analysis import loops_in, nests_of
from roicomp.ir.program import function_of, stage_of
from roicomp.ir.roles import axis_of, is_sampling
from roicomp.ir.text.parsing import make_context
from roicomp.lowering.to_loops import LowerToLoops
from roicomp.lowering.to_taps import LowerToTaps
from roicomp.passes.base import STAGES, lowerings_to
from roicomp.schedules.across_boxes import takes_handfuls
from roicomp.schedules.any_size import is_shared_gradient
from roicomp.schedules.boxes.lowering import scatters_a_maximum, taps_to_pad
from roicomp.schedules.defaults import default_schedule, tensor_schedule
from roicomp.schedules.images import only_interpolates
from roicomp.schedules.schedule import is_stock
from roicomp_dialects import simd
from roicomp_dialects.declarations.size_classes import VARIANTS
from roicomp_dialects.syntax import walk

LOGGER = logging.getLogger("roicomp")


class Planned(NamedTuple):
    step: ModulePass
    scheduled: bool = True
    """False for a lowering that the compiler added."""


@dataclass(frozen=True)
class Default(ModulePass):
    """The default schedule for the program as it stands. It leaves alone what earlier passes have settled.

    `target` and `variant` are for tools that know neither, such as `roicomp opt`.
    """

    name = "roi-default"

    target: str | None = None
    variant: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each, _ in Pipeline(op, find_target("cpu"), "dense").of([self]):
            each.apply(ctx, op)


def stage_for(each: ModulePass) -> str | None:
    """The stage that a pass works on. xDSL's own have none, and take the program as they find it."""
    if isinstance(each, LowerToTaps | LowerToLoops):
        return "roi" if isinstance(each, LowerToTaps) else "taps"
    return getattr(each, "stage", None if is_stock(each) or isinstance(each, Default) else "loops")


@dataclass
class Pipeline:
    """Its methods give passes for a module. Apply each before asking for the next."""

    module: ModuleOp
    target: Target
    variant: str

    def __post_init__(self) -> None:
        self._ops = {op.name.removeprefix("roi.") for op in walk(self.module)}

    def preparations(self) -> Iterator[Planned]:
        """What the target needs ahead of any schedule."""
        if self.target.is_gpu:
            from roicomp.gpu.passes.blank_bad_boxes import BlankBadBoxes, blanks_bad_boxes

            if stage_of(self.module) == "roi":
                yield Planned(BlankBadBoxes(), scheduled=False)
            elif not blanks_bad_boxes(self.module):
                raise IRError(
                    "this text was lowered for a CPU, whose checks a GPU cannot raise. Parse its roi text"
                )

    def of(self, passes: Sequence[ModulePass]) -> Iterator[Planned]:
        for k, each in enumerate(passes):
            if stage_for(each) == "loops" and stage_of(self.module) != "loops":
                from roicomp.schedules.migration import is_outdated

                yield from self.lowerings("taps")
                if is_outdated(passes[k:], self.module, self._ops):
                    yield from self._migrated(passes[k:])
                    return
            if isinstance(each, Default):
                yield from self._aimed(each)._default(passes[k + 1 :])
                return
            if (stage := stage_for(each)) is not None:
                if stage not in STAGES or STAGES.index(stage) < STAGES.index(stage_of(self.module)):
                    raise ScheduleError(
                        f"{each.name} works on the {stage} stage, but the program is in"
                        f" {stage_of(self.module)}. Put it earlier"
                    )
                yield from self.lowerings(stage)
            yield Planned(each)

    def lowerings(self, stage: str) -> Iterator[Planned]:
        for lowering in lowerings_to(stage, self.module):
            wide = self.target.is_gpu and isinstance(lowering, LowerToLoops)
            yield Planned(LowerToLoops(wide=True) if wide else lowering, False)

    def _aimed(self, default: Default) -> "Pipeline":
        if default.variant not in (None, *VARIANTS):
            raise ScheduleError(f"{default.spec()}: variant must be one of {', '.join(VARIANTS)}")
        target = find_target(default.target) if default.target else self.target
        return Pipeline(self.module, target, default.variant or self.variant)

    def _default(self, following: Sequence[ModulePass]) -> Iterator[Planned]:
        """It has steps on two stages. Passes that follow it but need an earlier stage go in between."""
        module = self.module
        on_roi = list(takewhile(lambda each: stage_for(each) == "roi", following))
        on_taps = list(takewhile(lambda each: stage_for(each) == "taps", following[len(on_roi) :]))
        yield from self.of(on_roi)
        untouched = stage_of(module) != "loops"
        yield from self._default_to_loops(on_taps) if untouched else self.of(on_taps)
        function = function_of(module)
        settled = [] if untouched else list(filter(_is_settled, nests_of(function)))
        schedule = default_schedule
        if self.target.is_gpu:
            from roicomp.schedules.gpu import gpu_schedule as schedule
        steps = schedule(function, self.target, self.variant, settled)
        yield from map(Planned, steps if untouched else self._that_still_apply(steps))
        yield from self.of(following[len(on_roi) + len(on_taps) :])

    def _default_to_loops(self, last: Sequence[ModulePass]) -> Iterator[Planned]:
        """The default's steps on the taps stage, then the `last` ones, and then the lowering."""
        module = self.module
        yield from self.lowerings("taps")
        first = tensor_schedule(module, "sparse" if is_shared_gradient(module) else self.variant)
        if self.target.is_gpu:
            from roicomp.gpu.lowering.to_loops import LowerToGpuLoops
            from roicomp.schedules.gpu import gpu_tensor_schedule

            first, last = gpu_tensor_schedule(module), [*last, LowerToGpuLoops()]
        for each in first:
            yield from self.of([each])
        yield from self.of(last)
        if stage_of(module) == "taps":
            lowering = LowerToLoops(
                computed=takes_handfuls(module) or only_interpolates(module, self.target),
                direct=scatters_a_maximum(module),
                short=taps_to_pad(module, self.variant),
            )
            yield Planned(lowering, scheduled=lowering != LowerToLoops())

    def _migrated(self, passes: Sequence[ModulePass]) -> Iterator[Planned]:
        from roicomp.schedules.migration import surviving_steps

        LOGGER.warning(
            "the schedule names nests that this program had in roicomp 0.1.0, so nests that cannot take their"
            " steps get the default. Store `lowered.schedule` in its place, or run rc.tune again"
        )
        yield from self._default_to_loops(())
        kept = surviving_steps([each for each in passes if not isinstance(each, Default)], self.module)
        yield from self.of([*kept, Default()])

    def _that_still_apply(self, steps: Iterable[ModulePass]) -> Iterator[ModulePass]:
        """A recipe is for a plain nest, but earlier passes may have taken some of its steps, or others."""
        for each in steps:
            try:
                each.apply_to_clone(make_context(), self.module)
            except ScheduleError:
                continue
            yield each


def _is_settled(nest: simd.NestOp) -> bool:
    """Whether no recipe fits it: it is packed, vectorised or shared, or an axis has several loops."""
    axes = [axis for axis in map(axis_of, loops_in(nest)) if axis.role not in ("tap_row", "tap_column")]
    if is_sampling(nest) and len(set(axes)) < len(axes):
        return True
    return any(isinstance(op, simd.CopyOp | simd.AccessOp | simd.ParallelOp) for op in walk(nest))
