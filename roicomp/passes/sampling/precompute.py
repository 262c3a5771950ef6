from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import TypeVar

from xdsl.dialects import scf
from xdsl.dialects.builtin import MemRefType, f32, f64, i1, i32, i64
from xdsl.ir import Attribute, Operation, SSAValue

from roicomp.ir import dsl
from roicomp.ir.analysis import Linear, defined_in, index_of, inputs_of, map_accesses, sources_of, upper_bound
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building, known_number
from roicomp.ir.dsl import Value, bitcast, constant, product, where
from roicomp.ir.effects import has_effects, read_in, written_in
from roicomp.ir.rewriting import ValueMap, recompute, replace
from roicomp.ir.roles import axis_of, role_of
from roicomp.passes.base import NestPass
from roicomp.passes.vectors.vectorize import DEFAULT_LANES, power_of_two_above
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk

T = TypeVar("T")

MAX_ENTRIES = 2**16
_STORED_AS: dict[Attribute, Attribute] = {i1: i32, INDEX: i64}


@dataclass(frozen=True)
class Precompute(NestPass):
    """Work `values` out ahead of the loops `axes`, in copies of those loops, and keep them in a small table.

    for c, j: sum += weight(j) * map[c, pixel(j)]
      ->  for j_taps: weights[j], pixels[j] = ...;  for c, j: sum += weights[j] * map[c, pixels[j]]

    Each loop can then have vectors along its own best axis. `values` is "taps", for all that does not vary
    with the channel; "pixels", which leaves their weights to be worked out while the pixels load; or "dots",
    for the sums over channels in a geometry's gradient. The table is laid out so that `inner`, by default
    the last of the axes, runs along memory.
    """

    name = "roi-precompute"
    NEEDS = "The loops must compute values that could be known ahead of them. "

    axes: tuple[str, ...]
    values: str = "taps"
    inner: str | None = None

    def needs(self) -> tuple[str, ...]:
        return self.axes

    def matches(self, nest: simd.NestOp) -> bool:
        if not super().matches(nest):
            return False
        loops = [self.only_loop(nest, axis) for axis in self.axes]
        if not all(outer is not inner and outer.is_ancestor(inner) for outer, inner in pairwise(loops)):
            self.refuse("name loops that lie inside one another, outermost first")
        return bool(self.chosen(loops))

    def check_options(self) -> None:
        if self.values not in ("taps", "pixels", "dots"):
            self.refuse('values must be "taps", "pixels" or "dots"')
        if self.inner not in (None, *self.axes):
            self.refuse("inner must be one of the axes")

    def rewrite(self, nest: simd.NestOp) -> None:
        loops = [self.only_loop(nest, axis) for axis in self.axes]
        bounds = [upper_bound(loop.ub) for loop in loops]
        for loop, bound in zip(loops, bounds):
            if bound is None or defined_in(loop.ub, loops[0]):
                self.refuse(f"the length of {axis_of(loop)} has no bound before {self.axes[0]}. Tile it")
        if prod(bound or 0 for bound in bounds) > MAX_ENTRIES:
            self.refuse(f"the table would have over {MAX_ENTRIES} entries. Tile the loops")
        chosen = self.chosen(loops)
        with building(loops[0]):
            table = _Table(loops, chosen, self.axes.index(self.inner or self.axes[-1]))
            self.fill(table, {}, [])
        for value in sorted(chosen, key=lambda value: value.type == i1):  # a condition may replace its users
            table.read(value)

    def chosen(self, loops: Sequence[scf.ForOp]) -> list[SSAValue]:
        early = _computable_ahead(loops, reads_maps=self.values == "dots")
        if self.values == "dots":
            return [result for op in early if role_of(op) == "channel" for result in op.results]
        if self.values == "pixels":
            places = sources_of((k for access in map_accesses(loops[0]) for k in access.indices), loops[0])
            early = [op for op in early if op in places]

        moved = {inner for op in early for inner in walk(op)}

        def is_needed(value: SSAValue) -> bool:
            return any(use.operation not in moved for use in value.uses)

        def is_free(value: SSAValue) -> bool:
            """Sums of indices cost nothing, and other passes must see them."""
            terms = [term for term in Linear.of(value).terms if defined_in(term, loops[0])]
            return isinstance(value.type, MemRefType) or set(terms) <= set(map(index_of, loops))

        return [value for op in early for value in op.results if is_needed(value) and not is_free(value)]

    def fill(self, table: "_Table", mapping: ValueMap, at: list[Value]) -> None:
        loop = table.loops[len(at)]
        with dsl.loop(axis_of(loop).part(self.values), "parallel", Value(loop.ub)) as k:
            mapping, at = {**mapping, index_of(loop): k.ssa}, [*at, k]
            here = [value for value, depth in table.depths.items() if depth == len(at)]
            for value, computed in zip(here, recompute(here, table.loops[0], mapping)):
                table.write(value, at, computed)
            if len(at) < len(table.loops):
                self.fill(table, mapping, at)


def _computable_ahead(loops: Sequence[scf.ForOp], reads_maps: bool) -> list[Operation]:
    """The ops in these loops that need no more than their indices, and memory that they do not change."""
    early: list[Operation] = []
    late: set[SSAValue] = set()
    written = written_in(loops[0])

    def visit(loop: scf.ForOp) -> None:
        late.update(loop.body.block.args[1:] if loop in loops else loop.body.block.args)
        for op in list(loop.body.ops)[:-1]:
            if isinstance(op, scf.ForOp) and op.is_ancestor(loops[-1]):
                visit(op)
            elif is_free_to_move(op) and (reads_maps or not (_stays(op) or map_accesses(op))):
                early.append(op)
                continue
            late.update(op.results)

    def is_free_to_move(op: Operation) -> bool:
        return not (has_effects(op) or written & read_in(op) or late.intersection(inputs_of(op)))

    visit(loops[0])
    return early


def _stays(op: Operation) -> bool:
    """A pixel is kept as 32 bits, and the declaration of its window stays where it is used."""
    widens = isinstance(op, simd.CastOp) and (op.input.type, op.result.type) == (i32, INDEX)
    return widens or isinstance(op, simd.WithinOp)


class _Table:
    """Values of one type and depth share a buffer, [*other indices, slot, inner index]."""

    def __init__(self, loops: Sequence[scf.ForOp], values: Sequence[SSAValue], inner: int):
        self.loops, self.inner = loops, inner
        self.depths = {value: sum(defined_in(value, loop) for loop in loops) for value in values}
        shared: dict[tuple[Attribute, int], list[SSAValue]] = {}
        for value, depth in self.depths.items():
            shared.setdefault((_STORED_AS.get(value.type, value.type), depth), []).append(value)
        self.slots: dict[SSAValue, tuple[Buffer, int]] = {}
        for (element, depth), members in shared.items():
            *outer, last = self.inner_last([upper_bound(loop.ub) or 0 for loop in loops[:depth]])
            lanes = min(power_of_two_above(last), DEFAULT_LANES)
            sizes = list(map(constant, (*outer, len(members), last + -last % lanes)))
            buffer = Buffer.allocate("table", element, sizes, capacity=product(sizes))
            self.slots.update((value, (buffer, slot)) for slot, value in enumerate(members))

    def inner_last(self, items: Sequence[T]) -> list[T]:
        return [*items[: self.inner], *items[self.inner + 1 :], *items[self.inner : self.inner + 1]]

    def write(self, value: SSAValue, at: Sequence[Value], computed: Value) -> None:
        (buffer, slot), at = self.slots[value], self.inner_last(at)
        # A condition becomes a mask of all ones or all zeros.
        buffer[*at[:-1], slot, at[-1]] = (
            where(computed, constant(-1, i32), 0) if value.type == i1 else computed
        )

    def read(self, value: SSAValue) -> None:
        (buffer, slot), op = self.slots[value], value.owner
        assert isinstance(op, Operation)
        *outer, last = self.inner_last([Value(index_of(loop)) for loop in self.loops[: self.depths[value]]])
        with building(op):
            found = buffer[*outer, slot, last]
            if value.type == i1:
                _mask_selections(value, found)
            value.replace_all_uses_with((found.differs(0) if value.type == i1 else found.to(value.type)).ssa)


def _mask_selections(condition: SSAValue, mask: Value) -> None:
    """where(condition, x, 0)  ->  x & mask. Choosing between two vectors would take a branch."""
    for op in [use.operation for use in condition.uses if use.index == 0]:
        if isinstance(op, simd.SelectOp) and op.result.type in (f32, f64) and known_number(op.inputs[2]) == 0:
            with building(op):
                integer = i32 if op.result.type == f32 else i64
                replace(
                    op, [bitcast(bitcast(Value(op.inputs[1]), integer) & mask.to(integer), op.result.type)]
                )
