"""What each op is, said once. Nothing here imports xDSL, so a call to a cached kernel can read it."""

from typing import Any

from roicomp_dialects.declarations import image_ops, sampling_ops, spatial_ops, tensor_ops
from roicomp_dialects.declarations.base import OpDef

OPS: dict[str, OpDef] = {
    value.name: value
    for module in (tensor_ops, spatial_ops, sampling_ops, image_ops)
    for value in vars(module).values()
    if isinstance(value, OpDef)
}
"""The built-in ops, by name."""


def definition_of(op: Any) -> OpDef | None:
    """The declaration of a graph node's op, which is a name or the class of a user's op."""
    return OPS.get(op) if isinstance(op, str) else op.declaration()
