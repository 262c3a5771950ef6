import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import arith, memref, scf
from xdsl.dialects.builtin import f32
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import (
    Access,
    Linear,
    accesses_in,
    defined_in,
    index_of,
    is_image,
    is_scratch,
    largest_size,
    loop_indexed_by,
    loops_around,
    map_stores,
    redirect,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, emit
from roicomp.ir.dsl import Value, constant, maximum, minimum, product, where
from roicomp.ir.rewriting import replace
from roicomp.ir.roles import axis_of, kind_of, role_of
from roicomp.passes.base import NestPass
from roicomp.passes.results import take_over_results
from roicomp.passes.vectorize import MAX_LANES, power_of_two_above
from roicomp_dialects import simd
from roicomp_dialects.elements import ELEMENT_TYPES
from roicomp_dialects.limits import PADDING_BYTES
from roicomp_dialects.syntax import to_attribute

MAX_BINS_TILE = 2**19
NARROW = [ELEMENT_TYPES[name] for name in ("float16", "bfloat16", "uint8")]


@dataclass(frozen=True)
class Extent:
    """What some code touches along one axis of a buffer: `count` indices from `start`, `step` apart.

    With no count, it may be the whole axis. With a `loop`, that loop visits each of them.
    """

    start: Linear
    count: SSAValue | int | None
    step: int = 1
    loop: scf.ForOp | None = None

    @classmethod
    def of(cls, position: SSAValue, scope: Operation) -> "Extent":
        linear = Linear.of(position)
        moving = [term for term in linear.terms if defined_in(term, scope)]
        if not moving:
            return cls(linear, 1)
        loop, window, step = loop_indexed_by(moving[0]), position.owner, linear.terms[moving[0]]
        if len(moving) == 1 and loop and not defined_in(loop.ub, scope):
            return cls(linear.without(moving[0]), loop.ub, step, loop)
        if isinstance(window, simd.WithinOp) and not any(defined_in(v, scope) for v in window.operands[1:]):
            return cls(Linear.of(window.start), window.count)
        return WHOLE

    def length(self, buffer: Buffer, axis: int) -> Value:
        if self.count is None:
            return buffer.size(axis)
        return constant(self.count) if isinstance(self.count, int) else Value(self.count)

    def place(self, position: SSAValue) -> Value:
        """Where an index falls within the extent."""
        if self.loop is not None:
            return Value(index_of(self.loop))
        return constant(0) if self.count == 1 else Value(position) - self.start.emit()


WHOLE = Extent(Linear({}), None)


@dataclass(frozen=True)
class Pack(NestPass):
    """Stage a tile in scratch at loop `at`, laid out so that loop `inner` runs along memory.

    for n: for r, c_i: map[c, y, x]  ->  for n: tile = copy of map[c.., :, :];  for r, c_i: tile[y, x, c_i]

    `buffers` is "maps" (feature maps and their gradients) or "bins" (every other array that `inner` strides).
    """

    name = "roi-pack"
    NEEDS = (
        "Scalar code inside `at` must stride through the buffers along `inner`, so pack before vectorize. "
        "For maps, the image must be chosen outside `at`: group the boxes first, or pack at r. "
    )

    buffers: str
    at: str
    inner: str = "c_i"

    def needs(self) -> tuple[str, ...]:
        return (self.at, self.inner)

    def check_options(self) -> None:
        if self.buffers not in ("maps", "bins"):
            self.refuse('buffers must be "maps" or "bins"')

    def matches(self, nest: simd.NestOp) -> bool:
        return super().matches(nest) and bool(self.tiles(self.only_loop(nest, self.at)))

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.only_loop(nest, self.at)
        if any(isinstance(op, simd.AccessOp) for op in loop.walk()):
            self.refuse(f"{self.at} already holds vectors. Pack before vectorize")
        for accesses, scope, extents in self.tiles(loop):
            self.stage_tile(nest, accesses, scope, extents)

    def tiles(self, loop: scf.ForOp) -> list[tuple[list[Access], Operation, list[Extent]]]:
        """For each buffer to stage: its accesses, the op of the loop's body around them, and its extents."""
        groups: dict[SSAValue, list[Access]] = {}
        for access in accesses_in(loop):
            if is_image(access.memref) == (self.buffers == "maps") and not is_scratch(access.memref):
                groups.setdefault(access.memref, []).append(access)
        tiles = []
        for buffer, accesses in groups.items():
            scope, *others = {loop.body.block.find_ancestor_op_in_block(access) for access in accesses}
            if others or scope is None or defined_in(buffer, scope):
                continue
            choices = zip(
                *([Extent.of(position, scope) for position in access.indices] for access in accesses)
            )
            extents = [axis[0] if all(extent == axis[0] for extent in axis) else WHOLE for axis in choices]
            if self.can_stage(accesses, scope, extents):
                tiles.append((accesses, scope, extents))
        return tiles

    def inner_axes(self, extents: Sequence[Extent]) -> list[int]:
        return [
            axis for axis, extent in enumerate(extents) if extent.loop and axis_of(extent.loop) == self.inner
        ]

    def can_stage(self, accesses: Sequence[Access], scope: Operation, extents: Sequence[Extent]) -> bool:
        inner, buffer = self.inner_axes(extents), Buffer(accesses[0].memref)
        if len(inner) != 1 or self.buffers == "maps":
            return len(inner) == 1
        # Copying out must write just what the loops wrote, and copying in must stay within what they read.
        loops = [extent.loop for extent in extents if extent.loop]
        exact = all(extent.loop or extent.count == 1 for extent in extents) and len(set(loops)) == len(loops)
        around = [op for op in scope.walk() if op.regions and op.is_ancestor(accesses[0])]
        always = len(accesses) == 1 and all(isinstance(op, scf.ForOp) for op in around)
        strided = buffer.strides[inner[0]] != 1 or extents[inner[0]].step != 1
        small = math.prod(upper_bound(loop.ub) or 1 for loop in loops) <= MAX_BINS_TILE
        return exact and always and strided and small and len(loops) > 1

    def stage_tile(
        self, nest: simd.NestOp, accesses: Sequence[Access], scope: Operation, extents: Sequence[Extent]
    ) -> None:
        buffer, (inner,) = Buffer(accesses[0].memref), self.inner_axes(extents)
        stores = [access for access in accesses if isinstance(access, memref.StoreOp)]
        with building(scope):
            owned = _take_over_gradient(nest, buffer, scope, extents) if stores else None
            lengths = [extent.length(owned or buffer, axis) for axis, extent in enumerate(extents)]
            tile = _allocate_tile(buffer, lengths, inner, accesses)
            tile.ssa.owner.attributes["stages"] = to_attribute(self.buffers)
            used = tile.view([constant(0)] * len(lengths), lengths, [1] * len(lengths))
            starts, steps = [extent.start.emit() for extent in extents], [extent.step for extent in extents]
            part = (owned or buffer).view(starts, lengths, steps)
            if owned:
                emit(simd.ClearOp.make(buffer=tile.ssa))
            elif len(stores) < len(accesses):
                emit(simd.CopyOp.make(source=part.ssa, to=used.ssa))
        if stores:
            assert scope.next_op is not None
            with building(scope.next_op):
                emit(simd.CopyOp.make(source=used.ssa, to=part.ssa))
        for access in accesses:
            with building(access):
                _use_tile(access, tile, [extent.place(v) for extent, v in zip(extents, access.indices)])


def _conversions(access: Access) -> list[Operation]:
    """The users of a load, or the op that feeds a store: the places where a cast may be."""
    if isinstance(access, memref.LoadOp):
        return [use.operation for use in access.res.uses]
    return [access.value.owner] if isinstance(access.value.owner, Operation) else [access]


def _allocate_tile(
    buffer: Buffer, lengths: Sequence[Value], inner: int, accesses: Sequence[Access]
) -> Buffer:
    """Narrow storage that is only used as float32 is staged so, and converted once, not at each tap."""
    casts = [op for access in accesses for op in _conversions(access)]
    widened = buffer.element in NARROW and all(
        isinstance(op, simd.CastOp) and f32 in (op.input.type, op.result.type) for op in casts
    )
    bounds = [upper_bound(length.ssa) for length in lengths]
    if (lanes := bounds[inner]) is not None and lanes <= MAX_LANES:
        bounds[inner] = power_of_two_above(lanes)
    sizes = [length if bound is None else constant(bound) for length, bound in zip(lengths, bounds)]
    largest = [_largest(size, buffer, axis) for axis, size in enumerate(sizes)]
    order = [*(axis for axis in range(len(sizes)) if axis != inner), inner]
    element, channels, lanes = f32 if widened else buffer.element, lengths[inner].known, sizes[inner].known
    image = buffer.ssa.owner
    if not (
        isinstance(image, simd.ImageOp) and lanes and channels and channels == buffer.shape[inner] != lanes
    ):
        return Buffer.allocate("tile", element, sizes, order, product(largest))
    # Padded, all the channels of a large image would outgrow it. Its pixels then lie side by side.
    plane, pixels = (product([each[axis] for axis in order[:-1]]) for each in (largest, sizes))
    whole = sum((product(Buffer(batch).sizes()) for batch in image.batches), constant(0))
    capacity = minimum(
        plane * lanes, maximum(whole, plane * lengths[inner]) + PADDING_BYTES * 8 // element.bitwidth
    )
    sizes[inner] = where(pixels * lanes <= capacity, lanes, lengths[inner])
    return Buffer.allocate("tile", element, sizes, order, capacity + lanes, overrun=lanes)


def _largest(size: Value, buffer: Buffer, axis: int) -> Value:
    """A bound on a tile's side that holds for the whole call."""
    if size.known is not None:
        return size
    if isinstance(op := size.ssa.owner, arith.MinSIOp) and isinstance(op.rhs.owner.parent_op(), simd.NestOp):
        return Value(op.rhs)  # it lies outside all loops
    return largest_size(buffer, axis)


def _use_tile(access: Access, tile: Buffer, at: Sequence[Value]) -> None:
    if tile.element == Buffer(access.memref).element:
        redirect(access, tile, at)
    elif isinstance(access, memref.LoadOp):
        for cast in _conversions(access):
            replace(cast, [tile[at]])
        replace(access)
    else:
        tile[at] = Value(_conversions(access)[0].operands[0])
        replace(access)


def _take_over_gradient(
    nest: simd.NestOp, image: Buffer, scope: Operation, extents: Sequence[Extent]
) -> Buffer | None:
    """If each pixel of a gradient lies in one tile, the image of the result to copy that tile to."""
    chosen = image.ssa.owner
    if not isinstance(chosen, simd.ImageOp):
        return None
    rows, columns = (
        extent == WHOLE or extent.count == size == 1 for extent, size in zip(extents[1:], image.shape[1:])
    )
    around = loops_around(scope)
    once = (
        (rows or "band" in map(role_of, around)) and columns and all(kind_of(f) == "parallel" for f in around)
    )
    if not (once and all(map(scope.is_ancestor, map_stores(nest)))):
        return None
    return Buffer.image(take_over_results(nest, chosen), chosen.index)
