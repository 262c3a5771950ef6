"""The part of `coalesce` that reads neighbouring pixels at once: as words, as runs, or as a shared window."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Protocol

from xdsl.dialects import arith, vector
from xdsl.dialects.builtin import IntegerType, VectorType, i1, i32, i64
from xdsl.ir import Attribute, SSAValue

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, emit, known_int
from roicomp.ir.dsl import (
    Value,
    bitcast,
    branch,
    choose,
    constant,
    maximum,
    minimum,
    result_of,
    unwrap,
    where,
)
from roicomp.passes.vectors.lanes import reduce_lanes
from roicomp_dialects import simd
from roicomp_dialects.elements import FLOATS

LONGEST_RUN = 16
"""Elements."""
WINDOWS = (2, 4)
"""Vectors. Picking from more takes longer than a load for each lane."""
USUAL_STEP = 4
"""Assumed of pixels whose distance is known only at run time. It serves RGB and RGBA alike."""


def pixels_in_word(image: Buffer, bits: int = 64) -> int:
    """How many pixels of a row a word is expected to hold: 0 if words do not suit the image."""
    step, length = image.strides[2], bits // image.element.bitwidth
    depth = 1 if step == 1 else image.shape[0] or 1
    if image.element.bitwidth > 16 or depth > min(length, USUAL_STEP):
        return 0
    return (length - depth) // (abs(step or 0) or USUAL_STEP) + 1


def _depth(gather: simd.LoadOp) -> int | None:
    """The elements from one pixel to the next, if they are its channels and nothing lies between."""
    image = Buffer(gather.buffer)
    (channels, _, _), (to_channel, _, to_pixel) = image.shape, image.strides
    return to_pixel if to_pixel == 1 or (to_channel, to_pixel) == (1, channels) else None


def _columns(gathers: Sequence[simd.LoadOp]) -> list[SSAValue]:
    return list(dict.fromkeys(gather.at[2] for gather in gathers))


def wide_loads(gathers: Sequence[simd.LoadOp], windows: bool) -> list[Callable[[], "_Loads"]]:
    """The ways in which these gathers may be read together, quickest first."""
    image, ways = Buffer(gathers[0].buffer), list[Callable[[], _Loads]]()
    if windows and image.element.bitwidth <= 32 and not any(simd.lanes_of(op.at[1]) for op in gathers):
        ways += [partial(_Window, gathers, vectors) for vectors in WINDOWS]
    if pixels_in_word(image):
        ways.append(partial(_Words, image, _columns(gathers), _mask(gathers)))
    elif 0 < len(_columns(gathers)) * (_depth(gathers[0]) or 0) <= LONGEST_RUN:
        ways.append(partial(_Runs, gathers, _mask(gathers)))
    return ways


def _mask(gathers: Sequence[simd.LoadOp]) -> Value | None:
    return Value(gathers[0].mask) if gathers[0].mask else None


class _Loads(Protocol):
    fits: Value
    """Whether this vector's pixels lie as `read` needs."""

    def read(self, channel: SSAValue, row: SSAValue, column: SSAValue) -> Value: ...


class _Words:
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


class _Runs:
    """Reads a run of whole pixels for each lane, and chooses among them. The strides must be static."""

    def __init__(self, gathers: Sequence[simd.LoadOp], mask: Value | None):
        self.image, self.mask = Buffer(gathers[0].buffer), mask
        self.depth, self.lanes = _depth(gathers[0]) or 1, gathers[0].lanes
        # A map's side fits 32 bits, and vectors of those are half the work.
        self.columns = {column: Value(column).to(i32) for column in _columns(gathers)}
        count, width = len(self.columns), self.image.size(2)
        self.run_at = cache(self._run_at)
        if count == 1:
            (self.start,), self.fits = self.columns.values(), constant(True, i1)
            return
        # At the right-hand border, the run starts early enough to end on the map.
        self.start = minimum(reduce(minimum, self.columns.values()), (width - count).to(i32))
        apart = reduce(maximum, self.columns.values()) - self.start >= count
        self.fits = (width >= count) & ~reduce_lanes(arith.OrIOp, apart if mask is None else apart & mask)

    def _run_at(self, channel: SSAValue | None, row: SSAValue) -> list[Value]:
        at = [Value(channel) if channel else 0, *_on_map([Value(row), self.start.to(INDEX)], self.mask)]
        types = [VectorType(self.image.element, [self.lanes])] * (len(self.columns) * self.depth)
        return list(map(Value, emit(simd.LoadRunsOp.make(types, buffer=self.image.ssa, at=unwrap(at)))))

    def read(self, channel: SSAValue, row: SSAValue, column: SSAValue) -> Value:
        run = self.run_at(channel if self.depth == 1 else None, row)
        pixels = run if self.depth == 1 else run[known_int(channel) :: self.depth]
        return choose(self.columns[column] - self.start, pixels)


class _Window:
    """Reads a few whole vectors of a row that all lanes share, and picks each lane's pixels out of those."""

    def __init__(self, gathers: Sequence[simd.LoadOp], vectors: int):
        self.image, self.mask, self.lanes = Buffer(gathers[0].buffer), _mask(gathers), gathers[0].lanes
        self.length = vectors * self.lanes * 32 // self.image.element.bitwidth
        self.interleaved = self.image.strides[2] != 1
        columns = [Value(column).to(i32) for column in _columns(gathers)]
        first = reduce_lanes(arith.MinSIOp, self.or_else(reduce(minimum, columns), 2**31 - 1))
        last = reduce_lanes(arith.MaxSIOp, self.or_else(reduce(maximum, columns), 0))
        start, stop = self.extent(first.to(INDEX), last.to(INDEX))
        row_start, row_stop = self.extent(constant(0), self.image.size(2) - 1)
        self.start = minimum(start, row_stop - self.length)
        self.fits = (stop - self.start <= self.length) & (self.start >= row_start)

    def or_else(self, lanes: Value, off_mask: int) -> Value:
        return lanes if self.mask is None else where(self.mask, lanes, off_mask)

    def extent(self, first: Value, last: Value) -> tuple[Value, Value]:
        """Where these pixels and those between start and stop in memory, from the row's pixel 0."""
        ends = first * self.image.stride(2), last * self.image.stride(2)
        depth = self.image.stride(0) * (self.image.size(0) - 1) if self.interleaved else constant(0)
        return minimum(*ends) + minimum(depth, 0), maximum(*ends) + maximum(depth, 0) + 1

    def read(self, channel: SSAValue, row: SSAValue, column: SSAValue) -> Value:
        to_channel, to_row, to_pixel = map(self.image.stride, range(3))
        plane = constant(0) if self.interleaved else Value(channel) * to_channel
        window = self.image.flat().view([plane + self.start + Value(row) * to_row], [constant(0)], [1])
        shared = Value(channel) * to_channel - plane - self.start
        place = self.or_else(Value(column).to(i32) * to_pixel.to(i32) + shared.to(i32), 0).to(INDEX)
        type = VectorType(self.image.element, [self.lanes])
        op = simd.LoadRunsOp.make([type], buffer=window.ssa, at=[place.ssa], window=self.length)
        return _widened(result_of(op))


def _widened(pixels: Value) -> Value:
    return pixels if pixels.is_float else pixels.to(i32)


def _on_map(place: Sequence[Value], mask: Value | None) -> list[Value]:
    """Lanes off the mask read the first pixel. Skipping them would take a branch for each."""
    return [where(mask, k, 0) if mask is not None and simd.lanes_of(k.ssa) else k for k in place]


def read_together(gathers: Sequence[simd.LoadOp], types: Sequence[Attribute], windows: bool) -> list[Value]:
    """What the gathers give, as these types. The gathers remain, for pixels that prove far apart."""
    image, ways = Buffer(gathers[0].buffer), [way() for way in wide_loads(gathers, windows)]
    # A lane's offset must fit 32 bits.
    is_small = sum(abs(image.stride(axis)) * image.size(axis) for axis in range(3)) < 2**31

    def alone(channel: SSAValue, *place: SSAValue) -> Value:
        at = [Value(channel), *_on_map(list(map(Value, place)), _mask(gathers))]
        return _widened(image.load(at, [0, 0, 0], gathers[0].lanes, None))

    def by(read: Callable[..., Value]) -> list[Value]:
        return [read(*op.at).to(type) for op, type in zip(gathers, types)]

    def by_first_that_fits(*ways: _Loads) -> list[Value]:
        if not ways:
            return by(alone)
        return branch(
            ways[0].fits & is_small, partial(by, ways[0].read), partial(by_first_that_fits, *ways[1:])
        )

    return by_first_that_fits(*ways)
