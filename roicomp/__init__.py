"""A compiler for region-of-interest ops, built on xDSL and llvmlite."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from roicomp.runtime import installation as _installation  # noqa: F401

# isort: split
# That import comes first, since it notes the state of the files that the others are loaded from.
from roicomp import migrations, plugins  # noqa: F401
from roicomp import ops as frontend  # noqa: F401
from roicomp.errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    GradientError,
    IRError,
    ScheduleError,
    TraceError,
)
from roicomp.ops.box_ops import (
    crop_and_resize,
    deform_roi_pool,
    multiscale_roi_align,
    precise_roi_pool,
    ps_roi_align,
    ps_roi_pool,
    roi_align,
    roi_align_backward,
    roi_align_rotated,
    roi_pool,
)
from roicomp.ops.image_ops import paste_masks, resized_crop, warp
from roicomp.ops.nms import nms
from roicomp.ops.point_ops import deformable_attention, grid_sample
from roicomp.ops.spatial_ops import spatial_soft_argmax, spatial_softmax
from roicomp.ops.tensor_ops import concatenate, exp, maximum, minimum, relu, sigmoid, sqrt
from roicomp.runtime.arrays import Spec
from roicomp.runtime.memory import release_memory
from roicomp.trace.functions import interpret, jit
from roicomp.trace.gradients import grad, vjp
from roicomp.trace.precompiling import precompile

if TYPE_CHECKING:
    from roicomp.compiler.driver import Lowered, parse
    from roicomp.runtime.threads import get_num_threads, set_num_threads
    from roicomp.schedules.schedule import Schedule
    from roicomp.workbench.checking import MismatchError, verify
    from roicomp.workbench.profiling import profile
    from roicomp.workbench.timing import benchmark
    from roicomp.workbench.tuning import tune

_LAZY = {
    "Lowered": "roicomp.compiler.driver",
    "parse": "roicomp.compiler.driver",
    "Schedule": "roicomp.schedules.schedule",
    "MismatchError": "roicomp.workbench.checking",
    "verify": "roicomp.workbench.checking",
    "benchmark": "roicomp.workbench.timing",
    "profile": "roicomp.workbench.profiling",
    "tune": "roicomp.workbench.tuning",
    "get_num_threads": "roicomp.runtime.threads",
    "set_num_threads": "roicomp.runtime.threads",
}
"""Names and their modules, imported on first use so that a call to a cached kernel never loads xDSL."""

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Error",
    "GradientError",
    "IRError",
    "Lowered",
    "MismatchError",
    "Schedule",
    "ScheduleError",
    "Spec",
    "TraceError",
    "benchmark",
    "concatenate",
    "crop_and_resize",
    "deform_roi_pool",
    "deformable_attention",
    "exp",
    "get_num_threads",
    "grad",
    "grid_sample",
    "interpret",
    "jit",
    "maximum",
    "minimum",
    "multiscale_roi_align",
    "nms",
    "parse",
    "paste_masks",
    "precise_roi_pool",
    "precompile",
    "profile",
    "ps_roi_align",
    "ps_roi_pool",
    "release_memory",
    "relu",
    "resized_crop",
    "roi_align",
    "roi_align_backward",
    "roi_align_rotated",
    "roi_pool",
    "set_num_threads",
    "sigmoid",
    "spatial_soft_argmax",
    "spatial_softmax",
    "sqrt",
    "tune",
    "verify",
    "vjp",
    "warp",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'roicomp' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
