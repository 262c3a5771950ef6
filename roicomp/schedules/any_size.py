"""CPU recipes for the kernels that calls share: their channel count and output size are run-time values."""

from xdsl.dialects.builtin import ModuleOp

from roicomp.ir.program import function_of
from roicomp.schedules.boxes.bins_in_lanes import ROWS_AHEAD, ROWS_AT_ONCE
from roicomp.schedules.boxes.scalar import scalars
from roicomp.schedules.recipes import SamplingNest, Table, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import taps
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS
from roicomp_dialects.syntax import shape_of


def any_rows(nest: SamplingNest) -> Schedule:
    """The box recipe `along_rows`: blend source rows along x, then pick columns with bins in lanes."""
    schedule = Schedule().tile("p", ROWS_AT_ONCE).tile("q", nest.lanes)
    schedule = schedule.interchange("r", "c", "p_o", "q_o", "q_i", "p_i")
    schedule = schedule.place_plan("r").separate("p_o").unroll("i", at="p_o").unroll("j", at="p_o")
    schedule = schedule.vectorize("x", nest.lanes).vectorize("q_i", nest.lanes)
    return schedule.then(optional(Schedule().prefetch("p_o").prefetch("c", rows=ROWS_AHEAD))).parallelize("r")


def any_channels(nest: SamplingNest) -> Schedule:
    """Channels in lanes, straight from the maps. Where lanes gather or add, a few do better as scalars."""
    outer = ("n", "r") if nest.scatters else ("r",)
    schedule = (Schedule().group() if nest.scatters else Schedule()).interchange(*outer, "p", "q", "c")
    if nest.scatters or not nest.maps_channels_last:
        schedule = schedule.specialize("c", FEW_CHANNELS + 1)
    return schedule.vectorize("c", nest.lanes).parallelize(outer[0])


def is_shared_gradient(module: ModuleOp) -> bool:
    """On the taps stage. Such a kernel has no variants, and the calls that it serves are all "sparse"."""
    sums = [op for op in function_of(module).body.ops if isinstance(op, taps.AccumulateOp)]
    return any(shape_of(op.results[0])[1] is None for op in sums)


def _is_shared(nest: SamplingNest) -> bool:
    return nest.length("channel") is None


RECIPES: Table[SamplingNest] = (
    (lambda n: _is_shared(n) and n.role == "indexed_add", scalars),
    (lambda n: _is_shared(n) and (n.maps_channels_last or n.has_argmax), any_channels),
    (lambda n: _is_shared(n) and n.scatters, scalars),
    (_is_shared, any_rows),
)
