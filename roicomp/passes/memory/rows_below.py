"""The part of `prefetch` that fetches, with each load from a map, the pixels some rows further down."""

from xdsl.dialects import scf

from roicomp.ir.analysis import (
    is_image,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, constant
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk


def fetch_below(load: simd.LoadOp | simd.LoadRunsOp, rows: int) -> None:
    with building(load):
        _further_down(Buffer(load.buffer), rows).prefetch(list(map(Value, load.at)))


def _further_down(memory: Buffer, rows: int) -> Buffer:
    """A map, or a plane of its flat memory, moved by some rows. The same indices then serve for both."""
    offsets = [constant(0), constant(rows), constant(0)]
    if len(memory.shape) == 1:
        image = memory.ssa
        while isinstance(image.owner, simd.ViewOp | simd.FlatOp):
            image = image.owner.source
        offsets = [Buffer(image).stride(1) * rows]
    return memory.view(offsets, memory.sizes(), [1] * len(offsets))


def map_loads(loop: scf.ForOp) -> list[simd.LoadOp | simd.LoadRunsOp]:
    """Vectors along a map's rows. Of a bin's taps, which lie close together, the last for each channel."""
    ops = walk(loop)
    loads = [op for op in ops if isinstance(op, simd.LoadOp) and not any(map(simd.lanes_of, op.at))]
    runs = [op for op in ops if isinstance(op, simd.LoadRunsOp) and op.window is None]
    packed = [
        op
        for op in loads
        if isinstance(tile := op.buffer.owner, simd.AllocOp) and tile.option("stages") == "maps"
    ]
    in_place = [op for op in loads if is_image(op.buffer)]
    channels = [op for op in in_place if op.option("steps")[0] and op.mask is None]
    taps: list[simd.LoadOp | simd.LoadRunsOp] = [*runs, *packed, *channels]
    return [
        *(op for op in in_place if not op.option("steps")[0]),
        *{(op.parent, op.buffer, *op.at[:-2]): op for op in taps}.values(),
    ]
