from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from roicomp.ir.analysis import Access, accesses_in, function_around, index_of, loops_in, nests_of
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, known_int
from roicomp.ir.dsl import constant, wrap
from roicomp.ir.effects import has_effects, roots_of, written_in
from roicomp.ir.rewriting import redirect, replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.base import NestPass
from roicomp.passes.loops.perfect_nests import run_chain
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk


@dataclass(frozen=True)
class Join(NestPass):
    """Run the nests just before this one inside its outermost loops `axes`, while their data is in the cache.

    for n: a[n, :] = ...;  for n: use a[n, :]  ->  for n: scratch[:] = ...; use scratch[:]

    A nest joins if it starts with the same loops, and all that it writes is used in the same iteration.
    """

    name = "roi-join"
    NEEDS = "It and the nest before must start with these loops, and index what that one writes by them. "

    axes: tuple[str, ...]

    def matches(self, nest: simd.NestOp) -> bool:
        return len(self.group(nest)) > 1

    def select(self, nests: list[simd.NestOp]) -> list[simd.NestOp]:
        """The last nest of each run that joins, since the others move into it."""
        matched = super().select(nests)
        return [nest for nest in matched if not any(nest in self.group(other)[:-1] for other in matched)]

    def chain(self, nest: simd.NestOp) -> list[scf.ForOp]:
        """The nest's outermost loops, if they are the named ones and hold all its work."""
        chain, block = loops_in(nest)[: len(self.axes)], nest.body.block
        for loop in chain:
            if [op for op in block.ops if has_effects(op)] != [loop] or kind_of(loop) != "parallel":
                return []
            block = loop.body.block
        return chain if tuple(map(axis_of, chain)) == self.axes else []

    def group(self, last: simd.NestOp) -> list[simd.NestOp]:
        """The run of nests that can join this one, which comes last."""
        nests, group = nests_of(function_around(last)), [last]
        checked: set[SSAValue] = set()
        for nest in reversed(nests[: nests.index(last)] if self.chain(last) else []):
            if not written_in(nest):  # a check; a nest may move past it unless it reads that nest's output
                checked.update(*(roots_of(value) for op in walk(nest) for value in op.operands))
                continue
            if _lengths(self.chain(nest)) != _lengths(self.chain(last)) or written_in(nest) & checked:
                break
            written = set().union(*map(written_in, (nest, *group)))
            if not all(self.keeps_to_its_part(each, written) for each in (nest, *group)):
                break
            group.insert(0, nest)
        return group

    def keeps_to_its_part(self, nest: simd.NestOp, buffers: set[SSAValue]) -> bool:
        """Whether each iteration touches only its own part of these buffers."""
        own = list(map(index_of, self.chain(nest)))
        users = [op for op in walk(nest) if any(roots_of(value) & buffers for value in op.operands)]
        return all(
            isinstance(op, Access) and op.memref in buffers and list(op.indices[: len(own)]) == own
            for op in users
        )

    def rewrite(self, nest: simd.NestOp) -> None:
        chain, written = self.chain(nest), set()
        first = chain[-1].body.block.first_op
        assert first is not None
        for other in self.group(nest)[:-1]:
            loops = self.chain(other)
            written |= written_in(other)
            for op in [op for op in other.body.ops if op is not loops[0]]:
                nest.body.block.insert_op_before(other.body.block.detach_op(op), chain[0])
            with building(first):
                run_chain(loops, dict(zip(map(index_of, loops), map(index_of, chain))))
            replace(other)
        for buffer in dict.fromkeys(access.memref for access in accesses_in(nest)):
            if buffer in written and all(nest.is_ancestor(use.operation) for use in buffer.uses):
                _shrink(Buffer(buffer), chain)


def _lengths(chain: list[scf.ForOp]) -> list[int | SSAValue]:
    return [known_int(loop.ub) or loop.ub for loop in chain]


def _shrink(buffer: Buffer, chain: list[scf.ForOp]) -> None:
    """Keep only one iteration's part of a buffer."""
    first, depth = chain[-1].body.block.first_op, len(chain)
    assert first is not None
    with building(first):
        scratch = Buffer.allocate(buffer.ssa.name_hint, buffer.element, buffer.sizes()[depth:] or [1])
    for access in [access for access in accesses_in(chain[-1]) if access.memref is buffer.ssa]:
        with building(access):
            redirect(access, scratch, wrap(access.indices[depth:]) or [constant(0)])
