"""CPU recipes for gathers and scatters whose channels come in groups, such as the heads of an attention."""

from roicomp.ir.analysis import inputs_of, loops_around, loops_in, sources_of, upper_bound
from roicomp.ir.reductions import combiner_of
from roicomp.ir.roles import Axis, axis_of, kind_of, role_of
from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules.recipes import STREAM_MEGABYTES, SamplingNest, Table, optional
from roicomp.schedules.schedule import Schedule

BINS_AT_ONCE = 8
FEW_SAMPLES, MOST_SAMPLES = 3, 1024
"""Of a bin. So few would leave most lanes idle, and more would not fit a small table."""


def packed_groups(nest: SamplingNest) -> Schedule:
    """Copy one group's channels together. In place they would use few of the cache's sets."""
    schedule = _through_tables(nest, packs=True)
    schedule = schedule.then(optional(Schedule().expand_copies(nest.lanes).stream(STREAM_MEGABYTES)))
    return schedule.parallelize("r", "c_o") if nest.scatters else schedule.parallelize("r", "c_o", "p_o_part")


def groups_in_place(nest: SamplingNest) -> Schedule:
    """For too few bins to repay a copy, or a single group."""
    return _through_tables(nest, packs=False).parallelize("r", "c_o", "p_o")


def group_by_group(nest: SamplingNest) -> Schedule:
    """For any other nest with groups: a group's channels in lanes, and its geometry in scalars."""
    if not any(axis.role == "channel" for axis in nest.outer):
        return Schedule().parallelize(nest.outer[0])
    schedule = Schedule().tile("c", _depth(nest)).interchange(*nest.order("c_o", "r"), "c_i")
    schedule = schedule.vectorize("c_i", _channel_lanes(nest))
    return schedule.parallelize("c_o") if nest.scatters else schedule.parallelize("c_o", "r")


def _through_tables(nest: SamplingNest, packs: bool) -> Schedule:
    """For a few bins: list their taps with samples in lanes, then visit those with channels in lanes."""
    bins = ["p_i", *(axis for axis in nest.outer if axis.role == "bin_column")]
    samples = nest.facts.samples[-1]
    along, length = ("j", samples) if samples > FEW_SAMPLES else ("p_i", nest.lanes)
    schedule = Schedule().tile("c", _depth(nest)).tile("p", BINS_AT_ONCE if along == "j" else length)
    schedule = schedule.interchange("r", "c_o", "p_o", *bins, "c_i")
    if packs and nest.scatters:
        schedule = schedule.pack("maps", at="c_o")
    elif packs:
        schedule = schedule.split_for_threads("p_o").pack("maps", at="p_o_part")
    tables = Schedule().precompute(*bins, *_tap_axes(nest), inner=along)
    for axis, count in {f"{along}_taps": length, **(_sums_for_a_bin(nest) if along == "j" else {})}.items():
        tables = tables.vectorize(axis, min(power_of_two_above(count), nest.lanes))
    schedule = schedule.then(optional(tables)).vectorize("c_i", _channel_lanes(nest))
    # A group has only a few lines of each bin's operands, too far apart for the hardware to fetch ahead.
    return schedule.then(optional(Schedule().prefetch("p_o", apart=True)))


def _depth(nest: SamplingNest) -> int:
    return nest.channels // nest.facts.groups


def _channel_lanes(nest: SamplingNest) -> int:
    """A quarter of the registers hold the sums."""
    return min(power_of_two_above(_depth(nest)), nest.lanes * nest.target.registers // 4)


def _tap_axes(nest: SamplingNest) -> list[Axis]:
    around = map(axis_of, reversed(loops_around(nest.taps[0])))
    return [axis for axis in around if axis.role in ("tap_row", "tap_column")]


def _sums_for_a_bin(nest: SamplingNest) -> dict[str, int]:
    """An inlined operand's reductions that serve all of a bin's samples, as a softmax's do."""
    samples = loops_around(nest.taps[0])[0]
    feeding = sources_of(inputs_of(samples), nest.op)
    sums = [loop for loop in nest.loops if role_of(loop) is None and loop.iter_args]
    barred = {
        axis_of(loop)
        for loop in sums
        if kind_of(loop) != "reduce"
        or len(loops_in(loop)) > 1
        or not all(map(combiner_of, loop.body.block.args[1:]))
        or any(role_of(outer) == "tap_column" for outer in loops_around(loop))
        or loop not in feeding
    }
    return {axis_of(loop): upper_bound(loop.ub) or nest.lanes for loop in sums if axis_of(loop) not in barred}


def _grouped(nest: SamplingNest) -> bool:
    return nest.facts.channels == "group"


def _lists_samples(nest: SamplingNest) -> bool:
    """Whether each image has one long line of bins, and each bin one row of a fixed number of samples."""
    if not _grouped(nest):
        return False
    (rows, samples), roles = nest.facts.samples, {axis.role for axis in nest.outer}
    fixed = rows == 1 and 0 < samples <= MOST_SAMPLES and "j" in _tap_axes(nest)
    in_line = {"box", "channel", "bin_row"} <= roles and nest.length("bin_column") == 1
    plain_sum = nest.facts.combiner == "sum" and nest.facts.plan == "computed"
    own_images = not nest.facts.windowed and kind_of(nest.loops[0]) == "parallel"
    return plain_sum and fixed and in_line and own_images


RECIPES: Table[SamplingNest] = (
    (lambda n: _lists_samples(n) and not n.scatters and (n.sparse or n.facts.groups == 1), groups_in_place),
    (_lists_samples, packed_groups),
    (_grouped, group_by_group),
)
