"""Box recipes whose vectors run along a line of bins, for few channels or few boxes."""

from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules.boxes.traits import computes_every_bin
from roicomp.schedules.recipes import SamplingNest, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

CHANNELS_AT_ONCE = 8
ROWS_AHEAD = 8
ROWS_AT_ONCE = 16


def along_rows(nest: SamplingNest) -> Schedule:
    """Blend source rows along x, then pick columns with bins in lanes. Nothing is transposed."""
    schedule, columns = Schedule().tile("p", ROWS_AT_ONCE), "q"
    # With many channels, a few go innermost, where they share the work of finding each tap.
    blocked = nest.keeps_bins and nest.channels > FEW_CHANNELS
    channel, inner = ("c_o", ["p_i", "c_i"]) if blocked else ("c", ["p_i"])
    if nest.keeps_bins:
        schedule, columns = schedule.tile("q", nest.lanes), "q_i"
        schedule = schedule.tile("c", CHANNELS_AT_ONCE) if blocked else schedule
        schedule = schedule.interchange("r", channel, "p_o", "q_o", "q_i", *inner)
    widest = _widest_window(nest)
    if widest and nest.keeps_bins and not blocked:
        # A photograph's boxes are often that wide. Unrolled, and a row at a time, scalars win sooner still.
        schedule = schedule.place_plan("r").separate("p_o", widest // 2)
        schedule = schedule.interchange("wide_p_i", "wide_q_o", "wide_q_i").unroll(
            "wide_i", "wide_j", at="p_o"
        )
    else:
        schedule = schedule.place_plan("r").separate("p_o", widest)
    schedule = schedule.interchange("x", "row_c_i") if blocked else schedule
    schedule = schedule.unroll("i", at="p_o").unroll("j", at="p_o").vectorize("x", nest.lanes)
    schedule = schedule.vectorize(columns, nest.lanes) if nest.columns > 3 else schedule
    fetch = (
        Schedule().prefetch(channel) if blocked else Schedule().prefetch("p_o").prefetch("c", rows=ROWS_AHEAD)
    )
    return schedule.then(optional(fetch)).parallelize("r")


def along_bins(nest: SamplingNest) -> Schedule:
    """Each lane gathers a bin's taps, so a line of bins works out its geometry at once."""
    across = nest.columns >= min(nest.rows, nest.lanes // 2)
    axis, other, length = ("q", "p", nest.columns) if across else ("p", "q", nest.rows)
    schedule, lanes = Schedule(), min(power_of_two_above(length), nest.lanes)
    if computes_every_bin(nest):  # the channels share each bin's geometry
        few_samples = ["i", "j"] if set(nest.facts.samples) <= {1, 2} else []
        schedule = schedule.interchange("r", other, axis, "c").unroll(*few_samples, "c")
        return schedule.vectorize(axis, lanes).then(optional(Schedule().coalesce())).parallelize("r")
    if nest.keeps_bins:
        schedule = schedule.tile(axis, lanes).interchange("r", f"{axis}_o", f"{axis}_i", "c", other)
        axis = f"{axis}_i"
    schedule = schedule.unroll("i", "j") if nest.stored else schedule
    return schedule.vectorize(axis, lanes).parallelize("r")


def _widest_window(nest: SamplingNest) -> int | None:
    """With a fixed number of samples, the width past which scalars on just their taps are quicker."""
    taps = (nest.columns * nest.facts.samples[-1] + 1) * nest.facts.taps
    return None if nest.adaptive else max(2 * taps * nest.lanes // 3, 2 * nest.lanes)
