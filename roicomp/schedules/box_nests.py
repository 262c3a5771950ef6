"""Default schedules for nests that gather from maps or scatter to them."""

import os

from xdsl.dialects import memref

from roicomp.backend.targets import Target
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.builder import slice_of
from roicomp.passes.analysis import (
    Linear,
    accesses_in,
    axis_of,
    index_of,
    is_image,
    kind_of,
    loops_in,
    upper_bound,
)
from roicomp.passes.vectorize import power_of_two_above
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd


def T(name, default):
    return int(os.environ.get(name, default))


BANDS = 32


class BoxNest:
    def __init__(self, nest: simd.NestOp, target: Target):
        loops, accesses = loops_in(nest), accesses_in(nest)
        self.target, self.loops = target, {axis_of(loop): loop for loop in loops}
        self.outer = [axis_of(loop) for loop in loops if not loop.iter_args and axis_of(loop) not in "ij"]
        taps = [access for access in accesses if is_image(access.memref)]
        self.scatters = any(isinstance(access, memref.StoreOp) for access in taps)
        self.lanes = target.vector_bits // max(32, Buffer(taps[0].memref).element.bitwidth)
        self.stored = any(isinstance(op, simd.CasesOp) for op in slice_of([self.loops["j"].ub], nest))
        self.separable = self.stored and not self.scatters and kind_of(self.loops["i"]) == "reduce"
        self.channels = self.length("c")
        channel = Linear.of(taps[0].indices[0]).terms
        self.position_sensitive = any(
            index_of(self.loops[axis]) in channel for axis in "pq" if axis in self.loops
        )
        self.channels_last = (
            all(Buffer(tap.memref).strides[0] == 1 for tap in taps) and not self.position_sensitive
        )
        self.bins_strided = any(self.strides_channels(access) for access in accesses if access not in taps)

    def length(self, axis: str) -> int:
        return (upper_bound(self.loops[axis].ub) or 1) if axis in self.loops else 1

    def strides_channels(self, access: memref.LoadOp | memref.StoreOp) -> bool:
        """Whether an array has bins that `pack` can stage, and channels that do not lie along memory."""
        moving = {
            axis: stride * terms[index_of(loop)] if stride else None
            for terms, stride in zip(
                (Linear.of(v).terms for v in access.indices), Buffer(access.memref).strides
            )
            for axis, loop in self.loops.items()
            if axis in "cpq" and index_of(loop) in terms
        }
        return len(moving) > 1 and moving.get("c", 1) != 1

    def schedule(self, variant: str) -> Schedule:
        if "c" not in self.loops:
            return Schedule().parallelize("r") if self.outer[0] == "r" else Schedule()
        few = self.channels <= self.lanes // 4 or self.channels == 1
        if self.position_sensitive and "q" in self.outer and "p" in self.outer:
            return self.bin_by_bin(variant)
        if (
            self.separable
            and "p" in self.loops
            and "q" in self.loops
            and (few or (variant == "sparse" and not self.channels_last))
        ):
            return self.along_rows()
        if self.channels_last and not self.scatters:
            return self.in_place()
        return self.packed(whole_maps=variant == "dense")

    def channel_tile(self, vectors: int) -> int:
        """As many lanes as the channels fill with little padding."""
        width = min(vectors * self.lanes, power_of_two_above(self.channels))
        while width > self.lanes and -self.channels % width > self.channels // 8:
            width //= 2
        return width

    def inner(self, *first: str) -> list[str]:
        return [*first, "c_i", *(axis for axis in self.outer if axis not in ("r", "c"))]

    def across_channels(self, schedule: Schedule, width: int, stage_bins: bool = True) -> Schedule:
        """From a nest with loops r and c_i: stage the box's bins, unroll its taps and put channels in lanes."""
        staged = (
            stage_bins
            and self.bins_strided
            and width > 1
            and self.length("p") * self.length("q") * width <= 2**18
        )
        if staged:
            schedule = schedule.pack("bins", at="r")
            if "p" in self.loops and T("PF", 1):
                schedule = schedule.prefetch("r", "p")
        if self.stored and kind_of(self.loops["i"]) != "ordered" and T("UN", 1):
            schedule = schedule.unroll("i", "j") if T("UN", 1) == 1 else schedule.unroll("j")
        self.staged = staged
        return schedule.vectorize("c_i", width) if width > 1 else schedule

    def packed(self, whole_maps: bool) -> Schedule:
        """Copy a block of channels to [H, W, block], for a whole image or for one box's window."""
        width = self.channel_tile(T("V", 1 if self.stored else 4))
        schedule = Schedule().tile("c", width)
        if whole_maps:
            schedule = (
                schedule.group(T("B", BANDS)).interchange(*self.inner("n", "c_o", "r")).pack("maps", at="c_o")
            )
        else:
            schedule = schedule.interchange(*self.inner("c_o", "r")).pack("maps", at="r")
        schedule = self.across_channels(schedule, width).expand_copies(self.lanes)
        return schedule.parallelize(
            *(("n", "c_o") if whole_maps else ("c_o",) if self.scatters else ("c_o", "r"))
        )

    def in_place(self) -> Schedule:
        """Channels already lie along memory."""
        width = self.channel_tile(T("V", 4))
        schedule = Schedule().tile("c", width).sort(T("B", BANDS))
        if self.bins_strided or "q" not in self.outer or T("CO", 0):
            schedule = schedule.interchange(*self.inner("r", "c_o"))
        else:
            schedule = schedule.interchange("r", "p", "q", "c_o", "c_i")
        if self.bins_strided:
            schedule = schedule.pack("bins", at="c_o")
        if self.stored:
            schedule = schedule.unroll("i", "j")
        schedule = schedule.vectorize("c_i", width)
        if self.bins_strided:
            schedule = schedule.expand_copies(self.lanes)
        elif T("ST", 1):
            schedule = schedule.stream(T("MB", 24))
        return schedule.parallelize("r")

    def along_rows(self) -> Schedule:
        schedule = Schedule().place_plan("r").tile("p", T("PT", 16)).tile("q", self.lanes)
        schedule = schedule.interchange("r", "c", "p_o", "q_o", "p_i", "q_i").separate("p_o")
        schedule = schedule.interchange("x", "row_p_i") if T("XI", 1) else schedule
        schedule = schedule.unroll("i", at="p_o").unroll("j", at="p_o")
        return schedule.vectorize("x", self.lanes).vectorize("q_i", self.lanes).parallelize("r")

    def bin_by_bin(self, variant: str) -> Schedule:
        width = self.channel_tile(1)
        schedule = (
            Schedule()
            .tile("c", width)
            .group()
            .interchange("n", "c_o", "p", "q", "r", "c_i")
            .pack("maps", at="q")
        )
        return (
            self.across_channels(schedule, width, stage_bins=False)
            .expand_copies(self.lanes)
            .parallelize("n", "c_o", "p")
        )
