"""Recognising a schedule that was made for nests which version 0.1.0 lowered to, and this one does not.

There a box gradient had a gather for each coordinate, and a cast, slice or transpose beside a sampling op had
a nest. The steps for the nests around those were chosen to suit them, so the default replaces them all.
"""

import re
from collections.abc import Sequence, Set

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.errors import ScheduleError
from roicomp.gpu.gpu_map import GpuMap
from roicomp.gpu.stage_plan import StagePlan
from roicomp.ir.analysis import loops_in, nests_of
from roicomp.ir.program import function_of
from roicomp.ir.roles import axis_of
from roicomp.ir.text.parsing import make_context
from roicomp.passes.base import NestPass
from roicomp.passes.loops.interchange import Interchange
from roicomp.passes.memory.pack import Pack
from roicomp.passes.sampling.group import Sort
from roicomp.passes.sampling.place_plan import PlacePlan
from roicomp.passes.threads.parallelize import Parallelize
from roicomp.schedules.schedule import is_ours
from roicomp_dialects.syntax import from_attribute

READ_IN_PLACE = {"cast", "slice", "unslice", "transpose", "reshape"}
HELPERS = {"boxes", "plan", "sort", "select", "sum", "stack", "copy", "clear", "round", "narrow"}
HELPERS |= {"winners", "spans", "masks"}
"""The labels of nests that are named for no op of the program."""
BOX_GRADIENT = re.compile(r"(\w*align|align_rotated|precise_pool|crop_and_resize)_slope")


def is_loop_step(each: ModulePass) -> bool:
    return isinstance(each, NestPass) and is_ours(each)


def is_outdated(passes: Sequence[ModulePass], module: ModuleOp, ops: Set[str]) -> bool:
    """For a module on the taps stage, lowered from `ops`. A label that neither version has is an error."""
    steps = [each for each in passes if isinstance(each, NestPass) and is_ours(each)]
    labelled = [op for op in function_of(module).body.ops if "label" in op.attributes]
    labels = {from_attribute(op.attributes["label"]) for op in labelled}
    stems = set(map(_stem, labels))
    missing = [step for step in steps if step.on is not None and step.on not in labels]
    retired = {stem for stem in stems if stem.endswith("_slope")} | (ops & READ_IN_PLACE)
    retired |= {"copy"} if "reshape" in ops else set()
    if not any(_stem(step.on) in retired for step in missing) and not _needs_gathers(steps, module, labels):
        return False
    for step in missing:
        if _stem(step.on) not in stems | ops | HELPERS:
            step.refuse(f"no nest matches. None has the label {step.on}")
    return True


def _stem(label: str | None) -> str:
    """Without the number that makes it unique."""
    return re.sub(r"_\d+$", "", label or "")


def _needs_gathers(steps: Sequence[NestPass], module: ModuleOp, labels: Set[str]) -> bool:
    """Whether the first step to be refused is one that a box gradient took while it was made of gathers."""
    slopes = {label for label in labels if BOX_GRADIENT.fullmatch(_stem(label))}
    suspects = [step for step in steps if slopes and step.on in (None, *slopes) and _is_for_gathers(step)]
    trial = module.clone() if suspects else module
    for step in steps if suspects else ():
        try:
            step.apply(make_context(), trial)
        except ScheduleError:
            nests = [nest for nest in nests_of(function_of(trial)) if nest.option("label") in slopes]
            axes = {axis_of(loop) for nest in nests for loop in loops_in(nest)}
            return step in suspects and set(step.needs()) <= axes
    return False


def _is_for_gathers(step: NestPass) -> bool:
    if isinstance(step, Interchange | Parallelize | GpuMap):
        return any(axis.partition("_")[0] == "c" for axis in step.needs())
    return isinstance(step, Sort | PlacePlan | StagePlan) or (
        isinstance(step, Pack) and step.buffers == "maps"
    )
