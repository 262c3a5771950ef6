"""The part of `coalesce` that stores a result's channels side by side."""

from collections.abc import Sequence

from xdsl.dialects.builtin import VectorType
from xdsl.ir import Operation, SSAValue

from roicomp.ir.analysis import lane_distance
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import known_int
from roicomp.ir.dsl import Value, result_of
from roicomp.ir.effects import read_in, roots_of
from roicomp_dialects import simd
from roicomp_dialects.syntax import walk


def interleaved_stores(nest: Operation) -> list[list[simd.StoreOp]]:
    """Sets of strided stores, in program order, that together fill a run: one for each index of an axis."""
    groups: dict[object, list[simd.StoreOp]] = {}
    read = read_in(nest)
    for op in walk(nest):
        if isinstance(op, simd.StoreOp) and read.isdisjoint(roots_of(op.buffer)) and _depth(op) > 1:
            axis = Buffer(op.buffer).strides.index(1)
            place = tuple(position for k, position in enumerate(op.at) if k != axis)
            groups.setdefault((op.parent, op.buffer, op.mask, op.option("steps"), place), []).append(op)
    return [ops for ops in groups.values() if sorted(map(_slot, ops)) == list(range(_depth(ops[0])))]


def _depth(store: simd.StoreOp) -> int:
    """The distance between its lanes, if that is fixed and the buffer has an axis along memory."""
    return (lane_distance(store) or 0) if Buffer(store.buffer).strides.count(1) == 1 else 0


def _slot(store: simd.StoreOp) -> int:
    known = known_int(store.at[Buffer(store.buffer).strides.index(1)])
    return -1 if known is None else known


def store_together(stores: Sequence[simd.StoreOp]) -> None:
    def interleave(parts: Sequence[SSAValue]) -> Value:
        type = VectorType(Value(parts[0]).type, [first.lanes * len(parts)])
        return result_of(simd.InterleaveOp.make([type], parts=parts))

    def repeated(mask: SSAValue) -> Value:
        """Interleaving conditions takes hundreds of instructions, so a comparison is made again instead."""
        if isinstance(test := mask.owner, simd.CompareOp) and test.option("predicate") == "lt":
            left, right = (interleave([side] * len(stores)) for side in test.operands)
            return left < right
        return interleave([mask] * len(stores))

    stores = sorted(stores, key=_slot)
    first, buffer = stores[0], Buffer(stores[0].buffer)
    mask = None if first.mask is None else repeated(first.mask)
    steps = [int(stride == 1) for stride in buffer.strides]
    buffer.store(list(map(Value, first.at)), steps, interleave([store.value for store in stores]), mask)
