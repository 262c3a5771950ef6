"""Lower arithmetic, reductions and data movement: each op becomes one map, which `fuse` may then inline."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from xdsl.dialects.builtin import Signedness, f64, i1, i64
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.dsl import (
    Value,
    arithmetic_type,
    beats,
    branch,
    constant,
    flatten,
    fori_loop,
    is_nan,
    product,
    require,
    unflatten,
    where,
)
from roicomp.ir.elementary import exp
from roicomp.ir.tensors import Tensor, generate, generate_many, same_size
from roicomp_dialects.elements import ELEMENT_TYPES, FLOATS
from roicomp_dialects.roi import tensor_ops as roi
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import element_of, shape_of

FORMULAS: dict[type[roi.TensorOp], Callable[..., Value]] = {
    roi.NegOp: operator.neg,
    roi.ExpOp: exp,
    roi.SqrtOp: dsl.sqrt,
    roi.ReluOp: lambda x: dsl.maximum(x, 0),
    roi.SigmoidOp: lambda x: 1 / (1 + exp(-x)),
    roi.AddOp: operator.add,
    roi.SubOp: operator.sub,
    roi.MulOp: operator.mul,
    roi.DivOp: operator.truediv,
    roi.MinimumOp: lambda a, b: where(is_nan(b), b, dsl.minimum(a, b)),
    roi.MaximumOp: dsl.maximum_or_nan,
}
INTEGER_FORMULAS = FORMULAS | {roi.MinimumOp: dsl.minimum, roi.MaximumOp: dsl.maximum}
ORDERED = (roi.ReluOp, roi.MinimumOp, roi.MaximumOp, roi.MaxOp)
INT64_MIN = -(2**63)
PREDICATES = {"gt": operator.gt, "ge": operator.ge, "eq": Value.equals}


def convert(value: Value, element: Any) -> Value:
    """Like `Value.to`, but floats saturate on their way to an integer, and NaN gives 0."""
    if element in FLOATS or not value.is_float:
        return value.to(element)
    bits = element.bitwidth - (element.signedness.data != Signedness.UNSIGNED)
    low, beyond = (-(2.0**bits) if bits < element.bitwidth else 0.0), 2.0**bits
    wide = value.to(f64)
    fitted = where(is_nan(wide) | (wide >= beyond), 0, dsl.maximum(wide, low)).to(element)
    return where(wide >= beyond, 2**bits - 1, fitted)


class TensorLowering:
    def __init__(self, op: roi.TensorOp, tensors: dict[SSAValue, Tensor]):
        self.op, self.result = op, op.results[0]
        self.inputs = [tensors[operand] for operand in op.operands if operand in tensors]
        self.element = element_of(self.result)
        self.wide = arithmetic_type(self.element) if self.element in FLOATS else i64

    def lower(self) -> Tensor:
        rules: dict[type, Callable[[], Tensor]] = {
            roi.FullOp: self.full,
            roi.CastOp: self.cast,
            roi.ElementwiseOp: self.elementwise,
            roi.SumOp: self.sum,
            roi.MeanOp: self.sum,
            roi.MaxOp: self.max,
            roi.FirstMaxOp: self.first_max,
            roi.BroadcastOp: self.broadcast,
            roi.ReshapeOp: self.reshape,
            roi.TransposeOp: self.transpose,
            roi.ConcatenateOp: self.concatenate,
            roi.SliceOp: self.slice,
            roi.UnsliceOp: self.unslice,
        }
        return next(rules[base] for base in type(self.op).__mro__ if base in rules)()

    def widen(self, value: Value) -> Value:
        """To the type of arithmetic. That of integers is i64, which LLVM narrows again where it can."""
        return self.reordered(value.to(self.wide))

    def narrow(self, value: Value) -> Value:
        return self.reordered(value).to(self.element)

    def reordered(self, value: Value) -> Value:
        """Comparisons are signed. With its top bit flipped, a uint64 compares as it should."""
        flips = self.element == ELEMENT_TYPES["uint64"] and isinstance(self.op, ORDERED)
        return value ^ INT64_MIN if flips else value

    def map(self, sizes: Sequence[Value], element: Callable[..., Value]) -> Tensor:
        return generate(self.op.name.removeprefix("roi."), sizes, element, layout=layout_of(self.result))

    def given_sizes(self) -> list[Value]:
        dynamic = iter(self.op.operand_groups()["sizes"])
        sizes = [Value(next(dynamic)) if size is None else constant(size) for size in shape_of(self.result)]
        for size in sizes:
            require(size >= 0, f"{self.op.name}: a size cannot be negative, got {{0}}", size)
        return sizes

    def full(self) -> Tensor:
        return self.map(self.given_sizes(), lambda *at: convert(Value(self.op.operands[0]), self.element))

    def cast(self) -> Tensor:
        return self.map(self.inputs[0].sizes, lambda *at: convert(self.inputs[0][at], self.element))

    def broadcast_sizes(self, sizes: Sequence[Value | None]) -> list[Value]:
        """Merge the operands' sizes into `sizes`."""
        merged = list(sizes)
        for operand, tensor in zip(self.op.operands, self.inputs):
            for axis, (static, size) in enumerate(zip(shape_of(operand), tensor.sizes)):
                if static != 1:
                    other = merged[axis]
                    what = f"{self.op.name}: the sizes of axis {axis}"
                    merged[axis] = size if other is None else same_size(other, size, what)
        return [constant(1) if size is None else size for size in merged]

    def broadcast_reads(self, at: Sequence[Value]) -> list[Value]:
        whole = shape_of(self.result)
        return [
            tensor[[0 if size == 1 != full else k for size, full, k in zip(shape_of(operand), whole, at)]]
            for operand, tensor in zip(self.op.operands, self.inputs)
        ]

    def elementwise(self) -> Tensor:
        def select(a: Value, b: Value, x: Value, y: Value) -> Value:
            return where(PREDICATES[self.op.option("predicate")](a, b), x, y)

        def element(*at: Value) -> Value:
            operands = list(map(self.widen, self.broadcast_reads(at)))
            if isinstance(self.op, roi.ReluOp) and self.element not in FLOATS:
                return self.narrow(dsl.maximum(operands[0], self.widen(constant(0, i64))))
            formulas = FORMULAS if self.element in FLOATS else INTEGER_FORMULAS
            return self.narrow(formulas.get(type(self.op), select)(*operands))

        return self.map(self.broadcast_sizes([None] * len(shape_of(self.result))), element)

    def broadcast(self) -> Tensor:
        return self.map(self.broadcast_sizes(self.given_sizes()), lambda *at: self.broadcast_reads(at)[0])

    def kept(self, values: Sequence[Value]) -> list[Value]:
        """The entries of the axes that a reduction keeps."""
        return [value for axis, value in enumerate(values) if axis not in self.op.option("axes")]

    def reduced(self) -> list[Value]:
        return [self.inputs[0].sizes[axis] for axis in self.op.option("axes")]

    def term(self, at: Sequence[Value], inner: Sequence[Value]) -> Value:
        """The input at the kept indices `at` and the reduced indices `inner`."""
        indices = list(at)
        for axis, position in zip(self.op.option("axes"), inner):
            indices.insert(axis, position)
        return self.widen(self.inputs[0][indices])

    def sum(self) -> Tensor:
        sizes, type = self.reduced(), self.wide

        def total(at: Sequence[Value], *inner: Value) -> Value:
            if len(inner) == len(sizes):
                return self.term(at, inner)
            depth, zero = len(inner), constant(0, type)
            return fori_loop(
                f"k{depth}", "reduce", sizes[depth], [zero], lambda k, t: [t + total(at, *inner, k)]
            )[0]

        def element(*at: Value) -> Value:
            value = total(at) / product(sizes).to(type) if isinstance(self.op, roi.MeanOp) else total(at)
            return value.to(self.element)

        return self.map(self.kept(self.inputs[0].sizes), element)

    def scan(
        self, kind: str, initial: list[Value], step: Callable[..., list[Value]], *inner: Value
    ) -> list[Value]:
        """Carry values through the reduced axes in row-major order: `step(indices, *carried)`."""
        sizes = self.reduced()
        if len(inner) == len(sizes):
            return step(inner, *initial)
        return fori_loop(
            f"k{len(inner)}",
            kind,
            sizes[len(inner)],
            initial,
            lambda k, *v: self.scan(kind, list(v), step, *inner, k),
        )

    def lowest(self) -> Value:
        return constant(-math.inf if self.element in FLOATS else INT64_MIN, self.wide)

    def max(self) -> Tensor:
        require(product(self.reduced()) > 0, "max: an axis with no elements has no maximum")

        def element(*at: Value) -> Value:
            larger = dsl.maximum_or_nan if self.element in FLOATS else dsl.maximum
            (best,) = self.scan("reduce", [self.lowest()], lambda k, b: [larger(b, self.term(at, k))])
            return self.narrow(best)

        return self.map(self.kept(self.inputs[0].sizes), element)

    def first_max(self) -> Tensor:
        def winner(*at: Value) -> list[Value]:
            def step(inner: Sequence[Value], best: Value, position: Value) -> list[Value]:
                value = self.term(at, inner)
                wins = beats(value, best)
                return [where(wins, value, best), where(wins, flatten(inner, self.reduced()), position)]

            return [self.scan("ordered", [self.lowest(), constant(0)], step)[1].to(f64)]

        def element(*at: Value) -> Value:
            position = flatten([at[axis] for axis in self.op.option("axes")], self.reduced())
            return where(winners[self.kept(at)].equals(position.to(f64)), constant(1, f64), 0).to(
                self.element
            )

        (winners,) = generate_many("argmax", self.kept(self.inputs[0].sizes), winner)
        return self.map(self.inputs[0].sizes, element)

    def reshape(self) -> Tensor:
        source, sizes = self.inputs[0], self.given_sizes()
        old, new = ([size for size in shape if size.known != 1] for shape in (source.sizes, sizes))
        # In floats, so that no product wraps round.
        before, after = (
            reduce(operator.mul, (s.to(f64) for s in shape), constant(1, f64)) for shape in (old, new)
        )
        require(before.equals(after), "reshape: cannot turn {0} elements into {1}", before, after)
        shared = 0
        while shared < min(len(old), len(new)) and _same(old[shared], new[shared]):
            shared += 1
        if max(len(old), len(new)) > shared + 1 and source.layout == layout_of(self.result) == "contiguous":
            return source.reshaped(sizes)

        def element(*at: Value) -> Value:
            indices = [position for position, size in zip(at, sizes) if size.known != 1]
            rest = unflatten(flatten(indices[shared:], new[shared:]), old[shared:])
            positions = iter([*indices[:shared], *rest])
            return source[[0 if size.known == 1 else next(positions) for size in source.sizes]]

        return self.map(sizes, element)

    def transpose(self) -> Tensor:
        source, axes = self.inputs[0], self.op.option("axes")
        sizes = [source.sizes[axis] for axis in axes]
        return self.map(sizes, lambda *at: source[[at[axes.index(axis)] for axis in range(len(axes))]])

    def along_axis(self, values: Sequence[Value], replacement: Value) -> list[Value]:
        return [replacement if axis == self.op.option("axis") else value for axis, value in enumerate(values)]

    def concatenate(self) -> Tensor:
        axis, sizes = self.op.option("axis"), list(self.inputs[0].sizes)
        for part in self.inputs[1:]:
            sizes = [
                a + b if k == axis else same_size(a, b, f"concatenate: the sizes of axis {k}")
                for k, (a, b) in enumerate(zip(sizes, part.sizes))
            ]

        def element(at: Sequence[Value], parts: Sequence[Tensor]) -> Value:
            if len(parts) == 1:
                return parts[0][at]
            first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            border = reduce(operator.add, (part.sizes[axis] for part in first))
            beyond = self.along_axis(at, at[axis] - border)
            return branch(at[axis] < border, lambda: [element(at, first)], lambda: [element(beyond, second)])[
                0
            ]

        return self.map(sizes, lambda *at: element(at, self.inputs))

    def stride(self, part: Value, whole: Value) -> tuple[Value, int]:
        """The start and step of a slice, checked against the sizes of its part and its whole."""
        start, step = Value(self.op.operands[1]), self.op.option("step")
        last = start.to(f64) + (part - 1).to(f64) * step
        fits = (part > 0) & (start >= 0) & (start < whole) & (last >= 0) & (last < whole.to(f64))
        message = f"{self.op.name}: {{0}} elements from position {{1}} do not fit an axis of {{2}}"
        require(fits | (part.equals(0) & (whole >= 0)), message, part, start, whole)
        return start, step

    def slice(self) -> Tensor:
        source, axis, size = self.inputs[0], self.op.option("axis"), Value(self.op.operands[2])
        start, step = self.stride(size, source.sizes[axis])
        return self.map(
            self.along_axis(source.sizes, size),
            lambda *at: source[self.along_axis(at, start + at[axis] * step)],
        )

    def unslice(self) -> Tensor:
        source, axis, size = self.inputs[0], self.op.option("axis"), Value(self.op.operands[2])
        start, step = self.stride(source.sizes[axis], size)

        def element(*at: Value) -> Value:
            k = (at[axis] - start) // step
            exact = constant(True, i1) if step == 1 else (k * step).equals(at[axis] - start)
            within = exact & (k >= 0) & (k < source.sizes[axis])
            return branch(
                within, lambda: [source[self.along_axis(at, k)]], lambda: [constant(0, self.element)]
            )[0]

        return self.map(self.along_axis(source.sizes, size), element)


def _same(a: Value, b: Value) -> bool:
    return a.ssa is b.ssa or (a.known is not None and a.known == b.known)
