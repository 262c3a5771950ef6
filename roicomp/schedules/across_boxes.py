"""The CPU recipe for boxes that take a handful of samples, where planning one costs more than pooling it."""

import math

from xdsl.dialects.builtin import ModuleOp

from roicomp.ir.builder import known_int
from roicomp.ir.roles import kind_of, role_of
from roicomp.schedules.recipes import SamplingNest, Table
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd, taps
from roicomp_dialects.declarations.size_classes import is_handful
from roicomp_dialects.syntax import shape_of, walk

BOXES_IN_TASK = 256


def across_boxes(nest: SamplingNest) -> Schedule:
    """Each lane takes a box, and gathers its taps."""
    schedule = Schedule().tile("r", BOXES_IN_TASK)
    if nest.keeps_bins and nest.channels > 1 and not nest.position_sensitive:
        # Innermost, the channels share the work of finding each tap.
        schedule = schedule.interchange(*nest.order("r_o", "r_i"), "c").unroll("c")
    schedule = schedule if nest.adaptive else schedule.unroll("i", "j")
    return schedule.vectorize("r_i", nest.lanes).parallelize("r_o")


def takes_handfuls(module: ModuleOp) -> bool:
    """On the taps stage: whether every plan is better computed where it is used."""
    users = [op for op in walk(module) if isinstance(op, taps.ApplyOp)]
    return bool(users) and all(map(_gathers_handful, users))


def _gathers_handful(op: taps.ApplyOp) -> bool:
    plans = [plan.owner for plan in op.plans if isinstance(plan.owner, taps.PlanOp)]
    if not (isinstance(op, taps.GatherOp) and len(op.maps) == len(op.results) == 1 and len(plans) == 2):
        return False
    channels, bins = shape_of(op.maps[0])[1], math.prod(known_int(plan.bins[0]) or 0 for plan in plans)
    if not (channels and bins) or plans[0].unwindowed is not None or plans[0].lines is not None:
        return False
    samples = math.prod(known_int(plan.sample.counts[0]) or 0 for plan in plans)
    by_bin = op.option("channels") == "bin"
    # With one channel on one line of bins, that line's taps would each be planned for a single use.
    if by_bin and channels == bins and any(known_int(plan.bins[0]) == 1 for plan in plans):
        return True
    return is_handful(channels // bins if by_bin else channels, bins, samples, by_bin)


def _suits_boxes_in_lanes(nest: SamplingNest) -> bool:
    facts, boxes = nest.facts, nest.loops[0]
    if nest.scatters or nest.has_argmax or facts.plan != "computed" or not facts.windowed:
        return False
    one_level = all(len(op.batches) == 1 for op in walk(nest.op) if isinstance(op, simd.ImageOp))
    return (
        (role_of(boxes), kind_of(boxes)) == ("box", "parallel")
        and one_level
        and is_handful(
            nest.channels, nest.rows * nest.columns, math.prod(facts.samples), facts.channels == "bin"
        )
    )


RECIPES: Table[SamplingNest] = ((_suits_boxes_in_lanes, across_boxes),)
