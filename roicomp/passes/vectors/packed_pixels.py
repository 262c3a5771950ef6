"""The parts of `coalesce` for pictures: reading narrow pixels as words, and storing channels side by side."""

from collections.abc import Sequence
from functools import cache, reduce

from xdsl.dialects import arith, vector
from xdsl.dialects.builtin import IntegerType, VectorType, i32, i64
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import lane_distance
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, emit, known_int
from roicomp.ir.dsl import Value, bitcast, constant, maximum, minimum, result_of, where
from roicomp.ir.effects import read_in, roots_of
from roicomp.passes.vectors.lanes import reduce_lanes
from roicomp_dialects import simd
from roicomp_dialects.elements import FLOATS
from roicomp_dialects.syntax import walk

USUAL_STEP = 4
"""Assumed of pixels whose distance is known only at run time. It serves RGB and RGBA alike."""


def pixels_in_word(image: Buffer, bits: int = 64) -> int:
    """How many pixels of a row a word is expected to hold: 0 if words do not suit the image."""
    step, length = image.strides[2], bits // image.element.bitwidth
    depth = 1 if step == 1 else image.shape[0] or 1
    if image.element.bitwidth > 16 or depth > min(length, USUAL_STEP):
        return 0
    return (length - depth) // (abs(step or 0) or USUAL_STEP) + 1


class Words:
    """Reads a word of 32 or 64 bits of a row for each lane, and shifts each element out of that.

    An element's place in its word is a run-time number, so all small strides and all borders cost the same.
    """

    def __init__(self, image: Buffer, columns: Sequence[SSAValue], mask: Value | None):
        self.image, self.mask, self.bits = image, mask, image.element.bitwidth
        self.to_channel, self.to_row, to_pixel = (image.stride(axis) for axis in range(3))
        self.word = i32 if pixels_in_word(image, 32) >= len(columns) else i64
        self.interleaved, length = image.strides[2] != 1, self.word.bitwidth // self.bits
        across = self.to_channel * (image.size(0) - 1) if self.interleaved else constant(0)
        self.lowest, depth = minimum(across, 0), abs(across) + 1
        along = (image.size(2) - 1) * to_pixel
        self.first_word, last_word = minimum(along, 0), maximum(along, 0) + depth - length
        # A word must lie within its row.
        self.fits = (
            (abs(to_pixel) <= 2 * USUAL_STEP)
            & (depth <= min(length, USUAL_STEP))
            & (last_word >= self.first_word)
        )
        self.places: dict[SSAValue, tuple[Value, Value]] = {}
        share = pixels_in_word(image)
        for group in (columns[k : k + share] for k in range(0, len(columns), share)):
            parts = [[k.to(i32) * to_pixel.to(i32) for k in _split(column, group)] for column in group]
            low, high = (sum(reduce(f, terms) for terms in zip(*parts)) for f in (minimum, maximum))
            start, apart = minimum(low, last_word.to(i32)), high - low > (length - depth).to(i32)
            self.fits &= ~reduce_lanes(arith.OrIOp, apart if mask is None else apart & mask)
            self.places |= {k: (start, own - start + shared) for k, (own, shared) in zip(group, parts)}
        self.rows: list[SSAValue] = []
        self.word_at = cache(self._word_at)

    def _word_at(self, plane: SSAValue | None, row: SSAValue, start: SSAValue) -> Value:
        self.rows.append(row)
        own, shared = _split(row, self.rows if self.mask is None else ())
        offset = own.to(i32) * self.to_row.to(i32) + Value(start)
        offset = offset if self.mask is None else where(self.mask, offset, self.first_word.to(i32))
        first = shared * self.to_row + (Value(plane) * self.to_channel if plane else self.lowest)
        memory, at = self.image.flat().view([first], [constant(0)], [1]).ssa, [offset.to(INDEX).ssa]
        return Value(emit(simd.LoadRunsOp.make([offset.holding(self.word)], buffer=memory, at=at))[0])

    def read(self, channel: SSAValue, row: SSAValue, column: SSAValue) -> Value:
        start, place = self.places[column]
        word = self.word_at(None if self.interleaved else channel, row, start.ssa)
        pixel = (word >> (place * self.bits).to(self.word)).to(i32 if self.bits == 8 else self.word)
        if self.interleaved:
            pixel = pixel >> ((Value(channel) * self.to_channel - self.lowest) * self.bits).to(pixel.type)
        if self.image.element in FLOATS:
            return bitcast(pixel.to(IntegerType(self.bits)), self.image.element)
        return pixel.to(i32) & (2**self.bits - 1)


def _split(index: SSAValue, others: Sequence[SSAValue]) -> tuple[Value, Value]:
    """As one of the other indices, and a step from there that all lanes share. Or as itself, and 0."""
    op = index.owner
    if isinstance(op, arith.AddiOp) and op.lhs in others and isinstance(op.rhs.owner, vector.BroadcastOp):
        return Value(op.lhs), Value(op.rhs.owner.source)
    return Value(index), constant(0)


def interleaved_stores(nest: Operation) -> list[list[simd.StoreOp]]:
    """Sets of strided stores, in program order, that together fill a run: one for each index of an axis."""
    groups: dict[object, list[simd.StoreOp]] = {}
    read = read_in(nest)
    for op in walk(nest):
        if isinstance(op, simd.StoreOp) and read.isdisjoint(roots_of(op.buffer)) and _depth(op) > 1:
            axis = Buffer(op.buffer).strides.index(1)
            place = tuple(position for k, position in enumerate(op.at) if k != axis)
            groups.setdefault((op.parent, op.buffer, op.mask, op.option("steps"), place), []).append(op)
    return [ops for ops in groups.values() if sorted(map(_slot, ops)) == list(range(_depth(ops[0])))]


def _depth(store: simd.StoreOp) -> int:
    """The distance between its lanes, if that is fixed and the buffer has an axis along memory."""
    return (lane_distance(store) or 0) if Buffer(store.buffer).strides.count(1) == 1 else 0


def _slot(store: simd.StoreOp) -> int:
    known = known_int(store.at[Buffer(store.buffer).strides.index(1)])
    return -1 if known is None else known


def store_together(stores: Sequence[simd.StoreOp]) -> None:
    def interleave(parts: Sequence[SSAValue]) -> Value:
        type = VectorType(Value(parts[0]).type, [first.lanes * len(parts)])
        return result_of(simd.InterleaveOp.make([type], parts=parts))

    stores = sorted(stores, key=_slot)
    first, buffer = stores[0], Buffer(stores[0].buffer)
    mask = None if first.mask is None else interleave([first.mask] * len(stores))
    steps = [int(stride == 1) for stride in buffer.strides]
    buffer.store(list(map(Value, first.at)), steps, interleave([store.value for store in stores]), mask)
