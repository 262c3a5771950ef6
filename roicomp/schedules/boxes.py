"""CPU recipes for gathers and scatters whose boxes each have a fixed grid of bins."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from roicomp.ir.builder import known_int
from roicomp.ir.program import function_of
from roicomp.ir.roles import role_of
from roicomp.lowering.loops.matrix_row import FEWEST_VISITING_CHANNELS
from roicomp.lowering.loops.plans import SHORT, can_store
from roicomp.passes.tensors.relayout import planar_maps
from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules.recipes import SamplingNest, Table, always, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import taps
from roicomp_dialects.declarations.size_classes import FEW_BINS, FEW_CHANNELS, VECTOR_CHANNELS
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import shape_of, walk

BAND = 4096
"""Pixels. A band of packed pixels, with the rows below it that its boxes reach, fits a second-level cache."""
BINS_TILE = 2**15
"""Elements. A larger tile of bins is staged a row at a time."""
BOXES_IN_TASK = 16
CHANNELS_AT_ONCE = 8
IN_PLACE_LINES = 8
LARGE_BINS = 100
"""So few to a box are likely to span several pixels each."""
LARGE_BAND = 2**15
"""Pixels, where each has only a few channels."""
LONG_LINE = 12
"""Bins. So many in a row repay putting bins in lanes."""
MOST_PARTS = 64
PEELED_LINES = 4
PREFETCHED_CHANNELS = 384
ROWS_AHEAD = 8
ROWS_AT_ONCE = 16
SEARCHED_COLUMNS = 8
SEPARATED_SUMS = 2**17
STREAM_MEGABYTES = 16
STRIP_LINES = 2**11
"""In a row of a strip. A second-level cache holds the few rows that are in use."""
UNROLLED_TAPS = 6
WRITE_BEHIND_MEGABYTES = 2
"""Nothing fetches these lines ahead, so all but small results must stream."""


def packed_images(nest: SamplingNest) -> Schedule:
    """Copy a block of an image's channels to [H, W, block], then visit its boxes with channels in lanes."""
    width = _packed_width(nest)
    schedule = Schedule().tile("c", width).group(BAND, parts=None if nest.scatters else MOST_PARTS)
    tasks = _tasks(nest, "n", "c_o")
    return schedule.then(_through_tiles(nest, width, "n", "c_o", "r", maps_at=tasks[-1])).parallelize(*tasks)


def packed_once(nest: SamplingNest) -> Schedule:
    """The same from one copy that all threads share, where there is no room for one each."""
    return Schedule().pack_shared(nest.lanes).then(in_place(nest))


def packed_windows(nest: SamplingNest) -> Schedule:
    """Copy only the window that each box touches, and pool it with channels in lanes."""
    width = _packed_width(nest)
    schedule = Schedule().tile("c", width)
    if _in_bands(nest):
        schedule = schedule.group().then(_through_tiles(nest, width, "n", "c_o", "r", maps_at="r"))
        return schedule.parallelize("n", "c_o", "band")
    schedule = schedule if nest.sparse else schedule.sort(BAND)
    schedule = schedule.then(_through_tiles(nest, width, "c_o", "r", maps_at="r"))
    return schedule.parallelize("c_o") if nest.scatters else schedule.parallelize("c_o", "r")


def in_place(nest: SamplingNest) -> Schedule:
    """Channels in lanes, straight from the maps."""
    width = channel_tile(nest, IN_PLACE_LINES)
    schedule = Schedule().tile("c", width)
    if nest.scatters:
        schedule = schedule.group().then(_through_tiles(nest, width, "n", "c_o", "r"))
        return schedule.parallelize(*_tasks(nest, "n", "c_o"))
    if not nest.bins_channels_last and _on_a_large_image(nest):
        schedule = schedule.sort(LARGE_BAND).tile("r", BOXES_IN_TASK)
        schedule = schedule.then(_through_tiles(nest, width, "c_o", "r_o", "r_i"))
        return schedule.parallelize("c_o", "r_o")
    if not nest.bins_channels_last:
        return schedule.then(_through_tiles(nest, width, "r", "c_o")).parallelize("r", "c_o")
    if nest.channels > nest.lanes and nest.channels % width:
        # One loop with a fixed remainder wastes no lanes.
        schedule = Schedule().sort(BAND).interchange(*nest.order("r"), "c")
        schedule = schedule.vectorize("c", _widest_tile(nest, IN_PLACE_LINES))
    else:
        schedule = (
            schedule.sort(BAND) if nest.channels > FEW_CHANNELS or _on_a_large_image(nest) else schedule
        )
        schedule = schedule.interchange(*nest.order("r"), "c_o", "c_i").then(_channels_in_lanes(nest, width))
    if nest.channels % nest.line == 0:
        # A smaller result streams too, since maps that are read in place need the shared cache themselves.
        schedule = schedule.then(optional(Schedule().stream(STREAM_MEGABYTES // 2)))
    elif nest.channels > PREFETCHED_CHANNELS and nest.keeps_bins:
        schedule = schedule.prefetch("q")  # bins that share cache lines cannot stream
    return schedule.parallelize("r")


def line_by_line(nest: SamplingNest) -> Schedule:
    """In place, a cache line of channels at a time. Boxes with too many taps to unroll take wide vectors."""
    strip = STRIP_LINES * nest.line // nest.channels + 1
    schedule = Schedule().interchange(*nest.order("r"), "c").sort_rows(strip).unroll("i", "j")
    vectors = Schedule().peel("c").prefetch("r", rows=2).vectorize("c", _widest_tile(nest, IN_PLACE_LINES))
    if _is_narrow(nest):  # converting a masked vector costs more than a load that straddles two lines
        vectors = Schedule().vectorize("c", 2 * nest.line).prefetch("r", rows=2)
    return schedule.then(optional(vectors.stream(STREAM_MEGABYTES // 2))).parallelize("r")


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
    schedule = schedule.place_plan("r").separate("p_o", _widest_window(nest))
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
    if _computes_every_bin(nest):  # the channels share each bin's geometry
        few_samples = ["i", "j"] if set(nest.facts.samples) <= {1, 2} else []
        schedule = schedule.interchange("r", other, axis, "c").unroll(*few_samples, "c")
        return schedule.vectorize(axis, lanes).then(optional(Schedule().coalesce())).parallelize("r")
    if nest.keeps_bins:
        schedule = schedule.tile(axis, lanes).interchange("r", f"{axis}_o", f"{axis}_i", "c", other)
        axis = f"{axis}_i"
    schedule = schedule.unroll("i", "j") if nest.stored else schedule
    return schedule.vectorize(axis, lanes).parallelize("r")


def bin_by_bin(nest: SamplingNest) -> Schedule:
    """Each bin has channels of its own, so pack those and visit every box."""
    width = channel_tile(nest, 1)
    width //= 2 if -nest.channels % width >= width // 2 else 1  # the padding would be packed too
    tasks = ["n", "c_o", "p"]
    if nest.scatters and nest.line < nest.channels <= 2 * nest.line:  # one visit to each box is enough
        width, tasks = _widest_tile(nest, 2), [*tasks, "q"]
    schedule = Schedule().tile("c", width).group().interchange("n", "c_o", "p", "q", "r", "c_i")
    schedule = schedule.pack("maps", at="q").then(_channels_in_lanes(nest, width))
    return schedule.expand_copies(nest.lanes).parallelize(*tasks)


def scalars(nest: SamplingNest) -> Schedule:
    """No vectors, where there is too little work on each pixel to repay moving it."""
    if nest.scatters:
        schedule, shared = Schedule().group().interchange(*nest.order("n", "c", "r")), _tasks(nest, "n", "c")
        schedule = schedule.own_rows("r") if _in_bands(nest) else schedule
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
    is_wide = _interleaved(nest) or nest.bins_channels_last or nest.variant == "crowded"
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


def _in_bands(nest: SamplingNest) -> bool:
    """Whether threads may share a gradient's rows, where its images and blocks of channels are too few."""
    return nest.scatters and not (nest.facts.searches or nest.position_sensitive or nest.has_own_image)


def _tasks(nest: SamplingNest, *axes: str) -> tuple[str, ...]:
    return (*axes, "band") if _in_bands(nest) else axes


def _on_a_large_image(nest: SamplingNest) -> bool:
    """Whether it gathers many boxes from an image that has few channels, but outgrows the cache."""
    return nest.variant in ("large", "single") and nest.channels <= VECTOR_CHANNELS and not nest.scatters


def _few_channels(nest: SamplingNest) -> bool:
    """They would leave most lanes idle."""
    return nest.channels <= FEW_CHANNELS


def scatters_a_maximum(module: ModuleOp) -> bool:
    """On the taps stage, whether the gradient of a maximum is left to a scatter."""
    return any(isinstance(op, taps.ScatterOp) and op.option("combiner") != "sum" for op in walk(module))


def taps_to_pad(module: ModuleOp, variant: str) -> int:
    """On the taps stage, the most taps of a bin along an axis that repay padding, so that loops unroll."""
    nests = function_of(module).body.ops
    waits = [
        _waits_on_loops(op, n.results[0]) for n in nests for op in walk(n) if isinstance(op, taps.ApplyOp)
    ]
    return UNROLLED_TAPS if waits and all(waits) and variant != "sparse" else SHORT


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


def _searches_few(nest: SamplingNest) -> bool:
    """Such a gradient goes straight to each argmax, and needs no tile of its own."""
    return nest.facts.searches and 1 < nest.channels < FEWEST_VISITING_CHANNELS


def _interleaved(nest: SamplingNest) -> bool:
    return nest.maps_channels_last and nest.channels > 1


def _has_long_pixels(nest: SamplingNest) -> bool:
    """Whether each bin has many channels of a channels-last map, wherever they lie among the others."""
    return nest.features.strides[0] == 1 and nest.channels >= nest.line


def _computes_every_bin(nest: SamplingNest) -> bool:
    """Whether it works out each bin's taps where it uses them, for all channels, and reduces nothing."""
    return nest.facts.plan == "computed" and nest.is_whole and not nest.position_sensitive


def _bins_fill_lanes(nest: SamplingNest, fewest: int) -> bool:
    return not (nest.scatters or nest.has_argmax) and max(nest.rows, nest.columns) >= fewest


def _separable(nest: SamplingNest) -> bool:
    roles = list(map(role_of, nest.loops))
    if (
        nest.scatters
        or nest.has_argmax
        or nest.facts.per_bin
        or not (nest.stored and {"box", "bin_row", "bin_column"} <= set(roles))
    ):
        return False
    return nest.keeps_bins or (nest.reduces_bins and roles.index("bin_row") < roles.index("bin_column"))


def _rows_repay_separating(nest: SamplingNest) -> bool:
    """Of few channels. Interleaved ones must be picked apart, which only a very long row repays."""
    if _interleaved(nest):
        return _separable(nest) and nest.columns >= 4 * LONG_LINE
    reads_windows = nest.facts.combiner == "max" and nest.channels < FEW_CHANNELS
    return _separable(nest) and (
        nest.sparse or nest.channels == 1 or reads_windows or nest.columns >= LONG_LINE
    )


def _windows_suffice(nest: SamplingNest) -> bool:
    """Only a box that taps all of its window is sure to repay copying it from a large image."""
    dense_taps = nest.variant == "large" and nest.adaptive and _few_channels(nest)
    # With windows, a 16-bit gradient would need a float32 copy of the maps to sum in. Whole images do not.
    return (nest.sparse or dense_taps) and not nest.rounded


def _is_narrow(nest: SamplingNest) -> bool:
    return nest.features.element.bitwidth < 32


def _has_many_lines(nest: SamplingNest) -> bool:
    """Of channels, in the maps and the result. Narrow types gain only if nearly all boxes can unroll."""
    channels_last = nest.maps_channels_last and nest.bins_channels_last and nest.keeps_bins
    long_pixels = nest.channels >= PEELED_LINES * nest.line
    suits_type = not _is_narrow(nest) or nest.facts.samples[-1] in (1, 2)
    return channels_last and long_pixels and suits_type and _separable(nest) and not nest.sparse


RECIPES: Table[SamplingNest] = (
    (lambda n: n.loop("channel") is None, one_channel),
    (lambda n: n.position_sensitive and n.channels <= 2 and _bins_fill_lanes(n, LONG_LINE), along_bins),
    (lambda n: n.position_sensitive and n.channels > 2 and n.keeps_bins and not n.sparse, bin_by_bin),
    (lambda n: n.position_sensitive and n.scatters and _has_long_pixels(n), through_pixels),
    (lambda n: n.position_sensitive, scalars),
    # The float32 sums of a 16-bit gradient leave no room for a tile.
    (lambda n: _searches_few(n) and (n.rounded or _interleaved(n)), in_place),
    (lambda n: _searches_few(n) and n.sparse, packed_windows),
    (_searches_few, packed_images),
    (lambda n: _few_channels(n) and _computes_every_bin(n) and _bins_fill_lanes(n, 3), along_bins),
    (lambda n: n.channels == 1 and not n.stored and _bins_fill_lanes(n, 3), along_bins),
    (lambda n: _few_channels(n) and not n.stored and _bins_fill_lanes(n, LONG_LINE), along_bins),
    (lambda n: _few_channels(n) and _rows_repay_separating(n), along_rows),
    (lambda n: _few_channels(n) and _interleaved(n) and not n.scatters, in_place),
    (lambda n: _few_channels(n) and (n.sparse or n.channels == 1), scalars),
    (lambda n: _on_a_large_image(n) and _interleaved(n), in_place),
    (_has_many_lines, line_by_line),
    (lambda n: n.maps_channels_last and (n.sparse or (n.bins_channels_last and not n.scatters)), in_place),
    (lambda n: n.sparse and _separable(n), along_rows),
    (_windows_suffice, packed_windows),
    (lambda n: _on_a_large_image(n) and n.variant == "single", packed_once),
    (always, packed_images),
)


def _widest_tile(nest: SamplingNest, lines: int) -> int:
    """A quarter of the registers hold a tile's sums."""
    return min(lines * nest.line, nest.lanes * nest.target.registers // 4, power_of_two_above(nest.channels))


def channel_tile(nest: SamplingNest, lines: int) -> int:
    """Up to this many cache lines of channels, but fewer where the last tile would be mostly padding."""
    width = _widest_tile(nest, lines)
    while width > nest.lanes and -nest.channels % width > nest.channels // 8:
        width //= 2
    return width


def _packed_width(nest: SamplingNest) -> int:
    if nest.stored and nest.adaptive and not nest.scatters and nest.line < nest.channels < 2 * nest.line:
        return _widest_tile(nest, 2)  # two blocks would pad as much, and go through every list of taps twice
    if nest.has_argmax:
        lines = 2  # each lane's argmax needs a register too
    elif not nest.stored or nest.bins_channels_last:
        lines = 4  # to share each sample's geometry, or to touch longer runs of the bins
    elif nest.facts.samples[-1] not in (1, 2) and FEW_BINS < nest.rows * nest.columns <= LARGE_BINS:
        lines = 2  # to share the loops over a bin's many taps
    elif nest.rows * nest.columns < FEW_BINS and not nest.scatters:
        lines = 4  # to share what each box costs, however few its bins
    else:
        lines = 2 if nest.scatters or nest.reduces_bins or nest.maps_channels_last else 1
    # Threads share blocks of channels, so one image needs at least two.
    width = min(channel_tile(nest, lines), max(power_of_two_above(nest.channels) // 2, channel_tile(nest, 1)))
    # A search packs both the features and their gradient, which together may take one copy of the maps.
    while nest.facts.searches and not _searches_few(nest) and 2 * width > nest.channels:
        width //= 2
    return width


def _channels_in_lanes(nest: SamplingNest, width: int, at: str | None = None) -> Schedule:
    """Unrolled taps pay only where a tap is too little work to hide its loop."""
    # A few samples, once unrolled, share the geometry of their row and column.
    few_samples = nest.facts.plan == "computed" and set(nest.facts.samples) <= {1, 2}
    short_taps = nest.stored and (not nest.has_argmax or _searches_few(nest)) and width <= 2 * nest.line
    unrolled = Schedule().unroll("i", "j", at=at) if few_samples or short_taps else Schedule()
    vectors = Schedule().vectorize("c_i", width) if width > 1 else Schedule()
    if at and nest.scatters and nest.adaptive:
        # The boxes that are left have many taps. The sums of the first pass must fit a thread's scratch.
        widest = SEPARATED_SUMS // (width * (nest.rows if at == "r" else 1))
        return unrolled.then(optional(Schedule().separate(at, widest).vectorize("wide_c_i", width)), vectors)
    return vectors.then(unrolled)  # the same code as in the other order, and quicker to compile


def _through_tiles(nest: SamplingNest, width: int, *outer: str, maps_at: str | None = None) -> Schedule:
    """Under the loops `outer`, stage a box's bins, or a row of them if they would overflow the cache."""
    by_rows = nest.keeps_bins and nest.rows * nest.columns * width > BINS_TILE
    outer = (*outer, "p") if by_rows else outer
    schedule = Schedule().interchange(*nest.order(*outer, "c_i"))
    maps = (
        Schedule().pack("features" if _searches_few(nest) else "maps", at=maps_at) if maps_at else Schedule()
    )
    bins = optional(Schedule().pack("bins", at=outer[-1]))
    if _in_bands(nest):
        # Half an image, padded to whole vectors, takes no more memory than all of it.
        schedule = schedule.then(bins).own_rows("r", 2 if nest.variant == "large" else 1).then(maps)
    else:
        schedule = schedule.then(maps, bins)
    schedule = schedule.then(_channels_in_lanes(nest, width, at=outer[-1]))
    fetch = Schedule().prefetch("r", "p") if outer[-1] == "r" else Schedule()
    tuning = fetch.expand_copies(nest.lanes)
    # Where a thread takes many boxes in turn, it can store each one's bins while it pools the next.
    in_turn = maps_at == "c_o" or "r_i" in outer
    if in_turn and not (by_rows or nest.scatters or nest.bins_channels_last):
        tuning = Schedule().write_behind(outer[-1], "p").then(tuning).stream(WRITE_BEHIND_MEGABYTES)
    return schedule.then(optional(tuning))


def _widest_window(nest: SamplingNest) -> int | None:
    """With a fixed number of samples, the width past which scalars on just their taps are quicker."""
    taps = (nest.columns * nest.facts.samples[-1] + 1) * nest.facts.taps
    return None if nest.adaptive else max(2 * taps * nest.lanes // 3, 2 * nest.lanes)
