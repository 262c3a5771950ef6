"""Copying and rebuilding code that already exists."""

from collections.abc import Callable, Iterable, Sequence

from xdsl.dialects import arith, memref, scf
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from roicomp.ir.analysis import Access, index_of, inputs_of, loops_in, slice_of, values_behind
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import building, emit, inside, known_int
from roicomp.ir.dsl import Value, ceil_div, constant, fori_loop, minimum, splat, unwrap, wrap
from roicomp.ir.reductions import sums_of
from roicomp.ir.roles import axis_of, kind_of, set_axis
from roicomp_dialects import simd
from roicomp_dialects.syntax import operands_of, terminator

ValueMap = dict[SSAValue, SSAValue]
"""What stands for each old value in a copy."""


def clone(ops: Iterable[Operation], mapping: ValueMap) -> None:
    """Emit copies of the ops, replacing values by `mapping` and extending it. Ops in it are skipped."""
    for op in ops:
        results = tuple(op.results)  # xDSL's own sequence is slow to index
        if results and results[0] in mapping:
            continue
        copy = op.create(
            operands=[mapping.get(operand, operand) for operand in operands_of(op)],
            result_types=[result.type for result in results],
            properties=op.properties,
            attributes=op.attributes,
            regions=[_clone_region(region, mapping) for region in op.regions],
            location=op.location,
        )
        copy_names(results, copy.results)
        mapping.update(zip(results, emit(copy)))


def copy_names(old: Iterable[SSAValue], new: Iterable[SSAValue]) -> None:
    """Give each new value that has no name that of its old one."""
    for source, target in zip(old, new):
        if source.name_hint and not target.name_hint:
            target.name_hint = source.name_hint


def _clone_region(region: Region, mapping: ValueMap) -> Region:
    copy = Region()
    for block in region.blocks:
        body = Block(arg_types=block.arg_types)
        copy_names(block.args, body.args)
        mapping.update(zip(block.args, body.args))
        with inside(body):
            clone(block.ops, mapping)
        copy.add_block(body)
    return copy


def recompute(values: Iterable[SSAValue], scope: Operation, mapping: ValueMap) -> list[Value]:
    """Emit the computation of values from inside `scope` again, with substitutions."""
    wanted = list(values)
    clone(slice_of(wanted, scope, mapping), mapping)
    return [Value(mapping.get(value, value)) for value in wanted]


def run_body(
    loop: scf.ForOp, position: Value, carried: Sequence[Value], mapping: ValueMap | None = None
) -> list[Value]:
    """Emit one iteration of a loop, and give the values that it carries on."""
    local = dict(mapping or {})
    local.update(zip(loop.body.block.args, unwrap([position, *carried])))
    copy_names(loop.body.block.args, map(local.__getitem__, loop.body.block.args))
    end = terminator(loop.body)
    clone((op for op in loop.body.ops if op is not end), local)
    return [Value(local.get(value, value)) for value in end.operands]


def initial_values(loop: scf.ForOp) -> list[Value]:
    return wrap(loop.iter_args)


def replace(op: Operation, values: Sequence[Value] = ()) -> None:
    """Erase an op, and give its users the values. With no values, it must have no users."""
    Rewriter.replace_op(op, [], unwrap(values) or [None] * len(op.results))


def copy_under(condition: Value, op: Operation, prefix: str = "") -> Operation:
    """Loop versioning:  op  ->  if condition: a copy of op;  else: op. Gives the copy.

    The copy's axes gain the `prefix`, so that later passes can tell the two versions apart.
    """
    mapping: ValueMap = {}
    then, otherwise = Block(), Block()
    with building(op):  # `branch` would fold a known condition, but a schedule may name either version
        with inside(then):
            clone([op], mapping)
            emit(scf.YieldOp(*(mapping[result] for result in op.results)))
        results = emit(scf.IfOp(condition.ssa, op.result_types, Region(then), Region(otherwise)))
    for old, new in zip(op.results, results):
        old.replace_all_uses_with(new)
    op.detach()
    otherwise.add_ops([op, scf.YieldOp(*op.results)])
    copied = then.first_op
    assert copied is not None
    if prefix:
        prefix_axes(copied, prefix)
    return copied


def prefix_axes(scope: Operation, prefix: str) -> None:
    for loop in loops_in(scope):
        set_axis(loop, prefix + axis_of(loop))


def versions_of(
    op: Operation, values: Sequence[SSAValue], nest: Operation
) -> Callable[[ValueMap], list[Value]]:
    """A function that emits a copy of the op with constants for these values, and gives its results.

    What the values decide ahead of the op is decided again in the copy.
    """
    ahead = [each for each in slice_of(inputs_of(op), nest) if not op.is_ancestor(each)]
    deciding = [each for each in ahead if not values_behind(each.operands, nest).isdisjoint(values)]

    def version(constants: ValueMap) -> list[Value]:
        clone([*deciding, op] if constants else [op], constants)
        return [Value(constants[result]) for result in op.results]

    return version


def divisors_of(position: SSAValue) -> dict[SSAValue, int]:
    """Each quotient of an index by a constant, such as a channel's group, with that constant."""
    users = (use.operation for use in position.uses if use.index == 0)
    return {op.result: n for op in users if isinstance(op, arith.DivSIOp) and (n := known_int(op.rhs))}


def quotients(position: SSAValue, tile: Value, size: int) -> ValueMap:
    """The quotients of an index that stay the same in a tile of this size, computed from the tile's index."""
    return {old: (tile // (n // size)).ssa for old, n in divisors_of(position).items() if n % size == 0}


def split(loop: scf.ForOp, size: int, outer: str, inner: str) -> None:
    """Run a loop in tiles. A sum starts afresh in each: a serial float32 sum is 1% off at 2^20 terms."""
    count, kind, sums = Value(loop.ub), kind_of(loop), sums_of(loop)

    def run_tile(tile: Value, *carried: Value) -> list[Value]:
        start = tile * size
        if count.known is not None and (count.known <= size or count.known % size == 0):
            length = constant(min(count.known, size))
        else:
            length = minimum(count - start, size)
        initial = [
            splat(constant(0, value.type), simd.lanes_of(value.ssa)) if is_sum else value
            for value, is_sum in zip(carried, sums)
        ]
        known = quotients(index_of(loop), tile, size)
        parts = fori_loop(inner, kind, length, initial, lambda k, *v: run_body(loop, start + k, v, known))
        return [total + part if is_sum else part for total, part, is_sum in zip(carried, parts, sums)]

    with building(loop):
        replace(loop, fori_loop(outer, kind, ceil_div(count, size), initial_values(loop), run_tile))


def redirect(access: Access, buffer: Buffer, at: Sequence[Value]) -> None:
    """Make a load or store touch another place."""
    if isinstance(access, memref.LoadOp):
        replace(access, [buffer[at].to(access.res.type)])
    else:
        buffer[at] = Value(access.value)
        replace(access)
