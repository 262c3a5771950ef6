from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.dialects import func, scf
from xdsl.ir import BlockArgument, SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import Access, EqualSizes, defined_in, function_around, index_of
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, constant, maximum, unflatten, unwrap
from roicomp.ir.rewriting import replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.loops.perfect_nests import perfect_chain, run_chain
from roicomp_dialects import simd
from roicomp_dialects.roi.types import DENSE_LAYOUTS, dense_order
from roicomp_dialects.syntax import from_attribute


@dataclass(frozen=True)
class CollapseLoops(NestPass):
    """Run two loops as one, which keeps the inner one's name:  for p: for q: x[p, q]  ->  for q in P*Q: x[q].

    An array that has the two axes side by side in memory is read through a flat view. Any other use of the
    indices costs a division.
    """

    name = "roi-collapse-loops"

    outer: str
    inner: str

    def needs(self) -> tuple[str, ...]:
        return (self.outer, self.inner)

    def rewrite(self, nest: simd.NestOp) -> None:
        outer, inner = loops = [self.only_loop(nest, axis) for axis in self.needs()]
        if perfect_chain(self, loops) != loops:
            self.refuse(f"{self.inner} must lie directly inside {self.outer}. Interchange them so")
        if defined_in(inner.ub, outer):
            self.refuse(f"the length of {self.inner} varies inside {self.outer}")
        # The kinds are listed from the most free to the least.
        kind = max(map(kind_of, loops), key=list(simd.LOOP_KINDS).index)
        flat = _flat_accesses(nest, outer, inner)
        with building(outer):
            counts = [maximum(Value(loop.ub), 0) for loop in loops]
            total, zero = counts[0] * counts[1], constant(0)
            views = {access: _flat_view(access, axes, total) for access, axes in flat.items()}
            with dsl.loop(axis_of(inner), kind, total) as k:
                for access, (first, second) in flat.items():
                    offset = len(access.operands) - len(access.indices)
                    access.operands[offset - 1] = views[access].ssa
                    access.operands[offset + first], access.operands[offset + second] = zero.ssa, k.ssa
                run_chain(loops, dict(zip(map(index_of, loops), unwrap(unflatten(k, counts)))))
        replace(outer)


def collapses_freely(nest: simd.NestOp, outer: scf.ForOp, inner: scf.ForOp) -> bool:
    """Whether two loops can collapse with no division."""
    users = {use.operation for loop in (outer, inner) for use in index_of(loop).uses}
    nested = inner.parent_op() is outer and not (outer.iter_args or inner.iter_args)
    return nested and users == set(_flat_accesses(nest, outer, inner))


def _flat_accesses(nest: simd.NestOp, outer: scf.ForOp, inner: scf.ForOp) -> dict[Access, tuple[int, int]]:
    """Each access whose two indices cover neighbouring axes of a gapless array, with those axes."""
    equal, indices = EqualSizes(function_around(nest)), (index_of(outer), index_of(inner))
    found = {}
    for access in (use.operation for use in indices[1].uses):
        if isinstance(access, Access) and sum(v in indices for v in access.indices) == 2:
            for axes in pairwise(_memory_order(access.memref)):
                if tuple(access.indices[axis] for axis in axes) == indices and all(
                    equal.along(access.memref, axis, loop.ub) for axis, loop in zip(axes, (outer, inner))
                ):
                    found[access] = axes
    return found


def _memory_order(buffer: SSAValue) -> Sequence[int]:
    """The axes of one of the function's gapless arrays, outermost first. Empty for any other buffer."""
    owner, function = buffer.owner, buffer.owner.parent_op()
    if not isinstance(function, func.FuncOp):
        return ()
    if not isinstance(buffer, BlockArgument):
        return owner.option("order") if isinstance(owner, simd.DenseOp) else ()
    layouts = from_attribute(function.attributes.get("layouts"))
    layout = layouts[buffer.index] if layouts else "strided"
    return dense_order(layout, len(Buffer(buffer).shape)) if layout in DENSE_LAYOUTS else ()


def _flat_view(access: Access, axes: tuple[int, int], total: Value) -> Buffer:
    buffer, merged = Buffer(access.memref), dict(zip(axes, (constant(1), total)))
    sizes = [merged.get(axis, size) for axis, size in enumerate(buffer.sizes())]
    return buffer.reshaped(sizes, _memory_order(access.memref))
