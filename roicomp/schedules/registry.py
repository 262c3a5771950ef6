"""Every pass, by its name in a pipeline."""

from xdsl.passes import ModulePass

from roicomp.gpu.blank_bad_boxes import BlankBadBoxes
from roicomp.gpu.drop_checks import DropChecks
from roicomp.gpu.gpu_map import GpuMap
from roicomp.gpu.lowering import LowerToGpuLoops
from roicomp.gpu.own_output import OwnOutput
from roicomp.gpu.stage_plan import StagePlan
from roicomp.lowering.to_loops import LowerToLoops
from roicomp.lowering.to_taps import LowerToTaps
from roicomp.passes.collapse import Collapse
from roicomp.passes.expand_copies import ExpandCopies
from roicomp.passes.fuse import Fuse
from roicomp.passes.group import Group, Sort
from roicomp.passes.inline import Inline
from roicomp.passes.interchange import Interchange
from roicomp.passes.join import Join
from roicomp.passes.pack import Pack
from roicomp.passes.parallelize import Parallelize
from roicomp.passes.place_plan import PlacePlan
from roicomp.passes.prefetch import Prefetch
from roicomp.passes.separate import Separate
from roicomp.passes.stream import Stream
from roicomp.passes.tile import Tile
from roicomp.passes.unroll import Unroll
from roicomp.passes.vectorize import Vectorize
from roicomp.passes.widen_sums import WidenSums

PASSES: dict[str, type[ModulePass]] = {
    each.name: each
    for each in (
        LowerToTaps,
        Fuse,
        Inline,
        Collapse,
        WidenSums,
        LowerToLoops,
        Join,
        Tile,
        Interchange,
        Sort,
        Group,
        PlacePlan,
        Pack,
        Separate,
        Unroll,
        Vectorize,
        Prefetch,
        ExpandCopies,
        Stream,
        Parallelize,
        BlankBadBoxes,
        OwnOutput,
        StagePlan,
        GpuMap,
        DropChecks,
        LowerToGpuLoops,
    )
}
