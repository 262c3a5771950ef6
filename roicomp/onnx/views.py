"""Following data through Reshape, Transpose, Slice and their like, as a strided view of where it came from.

Two chains of such nodes move data alike if they give equal views, however an exporter has spelt them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir
import sympy

from roicomp.onnx.nodes import attribute, constant, has_operand, integers, is_op, operand, origin, require
from roicomp.onnx.sizes import Shape, Size, Sizes, quotient

MOVES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather")
_TO_THE_END = 2**31 - 1


class Run(NamedTuple):
    """Elements at equal distances in the source."""

    size: Size
    stride: Size


Axis = tuple[Run, ...]
"""The runs that a Reshape has joined, outermost first."""


@dataclass(frozen=True)
class View:
    axes: tuple[Axis, ...]
    offset: Size = 0

    @classmethod
    def dense(cls, shape: Sequence[Size]) -> "View":
        return cls(tuple((Run(size, sympy.prod(shape[k + 1 :])),) for k, size in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        return tuple(sympy.Mul(*[run.size for run in axis]) for axis in self.axes)

    def flattened(self) -> "View":
        return replace(self, axes=(sum(self.axes, ()),))


def moves_to(value: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
    """Where the value's data comes from, and each step on the way here, in order."""
    value, steps = origin(value), list[ir.Value]()
    while (node := value.producer()) and is_op(node, *MOVES):
        if node.op_type == "Gather" and getattr(constant(operand(node, 1)), "size", 0) != 1:
            break
        steps.insert(0, value)
        value = origin(operand(node, 0))
    return value, steps


class Views(Sizes):
    def normal(self, view: View) -> View:
        """With no run of one element, and none that merely continues another."""
        return View(tuple(map(self._merged, view.axes)), self.resolved(view.offset))

    def _merged(self, axis: Iterable[Run]) -> Axis:
        runs: list[Run] = []
        for size, stride in (map(self.resolved, run) for run in axis):
            if runs and runs[-1].stride == self.resolved(size * stride):
                size = self.resolved(size * runs.pop().size)
            runs += [Run(size, stride)] * (size != 1)
        return tuple(runs)

    def same(self, a: View, b: View) -> bool:
        return self.normal(a) == self.normal(b)

    def keeps_order(self, view: View, source: ir.Value) -> bool:
        """Whether the view is a mere Reshape of its source."""
        return self.same(view.flattened(), View.dense(self.shape(source)).flattened())

    def follow(self, source: ir.Value, steps: Iterable[ir.Value]) -> View:
        """A step that is no move must work element by element, and is passed over."""
        view = View.dense(self.shape(source))
        for value in steps:
            require(0 not in view.shape, "a tensor in it is empty")
            node = value.producer()
            if node is not None and node.op_type in MOVES:
                view = self.normal(self._moved(self.normal(view), node, value))
            self.shapes[value] = view.shape
        return view

    def _moved(self, view: View, node: ir.Node, value: ir.Value) -> View:
        axes, rank = list(view.axes), len(view.axes)
        match node.op_type:
            case "Reshape":
                shape = self.numbers(operand(node, 1))
                if not attribute(node, "allowzero", 0):
                    shape = [
                        view.shape[_axis(k, rank)] if size == 0 else size for k, size in enumerate(shape)
                    ]
                return self._reshaped(view, shape)
            case "Flatten":
                cut = attribute(node, "axis", 1)
                axes = [sum(axes[:cut], ()), sum(axes[cut:], ())]
            case "Transpose":
                axes = [axes[_axis(k, rank)] for k in attribute(node, "perm", tuple(reversed(range(rank))))]
            case "Unsqueeze":
                new = integers(node, 1, "axes")
                for k in sorted(_axis(k, rank + len(new)) for k in new):
                    axes.insert(k, ())
            case "Squeeze":
                for k in sorted((_axis(k, rank) for k in integers(node, 1, "axes")), reverse=True):
                    require(not axes.pop(k), "it squeezes an axis that may be longer than 1")
            case "Gather":
                axis, (index,) = _axis(attribute(node, "axis", 0), rank), integers(node, 1)
                view = self._sliced(view, axis, sympy.Integer(index), sympy.Integer(index + 1 or _TO_THE_END))
                axes = [*view.axes[:axis], *[()] * constant(operand(node, 1)).ndim, *view.axes[axis + 1 :]]  # type: ignore[union-attr]
            case "Split":
                return self._part(view, node, node.outputs.index(value))
            case "Slice":
                starts, ends = self.numbers(operand(node, 1)), self.numbers(operand(node, 2))
                require(set(integers(node, 4, default=[1])) == {1}, "it slices in steps")
                for axis, start, end in zip(integers(node, 3, default=range(len(starts))), starts, ends):
                    view = self._sliced(view, _axis(axis, rank), start, end)
                return view
        return replace(view, axes=tuple(axes))

    def _part(self, view: View, split: ir.Node, position: int) -> View:
        axis, count = _axis(attribute(split, "axis", 0), len(view.axes)), len(split.outputs)
        if has_operand(split, 1):
            lengths = self.numbers(operand(split, 1))
        else:
            lengths = list(attribute(split, "split", ())) or [quotient(view.shape[axis], count)] * count
        require(len(lengths) == count and None not in lengths, "it splits into parts of unknown sizes")
        start = sympy.Add(*lengths[:position])
        return self._sliced(view, axis, start, start + lengths[position])

    def _sliced(self, view: View, axis: int, start: Size, end: Size) -> View:
        require(len(view.axes[axis]) <= 1, "it slices an axis that joins two others")
        ((size, stride),) = view.axes[axis] or [Run(sympy.Integer(1), 0)]
        start, end = (bound + size if bound.is_negative else bound for bound in (start, end))
        end = size if end.is_Integer and (end >= _TO_THE_END or (end - size).is_positive) else end
        for low, high in ((0, start), (start + 1, end), (end, size)):
            self.assume_at_most(low, high)
        axes = (*view.axes[:axis], (Run(end - start, stride),), *view.axes[axis + 1 :])
        return View(axes, view.offset + start * stride)

    def _reshaped(self, view: View, shape: Sequence[Size]) -> View:
        """Where sizes have different symbols, it assumes what would let the axes line up, and tries again."""
        reason = "it reshapes across axes"
        require(shape.count(-1) <= 1 and all(size == -1 or size.is_positive for size in shape), reason)
        while True:
            view, shape = self.normal(view), list(map(self.resolved, shape))
            try:
                return replace(view, axes=_regrouped(list(sum(view.axes, ())), shape))
            except _Unrelated as sizes:
                a, b = (size.as_content_primitive()[1] for size in sizes.args)
                a, b = sizes.args if 1 in (a, b) else (a, b)
                if -1 not in shape:
                    totals = sympy.cancel(sympy.prod(view.shape) / sympy.prod(shape))
                    require(totals.free_symbols, reason)
                    if any(side.is_Symbol for side in totals.as_numer_denom()):
                        a, b = totals.as_numer_denom()
                require(self.assume_equal(a, b, reason), reason)


def _axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, "an axis in it is out of range")
    return axis % rank


class _Unrelated(Exception):
    """Two sizes, of which neither is known to divide the other."""


def _regrouped(runs: list[Run], shape: Sequence[Size]) -> tuple[Axis, ...]:
    free = shape.index(-1) if -1 in shape else len(shape)
    outer = [_take(runs, size, inner=False) for size in shape[:free]]
    inner = [_take(runs, size, inner=True) for size in reversed(shape[free + 1 :])]
    if runs and -1 not in shape:
        raise _Unrelated(runs[0].size, sympy.Integer(1))
    return (*outer, *[tuple(runs)] * (-1 in shape), *reversed(inner))


def _take(runs: list[Run], size: Size, inner: bool) -> Axis:
    """Remove an axis of this size from one end of the runs."""
    taken, end = list[Run](), -1 if inner else 0
    while size != 1:
        if not runs:
            raise _Unrelated(size, sympy.Integer(1))
        length, stride = runs[end]
        if (left := quotient(size, length)) is not None:
            taken.append(runs.pop(end))
            size = left
        elif (left := quotient(length, size)) is not None:
            taken.append(Run(size, stride if inner else stride * left))
            runs[end], size = Run(left, stride * size if inner else stride), 1
        else:
            raise _Unrelated(length, size)
    return tuple(taken[::-1] if inner else taken)
