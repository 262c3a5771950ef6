from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from roicomp.ir.builder import building
from roicomp.ir.program import make_labels_unique
from roicomp.ir.tensors import Tensor
from roicomp.passes.base import TapsPass
from roicomp_dialects import taps
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import walk


def planar_maps(op: Operation) -> list[SSAValue]:
    """The maps that an op samples, other than those whose channels lie along memory."""
    readers = [inner for inner in walk(op) if isinstance(inner, taps.PixelOp | taps.GatherOp)]
    maps = dict.fromkeys(level for reader in readers for level in reader.maps)
    return [level for level in maps if layout_of(level) not in ("channels_last", "strided_channels")]


@dataclass(frozen=True)
class Relayout(TapsPass):
    """Make the op with this `label` sample a channels-last copy of its maps, which all threads share.

    y = map { gather x }  ->  t = channels-last copy of x;  y = map { gather t }
    """

    name = "roi-relayout"

    label: str

    def rewrite(self, function: func.FuncOp) -> None:
        nests = [op for op in function.body.ops if isinstance(op, taps.MapOp | taps.FillOp)]
        ops = {op.option("label"): op for op in nests if planar_maps(op)}
        if self.label not in ops:
            self.refuse(f"the ops that sample planar maps are {', '.join(ops) or 'none'}")
        op = ops[self.label]
        for level in planar_maps(op):
            with building(op):
                copy = Tensor.of(level).copied("channels_last").ssa
            level.replace_uses_with_if(copy, lambda use: op.is_ancestor(use.operation))
        make_labels_unique(list(function.body.ops))
