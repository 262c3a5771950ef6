"""How to declare an op on whole tensors: an elementwise op, a reduction, or one that moves data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from roicomp_dialects.declarations.base import OpDef, Option, Options

Shape = tuple[Any, ...]
"""Sizes of any type, with None for one that is not known."""


@dataclass(frozen=True)
class Axis(Option):
    """An axis of the op's first input."""


@dataclass(frozen=True)
class Axes(Option):
    """Axes of the op's first input, in increasing order unless they are a `permutation` of them all."""

    permutation: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorDef(OpDef):
    """An op with one result."""

    arity: int | None = 1
    """The number of tensors that it takes, or None for one or more."""
    elements: Literal["any", "float", "integer"] = "any"
    """What its result may hold."""
    data: tuple[int, int | None] = (0, None)
    """The range of inputs that have the result's element type. The others share one of their own."""
    indices: tuple[str, ...] = ()
    """The names of its index operands."""
    sized: bool = False
    """Whether its `sizes` operands give the result's dynamic sizes, in order."""
    shape: Callable[..., Shape | None] = lambda options, first, *others: first
    """The result's shape from the options and the inputs' shapes, or None if they say nothing about it."""

    @property
    def group(self) -> str:
        """The name of the operand group that holds the inputs."""
        return "input" if self.arity == 1 else "inputs"


def common_shape(*shapes: Shape, stretches: int | None = None) -> Shape:
    """The shape that all must have, but for a static size that `stretches`."""
    if len(set(map(len, shapes))) > 1:
        raise ValueError(f"the operands must have one rank, got {[len(shape) for shape in shapes]}")
    common = []
    for sizes in zip(*shapes):
        known = set(sizes) - {None, stretches}
        if len(known) > 1:
            raise ValueError(f"sizes {list(sizes)} do not {'broadcast' if stretches else 'agree'}")
        common.append(known.pop() if known else None if None in sizes else stretches)
    return tuple(common)


@dataclass(frozen=True, eq=False, kw_only=True)
class ElementwiseDef(TensorDef):
    """Its inputs have one rank, and a static size of 1 broadcasts."""

    ufunc: str | None = None
    """The NumPy ufunc that it traces, which is also its reference."""
    gradient: Callable[..., Sequence[Any]] | None = None
    """From the cotangent g, the result y, the inputs and the options: each input's gradient, or None for 0.

    It is written with operators, and with calls of other declarations. Without it, the op is flat.
    """
    shape: Callable[..., Shape] = lambda options, *shapes: common_shape(*shapes, stretches=1)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Apply the op within a `gradient`. Numbers may stand for all inputs but one."""
        return next(x for x in inputs if not isinstance(x, float)).apply(self, inputs, options)


def _without_axes(options: Options, shape: Shape) -> Shape:
    return tuple([size for axis, size in enumerate(shape) if axis not in options["axes"]])


@dataclass(frozen=True, eq=False, kw_only=True)
class ReductionDef(TensorDef):
    """It combines the elements along `axes`."""

    options: tuple[Option, ...] = (Axes("axes"),)
    needs_element: bool = False
    """Whether an empty axis is an error."""
    shape: Callable[..., Shape] = _without_axes
