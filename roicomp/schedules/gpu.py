"""Default schedules for GPUs: few launches, in which neighbouring threads touch neighbouring memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects import func, memref, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.gpu.drop_checks import DropChecks
from roicomp.gpu.footprints import STRIP_SIDES
from roicomp.gpu.lowering import FEW_CHANNELS, LowerToGpuLoops
from roicomp.ir.analysis import (
    Access,
    Linear,
    accesses_in,
    function_around,
    index_of,
    loops_in,
    map_accesses,
    map_stores,
    nests_of,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import walk
from roicomp.ir.program import function_of
from roicomp.ir.roles import axis_of, is_plan, kind_of, role_of
from roicomp.ir.simplify import read_in, written_in
from roicomp.passes import Fuse, Inline, Pack
from roicomp.passes.base import NestPass
from roicomp.passes.vectorize import power_of_two_above
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd, taps

WARP, BLOCK, LARGEST_BLOCK = 32, 128, 1024

CHEAP_MAP = 96
"""Ops. A map this small costs less to compute at each read than to launch."""

BIN_LANES, CHANNEL_LANES, PIXEL_LANES = 8, 4, 16
"""Channels that share a thread's taps, where threads lie along bins, channels or a gradient's pixels."""

ITEMS_PER_BLOCK, GATHER_BLOCK = 256, 256

TILE_BYTES = 28 * 1024
"""Of a block's shared memory. The rest is for its plan."""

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
    yield LowerToGpuLoops()


def _is_cheaper_inline(op: taps.MapOp) -> bool:
    only_read = all(isinstance(use.operation, taps.ReadOp) for y in op.results for use in y.uses)
    inside = walk(op)
    plain = not any(isinstance(each, scf.ForOp | taps.ApplyOp) for each in inside)
    return only_read and plain and (len(inside) <= CHEAP_MAP or role_of(op) in ("boxes", "exp"))


def gpu_schedule(function: func.FuncOp, variant: str) -> Iterator[ModulePass]:
    """For a function whose nests are still plain. Apply each pass before asking for the next."""
    # Box nests go first, since a plan that they place has no nest left.
    for nest in sorted(nests_of(function), key=lambda nest: not map_accesses(nest)):
        if nest.parent is None:
            continue
        for each in _schedule_for(nest, variant):
            assert isinstance(each, NestPass)
            if not isinstance(each, Pack) or each.matches(nest):
                yield replace(each, on=nest.option("label"))


def _schedule_for(nest: simd.NestOp, variant: str) -> Schedule:
    if map_stores(nest):
        return _by_pixels(nest)
    if map_accesses(nest):
        return _Gather(nest).schedule(variant)
    if role_of(nest) in ("plan", "reach"):
        return Schedule().gpu_map("bin", blocks="b", size=WARP)
    if role_of(nest) == "box_sets":
        return Schedule().unroll("bit", factor=16).gpu_map("word", "strip", size=WARP)
    return _plain_nest(nest, variant)


def _outer_axes(nest: simd.NestOp) -> list[str]:
    """The loops over the elements that a nest writes."""
    last = [access for access in accesses_in(nest) if isinstance(access, memref.StoreOp)][-1:]
    return [axis_of(loop) for loop in loops_in(nest) if any(map(loop.is_ancestor, last))]


def _runs_along(access: Access, loop: scf.ForOp) -> bool:
    steps = (Linear.of(position).terms.get(index_of(loop)) for position in access.indices)
    return (1, 1) in zip(steps, Buffer(access.memref).strides)


def _plain_nest(nest: simd.NestOp, variant: str) -> Schedule:
    """A block for each long sum that runs along memory, or else a thread for each element."""
    outer = _outer_axes(nest)
    for loop in loops_in(nest):
        long = (upper_bound(loop.ub) or LONG_SUM) >= LONG_SUM and (variant != "tiny" or not outer)
        reads = [access for access in accesses_in(loop) if access.parent_op() is loop]
        if kind_of(loop) == "reduce" and long and any(_runs_along(read, loop) for read in reads):
            size = LARGEST_BLOCK if variant == "long" or not outer else 2 * BLOCK
            return Schedule().gpu_map(axis_of(loop), blocks=outer, size=size)
    return Schedule().gpu_map(*outer) if outer else Schedule()


def _by_pixels(nest: simd.NestOp) -> Schedule:
    """A gradient. A warp takes the pixels that share a list of boxes, and each thread a run of channels."""
    (store,), loops = map_stores(nest), loops_in(nest)
    channels = Buffer(store.memref).shape[0] or 1
    # In a position-sensitive op each channel has its own bin, so channels share no work.
    shared = any(axis_of(loop) == "scan" for loop in loops)
    lanes = min(PIXEL_LANES if shared else 1, power_of_two_above(channels))
    warps = min(BLOCK // WARP, -(-channels // lanes))
    schedule = Schedule().tile("y", STRIP_SIDES[1]).tile("x", STRIP_SIDES[2])
    schedule = schedule.tile("c", lanes * warps).tile("c_i", lanes)
    schedule = schedule.interchange("n", "c_o", "y_o", "x_o", "c_i_o", "y_i", "x_i", "c_i_i")
    schedule = schedule.unroll("scan", factor=8) if shared else schedule
    schedule = schedule.vectorize("c_i_i", lanes) if lanes > 1 else schedule
    return schedule.gpu_map("c_i_o", "y_i", "x_i", blocks=("n", "c_o", "y_o", "x_o"), size=warps * WARP)


class _Gather:
    def __init__(self, nest: simd.NestOp):
        self.loops, taps = {axis_of(loop): loop for loop in loops_in(nest)}, map_accesses(nest)
        self.outer = _outer_axes(nest)
        self.bins = [axis for axis in self.outer if axis not in ("r", "c")]
        self.bin_count = math.prod(map(self.length, self.bins))
        self.channels = Buffer(taps[0].memref).shape[0] or 1
        self.channels_last = Buffer(taps[0].memref).strides[0] == 1
        self.position_sensitive = self.channels != self.length("c")
        self.others = [access for access in accesses_in(nest) if access not in taps]
        plans = filter(is_plan, nests_of(function_around(nest)))
        self.has_lists = any(written_in(plan) & read_in(nest) for plan in plans)

    def length(self, axis: str) -> int:
        return (upper_bound(self.loops[axis].ub) or 1) if axis in self.loops else 1

    def schedule(self, variant: str) -> Schedule:
        if self.position_sensitive or self.channels <= FEW_CHANNELS or "c" not in self.outer:
            return self.thread_per_bin()
        # A few boxes need every thread that they can get.
        few = variant == "sparse" or self.length("p") * self.length("q") <= FEW_BINS
        if self.channels_last:
            return self.across_channels(1 if few else CHANNEL_LANES)
        return self.across_bins(2 if few else BIN_LANES)

    def overlapped(self) -> Schedule:
        """Several of a long row's loads at once."""
        long = upper_bound(self.loops["j"].ub) is None and kind_of(self.loops["j"]) == "reduce"
        few_bins = self.length("p") * self.length("q") <= FEW_BINS
        return Schedule().unroll("j", factor=4) if long and (few_bins or not self.has_lists) else Schedule()

    def planned(self) -> Schedule:
        """Each block builds its box's plan in shared memory."""
        return Schedule().place_plan("r") if self.has_lists else Schedule()

    def thread_per_bin(self) -> Schedule:
        """Few channels: a thread computes all of them for one bin."""
        if self.position_sensitive or self.channels == 1 or "c" not in self.outer or not self.bins:
            return self.overlapped().gpu_map(*self.outer)
        schedule = Schedule().interchange("r", *self.bins, "c").vectorize("c")
        return schedule.gpu_map("r", *self.bins)

    def across_bins(self, lanes: int) -> Schedule:
        """NCHW: a block for each run of channels and box. Its threads take neighbouring bins."""
        groups = min(max(ITEMS_PER_BLOCK // self.bin_count, 1), -(-self.channels // lanes))
        groups = 1 << groups.bit_length() - 1
        schedule = Schedule().tile("c", groups * lanes).interchange("c_o", "r", "c_i", *self.bins)
        schedule = schedule.tile("c_i", lanes).interchange("c_i_o", *self.bins, "c_i_i")
        schedule = schedule.then(self.overlapped(), self.planned()).vectorize("c_i_i", lanes)
        size = _block_for(groups * self.bin_count)
        return schedule.gpu_map("c_i_o", *self.bins, blocks=("c_o", "r"), size=size)

    def across_channels(self, lanes: int) -> Schedule:
        """Channels-last: threads take neighbouring channels. An NCHW result turns round in shared memory."""
        width = min(lanes * WARP, power_of_two_above(self.channels))
        channel = self.loops["c"]
        turns = [x for x in self.others if index_of(channel) in x.indices and not _runs_along(x, channel)]
        bytes_per_channel = self.bin_count * sum(
            max(4, Buffer(access.memref).element.size) for access in turns
        )
        while turns and width > WARP // 2 and width * bytes_per_channel > TILE_BYTES:
            width //= 2
        schedule = Schedule().tile("c", width).interchange("c_o", "r", *self.bins, "c_i")
        schedule = schedule.then(self.overlapped(), self.planned())
        if turns and width * bytes_per_channel <= TILE_BYTES:
            schedule = schedule.pack("bins", at="r")
        axis, threads = "c_i", width
        if lanes > 1 and self.channels % width == 0:
            axis, threads = "c_i_i", width // lanes
            schedule = schedule.tile("c_i", threads).interchange("c_i_i", "c_i_o").vectorize("c_i_o", lanes)
        return schedule.gpu_map(
            *self.bins, axis, blocks=("c_o", "r"), size=_block_for(self.bin_count * threads)
        )


def _block_for(items: int) -> int:
    """The fewest whole warps that take these items in the fewest turns."""
    turns = -(-items // GATHER_BLOCK)
    return -(-items // (turns * WARP)) * WARP
