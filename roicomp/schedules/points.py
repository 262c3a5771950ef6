"""CPU recipes for gathers and scatters at points: a row for each image, with any number of bins."""

from roicomp.ir.analysis import index_of
from roicomp.ir.roles import BIN_AXES, axis_of, kind_of
from roicomp.passes.merge import merges_freely
from roicomp.passes.vectorize import power_of_two_above
from roicomp.schedules.boxes import scalars
from roicomp.schedules.recipes import Nest, SamplingNest, Table, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

RUN = 128
"""Points. Their taps are worked out together, into a table that stays in the first-level cache."""
PLANES = 8
"""The channels of a planar map that are read side by side."""
ROWS_AHEAD = 3
PACKED_LINES, IN_PLACE_LINES = 1, 4


def in_runs(nest: Nest) -> tuple[Schedule, list[str]]:
    """Cut the points into runs `q_i`, across the ends of rows if that is free. Gives the loops over runs."""
    rows, columns = nest.loop("bin_row"), nest.loop("bin_column")
    assert rows and columns
    if merges_freely(nest.op, rows, columns):
        return Schedule().merge("p", "q").tile("q", RUN), ["q_o"]
    return Schedule().tile("q", RUN), ["p", "q_o"]


def across_points(nest: SamplingNest) -> Schedule:
    """Points in lanes. A few channels at a time share each vector's taps."""
    schedule, runs = in_runs(nest)
    fetch = Schedule().coalesce().prefetch("q_o", apart=True).prefetch("q_o", rows=ROWS_AHEAD)
    if nest.channels <= FEW_CHANNELS:
        outer = ["r", *runs]
        schedule = schedule.interchange(*outer, "q_i", "c").precompute("q_i").unroll("c")
        if _has_own_image(nest) and len(runs) == 1 and not nest.sparse:
            fetch = fetch.prefetch("r", "q_o", image=True)
    else:
        outer = ["r", "c_o", *runs]
        schedule = schedule.tile("c", PLANES).interchange(*outer, "q_i", "c_i").precompute("q_i")
    schedule = schedule.vectorize("q_i_taps", nest.lanes).vectorize("q_i", nest.lanes)
    return schedule.then(optional(fetch)).parallelize(*outer)


def packed_planes(nest: SamplingNest) -> Schedule:
    """Copy a block of an image's channels to [H, W, block], then visit its points with channels in lanes."""
    schedule, runs = in_runs(nest)
    width = min(PACKED_LINES * nest.line, power_of_two_above(nest.channels))
    schedule = schedule.tile("c", width).interchange("r", "c_o", *runs, "q_i", "c_i").pack("maps", at="c_o")
    return schedule.then(_channels_in_lanes(nest, width, "q_o")).parallelize("r", "c_o")


def across_channels(nest: SamplingNest) -> Schedule:
    """Channels in lanes, straight from channels-last maps."""
    schedule, runs = in_runs(nest)
    width = min(IN_PLACE_LINES * nest.line, power_of_two_above(nest.channels))
    outer = ["r", "c_o", *runs] if nest.scatters else ["r", *runs, "c_o"]
    schedule = schedule.tile("c", width).interchange(*outer, "q_i", "c_i")
    schedule = schedule.then(_channels_in_lanes(nest, width, outer[-1]))
    return schedule.parallelize(*(outer[:2] if nest.scatters else outer[:-1]))


def plane_by_plane(nest: SamplingNest) -> Schedule:
    """A scatter whose taps are worked out in vectors, and added as scalars."""
    schedule, runs = in_runs(nest)
    schedule = schedule.tile("c", FEW_CHANNELS).interchange("r", "c_o", *runs, "q_i", "c_i")
    return schedule.precompute("q_i").vectorize("q_i_taps", nest.lanes).parallelize("r", "c_o")


def fused_points(nest: SamplingNest) -> Schedule:
    """A fused reader has taken an axis away, or reduces over one."""
    along = nest.loop("bin_column") or nest.loop("bin_row")
    schedule = Schedule()
    if along and kind_of(along) != "ordered":
        schedule = schedule.vectorize(axis_of(along), nest.lanes).then(optional(Schedule().coalesce()))
    return schedule if along is nest.loops[0] else schedule.parallelize(nest.outer[0])


def _channels_in_lanes(nest: SamplingNest, width: int, at: str) -> Schedule:
    schedule = optional(Schedule().pack("bins", at=at)).precompute("q_i").vectorize("q_i_taps", nest.lanes)
    return schedule.vectorize("c_i", width).then(optional(Schedule().expand_copies(nest.lanes)))


def _at_points(nest: SamplingNest) -> bool:
    return not nest.facts.windowed


def _has_own_image(nest: SamplingNest) -> bool:
    """Whether row r samples image r, as opposed to being a box with a batch index."""
    image, rows = nest.features.ssa.owner, nest.loop("box")
    return isinstance(image, simd.ImageOp) and rows is not None and image.index is index_of(rows)


def _is_plain(nest: SamplingNest) -> bool:
    """Whether the nest runs over just the elements of the op's own result."""
    return {axis.role for axis in nest.outer} == {axis.role for axis in BIN_AXES}


RECIPES: Table[SamplingNest] = (
    (lambda n: _at_points(n) and not _is_plain(n), fused_points),
    (lambda n: _at_points(n) and not _has_own_image(n) and n.scatters, scalars),
    (lambda n: _at_points(n) and not _has_own_image(n), across_points),
    (lambda n: _at_points(n) and n.scatters and n.channels == 1, plane_by_plane),
    (lambda n: _at_points(n) and not n.scatters and n.channels <= FEW_CHANNELS, across_points),
    (lambda n: _at_points(n) and n.maps_channels_last, across_channels),
    (lambda n: _at_points(n) and n.sparse and n.scatters, plane_by_plane),
    (lambda n: _at_points(n) and n.sparse, across_points),
    (_at_points, packed_planes),
)
