"""What the reference of a sampling op is: a function that lists the taps of one row of its result.

`rows.py` derives the result and the gradients from that.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from roicomp_dialects.declarations.sampling import SamplingDef
from roicomp_dialects.roi.box_ops import BoxOp, op_class

BLOCK = 2**18
"""How many samples or products to hold at once. It bounds memory and nothing else."""


@dataclass(frozen=True)
class Box:
    """One row of a sampling op. Its floats have the geometry's type, and `scalar` is usually the scale."""

    op: BoxOp
    coordinates: np.ndarray
    scalar: np.floating
    image: np.ndarray
    """[C, H, W]: the image that the row names."""
    operands: Mapping[str, np.ndarray]
    """The declared operands. Of one with a K axis, this is the row's part, without that axis."""
    shape: tuple[int, ...]
    """[C, P, Q]: that of the row's result."""
    groups: int

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[1], self.shape[2]

    @property
    def scaled(self) -> np.ndarray:
        return self.coordinates * self.scalar


class Taps(NamedTuple):
    """Bin (p, q) gains `weight` times pixel (y, x), which is on the map. The fields broadcast together."""

    p: ArrayLike
    q: ArrayLike
    y: ArrayLike
    x: ArrayLike
    weight: ArrayLike
    channel: ArrayLike | None = None
    """The one channel that each tap applies to; None for all of them."""
    group: ArrayLike | None = None
    """Or the one group of channels."""


TapsFunction = Callable[[Box], Iterable[Taps]]


def first_level(op: BoxOp, boxes: np.ndarray, scales: Sequence[np.floating]) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(len(boxes), int), np.ones(len(boxes), bool)


@dataclass(frozen=True)
class Reference:
    taps: TapsFunction
    slopes: Callable[[Box, np.ndarray], Iterable[Taps]] | None = None
    """The taps' derivative as the box's coordinates move in a direction. None takes a finite difference."""
    contrast: Callable[[Box], np.ndarray] = lambda box: box.image
    """The image that `slopes` apply to. An op whose fill gains the weight that its taps lose subtracts it."""
    operand_slopes: Callable[[Box, Mapping[str, np.ndarray]], Iterable[Taps]] | None = None
    """The taps' derivative as each operand moves in a direction. None takes a finite difference."""
    magnitudes: Callable[[Box], np.ndarray] = lambda box: box.scaled
    """The numbers that must stay within MAX_COORDINATE."""
    constant: Callable[[Box], ArrayLike] = lambda box: 0.0
    """[P, Q] or [C, P, Q]: what each bin holds before its taps are added."""
    result: Callable[[Box, np.ndarray], np.ndarray] = lambda box, values: values
    """The row's result from its bins' values, if it is not those: an op that gives integers rounds here."""
    invalid: Callable[[Box], np.ndarray] | None = None
    """[P, Q] or [P, Q, G, S]: the samples that have no taps, and make their bins and their gradients NaN."""
    levels: Callable[[BoxOp, np.ndarray, Sequence[np.floating]], tuple[np.ndarray, np.ndarray]] = first_level
    """For an op on a pyramid: the map that each box reads, and whether it reads any."""


REFERENCES: dict[type[BoxOp], Reference] = {}


def register(*ops: SamplingDef | type[BoxOp], **extras: Any) -> Callable[[TapsFunction], TapsFunction]:
    """Make a function that yields one box's `Taps` the reference for an op, gradients included.

        @register(CornerOp)
        def corner(box):
            x, y = box.scaled[:2].astype(int)
            if 0 <= y < box.image.shape[1] and 0 <= x < box.image.shape[2]:
                yield Taps(p=0, q=0, y=y, x=x, weight=1.0)

    The function never sees a padded row or a box that is not finite. `extras` are `Reference`'s other fields.
    """

    def decorate(taps: TapsFunction) -> TapsFunction:
        REFERENCES.update(dict.fromkeys(map(op_class, ops), Reference(taps, **extras)))
        return taps

    return decorate


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Cuts a grid's rows into blocks of a size that is safe to hold."""
    step = BLOCK // max(columns, 1) + 1
    return [slice(start, start + step) for start in range(0, rows, step)]


def round_half_away(value: Any) -> np.ndarray:
    """Exact, where floor(value + 0.5) would round the float just below a half upwards."""
    whole = np.trunc(value)
    return (whole + np.sign(value) * (np.abs(value - whole) >= 0.5)).astype(int)
