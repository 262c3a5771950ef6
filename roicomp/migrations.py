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
    "roicomp.passes.blank_bad_boxes": "roicomp.gpu.blank_bad_boxes",
    "roicomp.passes.gpu_map": "roicomp.gpu.gpu_map",
    "roicomp.passes.own_output": "roicomp.gpu.own_output",
    "roicomp.passes.stage_plan": "roicomp.gpu.stage_plan",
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
