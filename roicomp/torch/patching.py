"""Routing torchvision's ops to our kernels.

The ops are replaced in PyTorch's dispatcher, so this also reaches functions that were imported earlier, and
models that were scripted, exported or compiled. The multi-scale pooler is Python, and is replaced as such.
"""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad

from roicomp.errors import ArgumentError, ArgumentTypeError, GradientError
from roicomp.ops import box_ops
from roicomp.ops.backward import Backward
from roicomp.runtime.arrays import FLOATS
from roicomp.torch.dispatch import NO_FORWARD_MODE, are_ordinary, may_save
from roicomp.torch.tensors import TORCH_DTYPES
from roicomp.trace.pytorch import eager
from roicomp_dialects.declarations.sampling_ops import PS_ALIGN, PS_POOL
from roicomp_dialects.limits import MAX_LEVELS

_PATCHED_DEVICES = {"cpu": "CPU"}
"""Not CUDA, whose kernels have not run on hardware."""
_FLOATS = tuple(TORCH_DTYPES[name] for name in FLOATS)
_roi_align = inspect.unwrap(box_ops.roi_align)  # `_override` already keeps torch.compile out
_PS_ALIGN_BACKWARD = Backward(PS_ALIGN)
_PS_POOL_BACKWARD = Backward(PS_POOL)

MANY_SIZES = 5
"""More output sizes than a detector has."""

_undo: ExitStack | None = None
_output_sizes: set[tuple[int, ...]] = set()


def _with_channel_map(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """torchvision's position-sensitive ops also return the channel that each bin read."""
    channels = torch.arange(pooled.shape[1:].numel(), dtype=torch.int32, device=pooled.device)
    return pooled, channels.view(pooled.shape[1:]).repeat(len(pooled), 1, 1, 1)


_FORWARD: dict[str, Callable[..., Any]] = {
    "roi_align": lambda x, rois, scale, p, q, ratio, aligned: _roi_align(
        x, rois, (p, q), scale, ratio, aligned
    ),
    "roi_pool": lambda x, rois, scale, p, q: box_ops.roi_pool(x, rois, (p, q), scale, return_argmax=True),
    "ps_roi_align": lambda x, rois, scale, p, q, ratio: _with_channel_map(
        box_ops.ps_roi_align(x, rois, (p, q), scale, ratio)
    ),
    "ps_roi_pool": lambda x, rois, scale, p, q: _with_channel_map(
        box_ops.ps_roi_pool(x, rois, (p, q), scale)
    ),
}
_BACKWARD: dict[str, Callable[..., Any]] = {
    "_roi_align_backward": lambda g, rois, scale, p, q, n, c, h, w, ratio, aligned: (
        box_ops.roi_align_backward(g, rois, (n, c, h, w), scale, ratio, aligned)
    ),
    "_ps_roi_align_backward": lambda g, rois, _, scale, p, q, ratio, *shape: _PS_ALIGN_BACKWARD.apply_to(
        g, rois, shape, scale, (ratio,)
    ),
    "_ps_roi_pool_backward": lambda g, rois, _, scale, p, q, *shape: _PS_POOL_BACKWARD.apply_to(
        g, rois, shape, scale, ()
    ),
}


def _supported(x: Tensor, rois: Tensor) -> bool:
    return x.dtype in _FLOATS and rois.dtype in _FLOATS


def _needs_their_autograd(name: str, x: Tensor, rois: Tensor) -> bool:
    """It links the boxes to the result, though with no gradient, and never keeps the map."""
    return rois.requires_grad or (name == "roi_pool" and not may_save([x]))


def _is_safe(rois: Tensor, images: int) -> bool:
    """Whether torchvision's kernels stay within their memory on these boxes. They truncate batch indices."""
    if rois.ndim != 2 or rois.shape[1] != 5:
        return False
    return bool(rois.isfinite().all() and ((rois[:, 0] > -1) & (rois[:, 0] < images)).all())


def _note_size(size: tuple[int, ...]) -> None:
    """Only a warning: to choose a kernel by earlier calls would make results depend on them."""
    if len(_output_sizes) < MANY_SIZES:
        _output_sizes.add(size)
        if len(_output_sizes) == MANY_SIZES:
            warnings.warn(
                f"roicomp.torch.patch() has met {MANY_SIZES} output sizes, and each new one costs a compile "
                "of about a second. If the size follows the data, make those calls outside the patch.",
                RuntimeWarning,
                stacklevel=2,
            )


def _override(library: torch.library.Library, name: str, key: str, ours: Callable[..., Any]) -> None:
    original = torch.library.get_kernel(f"torchvision::{name}", key)
    names = [argument.name for argument in getattr(torch.ops.torchvision, name).default._schema.arguments][2:]
    size = slice(names.index("pooled_height"), names.index("pooled_width") + 1)
    above_autograd = key not in _PATCHED_DEVICES.values()

    @eager
    def kernel(keyset: Any, x: Tensor, rois: Tensor, *options: Any) -> Any:
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise GradientError(NO_FORWARD_MODE)  # torchvision would give a derivative of zero
        # A traced graph keeps torchvision's op, so that a cached or exported one does not need roicomp.
        if not (are_ordinary(keyset) and _supported(x, rois)):
            return original.call_boxed(keyset, x, rois, *options)
        if above_autograd and torch.is_grad_enabled() and _needs_their_autograd(name, x, rois):
            return original.call_boxed(keyset, x, rois, *options)  # which comes back for our kernels
        _note_size(options[size])
        try:
            return ours(x, rois.detach() if rois.requires_grad else rois, *options)
        except ArgumentError:  # torchvision takes more, such as an output size of 0
            if not _is_safe(rois, dict(zip(names, options)).get("batch_size", len(x))):
                raise
        return original.call_boxed(keyset, x, rois, *options)

    library.impl(name, kernel, key, with_keyset=True, allow_override=True)


def _override_ops(library: torch.library.Library, key: str) -> None:
    for name, ours in (_FORWARD | _BACKWARD).items():
        _override(library, name, key, ours)
    # Taking the call before autocast avoids float32 copies. Taking it before autograd gives a gradient in
    # the map's layout.
    _override(library, "roi_align", f"Autocast{key}", _FORWARD["roi_align"])
    for name, ours in _FORWARD.items():
        _override(library, name, f"Autograd{key}", ours)


def _multiscale_for(poolers: Any) -> Callable[..., Tensor]:
    original = poolers._multiscale_roi_align

    def fits(maps: list[Tensor], boxes: list[Tensor], scales: Any, mapper: Any) -> bool:
        """Whether we would choose the same levels. If not, the original loop calls the patched op."""
        if type(mapper) is not poolers.LevelMapper or mapper.eps != 1e-6 or not boxes:
            return False
        if torch._C._are_functorch_transforms_active():  # `functionalize` cannot take our op
            return False
        levels = range(mapper.k_min, mapper.k_max + 1)
        return (
            1 < len(maps) <= MAX_LEVELS
            and scales == [2.0**-level for level in levels]
            and all([x.dtype == maps[0].dtype for x in maps])
            and all([x.device.type in _PATCHED_DEVICES for x in (*maps, *boxes)])
            and all([_supported(maps[0], table) for table in boxes])
            and not (torch.is_grad_enabled() and any([table.requires_grad for table in boxes]))
        )

    def pool(
        maps: Any, boxes: Any, output_size: Any, sampling_ratio: int, scales: Any, mapper: Any
    ) -> Tensor:
        # Not `is_exporting()`: up to PyTorch 2.11, torch.compile takes that to be true.
        saving = torch.jit.is_tracing() or torch.compiler._is_exporting_flag
        if not saving and fits(maps, boxes, scales, mapper):
            # Autograd must save a copy, as torchvision's does: the caller may change its boxes in place.
            tables = [boxes[0].clone()] if len(boxes) == 1 else boxes
            options = {"canonical_scale": mapper.s0, "canonical_level": mapper.lvl0}
            try:
                return box_ops.multiscale_roi_align(
                    maps, tables, output_size, scales, sampling_ratio, **options
                )
            except (ArgumentError, ArgumentTypeError):
                pass  # the loop takes more, or raises torchvision's error
        return original(maps, boxes, output_size, sampling_ratio, scales, mapper)

    # torch.fx stores a function by its name, and TorchScript compiles the original.
    pool.__module__, pool.__name__, pool.__qualname__ = original.__module__, *[original.__name__] * 2
    vars(pool)["__prepare_scriptable__"] = lambda: original
    return pool


class Patch:
    """What `patch()` returns. At the end of a `with` block, it restores the state from before that call."""

    def __init__(self, was_patched: bool):
        self._was_patched = was_patched

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._was_patched:
            unpatch()


def patch() -> Patch:
    """Make torchvision's ROI ops and `MultiScaleRoIAlign` use roicomp, in every thread of this process.

    It takes effect at once, and lasts until `unpatch()` or the end of a `with` block.
    """
    global _undo
    if _undo is not None:
        return Patch(was_patched=True)
    from torchvision.ops import poolers  # type: ignore[import-untyped]

    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("torchvision", "IMPL")
        undo.callback(library._destroy)
        for key in _PATCHED_DEVICES.values():
            _override_ops(library, key)
        undo.callback(setattr, poolers, "_multiscale_roi_align", poolers._multiscale_roi_align)
        poolers._multiscale_roi_align = _multiscale_for(poolers)
        _undo = undo.pop_all()
    return Patch(was_patched=False)


def unpatch() -> None:
    """Give torchvision its own kernels back. This does nothing if it is not patched."""
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def is_patched() -> bool:
    return _undo is not None
