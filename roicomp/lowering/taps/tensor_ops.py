"""Lower arithmetic, reductions and data movement: each op becomes one map, which `fuse` may then inline."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import takewhile
from typing import Any

from xdsl.dialects.builtin import Signedness, f64, i1, i64
from xdsl.ir import SSAValue

from roicomp.ir import dsl
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import (
    Step,
    Value,
    arithmetic_type,
    beats,
    branch,
    constant,
    flatten,
    is_nan,
    loop,
    nested_fori,
    nested_loops,
    nested_sum,
    product,
    require,
    where,
)
from roicomp.ir.tensors import Tensor, are_same, generate, generate_many, reindex, same_size, serial
from roicomp.lowering.taps.formulas import FLOAT_FORMULAS, INT64_MIN, INTEGER_FORMULAS, UINT64_FORMULAS
from roicomp_dialects.elements import ELEMENT_TYPES, FLOATS
from roicomp_dialects.roi import tensor_ops as roi
from roicomp_dialects.roi.base import TensorOp
from roicomp_dialects.roi.types import layout_of
from roicomp_dialects.syntax import element_of, shape_of

UINT64 = ELEMENT_TYPES["uint64"]


def convert(value: Value, element: Any) -> Value:
    """Like `Value.to`, but floats saturate on their way to an integer, and NaN gives 0."""
    if element in FLOATS or not value.is_float:
        return value.to(element)
    bits = element.bitwidth - (element.signedness.data != Signedness.UNSIGNED)
    low, beyond = (-(2.0**bits) if bits < element.bitwidth else 0.0), 2.0**bits
    wide = value.to(f64)
    fitted = where(is_nan(wide) | (wide >= beyond), 0, dsl.maximum(wide, low)).to(element)
    return where(wide >= beyond, 2**bits - 1, fitted)


def widened(value: Value) -> Value:
    """In the type that arithmetic uses. For integers that is i64, which LLVM narrows again where it can."""
    return value.to(arithmetic_type(value.type) if value.is_float else i64)


class TensorLowering:
    """An op that is not elementwise is lowered by the method of its name."""

    def __init__(self, op: TensorOp, tensors: dict[SSAValue, Tensor]):
        self.op, self.result, self.name = op, op.results[0], op.name.removeprefix("roi.")
        self.inputs = [tensors[operand] for operand in op.operands if operand in tensors]
        self.element = element_of(self.result)
        self.wide = arithmetic_type(self.element) if self.element in FLOATS else i64

    def lower(self) -> Tensor:
        return self.elementwise() if isinstance(self.op, roi.ElementwiseOp) else getattr(self, self.name)()

    def map(self, sizes: Sequence[Value], element: Callable[..., Value]) -> Tensor:
        return generate(self.name, sizes, element, layout=layout_of(self.result))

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

    def iota(self) -> Tensor:
        return self.map(self.given_sizes(), lambda k: k.to(self.element))

    def broadcast_sizes(self, first: int = 0, sizes: Sequence[Value] | None = None) -> list[Value]:
        """Merge the sizes of the inputs from the `first` on, with each other and with any `sizes`."""
        merged: list[Value | None] = [*sizes] if sizes else [None] * len(self.inputs[first].sizes)
        for operand, tensor in zip(self.op.operands[first:], self.inputs[first:]):
            for axis, (static, size) in enumerate(zip(shape_of(operand), tensor.sizes)):
                if static != 1:
                    other = merged[axis]
                    what = f"{self.op.name}: the sizes of axis {axis}"
                    merged[axis] = size if other is None else same_size(other, size, what)
        return [constant(1) if size is None else size for size in merged]

    def broadcast_reads(self, at: Sequence[Value], sizes: Sequence[Value], first: int = 0) -> list[Value]:
        return [
            tensor[[0 if n == 1 != size.known else k for n, size, k in zip(shape_of(operand), sizes, at)]]
            for operand, tensor in zip(self.op.operands[first:], self.inputs[first:])
        ]

    def elementwise(self) -> Tensor:
        sizes, source = self.broadcast_sizes(), self.inputs[0].element
        table = (
            FLOAT_FORMULAS if source in FLOATS else UINT64_FORMULAS if source == UINT64 else INTEGER_FORMULAS
        )
        formula = table[self.op.definition]

        def element(*at: Value) -> Value:
            return formula(*map(widened, self.broadcast_reads(at, sizes)), **self.op.options).to(self.element)

        return self.map(sizes, element)

    def broadcast(self) -> Tensor:
        sizes = self.broadcast_sizes(sizes=self.given_sizes())
        return self.map(sizes, lambda *at: self.broadcast_reads(at, sizes)[0])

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
        return widened(self.inputs[0][indices])

    def sum(self) -> Tensor:
        sizes = self.reduced()

        def element(*at: Value) -> Value:
            value = nested_sum("k", sizes, constant(0, self.wide), lambda *inner: self.term(at, inner))
            if isinstance(self.op, roi.MeanOp):
                value = value / product(sizes).to(self.wide)
            return value.to(self.element)

        return self.map(self.kept(self.inputs[0].sizes), element)

    mean = sum

    def scan(self, kind: str, initial: list[Value], step: Step) -> list[Value]:
        """Carry values through the reduced axes in row-major order: `step(indices, *carried)`."""
        sizes = self.reduced()
        return nested_fori([f"k{depth}" for depth in range(len(sizes))], kind, sizes, initial, step)

    def lowest(self) -> Value:
        return constant(-math.inf if self.element in FLOATS else INT64_MIN, self.wide)

    def max(self) -> Tensor:
        require(product(self.reduced()) > 0, "max: an axis with no elements has no maximum")

        def signed(value: Value) -> Value:
            """With its top bit flipped, a uint64 compares as it should."""
            return value ^ INT64_MIN if self.element == UINT64 else value

        def element(*at: Value) -> Value:
            larger = dsl.maximum_or_nan if self.element in FLOATS else dsl.maximum
            (best,) = self.scan("reduce", [self.lowest()], lambda k, b: [larger(b, signed(self.term(at, k)))])
            return signed(best).to(self.element)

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
        counts = [reduce(operator.mul, (s.to(f64) for s in shape), constant(1, f64)) for shape in (old, new)]
        if [size.ssa for size in old] != [size.ssa for size in new]:
            require(Value.equals(*counts), "reshape: cannot turn {0} elements into {1}", *counts)
        # Only the axes between those that stay, at the front and at the back, are merged or split.
        front = _common_start(old, new)
        back = _common_start(old[front:][::-1], new[front:][::-1])
        regroups = max(len(old), len(new)) - front - back > 1
        if regroups and source.layout == layout_of(self.result) == "contiguous":
            return source.reshaped(sizes)

        def element(*at: Value) -> Value:
            indices = [position for position, size in zip(at, sizes) if size.known != 1]
            positions = iter(reindex(indices, new, old))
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
            in_first = at[axis] < border
            return branch(in_first, lambda: [element(at, first)], lambda: [element(beyond, second)])[0]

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

    def checked_indices(self, lengths: Sequence[Value]) -> tuple[list[Value], Callable[..., Any]]:
        """The sizes that the index tensors broadcast to, and a function that reads them at a place there.

        The positions are clamped to their axes. The function also says whether they were on them already.
        """
        sizes = self.broadcast_sizes(1)
        for indices, length in zip(self.inputs[1:], lengths):
            require((length > 0) | product(sizes).equals(0), "an axis of size 0 cannot be indexed")
            _check_indices(indices, length, product(sizes) > 0)

        def positions(at: Sequence[Value]) -> tuple[list[Value], Value]:
            given = [index.to(INDEX) for index in self.broadcast_reads(at, sizes, 1)]
            wrapped = [where(k < 0, k + n, k) for k, n in zip(given, lengths)]
            safe = [dsl.clamp(k, 0, n - 1) for k, n in zip(wrapped, lengths)]
            return safe, reduce(operator.and_, map(Value.equals, safe, wrapped))

        return sizes, positions

    def take(self) -> Tensor:
        source, count = self.inputs[0], len(self.inputs) - 1
        sizes, positions = self.checked_indices(source.sizes)

        def element(*at: Value) -> Value:
            """A GPU cannot raise, so there a bad index gives NaN, or 0 among integers."""
            place, valid = positions(at)
            return where(
                valid, source[[*place, *at[len(sizes) :]]], math.nan if self.element in FLOATS else 0
            )

        return self.map([*sizes, *source.sizes[count:]], element)

    def index_add(self) -> Tensor:
        """Indices may repeat, so it adds in their order, and in float64 since they may do so often."""
        part, whole, count = self.inputs[0], self.given_sizes(), len(self.inputs) - 1
        sizes, positions = self.checked_indices(whole)
        for size, expected in zip(part.sizes, [*sizes, *whole[count:]]):
            same_size(size, expected, "roi.index_add: the sizes of the values and of their places")

        def add(sums: Buffer) -> None:
            with loop("e", "parallel", product(whole)) as e:
                sums.reshaped([product(whole)])[e] = constant(0, f64)
            with nested_loops([f"d{k}" for k in range(len(part.sizes))], "ordered", part.sizes) as at:
                place = [*positions(at)[0], *at[len(sizes) :]]
                sums[place] = sums[place] + part[at].to(f64)

        sums = serial(self.name, f64, whole, add)
        return self.map(whole, lambda *at: sums[at].to(self.element))


def _common_start(a: Sequence[Value], b: Sequence[Value]) -> int:
    return len(list(takewhile(bool, map(are_same, a, b))))


def _check_indices(indices: Tensor, length: Value, used: Value) -> None:
    """A check keeps its loop serial, so it has a nest of its own."""

    def check(*at: Value) -> list[Value]:
        index, limit = indices[at].to(f64), length.to(f64)
        message = "index {0} is outside an axis of size {1}"
        require(((index >= -limit) & (index < limit)) | ~used, message, index, length)
        return []

    generate_many("check", indices.sizes, check)
