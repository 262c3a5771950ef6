"""A model's sizes as polynomials in those that only a run can tell, and what a proof assumes of them."""

from functools import reduce
from typing import Any, TypeAlias

import onnx_ir as ir
import sympy

from roicomp.onnx.nodes import Mismatch, Nodes, attribute, constant, integers, is_op, operand, origin, require

Size: TypeAlias = Any
"""A SymPy expression with integer coefficients, or an int."""
Shape = tuple[Size, ...]


def quotient(a: Size, b: Size) -> Size:
    """a / b if that is a whole number whatever the symbols are, and otherwise None."""
    numerator, denominator = sympy.cancel(a / b).as_numer_denom()
    return numerator if denominator == 1 else None


class Sizes:
    """Every symbol is taken to be positive. `shapes` has the shapes that a proof has worked out so far."""

    def __init__(self) -> None:
        self.shapes: dict[ir.Value, Shape] = {}
        self._symbols: dict[object, Size] = {}
        self._places: dict[Size, tuple[str, ir.Value, int]] = {}
        self._bindings: dict[Size, Size] = {}
        self._assumed: list[Size] = []
        self._bounds: list[Size] = []

    def _symbol(self, kind: str, value: ir.Value, position: int) -> Size:
        """For a tensor's "axis" or "element". A model's own names for sizes are unchecked, so go unused."""
        place = kind, value, position
        if place not in self._symbols:
            symbol = self._symbols[place] = sympy.Symbol(
                f"s{len(self._symbols)}", integer=True, positive=True
            )
            self._places[symbol] = place
            self._assumed += [symbol - 1] * (kind == "element")
        return self._symbols[place]

    def axis(self, value: ir.Value, axis: int) -> Size:
        size = None if value.shape is None else value.shape[axis]
        return (
            sympy.Integer(size) if isinstance(size, int) and size >= 0 else self._symbol("axis", value, axis)
        )

    def shape(self, value: ir.Value) -> Shape:
        value = origin(value)
        if value in self.shapes:
            return self.shapes[value]
        if value.shape is None:
            raise Mismatch("the model does not give the rank of a tensor in it")
        return tuple(self.axis(value, axis) for axis in range(len(value.shape)))

    def numbers(self, value: ir.Value) -> list[Size]:
        """The elements of a scalar or a vector of sizes."""
        value = origin(value)
        if (array := constant(value)) is not None:
            require(array.dtype.kind == "i" and array.ndim <= 1, "a size is not an integer")
            return list(map(sympy.Integer, array.ravel().tolist()))
        try:
            return self._computed(value)
        except Mismatch:
            shape = None if value.shape is None else list(value.shape) or [1]
            if shape is None or len(shape) != 1 or not isinstance(shape[0], int):
                raise
            return [self._symbol("element", value, position) for position in range(shape[0])]

    def _computed(self, value: ir.Value) -> list[Size]:
        node = value.producer()
        if node is None or node.domain:
            raise Mismatch("a size comes from outside the model")
        if node.op_type == "Shape":
            return list(self.shape(operand(node, 0))[attribute(node, "start", 0) : attribute(node, "end")])
        if node.op_type == "Concat":
            return [size for k in range(len(node.inputs)) for size in self.numbers(operand(node, k))]
        if is_op(node, "Reshape", "Squeeze", "Unsqueeze"):
            require(value.shape is not None and len(value.shape) <= 1, "sizes are held in a matrix")
            return self.numbers(operand(node, 0))
        if node.op_type == "Gather":
            whole, picks = self.numbers(operand(node, 0)), integers(node, 1)
            require(all(-len(whole) <= k < len(whole) for k in picks), "a size is read out of range")
            return [whole[k] for k in picks]
        if node.op_type == "Slice":
            require(integers(node, 4, default=[1]) == [1], "sizes are sliced in steps")
            return self.numbers(operand(node, 0))[
                integers(node, 1, "starts")[0] : integers(node, 2, "ends")[0]
            ]
        require(is_op(node, "Add", "Mul"), f"a size comes from a {node.op_type}")
        a, b = self.numbers(operand(node, 0)), self.numbers(operand(node, 1))
        require(len(a) == len(b) and all(x.is_nonnegative for x in a + b), "a size may be negative")
        return [x + y if node.op_type == "Add" else x * y for x, y in zip(a, b)]

    def resolved(self, size: Size) -> Size:
        """In one normal form, under all that has been assumed."""
        return sympy.expand(sympy.sympify(size).xreplace(self._bindings))

    def assume_equal(self, a: Size, b: Size, reason: str) -> bool:
        """Go on as if they were equal, unless they cannot be. Says whether that eliminated a symbol."""
        a, b = self.resolved(a), self.resolved(b)
        if a == b:
            return False
        require((a - b).is_zero is None, reason)
        a, b = sympy.cancel(a / b).as_numer_denom()
        self._assumed += [a - b, b - a]
        for one, other in ((a, b), (b, a)):
            if one.is_Symbol and not other.has(one):
                self._bindings = {key: size.xreplace({one: other}) for key, size in self._bindings.items()}
                self._bindings[one] = other
                return True
        return False

    def assume_at_most(self, a: Size, b: Size) -> None:
        self._bounds.append(b - a)

    def conditions(self) -> list[Size]:
        """What has been assumed, as sizes that must not be negative."""
        open_bounds = [size for size in self._bounds if not self.resolved(size).is_nonnegative]
        require(not any(self.resolved(size).is_negative for size in open_bounds), "a slice is cut short")
        return [*dict.fromkeys(self._assumed + open_bounds)]

    def emit(self, nodes: Nodes, sizes: list[Size]) -> ir.Value:
        """An int64 vector of these sizes."""
        if all(sympy.sympify(size).is_Integer for size in sizes):
            return nodes.constant(list(map(int, sizes)))
        return nodes.add("Concat", *[self._emit(nodes, sympy.sympify(size)) for size in sizes], axis=0)

    def _emit(self, nodes: Nodes, size: Size) -> ir.Value:
        if size.is_Integer:
            return nodes.constant([int(size)])
        if size.is_Symbol:
            kind, value, position = self._places[size]
            if kind == "element":
                value = nodes.add("Reshape", nodes.add("Cast", value, to=ir.DataType.INT64), [-1])
            return nodes.add("Gather", nodes.add("Shape", value) if kind == "axis" else value, [position])
        parts = [size.base] * int(size.exp) if size.is_Pow else size.args
        op_type = "Add" if size.is_Add else "Mul"
        return reduce(lambda a, b: nodes.add(op_type, a, b), [self._emit(nodes, part) for part in parts])
