from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Region

from roicomp.ir.analysis import defined_in, index_of, ops_of
from roicomp.ir.builder import building, emit, inside
from roicomp.ir.dsl import Value, constant, maximum, product, unflatten
from roicomp.ir.effects import has_effects
from roicomp.ir.rewriting import replace
from roicomp.ir.roles import axis_of, kind_of
from roicomp.ir.tensors import index_block
from roicomp.passes.base import NestPass
from roicomp.passes.loops.perfect_nests import perfect_chain
from roicomp_dialects import simd


@dataclass(frozen=True)
class Parallelize(NestPass):
    """Share a nest's outermost loops among threads:  for n: for c: body  ->  parallel task in N*C: body."""

    name = "roi-parallelize"

    axes: tuple[str, ...]

    def needs(self) -> tuple[str, ...]:
        return self.axes

    def rewrite(self, nest: simd.NestOp) -> None:
        share_as_tasks(self, nest, self.axes)


def share_as_tasks(refuser: NestPass, nest: simd.NestOp, axes: Sequence[str]) -> simd.ParallelOp:
    chain, body = _outermost_parallel_loops(refuser, nest, axes), index_block(["task"])
    with building(chain[0]):
        counts = [maximum(Value(loop.ub), 0) for loop in chain]
        with inside(body):
            # Leading loops of length 1, as `collapse` leaves, would each cost a division.
            ones = next((k for k, count in enumerate(counts) if count.known != 1), 0)
            positions = [constant(0)] * ones + unflatten(Value(body.args[0]), counts[ones:])
            for loop, position in zip(chain, positions):
                index_of(loop).replace_all_uses_with(position.ssa)
        for block in (loop.body.block for loop in chain):
            body.add_ops([block.detach_op(op) for op in ops_of(block)[:-1] if op not in chain])
        axis = "*".join(map(axis_of, chain))
        tasks = simd.ParallelOp.make(count=product(counts).ssa, axis=axis, body=Region(body))
        emit(tasks)
    replace(chain[0])
    return tasks


def _outermost_parallel_loops(refuser: NestPass, nest: simd.NestOp, axes: Sequence[str]) -> list[scf.ForOp]:
    label, named = nest.option("label"), [refuser.only_loop(nest, axis) for axis in axes]
    for loop in named:
        if kind_of(loop) != "parallel":
            remedy = (
                'Use the channels, "c": each thread then owns its own'
                if kind_of(loop) == "accumulate"
                else "Use a loop outside it"
            )
            refuser.refuse(f"along {axis_of(loop)} of {label}, {simd.LOOP_KINDS[kind_of(loop)]}. {remedy}")
    if isinstance(shared := nest.body.block.last_op, simd.ParallelOp):
        refuser.refuse(
            f"threads already share {shared.option('axis')} of {label}. Name all the axes in one step"
        )
    chain = perfect_chain(refuser, named)
    outer = chain[0]
    if len(chain) != len(set(named)) or outer.parent_op() is not nest:
        refuser.refuse(f"{', '.join(axes)} must be the outermost loops of {label}. Interchange them there")
    if outer.next_op is not None or any(has_effects(op) for op in nest.body.ops if op is not outer):
        refuser.refuse(f"{label} does work outside {axis_of(outer)}. Parallelize before that work is placed")
    for loop in chain:
        if defined_in(loop.ub, outer):
            refuser.refuse(f"the length of {axis_of(loop)} varies. Leave it out")
    return chain
