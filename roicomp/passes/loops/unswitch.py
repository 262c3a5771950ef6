from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1

from roicomp.ir.analysis import inputs_of, is_invariant, slice_of
from roicomp.ir.builder import building, known_int
from roicomp.ir.dsl import branch, constant
from roicomp.ir.rewriting import prefix_axes, recompute, replace, versions_of
from roicomp.passes.base import NestPass
from roicomp_dialects import simd


@dataclass(frozen=True)
class Unswitch(NestPass):
    """Give a loop a version for each side of a declared flag, such as whether a warp is axis-aligned.

    for q: f(a if flag else b)  ->  if flag: for special_q: f(a);  else: for q: f(b)

    The loops of the first version gain the prefix `special_`, so that each can have a schedule of its own.
    """

    name = "roi-unswitch"
    NEEDS = "The loop must depend on a declared flag that stays the same in it, as in an affine warp. "

    axis: str

    def needs(self) -> tuple[str, ...]:
        return (self.axis,)

    def matches(self, nest: simd.NestOp) -> bool:
        return super().matches(nest) and bool(_flags(self.only_loop(nest, self.axis), nest))

    def rewrite(self, nest: simd.NestOp) -> None:
        loop = self.only_loop(nest, self.axis)
        flag = _flags(loop, nest)[0]
        self.check_growth(loop, 2)
        version = versions_of(loop, [flag.result], nest)
        with building(loop):
            (value,) = recompute([flag.value], loop, {})
            results = branch(
                value,
                lambda: version({flag.result: constant(True, i1).ssa}),
                lambda: version({flag.result: constant(False, i1).ssa}),
            )
        assert isinstance(loop.prev_op, scf.IfOp)
        for op in loop.prev_op.true_region.ops:
            prefix_axes(op, "special_")
        replace(loop, results)


def _flags(loop: scf.ForOp, nest: simd.NestOp) -> list[simd.SpecialOp]:
    flags = [op for op in slice_of(inputs_of(loop), nest) if isinstance(op, simd.SpecialOp)]
    return [op for op in flags if known_int(op.value) is None and is_invariant([op.value], loop)]
