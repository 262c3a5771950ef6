"""Schedules that were stored with version 0.1.0, and name nests that this version no longer makes.

There a box gradient had a gather for each coordinate, and a cast, slice or transpose beside a sampling op had
a nest. Each nest that can still take all of its steps keeps them, and the others get the default schedule.
"""

import re
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import TypeGuard

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.errors import ScheduleError
from roicomp.gpu.passes.gpu_map import GpuMap
from roicomp.gpu.passes.stage_plan import StagePlan
from roicomp.ir.analysis import loops_in, nests_of
from roicomp.ir.program import function_of
from roicomp.ir.roles import axis_of
from roicomp.ir.text.parsing import make_context
from roicomp.passes.base import NestPass
from roicomp.passes.loops.interchange import Interchange
from roicomp.passes.memory.pack import Pack
from roicomp.passes.sampling.place_plan import PlacePlan
from roicomp.passes.sampling.sort import Sort
from roicomp.passes.threads.parallelize import Parallelize
from roicomp.schedules.schedule import is_ours
from roicomp_dialects.syntax import from_attribute

READ_IN_PLACE = {"cast", "slice", "unslice", "transpose", "reshape"}
HELPERS = {"boxes", "plan", "sort", "select", "sum", "stack", "copy", "clear", "round", "narrow"}
HELPERS |= {"winners", "spans", "masks"}
"""The labels of nests that are named for no op of the program."""
BOX_GRADIENT = re.compile(r"(\w*align|align_rotated|precise_pool|crop_and_resize)_slope")


def is_outdated(passes: Sequence[ModulePass], module: ModuleOp, ops: Set[str]) -> bool:
    """For a module on the taps stage, lowered from `ops`. A label that neither version has is an error."""
    steps = list(filter(_is_loop_step, passes))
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


def surviving_steps(passes: Sequence[ModulePass], module: ModuleOp) -> list[ModulePass]:
    """For a module on the loops stage. Steps build on each other, so a nest keeps all of its own or none."""
    lost: set[str | None] = set()
    while True:
        trial, kept, known = module.clone(), [], len(lost)
        for step in (step for each in passes for step in _for_each_nest(each, trial)):
            if not _is_loop_step(step):
                step.apply(make_context(), trial)
            elif step.on in lost or not _applies(step, trial):
                lost.add(step.on)
                continue
            kept.append(step)
        if len(lost) == known:
            return kept


def _is_loop_step(each: ModulePass) -> TypeGuard[NestPass]:
    return isinstance(each, NestPass) and is_ours(each)


def _applies(step: NestPass, trial: ModuleOp) -> bool:
    try:
        step.apply(make_context(), trial)
    except ScheduleError:
        return False
    return True


def _for_each_nest(each: ModulePass, module: ModuleOp) -> Sequence[ModulePass]:
    """A step that names no nest, as one step for each nest that it matches."""
    if not _is_loop_step(each) or each.on is not None:
        return [each]
    try:
        return [replace(each, on=nest.option("label")) for nest in each.select(nests_of(function_of(module)))]
    except ScheduleError:
        return []


def _stem(label: str | None) -> str:
    """Without the number that makes it unique."""
    return re.sub(r"_\d+$", "", label or "")


def _needs_gathers(steps: Sequence[NestPass], module: ModuleOp, labels: Set[str]) -> bool:
    """Whether the first step to be refused is one that a box gradient took while it was made of gathers."""
    slopes = {label for label in labels if BOX_GRADIENT.fullmatch(_stem(label))}
    suspects = [step for step in steps if slopes and step.on in (None, *slopes) and _is_for_gathers(step)]
    if not suspects:
        return False
    trial = module.clone()
    refused = next((step for step in steps if not _applies(step, trial)), None)
    nests = [nest for nest in nests_of(function_of(trial)) if nest.option("label") in slopes]
    axes = {axis_of(loop) for nest in nests for loop in loops_in(nest)}
    return refused is not None and refused in suspects and set(refused.needs()) <= axes


def _is_for_gathers(step: NestPass) -> bool:
    if isinstance(step, Interchange | Parallelize | GpuMap):
        return any(axis.partition("_")[0] == "c" for axis in step.needs())
    return isinstance(step, Sort | PlacePlan | StagePlan) or (
        isinstance(step, Pack) and step.buffers == "maps"
    )
