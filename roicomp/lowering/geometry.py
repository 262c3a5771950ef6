"""What a sampling op must say about itself: where each bin samples, and which pixels each sample taps.

Direction, layout, storage type and target are no concern of a geometry. It is written in the DSL, and runs
on dual numbers for the gradients of its boxes and operands.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xdsl.dialects.builtin import i1
from xdsl.ir import Attribute, SSAValue

from roicomp.errors import IRError
from roicomp.ir.builder import literal
from roicomp.ir.dsl import Value, constant, index, where
from roicomp.ir.dual import Dual, plain
from roicomp.ir.tensors import Tensor
from roicomp_dialects.declarations.sampling import SamplingDef
from roicomp_dialects.limits import MAX_COORDINATE
from roicomp_dialects.roi.box_ops import GEOMETRIES, BoxOp, op_class

Number = Any
"""A float of the geometry's type: a `Value`, or a `Dual` while a gradient is built."""

COORDINATE_LIMIT = float(MAX_COORDINATE)

POSITION_AXES = ("K", "G", "P", "Q", "S")
"""The axes of an operand that follow the sample being placed: its row, channel group, bin and number."""

Direction = tuple[str, tuple[int, ...]]
"""One number to differentiate by: an operand's name or "boxes", and an index for each of its other axes."""


@dataclass(frozen=True)
class Span:
    """A box along one axis of a map of `size` pixels: its scaled ends, to be cut into `bins`."""

    start: Number
    end: Number
    size: Value
    bins: Any
    """An int, or an index `Value` if the op takes its size from its operands."""
    axis: int = 0
    """0 for the rows, 1 for the columns."""
    extra: Sequence[Number] = ()
    """What `scaled` gave after the four corners."""
    scalar: Value | None = None
    """The map's scale or fill value."""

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


@dataclass
class Site:
    """One evaluation of a geometry: the sample that it places, and whether that has proved valid."""

    operands: Mapping[str, Tensor]
    sizes: Mapping[str, Value]
    float: Attribute
    position: Mapping[str, Value]
    direction: Direction | None = None
    seeds: list[SSAValue] = field(default_factory=list)
    valid: Value = field(default_factory=lambda: constant(True, i1))

    def seeded(self, number: Value, name: str, at: Sequence[Value | int]) -> Number:
        """A dual number, if this is the element that the gradient is taken for."""
        if self.direction is None or self.direction[0] != name:
            return number
        same = constant(True, i1)
        for position, wanted in zip(at, self.direction[1]):
            same = same & index(position).equals(wanted)
        if same.known == 0:
            return number
        one = Value(literal(1, self.float, shared=False))  # a seed is known by its identity
        self.seeds.append(where(same, one, 0).ssa)
        return Dual(number, Value(self.seeds[-1]))


class Geometry:
    """Subclass `Separable` or `Points`, and register the class with `@geometry_of(YOUR_OP)`."""

    site: Site
    """Set by the lowering, before it calls any method that emits code."""

    overlap = 1
    """Where the number of samples varies: how many bins along an axis may tap one pixel, their ends aside."""

    def __init__(self, op: BoxOp):
        self.op = op

    def read(self, operand: str, *at: Value | int, limit: float | None = COORDINATE_LIMIT) -> Number:
        """An element of a declared operand, as a float. `at` indexes the axes other than K, G, P, Q and S.

        A NaN, or a magnitude beyond `limit`, reads as 0 and makes the sample invalid. With no limit, the
        geometry must itself keep such a number from becoming an index.
        """
        axes = next((each.axes for each in self.op.definition.operands if each.name == operand), None)
        if axes is None:
            raise IRError(f"{self.op.name} declares no operand {operand!r}")
        named, site, rest = [axis for axis in axes if axis in POSITION_AXES], self.site, iter(at)
        if len(at) != len(axes) - len(named) or not set(named) <= set(site.position):
            raise IRError(
                f"{self.op.name}: {operand} has axes {axes}, and only {', '.join(site.position) or 'none'} "
                f"follow the sample here; read() got {len(at)} indices for the rest"
            )
        indices = [site.position[str(axis)] if axis in named else next(rest) for axis in axes]
        number = site.seeded(site.operands[operand][indices].to(site.float), operand, at)
        return number if limit is None else self.valid_if(abs(plain(number)) <= limit, number)

    def valid_if(self, condition: Value, number: Number) -> Number:
        """The number, or else 0, and then the sample is invalid.

        An invalid sample makes its bin and its own gradients NaN, and adds nothing to the maps' gradient.
        """
        self.site.valid = self.site.valid & condition
        return where(condition, number, 0)

    def size(self, axis: str) -> Value:
        """A size that the declaration names, such as "P"."""
        return self.site.sizes[axis]

    def check(self, sizes: Sequence[Value]) -> None:
        """Runs once in each call, and may `require` things of operands. `sizes` are the map's H and W."""

    def check_box(self, box: Sequence[Value]) -> None:
        """Runs once for each scaled box, and may `require` things of it."""

    def combiner(self) -> str:
        """How a bin combines its samples, unless the op declares it: "sum", "max", or "max_tap".

        The last is the greatest weighted tap. A maximum has a gradient for the maps alone.
        """
        return "sum"

    def level(self, box: Sequence[Value], scalars: Sequence[Value]) -> tuple[Value, Value]:
        """For a pyramid that is given no `levels`: the index of a box's map, and whether it has one."""
        raise IRError(f"{self.op.name} needs levels, since its geometry has no level()")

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

    per_bin = False
    """Whether a bin's samples along one axis depend on its place along the other, as they do if it reads an
    operand that has both P and Q. Each bin is then planned by itself."""

    def along(self, span: Span, p: Value, u: Value) -> Sample:
        """Sample `u` of bin `p`. Both are indices."""
        raise NotImplementedError


class Points(Geometry):
    """Each sample is placed on both axes at once. An op with an axis S has 1 by S samples in a bin."""

    def at(
        self, box: Sequence[Number], sizes: Sequence[Value], bin: Sequence[Value], sample: Sequence[Value]
    ) -> Sample:
        """One sample of one bin. `sizes`, `bin` and `sample` are (row, column) pairs of indices."""
        raise NotImplementedError

    def repeats(self) -> int | None:
        """The most taps of one bin that can give weight to the same pixel, if that is fewer than all.

        A gradient with few enough bins then needs no search for crowded pixels.
        """
        return None


G = TypeVar("G", bound=type[Geometry])


def geometry_of(*ops: SamplingDef | type[BoxOp]) -> Callable[[G], G]:
    def register(geometry: G) -> G:
        GEOMETRIES.update(dict.fromkeys(map(op_class, ops), geometry))
        return geometry

    return register
