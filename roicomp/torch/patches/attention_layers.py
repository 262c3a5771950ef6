"""The layer around deformable attention, in the transformers models that have a query for each pixel.

With the op patched, most of the layer's time beyond its matrix products goes to one line, which broadcasts
offsets over an axis of two elements. This is the same layer with that arithmetic in rows of whole heads.
"""

import inspect
import zlib
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from roicomp.torch.patches.base import Changes, are_plain, disguised


def _locations(layer: Any, queries: Tensor, reference: Tensor, shapes: Any) -> Tensor:
    """reference + offset / (W, H), as [B, Nq, M, levels, points, 2]."""
    offsets = layer.sampling_offsets(queries).unflatten(2, (layer.n_heads, -1))
    sides = (
        torch.as_tensor(shapes, device="cpu").flip(1).to(torch.promote_types(reference.dtype, offsets.dtype))
    )
    starts = reference.repeat(1, 1, 1, layer.n_points).flatten(2)[:, :, None]
    locations = torch.addcdiv(starts, offsets, sides.repeat(1, layer.n_points).flatten())
    return locations.unflatten(3, (layer.n_levels, layer.n_points, 2))


def _forward(module: Any, marks_padding: bool, layer: Any, given: Any) -> tuple[Tensor, Tensor]:
    queries, mask, levels = given.hidden_states, given.attention_mask, given.spatial_shapes_list
    if given.position_embeddings is not None:
        queries = queries + given.position_embeddings
    value = layer.value_proj(given.encoder_hidden_states)
    if mask is not None and (padding := mask if marks_padding else ~mask).any():
        value = value.masked_fill(padding[..., None], 0.0)
    value = value.unflatten(2, (layer.n_heads, -1))
    locations = _locations(layer, queries, given.reference_points, getattr(given, "spatial_shapes", levels))
    logits = layer.attention_weights(queries).unflatten(2, (layer.n_heads, -1))
    weights = logits.softmax(-1).unflatten(3, (layer.n_levels, layer.n_points))
    if hasattr(layer, "attn"):
        arguments = given.spatial_shapes, levels, given.level_start_index, locations, weights
        attended = layer.attn(value, *arguments, layer.im2col_step)
    else:
        attended = module.multi_scale_deformable_attention(value, levels, locations, weights)
    return layer.output_proj(attended), weights


def _replacement(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(theirs)

    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            bound = signature.bind(layer, *args, **kwargs)
            bound.apply_defaults()
            given = SimpleNamespace(**bound.arguments)
            reference = given.reference_points
            if are_plain(given.hidden_states, reference) and reference.shape[2:] == (layer.n_levels, 2):
                return ours(layer, given)
        return theirs(layer, *args, **kwargs)

    return disguised(forward, theirs)


def _install(name: str, checksum: int, marks_padding: bool, changes: Changes, module: ModuleType) -> None:
    """Ours restates the library's code, so it stands in only for the very text that it was written from."""
    try:
        theirs = getattr(module, name).forward
        source = inspect.getsource(theirs.__code__)
    except (AttributeError, OSError):
        return
    if zlib.crc32(source.encode()) == checksum:
        ours = _replacement(theirs, partial(_forward, module, marks_padding))
        changes.set(getattr(module, name), "forward", ours)
        changes.names.append(f"{module.__name__}.{name}.forward")


_LAYERS = {
    "deformable_detr": ("DeformableDetr", 0x75E23E6C, False),
    "grounding_dino": ("GroundingDino", 0xFBF50467, False),
    "mask2former": ("Mask2FormerPixelDecoderEncoder", 0xCF5A350B, True),
    "mm_grounding_dino": ("MMGroundingDino", 0xFBF50467, False),
    "oneformer": ("OneFormerPixelDecoderEncoder", 0xF71C8E75, True),
}
"""For each model: its layer's prefix, the CRC-32 of that layer's `forward` in transformers 5.27, and whether
its mask is true for padding rather than for pixels."""

INSTALLERS = [
    (
        f"transformers.models.{model}.modeling_{model}",
        partial(_install, f"{prefix}MultiscaleDeformableAttention", checksum, marks),
    )
    for model, (prefix, checksum, marks) in _LAYERS.items()
]
