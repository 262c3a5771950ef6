"""The second lowering, for a GPU. It keeps every plan small, and has no nest that must run on one thread."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Block

from roicomp.errors import ScheduleError
from roicomp.gpu.lowering.pixel_sums import PixelSums
from roicomp.gpu.lowering.plans import BinLists
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import known_int
from roicomp.ir.roles import role_of
from roicomp.lowering.loops.accumulation import adds_own_bin, only_add
from roicomp.lowering.loops.plans import InlinePlan, Plan, can_store
from roicomp.lowering.to_loops import LoopLowering, LowerToLoops, allocate_results
from roicomp_dialects import taps
from roicomp_dialects.syntax import shape_of

THREAD_CHANNELS = 8
"""With no more channels than these, one thread computes them all."""

LIST_ROOM, MOST_LISTS = 256, 64
"""The taps and the bins of one box along one axis, in a block's shared memory."""


@dataclass(frozen=True)
class LowerToGpuLoops(LowerToLoops):
    """Like roi-to-loops, but each bin lists its own taps, and a gradient is a sum for each pixel."""

    name = "roi-to-gpu-loops"
    stage: ClassVar[str] = "taps"

    def lowering(self) -> LoopLowering:
        return _GpuLowering()


class _GpuLowering(LoopLowering):
    def plan_for(self, op: taps.PlanOp) -> Plan:
        """Lists pay only where many channels share them."""
        users = [use.operation for use in op.result.uses]
        shared = any(isinstance(user, taps.GatherOp) and _shares_bins(user) for user in users)
        fits = can_store(op) and known_int(op.bins[0]) in range(MOST_LISTS + 1)
        return BinLists(op, LIST_ROOM) if shared and fits else InlinePlan(op)

    def fill(self, op: taps.FillOp) -> list[Buffer]:
        if role_of(op) == "serial":
            raise ScheduleError(
                "a GPU cannot run sequential code, such as that of rc.nms. Move that step's arrays to the CPU"
            )
        return super().fill(op)

    def accumulate(self, op: taps.AccumulateOp) -> list[Buffer]:
        scatter = only_add(op)
        if not isinstance(scatter, taps.ScatterOp):
            raise ScheduleError("a GPU cannot add straight to a saved argmax. Leave out add_at_argmax")
        if not adds_own_bin(op, scatter):
            raise ScheduleError(
                f"{op.option('label')}: CUDA has no gradient for this op's features yet. Run it on the CPU"
            )
        results = allocate_results(op)
        PixelSums(op, scatter, results).emit()
        return results


def _shares_bins(gather: taps.GatherOp) -> bool:
    """Whether a loop runs many channels through the same bin."""
    return isinstance(gather.channel.owner, Block) and (shape_of(gather.maps[0])[1] or 0) > THREAD_CHANNELS
