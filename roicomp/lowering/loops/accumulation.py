"""A `taps.accumulate` seen from outside its loops, for code that visits its bins in an order of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from roicomp.ir.analysis import values_behind
from roicomp.ir.buffers import Buffer
from roicomp.ir.dsl import Value, maximum, unwrap, wrap
from roicomp.ir.rewriting import ValueMap, recompute
from roicomp.lowering.loops.plans import Plan
from roicomp_dialects import taps
from roicomp_dialects.taps import AddToMapsOp

Position = dict[int, Value]
"""Indices along some of the axes (r, c, p, q), by the axis's number."""


def only_add(op: taps.AccumulateOp) -> AddToMapsOp | None:
    """The one op that adds, if the axes are (r, c, p, q), r picks the image and disjoint axes the channel."""
    adds, indices = [inner for inner in op.body.ops if isinstance(inner, AddToMapsOp)], op.body.block.args
    if len(adds) != 1 or len(indices) != 4 or 1 not in op.disjoint_axes():
        return None
    image, channel = (
        values_behind([value], op).intersection(indices) for value in (adds[0].image, adds[0].channel)
    )
    own = {indices[axis] for axis in op.disjoint_axes() if axis}
    return adds[0] if image <= {indices[0]} and channel <= own else None


def adds_own_bin(op: taps.AccumulateOp, add: AddToMapsOp) -> bool:
    """Whether bin (p, q) of box r uses row r of its plans, at bins p and q."""
    r, _, p, q = op.body.block.args
    return tuple(add.at) == (r, p, q)


class Accumulation:
    """An accumulate with its `only_add`, that op's plans, and the buffers of its results."""

    def __init__(
        self, op: taps.AccumulateOp, add: AddToMapsOp, plans: Sequence[Plan], results: Sequence[Buffer]
    ):
        self.op, self.add, self.plans, self.results = op, add, plans, results
        self.sizes = wrap(op.sizes)
        self.channel_axes = [axis for axis in op.disjoint_axes() if axis]
        """The axes that choose the maps' channel: c, and in a position-sensitive op p and q too."""
        self.images = results[0].size(0) * len(results)
        self.extent = [reduce(maximum, (result.size(axis) for result in results)) for axis in (2, 3)]
        """The height and width that hold every level."""

    def mapping(self, at: Position) -> ValueMap:
        return {self.op.body.block.args[axis]: position.ssa for axis, position in at.items()}

    def image_of(self, r: Value) -> Value:
        return recompute([self.add.image], self.op, self.mapping({0: r}))[0]

    def result_image(self, number: Value) -> Buffer:
        return Buffer.image([result.ssa for result in self.results], number.ssa)

    @contextmanager
    def add_at(self, mapping: ValueMap) -> Iterator[AddToMapsOp]:
        """A copy of the add for one bin. It is never inserted, since only its operands are wanted."""
        operands = unwrap(recompute(self.add.operands, self.op, mapping))
        copy = self.add.create(operands=operands, attributes=self.add.attributes)
        yield copy
        copy.drop_all_references()
