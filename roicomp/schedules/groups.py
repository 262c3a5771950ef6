"""CPU recipes for gathers and scatters whose channels come in groups, such as the heads of an attention."""

from roicomp.ir.analysis import loops_around
from roicomp.ir.roles import axis_of, role_of
from roicomp.passes.vectorize import power_of_two_above
from roicomp.schedules.recipes import SamplingNest, Table, optional
from roicomp.schedules.schedule import Schedule

TAP_ROLES = ("tap_row", "tap_column")
BINS_AT_ONCE = 8


def _tabulated(nest: SamplingNest, *outer: str, maps_at: str | None = None) -> Schedule:
    depth, samples = nest.channels // nest.facts.groups, nest.facts.samples[-1]
    bins = ["p_i", *(axis for axis in nest.outer if axis.role == "bin_column")]
    taps = [axis_of(loop) for loop in reversed(loops_around(nest.taps[0])) if role_of(loop) in TAP_ROLES]
    schedule = Schedule().tile("c", depth).tile("p", BINS_AT_ONCE).interchange(*outer, *bins, "c_i")
    schedule = schedule.pack("maps", at=maps_at) if maps_at else schedule
    schedule = schedule.precompute(*bins, *taps)
    schedule = schedule.vectorize("j_taps", min(power_of_two_above(samples), nest.lanes))
    schedule = schedule.vectorize(
        "c_i", min(power_of_two_above(depth), nest.lanes * nest.target.registers // 4)
    )
    return schedule.then(optional(Schedule().expand_copies(nest.lanes)))


def packed_groups(nest: SamplingNest) -> Schedule:
    return _tabulated(nest, "r", "c_o", "p_o", maps_at="c_o").parallelize("r", "c_o")


def groups_in_place(nest: SamplingNest) -> Schedule:
    if nest.scatters:
        return _tabulated(nest, "r", "c_o", "p_o").parallelize("r", "c_o")
    return _tabulated(nest, "r", "p_o", "c_o").parallelize("r", "p_o")


def _grouped(nest: SamplingNest) -> bool:
    return nest.facts.channels == "group"


RECIPES: Table[SamplingNest] = (
    (lambda n: _grouped(n) and n.sparse, groups_in_place),
    (_grouped, packed_groups),
)
