"""PyTorch support: modules, and the patch for other libraries. The ops in `roicomp` itself take tensors.

Importing this registers `torch.ops.roicomp.run`, which exported programs need before they are loaded.
"""

from roicomp.torch.versions import require_supported_torch

try:
    from roicomp.torch import dispatch  # noqa: F401
    from roicomp.torch.modules import (
        MultiScaleRoIAlign,
        PreciseRoIPool,
        PSRoIAlign,
        PSRoIPool,
        RoIAlign,
        RoIAlignRotated,
        RoIPool,
        SpatialSoftArgmax,
    )
    from roicomp.torch.patches.installing import is_patched, patch, patched, unpatch
except (AttributeError, ImportError, TypeError):
    require_supported_torch()
    raise

__all__ = [
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "PreciseRoIPool",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIPool",
    "SpatialSoftArgmax",
    "is_patched",
    "patch",
    "patched",
    "unpatch",
]
