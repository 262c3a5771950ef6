"""Outer-loop vectorisation: widen a loop's body so that each lane runs an iteration."""

from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from xdsl.dialects import arith, memref, scf
from xdsl.dialects.builtin import VectorType
from xdsl.ir import Block, Operation, SSAValue

from roicomp.ir.analysis import Access, Linear, accesses_in, index_of
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import known_int, made_for
from roicomp.ir.dsl import (
    Value,
    branch,
    constant,
    fori_loop,
    iota,
    result_of,
    splat,
    unwrap,
    vector_of,
    where,
)
from roicomp.ir.effects import STRUCTURE, has_effects
from roicomp.ir.rewriting import ValueMap, clone, copy_names
from roicomp.ir.roles import axis_of, kind_of
from roicomp_dialects import simd
from roicomp_dialects.syntax import operands_of, terminator, walk

LANEWISE = (
    simd.CompareOp,
    simd.SelectOp,
    simd.CastOp,
    simd.MulAddOp,
    simd.SpecialOp,
    simd.UnboundedOp,
)


def reduce_lanes(combiner: type, vector: Value) -> Value:
    name = combiner.name.removeprefix("arith.")  # type: ignore[attr-defined]
    return result_of(simd.ReduceOp.make([vector.type], input=vector.ssa, combiner=name))


def _varying_values(loop: scf.ForOp) -> set[SSAValue]:
    """The values that differ between iterations."""
    varying: set[SSAValue] = set(loop.body.block.args)
    ops, size = list(loop.body.walk(region_first=True)), 0
    while size != len(varying):
        size = len(varying)
        for op in ops:
            if type(op) is scf.ForOp:
                yields = terminator(op.body).operands
                for first, carried, then, result in zip(
                    op.iter_args, op.body.block.args[1:], yields, op.results
                ):
                    if not varying.isdisjoint((op.ub, first, then)):
                        varying.update((carried, result))
            elif type(op) is scf.IfOp and op.results:
                for result, *sides in zip(
                    op.results, *(terminator(region).operands for region in op.regions)
                ):
                    if not varying.isdisjoint((op.cond, *sides)):
                        varying.add(result)
            elif not varying.isdisjoint(operands_of(op)):
                varying.update(op.results)
    return varying


class Lanes:
    """A varying value maps to a vector or, if it grows by a fixed step, to its first lane."""

    def __init__(self, loop: scf.ForOp, lanes: int, refuse: Callable[[str], NoReturn]):
        self.loop, self.lanes, self.refuse = loop, lanes, refuse
        self.varying = _varying_values(loop)
        self.mapping: ValueMap = {}
        self.steps: dict[SSAValue, int] = {}
        self.diverged = 0  # enclosing branches and loops that only some lanes take
        for op in walk(loop)[1:]:
            if any(isinstance(type, VectorType) for type in op.result_types):
                refuse(f"{axis_of(loop)} already holds vectors. Vectorize one axis of a nest")
            if not isinstance(op, (*STRUCTURE, memref.StoreOp, simd.PrefetchOp)) and has_effects(op):
                refuse(f"{op.name} lies inside {axis_of(loop)}. Vectorize a loop further in")

    def run(self, start: Value, carried: Sequence[Value], mask: Value | None) -> list[Value]:
        self.mapping = dict(zip(self.loop.body.block.args, unwrap([start, *carried])))
        self.steps = {index_of(self.loop): 1}
        return [self.vector(value) for value in self.block(self.loop.body.block, mask)]

    def first(self, value: SSAValue) -> Value:
        return Value(self.mapping.get(value, value))

    def vector(self, value: SSAValue) -> Value:
        if value in self.steps:
            return self.first(value) + iota(self.lanes) * self.steps[value]
        return splat(self.first(value), self.lanes)

    def like(self, values: Iterable[SSAValue], models: Iterable[SSAValue]) -> list[Value]:
        """Vectors where the model varies, scalars elsewhere."""
        return [
            self.vector(v) if model in self.varying else self.first(v) for v, model in zip(values, models)
        ]

    def block(self, block: Block, mask: Value | None) -> Sequence[SSAValue]:
        *ops, end = block.ops
        for op in ops:
            with made_for(op):
                widened = unwrap(self.widen(op, mask))
            copy_names(op.results, widened)
            self.mapping.update(zip(op.results, widened))
        return end.operands

    def widen(self, op: Operation, mask: Value | None) -> Sequence[Value]:
        if type(op) is scf.ForOp:
            return self.inner_loop(op, mask)
        if type(op) is scf.IfOp:
            return self.conditional(op, mask)
        if self.varying.isdisjoint(operands_of(op)):
            return self.unchanged(op)
        if isinstance(op, Access):
            return self.access(op, mask)
        if (step := self.step_of(op)) is not None:
            self.steps[op.results[0]] = step
            return self.unchanged(op)
        if isinstance(op, simd.ImageOp) and len(op.batches) == 1:
            return [self.first(op.batches[0])]  # `access` adds each lane's image as an index
        if isinstance(op, simd.WithinOp | simd.CasesOp):
            return [self.vector(op.value)]
        if not (isinstance(op, LANEWISE) or op.dialect_name() in ("arith", "math")):
            what = "the image that is read" if isinstance(op, simd.ImageOp) else op.name
            self.refuse(f'{what} differs along {axis_of(self.loop)}. Vectorize the channels, "c"')
        operands = list(map(self.vector, op.operands))
        if isinstance(op, simd.SelectOp) and op.operands[0] not in self.varying:
            operands[0] = self.first(op.operands[0])
        widened = vector_of(op.results[0].type, self.lanes)
        parts = {"attributes": op.attributes, "properties": op.properties}
        return [result_of(op.create(operands=unwrap(operands), result_types=[widened], **parts))]  # type: ignore[arg-type]

    def unchanged(self, op: Operation) -> list[Value]:
        copies = {operand: self.first(operand).ssa for operand in op.operands}
        clone([op], copies)
        return [Value(copies[result]) for result in op.results]

    def step_of(self, op: Operation) -> int | None:
        steps = [self.steps.get(v) if v in self.varying else 0 for v in op.operands]
        match op, steps:
            case arith.AddiOp(), [int(a), int(b)]:
                return a + b
            case arith.SubiOp(), [int(a), int(b)]:
                return a - b
            case arith.MuliOp(), [int(a), int(b)]:
                factor = known_int(op.rhs if a else op.lhs)
                return None if factor is None else (a or b) * factor
        return None

    def access(self, op: Access, mask: Value | None) -> list[Value]:
        indices = list(op.indices)
        if op.memref in self.varying and isinstance(image := op.memref.owner, simd.ImageOp):
            indices.insert(0, image.index)
        buffer, at = Buffer(self.first(op.memref).ssa), list(map(self.first, indices))
        steps = [self.steps.get(position, 0) for position in indices]
        if self.stays_in_padding(op) and not self.diverged:
            mask = None
        if mask is not None and self.may_overrun(op) and not self.diverged:
            # A load that follows a masked store must wait for it, so blend instead.
            found = buffer.load(at, steps, self.lanes, None)
            if isinstance(op, memref.LoadOp):
                return [found]
            buffer.store(at, steps, where(mask, self.vector(op.value), found), None)
            return []
        if isinstance(op, memref.LoadOp):
            return [buffer.load(at, steps, self.lanes, mask)]
        buffer.store(at, steps, self.vector(op.value), mask)
        return []

    def stays_in_padding(self, op: Access) -> bool:
        """Passes pad their scratch to whole vectors, and what lies in the padding does not matter."""
        tile = op.memref.owner
        if not isinstance(tile, simd.AllocOp) or tile.capacity is None:
            return False
        moving = [(v, Linear.of(size)) for v, size in zip(op.indices, tile.sizes) if v in self.varying]
        if len(moving) != 1 or moving[0][0] is not index_of(self.loop):
            return False
        return all(n % self.lanes == 0 for n in (moving[0][1].offset, *moving[0][1].terms.values()))

    def may_overrun(self, op: Access) -> bool:
        tile = op.memref.owner
        if not isinstance(tile, simd.AllocOp) or (tile.option("overrun") or 0) < self.lanes:
            return False
        innermost = op.indices[tile.option("order")[-1]]
        return innermost is index_of(self.loop) and sum(v in self.varying for v in op.indices) == 1

    def needs_mask(self) -> bool:
        varying = [op for op in accesses_in(self.loop) if not self.varying.isdisjoint(operands_of(op))]
        return bool(self.loop.iter_args) or not all(map(self.stays_in_padding, varying))

    def partly(self, block: Block, mask: Value) -> Sequence[SSAValue]:
        self.diverged += 1
        yielded = self.block(block, mask)
        self.diverged -= 1
        return yielded

    def inner_loop(self, loop: scf.ForOp, mask: Value | None) -> list[Value]:
        """If its length varies, it runs while any lane needs it, and finished lanes keep their values."""
        count = self.first(loop.ub)
        if ragged := loop.ub in self.varying:
            counts = self.vector(loop.ub) if mask is None else where(mask, self.vector(loop.ub), 0)
            count = reduce_lanes(arith.MaxSIOp, counts)

        def step(position: Value, *carried: Value) -> list[Value]:
            self.mapping.update(zip(loop.body.block.args, unwrap([position, *carried])))
            if not ragged:
                return self.like(self.block(loop.body.block, mask), loop.results)
            active = position < counts
            updated = self.like(self.partly(loop.body.block, active), loop.results)
            return [where(active, new, old) for new, old in zip(updated, carried)]

        return fori_loop(axis_of(loop), kind_of(loop), count, self.like(loop.iter_args, loop.results), step)

    def conditional(self, op: scf.IfOp, mask: Value | None) -> list[Value]:
        def uniform(block: Block | None) -> list[Value]:
            return self.like(self.block(block, mask), op.results) if block else []

        then, otherwise = (region.first_block for region in op.regions)
        if op.cond not in self.varying:
            return branch(self.first(op.cond), lambda: uniform(then), lambda: uniform(otherwise))

        def masked(block: Block | None, taken: Value) -> list[Value]:
            if block is None:
                return []
            active = taken if mask is None else where(mask, taken, False)
            return branch(
                reduce_lanes(arith.OrIOp, active),
                lambda: list(map(self.vector, self.partly(block, active))),
                lambda: [splat(constant(0, result.type), self.lanes) for result in op.results],
            )

        condition = self.vector(op.cond)
        return [
            where(condition, a, b) for a, b in zip(masked(then, condition), masked(otherwise, ~condition))
        ]
