from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects import memref, scf
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import (
    defined_in,
    index_of,
    largest_size,
    loops_around,
    loops_in,
    map_accesses,
    slice_of,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building
from roicomp.ir.dsl import Value, ceil_div, constant, fori_loop, minimum, nested_loops, product, unwrap, wrap
from roicomp.ir.effects import read_in, written_in
from roicomp.ir.rewriting import ValueMap, copy_under, initial_values, recompute, replace, run_body
from roicomp.ir.roles import BIN_ROLES, Sampling, axis_of, kind_of, role_of
from roicomp.passes.base import NestPass
from roicomp.passes.loops.perfect_nests import imperfection
from roicomp.passes.sampling.separable_scatter import SeparableScatter
from roicomp.passes.vectors.vectorize import DEFAULT_LANES
from roicomp_dialects import simd
from roicomp_dialects.syntax import terminator, walk


@dataclass(frozen=True)
class Separate(NestPass):
    """Gather in two passes at loop `at`: blend each bin's rows across the box's window, then pick columns.

    for p, q: sum_i wy * sum_j wx * map[y, x]  ->  for p, x: rows[p, x] = sum_i wy * map[y, x]
                                                   for p, q: sum_j wx * rows[p, x]

    The new loops are `x`, and `row_p` for each loop `p` that the blend depends on. The first pass reads along
    memory whatever the boxes are, so it suits maps with few channels or few boxes. It is wasted where samples
    lie far apart, so a box over `widest` pixels wide keeps its loops, renamed `wide_p` and so on.

    A gradient takes two passes as well, with fewer additions to memory than it had:

    for p, q, i, j: map[y, x] += wy * wx * g  ->  for q, j, row_p: columns[x, p] += wx * g
                                                  for p, i, x: map[y, x] += wy * columns[x, p]
    """

    name = "roi-separate"
    NEEDS = "It must be a gather or a scatter, with its loops over taps. "

    at: str
    widest: int | None = None

    def check_options(self) -> None:
        self.check_range("widest", 0, 2**30)

    def needs(self) -> tuple[str, ...]:
        return (self.at,)

    def matches(self, nest: simd.NestOp) -> bool:
        return super().matches(nest) and not self.why_not(nest)

    def why_not(self, nest: simd.NestOp) -> str:
        if role_of(nest) not in ("gather", "scatter") or "tap_column" not in map(role_of, loops_in(nest)):
            return self.NEEDS
        found = role_of(nest) == "scatter" and self.scatter_in(nest)
        return f"{found}. " if isinstance(found, str) else ""

    def gather_in(self, nest: simd.NestOp) -> "SeparableGather":
        down, across = self.loop_over(nest, "tap_row"), self.loop_over(nest, "tap_column")
        at = self.only_loop(nest, self.at)
        reads = map_accesses(down)
        plain = (
            len(reads) == len(down.results) == 1 and across.parent_op() is down and kind_of(down) == "reduce"
        )
        window = reads[0].indices[2].owner if plain else None
        stored = Sampling.of(nest).plan == "stored"
        if not (stored and isinstance(window, simd.WithinOp) and isinstance(reads[0], memref.LoadOp)):
            self.refuse("only a sum or maximum over stored plans, read straight from the map, separates")
        scope = at.body.block.find_ancestor_op_in_block(down)
        if scope is not None and written_in(scope) & read_in(down):
            self.refuse(
                f"a plan is built inside the loops of {self.at}. Place it at {self.at} or further out"
            )
        if scope is None or any(defined_in(v, scope) for v in (window.start, window.count, reads[0].memref)):
            self.refuse(f"the box must be chosen outside {self.at}. Name r, or a loop inside it")
        return SeparableGather(scope, down, across, reads[0], window)

    def scatter_in(self, nest: simd.NestOp) -> SeparableScatter | str:
        """The scatter, or why it does not separate."""
        taps = [loop for loop in loops_in(nest) if role_of(loop) in ("tap_row", "tap_column")]
        around = loops_around(taps[0])[::-1]
        axes: list[str] = list(map(axis_of, around))
        if len(taps) != 2 or self.at not in axes:
            return (
                f"there must be one pair of loops over taps, inside {self.at}. Apply this before they split"
            )
        bins, facts = around[axes.index(self.at) + 1 :], Sampling.of(nest)
        scatter = SeparableScatter.match(bins, *taps)
        if scatter is None or facts.plan != "stored" or facts.per_bin or facts.channels != "shared":
            return "only the gradient of a sum over stored plans that all channels share separates"
        roles = set(map(role_of, bins))
        if "bin_column" not in roles or roles - {"channel", *BIN_ROLES}:
            return f"the box must be chosen outside {self.at}, and its columns of bins inside it. Name r"
        if any(upper_bound(loop.ub) is None or defined_in(loop.ub, bins[0]) for loop in bins):
            return f"the loops between {self.at} and i need fixed lengths. Name a loop further in"
        return imperfection([*bins, taps[0]]) or scatter

    def keep_wide_boxes(self, scope: Operation, window: simd.WithinOp) -> None:
        if self.widest is not None:
            with building(scope):
                is_wide = Value(window.count) > self.widest
            copy_under(is_wide, scope, "wide_")

    def rewrite(self, nest: simd.NestOp) -> None:
        if role_of(nest) == "gather":
            return self.rewrite_gather(self.gather_in(nest))
        scatter = self.scatter_in(nest)
        if isinstance(scatter, str):
            self.refuse(scatter)
        self.keep_wide_boxes(scatter.bins[0], scatter.window)
        with building(scatter.bins[0]):
            image = next(op.result for op in walk(nest) if isinstance(op, simd.ImageOp))
            width = largest_size(Buffer(image), 2)
            scatter.emit(width if self.widest is None else minimum(width, self.widest))
        replace(scatter.bins[0])

    def rewrite_gather(self, gather: "SeparableGather") -> None:
        scope, down = gather.scope, gather.down
        if any(upper_bound(loop.ub) is None or defined_in(loop.ub, scope) for loop in gather.row_loops):
            self.refuse(f"the loops between {self.at} and i need fixed lengths. Name a loop further in")
        self.keep_wide_boxes(scope, gather.window)
        with building(scope):
            rows = gather.blend_rows()
        with building(down):
            replace(down, gather.pick_columns(rows))


def _padded(width: Value) -> Value:
    """Rows of whole vectors are aligned, and are stored without masks."""
    return ceil_div(width, DEFAULT_LANES) * DEFAULT_LANES


class SeparableGather:
    """The loops over a bin's taps, `down` and `across`, in the op `scope` that the first pass goes before."""

    def __init__(
        self, scope: Operation, down: scf.ForOp, across: scf.ForOp, read: memref.LoadOp, window: simd.WithinOp
    ):
        self.scope, self.down, self.across, self.read, self.window = scope, down, across, read, window
        user = read.res.get_user_of_unique_use()
        self.pixel: SSAValue = user.result if isinstance(user, simd.CastOp) else read.res
        blend = [down.ub, *read.indices[:2], *terminator(down.body).operands]
        used = {*blend, *(v for op in slice_of(blend, scope, across.results) for v in op.operands)}
        self.row_loops = [
            loop
            for loop in reversed(loops_around(down))
            if scope.is_ancestor(loop) and index_of(loop) in used
        ]

    def blend(self, axis: str, outer: ValueMap, read: Callable[[ValueMap], Value]) -> Value:
        """Combine the taps of a row of bins down the map. `read` gives the pixel of the mapping's tap."""
        down = self.down

        def add_row(i: Value, total: Value) -> list[Value]:
            mapping = outer | dict(zip(down.body.block.args, (i.ssa, total.ssa)))
            mapping[self.across.results[0]] = read(mapping).to(total.type).ssa
            return recompute(terminator(down.body).operands, self.scope, mapping)

        count, initial = recompute([down.ub, *down.iter_args], self.scope, dict(outer))
        return fori_loop(axis, "reduce", count, [initial], add_row)[0]

    def blend_rows(self) -> Buffer:
        start, width = Value(self.window.start), Value(self.window.count)
        sizes = [constant(upper_bound(loop.ub) or 0) for loop in self.row_loops]
        capacity = product([*sizes, _padded(largest_size(Buffer(self.read.memref), 2))])
        rows = Buffer.allocate("rows", self.pixel.type, [*sizes, _padded(width)], capacity=capacity)
        axes, counts = [f"row_{axis_of(f)}" for f in self.row_loops], wrap(f.ub for f in self.row_loops)
        with nested_loops([*axes, "x"], "parallel", [*counts, width]) as (*row, x):

            def read(mapping: ValueMap) -> Value:
                return recompute([self.pixel], self.scope, mapping | {self.window.result: (start + x).ssa})[0]

            outer = dict(zip(map(index_of, self.row_loops), unwrap(row)))
            rows[*row, x] = self.blend(axis_of(self.down), outer, read)
        return rows

    def pick_columns(self, rows: Buffer) -> list[Value]:
        across, row = self.across, [Value(index_of(loop)) for loop in self.row_loops]

        def add_column(j: Value, total: Value) -> list[Value]:
            (x,) = recompute([self.window.value], across, {index_of(across): j.ssa})
            value = rows[*row, x - Value(self.window.start)].ssa
            return run_body(across, j, [total], {self.pixel: value, self.read.res: value})

        return fori_loop(axis_of(across), "reduce", Value(across.ub), initial_values(across), add_column)
