"""The form that `separate` gives a gradient."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from xdsl.dialects import arith, memref, scf
from xdsl.ir import Operation

from roicomp.ir import dsl
from roicomp.ir.analysis import accesses_in, defined_in, index_of, sources_of, upper_bound
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import emit
from roicomp.ir.dsl import Value, constant, muladd, product
from roicomp.ir.rewriting import ValueMap, recompute
from roicomp.ir.roles import axis_of, kind_of, role_of
from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp_dialects import simd


@dataclass(frozen=True)
class SeparableScatter:
    """Loops over `bins` and their channels, around:  for i: for j: map[y, x] += wx * (wy * value)."""

    bins: Sequence[scf.ForOp]
    down: scf.ForOp
    across: scf.ForOp
    store: memref.StoreOp
    window: simd.WithinOp
    """It declares x."""
    factors: Sequence[Value]
    """wx, the amount that it multiplies, and the value in that."""

    @classmethod
    def match(
        cls, bins: Sequence[scf.ForOp], down: scf.ForOp, across: scf.ForOp
    ) -> "SeparableScatter | None":
        stores = [access for access in accesses_in(down) if isinstance(access, memref.StoreOp)]
        if len(stores) != 1 or stores[0].parent_op() is not across or across.parent_op() is not down:
            return None
        addition = stores[0].value.owner
        weighted = addition.operands[1].owner if isinstance(addition, simd.MulAddOp) else None
        if isinstance(weighted, simd.SelectOp):  # own-rows zeroes what falls outside a band
            weighted = weighted.operands[1].owner
        windows = [op for op in sources_of(stores[0].indices, across) if isinstance(op, simd.WithinOp)]
        if not isinstance(weighted, arith.MulfOp) or defined_in(weighted.rhs, down) or len(windows) != 1:
            return None
        assert isinstance(addition, Operation)
        factors = [Value(each) for each in (*addition.operands[:2], weighted.rhs)]
        return cls(bins, down, across, stores[0], windows[0], factors)

    def with_role(self, role: str) -> list[scf.ForOp]:
        return [loop for loop in self.bins if role_of(loop) == role]

    def emit(self, widest: Value) -> None:
        """In both passes, neighbouring additions go to different places, so none waits for the last."""
        scope, (wx, amount, value) = self.bins[0], self.factors
        rows, columns, channels = map(self.with_role, ("bin_row", "bin_column", "channel"))
        start, width = Value(self.window.start), Value(self.window.count)
        sizes = [upper_bound(loop.ub) or 0 for loop in rows]
        sizes += [power_of_two_above(upper_bound(loop.ub) or 0) for loop in channels]
        capacity = product([widest, *map(constant, sizes)])
        sums = Buffer.allocate("columns", value.type, [width, *sizes], capacity=capacity)
        emit(simd.ClearOp.make(buffer=sums.ssa))

        def place(mapping: ValueMap) -> list[Value]:
            return [Value(mapping[index_of(loop)]) for loop in (*rows, *channels)]

        mapping: ValueMap = {}
        with (
            self.again([*columns, self.across], mapping),
            self.again(rows, mapping, "row_"),
            self.again(channels, mapping),
        ):
            x, weight, term = recompute([self.window.value, wx.ssa, value.ssa], scope, mapping)
            at = [x - start, *place(mapping)]
            sums[at] = muladd(weight, term, sums[at])
        mapping = {}
        with (
            self.again([*rows, self.down], mapping),
            dsl.loop("x", "parallel", width) as x,
            self.again(channels, mapping),
        ):
            mapping |= {self.window.result: (start + x).ssa, value.ssa: sums[x, *place(mapping)].ssa}
            term, *pixel = recompute([amount.ssa, *self.store.indices], scope, mapping)
            target = Buffer(self.store.memref)
            target[pixel] = target[pixel] + term

    @contextmanager
    def again(self, loops: Sequence[scf.ForOp], mapping: ValueMap, prefix: str = "") -> Iterator[None]:
        """Emit new loops like these, and add their indices to the mapping."""
        with ExitStack() as stack:
            for old in loops:
                (count,) = recompute([old.ub], self.bins[0], mapping)
                axis = prefix + axis_of(old) if prefix else axis_of(old)
                mapping[index_of(old)] = stack.enter_context(dsl.loop(axis, kind_of(old), count)).ssa
            yield
