"""Aliases for modules that have moved since a release, since pickles name their classes by module."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "roicomp.frontend": "roicomp.ops",
    "roicomp.frontend.functions": "roicomp.trace.functions",
    "roicomp.frontend.gradients": "roicomp.trace.gradients",
    "roicomp.passes.blank_bad_boxes": "roicomp.gpu.passes.blank_bad_boxes",
    "roicomp.passes.collapse": "roicomp.passes.tensors.collapse",
    "roicomp.passes.expand_copies": "roicomp.passes.memory.expand_copies",
    "roicomp.passes.fuse": "roicomp.passes.tensors.fuse",
    "roicomp.passes.gpu_map": "roicomp.gpu.passes.gpu_map",
    "roicomp.passes.group": "roicomp.passes.sampling.sort",
    "roicomp.passes.inline": "roicomp.passes.tensors.inline",
    "roicomp.passes.interchange": "roicomp.passes.loops.interchange",
    "roicomp.passes.join": "roicomp.passes.loops.join",
    "roicomp.passes.own_output": "roicomp.gpu.passes.own_output",
    "roicomp.passes.pack": "roicomp.passes.memory.pack",
    "roicomp.passes.parallelize": "roicomp.passes.threads.parallelize",
    "roicomp.passes.place_plan": "roicomp.passes.sampling.place_plan",
    "roicomp.passes.prefetch": "roicomp.passes.memory.prefetch",
    "roicomp.passes.separate": "roicomp.passes.sampling.separate",
    "roicomp.passes.stage_plan": "roicomp.gpu.passes.stage_plan",
    "roicomp.passes.stream": "roicomp.passes.memory.stream",
    "roicomp.passes.tile": "roicomp.passes.loops.tile",
    "roicomp.passes.unroll": "roicomp.passes.loops.unroll",
    "roicomp.passes.vectorize": "roicomp.passes.vectors.vectorize",
    "roicomp.passes.widen_sums": "roicomp.passes.tensors.widen_sums",
    "roicomp.runtime.cuda_driver": "roicomp.gpu.driver",
}


class MovedModules:
    """An import hook that gives a moved module under its old name."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


sys.meta_path.insert(0, MovedModules())
