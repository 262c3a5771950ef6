from dataclasses import dataclass

from xdsl.dialects import arith, func, scf
from xdsl.ir import Block, Operation, SSAValue

from roicomp.ir.analysis import Linear, defined_in, depends_on, index_of, loop_indexed_by, loops_around
from roicomp.ir.builder import INDEX, building, known_int
from roicomp.ir.effects import has_effects
from roicomp.ir.rewriting import recompute, replace
from roicomp.ir.roles import axes_of, declared, role_of, set_axis
from roicomp.ir.simplify import simplify
from roicomp.passes.base import TapsPass
from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import enclosing, terminator, to_attribute, walk

MAX_FUSED_OPS = 512
"""A reader this large takes in no more arithmetic, so that compile time grows no faster than the graph."""
LARGEST_CONSTANT = 32
"""Ops. A larger map is stored, even if all of its elements are the same."""


@dataclass(frozen=True)
class Fuse(TapsPass):
    """Compute a map's elements where they are read, so that it needs no buffer.

    y = map { gather };  z = map { relu(y[..]) }  ->  z = map { relu(gather) }

    A map that only moves data always fuses. Any other fuses if that computes each element at most once.
    """

    name = "roi-fuse"

    def rewrite(self, function: func.FuncOp) -> None:
        # Last first: a map's readers are then in their final form, and reads that coincide have merged.
        for producer in reversed([op for op in function.body.ops if isinstance(op, taps.MapOp)]):
            users = [use.operation for result in producer.results for use in result.uses]
            reads = [user for user in users if isinstance(user, taps.ReadOp)]
            if not reads or has_effects(producer):
                continue
            consumers = dict.fromkeys(map(_consumer, reads))
            chooses = all(map(_only_chooses, (producer, *consumers)))
            if _moves_data(producer) or chooses or (reads == users and _computed_once(producer, reads)):
                recompute_at(producer, reads)
                for consumer in consumers:
                    simplify(consumer)
                if reads == users:
                    function.body.block.erase_op(producer)


def _consumer(op: Operation) -> Operation:
    return enclosing(op, taps.DomainOp | taps.PlanOp | taps.FillOp)


def gathers(op: Operation) -> bool:
    return any(isinstance(inner, taps.ApplyOp) for inner in op.walk())


def _moves_data(producer: taps.MapOp) -> bool:
    """Whether a map only reads and casts, or is a constant."""
    inside, moves = walk(producer), taps.ReadOp | taps.YieldOp | simd.CastOp | arith.ConstantOp
    varies = any(index.uses for index in producer.body.block.args)
    if not varies and len(inside) < LARGEST_CONSTANT and not any(type(op) is taps.ReadOp for op in inside):
        return True
    return all(isinstance(op, moves) or tuple(op.result_types) == (INDEX,) for op in producer.body.ops)


def _only_chooses(op: Operation) -> bool:
    """Whether it is a small map that takes each element from one of several places, as a pad does."""
    moves = (taps.ReadOp, taps.YieldOp, scf.IfOp, scf.YieldOp, simd.CompareOp)
    ops = walk(op)[1:]
    chooses = all(isinstance(each, moves) or tuple(each.result_types) == (INDEX,) for each in ops)
    return isinstance(op, taps.MapOp) and chooses and sum(isinstance(each, scf.IfOp) for each in ops) <= 2


def _computed_once(producer: taps.MapOp, reads: list[taps.ReadOp]) -> bool:
    read, consumer = reads[0], _consumer(reads[0])
    if isinstance(consumer, taps.PlanOp) or role_of(consumer) == "serial":
        return False
    if len(walk(consumer)) > MAX_FUSED_OPS:
        return False
    if any(other.parent is not read.parent or other.at != read.at for other in reads):
        return False
    indices = [(index_of(loop), loop.ub) for loop in loops_around(read)]
    if isinstance(consumer, taps.DomainOp):
        indices += zip(consumer.body.block.args, consumer.sizes)
    if not all(known_int(size) == 1 or depends_on(read.at, position, consumer) for position, size in indices):
        return False
    if gathers(producer):
        return _keeps_bin_axes(producer, read, consumer)
    # A reduction has its own best axis to vectorise along, which the reader's need not be.
    return not any(isinstance(op, scf.ForOp) for op in producer.walk())


def _keeps_bin_axes(producer: taps.MapOp, read: taps.ReadOp, consumer: Operation) -> bool:
    """Whether each of a gather's axes would become one loop, since schedules steer it by those.

    The boxes and channels must become axes of the consumer. A bin's axes may also become its reductions.
    """
    branching = any(isinstance(op, scf.IfOp) and op.is_ancestor(read) for op in consumer.walk())
    if branching or not isinstance(consumer, taps.MapOp) or gathers(consumer):
        return False
    # Channel groups, and the windows of separable plans, are scheduled by the very values of their indices.
    applied = [op for op in producer.walk() if isinstance(op, taps.ApplyOp)]
    may_shift = all(
        (op.parent_op() is producer or len(op.plans) == 1) and op.option("channels") != "group"
        for op in applied
    )
    return all(
        position in consumer.body.block.args
        or (may_shift and axis.role != "box" and _index_in(position, consumer) in consumer.body.block.args)
        or (axis.role not in ("box", "channel") and isinstance(position.owner, Block))
        or (axis.role != "box" and known_int(position) is not None)
        for axis, position in zip(axes_of(producer), read.at)
    )


def _index_in(position: SSAValue, consumer: taps.DomainOp) -> SSAValue:
    """The index that a position follows through slices and flips, or else that position."""
    moving = [term for term in Linear.of(position).terms if defined_in(term, consumer)]
    return moving[0] if len(moving) == 1 and moving[0] in consumer.body.block.args else position


def recompute_at(producer: taps.MapOp, reads: list[taps.ReadOp]) -> None:
    """Replace reads by the map's body. If that computes anything, they are of one place and share a copy."""
    if gathers(producer):
        _adopt_axes(producer, reads[0])
    yielded: dict[SSAValue, SSAValue] = dict(zip(producer.results, terminator(producer.body).operands))
    shared = not (_moves_data(producer) or _only_chooses(producer))
    mapping: dict[SSAValue, SSAValue] = {}
    for read in [op for op in reads[0].parent.ops if op in reads] if shared else reads:  # type: ignore[union-attr]
        if not (shared and mapping):
            mapping = dict(zip(producer.body.block.args, read.at))
        with building(read):
            replace(read, recompute([yielded[read.tensor]], producer, mapping))


def _adopt_axes(producer: taps.MapOp, read: taps.ReadOp) -> None:
    """The reader becomes the gather's nest, so it takes that one's label and axes."""
    consumer = _consumer(read)
    assert isinstance(consumer, taps.MapOp)
    adopted = {_index_in(position, consumer): axis for position, axis in zip(read.at, axes_of(producer))}
    axes = [
        adopted.get(position, axis) for position, axis in zip(consumer.body.block.args, axes_of(consumer))
    ]
    consumer.attributes.pop("role", None)
    consumer.attributes.update({name: to_attribute(value) for name, value in declared(axes).items() if value})
    consumer.attributes["label"], consumer.location = producer.attributes["label"], producer.location
    for position, axis in adopted.items():
        if isinstance(position.owner, Block):
            position.name_hint = str(axis)
        if loop := loop_indexed_by(position):
            set_axis(loop, axis)
