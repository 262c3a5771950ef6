"""Sharing out what a GPU block does outside its threads' loops, since every thread runs that code."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import NoReturn

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, Region, SSAValue

from roicomp.ir.analysis import defined_in, upper_bound
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, emit
from roicomp.ir.dsl import Value, constant, maximum, product, unflatten, when, wrap
from roicomp.ir.effects import has_effects, read_in, roots_of, written_in
from roicomp.ir.rewriting import clone, replace, run_body
from roicomp.ir.roles import axis_of, kind_of
from roicomp.ir.tensors import index_block
from roicomp_dialects import simd
from roicomp_dialects.syntax import element_of, shape_of

COLLECTIVE = (simd.ThreadsOp, simd.CopyOp, simd.ClearOp)


@contextmanager
def threads(axis: str, count: Value) -> Iterator[Value]:
    body = index_block(["item"])
    with building(body):
        yield Value(body.args[0])
    emit(simd.ThreadsOp.make(count=count.ssa, axis=axis, body=Region(body)))


def share_grid(axis: str, sizes: Sequence[Value], body: Callable[[Sequence[Value]], None]) -> None:
    """Threads take turns at `body(indices)` for all indices below `sizes`."""
    # Dividing by a constant is far cheaper, so threads walk a whole tile and skip what a border cuts off.
    bounds = [upper_bound(size.ssa) for size in sizes]
    spans = [maximum(size, 0) if bound is None else constant(bound) for size, bound in zip(sizes, bounds)]
    with threads(axis, product(spans)) as item:
        at = unflatten(item, spans)
        cut = [k < size for k, size, bound in zip(at, sizes, bounds) if bound != size.known]
        with when(reduce(Value.__and__, cut)) if cut else nullcontext():
            body(at)


def cooperate(grid: simd.ParallelOp, refuse: Callable[[str], NoReturn]) -> None:
    """Share a block's copies and parallel loops among its threads, leave the rest to one, add barriers."""
    for op in list(_steps(grid)):
        if isinstance(op, simd.AllocOp):
            _spread_banks(op)
    for op in list(_steps(grid)):
        with building(op):
            if isinstance(op, simd.CopyOp):
                _copy(Buffer(op.source), Buffer(op.to), grid)
            elif isinstance(op, simd.ClearOp):
                _copy(None, Buffer(op.buffer), grid)
            elif isinstance(op, simd.ThreadsOp | simd.AllocOp) or not has_effects(op):
                continue
            elif isinstance(op, scf.ForOp) and kind_of(op) == "parallel" and not op.results:
                with threads(axis_of(op), Value(op.ub)) as item:
                    run_body(op, item, ())
            elif any(result.uses for result in op.results):
                refuse("a block builds a plan outside its threads' loops. Use stage-plan, not place-plan")
            else:
                with threads("one", constant(1)):
                    clone([op], {})
        replace(op)
    _add_barriers(grid.body.block, set())


def shared_bytes(grid: simd.ParallelOp) -> float:
    return sum(
        math.prod(math.inf if size is None else size for size in shape_of(op.result))
        * getattr(element_of(op.result), "size", 8)
        for op in _steps(grid)
        if isinstance(op, simd.AllocOp)
    )


def _holds_steps(op: Operation) -> bool:
    return not isinstance(op, COLLECTIVE) and any(isinstance(inner, COLLECTIVE) for inner in op.walk())


def _blocks(op: Operation) -> list[Block]:
    return [block for region in op.regions for block in region.blocks]


def _steps(scope: Operation) -> Iterator[Operation]:
    """The ops that all threads reach together."""
    for op in (op for block in _blocks(scope) for op in block.ops):
        yield from _steps(op) if _holds_steps(op) else [op]


def _spread_banks(alloc: simd.AllocOp) -> None:
    """Pad a tile's rows to an odd length, so that neither of its axes causes bank conflicts."""
    tile, order = Buffer(alloc.result), alloc.option("order")
    users = [use.operation for use in alloc.result.uses]
    if None in tile.shape or sum(size != 1 for size in tile.shape) < 2:
        return
    views = [op for op in users if isinstance(op, simd.ViewOp)]
    onward = [use.operation for view in views for use in view.result.uses]
    only_copied = all(isinstance(op, COLLECTIVE) for op in onward)
    if not only_copied or any(isinstance(op, simd.ReshapeOp) for op in users):
        return
    with building(alloc):
        sizes = [(size or 0) | (axis == order[-1]) for axis, size in enumerate(tile.shape)]
        padded = Buffer.allocate(alloc.result.name_hint, tile.element, sizes, order)
    for view in views:
        offsets, lengths = wrap(view.offsets), wrap(view.sizes)
        with building(view):
            moved = padded.view(offsets, lengths, view.option("steps"))
        replace(view, [Value(moved.ssa)])
    replace(alloc, [Value(padded.ssa)])


def _copy(source: Buffer | None, target: Buffer, grid: Operation) -> None:
    """Neighbouring threads take neighbours in global memory. With no source, they write zeros."""
    outside = target
    if source and not any(defined_in(root, grid) for root in roots_of(source.ssa)):
        outside = source
    sizes, strides = outside.sizes(), outside.strides
    order = sorted(range(len(sizes)), key=lambda axis: strides[axis] == 1)

    def move(positions: Sequence[Value]) -> None:
        at = [position for _, position in sorted(zip(order, positions))]
        target[at] = source[at] if source else constant(0, target.element)

    share_grid("copy" if source else "clear", [sizes[axis] for axis in order], move)


def _add_barriers(block: Block, reused: set[SSAValue]) -> None:
    """Put one between any two steps that conflict over a buffer, and after the last use of a `reused` one."""
    read: set[SSAValue] = set()
    written: set[SSAValue] = set()
    for op in list(block.ops):
        reads, writes = read_in(op), written_in(op)
        if writes & (read | written) or reads & written:
            block.insert_op_before(simd.BarrierOp.make(), op)
            read, written = set(), set()
        if _holds_steps(op):
            for inner in _blocks(op):
                _add_barriers(inner, writes)
            read |= reads - writes
        else:
            read, written = read | reads, written | writes
    if reused & (read | written):
        end = block.last_op
        with building(end if end and end.name == "scf.yield" else block):
            emit(simd.BarrierOp.make())
