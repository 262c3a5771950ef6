"""CPU recipes for the separable gathers whose result is an image: crops, and pasted masks."""

from roicomp.passes.partition import Partition
from roicomp.passes.separate_transposed import LONGEST_STEP, STRIP
from roicomp.schedules.boxes import STREAM_MEGABYTES
from roicomp.schedules.recipes import SamplingNest, Table, optional
from roicomp.schedules.schedule import Schedule

ROWS = 16
WIDEST = 4
"""Pixels for each bin. Past this, a filter of fixed width skips so many that gathering is quicker."""


def transposed(nest: SamplingNest) -> Schedule:
    """Resize a few rows at a time, down and then across, and finish each row with its bins in lanes."""
    channels = ["c"] if nest.loop("channel") else []
    gathers = nest.facts.samples[-1] in (1, 2)
    schedule = Schedule().tile("p", ROWS).interchange("r", "p_o", "p_i", "q", *channels).place_plan("r")
    schedule = schedule.separate_transposed("p_o", WIDEST if gathers else None)
    schedule = schedule.vectorize("x", STRIP).vectorize("lane", ROWS).expand_copies(nest.lanes)
    schedule = (schedule.unroll("c") if channels else schedule).vectorize("q", nest.lanes)
    if gathers:
        schedule = schedule.unroll("wide_i", "wide_j", *[f"wide_{c}" for c in channels], at="wide_p_i")
        schedule = schedule.vectorize("wide_q", nest.lanes)
    schedule = schedule.then(optional(Schedule().coalesce().stream(STREAM_MEGABYTES)))
    return schedule.parallelize("r")


def in_window(nest: SamplingNest) -> Schedule:
    """Fill what lies outside the window with wide stores. Inside it, blend two rows and pick from those."""
    schedule = Schedule().place_plan("r").partition("p").partition("q").separate("p")
    schedule = schedule.unroll("i", at="p").unroll("j", at="p")
    schedule = schedule.vectorize("x", nest.lanes).vectorize("q", nest.lanes)
    return schedule.vectorize("q_out", nest.target.vector_bits // 8).parallelize("r")


def _resizes(nest: SamplingNest) -> bool:
    return nest.facts.pictures and nest.stored and nest.keeps_bins and not nest.scatters


def _has_window(nest: SamplingNest) -> bool:
    return Partition("q").matches(nest.op)


RECIPES: Table[SamplingNest] = (
    (lambda nest: _resizes(nest) and _has_window(nest), in_window),
    (lambda nest: _resizes(nest) and (nest.features.shape[0] or 0) <= LONGEST_STEP, transposed),
)
