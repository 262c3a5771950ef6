"""What a `loops` function takes, gives and keeps in its workspace."""

import json
from collections.abc import Iterator

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import MemRefType, f64
from xdsl.ir import Operation, SSAValue

from roicomp.errors import IRError
from roicomp.runtime.abi import Signature
from roicomp.runtime.arrays import CHANNELS_LAST, Spec
from roicomp_dialects import simd
from roicomp_dialects.elements import DTYPE_NAMES
from roicomp_dialects.syntax import element_of, from_attribute, operands_of, shape_of, terminator, walk

VIEWS = (simd.ReshapeOp, simd.ViewOp, simd.FlatOp, simd.ImageOp)


class KernelInfo:
    TOO_LARGE = "an array of {0} elements is too large; the limit is 2^48"

    def __init__(self, function: func.FuncOp):
        self.function, ops = function, list(function.body.block.ops)
        self.nests = [op for op in ops if isinstance(op, simd.NestOp)]
        for op in ops:
            if op not in self.nests and (
                op.regions or isinstance(op, memref.LoadOp | memref.StoreOp | simd.AccessOp)
            ):
                raise IRError(f"{op.name} must lie inside a simd.nest")
        if sum(type(op) is simd.NestOp for op in walk(function)) > len(self.nests):
            raise IRError("a simd.nest must lie directly in the function")
        self.returned = list(terminator(function.body).operands)
        self.results = [_allocation_of(result) for result in self.returned]
        if len(set(self.results)) < len(self.results):
            raise IRError("each result needs a simd.alloc of its own")
        self.private = {nest: [op for op in walk(nest) if type(op) is simd.AllocOp] for nest in self.nests}
        self.slots = self.share_slots(
            [op for op in ops if isinstance(op, simd.AllocOp) and op not in self.results]
        )
        self.signature = self.describe()
        self.sizes = self.find_sizes()

    def share_slots(self, allocs: list[simd.AllocOp]) -> list[list[simd.AllocOp]]:
        """Buffers that no nest uses together, and whose lives do not overlap, share memory."""
        lives = {}
        for alloc in allocs:
            users = {self.function.body.block.find_ancestor_op_in_block(op) for op in _users(alloc.result)}
            steps = [k for k, nest in enumerate(self.nests) if nest in users] or [0]
            lives[alloc] = (steps[0], steps[-1])
        slots: list[list[simd.AllocOp]] = []
        for alloc in sorted(allocs, key=lives.__getitem__):
            free = [slot for slot in slots if lives[slot[-1]][1] < lives[alloc][0]]
            if not free:
                slots.append([])
            # Buffers of one type are likely to be of one size.
            min(
                free or slots[-1:], key=lambda slot: all(a.result.type != alloc.result.type for a in slot)
            ).append(alloc)
        return slots

    def find_sizes(self) -> set[SSAValue]:
        """The values that are known before any memory is read."""
        sizes: set[SSAValue] = {argument for argument in self.function.args if argument.type != f64}
        for op in walk(self.function):
            if sizes.issuperset(operands_of(op)) and not (op.regions or type(op) in simd.LOADS):
                sizes.update(op.results)
        return sizes

    def status_of(self, message: str) -> int:
        return self.signature.messages.index(message) + 1

    def describe(self) -> Signature:
        arguments, ops = self.function.args, list(walk(self.function))
        layouts = from_attribute(self.function.attributes.get("layouts")) or ()
        if not isinstance(layouts, tuple) or len(layouts) != len(arguments):
            raise IRError("the function's `layouts` attribute must name a layout for each argument")
        orders = [result.owner.option("order") for result in self.returned]  # type: ignore[union-attr]
        if any(order not in (CHANNELS_LAST, tuple(range(len(order)))) for order in orders):
            raise IRError("results must be contiguous or channels-last")
        messages = [op.option("message") for op in ops if isinstance(op, simd.RequireOp)]
        return Signature(
            names=tuple(argument.name_hint or f"argument {k}" for k, argument in enumerate(arguments)),
            inputs=tuple(
                None if a.type == f64 else _spec(a, layout) for a, layout in zip(arguments, layouts)
            ),
            outputs=tuple(
                _spec(result, "channels_last" if order == CHANNELS_LAST else "contiguous")
                for result, order in zip(self.returned, orders)
            ),
            options=tuple(map(json.loads, from_attribute(self.function.attributes.get("options")) or ())),
            messages=tuple(dict.fromkeys([self.TOO_LARGE, *messages])),
            nests=len(self.nests),
            parallel=any(isinstance(op, simd.ParallelOp) for op in ops),
        )


def _spec(buffer: SSAValue, layout: str) -> Spec:
    if not isinstance(buffer.type, MemRefType) or element_of(buffer) not in DTYPE_NAMES:
        raise IRError(f"arguments must be f64 or memrefs of numbers, got {buffer.type}")
    return Spec(shape_of(buffer), DTYPE_NAMES[element_of(buffer)], layout)


def _allocation_of(result: SSAValue) -> simd.AllocOp:
    while isinstance(result.owner, simd.ReshapeOp):
        result = result.owner.source
    if not isinstance(result.owner, simd.AllocOp):
        raise IRError("a result must be a simd.alloc, or a simd.reshape of one")
    return result.owner


def _users(buffer: SSAValue) -> Iterator[Operation]:
    for use in buffer.uses:
        yield use.operation
        if isinstance(use.operation, VIEWS):
            yield from _users(use.operation.results[0])
