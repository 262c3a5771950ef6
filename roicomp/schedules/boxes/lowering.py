"""The options of `roi-to-loops` that the box recipes want. They are read off the taps stage."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from roicomp.ir.builder import known_int
from roicomp.ir.program import function_of
from roicomp.lowering.loops.plans import SHORT, can_store
from roicomp.passes.tensors.relayout import planar_maps
from roicomp.schedules.recipes import MOST_UNROLLED
from roicomp_dialects import taps
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS, VECTOR_CHANNELS
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import shape_of, walk

UNROLLED_TAPS = 6


def scatters_a_maximum(module: ModuleOp) -> bool:
    """Whether the gradient of a maximum is left to a scatter."""
    return any(isinstance(op, taps.ScatterOp) and op.option("combiner") != "sum" for op in walk(module))


def taps_to_pad(module: ModuleOp, variant: str) -> int:
    """The most taps of a bin along an axis that repay padding, so that loops unroll."""
    nests = function_of(module).body.ops
    waits = [
        _waits_on_loops(op, n.results[0]) for n in nests for op in walk(n) if isinstance(op, taps.ApplyOp)
    ]
    return UNROLLED_TAPS if 0 < len(waits) <= MOST_UNROLLED and all(waits) and variant != "sparse" else SHORT


def _waits_on_loops(op: taps.ApplyOp, result: SSAValue) -> bool:
    """Whether bins may have many taps, each of which costs less than its loop: a load of one cache line."""
    plan = op.plans[0].owner
    assert isinstance(plan, taps.PlanOp)
    if not (isinstance(op, taps.GatherOp) and can_store(plan) and len(op.results) == 1):
        return False
    samples, channels = known_int(plan.sample.counts[0]), shape_of(op.maps[0])[1] or 0
    many_taps = samples is None or samples * len(plan.sample.pixels) > SHORT
    whole_pixels = not planar_maps(op) and layout_of(result) == "channels_last"
    one_line = channels > FEW_CHANNELS and (channels <= VECTOR_CHANNELS or not whole_pixels)
    return many_taps and one_line and plan.unwindowed is None and plan.lines is None
