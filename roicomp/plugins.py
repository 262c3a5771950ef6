"""The array libraries that roicomp knows. Each one's support is imported when its arrays first arrive.

The packages below know only `Adapter`, so this is the one place that names those above them.
"""

from types import ModuleType

from roicomp.runtime.adapters import LIBRARIES, Adapter
from roicomp.trace import pytorch


def _torch() -> Adapter:
    from roicomp.torch.adapter import TORCH

    return TORCH


def _cupy() -> Adapter:
    from roicomp.gpu.cupy import CUPY

    return CUPY


def _jax() -> Adapter:
    from roicomp.jax.adapter import JAX

    return JAX


def _dynamo() -> ModuleType:
    """torch.compile reads this function's bytecode. It can follow `import`, but not `import_module`."""
    import roicomp.torch.dynamo.calls as calls

    return calls


LIBRARIES["torch", "Tensor"] = _torch
LIBRARIES["cupy", "ndarray"] = _cupy
LIBRARIES["jax", "Array"] = LIBRARIES["jax.core", "Tracer"] = _jax
pytorch.load_dynamo = _dynamo
