"""Box recipes that work on one number at a time."""

from roicomp.schedules.boxes.channels_in_lanes import BINS_TILE
from roicomp.schedules.boxes.traits import channel_tile, in_bands, is_interleaved, tasks_over
from roicomp.schedules.recipes import SamplingNest, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

SEARCHED_COLUMNS = 8


def scalars(nest: SamplingNest) -> Schedule:
    """No vectors, where there is too little work on each pixel to repay moving it."""
    if nest.scatters:
        schedule, shared = (
            Schedule().group().interchange(*nest.order("n", "c", "r")),
            tasks_over(nest, "n", "c"),
        )
        schedule = schedule.own_rows("r") if in_bands(nest) else schedule
    else:
        schedule, shared = Schedule().interchange(*nest.order("c", "r")), ("c", "r")
    schedule = schedule.unroll("i", "j") if nest.stored and not nest.has_argmax else schedule
    # Only the search of a single channel's large bins has such a loop.
    return schedule.then(optional(Schedule().vectorize("wide_j", SEARCHED_COLUMNS))).parallelize(*shared)


def through_pixels(nest: SamplingNest) -> Schedule:
    """Scalars, with channels innermost. One channel's pixels may all fall in the same few sets of a cache."""
    schedule = Schedule().tile("c", channel_tile(nest, 2)).group()
    return schedule.interchange(*nest.order("n", "c_o", "r"), "i", "j", "c_i").parallelize("n", "c_o")


def to_argmax(nest: SamplingNest) -> Schedule:
    """Each channel adds to a pixel of its own. Several go innermost, so that adds to one pixel overlap."""
    is_wide = is_interleaved(nest) or nest.bins_channels_last or nest.variant == "crowded"
    width = min(nest.line if is_wide else FEW_CHANNELS, nest.channels)
    schedule = Schedule().tile("c", width).group().interchange("n", "c_o", "r", "p", "q", "c_i")
    if nest.channels > width:  # a box's bins then lie far from the next one's
        staged = (
            Schedule().pack("bins", at="r") if nest.rows * nest.columns * width <= BINS_TILE else Schedule()
        )
        schedule = schedule.then(optional(staged.prefetch("r").expand_copies(nest.lanes)))
    schedule = schedule.unroll("c_i")
    return schedule.parallelize("n", "c_o")


def one_channel(nest: SamplingNest) -> Schedule:
    """A fused reader wants a single channel."""
    return Schedule().parallelize(nest.outer[0])
