"""CPU recipes for a geometry's gradient: for each sample, dot products over channels, then the chain rule."""

from xdsl.dialects import scf
from xdsl.ir import Operation

from roicomp.ir.analysis import loops_around, loops_in, upper_bound
from roicomp.ir.builder import known_int
from roicomp.ir.roles import axis_of, kind_of, role_of
from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules.recipes import Nest, Table, always, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

BINS_AT_ONCE = 16
RUNNING_SUMS = 8
FEW_SAMPLES, MOST_SAMPLES = 3, 64
SOME_CHANNELS = 16
"""Up to these, gathering every channel costs less than working out each sample's geometry in scalars."""


def samples_in_lanes(nest: Nest) -> Schedule:
    """Each lane gathers one sample's pixels, channel by channel."""
    along = _vector_loop(nest)
    if along is None:
        return _shared(nest, Schedule(), nest.loops[:1])
    schedule, outer, axis = Schedule(), loops_around(along)[::-1], str(axis_of(along))
    if upper_bound(along.ub) is None and kind_of(along) == "parallel":
        schedule, outer, axis = schedule.tile(axis, 64 * BINS_AT_ONCE), [*outer, along], f"{axis}_i"
    schedule = (
        schedule.unroll("c") if (nest.length("channel") or 0) <= most_gathered_channels(nest.op) else schedule
    )
    schedule = schedule.vectorize(axis, _lanes(nest, along)).then(optional(Schedule().coalesce()))
    return _shared(nest, schedule, outer, tiled=along)


def channels_in_lanes(nest: Nest) -> Schedule:
    """The geometry stays scalar, since its samples cannot be listed ahead."""
    schedule = optional(Schedule().pack("bins", at="r", inner="c")) if _has_small_boxes(nest) else Schedule()
    return _shared(nest, _with_vector_dots(nest, schedule), loops_around(nest.taps[0])[::-1])


def in_three_steps(nest: Nest) -> Schedule:
    """For a run of bins: the taps with samples in lanes, the dots with channels in lanes, the chain rule."""
    along, line = _vector_loop(nest), _line_of_bins(nest)
    dots = nest.loop("channel")
    assert along and dots
    outer, inner = loops_around(line)[::-1], loops_in(line)[1:]
    runs, bins = axis_of(line).part("o"), axis_of(line).part("i")
    schedule, group = Schedule().tile(axis_of(line), BINS_AT_ONCE), nest.loop("group")
    packs = not nest.sparse and not _has_small_boxes(nest)
    if packs and group and group in inner and kind_of(line) == kind_of(group) == "parallel":
        # One group's channels at a time, packed, since the maps' pixels are too far apart for the cache.
        schedule = schedule.interchange("g", runs, bins).split_for_threads(runs)
        schedule = schedule.pack("maps", at=runs.part("part"), inner="c")
        shared, inner = (
            [*map(axis_of, outer), "g", runs.part("part")],
            [loop for loop in inner if loop is not group],
        )
    else:
        shared = _parallel_axes([*outer, line], line)
    axes = [bins, *(axis_of(loop) for loop in inner if loop.is_ancestor(dots) and loop is not dots)]
    vector = bins if along is line else axis_of(along)
    schedule = schedule.then(optional(Schedule().pack("bins", at=runs, inner="c")))
    schedule = schedule.precompute(*axes, values="dots", inner=vector)
    taps = Schedule().precompute(*(f"{axis}_dots" for axis in axes), inner=f"{vector}_dots")
    schedule = schedule.then(optional(taps.vectorize(f"{vector}_dots_taps", _lanes(nest, along))))
    schedule = schedule.vectorize(vector, _lanes(nest, along))
    schedule = _with_vector_dots(nest, schedule)
    ahead = Schedule().prefetch(runs, apart=True) if "g" in shared else Schedule()
    return schedule.then(optional(ahead)).parallelize(*shared)


def _with_vector_dots(nest: Nest, schedule: Schedule) -> Schedule:
    lanes, channels = nest.lanes, nest.length("channel") or 1
    # Enough sums to hide the latency of adding, where a long loop repays combining them.
    registers = max(min(RUNNING_SUMS // len(nest.taps), channels // (2 * lanes)), 1)
    schedule = schedule.vectorize("c", power_of_two_above(min(channels, lanes * registers)))
    return schedule.then(optional(Schedule().expand_copies(lanes)))


def _parallel_axes(loops: list[scf.ForOp], tiled: scf.ForOp | None) -> list[str]:
    """Of the outermost loops that threads can share: the rows, and more, to feed them from a single row."""
    shared = [loop for loop in loops[:2] if kind_of(loop) == "parallel"]
    if len(loops) > 2 and loops[2] is tiled and kind_of(tiled) == "parallel" and len(shared) == 2:
        shared.append(tiled)
    return [axis_of(loop).part("o") if loop is tiled else axis_of(loop) for loop in shared]


def _shared(
    nest: Nest, schedule: Schedule, loops: list[scf.ForOp], tiled: scf.ForOp | None = None
) -> Schedule:
    return schedule.parallelize(*_parallel_axes(loops[:1] if _has_small_boxes(nest) else loops, tiled))


def _lanes(nest: Nest, loop: scf.ForOp) -> int:
    return min(power_of_two_above(upper_bound(loop.ub) or BINS_AT_ONCE), nest.lanes)


def _has_small_boxes(nest: Nest) -> bool:
    """As opposed to a row for each image, or bins of any number."""
    bounded = all(upper_bound(loop.ub) for loop in nest.loops if role_of(loop) in ("bin_row", "bin_column"))
    return bounded and not nest.has_own_image


def _line_of_bins(nest: Nest) -> scf.ForOp:
    """The innermost loop over bins that has more than one."""
    bins = [loop for loop in nest.loops if role_of(loop) in ("bin_row", "bin_column")]
    return next((loop for loop in reversed(bins) if upper_bound(loop.ub) != 1), bins[-1])


def _vector_loop(nest: Nest) -> scf.ForOp | None:
    """A bin's samples if it has a good number, or else a line of bins."""
    samples, line = nest.loop("tap_column"), _line_of_bins(nest)
    if samples and _has_fixed_samples(nest) and (upper_bound(samples.ub) or 0) > FEW_SAMPLES:
        return samples
    return None if upper_bound(line.ub) in (1, 2) else line


def _has_fixed_samples(nest: Nest) -> bool:
    loops = [loop for loop in nest.loops if role_of(loop) in ("tap_row", "tap_column")]
    return all(known_int(loop.ub) in range(1, MOST_SAMPLES + 1) for loop in loops) and len(loops) == 2


def most_gathered_channels(op: Operation) -> int:
    """Beyond these, channels are the better axis for vectors. It holds for taps and for loops alike."""
    loops = loops_in(op)
    adaptive = any(
        role_of(loop) == "tap_column" and upper_bound(loop.ub) not in range(MOST_SAMPLES + 1)
        for loop in loops
    )
    columns = max((known_int(loop.ub) or 0 for loop in loops if role_of(loop) == "bin_column"), default=0)
    return SOME_CHANNELS if adaptive and columns > FEW_SAMPLES else FEW_CHANNELS


def _gathers_channels(nest: Nest) -> bool:
    """Whether channels would be a poor axis for vectors."""
    planar = nest.features.strides[0] != 1
    few = (nest.length("channel") or 0) <= most_gathered_channels(nest.op)
    return few or (planar and not _has_small_boxes(nest))


def _can_list_samples(nest: Nest) -> bool:
    takes_turns = any(kind_of(loop) == "ordered" for loop in nest.loops)
    along, dots = _vector_loop(nest), nest.loop("channel")
    return _has_fixed_samples(nest) and not takes_turns and bool(along and dots and along.is_ancestor(dots))


RECIPES: Table[Nest] = (
    (lambda nest: not nest.taps, lambda nest: Schedule().parallelize("r")),
    (_gathers_channels, samples_in_lanes),
    (_can_list_samples, in_three_steps),
    (always, channels_in_lanes),
)
