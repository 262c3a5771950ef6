from contextlib import ExitStack
from dataclasses import dataclass

from xdsl.dialects import memref

from roicomp.lowering import dsl
from roicomp.lowering.buffers import Buffer
from roicomp.lowering.builder import building, recompute
from roicomp.lowering.dsl import Value, constant, fold, product
from roicomp.passes.analysis import (
    accesses_in,
    axis_of,
    defined_in,
    depends_on,
    index_of,
    initial_values,
    is_image,
    loops_around,
    replace,
    run_body,
    upper_bound,
)
from roicomp.passes.base import NestPass
from roicomp.passes.pack import largest_size
from roicomp_dialects import simd


@dataclass(frozen=True)
class Separate(NestPass):
    """Gather in two passes at loop `at`: blend each bin's rows across the box's window, then pick columns.

    for p, q: sum_i wy * sum_j wx * map[y, x]  ->  for p, x: rows[p, x] = sum_i wy * map[y, x]
                                                   for p, q: sum_j wx * rows[p, x]

    The new loops are `x`, and `row_p` for each loop `p` that the blend depends on. The first pass reads along
    memory whatever the boxes are, so it suits maps with few channels or few boxes.
    """

    name = "roi-separate"

    at: str

    def needs(self) -> tuple[str, ...]:
        return (self.at, "i", "j")

    def rewrite(self, nest: simd.NestOp) -> None:
        down, across, at = (self.only_loop(nest, axis) for axis in ("i", "j", self.at))
        reads = [access for access in accesses_in(across) if is_image(access.memref)]
        plain = len(reads) == len(down.results) == 1 and across.parent_op() is down
        if (
            not plain
            or len(accesses_in(down)) > 5
            or not isinstance(window := reads[0].indices[2].owner, simd.WithinOp)
        ):
            self.refuse("only a separable sum or maximum, read straight from the map, can be separated")
        read, scope = reads[0], at.body.block.find_ancestor_op_in_block(down)
        assert isinstance(read, memref.LoadOp)
        if scope is None or any(defined_in(v, scope) for v in (window.start, window.count, read.memref)):
            self.refuse(f"the box must be chosen outside {self.at}. Name r, or a loop inside it")
        # The weight and row of the blend are what `down` uses, apart from `across`.
        used = [
            down.ub,
            *read.indices[:2],
            *(v for op in down.body.ops if op is not across for v in op.operands),
        ]
        used = [v for v in used if v is not across.results[0]]
        rows = [
            loop
            for loop in reversed(loops_around(down))
            if scope.is_ancestor(loop) and depends_on(used, index_of(loop), scope)
        ]
        bounds = [upper_bound(loop.ub) for loop in rows]
        if None in bounds or any(defined_in(loop.ub, scope) for loop in rows):
            self.refuse(f"the loops between {self.at} and i need fixed lengths. Name a loop further in")
        with building(scope):
            sizes = [constant(bound or 0) for bound in bounds]
            capacity = product([*sizes, largest_size(Buffer(read.memref), 2)])
            blended = Buffer.allocate(
                "rows", down.results[0].type, [*sizes, Value(window.count)], capacity=capacity
            )
            self.blend(scope, rows, down, across, read, window, blended)
        with building(down):

            def pick(j: Value, total: Value) -> list[Value]:
                mapping = {index_of(across): j.ssa}
                (x,) = recompute([window.value], across, mapping)
                value = blended[*(Value(index_of(loop)) for loop in rows), Value(x) - Value(window.start)]
                return run_body(across, j, [total], {_widened(read): value.ssa, read.res: value.ssa})

            replace(down, fold("j", "reduce", Value(across.ub), initial_values(across), pick))

    def blend(self, scope, rows, down, across, read, window, blended) -> None:  # type: ignore[no-untyped-def]
        with ExitStack() as loops:
            mapping = {
                index_of(loop): loops.enter_context(
                    dsl.loop(f"row_{axis_of(loop)}", "parallel", Value(loop.ub))
                ).ssa
                for loop in rows
            }
            x = loops.enter_context(dsl.loop("x", "parallel", Value(window.count)))

            def add_row(i: Value, total: Value) -> list[Value]:
                local = {**mapping, index_of(down): i.ssa, down.body.block.args[1]: total.ssa}
                local[read.indices[2]] = (Value(window.start) + x).ssa
                (local[across.results[0]],) = recompute([_widened(read)], scope, local)
                return list(map(Value, recompute(down.body.block.last_op.operands, scope, local)))

            count, initial = map(Value, recompute([down.ub, *down.iter_args], scope, dict(mapping)))
            blended[*map(Value, mapping.values()), x] = fold("i", "reduce", count, [initial], add_row)[0]


def _widened(read: memref.LoadOp):  # type: ignore[no-untyped-def]
    """A pixel, in the type that sums use."""
    user = read.res.get_user_of_unique_use()
    return user.result if isinstance(user, simd.CastOp) else read.res
