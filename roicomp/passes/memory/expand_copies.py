from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from roicomp.ir.analysis import is_image, is_scratch, upper_bound
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, emit
from roicomp.ir.dsl import Value, constant, loop, minimum, product, splat, unwrap
from roicomp.ir.rewriting import replace
from roicomp.passes.base import NestPass
from roicomp.passes.vectors.vectorize import in_vectors, lane_mask, power_of_two_above
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk

LOOK_AHEAD, PIXELS_AHEAD = 128, 24


@dataclass(frozen=True)
class ExpandCopies(NestPass):
    """Turn the copies that `pack` leaves into loops over vectors, transposing squares of them in registers.

    simd.copy a to b  ->  for each square: load `lanes` rows of a; transpose; store `lanes` rows of b
    """

    name = "roi-expand-copies"
    NEEDS = "It must hold a copy, so apply this after pack. "

    lanes: int = 1

    def check_options(self) -> None:
        if self.lanes not in (1, 2, 4, 8, 16, 32):
            self.refuse(f"lanes must be a power of two up to 32, got {self.lanes!r}")

    def matches(self, nest: simd.NestOp) -> bool:
        return any(isinstance(op, simd.CopyOp | simd.ClearOp) for op in walk(nest))

    def rewrite(self, nest: simd.NestOp) -> None:
        for op in [op for op in walk(nest) if isinstance(op, simd.CopyOp | simd.ClearOp)]:
            with building(op):
                if isinstance(op, simd.CopyOp):
                    _Copy(Buffer(op.source), Buffer(op.to), self.lanes).emit()
                else:
                    _clear(Buffer(op.buffer), self.lanes)
            replace(op)


def _clear(buffer: Buffer, lanes: int) -> None:
    size = product(buffer.sizes())
    flat, zeros = buffer.reshaped([size]), splat(constant(0, buffer.element), lanes)

    def step(start: Value, active: Value | None) -> list[Value]:
        flat.store([start], [1], zeros, lane_mask(active, lanes))
        return []

    in_vectors("clear", "parallel", size, lanes, [], step)


def _skips_channels(buffer: Buffer) -> bool:
    """Whether it is some channels of a channels-last map. The hardware does not prefetch such runs."""
    of_map = isinstance(view := buffer.ssa.owner, simd.ViewOp) and is_image(view.source)
    return of_map and buffer.strides[0] == 1 and buffer.strides[2] != buffer.shape[0]


def _has_far_rows(buffer: Buffer, axis: int) -> bool:
    """Whether it is part of an array whose steps along the axis may be long, as between channels."""
    view = buffer.ssa.owner
    if not isinstance(view, simd.ViewOp):
        return False
    return is_image(view.source) or (buffer.strides[axis] is None and not is_scratch(view.source))


class _Copy:
    def __init__(self, source: Buffer, target: Buffer, lanes: int):
        self.source, self.target, self.lanes = source, target, lanes
        self.sizes = {axis: size for axis, size in enumerate(target.sizes()) if size.known != 1}
        for outer, inner in zip(list(self.sizes), list(self.sizes)[1:]):
            # Axes that follow on in both buffers become one, whose index runs past the inner axis's end.
            length = self.sizes[inner].known
            strides = [(buffer.strides[outer], buffer.strides[inner]) for buffer in (source, target)]
            if length and all(step and stride == step * length for stride, step in strides):
                self.sizes[inner] = self.sizes.pop(outer) * length
        self.at = [constant(0)] * len(source.shape)

    def run_of(self, buffer: Buffer) -> int | None:
        """The axis that lies along memory. Failing that, a source may be flipped or halved along one."""
        strides = (1, -1, 2) if buffer is self.source else (1,)
        return next(
            (axis for stride in strides for axis in self.sizes if buffer.strides[axis] == stride), None
        )

    def emit(self) -> None:
        runs = [axis for axis in (self.run_of(self.source), self.run_of(self.target)) if axis is not None]
        vector_axes = sorted(set(runs)) if self.lanes > 1 else []
        with ExitStack() as loops:
            for axis, size in self.sizes.items():
                if axis not in vector_axes:
                    self.at[axis] = loops.enter_context(loop(f"copy{axis}", "parallel", size))
            if not vector_axes:
                self.target[self.at] = self.source[self.at]
                return
            bounds = [upper_bound(self.sizes[axis].ssa) for axis in vector_axes]
            self.lanes = min([self.lanes, *(power_of_two_above(bound) for bound in bounds if bound)])
            self.in_blocks(vector_axes, {})

    def in_blocks(self, axes: Sequence[int], active: dict[int, Value | None]) -> list[Value]:
        if axes:

            def step(start: Value, count: Value | None) -> list[Value]:
                self.at[axes[0]] = start
                return self.in_blocks(axes[1:], {**active, axes[0]: count})

            return in_vectors(f"copy{axes[0]}", "parallel", self.sizes[axes[0]], self.lanes, [], step)
        if len(active) == 2:
            self.transpose(active)
        else:
            ((axis, count),) = active.items()
            mask = lane_mask(count, self.lanes)
            if _skips_channels(self.source):
                self.source.prefetch([*self.at[:2], self.at[2] + PIXELS_AHEAD])
            self.target.store(
                self.at, self.along(axis), self.source.load(self.at, self.along(axis), self.lanes, mask), mask
            )
        return []

    def along(self, axis: int) -> list[int]:
        return [int(other == axis) for other in range(len(self.at))]

    def rows(self, axis: int, active: Value | None) -> list[list[Value]]:
        """The square's rows along an axis. Any past the end repeat the last, or are left out if known."""
        count = self.lanes if active is None or active.known is None else active.known
        offsets = [k if active is None else minimum(active - 1, k) for k in range(count)]
        return [
            [position + offset if k == axis else position for k, position in enumerate(self.at)]
            for offset in offsets
        ]

    def transpose(self, active: dict[int, Value | None]) -> None:
        read, written = self.run_of(self.source), self.run_of(self.target)
        assert read is not None and written is not None
        # Shuffles are cheapest on the wider type, which is the scratch's.
        element = max(self.source.element, self.target.element, key=lambda type: type.bitwidth)
        mask = lane_mask(active[read], self.lanes)
        for buffer, along, across in ((self.source, read, written), (self.target, written, read)):
            if _has_far_rows(buffer, across):
                # Each row is a stream of its own, and there are more than the hardware prefetcher follows.
                for at in self.rows(across, active[across]):
                    at[along] = at[along] + LOOK_AHEAD
                    buffer.prefetch(at)
        rows = [
            self.source.load(at, self.along(read), self.lanes, mask).to(element)
            for at in self.rows(written, active[written])
        ]
        rows += rows[-1:] * (self.lanes - len(rows))
        columns = emit(simd.TransposeOp.make([row.ssa.type for row in rows], rows=unwrap(rows)))
        stores = list(zip(self.rows(read, active[read]), columns))
        mask = lane_mask(active[written], self.lanes)
        # Repeats of the last row hold no data, so the true one must be stored after them.
        for at, column in stores if active[read] is None else reversed(stores):
            self.target.store(at, self.along(written), Value(column), mask)
