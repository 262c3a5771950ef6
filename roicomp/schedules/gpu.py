"""Default schedules for GPUs. Their one aim is that neighbouring threads touch neighbouring memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects import func, memref, scf
from xdsl.passes import ModulePass

from roicomp.errors import ScheduleError
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.tidy import is_plan
from roicomp.passes import Pack, StagePlan
from roicomp.passes.analysis import (
    Access,
    Linear,
    accesses_in,
    axis_of,
    index_of,
    kind_of,
    loops_in,
    map_accesses,
    map_stores,
    nests_of,
    upper_bound,
)
from roicomp.passes.base import NestPass
from roicomp.passes.vectorize import power_of_two_above
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd

WARP = 32
BLOCK = 128
FEW_CHANNELS = 8
LANES = 4
"""Channels to a thread. They share the work of reading the plan."""
ITEMS_PER_BLOCK = 512
TILE_BYTES = 28 * 1024
"""Of a block's shared memory. The rest is for its plan."""
LONG_SUM = 256
"""Terms. A shorter sum would leave most of a block's threads idle."""


def gpu_schedule(function: func.FuncOp, variant: str) -> Iterator[ModulePass]:
    """For a function whose nests are still plain. Apply each pass before asking for the next."""
    done: set[simd.NestOp] = set()
    # Box nests go first, since owning a gradient's output removes some nests and adds others.
    while waiting := [nest for nest in nests_of(function) if nest not in done]:
        nest = max(waiting, key=lambda nest: bool(map_accesses(nest)))
        done.add(nest)
        chosen = _BoxNest(nest).schedule(variant) if map_accesses(nest) else _plain_nest(nest, variant)
        for each in chosen:
            assert isinstance(each, NestPass)
            if not isinstance(each, Pack | StagePlan) or each.matches(nest):
                yield replace(each, on=nest.option("label"))


def _outer_axes(nest: simd.NestOp) -> list[str]:
    """The loops over the elements that a nest writes."""
    last = [access for access in accesses_in(nest) if isinstance(access, memref.StoreOp)][-1:]
    loops = [loop for loop in loops_in(nest) if any(map(loop.is_ancestor, last))]
    return list(map(axis_of, loops[:1] if is_plan(nest) else loops))


def _runs_along(access: Access, loop: scf.ForOp) -> bool:
    steps = (Linear.of(position).terms.get(index_of(loop)) for position in access.indices)
    return (1, 1) in zip(steps, Buffer(access.memref).strides)


def _plain_nest(nest: simd.NestOp, variant: str) -> Schedule:
    """A block for each long sum that runs along memory, or else a thread for each element."""
    outer = _outer_axes(nest)
    for loop in loops_in(nest):
        length = upper_bound(loop.ub) or LONG_SUM
        long = length >= LONG_SUM and (variant == "dense" or not outer)
        reads = [access for access in accesses_in(loop) if access.parent_op() is loop]
        if kind_of(loop) == "reduce" and long and any(_runs_along(read, loop) for read in reads):
            return Schedule().gpu_map(axis_of(loop), blocks=outer, size=BLOCK)
    # Boxes are few and their plans slow, so small blocks spread them over more of the GPU.
    return Schedule().gpu_map(*outer, size=WARP if is_plan(nest) else BLOCK) if outer else Schedule()


class _BoxNest:
    def __init__(self, nest: simd.NestOp):
        self.loops, taps = {axis_of(loop): loop for loop in loops_in(nest)}, map_accesses(nest)
        self.outer = _outer_axes(nest)
        self.bins = [axis for axis in self.outer if axis not in ("r", "c")]
        self.bin_count = math.prod(map(self.length, self.bins))
        self.channels = Buffer(taps[0].memref).shape[0] or 1
        self.position_sensitive = self.channels != self.length("c")
        self.others = [access for access in accesses_in(nest) if access not in taps]
        written = map_stores(nest)
        self.scatters, self.channels_last = bool(written), Buffer((written or taps)[0].memref).strides[0] == 1

    def length(self, axis: str) -> int:
        return (upper_bound(self.loops[axis].ub) or 1) if axis in self.loops else 1

    def schedule(self, variant: str) -> Schedule:
        few = self.position_sensitive or self.channels <= FEW_CHANNELS
        if self.scatters and "j" not in self.loops:
            raise ScheduleError("a GPU cannot scatter straight to saved winners. Leave out the saved operand")
        if self.scatters:
            return self.own_pixels() if few else self.own_tiles()
        if few or "c" not in self.outer:
            return self.thread_per_bin()
        # A few boxes need every thread that they can get.
        lanes = LANES if variant == "dense" else 1
        return self.across_channels(lanes) if self.channels_last else self.across_bins(lanes)

    def thread_per_bin(self) -> Schedule:
        """Few channels: a thread computes all of them for one bin."""
        if self.position_sensitive or self.channels == 1 or "c" not in self.outer:
            return Schedule().gpu_map(*self.outer)
        schedule = Schedule().interchange("r", *self.bins, "c").vectorize("c")
        return schedule.gpu_map("r", *self.bins)

    def across_bins(self, lanes: int) -> Schedule:
        """NCHW: a block for each box and run of channels. Its threads take neighbouring bins."""
        groups = min(power_of_two_above(ITEMS_PER_BLOCK // self.bin_count), BLOCK)
        schedule = Schedule().tile("c", groups * lanes).interchange("r", "c_o", "c_i", *self.bins)
        schedule = schedule.stage_plan("c_o").tile("c_i", lanes).interchange("c_i_o", *self.bins, "c_i_i")
        schedule = schedule.vectorize("c_i_i", lanes) if lanes > 1 else schedule
        return schedule.gpu_map("c_i_o", *self.bins, blocks=("r", "c_o"))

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
        schedule = Schedule().tile("c", width).interchange("r", "c_o", *self.bins, "c_i").stage_plan("c_o")
        if turns and width * bytes_per_channel <= TILE_BYTES:
            schedule = schedule.pack("bins", at="c_o")
        in_lanes, axis, threads = self.in_lanes(width, lanes)
        size = min(2 * BLOCK, max(WARP, power_of_two_above(self.bin_count * threads)))
        return schedule.then(in_lanes).gpu_map(*self.bins, axis, blocks=("r", "c_o"), size=size)

    def in_lanes(self, width: int, lanes: int) -> tuple[Schedule, str, int]:
        """Give a thread channels that lie a warp apart. Also gives the threads' axis, and its length."""
        lanes = min(lanes, width // WARP)
        if lanes < 2 or self.channels % width:
            return Schedule(), "c_i", width
        schedule = Schedule().tile("c_i", width // lanes).interchange("c_i_i", "c_i_o")
        return schedule.vectorize("c_i_o", lanes), "c_i_i", width // lanes

    def own_tiles(self) -> Schedule:
        """A block sums a tile in shared memory. Its threads differ only in channel, so they never diverge."""
        width = min(BLOCK, power_of_two_above(self.channels))
        in_lanes, axis, threads = self.in_lanes(width, 2)
        schedule = Schedule().own_output(4, 8, width).then(in_lanes)
        return schedule.gpu_map(axis, blocks=("n", "y_o", "x_o", "c_o"), size=max(threads, WARP))

    def own_pixels(self) -> Schedule:
        """Few channels share a bin, so a thread sums one pixel."""
        width = 1 if self.position_sensitive else self.channels
        schedule = Schedule().own_output(1, 1, width)
        schedule = schedule.vectorize("c_i") if width > 1 else schedule
        if not self.channels_last:
            schedule = schedule.interchange("c_o", "y_o", "x_o")
        return schedule.gpu_map("n", "y_o", "x_o", "c_o")
