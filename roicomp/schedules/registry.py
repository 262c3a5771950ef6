"""The one list of passes. `Schedule`, the commands and the plug-in for xDSL's tools all follow it.

Every xDSL tool in the environment loads this, so it names the passes without importing them.
"""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, TypeVar

from roicomp.errors import ScheduleError

if TYPE_CHECKING:
    from xdsl.passes import ModulePass

SCHEDULING = {
    "roi-fuse": "passes.tensors.fuse:Fuse",
    "roi-inline": "passes.tensors.inline:Inline",
    "roi-inline-operands": "passes.tensors.inline_operands:InlineOperands",
    "roi-collapse": "passes.tensors.collapse:Collapse",
    "roi-relayout": "passes.tensors.relayout:Relayout",
    "roi-add-at-argmax": "passes.tensors.add_at_argmax:AddAtArgmax",
    "roi-widen-sums": "passes.tensors.widen_sums:WidenSums",
    "roi-join": "passes.loops.join:Join",
    "roi-collapse-loops": "passes.loops.collapse_loops:CollapseLoops",
    "roi-tile": "passes.loops.tile:Tile",
    "roi-interchange": "passes.loops.interchange:Interchange",
    "roi-sort": "passes.sampling.sort:Sort",
    "roi-sort-rows": "passes.sampling.sort:SortRows",
    "roi-group": "passes.sampling.sort:Group",
    "roi-place-plan": "passes.sampling.place_plan:PlacePlan",
    "roi-own-rows": "passes.threads.own_rows:OwnRows",
    "roi-pack": "passes.memory.pack:Pack",
    "roi-pack-shared": "passes.memory.pack_shared:PackShared",
    "roi-precompute": "passes.sampling.precompute:Precompute",
    "roi-separate": "passes.sampling.separate:Separate",
    "roi-separate-transposed": "passes.sampling.separate_transposed:SeparateTransposed",
    "roi-partition": "passes.loops.partition:Partition",
    "roi-unswitch": "passes.loops.unswitch:Unswitch",
    "roi-specialize": "passes.loops.specialize:Specialize",
    "roi-unroll": "passes.loops.unroll:Unroll",
    "roi-vectorize": "passes.vectors.vectorize:Vectorize",
    "roi-peel": "passes.vectors.peel:Peel",
    "roi-coalesce": "passes.vectors.coalesce:Coalesce",
    "roi-prefetch": "passes.memory.prefetch:Prefetch",
    "roi-prefetch-image": "passes.memory.prefetch_image:PrefetchImage",
    "roi-write-behind": "passes.memory.write_behind:WriteBehind",
    "roi-expand-copies": "passes.memory.expand_copies:ExpandCopies",
    "roi-stream": "passes.memory.stream:Stream",
    "roi-split-for-threads": "passes.threads.split_for_threads:SplitForThreads",
    "roi-parallelize": "passes.threads.parallelize:Parallelize",
    "roi-own-output": "gpu.passes.own_output:OwnOutput",
    "roi-stage-plan": "gpu.passes.stage_plan:StagePlan",
    "roi-gpu-map": "gpu.passes.gpu_map:GpuMap",
}
"""Each is a method of `Schedule`: roi-place-plan is `place_plan`."""

PASSES = SCHEDULING | {
    "roi-default": "schedules.pipeline:Default",
    "roi-to-taps": "lowering.to_taps:LowerToTaps",
    "roi-to-loops": "lowering.to_loops:LowerToLoops",
    "roi-blank-bad-boxes": "gpu.passes.blank_bad_boxes:BlankBadBoxes",
    "roi-drop-checks": "gpu.passes.drop_checks:DropChecks",
    "roi-to-gpu-loops": "gpu.lowering.to_loops:LowerToGpuLoops",
}
"""With the default schedule, and the lowerings, which a pipeline may name but the compiler adds by itself."""

Passes = dict[str, Callable[[], "type[ModulePass]"]]
PassT = TypeVar("PassT", bound="type[ModulePass]")

_users: Passes = {}


def find_pass(name: str) -> "type[ModulePass]":
    return resolve_name(f"roicomp.{PASSES[name]}")


def our_passes() -> Passes:
    return {name: partial(find_pass, name) for name in PASSES}


def all_passes() -> Passes:
    """Ours, the user's, and those of xDSL and of its other plug-ins."""
    from xdsl.universe import Universe

    return Universe.get_multiverse().all_passes | _users | our_passes()


def register_pass(kind: PassT) -> PassT:
    """Let pipelines name a pass of your own. It works as a decorator, and replaces any earlier namesake."""
    if kind.name in PASSES:
        raise ScheduleError(f"roicomp has a pass called {kind.name}; give yours another name")
    _users[kind.name] = lambda: kind
    return kind
