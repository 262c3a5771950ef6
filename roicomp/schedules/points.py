"""CPU recipes for sampling at points: any number of bins, whose taps are worked out where they are used."""

from roicomp.ir.roles import BIN_ROLES, axis_of, kind_of
from roicomp.passes.loops.collapse_loops import collapses_freely
from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules.boxes.scalar import scalars
from roicomp.schedules.recipes import STREAM_MEGABYTES, Nest, SamplingNest, Table, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

RUN, DOTS_RUN = 128, 64
"""Points. Their taps are worked out together, into a table that stays in the first-level cache."""
PLANES = 8
"""The channels of a planar map that are read side by side."""
ROWS_AHEAD = 3
LONG_ROWS = range(32, 1025)
"""Bins. The table of a longer row would leave the first-level cache."""
IN_PLACE_LINES = 4


def across_points(nest: SamplingNest) -> Schedule:
    """Points in lanes. A few channels at a time share each vector's taps."""
    schedule, runs = _in_runs(nest)
    if nest.channels <= FEW_CHANNELS:
        outer = ["r", *runs]
        schedule = schedule.interchange(*outer, "q_i", "c")
        values = "pixels" if nest.facts.taps == 1 else "taps"
        schedule = schedule.then(_tabulated(nest, values=values)).unroll("c")
    else:
        outer = ["r", "c_o", *runs]
        schedule = schedule.tile("c", PLANES).interchange(*outer, "q_i", "c_i").then(_tabulated(nest))
    return schedule.then(_points_in_lanes(nest, runs)).parallelize(*outer)


def across_rows(nest: SamplingNest) -> Schedule:
    """A box whose many bins each have taps of their own is sampled like a grid, a row of bins at a time."""
    schedule = Schedule().interchange("r", "p", "q", "c").unroll("i", "j", "c")
    schedule = schedule.then(_tabulated(nest, "q")).vectorize("q", nest.lanes)
    tuning = Schedule().coalesce().stream(STREAM_MEGABYTES).prefetch("p").prefetch("p", rows=ROWS_AHEAD)
    return schedule.then(optional(tuning)).parallelize("r")


def packed_planes(nest: SamplingNest) -> Schedule:
    """Copy a block of an image's channels to [H, W, block], then visit its points with channels in lanes."""
    return _channels_in_lanes(nest, min(nest.line, power_of_two_above(nest.channels)), packed=True)


def across_channels(nest: SamplingNest) -> Schedule:
    """Channels in lanes, straight from channels-last maps."""
    return _channels_in_lanes(nest, min(IN_PLACE_LINES * nest.line, power_of_two_above(nest.channels)))


def plane_by_plane(nest: SamplingNest) -> Schedule:
    """A scatter of too few points to repay a copy. Their taps are added as scalars."""
    schedule, runs = _in_runs(nest)
    schedule = schedule.tile("c", FEW_CHANNELS).interchange("r", "c_o", *runs, "q_i", "c_i")
    return schedule.then(_tabulated(nest)).parallelize("r", "c_o")


def fused_points(nest: SamplingNest) -> Schedule:
    """A fused reader has taken an axis away, or reduces over one."""
    along = nest.loop("bin_column") or nest.loop("bin_row")
    schedule = Schedule()
    if along and kind_of(along) != "ordered":
        schedule = schedule.vectorize(axis_of(along), nest.lanes).then(optional(Schedule().coalesce()))
    return schedule if along is nest.loops[0] else schedule.parallelize(nest.outer[0])


def dots_across_points(nest: Nest) -> Schedule:
    """The points' own gradient, with points in lanes."""
    schedule, runs = _in_runs(nest)
    schedule = schedule.then(_tabulated(nest))
    schedule = schedule.unroll("c") if _few_channels(nest) else schedule
    return schedule.then(_points_in_lanes(nest, runs)).parallelize("r", *runs)


def dots_across_channels(nest: Nest) -> Schedule:
    """For a run of points: their taps, then the dots with channels in lanes, then the chain rule."""
    (schedule, runs), lanes = _in_runs(nest, DOTS_RUN), nest.lanes
    schedule = schedule.then(optional(Schedule().pack("bins", at="q_o", inner="c")))
    schedule = schedule.precompute("q_i", values="dots").then(_tabulated(nest, "q_i_dots"))
    schedule = schedule.vectorize("q_i", lanes)
    schedule = schedule.vectorize("c", min(power_of_two_above(nest.length("channel") or 1), lanes))
    return schedule.then(optional(Schedule().expand_copies(lanes))).parallelize("r", *runs)


def no_dots(nest: Nest) -> Schedule:
    """Where the weights have no slope, only the points are read, to see which are valid."""
    schedule, runs = _in_runs(nest)
    return schedule.vectorize("q_i", nest.target.vector_bits // 32).parallelize("r", *runs)


def _at_points(nest: SamplingNest) -> bool:
    return not nest.facts.windowed


def _has_long_rows(nest: SamplingNest) -> bool:
    """Whether it gathers rows of a few vectors or more, whose bins each work out a sample or two a side."""
    plain = nest.is_whole and nest.facts.channels == "shared" and not (nest.scatters or nest.has_argmax)
    computed = nest.facts.plan == "computed" and set(nest.facts.samples) <= {1, 2}
    return plain and computed and nest.facts.windowed and nest.columns in LONG_ROWS


def _few_channels(nest: Nest) -> bool:
    return (nest.length("channel") or 0) <= FEW_CHANNELS


def _dots_at_points(nest: Nest) -> bool:
    """Whether each bin has one sample, and a gradient of its own."""
    bins = [nest.loop(role) for role in BIN_ROLES]
    plain = all(loop and kind_of(loop) == "parallel" for loop in bins) and not nest.loop("group")
    one_sample = nest.length("tap_row") == nest.length("tap_column") == 1
    return plain and one_sample and (not nest.taps or nest.has_own_image)


RECIPES: Table[SamplingNest] = (
    (lambda n: _has_long_rows(n) and _few_channels(n), across_rows),
    (lambda n: _at_points(n) and not n.is_whole, fused_points),
    (lambda n: _at_points(n) and not n.has_own_image and n.scatters, scalars),
    (
        lambda n: _at_points(n) and not n.scatters and (_few_channels(n) or not n.has_own_image),
        across_points,
    ),
    (lambda n: _at_points(n) and n.maps_channels_last and not _few_channels(n), across_channels),
    (lambda n: _at_points(n) and n.sparse and n.scatters, plane_by_plane),
    (lambda n: _at_points(n) and n.sparse, across_points),
    (_at_points, packed_planes),
)

DOTS_RECIPES: Table[Nest] = (
    (lambda n: _dots_at_points(n) and not n.taps, no_dots),
    (
        lambda n: _dots_at_points(n) and n.features.strides[0] == 1 and not _few_channels(n),
        dots_across_channels,
    ),
    (_dots_at_points, dots_across_points),
)


def _in_runs(nest: Nest, length: int = RUN) -> tuple[Schedule, list[str]]:
    """Cut the points into runs `q_i`, across the ends of rows if that is free. Gives the loops over runs."""
    rows, columns = nest.loop("bin_row"), nest.loop("bin_column")
    assert rows and columns
    if collapses_freely(nest.op, rows, columns):
        return Schedule().collapse_loops("p", "q").tile("q", length), ["q_o"]
    return Schedule().tile("q", length), ["p", "q_o"]


def _tabulated(nest: Nest, run: str = "q_i", values: str = "taps") -> Schedule:
    """Work out a run's taps in vectors, ahead of their use. A geometry may give all bins the same ones."""
    return optional(Schedule().precompute(run, values=values).vectorize(f"{run}_{values}", nest.lanes))


def _points_in_lanes(nest: Nest, runs: list[str]) -> Schedule:
    """Waiting for memory would take most of the time. A warp goes on to the rows below its present ones, and
    scattered points could be anywhere in the next image."""
    fetch = Schedule().coalesce().prefetch("q_o", apart=True)
    if not nest.sparse:
        fetch = fetch.prefetch("q_o", rows=ROWS_AHEAD)
        if _few_channels(nest) and nest.has_own_image and runs == ["q_o"]:
            fetch = fetch.prefetch_image("r", "q_o")
    return Schedule().vectorize("q_i", nest.lanes).then(optional(fetch))


def _channels_in_lanes(nest: SamplingNest, width: int, packed: bool = False) -> Schedule:
    """Threads share blocks of channels where each has a tile or a gradient, and otherwise runs of points."""
    schedule, runs = _in_runs(nest)
    shared = ["r", "c_o"] if packed or nest.scatters else ["r", *runs]
    outer = list(dict.fromkeys([*shared, *runs, "c_o"]))
    schedule = schedule.tile("c", width).interchange(*outer, "q_i", "c_i")
    schedule = schedule.then(optional(Schedule().pack("bins", at=outer[-1]))) if width > 1 else schedule
    if nest.scatters:
        shared.append("band")
        schedule = schedule.own_rows("q_o")
    schedule = (schedule.pack("maps", at=shared[-1]) if packed else schedule).then(_tabulated(nest))
    schedule = schedule.vectorize("c_i", width) if width > 1 else schedule
    schedule = schedule.prefetch("q_o", rows=ROWS_AHEAD) if packed and width > 1 else schedule
    tuning = Schedule().vectorize("q_i_test", nest.lanes).prefetch("q_o", apart=True)
    tuning = tuning.expand_copies(nest.lanes).stream(STREAM_MEGABYTES)
    return schedule.then(optional(tuning)).parallelize(*shared)
