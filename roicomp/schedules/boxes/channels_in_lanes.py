"""Box recipes whose vectors run along the channels, of packed maps or of channels-last ones."""

from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules.boxes.traits import (
    channel_tile,
    in_bands,
    is_narrow,
    on_a_large_image,
    searches_few,
    tasks_over,
    widest_tile,
)
from roicomp.schedules.recipes import STREAM_MEGABYTES, SamplingNest, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects.declarations.size_classes import FEW_BINS, FEW_CHANNELS

BAND = 4096
"""Pixels. A band of packed pixels, with the rows below it that its boxes reach, fits a second-level cache."""
BINS_TILE = 2**15
"""Elements. A larger tile of bins is staged a row at a time."""
BOXES_IN_TASK = 16
IN_PLACE_LINES = 8
LARGE_BAND = 2**15
"""Pixels, where each has only a few channels."""
LARGE_BINS = 100
"""So few to a box are likely to span several pixels each."""
MOST_PARTS = 64
PREFETCHED_CHANNELS = 384
SEPARATED_SUMS = 2**17
STRIP_LINES = 2**11
"""In a row of a strip. A second-level cache holds the few rows that are in use."""
WRITE_BEHIND_MEGABYTES = 2
"""Nothing fetches these lines ahead, so all but small results must stream."""


def packed_images(nest: SamplingNest) -> Schedule:
    """Copy a block of an image's channels to [H, W, block], then visit its boxes with channels in lanes."""
    width = _packed_width(nest)
    schedule = Schedule().tile("c", width).group(BAND, parts=None if nest.scatters else MOST_PARTS)
    tasks = tasks_over(nest, "n", "c_o")
    return schedule.then(_through_tiles(nest, width, "n", "c_o", "r", maps_at=tasks[-1])).parallelize(*tasks)


def packed_once(nest: SamplingNest) -> Schedule:
    """The same from one copy that all threads share, where there is no room for one each."""
    # The features may be channels-last already, although their gradient is not.
    return optional(Schedule().pack_shared(nest.lanes)).then(in_place(nest))


def packed_windows(nest: SamplingNest) -> Schedule:
    """Copy only the window that each box touches, and pool it with channels in lanes."""
    width = _packed_width(nest)
    schedule = Schedule().tile("c", width)
    if in_bands(nest):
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
        return schedule.parallelize(*tasks_over(nest, "n", "c_o"))
    if not nest.bins_channels_last and on_a_large_image(nest):
        schedule = schedule.sort(LARGE_BAND).tile("r", BOXES_IN_TASK)
        schedule = schedule.then(_through_tiles(nest, width, "c_o", "r_o", "r_i"))
        return schedule.parallelize("c_o", "r_o")
    if not nest.bins_channels_last:
        return schedule.then(_through_tiles(nest, width, "r", "c_o")).parallelize("r", "c_o")
    if nest.channels > nest.lanes and nest.channels % width:
        # One loop with a fixed remainder wastes no lanes.
        schedule = Schedule().sort(BAND).interchange(*nest.order("r"), "c")
        schedule = schedule.vectorize("c", widest_tile(nest, IN_PLACE_LINES))
    else:
        schedule = schedule.sort(BAND) if nest.channels > FEW_CHANNELS or on_a_large_image(nest) else schedule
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
    vectors = Schedule().peel("c").prefetch("r", rows=2).vectorize("c", widest_tile(nest, IN_PLACE_LINES))
    if is_narrow(nest):  # converting a masked vector costs more than a load that straddles two lines
        vectors = Schedule().vectorize("c", 2 * nest.line).prefetch("r", rows=2)
    return schedule.then(optional(vectors.stream(STREAM_MEGABYTES // 2))).parallelize("r")


def bin_by_bin(nest: SamplingNest) -> Schedule:
    """Each bin has channels of its own, so pack those and visit every box."""
    width = channel_tile(nest, 1)
    width //= 2 if -nest.channels % width >= width // 2 else 1  # the padding would be packed too
    tasks = ["n", "c_o", "p"]
    if nest.scatters and nest.line < nest.channels <= 2 * nest.line:  # one visit to each box is enough
        width, tasks = widest_tile(nest, 2), [*tasks, "q"]
    schedule = Schedule().tile("c", width).group().interchange("n", "c_o", "p", "q", "r", "c_i")
    schedule = schedule.pack("maps", at="q").then(_channels_in_lanes(nest, width))
    return schedule.expand_copies(nest.lanes).parallelize(*tasks)


def _packed_width(nest: SamplingNest) -> int:
    if nest.stored and nest.adaptive and not nest.scatters and nest.line < nest.channels < 2 * nest.line:
        return widest_tile(nest, 2)  # two blocks would pad as much, and go through every list of taps twice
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
    while nest.facts.searches and not searches_few(nest) and 2 * width > nest.channels:
        width //= 2
    return width


def _channels_in_lanes(nest: SamplingNest, width: int, at: str | None = None) -> Schedule:
    """Unrolled taps pay only where a tap is too little work to hide its loop."""
    # A few samples, once unrolled, share the geometry of their row and column.
    few_samples = nest.facts.plan == "computed" and set(nest.facts.samples) <= {1, 2}
    short_taps = nest.stored and (not nest.has_argmax or searches_few(nest)) and width <= 2 * nest.line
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
        Schedule().pack("features" if searches_few(nest) else "maps", at=maps_at) if maps_at else Schedule()
    )
    bins = optional(Schedule().pack("bins", at=outer[-1]))
    if in_bands(nest):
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
