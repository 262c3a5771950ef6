"""`F.grid_sample` on the CPU. Only its two kernels are replaced, so autograd and autocast stay PyTorch's."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import Tensor

from roicomp.ops import point_ops
from roicomp.torch.dispatch import is_direct
from roicomp.torch.patches.base import FLOAT_DTYPES, REFUSALS, Changes, gradients, is_within
from roicomp_dialects.limits import MAX_COORDINATE

MODES = dict(enumerate(("bilinear", "nearest", "bicubic")))
PADDINGS = dict(enumerate(("zeros", "border", "reflection")))
"""By PyTorch's codes."""

LEAST_VALUES = 2**16
"""Of a result. PyTorch makes about one in a nanosecond, and a call of ours costs ten microseconds."""
VECTOR = 16
"""Of float32 lanes. With fewer points or channels than this, our kernels' vectors are partly empty."""

_grid_sample = inspect.unwrap(point_ops.grid_sample)


def _is_quicker(x: Tensor, grid: Tensor, mode: str, backward: bool) -> bool:
    """Whether our kernel gains more than its call costs. The bounds come from timing both on many shapes."""
    images, channels, height, width = x.shape
    points = grid.shape[1] * grid.shape[2]
    if images * channels * points < LEAST_VALUES * (8 if mode == "nearest" else 1) or points < VECTOR:
        return False
    if backward and 4 * points < height * width:  # both then spend their time on the gradient's zeros
        return False
    if channels >= VECTOR or mode == "bicubic":
        return True
    if backward and (channels == 1 or points < 4 * VECTOR or not x.is_contiguous()):
        return False
    return mode == "bilinear"


def _takes(x: Tensor, grid: Tensor, mode: str, padding: str, backward: bool) -> bool:
    if x.ndim != 4 or grid.ndim != 4 or not _is_quicker(x, grid, mode, backward):
        return False
    if x.dtype != grid.dtype or x.dtype not in FLOAT_DTYPES or not is_direct((x, grid)):
        return False
    # With other options, PyTorch gives a number for a coordinate that is NaN or huge, where we give NaN.
    agrees_anywhere = padding == "zeros" and mode != "nearest"
    return agrees_anywhere or is_within(grid, MAX_COORDINATE / max(*x.shape[2:], 1) / 2)


def _named(mode: int, padding: int, aligned: bool, *_: Any) -> tuple[Any, ...]:
    return MODES.get(mode), PADDINGS.get(padding), aligned


def _forward(original: Callable[..., Any], keyset: Any, x: Tensor, grid: Tensor, *codes: Any) -> Any:
    options = _named(*codes)
    if _takes(x, grid, options[0], options[1], backward=False):
        with suppress(*REFUSALS):
            return _grid_sample(x.detach(), grid.detach(), *options)
    return original(keyset, x, grid, *codes)


def _backward(
    original: Callable[..., Any], keyset: Any, grad: Tensor, x: Tensor, grid: Tensor, *codes: Any
) -> Any:
    options = _named(*codes)
    if _takes(x, grid, options[0], options[1], backward=True) and is_direct([grad]):
        with suppress(*REFUSALS):
            found = gradients(_grid_sample, (x, grid), options, grad, needed=codes[3])
            return tuple([g if g is None else g.contiguous() for g in found])  # compiled graphs rely on that
    return original(keyset, grad, x, grid, *codes)


def install(changes: Changes, _: ModuleType) -> None:
    changes.override("aten::grid_sampler_2d", "CPU", _forward)
    changes.override("aten::grid_sampler_2d_backward", "CPU", _backward)
    changes.names.append("torch.nn.functional.grid_sample")
