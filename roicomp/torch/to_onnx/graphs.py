"""Walks a graph, and makes the PyTorch calls for each node.

Runtimes lack many ops for narrow types, so arithmetic is in int64, float32 or float64, and is then converted.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roicomp.graph.graph import Graph, Node
from roicomp.graph.variants import shape_reader
from roicomp.torch.execute import SYMBOLIC_FOLD, Values
from roicomp.torch.tensors import TORCH_DTYPES
from roicomp.torch.to_onnx import boxes, images, maps
from roicomp.torch.to_onnx.nodes import as_tensor, inexpressible
from roicomp.trace.execution import shapes_of
from roicomp_dialects.declarations import definition_of
from roicomp_dialects.declarations.sampling import SamplingDef


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Both exporters get `//` wrong: they round the quotient first, or truncate it."""
    whole = (a - a.remainder(b)).div(b, rounding_mode=None if a.is_floating_point() else "trunc")
    return whole.round() if a.is_floating_point() else whole


def _bitwise(name: str, a: Tensor, b: Tensor) -> Tensor:
    """TorchScript's exporter knows these only for bools. A graph holds those as bytes, so go bit by bit."""
    function = getattr(operator, f"__{name}__")
    if not torch.jit.is_tracing():
        return function(a.long(), b.long())
    if a.dtype.itemsize > 1:
        raise inexpressible(f"bitwise {name} of {a.dtype} through TorchScript", "pass dynamo=True")
    places = torch.tensor([2**bit for bit in range(8)], device=a.device)
    bits = [x.long()[..., None].remainder(2 * places) >= places for x in (a, b)]
    return (function(*bits).long() * places).sum(-1)


def _position(index: Tensor, length: Any) -> Tensor:
    """Counted from the start. A bad one stays bad, even if the exporter adds up several axes' indices."""
    position = torch.where(index < 0, index + as_tensor(length, index), index)
    return torch.where((position >= 0) & (position < as_tensor(length, index)), position, 2**40)


_PREDICATES = {"gt": operator.gt, "ge": operator.ge, "eq": operator.eq}
_SAME_IN_TORCH = "neg add sub mul div pow minimum maximum exp log log2 sqrt tanh sin cos sigmoid"
_TENSOR_OPS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH.split()},
    "relu": lambda x: x.clamp(min=0),
    "rint": torch.round,
    "floor": lambda x: x.floor() if x.is_floating_point() else x,
    "floor_div": _floor_divide,
    "mod": torch.remainder,
    "select": lambda a, b, x, y, predicate: torch.where(_PREDICATES[predicate](a, b), x, y),
    "sum": lambda x, axes: x.sum(axes),
    "mean": lambda x, axes: x.mean(axes),
    "max": lambda x, axes: x.amax(axes),
    "transpose": lambda x, axes: x.permute(axes),
    "concatenate": lambda *parts, axis: torch.cat(parts, axis),
    "take": lambda x, *indices: x[tuple(_position(k, x.shape[axis]) for axis, k in enumerate(indices))],
    "spatial_softmax": maps.spatial_softmax,
    "soft_argmax": maps.soft_argmax,
}
"""These take the node's tensors in order, and then its options."""

_SAMPLING_OPS: dict[str, Callable[..., Tensor]] = {
    "align": boxes.align,
    "multiscale_align": boxes.multiscale_align,
    "align_rotated": boxes.align_rotated,
    "crop_and_resize": boxes.crop_and_resize,
    "pool": boxes.pool,
    "precise_pool": boxes.precise_pool,
    "deform_pool": boxes.deform_pool,
    "ps_align": boxes.ps_align,
    "ps_pool": boxes.ps_pool,
    "grid_sample": maps.grid_sample,
    "deformable_attention": maps.deformable_attention,
    "resized_crop": images.resized_crop,
    "warp_affine": images.warp_affine,
    "warp_perspective": images.warp_perspective,
    "warp_corners": images.warp_corners,
    "paste_masks": images.paste_masks,
}
"""These take the map, any boxes and batch indices, any scalar, their other operands, and their options."""


def _traced(function: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    """TorchScript's sizes are tensors."""
    return lambda *sizes: function(*[n if isinstance(n, Tensor) else torch.tensor(n) for n in sizes])


_TRACED_FOLD = SYMBOLIC_FOLD | {
    "min": _traced(torch.minimum),
    "max": _traced(torch.maximum),
    "div": _traced(lambda a, b: a.div(b, rounding_mode="trunc")),
}


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats as integers, with 0 for NaN. Only float64 holds int32's limits, and nothing holds int64's."""
    x, limits = torch.where(x.isnan(), 0, x), torch.iinfo(dtype)
    x = x if dtype.itemsize < 4 else x.double()
    low, high = float(limits.min), min(float(limits.max), math.nextafter(2.0**63, 0))
    return x.maximum(x.new_tensor(low)).minimum(x.new_tensor(high))  # `clamp` exports float32 bounds


class _Walk:
    def __init__(self, graph: Graph, values: Values):
        fold = _TRACED_FOLD if torch.jit.is_tracing() else SYMBOLIC_FOLD
        self.shape_of, self.graph = shape_reader(graph, shapes_of(values), fold), graph
        self.values: dict[int, Any] = {~k: x for k, x in enumerate(values)}
        self.numbers: dict[int, float] = {}
        """The scalars that are constants of the model, which ONNX's ops may need as attributes."""
        self.device = next(x.device for x in values if isinstance(x, Tensor))

    def results(self) -> list[Tensor]:
        for node in self.graph.nodes:
            if node.results:
                id, dtype = len(self.values) - len(self.graph.arguments), TORCH_DTYPES[node.results[0][1]]
                self.values[id] = _converted(self.evaluate(node, id, dtype), dtype)
        return [self.values[id] for id in self.graph.outputs]

    def evaluate(self, node: Node, id: int, dtype: torch.dtype) -> Tensor:
        name = node.op.removeprefix("roi.") if isinstance(node.op, str) else node.op.name  # type: ignore[attr-defined]
        options, groups, shape = node.options, dict(node.operands), self.shape_of(node.results[0])
        sizes = {key: self.shape_of(((size,), "", ""))[0] for key, size in node.sizes}
        if name == "pull" or "cotangent" in groups:
            raise inexpressible("gradients")
        if isinstance(node.op, str) and name in _SAMPLING_OPS:
            wide = torch.promote_types(self.values[groups["maps"][0]].dtype, torch.float32)
            return self.sample(node, _SAMPLING_OPS[name], wide)
        if name == "full":
            value = self.values[groups["value"][0]] if groups else (options | sizes)["value"]
            if isinstance(value, float) and not shape:
                self.numbers[id] = value
            return as_tensor(value, torch.empty((), dtype=_wide(dtype), device=self.device)).expand(shape)
        given = [self.values[k] for ids in groups.values() for k in ids]
        widened = [_converted(x, _wide(x.dtype)) for x in given]
        match name:
            case "cast" if given[0].is_floating_point() and not dtype.is_floating_point:
                return _saturated(widened[0], dtype)
            case "cast" | "watch":
                return given[0]
            case "iota":
                return torch.arange(*shape, device=self.device)
            case "broadcast":
                return given[0].expand(shape)
            case "reshape":
                return given[0].reshape(shape)
            case "slice":
                return _sliced(given[0], shape, sizes["start"], **options)
            case "nms":
                return boxes.nms(sizes["limit"], *widened)
            case "and" | "or" | "xor":
                return _bitwise(name, *given)
        if name not in _TENSOR_OPS:
            raise inexpressible(name)
        return _TENSOR_OPS[name](*widened, **options)

    def sample(self, node: Node, function: Callable[..., Tensor], dtype: torch.dtype) -> Tensor:
        definition, options, groups = definition_of(node.op), node.options, dict(node.operands)
        assert isinstance(definition, SamplingDef)

        def tensors(group: str, dtype: torch.dtype = dtype) -> list[Any]:
            return [_converted(self.values[id], dtype) for id in groups.get(group, ())]

        scalars: list[Any] = [
            self.numbers.get(id, x) for id, x in zip(groups.get("scalars", ()), tensors("scalars"))
        ]
        x, scalars = (tensors("maps"), [scalars]) if definition.pyramid else (tensors("maps")[0], scalars)
        params = [
            _converted(self.values[id], dtype) if each.differentiable else self.values[id]
            for id, each in zip(groups.get("params", ()), definition.operands)
        ]
        if "levels" in groups:
            (options["levels"],) = tensors("levels", torch.int64)
        rows = tensors("boxes") + tensors("batch", torch.int64)
        if not options.pop("padded", False):
            return function(x, *rows, *scalars, *params, **options)
        used = rows[1] >= 0
        y = function(
            x, torch.where(used[:, None], rows[0], 0), rows[1].clamp(min=0), *scalars, *params, **options
        )
        return torch.where(used[:, None, None, None], y, 0)


def _sliced(x: Tensor, shape: Sequence[Any], start: Any, axis: int, step: int) -> Tensor:
    if step == 1:
        return x.narrow(axis, start, shape[axis])
    return x.index_select(axis, start + step * torch.arange(shape[axis], device=x.device))


def in_standard_ops(graph: Graph, values: Values) -> list[Tensor]:
    return _Walk(graph, values).results()
