import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects import arith, memref, scf
from xdsl.dialects.builtin import FixedBitwidthType, f32
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import (
    Access,
    accesses_in,
    defined_in,
    is_image,
    is_scratch,
    largest_size,
    loops_around,
    loops_in,
    map_stores,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, emit
from roicomp.ir.dsl import Value, constant, maximum, minimum, product, where
from roicomp.ir.rewriting import redirect, replace
from roicomp.ir.roles import axis_of, kind_of, role_of
from roicomp.passes.base import NestPass
from roicomp.passes.memory.extents import WHOLE, Extent
from roicomp.passes.memory.results import take_over_results
from roicomp.passes.vectors.vectorize import DEFAULT_LANES, MAX_LANES, power_of_two_above
from roicomp_dialects import simd
from roicomp_dialects.elements import ELEMENT_TYPES
from roicomp_dialects.limits import PADDING_BYTES
from roicomp_dialects.syntax import walk

MAX_BINS_TILE = 2**19
NARROW = [ELEMENT_TYPES[name] for name in ("float16", "bfloat16", "uint8")]


Tile = tuple[list[Access], Operation, list[Extent]]
"""A buffer's accesses, the op of the loop's body that holds them, and its extents."""


@dataclass(frozen=True)
class Pack(NestPass):
    """Stage a tile in scratch at loop `at`, laid out so that loop `inner` runs along memory.

    for n: for r, c_i: map[c, y, x]  ->  for n: tile = copy of map[c.., :, :];  for r, c_i: tile[y, x, c_i]

    `buffers` is "maps" (feature maps and their gradients), "features" (those alone) or "bins" (every other
    array that `inner` strides).
    """

    name = "roi-pack"

    buffers: str
    at: str
    inner: str = "c_i"

    def needs(self) -> tuple[str, ...]:
        return (self.at,)

    def check_options(self) -> None:
        if self.buffers not in ("maps", "features", "bins"):
            self.refuse('buffers must be "maps", "features" or "bins"')

    def matches(self, nest: simd.NestOp) -> bool:
        return super().matches(nest) and self.has_inner(nest) and bool(self.tiles(nest))

    def has_inner(self, nest: simd.NestOp) -> bool:
        return any(map(self.is_inner, loops_in(nest)))

    def is_inner(self, loop: scf.ForOp) -> bool:
        """Whether it is the loop `inner`, or one of those that it has been tiled into."""
        return re.fullmatch(f"{re.escape(self.inner)}(_[oi])*", axis_of(loop)) is not None

    def why_not(self, nest: simd.NestOp) -> str:
        label, loop = nest.option("label"), self.loops(nest, self.at)[0]
        if any(isinstance(op, simd.AccessOp) for op in walk(loop)):
            return f"In {label}, {self.at} already holds vectors. Pack before vectorize. "
        if not self.has_inner(nest):
            remedy = (
                f"Tile the channels and pack at a loop around {self.inner}, or name another loop as inner"
            )
            return f"{label} has no loop {self.inner}. {remedy}. "
        if not any(self.is_inner(each) for each in loops_in(loop)[1:]):
            return f"In {label}, {self.inner} is not inside {self.at}. Name a loop around it. "
        reasons = [each for each in self.candidates(nest) if isinstance(each, str)]
        none_left = f"{self.at} touches no {self.buffers} that are not packed"
        return f"In {label}, {reasons[-1] if reasons else none_left}. "

    def rewrite(self, nest: simd.NestOp) -> None:
        if any(isinstance(op, simd.AccessOp) for op in walk(self.only_loop(nest, self.at))):
            self.refuse(f"{self.at} already holds vectors. Pack before vectorize")
        for tile in self.tiles(nest):
            self.stage_tile(nest, *tile)

    def tiles(self, nest: simd.NestOp) -> list[Tile]:
        return [each for each in self.candidates(nest) if not isinstance(each, str)]

    def candidates(self, nest: simd.NestOp) -> Iterator[Tile | str]:
        """For each buffer of the right kind, its tile or what stands in the way."""
        loop = self.only_loop(nest, self.at)
        groups: dict[SSAValue, list[Access]] = {}
        for access in accesses_in(loop):
            if is_image(access.memref) == (self.buffers != "bins") and not is_scratch(access.memref):
                groups.setdefault(access.memref, []).append(access)
        for buffer, accesses in groups.items():
            scope, *others = {loop.body.block.find_ancestor_op_in_block(access) for access in accesses}
            if self.buffers == "features" and any(isinstance(each, memref.StoreOp) for each in accesses):
                continue
            if others or scope is None:
                yield f"several copies of a loop touch {buffer.name_hint}. Pack before unroll"
            elif defined_in(buffer, scope):
                yield f"the image is chosen inside {self.at}: group the boxes first, or pack further in"
            else:
                choices = zip(*([Extent.of(v, scope) for v in access.indices] for access in accesses))
                extents = [
                    axis[0] if all(extent == axis[0] for extent in axis) else WHOLE for axis in choices
                ]
                obstacle = self.obstacle(accesses, scope, extents)
                yield f"{buffer.name_hint} {obstacle}" if obstacle else (accesses, scope, extents)

    def inner_axes(self, extents: Sequence[Extent]) -> list[int]:
        return [axis for axis, extent in enumerate(extents) if any(self.is_inner(f) for f, _ in extent.loops)]

    def obstacle(self, accesses: Sequence[Access], scope: Operation, extents: Sequence[Extent]) -> str | None:
        inner, buffer = self.inner_axes(extents), Buffer(accesses[0].memref)
        if len(inner) != 1:
            return f"has no one axis that {self.inner} runs along in even steps"
        if self.buffers != "bins":
            return None
        loops = [loop for extent in extents for loop, _ in extent.loops]
        if buffer.strides[inner[0]] == 1 and extents[inner[0]].step == 1:
            return f"already lies along {self.inner}, so it needs no tile"
        if sum(bool(extent.loops) for extent in extents) < 2:
            return (
                f"has only {self.inner} inside {self.at}, so there is nothing to transpose. Pack further out"
            )
        # Copying out must write just what the loops wrote, and copying in must stay within what they read.
        if not all(extent.loops or extent.count == 1 for extent in extents) or len(set(loops)) < len(loops):
            return f"is not touched in one whole block inside {self.at}. Pack further in"
        around = [op for op in walk(scope) if op.regions and op.is_ancestor(accesses[0])]
        if len(accesses) > 1 or not all(isinstance(op, scf.ForOp) for op in around):
            return "is touched in several places, or only under a condition. Pack before unroll and separate"
        if math.prod(upper_bound(loop.ub) or 1 for loop in loops) > MAX_BINS_TILE:
            return f"would need a tile of over {MAX_BINS_TILE} elements. Pack further in"
        return None

    def stage_tile(
        self, nest: simd.NestOp, accesses: Sequence[Access], scope: Operation, extents: Sequence[Extent]
    ) -> None:
        buffer, (inner,) = Buffer(accesses[0].memref), self.inner_axes(extents)
        stores = [access for access in accesses if isinstance(access, memref.StoreOp)]
        with building(scope):
            owned = _take_over_gradient(nest, buffer, scope, extents) if stores else None
            lengths = [extent.length(owned or buffer, axis) for axis, extent in enumerate(extents)]
            tile = _allocate_tile(buffer, lengths, inner, accesses, self.buffers)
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
                use_tile(access, tile, [extent.place(v) for extent, v in zip(extents, access.indices)])


def _conversions(access: Access) -> list[Operation]:
    """The users of a load, or the op that feeds a store: the places where a cast may be."""
    if isinstance(access, memref.LoadOp):
        return [use.operation for use in access.res.uses]
    return [access.value.owner] if isinstance(access.value.owner, Operation) else [access]


def staged_type(buffer: Buffer, accesses: Sequence[Access]) -> FixedBitwidthType:
    """Narrow elements that are only used as float32 are staged as that, so that no tap converts them."""
    casts = [op for access in accesses for op in _conversions(access)]
    widened = buffer.element in NARROW and all(
        isinstance(op, simd.CastOp) and f32 in (op.input.type, op.result.type) for op in casts
    )
    return f32 if widened else buffer.element


def _allocate_tile(
    buffer: Buffer, lengths: Sequence[Value], inner: int, accesses: Sequence[Access], stages: str
) -> Buffer:
    bounds = [upper_bound(length.ssa) for length in lengths]
    if (lanes := bounds[inner]) is not None and lanes <= MAX_LANES:
        bounds[inner] = power_of_two_above(lanes)
        if lanes != buffer.shape[inner]:  # a run of 48 channels, say, needs no more than whole cache lines
            bounds[inner] = min(power_of_two_above(lanes), lanes + -lanes % DEFAULT_LANES)
    sizes = [length if bound is None else constant(bound) for length, bound in zip(lengths, bounds)]
    largest = [_largest(size, buffer, axis) for axis, size in enumerate(sizes)]
    order = [*(axis for axis in range(len(sizes)) if axis != inner), inner]
    element, channels, lanes = staged_type(buffer, accesses), lengths[inner].known, sizes[inner].known
    image = buffer.ssa.owner
    if not (
        isinstance(image, simd.ImageOp) and lanes and channels and channels == buffer.shape[inner] != lanes
    ):
        return Buffer.allocate("tile", element, sizes, order, product(largest), stages=stages)
    # Where padding the channels to a vector would make the tile far outgrow the image, they stay unpadded.
    plane, pixels = (product([each[axis] for axis in order[:-1]]) for each in (largest, sizes))
    whole = sum((product(Buffer(batch).sizes()) for batch in image.batches), constant(0))
    capacity = minimum(
        plane * lanes, maximum(whole, plane * lengths[inner]) + PADDING_BYTES * 8 // element.bitwidth
    )
    sizes[inner] = where(pixels * lanes <= capacity, lanes, lengths[inner])
    return Buffer.allocate("tile", element, sizes, order, capacity + lanes, overrun=lanes, stages=stages)


def _largest(size: Value, buffer: Buffer, axis: int) -> Value:
    """A bound on a tile's side that holds for the whole call."""
    if size.known is not None:
        return size
    if isinstance(op := size.ssa.owner, arith.MinSIOp) and isinstance(op.rhs.owner.parent_op(), simd.NestOp):
        return Value(op.rhs)  # it lies outside all loops
    return largest_size(buffer, axis)


def use_tile(access: Access, tile: Buffer, at: Sequence[Value]) -> None:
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
    with building(chosen):
        result = Buffer.image(take_over_results(nest, chosen), chosen.index)
    # Even asking for their size would keep the sums allocated.
    image.ssa.replace_uses_with_if(result.ssa, lambda use: isinstance(use.operation, memref.DimOp))
    return result
