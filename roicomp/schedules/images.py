"""CPU recipes for the gathers whose result is a picture: crops, warps and pasted masks."""

from roicomp.passes.loops.partition import Partition
from roicomp.passes.sampling.separate_transposed import LONGEST_STEP
from roicomp.passes.vectors.wide_loads import pixels_in_word
from roicomp.schedules.recipes import SamplingNest, Table, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

ROWS, RUN, ROWS_AHEAD = 16, 256, 12
STRIP_VECTORS = 8
STREAM_MEGABYTES = 2
"""A larger result would push the frame out of the second-level cache, and the boxes share the frame."""


def transposed(nest: SamplingNest) -> Schedule:
    """Resize a few rows at a time, down and then across, and finish each row with its bins in lanes."""
    channels, strip = ["c"] if nest.loop("channel") else [], STRIP_VECTORS * nest.lanes
    widest = _widest(nest)
    schedule = Schedule().tile("p", ROWS).interchange("r", "p_o", "p_i", "q", *channels)
    schedule = (
        schedule.split_for_threads("p_o").place_plan("p_o_part").separate_transposed("p_o", widest, strip)
    )
    schedule = schedule.vectorize("x", strip).vectorize("lane", ROWS).expand_copies(nest.lanes)
    schedule = (schedule.unroll("c") if channels else schedule).vectorize("q", nest.lanes)
    if widest:
        schedule = schedule.unroll("wide_i", "wide_j", *[f"wide_{c}" for c in channels], at="wide_p_i")
        schedule = schedule.vectorize("wide_q", nest.lanes)
    tuning = Schedule().coalesce().stream(STREAM_MEGABYTES).prefetch("p_o")
    return schedule.then(optional(tuning)).parallelize("r", "p_o_part")


def _widest(nest: SamplingNest) -> int | None:
    """The pixels for each bin past which a filter of one or two taps does better to gather just those."""
    taps = nest.facts.samples[-1] * nest.facts.taps
    if taps not in (1, 2):
        return None
    in_one_load = pixels_in_word(nest.features) and nest.features.strides[2] != 1
    return taps if in_one_load else 2 * taps


def in_window(nest: SamplingNest) -> Schedule:
    """Fill what lies outside the window with wide stores. Inside it, blend rows and pick from those."""
    schedule = Schedule().interchange("r", "p", "q").place_plan("r").partition("p")
    schedule = schedule.tile("p", ROWS).interchange("q", "p_i").partition("q").separate("p_o")
    schedule = schedule.unroll("i", at="p_o").unroll("j", at="p_o")
    schedule = schedule.vectorize("x", nest.lanes).vectorize("q", nest.lanes)
    fill = Schedule().peel("q_out").vectorize("q_out", nest.target.vector_bits // 8)
    return schedule.then(optional(fill.stream(4 * STREAM_MEGABYTES))).parallelize("r")


def warped(nest: SamplingNest) -> Schedule:
    """Bins in lanes, in blocks whose pixels stay in the cache however the patch is turned."""
    channels = ["c"] if nest.loop("channel") else []
    schedule = Schedule().tile("p", ROWS).tile("q", RUN)
    schedule = schedule.interchange("r", "p_o", "q_o", "p_i", "q_i", *channels)
    off_image = Schedule().partition("q_i").unroll("c_out").vectorize("q_i_out", nest.lanes)
    schedule = schedule.then(optional(off_image))
    schedule = schedule.then(optional(Schedule().precompute("q_i").vectorize("q_i_taps", nest.lanes)))
    schedule = schedule.unroll("i", "j", *channels).vectorize("q_i", nest.lanes)
    tuning = Schedule().coalesce().stream(STREAM_MEGABYTES).prefetch("q_o", rows=ROWS_AHEAD).prefetch("p_i")
    return schedule.then(optional(tuning)).parallelize("r", "p_o")


def _warps(nest: SamplingNest) -> bool:
    plain = nest.keeps_bins and not nest.scatters and nest.channels <= FEW_CHANNELS
    return plain and not nest.facts.windowed and not nest.has_own_image


def _resizes(nest: SamplingNest) -> bool:
    return nest.facts.pictures and nest.stored and nest.keeps_bins and not nest.scatters


def _has_window(nest: SamplingNest) -> bool:
    return Partition("q").matches(nest.op)


RECIPES: Table[SamplingNest] = (
    (_warps, warped),
    (lambda nest: _resizes(nest) and _has_window(nest), in_window),
    (lambda nest: _resizes(nest) and (nest.features.shape[0] or 0) <= LONGEST_STEP, transposed),
)
