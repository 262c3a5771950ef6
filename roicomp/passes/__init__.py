"""The scheduling passes. Each is an ordinary xDSL pass that works alone on parsed text."""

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

__all__ = [
    "Collapse",
    "ExpandCopies",
    "Fuse",
    "Group",
    "Inline",
    "Interchange",
    "Join",
    "Pack",
    "Parallelize",
    "PlacePlan",
    "Prefetch",
    "Separate",
    "Sort",
    "Stream",
    "Tile",
    "Unroll",
    "Vectorize",
    "WidenSums",
]
