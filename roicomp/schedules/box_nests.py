"""Default schedules for nests that gather from maps or scatter to them."""

import os

from xdsl.dialects import memref

from roicomp.backend.targets import Target
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.builder import slice_of
from roicomp.passes.analysis import (
    Access,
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
        stores = [access for access in accesses if isinstance(access, memref.StoreOp)]
        self.writes_along_channels = all(self.runs_along_channels(store) for store in stores)

    def length(self, axis: str) -> int:
        return (upper_bound(self.loops[axis].ub) or 1) if axis in self.loops else 1

    def runs_along_channels(self, access: Access) -> bool:
        channel = index_of(self.loops["c"]) if "c" in self.loops else None
        return any(
            v is channel and stride == 1 for v, stride in zip(access.indices, Buffer(access.memref).strides)
        )

    def schedule(self, variant: str) -> Schedule:
        few = self.channels <= max(self.lanes // 4, 1)
        by_rows = self.separable and not self.position_sensitive and {"r", "c", "p", "q"} <= set(self.loops)
        if by_rows and (few or (variant == "sparse" and not self.channels_last)):
            return self.along_rows()
        if "c" not in self.loops:
            return Schedule().parallelize(self.outer[0])
        if self.position_sensitive and {"p", "q"} <= set(self.outer):
            return self.bin_by_bin()
        if self.channels_last and not self.scatters:
            return self.in_place()
        return self.packed(whole_maps=variant == "dense")

    def channel_tile(self, vectors: int) -> int:
        """As many lanes as the channels fill with little padding."""
        width = min(vectors * self.lanes, power_of_two_above(self.channels))
        while width > self.lanes and -self.channels % width > self.channels // 8:
            width //= 2
        return width

    def order(self, *first: str) -> list[str]:
        return [*first, *(axis for axis in self.outer if axis not in ("r", "c", *first))]

    def across_channels(self, width: int) -> Schedule:
        """Unroll the taps and put channels in lanes."""
        schedule = Schedule()
        if self.stored and kind_of(self.loops["i"]) != "ordered" and T("UN", 1):
            schedule = schedule.unroll("i", "j") if T("UN", 1) == 1 else schedule.unroll("j")
        if width > 1:
            schedule = schedule.vectorize("c_i", width)
        return schedule.expand_copies(self.lanes)

    def packed(self, whole_maps: bool) -> Schedule:
        """Copy a block of channels to [H, W, block], for a whole image or for one box's window."""
        width = self.channel_tile(T("V", 1 if self.stored else 4))
        schedule = Schedule().tile("c", width)
        if whole_maps:
            schedule = schedule.group(T("B", BANDS)).interchange(*self.order("n", "c_o", "r", "c_i"))
            schedule, shared = schedule.pack("maps", at="c_o"), ["n", "c_o"]
        else:
            schedule = schedule.interchange(*self.order("c_o", "r", "c_i")).pack("maps", at="r")
            shared = ["c_o"] if self.scatters else ["c_o", "r"]
        schedule = schedule.pack("bins", at="r")
        if T("PF", 1):
            schedule = schedule.prefetch("r", "p")
        return schedule.then(self.across_channels(width)).parallelize(*shared)

    def in_place(self) -> Schedule:
        """Channels already lie along memory."""
        width = self.channel_tile(T("V", 4))
        schedule = Schedule().tile("c", width).sort(T("B", BANDS))
        if self.writes_along_channels and not T("CO", 0):
            schedule = schedule.interchange(*self.order("r"), "c_o", "c_i").then(self.across_channels(width))
            return schedule.stream(T("MB", 24)).parallelize("r")
        schedule = schedule.interchange(*self.order("r", "c_o", "c_i")).pack("bins", at="c_o")
        return (
            schedule.prefetch("c_o", "p")
            .then(self.across_channels(width))
            .stream(T("MB", 24))
            .parallelize("r")
        )

    def along_rows(self) -> Schedule:
        schedule = Schedule().tile("p", T("PT", 16))
        if {"p", "q"} <= set(self.outer):
            schedule, columns = (
                schedule.tile("q", self.lanes).interchange("r", "c", "p_o", "q_o", "p_i", "q_i"),
                "q_i",
            )
        else:
            columns = "q"
        schedule = schedule.place_plan("r").separate("p_o")
        schedule = schedule.interchange("x", "row_p_i") if T("XI", 1) else schedule
        schedule = schedule.unroll("i", at="p_o").unroll("j", at="p_o")
        return schedule.vectorize("x", self.lanes).vectorize(columns, self.lanes).parallelize("r")

    def bin_by_bin(self) -> Schedule:
        width = self.channel_tile(1)
        schedule = Schedule().tile("c", width).group().interchange("n", "c_o", "p", "q", "r", "c_i")
        return schedule.pack("maps", at="q").then(self.across_channels(width)).parallelize("n", "c_o", "p")
