"""CPU recipes for the gathers whose result is a picture: crops, warps and pasted masks."""

from xdsl.dialects import memref
from xdsl.dialects.builtin import ModuleOp

from roicomp.backend.targets import Target
from roicomp.ir.analysis import accesses_in, depends_on, index_of
from roicomp.ir.buffers import CACHE_LINE_BITS, Buffer
from roicomp.ir.builder import known_int
from roicomp.passes.loops.partition import Partition
from roicomp.passes.sampling.separate_transposed import LONGEST_STEP
from roicomp.passes.vectors.wide_loads import pixels_in_word
from roicomp.schedules.recipes import SamplingNest, Table, optional
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import taps
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS
from roicomp_dialects.syntax import shape_of, walk

ROWS, RUN, ROWS_AHEAD = 16, 256, 12
STRIP_VECTORS = 8
PICTURE_MEGABYTES = 2
"""A larger result would push the frame out of the second-level cache, and the boxes share the frame."""


def transposed(nest: SamplingNest) -> Schedule:
    """Resize a few rows at a time, down and then across, and finish each row with its bins in lanes."""
    channels = ["c"] if nest.loop("channel") else []
    # A box op's boxes are often too narrow to fill the long strips of a picture.
    strip = nest.lanes * (STRIP_VECTORS if nest.facts.pictures else 4 if nest.maps_channels_last else 2)
    widest = _widest(nest)
    schedule = Schedule().tile("p", ROWS).interchange("r", "p_o", "p_i", "q", *channels)
    schedule = (
        schedule.split_for_threads("p_o").place_plan("p_o_part").separate_transposed("p_o", widest, strip)
    )
    schedule = schedule.unroll("row_i", at="strip").unroll("column_j", at="square")
    schedule = schedule.vectorize("x", strip).vectorize("lane", ROWS).expand_copies(nest.lanes)
    schedule = (schedule.unroll("c") if channels else schedule).vectorize("q", nest.lanes)
    if widest:
        schedule = schedule.unroll("wide_i", "wide_j", *[f"wide_{c}" for c in channels], at="wide_p_i")
        schedule = schedule.vectorize("wide_q", nest.lanes)
    tuning = Schedule().coalesce().stream(PICTURE_MEGABYTES).prefetch("p_o")
    return schedule.then(optional(tuning)).parallelize("r", "p_o_part")


def _widest(nest: SamplingNest) -> int | None:
    """The pixels for each bin past which a filter of one or two taps does better to gather just those."""
    taps = nest.facts.samples[-1] * nest.facts.taps
    if taps not in (1, 2):
        return None
    in_one_load = pixels_in_word(nest.features) and nest.features.strides[2] != 1
    return taps if in_one_load else 2 * taps


def in_window(nest: SamplingNest) -> Schedule:
    """Fill what lies outside the window with wide stores. Inside it, blend rows and pick from those."""
    schedule = Schedule().interchange("r", "p", "q").place_plan("r").partition("p")
    schedule = schedule.tile("p", ROWS).interchange("q", "p_i").partition("q").separate("p_o")
    schedule = schedule.unroll("i", at="p_o").unroll("j", at="p_o")
    schedule = schedule.vectorize("x", nest.lanes).vectorize("q", nest.lanes)
    fill = Schedule().peel("q_out").vectorize("q_out", nest.target.vector_bits // 8)
    return schedule.then(optional(fill.stream(4 * PICTURE_MEGABYTES))).parallelize("r")


def warped(nest: SamplingNest) -> Schedule:
    """Bins in lanes, in blocks whose pixels stay in the cache however the patch is turned."""
    channels = ["c"] if nest.loop("channel") else []
    schedule = Schedule().tile("p", ROWS).tile("q", RUN)
    schedule = schedule.interchange("r", "p_o", "q_o", "q_i", "p_i", *channels)
    off_image = Schedule().partition("q_i").unroll("c_out").vectorize("q_i_out", nest.lanes)
    schedule = schedule.then(optional(off_image)).interchange("p_i", "q_i").unroll("i", "j", *channels)
    aligned = Schedule().unswitch("p_i").then(_down_columns(nest, "special_p_i", "special_q_i"))
    turned = Schedule().precompute("q_i", values="pixels").vectorize("q_i_pixels", nest.lanes)
    schedule = schedule.then(optional(aligned.then(turned))).vectorize("q_i", nest.lanes)
    tuning = _in_wide_accesses(nest).prefetch("q_o", rows=ROWS_AHEAD).prefetch("p_i")
    return schedule.then(optional(tuning)).parallelize("r", "p_o")


def interpolated(nest: SamplingNest) -> Schedule:
    """A crop whose bins take a tap or two along each axis."""
    channels = ["c"] if nest.loop("channel") else []
    schedule = Schedule().tile("p", 2 * ROWS).interchange("r", "p_o", "p_i", "q", *channels)
    schedule = schedule.unroll("i", "j", *channels).then(optional(_down_columns(nest, "p_i", "q")))
    return schedule.then(optional(_in_wide_accesses(nest).prefetch("p_o"))).parallelize("r", "p_o")


def _down_columns(nest: SamplingNest, rows: str, columns: str) -> Schedule:
    """For taps that depend on one axis each. A vector of bins keeps its own in registers for all the rows."""
    schedule = Schedule().precompute(rows).interchange(columns, rows).vectorize(f"{rows}_taps", nest.lanes)
    return schedule.vectorize(columns, nest.lanes)


def _in_wide_accesses(nest: SamplingNest) -> Schedule:
    """Going down a column, a store that streamed only part of a cache line would be slow."""
    results = [Buffer(op.memref) for op in accesses_in(nest.op) if isinstance(op, memref.StoreOp)]
    fills_lines = all(each.element.bitwidth * nest.lanes >= CACHE_LINE_BITS for each in results)
    schedule = Schedule().coalesce(windows=nest.target.vector_bits > 128)
    return schedule.stream(PICTURE_MEGABYTES) if fills_lines else schedule


def only_interpolates(module: ModuleOp, target: Target) -> bool:
    """On the taps stage: whether `interpolated` suits every plan. With narrower vectors, two passes win."""

    def is_short(plan: taps.PlanOp) -> bool:
        few_taps = known_int(plan.sample.counts[0]) in (1, 2) and len(plan.sample.pixels) == 1
        return few_taps and plan.unwindowed is not None

    def suits(op: taps.ApplyOp) -> bool:
        if not isinstance(op, taps.GatherOp) or (shape_of(op.maps[0])[1] or 0) not in range(
            1, LONGEST_STEP + 1
        ):
            return False
        return all(isinstance(plan.owner, taps.PlanOp) and is_short(plan.owner) for plan in op.plans)

    users = [op for op in walk(module) if isinstance(op, taps.ApplyOp)]
    return target.vector_bits == 512 and bool(users) and all(map(suits, users))


def _at_points(nest: SamplingNest) -> bool:
    plain = nest.keeps_bins and not nest.scatters and not nest.facts.windowed
    return plain and not nest.has_own_image


def _rows_stay(nest: SamplingNest) -> bool:
    """Whether all bins of a row tap the same few rows of the map."""
    columns, rows = nest.loop("bin_column"), [access.indices[1] for access in nest.taps]
    return (
        columns is not None and all(nest.facts.samples) and not depends_on(rows, index_of(columns), nest.op)
    )


def _resizes(nest: SamplingNest) -> bool:
    return nest.facts.pictures and nest.stored and nest.keeps_bins and not nest.scatters


def _has_window(nest: SamplingNest) -> bool:
    return Partition("q").matches(nest.op)


RECIPES: Table[SamplingNest] = (
    (lambda nest: _at_points(nest) and nest.channels <= LONGEST_STEP and _rows_stay(nest), interpolated),
    (lambda nest: _at_points(nest) and nest.channels <= FEW_CHANNELS, warped),
    (lambda nest: _resizes(nest) and _has_window(nest), in_window),
    (lambda nest: _resizes(nest) and (nest.features.shape[0] or 0) <= LONGEST_STEP, transposed),
)
