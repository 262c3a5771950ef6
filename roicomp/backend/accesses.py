"""Buffers in LLVM, and the loads and stores that each pattern of lanes needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from llvmlite import ir

from roicomp.backend.builder import known
from roicomp.backend.numbers import (
    F32,
    I1,
    I32,
    I64,
    POINTER,
    bytes_of,
    call,
    concatenate,
    constant,
    shuffle,
    splat,
)
from roicomp.backend.targets import Target
from roicomp_dialects.simd import INTERLEAVED

VOID = ir.VoidType()
PIECE = 16
"""Bytes in the narrowest vector that can be streamed. NumPy aligns arrays to as many."""
OVERREAD = 256
"""Bytes after the workspace's last buffer that a table look-up may load and ignore."""


@dataclass(frozen=True)
class MemRef:
    """A memref. Strides count elements, and are constants where its type knows them."""

    base: Any
    element: Any
    sizes: Sequence[Any]
    strides: Sequence[Any]
    in_workspace: bool = False


def _is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def _all_lanes(lanes: int) -> Any:
    return constant(ir.VectorType(I1, lanes), 1)


class Accesses:
    def __init__(self, builder: Any, target: Target):
        self.builder, self.target = builder, target

    def address(self, memory: MemRef, at: Sequence[Any]) -> Any:
        """Of the scalar indices alone."""
        terms = [(index, stride) for index, stride in zip(at, memory.strides) if not _is_vector(index)]
        return self.builder.address(memory.base, memory.element, terms)

    def scaled(self, vector: Any, stride: Any) -> Any:
        if known(stride) == 1:
            return vector
        return self.builder.mul(vector, splat(self.builder, stride, vector.type.count), flags=["nsw"])

    def line_offset(self, memory: MemRef, at: Sequence[Any]) -> Any:
        offset = self.builder.and_(self.builder.ptrtoint(self.address(memory, at), I64), I64(63))
        return self.builder.udiv(offset, I64(bytes_of(memory.element)))

    def lane_stride(self, memory: MemRef, at: Sequence[Any], steps: Sequence[int]) -> int | None:
        """The distance between neighbouring lanes, if it is a constant."""
        strides = [(known(stride), step) for stride, step in zip(memory.strides, steps) if step]
        if any(map(_is_vector, at)) or any(stride is None for stride, _ in strides):
            return None
        return sum((stride or 0) * step for stride, step in strides)

    def lane_offsets(self, memory: MemRef, at: Sequence[Any], steps: Sequence[int], lanes: int) -> Any:
        type = ir.VectorType(I64, lanes)
        ramps = [
            (ir.Constant(type, [k * step for k in range(lanes)]), s)
            for step, s in zip(steps, memory.strides)
            if step
        ]
        vectors = [(index, stride) for index, stride in zip(at, memory.strides) if _is_vector(index)]
        return reduce(
            self.builder.add, (self.scaled(*term) for term in (*ramps, *vectors)), constant(type, 0)
        )

    def pointers(self, base: Any, element: Any, offsets: Any) -> Any:
        pointers = self.builder.gep(base, [offsets], source_etype=element)
        pointers.type = ir.VectorType(POINTER, offsets.type.count)
        return pointers

    def load(self, memory: MemRef, at: Sequence[Any], steps: Sequence[int], type: Any, mask: Any) -> Any:
        base, stride, lanes = self.address(memory, at), self.lane_stride(memory, at, steps), type.count
        if stride == 1:
            return self.load_run(base, type, mask)
        if stride and -stride in (1, *INTERLEAVED):
            # Backwards: load forwards from the last lane, and turn the vector round.
            last = self.builder.gep(base, [I64((lanes - 1) * stride)], source_etype=memory.element)
            forwards = MemRef(last, memory.element, [], [I64(-stride)])
            mask = mask and shuffle(self.builder, mask, None, range(lanes)[::-1])
            return shuffle(
                self.builder, self.load(forwards, [I64(0)], [1], type, mask), None, range(lanes)[::-1]
            )
        if stride and stride in INTERLEAVED:
            # Interleaved channels: load the whole run, and keep every stride-th element.
            places = range(0, lanes * stride, stride)
            if mask is not None:
                parts = zip(self.each_vector(base, type, stride), self.spread(mask, stride))
                run = concatenate(self.builder, [self.load_run(part, type, own) for part, own in parts])
                return shuffle(self.builder, run, None, places)
            # The last vector starts early, to end on the last lane.
            starts = [min(k * lanes, max(places[-1] + 1 - lanes, 0)) for k in range(stride)]
            pointers = [self.builder.gep(base, [I64(k)], source_etype=type.element) for k in starts]
            run = concatenate(self.builder, [self.load_run(each, type, None) for each in pointers])
            return shuffle(
                self.builder, run, None, [k - starts[k // lanes] + k // lanes * lanes for k in places]
            )
        if stride is None and self.steps_through_pixels(memory, at, steps):
            return self.load_pixels(memory, at, steps, type, mask)
        return self.load_anywhere(memory, at, steps, type, mask)

    def steps_through_pixels(self, memory: MemRef, at: Sequence[Any], steps: Sequence[int]) -> bool:
        """Whether lanes run along the axis before a short last one, as in a window or a flip of an image."""
        along = len(steps) > 2 and steps[-2] and not any((*steps[:-2], steps[-1], *map(_is_vector, at)))
        return bool(along) and known(memory.sizes[-1]) in INTERLEAVED

    def load_pixels(
        self, memory: MemRef, at: Sequence[Any], steps: Sequence[int], type: Any, mask: Any
    ) -> Any:
        """They usually lie side by side, and are then read as a run."""
        builder, depth, loaded = self.builder, memory.sizes[-1], []
        packed = MemRef(self.address(memory, at), memory.element, [], [depth])
        with builder.if_else(builder.icmp_signed("==", memory.strides[-2], depth)) as (adjacent, apart):
            with adjacent:
                loaded.append((self.load(packed, [I64(0)], [steps[-2]], type, mask), builder.block))
            with apart:
                loaded.append((self.load_anywhere(memory, at, steps, type, mask), builder.block))
        result = builder.phi(type)
        for choice in loaded:
            result.add_incoming(*choice)
        return result

    def load_anywhere(
        self, memory: MemRef, at: Sequence[Any], steps: Sequence[int], type: Any, mask: Any
    ) -> Any:
        base, offsets = self.address(memory, at), self.lane_offsets(memory, at, steps, type.count)
        mask = mask or _all_lanes(type.count)
        if memory.in_workspace and any(map(_is_vector, at)) and self.can_permute(type):
            return self.look_up(base, offsets, type, mask)
        return self.gather(base, offsets, type, mask)

    def each_offset(self, memory: MemRef, at: Sequence[Any], lanes: int) -> list[Any]:
        """The lanes' offsets as scalars. Leaving a vector is slow, so they go in pairs, of 32 bits each."""
        builder, half = self.builder, I64(32)
        offsets = builder.trunc(
            self.lane_offsets(memory, at, [0] * len(at), lanes), ir.VectorType(I32, lanes)
        )
        if lanes == 1:
            return [builder.extract_element(offsets, I32(0))]
        pairs = builder.bitcast(offsets, ir.VectorType(I64, lanes // 2))
        words = [builder.extract_element(pairs, I32(k)) for k in range(lanes // 2)]
        return [builder.ashr(part, half) for word in words for part in (builder.shl(word, half), word)]

    def load_runs(
        self, memory: MemRef, at: Sequence[Any], type: Any, length: int, window: int | None
    ) -> list[Any]:
        """A short load for each lane, then shuffles. A hardware gather for each element is slower."""
        builder, lanes, size = self.builder, type.count, bytes_of(type.element)
        whole_vectors = (
            window and type.element == memory.element and window * size // 4 in (2 * lanes, 4 * lanes)
        )
        if (
            window
            and whole_vectors
            and length == 1
            and size <= 4
            and self.can_permute(ir.VectorType(F32, lanes))
        ):
            return [self.pick(memory, at, type, window)]
        offsets, base = self.each_offset(memory, at, lanes), self.address(memory, at)

        def joined(start: Any, piece: Any, first: int, count: int) -> Any:
            """The pieces of `count` lanes. Depth first, so that few wait in registers."""
            if count == 1:
                return builder.load(
                    builder.gep(start, [offsets[first]], source_etype=memory.element),
                    typ=piece,
                    align=bytes_of(memory.element),
                )
            low, high = [joined(start, piece, k, count // 2) for k in (first, first + count // 2)]
            return shuffle(builder, low, high, range(count * piece.count))

        vectors: list[Any] = []
        while len(vectors) < length:
            count = min(1 << (length - len(vectors)).bit_length() - 1, 16 // size)
            start = builder.gep(base, [I64(len(vectors))], source_etype=type.element)
            words = max(count * size // 8, 1)
            piece = ir.VectorType(ir.IntType(8 * count * size // words), words)
            runs = builder.bitcast(joined(start, piece, 0, lanes), ir.VectorType(type.element, lanes * count))
            vectors += [shuffle(builder, runs, None, range(k, lanes * count, count)) for k in range(count)]
        return vectors

    def pick(self, memory: MemRef, at: Sequence[Any], type: Any, window: int) -> Any:
        """Each lane's element of a window of whole vectors. A narrow one is shifted out of its word."""
        builder, lanes, size = self.builder, type.count, bytes_of(type.element)
        words = ir.VectorType(I32, lanes)
        offsets = builder.trunc(self.lane_offsets(memory, at, [0] * len(at), lanes), words)
        bit = builder.mul(offsets, constant(words, 8 * size))
        word = offsets if size == 4 else builder.lshr(bit, constant(words, 5))
        found = builder.bitcast(
            self.permute(self.address(memory, at), word, window * size // 4 // lanes), words
        )
        if size < 4:
            found = builder.lshr(found, builder.and_(bit, constant(words, 31)))
            found = builder.trunc(found, ir.VectorType(ir.IntType(8 * size), lanes))
        return builder.bitcast(found, type)

    def prefetch(self, memory: MemRef, at: Sequence[Any]) -> None:
        read, into_level_one, data = I32(0), I32(3), I32(1)
        places = [base := self.address(memory, at)]
        if lanes := max(index.type.count if _is_vector(index) else 0 for index in at):
            in_line = 64 // (bytes_of(memory.element) * (known(memory.strides[-1]) or 1))
            offsets = self.each_offset(memory, at, lanes)[:: max(min(lanes // 2, in_line), 1)]
            places = [self.builder.gep(base, [offset], source_etype=memory.element) for offset in offsets]
        for place in places:
            call(self.builder, "llvm.prefetch", VOID, [place, read, into_level_one, data], [POINTER])

    def spread(self, vector: Any, stride: int) -> list[Any]:
        """The lanes `stride` apart, with zeros between. LLVM would build one long mask a bit at a time."""
        lanes, zeros = vector.type.count, constant(vector.type, 0)
        places = [lanes if k % stride else k // stride for k in range(lanes * stride)]
        return [shuffle(self.builder, vector, zeros, places[k * lanes :][:lanes]) for k in range(stride)]

    def each_vector(self, base: Any, type: Any, count: int) -> list[Any]:
        return [
            self.builder.gep(base, [I64(k * type.count)], source_etype=type.element) for k in range(count)
        ]

    def load_run(self, base: Any, type: Any, mask: Any) -> Any:
        if mask is None:
            return self.builder.load(base, typ=type, align=bytes_of(type.element))
        return self.aligned(
            call(self.builder, "llvm.masked.load", type, [base, mask, constant(type, 0)], [type, POINTER]),
            0,
            type,
        )

    def aligned(self, access: Any, position: int, type: Any) -> Any:
        attributes = ir.values.ArgumentAttributes()
        attributes.align = bytes_of(type.element)
        access.arg_attributes[position] = attributes
        return access

    def gather(self, base: Any, offsets: Any, type: Any, mask: Any) -> Any:
        pointers = self.pointers(base, type.element, offsets)
        operands = [pointers, mask, constant(type, 0)]
        return self.aligned(
            call(self.builder, "llvm.masked.gather", type, operands, [type, pointers.type]), 0, type
        )

    def can_permute(self, type: Any) -> bool:
        return (
            self.target.vector_bits > 128
            and bytes_of(type.element) == 4
            and 32 * type.count == self.target.vector_bits
        )

    def look_up(self, base: Any, offsets: Any, type: Any, mask: Any) -> Any:
        """A gather that first tries permutes: they are much quicker where lanes lie within a few vectors."""
        builder, lanes = self.builder, type.count
        first = builder.select(
            builder.extract_element(mask, I32(0)), builder.extract_element(offsets, I32(0)), I64(0)
        )
        narrow = builder.trunc(offsets, ir.VectorType(I32, lanes))
        distances = builder.sub(narrow, splat(builder, builder.trunc(first, I32), lanes))
        near = builder.select(mask, distances, constant(narrow.type, 0))
        window = builder.gep(base, [first], source_etype=type.element)
        done, choices = builder.append_basic_block("looked_up"), []
        for vectors in (2, 4):
            beyond = builder.icmp_unsigned(">=", near, constant(near.type, vectors * lanes))
            hit, miss = builder.append_basic_block("near"), builder.append_basic_block("far")
            builder.cbranch(
                builder.trunc(call(builder, "llvm.vector.reduce.or", I1, [beyond], [beyond.type]), I1),
                miss,
                hit,
            )
            builder.position_at_end(hit)
            found = builder.bitcast(self.permute(window, near, vectors), type)
            choices.append((builder.select(mask, found, constant(type, 0)), builder.block))
            builder.branch(done)
            builder.position_at_end(miss)
        choices.append((self.gather(base, offsets, type, mask), builder.block))
        builder.branch(done)
        builder.position_at_end(done)
        result = builder.phi(type)
        for choice in choices:
            result.add_incoming(*choice)
        return result

    def permute(self, window: Any, near: Any, vectors: int) -> Any:
        """The elements at `near`, out of the first few vectors at `window`."""
        builder, lanes = self.builder, near.type.count
        type = ir.VectorType(F32, lanes)

        def table(k: int) -> Any:
            return self.load_run(builder.gep(window, [I64(k)], source_etype=type), type, None)

        if vectors == 1:
            return call(builder, "llvm.x86.avx2.permps", type, [table(0), near])
        if vectors == 2 and lanes == 16:
            return call(builder, "llvm.x86.avx512.vpermi2var.ps.512", type, [table(0), near, table(1)])
        half = vectors // 2
        upper = builder.icmp_unsigned(
            "!=", builder.and_(near, constant(near.type, half * lanes)), constant(near.type, 0)
        )
        high = self.permute(builder.gep(window, [I64(half)], source_etype=type), near, half)
        return builder.select(upper, high, self.permute(window, near, half))

    def store(
        self, memory: MemRef, at: Sequence[Any], steps: Sequence[int], value: Any, mask: Any, stream: bool
    ) -> None:
        builder, type, base = self.builder, value.type, self.address(memory, at)
        stride = self.lane_stride(memory, at, steps)
        if stride and stride in INTERLEAVED and self.target.vector_bits == 512:  # elsewhere masks are slow
            masks = self.spread(mask or _all_lanes(type.count), stride)
            for part in zip(self.each_vector(base, type, stride), self.spread(value, stride), masks):
                self.store_masked(*part)
        elif stride != 1:
            pointers = self.pointers(base, type.element, self.lane_offsets(memory, at, steps, type.count))
            mask = mask or _all_lanes(type.count)
            self.aligned(
                call(builder, "llvm.masked.scatter", VOID, [value, pointers, mask], [type, pointers.type]),
                1,
                type,
            )
        elif mask is None:
            alignments = {self.target.vector_bits // 8, PIECE} if stream else set()
            self.store_run(
                base, value, sorted((a for a in alignments if bytes_of(type) % a == 0), reverse=True)
            )
        elif stream and bytes_of(type) % PIECE == 0:
            self.stream_masked(base, value, mask)
        else:
            self.store_masked(base, value, mask)

    def store_masked(self, base: Any, value: Any, mask: Any) -> None:
        if self.target.vector_bits == 512 and isinstance(value.type.element, ir.IntType):
            value, mask = self.fenced(value, mask)
        store = call(self.builder, "llvm.masked.store", VOID, [value, base, mask], [value.type, POINTER])
        self.aligned(store, 1, value.type)

    def fenced(self, value: Any, mask: Any) -> tuple[Any, Any]:
        """Keeps a truncation out of a masked store, for which it pads both vectors to whole words.

        If the two merge and the mask proves to have one lane, LLVM 22 stores that lane at its former width.
        """
        builder, lanes, size = self.builder, value.type.count, bytes_of(value.type.element)
        if spare := -lanes * size % 4 // size:
            places = [*range(lanes), *[lanes] * spare]
            value, mask = (shuffle(builder, each, constant(each.type, 0), places) for each in (value, mask))
        words = ir.VectorType(F32, bytes_of(value.type) // 4)
        fence = call(builder, "llvm.arithmetic.fence", words, [builder.bitcast(value, words)], [words])
        return builder.bitcast(fence, value.type), mask

    def store_run(self, base: Any, value: Any, alignments: Sequence[int]) -> None:
        """Streams at the first of `alignments` that the address has, or else stores plainly."""
        if not alignments:
            self.builder.store(value, base, align=bytes_of(value.type.element))
            return
        with self.builder.if_else(self.is_aligned(base, alignments[0])) as (fits, otherwise):
            with fits:
                lanes = alignments[0] // bytes_of(value.type.element)
                for start in range(0, value.type.count, lanes):
                    self.stream_piece(base, value, start, lanes)
            with otherwise:
                self.store_run(base, value, alignments[1:])

    def stream_masked(self, base: Any, value: Any, mask: Any) -> None:
        """No instruction both masks and streams, so this streams only if the mask is on for whole pieces."""
        builder, count, lanes = self.builder, value.type.count, PIECE // bytes_of(value.type.element)
        firsts = shuffle(builder, mask, None, [k - k % lanes for k in range(count)])
        bits, in_pieces = (builder.bitcast(each, ir.IntType(count)) for each in (mask, firsts))
        whole = builder.and_(self.is_aligned(base, PIECE), builder.icmp_unsigned("==", bits, in_pieces))
        with builder.if_else(whole) as (fits, otherwise):
            with fits:
                for start in range(0, count, lanes):
                    with builder.if_then(builder.extract_element(mask, I32(start))):
                        self.stream_piece(base, value, start, lanes)
            with otherwise:
                self.store_masked(base, value, mask)

    def stream_piece(self, base: Any, value: Any, start: int, lanes: int) -> None:
        piece = shuffle(self.builder, value, None, range(start, start + lanes))
        pointer = self.builder.gep(base, [I64(start)], source_etype=value.type.element)
        store = self.builder.store(piece, pointer, align=bytes_of(piece.type))
        store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def is_aligned(self, pointer: Any, alignment: int) -> Any:
        misfit = self.builder.and_(self.builder.ptrtoint(pointer, I64), I64(alignment - 1))
        return self.builder.icmp_unsigned("==", misfit, I64(0))
