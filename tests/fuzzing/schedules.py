"""Random schedules: random passes, and default schedules with passes dropped, added or changed."""

from dataclasses import replace
from types import SimpleNamespace

import roicomp as rc
from roicomp.backend.targets import find_target
from roicomp.ir.analysis import loops_in, nests_of
from roicomp.ir.program import function_of
from roicomp.ir.roles import axis_of
from roicomp.ir.text.parsing import make_context
from roicomp.lowering.to_loops import LowerToLoops
from roicomp.passes.base import lower_to
from roicomp.schedules.defaults import default_schedule
from roicomp.schedules.registry import SCHEDULING, find_pass
from tests.fuzzing.programs import pick

passes = SimpleNamespace(**{each.__name__: each for each in map(find_pass, SCHEDULING)})


def _axes(module):
    """Of each nest, by its label."""
    return {
        nest.option("label"): list(dict.fromkeys(map(axis_of, loops_in(nest))))
        for nest in nests_of(function_of(module))
    }


def _random_pass(rng, module, favourite):
    nests = _axes(module)
    on = favourite if favourite in nests and rng.random() < 0.8 else pick(rng, *nests)
    axes = nests[on] or ["r"]
    axis, other, outer = pick(rng, *axes), pick(rng, *axes), pick(rng, *axes[:3])
    return pick(
        rng,
        passes.Tile(axis, pick(rng, 1, 2, 3, 4, 7, 16, 64), on=on),
        passes.Tile(outer, pick(rng, 2, 5, 8, 16), on=on),
        passes.Interchange(tuple(rng.permutation(axes[: rng.integers(2, 7)]).tolist()), on=on),
        passes.Interchange((axis, other), on=on),
        pick(rng, passes.Sort, passes.Group)(pick(rng, None, 1, 20), on=on),
        passes.SortRows(pick(rng, 1, 4, 128), on=on),
        passes.Peel(axis, on=on),
        passes.Group(parts=3, on=on),
        passes.Join(tuple(axes[: rng.integers(1, 3)]), on=on),
        passes.PlacePlan(outer, on=on),
        passes.Pack("maps", outer, other, on=on),
        passes.Pack("bins", outer, other, on=on),
        passes.PackShared(pick(rng, 1, 4, 16), on=on),
        passes.Separate(axis, on=on),
        passes.Unroll((axis,), pick(rng, None, 2, 3), on=on),
        passes.Unroll(("i", "j"), at=pick(rng, None, axis), on=on),
        passes.Vectorize(axis, pick(rng, None, 1, 2, 4, 8, 16, 32), on=on),
        passes.Specialize(axis, 3, on=on),
        passes.SeparateTransposed(outer, on=on),
        passes.Precompute((axis,), pick(rng, "taps", "pixels", "dots"), on=on),
        passes.Partition(axis, on=on),
        passes.SplitForThreads(outer, on=on),
        passes.Prefetch(outer, other, on=on),
        passes.PrefetchImage(outer, other, on=on),
        passes.WriteBehind(outer, other, on=on),
        passes.ExpandCopies(pick(rng, 1, 2, 4, 8), on=on),
        passes.Stream(0, on=on),
        passes.CollapseLoops(axis, other, on=on),
        passes.OwnRows(outer, on=on),
        passes.Coalesce(pick(rng, False, True), on=on),
        passes.Unswitch(axis, on=on),
        passes.Parallelize(tuple(axes[: rng.integers(1, 4)]), on=on),
    )


def _varied(rng, each):
    for option, values in (("size", (1, 3, 4, 8, 13)), ("lanes", (1, 2, 4, 8, 16)), ("band", (1, 9, 50))):
        if hasattr(each, option) and rng.random() < 0.4:
            return replace(each, **{option: pick(rng, *values)})
    return replace(each, megabytes=0) if isinstance(each, passes.Stream) else each


def _default_passes(module, label, target, variant):
    """For one nest. The others stay plain, which saves time."""
    for each in default_schedule(function_of(module), find_target(target), variant):
        if each.on == label:
            each.apply(make_context(), module)
            yield each


def random_schedule(rng, source, target, variant):
    """A schedule that `source` accepts. A pass that refuses is left out; it may raise nothing else."""
    chosen = [passes.Fuse()] * (rng.random() < 0.9)
    module, context = source.clone(), make_context()
    for each in chosen:
        each.apply(context, module)
    lower_to("taps", context, module)
    chosen.append(LowerToLoops(direct=pick(rng, False, True), short=pick(rng, 4, 4, 6)))
    chosen[-1].apply(context, module)

    def attempt(each):
        nonlocal module
        copy = module.clone()  # a pass that refuses may have begun
        try:
            each.apply(context, copy)
        except rc.ScheduleError:
            return
        except Exception as error:
            error.add_note(repr(rc.Schedule((*chosen, each))))
            raise
        module = copy
        chosen.append(each)

    nests = _axes(module)
    favourite = pick(rng, *([label for label, axes in nests.items() if "i" in axes] or nests))
    if rng.random() < 0.5:
        for each in _default_passes(module.clone(), favourite, target, variant):
            if rng.random() < 0.3:
                attempt(_random_pass(rng, module, favourite))
            if rng.random() < 0.85:
                attempt(_varied(rng, each))
    else:
        for _ in range(rng.integers(6, 20)):
            attempt(_random_pass(rng, module, favourite))
    schedule = rc.Schedule(tuple(chosen))
    return schedule.default() if rng.random() < 0.15 else schedule
