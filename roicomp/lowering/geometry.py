"""What a box op must say about itself: where each bin samples, and which pixels each sample taps.

Direction, layout, storage type and target are no concern of a geometry. It is written in the DSL, and runs
on dual numbers for box gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from roicomp.ir.dsl import Value
from roicomp_dialects.roi.box_ops import GEOMETRIES, BoxOp

Number = Any
"""A float of the geometry's type: a `Value`, or a `Dual` while a box gradient is built."""


@dataclass(frozen=True)
class Span:
    """A box along one axis of a map of `size` pixels: its scaled ends, to be cut into `bins`."""

    start: Number
    end: Number
    size: Value
    bins: int
    axis: int = 0
    """0 for the rows, 1 for the columns."""
    extra: Sequence[Number] = ()
    """What `scaled` gave after the four corners."""

    @property
    def length(self) -> Value:
        """`size` as a float."""
        return self.size.to(self.start.type)


@dataclass(frozen=True)
class Sample:
    """One of a bin's `count` samples; for points, `count` and each pixel are (row, column) pairs.

    `taps` are (pixel, weight), with pixels on the map. A weight may be a Python number, or None for 1.
    A sample that is not `inside` has the value 0. `count` must not depend on which sample this is.
    """

    count: Any
    taps: Sequence[tuple[Any, Number]]
    inside: Value | bool = True


class Geometry:
    """Subclass `Separable` or `Points`, and register the class with `@geometry_of(YourOp)`."""

    def __init__(self, op: BoxOp):
        self.op = op

    def combiner(self) -> str:
        """How a bin combines its samples: "sum", "max", or "max_tap" for the greatest weighted tap.

        A maximum has a gradient for the maps, but none for the boxes and no second derivative.
        """
        return "sum"

    def scaled(self, box: Sequence[Number], scalar: Value) -> list[Number]:
        """The numbers that the geometry receives: any function of the box's columns."""
        return [coordinate * scalar for coordinate in box]

    def magnitudes(self, box: Sequence[Value], height: Value, width: Value) -> list[Value]:
        """The numbers that must stay within 2^22 for a scaled box to count as finite."""
        return list(box)

    def fill(self, scalar: Value) -> Value | float:
        """The value of a bin with no taps."""
        return 0.0


class Separable(Geometry):
    """A bin's samples are the product of samples along the rows and samples along the columns.

    `scaled` must give x1, y1, x2 and y2 first. Any further numbers reach `along` as `span.extra`.
    """

    def along(self, span: Span, p: Value, u: Value) -> Sample:
        """Sample `u` of bin `p`. Both are indices."""
        raise NotImplementedError


class Points(Geometry):
    def at(
        self, box: Sequence[Number], sizes: Sequence[Value], bin: Sequence[Value], sample: Sequence[Value]
    ) -> Sample:
        """One sample of one bin. `sizes`, `bin` and `sample` are (row, column) pairs of indices."""
        raise NotImplementedError


G = TypeVar("G", bound=type[Geometry])


def geometry_of(*ops: type[BoxOp]) -> Callable[[G], G]:
    def register(geometry: G) -> G:
        GEOMETRIES.update(dict.fromkeys(ops, geometry))
        return geometry

    return register
