"""What a box op must say about itself: where each bin samples, and which pixels each sample taps.

Direction, layout, storage type and target are no concern of a geometry. It is written in the DSL, and runs
on dual numbers for box gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from roicomp.lowering.dsl import Value
from roicomp_dialects.roi.box_ops import BoxOp

Number = Any
"""A float of the geometry's type: a `Value`, or a `Dual` while a box gradient is built."""


@dataclass(frozen=True)
class Span:
    """A box along one axis of a map of `size` pixels: its scaled ends, to be cut into `bins`."""

    start: Number
    end: Number
    size: Value
    bins: int

    @property
    def length(self) -> Value:
        """`size` as a float."""
        return self.size.to(self.start.type)


@dataclass(frozen=True)
class Sample:
    """One of a bin's `count` samples; for points, `count` and each pixel are (row, column) pairs.

    `taps` are (pixel, weight), with pixels on the map. A lone tap may have the weight None, for 1.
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
        return "sum"

    def scaled(self, box: Sequence[Number], scalar: Value) -> list[Number]:
        """The coordinates that the geometry receives."""
        return [coordinate * scalar for coordinate in box]

    def magnitudes(self, box: Sequence[Value], height: Value, width: Value) -> list[Value]:
        """The numbers that must stay within 2^22 for a scaled box to count as finite."""
        return list(box)

    def fill(self, scalar: Value) -> Value | float:
        """The value of a bin with no taps."""
        return 0.0


class Separable(Geometry):
    """A bin's samples are the product of samples along the rows and samples along the columns."""

    def along(self, span: Span, p: Value, u: Value) -> Sample:
        """Sample `u` of bin `p`. Both are indices."""
        raise NotImplementedError


class Points(Geometry):
    def at(
        self, box: Sequence[Number], sizes: Sequence[Value], bin: Sequence[Value], sample: Sequence[Value]
    ) -> Sample:
        """One sample of one bin. `sizes`, `bin` and `sample` are (row, column) pairs of indices."""
        raise NotImplementedError


GEOMETRIES: dict[type[BoxOp], type[Geometry]] = {}

G = TypeVar("G", bound=type[Geometry])


def geometry_of(*ops: type[BoxOp]) -> Callable[[G], G]:
    def register(geometry: G) -> G:
        GEOMETRIES.update(dict.fromkeys(ops, geometry))
        return geometry

    return register
