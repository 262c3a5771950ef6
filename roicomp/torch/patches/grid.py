"""`F.grid_sample` on the CPU. Only its two kernels are replaced, so autograd and autocast stay PyTorch's."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from roicomp.errors import ArgumentError
from roicomp.ops import point_ops
from roicomp.torch.dispatch import is_direct
from roicomp.torch.patches.base import FLOAT_DTYPES, Changes, CompileCounter, gradients, is_within
from roicomp_dialects.limits import MAX_COORDINATE

MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
"""In the order of PyTorch's codes."""

LEAST_WORK = 2**14
"""Of points times channels. PyTorch finishes a smaller call before ours has paid for its overhead."""

_grid_sample = inspect.unwrap(point_ops.grid_sample)
_channel_counts = CompileCounter("channel counts in grid_sample", many=12)


def _takes(x: Tensor, grid: Tensor, mode: int, padding: int) -> bool:
    if x.ndim != 4 or grid.numel() * x.shape[1] < 2 * LEAST_WORK:
        return False
    if x.dtype != grid.dtype or x.dtype not in FLOAT_DTYPES or not is_direct((x, grid)):
        return False
    if not (0 <= mode < len(MODES) and 0 <= padding < len(PADDINGS)):
        return False
    # With other options, PyTorch gives a number for a coordinate that is NaN or huge, where we give NaN.
    agrees_anywhere = PADDINGS[padding] == "zeros" and MODES[mode] != "nearest"
    if not (agrees_anywhere or is_within(grid, MAX_COORDINATE / max(*x.shape[2:], 1) / 2)):
        return False
    _channel_counts.note(x.shape[1])
    return True


def _forward(original: Callable[..., Any], keyset: Any, x: Tensor, grid: Tensor, *options: Any) -> Any:
    mode, padding, aligned = options
    if _takes(x, grid, mode, padding):
        try:
            return _grid_sample(x.detach(), grid.detach(), MODES[mode], PADDINGS[padding], aligned)
        except ArgumentError:
            pass  # PyTorch takes more, or raises its own error
    return original(keyset, x, grid, *options)


def _backward(
    original: Callable[..., Any], keyset: Any, grad: Tensor, x: Tensor, grid: Tensor, *options: Any
) -> Any:
    mode, padding, aligned, needed = options
    if _takes(x, grid, mode, padding) and is_direct([grad]):
        try:
            found = gradients(
                _grid_sample, (x, grid), (MODES[mode], PADDINGS[padding], aligned), grad, needed
            )
            return tuple([g if g is None else g.contiguous() for g in found])  # compiled graphs rely on that
        except ArgumentError:
            pass
    return original(keyset, grad, x, grid, *options)


def install(changes: Changes, _: ModuleType) -> None:
    changes.override("aten::grid_sampler_2d", "CPU", _forward)
    changes.override("aten::grid_sampler_2d_backward", "CPU", _backward)
    changes.names.append("torch.nn.functional.grid_sample")
