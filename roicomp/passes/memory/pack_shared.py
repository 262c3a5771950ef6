from dataclasses import dataclass

from xdsl.ir import Attribute

from roicomp.ir import buffers
from roicomp.ir.analysis import Access, function_around, map_accesses, map_stores
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, emit
from roicomp.ir.dsl import constant, nested_loops, wrap
from roicomp.ir.program import make_labels_unique
from roicomp.ir.roles import is_sampling
from roicomp.ir.simplify import simplify
from roicomp.passes.base import NestPass
from roicomp.passes.memory.expand_copies import ExpandCopies
from roicomp.passes.memory.pack import staged_type, use_tile
from roicomp.passes.threads.parallelize import share_as_tasks
from roicomp_dialects import simd


@dataclass(frozen=True)
class PackShared(NestPass):
    """Copy the maps to one channels-last buffer, in a nest of its own, for all threads to read.

    for r, c: map[c, y, x]  ->  parallel for n, y: shared[n, y] = row y of map n
                                for r, c: shared[n, y, x, c]

    `pack` gives each thread a tile of its own, and memory allows few of those for one large image.
    The new nest, `pack`, is already shared among threads, and transposes squares of `lanes`.
    """

    name = "roi-pack-shared"
    NEEDS = "It must read scalars from maps whose channels lie apart. Apply this before pack or vectorize. "

    lanes: int = 1

    def check_options(self) -> None:
        ExpandCopies(self.lanes).check_options()

    def matches(self, nest: simd.NestOp) -> bool:
        images = {access.memref for access in _reads(nest)}
        return is_sampling(nest) and len(images) == 1 and Buffer(*images).strides[0] != 1

    def rewrite(self, nest: simd.NestOp) -> None:
        accesses = _reads(nest)
        image = accesses[0].memref.owner
        assert isinstance(image, simd.ImageOp)
        element = staged_type(Buffer(image.result), accesses)
        levels = [self.copy(Buffer(batch), element, nest).ssa for batch in image.batches]
        with building(image):
            packed = Buffer.image(levels, image.index)
        for access in accesses:
            with building(access):
                use_tile(access, packed, wrap(access.indices))
        make_labels_unique(list(function_around(nest).body.ops))

    def copy(self, maps: Buffer, element: Attribute, reader: simd.NestOp) -> Buffer:
        with building(reader):
            images, channels, height, width = sizes = maps.sizes()
            shared = Buffer.allocate("shared", element, sizes, (0, 2, 3, 1))
            with (
                buffers.nest("pack", "copy"),
                nested_loops(("n", "y"), "parallel", [images, height]) as (n, y),
            ):
                zero, one = constant(0), constant(1)
                source, to = (
                    Buffer.image([each.ssa], n.ssa).view([zero, y, zero], [channels, one, width], [1, 1, 1])
                    for each in (maps, shared)
                )
                emit(simd.CopyOp.make(source=source.ssa, to=to.ssa))
        nest = reader.prev_op
        assert isinstance(nest, simd.NestOp)
        ExpandCopies(self.lanes).rewrite(nest)
        share_as_tasks(self, nest, ("n", "y"))
        simplify(nest)
        return shared


def _reads(nest: simd.NestOp) -> list[Access]:
    """Of the features, as opposed to a gradient."""
    written = {store.memref for store in map_stores(nest)}
    return [access for access in map_accesses(nest) if access.memref not in written]
