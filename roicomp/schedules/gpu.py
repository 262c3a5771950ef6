"""Default schedules for GPUs: few launches, in which neighbouring threads touch neighbouring memory."""

import math
from collections.abc import Container, Iterator

from xdsl.dialects import func, memref, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.backend.targets import Target
from roicomp.gpu.lowering.footprints import STRIP_SIDES
from roicomp.gpu.lowering.to_loops import THREAD_CHANNELS
from roicomp.gpu.passes.drop_checks import DropChecks
from roicomp.ir.analysis import Access, Linear, accesses_in, index_of, is_image, nests_of, upper_bound
from roicomp.ir.buffers import Buffer
from roicomp.ir.program import function_of
from roicomp.ir.roles import Sampling, axis_of, is_sampling, kind_of, role_of
from roicomp.passes.tensors.fuse import Fuse
from roicomp.passes.tensors.inline import Inline
from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules.recipes import Nest, Table, always, choose, optional, passes_of
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import walk

WARP, BLOCK, LARGEST_BLOCK = 32, 128, 1024

CHEAP_MAP = 96
"""Ops. A map this small costs less to compute at each read than to launch."""

BIN_LANES, CHANNEL_LANES, PIXEL_LANES = 8, 4, 16
"""Channels that share a thread's taps, where threads lie along bins, channels or a gradient's pixels."""

ITEMS_PER_BLOCK, GATHER_BLOCK = 256, 256

TILE_BYTES = 28 * 1024
"""The part of a block's shared memory that tiles may take. The rest is for its plan."""

FEW_BINS = 4
"""So few bins are large ones, whose loads must overlap each other since there are few threads."""

LONG_SUM = 256
"""Terms. A shorter sum would leave most of a block's threads idle."""


def gpu_tensor_schedule(module: ModuleOp) -> Iterator[ModulePass]:
    """The passes on the taps stage. Apply each before asking for the next."""
    yield from (DropChecks(), Fuse())
    for op in list(function_of(module).body.ops):
        if isinstance(op, taps.MapOp) and op.parent is not None and _is_cheaper_inline(op):
            yield Inline(op.option("label"))


def _is_cheaper_inline(op: taps.MapOp) -> bool:
    only_read = all(isinstance(use.operation, taps.ReadOp) for y in op.results for use in y.uses)
    inside = walk(op)
    plain = not any(isinstance(each, scf.ForOp | taps.ApplyOp) for each in inside)
    return only_read and plain and (len(inside) <= CHEAP_MAP or role_of(op) in ("boxes", "exp"))


def gpu_schedule(
    function: func.FuncOp, target: Target, variant: str, settled: Container[simd.NestOp] = ()
) -> Iterator[ModulePass]:
    """For all of a function's nests but the `settled` ones. Apply each pass before asking for the next."""
    # Sampling nests go first, since a plan that they place has no nest left.
    for op in sorted(nests_of(function), key=lambda op: not is_sampling(op)):
        if op.parent is not None and op not in settled:
            nest = GpuNest(op, target, variant)
            yield from passes_of(choose(RECIPES, nest)(nest), nest)


class GpuNest(Nest):
    def __init__(self, op: simd.NestOp, target: Target, variant: str):
        super().__init__(op, target, variant)
        last = [access for access in accesses_in(op) if isinstance(access, memref.StoreOp)][-1:]
        outer = [loop for loop in self.loops if any(map(loop.is_ancestor, last))]
        self.outer = list(map(axis_of, outer))
        """The loops over the elements that the nest writes."""
        self.bins = [axis for axis in self.outer if axis.role not in ("box", "channel")]
        self.bin_count = math.prod(upper_bound(loop.ub) or 1 for loop in outer if axis_of(loop) in self.bins)
        if is_sampling(op):
            self.facts = Sampling.of(op)
            self.channels = self.features.shape[0] or 1
            self.shares_taps = self.facts.channels != "bin" and any(a.role == "channel" for a in self.outer)
            self.has_lists = self.facts.plan != "computed"
            self.few_bins = (self.length("bin_row") or 1) * (self.length("bin_column") or 1) <= FEW_BINS


def thread_per_element(nest: GpuNest) -> Schedule:
    return Schedule().gpu_map(*nest.outer) if nest.outer else Schedule()


def block_per_sum(nest: GpuNest) -> Schedule:
    """A block's threads share a long reduction."""
    loop = _long_sum(nest)
    assert loop is not None
    longest = not nest.outer or (role_of(loop) == "pixel" and nest.variant == "long")
    return Schedule().gpu_map(axis_of(loop), blocks=nest.outer, size=LARGEST_BLOCK if longest else 2 * BLOCK)


def warp_per_box(nest: GpuNest) -> Schedule:
    return Schedule().gpu_map("bin", blocks="b", size=WARP)


def thread_per_word(nest: GpuNest) -> Schedule:
    return Schedule().unroll("bit", factor=16).gpu_map("word", "strip", size=WARP)


def by_pixels(nest: GpuNest) -> Schedule:
    """A gradient. A warp takes the pixels that share a list of boxes, and each thread a run of channels."""
    lanes = min(PIXEL_LANES if nest.shares_taps else 1, power_of_two_above(nest.channels))
    warps = min(BLOCK // WARP, -(-nest.channels // lanes))
    schedule = Schedule().tile("y", STRIP_SIDES[1]).tile("x", STRIP_SIDES[2])
    schedule = schedule.tile("c", lanes * warps).tile("c_i", lanes)
    schedule = schedule.interchange("n", "c_o", "y_o", "x_o", "c_i_o", "y_i", "x_i", "c_i_i")
    schedule = schedule.unroll("scan", factor=8) if nest.shares_taps else schedule
    schedule = schedule.vectorize("c_i_i", lanes) if lanes > 1 else schedule
    return schedule.gpu_map("c_i_o", "y_i", "x_i", blocks=("n", "c_o", "y_o", "x_o"), size=warps * WARP)


def thread_per_value(nest: GpuNest) -> Schedule:
    """A gather whose channels share no work."""
    return _overlapped(nest).gpu_map(*nest.outer)


def thread_per_bin(nest: GpuNest) -> Schedule:
    """Few channels: a thread computes all of them for one bin."""
    return Schedule().interchange("r", *nest.bins, "c").vectorize("c").gpu_map("r", *nest.bins)


def across_bins(nest: GpuNest) -> Schedule:
    """NCHW: a block for each run of channels and box. Its threads take neighbouring bins."""
    lanes = 2 if _needs_threads(nest) else BIN_LANES
    groups = min(max(ITEMS_PER_BLOCK // nest.bin_count, 1), -(-nest.channels // lanes))
    groups = 1 << groups.bit_length() - 1
    schedule = Schedule().tile("c", groups * lanes).interchange("c_o", "r", "c_i", *nest.bins)
    schedule = schedule.tile("c_i", lanes).interchange("c_i_o", *nest.bins, "c_i_i")
    schedule = schedule.then(_overlapped(nest), _planned(nest)).vectorize("c_i_i", lanes)
    return schedule.gpu_map(
        "c_i_o", *nest.bins, blocks=("c_o", "r"), size=_block_for(groups * nest.bin_count)
    )


def across_channels(nest: GpuNest) -> Schedule:
    """Channels-last: threads take neighbouring channels. An NCHW result turns round in shared memory."""
    lanes = 1 if _needs_threads(nest) else CHANNEL_LANES
    width = min(lanes * WARP, power_of_two_above(nest.channels))
    others = [access for access in accesses_in(nest.op) if not is_image(access.memref)]
    turns = [access for access in others if nest.stride(access, "channel") not in ([], [1])]
    bytes_per_channel = nest.bin_count * sum(max(4, Buffer(access.memref).element.size) for access in turns)
    while turns and width > WARP // 2 and width * bytes_per_channel > TILE_BYTES:
        width //= 2
    schedule = Schedule().tile("c", width).interchange("c_o", "r", *nest.bins, "c_i")
    schedule = schedule.then(_overlapped(nest), _planned(nest))
    if turns and width * bytes_per_channel <= TILE_BYTES:
        schedule = schedule.then(optional(Schedule().pack("bins", at="r")))
    axis, threads = "c_i", width
    if lanes > 1 and nest.channels % width == 0:
        axis, threads = "c_i_i", width // lanes
        schedule = schedule.tile("c_i", threads).interchange("c_i_i", "c_i_o").vectorize("c_i_o", lanes)
    return schedule.gpu_map(*nest.bins, axis, blocks=("c_o", "r"), size=_block_for(nest.bin_count * threads))


def _long_sum(nest: GpuNest) -> scf.ForOp | None:
    """A reduction that runs along memory, and has work for a block's threads."""
    for loop in nest.loops:
        tiny = role_of(loop) == "pixel" and nest.variant == "tiny" and nest.outer
        long = (upper_bound(loop.ub) or LONG_SUM) >= LONG_SUM and not tiny
        reads = [access for access in accesses_in(loop) if access.parent_op() is loop]
        if kind_of(loop) == "reduce" and long and any(_runs_along(read, loop) for read in reads):
            return loop
    return None


RECIPES: Table[GpuNest] = (
    (lambda n: n.role in ("plan", "reach"), warp_per_box),
    (lambda n: n.role == "box_sets", thread_per_word),
    (lambda n: n.role == "scatter", by_pixels),
    (lambda n: n.role == "gather" and (not n.shares_taps or n.channels == 1), thread_per_value),
    (lambda n: n.role == "gather" and n.channels <= THREAD_CHANNELS and not n.bins, thread_per_value),
    (lambda n: n.role == "gather" and n.channels <= THREAD_CHANNELS, thread_per_bin),
    (lambda n: n.role == "gather" and n.features.strides[0] == 1, across_channels),
    (lambda n: n.role == "gather", across_bins),
    (lambda n: n.role == "dots", thread_per_element),
    (_long_sum, block_per_sum),
    (always, thread_per_element),
)


def _runs_along(access: Access, loop: scf.ForOp) -> bool:
    steps = (Linear.of(position).terms.get(index_of(loop)) for position in access.indices)
    return (1, 1) in zip(steps, Buffer(access.memref).strides)


def _needs_threads(nest: GpuNest) -> bool:
    """A few boxes, or a few bins, need every thread that they can get."""
    return nest.sparse or nest.few_bins


def _overlapped(nest: GpuNest) -> Schedule:
    """Unroll a long row of taps, so that several of its loads are in flight at once."""
    across = nest.loop("tap_column")
    long = across is not None and upper_bound(across.ub) is None and kind_of(across) == "reduce"
    return Schedule().unroll("j", factor=4) if long and (nest.few_bins or not nest.has_lists) else Schedule()


def _planned(nest: GpuNest) -> Schedule:
    """Each block builds its box's plan in shared memory."""
    return Schedule().place_plan("r") if nest.has_lists else Schedule()


def _block_for(items: int) -> int:
    """The fewest whole warps that take these items in the fewest turns."""
    turns = -(-items // GATHER_BLOCK)
    return -(-items // (turns * WARP)) * WARP
