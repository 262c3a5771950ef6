"""What the two exporters do differently. TorchScript's runs on real tensors, and dynamo's on fakes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from roicomp.errors import TraceError
from roicomp.torch.tensors import untraced


def inexpressible(op: str, remedy: str = "") -> TraceError:
    return TraceError(f"standard ONNX cannot express roicomp's {op}{remedy and f'; {remedy}'}")


@dataclass(frozen=True)
class _Op:
    op_type: str
    attributes: dict[str, Any]
    rank: int
    dtype: torch.dtype
    compute: Callable[..., Tensor]


class _TracedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: _Op, *inputs: Tensor) -> Tensor:
        with untraced():
            return op.compute(*inputs)

    @staticmethod
    def symbolic(graph: Any, op: _Op, *inputs: Any) -> Any:
        if graph.opset < 16:
            raise inexpressible(f"{op.op_type} in opset {graph.opset}", "pass opset_version=16 or later")
        letters = {str: "s", float: "f"}
        attributes = {f"{name}_{letters.get(type(x), 'i')}": x for name, x in op.attributes.items()}
        result = graph.op(op.op_type, *inputs, **attributes)
        return result.setType(inputs[0].type().with_dtype(op.dtype).with_sizes([None] * op.rank))


def onnx_node(
    op_type: str,
    inputs: Sequence[Tensor],
    attributes: dict[str, Any],
    shape: Sequence[Any],
    compute: Callable[..., Tensor],
    dtype: torch.dtype | None = None,
) -> Tensor:
    """An ONNX op that PyTorch has no call for. `compute` gives its value, for the exporter that needs it."""
    dtype = dtype or inputs[0].dtype
    if torch.jit.is_tracing():
        return _TracedOp.apply(_Op(op_type, attributes, len(shape), dtype, compute), *inputs)
    return torch.onnx.ops.symbolic(op_type, inputs, attributes, dtype=dtype, shape=shape)


def assume(*facts: Any) -> None:
    """Facts about sizes that are read when the model runs. Dynamo needs them; TorchScript has real sizes."""
    if not torch.jit.is_tracing():
        for fact in facts:
            torch._check(fact)


def as_size(number: Tensor) -> Any:
    """An int64 scalar, as a size that is read when the model runs."""
    if torch.jit.is_tracing():
        return number
    size = number.item()
    assume(size >= 0)
    return size


def as_tensor(size: Any, like: Tensor) -> Tensor:
    """A size, as a scalar of this tensor's type."""
    return size.to(like.dtype) if isinstance(size, Tensor) else like.new_full((), size)


def positions(size: Any, like: Tensor) -> Tensor:
    """0, 1, 2 and so on, in this tensor's type."""
    return torch.arange(size, device=like.device).to(like.dtype)
