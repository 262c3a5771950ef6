"""Reverse-mode differentiation of `roi` IR: one rule for each op, each emitting more `roi` ops."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce, singledispatch
from typing import Any

from xdsl.dialects.builtin import TensorType, UnrealizedConversionCastOp, f32, f64
from xdsl.ir import Operation, SSAValue

from roicomp.errors import GradientError
from roicomp.lowering.roi.builder import Builder, Shape, Size, dense_layout
from roicomp_dialects.declarations import tensor_ops as declared
from roicomp_dialects.declarations.base import Options
from roicomp_dialects.declarations.tensor import ElementwiseDef
from roicomp_dialects.elements import FLOATS
from roicomp_dialects.roi import tensor_ops as roi
from roicomp_dialects.roi.box_ops import BoxOp
from roicomp_dialects.roi.spatial_ops import SpatialOp
from roicomp_dialects.syntax import element_of, shape_of

Gradients = Iterable[tuple[SSAValue, SSAValue | str]]
"""For each operand that the result varies with: its gradient, or words for the gradient that is missing."""


@singledispatch
def _gradients(op: Operation, b: Builder, *cotangents: SSAValue) -> Gradients:
    """An op's rule, given a cotangent for each float result. Gradients that go unused are dropped."""
    return [(x, "a gradient") for x in op.operands]


def _operator(definition: ElementwiseDef, order: int = 1) -> Callable[..., "_Term"]:
    return lambda *inputs: definition(*inputs[::order])


@dataclass(frozen=True)
class _Term:
    """A value in the `gradient` of an elementwise op's declaration. It broadcasts to that op's `result`."""

    b: Builder
    result: SSAValue
    ssa: SSAValue

    def apply(self, definition: ElementwiseDef, inputs: Sequence[Any], options: Options) -> "_Term":
        b, y = self.b, self.result
        values = [b.number(x, y) if isinstance(x, float) else x.ssa for x in inputs]
        shape, element, layout = b.like(y)
        sizes = zip(shape, zip(*map(shape_of, values)))
        result = tuple(1 if {*given} == {1} else size for size, given in sizes), element, layout
        return _Term(b, y, b.emit(roi.CLASSES[definition], result, **{definition.group: values}, **options))

    __neg__, __add__, __sub__ = map(_operator, (declared.NEG, declared.ADD, declared.SUB))
    __mul__, __truediv__, __rsub__ = (
        _operator(declared.MUL),
        _operator(declared.DIV),
        _operator(declared.SUB, -1),
    )


@_gradients.register(roi.ElementwiseOp)
def _elementwise(op: Any, b: Builder, g: SSAValue) -> Gradients:
    if op.definition.gradient is None:
        return []
    terms = [_Term(b, op.result, x) for x in (g, op.result, *op.operands)]
    pairs = zip(op.operands, op.definition.gradient(*terms, **op.options))
    return [(x, _sum_to(b, gradient.ssa, x)) for x, gradient in pairs if gradient is not None]


def _sum_to(b: Builder, g: SSAValue, x: SSAValue) -> SSAValue:
    """Undo broadcasting."""
    axes = [axis for axis, (size, whole) in enumerate(zip(shape_of(x), shape_of(g))) if size == 1 != whole]
    if not axes:
        return g
    kept = tuple(size for axis, size in enumerate(b.shapes[g]) if axis not in axes)
    return b.emit(roi.SumOp, (kept, element_of(g), "contiguous"), input=g, axes=axes)


@_gradients.register(roi.ReductionOp)
def _reduction(op: Any, b: Builder, g: SSAValue) -> Gradients:
    x, axes = op.input, op.option("axes")
    shape: Shape = b.shapes[x]
    if isinstance(op, roi.MeanOp):
        count = reduce(partial(b.combine, "mul"), (shape[axis] for axis in axes))
        wide = b.cast(g, f64 if element_of(g) == f64 else f32)  # 16 bits cannot hold the count
        g = b.cast(
            b.emit(roi.DivOp, b.like(wide), inputs=[wide, b.number(b.index(count), wide)]), element_of(g)
        )
    g = b.reshape(g, tuple(1 if axis in axes else size for axis, size in enumerate(shape)))
    if isinstance(op, roi.MaxOp):
        winner, zero = b.emit(roi.FirstMaxOp, b.like(x), input=x, axes=axes), b.number(0.0, x)
        return [(x, b.emit(roi.SelectOp, b.like(x), inputs=[winner, zero, g, zero], predicate="gt"))]
    return [(x, b.emit(roi.BroadcastOp, b.like(x), input=g))]


@_gradients.register(roi.ReshapeOp)
def _reshape(op: Any, b: Builder, g: SSAValue) -> Gradients:
    return [(op.input, b.emit(roi.ReshapeOp, (b.shapes[op.input], element_of(g), "contiguous"), input=g))]


@_gradients.register(roi.TransposeOp)
def _transpose(op: Any, b: Builder, g: SSAValue) -> Gradients:
    axes = op.option("axes")
    inverse = [axes.index(axis) for axis in range(len(axes))]
    return [(op.input, b.emit(roi.TransposeOp, b.like(op.input), input=g, axes=inverse))]


@_gradients.register(roi.ConcatenateOp)
def _concatenate(op: Any, b: Builder, g: SSAValue) -> Gradients:
    axis = op.option("axis")
    start: Size = 0
    for part in op.inputs:
        yield part, b.emit(roi.SliceOp, b.like(part), input=g, start=b.index(start), axis=axis, step=1)
        start = b.combine("add", start, b.shapes[part][axis])


@_gradients.register(roi.SliceOp)
@_gradients.register(roi.UnsliceOp)
def _strided(op: Any, b: Builder, g: SSAValue) -> Gradients:
    transposed = roi.UnsliceOp if isinstance(op, roi.SliceOp) else roi.SliceOp
    parts = {"input": g, "start": op.start, "axis": op.option("axis"), "step": op.option("step")}
    return [(op.input, b.emit(transposed, b.like(op.input), **parts))]


@_gradients.register(roi.TakeOp)
@_gradients.register(roi.IndexAddOp)
def _indexed(op: Any, b: Builder, g: SSAValue) -> Gradients:
    x, *indices = op.inputs
    transposed = roi.IndexAddOp if isinstance(op, roi.TakeOp) else roi.TakeOp
    return [(x, b.emit(transposed, b.like(x), inputs=[g, *indices]))]


_gradients.register(UnrealizedConversionCastOp, lambda op, b, g: [(op.operands[0], g)])
_gradients.register(roi.CastOp, lambda op, b, g: [(op.input, b.cast(g, element_of(op.input)))])
_gradients.register(roi.BroadcastOp, lambda op, b, g: [(op.input, _sum_to(b, g, op.input))])
_gradients.register(roi.FirstMaxOp, lambda op, b, g: [])


def _form(b: Builder, op: Any, like: Sequence[SSAValue], **changes: Any) -> Sequence[SSAValue]:
    """Another form of the op, giving one result like each of `like`."""
    return b.emit_changed(op, list(map(b.like, like)), saved=b.saved.get(op.results[0]), **changes)


@_gradients.register(BoxOp)
def _sampling_op(op: BoxOp, b: Builder, *cotangents: SSAValue) -> Gradients:
    geometry, scalar = op.geometry_operands(), op.definition.scalar
    if op.form == "geometry" or (op.form == "maps" and not op.is_linear()):
        # An argmax stays put under a small change of the maps, so a maximum's gradient is flat in them.
        varying = [*op.scalars, *geometry.values(), op.cotangent, *(op.maps if op.form == "geometry" else ())]
        yield from ((x, "this second derivative") for x in varying if x is not None)
        return
    yield from ((x, f"a gradient for its {scalar}") for x in op.scalars)
    maps: Sequence[SSAValue] = op.maps
    if op.cotangent is None:
        g = cotangents[0]
        if element_of(maps[0]) in FLOATS:
            yield from zip(maps, _form(b, op, maps, cotangent=g, wrt="maps"))
    else:
        # <h, At g> = <A h, g>: the forward op on h, without the constant that it fills in.
        maps, g = cotangents, op.cotangent
        scalars = [b.number(0.0, x) for x in op.scalars] if scalar == "fill" else op.scalars
        plain = {flag: False} if (flag := op.definition.constant_flag) else {}
        yield g, _form(b, op, [g], maps=maps, scalars=scalars, cotangent=None, wrt=None, **plain)[0]
    differentiable = op.differentiable_operands()
    if operands := list(differentiable.values()):
        wrt = "geometry" if op.params else "boxes"
        yield from zip(operands, _form(b, op, operands, maps=maps, cotangent=g, wrt=wrt))
    for name, x in geometry.items():
        if name not in differentiable:
            yield x, f"a gradient for its {name}, with these options"


@_gradients.register(SpatialOp)
def _spatial_op(op: SpatialOp, b: Builder, g: SSAValue, *_: SSAValue) -> Gradients:
    if op.cotangent is not None:
        yield from ((x, "this second derivative") for x in op.operands)
        return
    for name, x in (("input", op.input), ("temperature", op.temperature)):
        yield x, _form(b, op, [x], cotangent=g, wrt=name)[0]


def _float_results(op: Operation) -> list[SSAValue]:
    return [y for y in op.results if isinstance(y.type, TensorType) and element_of(y) in FLOATS]


def differentiate(
    b: Builder, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue], cotangents: Sequence[SSAValue]
) -> list[SSAValue]:
    """Append the ops that give the gradient of sum(outputs * cotangents) for each input."""
    varying = set(inputs)
    path = []
    for op in b.block.ops:
        if not varying.isdisjoint(op.operands):
            varying.update(_float_results(op))
            path.append(op)
    totals: dict[SSAValue, SSAValue] = {}

    def accumulate(x: SSAValue, g: SSAValue) -> None:
        g = b.reshape(g, b.shapes[x])
        totals[x] = b.emit(roi.AddOp, b.like(x), inputs=[totals[x], g]) if x in totals else g

    for y, g in zip(outputs, cotangents):
        accumulate(y, g)
    for op in reversed(path):
        results = _float_results(op)
        if not any(y in totals for y in results):
            continue
        b.location = op.location
        seeds = [totals[y] if y in totals else b.zeros(b.like(y)) for y in results]
        for x, gradient in _gradients(op, b, *seeds):
            if x not in varying:
                continue
            if isinstance(gradient, str):
                raise GradientError(
                    f"{op.name} lacks {gradient}. Leave its source out of argnums, or in PyTorch detach it"
                )
            accumulate(x, gradient)
    return [
        b.cast(totals[x], element_of(x), dense_layout(x)) if x in totals else b.zeros(b.like(x))
        for x in inputs
    ]
