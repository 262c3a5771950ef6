"""CPU recipes for gathers and scatters whose channels come in groups, such as the heads of an attention."""

from roicomp.ir.analysis import depends_on, loops_around, loops_in, upper_bound
from roicomp.ir.rewriting import combiner_of
from roicomp.ir.roles import axis_of, kind_of, role_of
from roicomp.passes.vectorize import power_of_two_above
from roicomp.schedules.boxes import STREAM_MEGABYTES
from roicomp.schedules.recipes import SamplingNest, Table, optional
from roicomp.schedules.schedule import Schedule

BINS_AT_ONCE = 8


def packed_groups(nest: SamplingNest) -> Schedule:
    """Copy one group's channels together. In place they would use few of the cache's sets."""
    schedule = _through_tables(nest, "r", "c_o", "p_o", maps_at="c_o")
    # A group has only a few lines of each bin's operands, too far apart for the hardware to fetch ahead.
    ahead = Schedule().prefetch("p_o", apart=True).stream(STREAM_MEGABYTES).expand_copies(nest.lanes)
    return schedule.then(optional(ahead)).parallelize("r", "c_o")


def groups_in_place(nest: SamplingNest) -> Schedule:
    """For too few bins to repay a copy, or a single group. A gradient writes every pixel, so it packs."""
    return _through_tables(nest, "r", "p_o", "c_o").parallelize("r", "p_o")


def _through_tables(nest: SamplingNest, *outer: str, maps_at: str | None = None) -> Schedule:
    """For a few bins: list their taps with samples in lanes, then visit those with channels in lanes."""
    depth, samples = nest.channels // nest.facts.groups, nest.facts.samples[-1]
    bins = ["p_i", *(axis for axis in nest.outer if axis.role == "bin_column")]
    around = reversed(loops_around(nest.taps[0]))
    taps = [axis_of(loop) for loop in around if role_of(loop) in ("tap_row", "tap_column")]
    schedule = Schedule().tile("c", depth).tile("p", BINS_AT_ONCE).interchange(*outer, *bins, "c_i")
    schedule = schedule.pack("maps", at=maps_at) if maps_at else schedule
    schedule = schedule.precompute(*bins, *taps).vectorize(
        "j_taps", min(power_of_two_above(samples), nest.lanes)
    )
    for axis, length in _sums_for_a_bin(nest).items():
        schedule = schedule.vectorize(axis, min(power_of_two_above(length), nest.lanes))
    return schedule.vectorize("c_i", min(power_of_two_above(depth), nest.lanes * nest.target.registers // 4))


def _sums_for_a_bin(nest: SamplingNest) -> dict[str, int]:
    """An inlined operand's reductions that serve all of a bin's samples, as a softmax's do."""
    sums = [loop for loop in nest.loops if role_of(loop) is None and loop.iter_args]
    barred = {
        axis_of(loop)
        for loop in sums
        if kind_of(loop) != "reduce"
        or len(loops_in(loop)) > 1
        or not all(map(combiner_of, loop.body.block.args[1:]))
        or any(role_of(outer) == "tap_column" for outer in loops_around(loop))
        or depends_on(loop.results, nest.taps[0].results[0], nest.op)
    }
    return {axis_of(loop): upper_bound(loop.ub) or nest.lanes for loop in sums if axis_of(loop) not in barred}


def _grouped(nest: SamplingNest) -> bool:
    return nest.facts.channels == "group"


RECIPES: Table[SamplingNest] = (
    (lambda n: _grouped(n) and not n.scatters and (n.sparse or n.facts.groups == 1), groups_in_place),
    (_grouped, packed_groups),
)
