"""Questions that passes ask of loops, indices and the flow of values."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from xdsl.dialects import arith, func, memref, scf
from xdsl.ir import Block, Operation, OpResult, SSAValue

from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import known_int
from roicomp.ir.dsl import Value, constant, maximum
from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import enclosing, operands_of, shape_of, walk

Access = memref.LoadOp | memref.StoreOp


def nests_of(function: func.FuncOp) -> list[simd.NestOp]:
    return [op for op in function.body.block.ops if isinstance(op, simd.NestOp)]


def function_around(op: Operation) -> func.FuncOp:
    return enclosing(op, func.FuncOp)


def loops_in(scope: Operation) -> list[scf.ForOp]:
    return [op for op in walk(scope) if type(op) is scf.ForOp]


def loops_around(op: Operation) -> list[scf.ForOp]:
    """Innermost first."""
    parent = op.parent_op()
    if parent is None:
        return []
    return ([parent] if isinstance(parent, scf.ForOp) else []) + loops_around(parent)


def index_of(loop: scf.ForOp) -> SSAValue:
    return loop.body.block.args[0]


def loop_indexed_by(value: SSAValue) -> scf.ForOp | None:
    loop = value.owner.parent_op() if isinstance(value.owner, Block) else None
    return loop if isinstance(loop, scf.ForOp) and index_of(loop) is value else None


def accesses_in(scope: Operation) -> list[Access]:
    return [op for op in walk(scope) if type(op) is memref.LoadOp or type(op) is memref.StoreOp]


def is_image(buffer: SSAValue) -> bool:
    return isinstance(buffer.owner, simd.ImageOp)


def map_accesses(scope: Operation) -> list[Access]:
    """The scalar loads from feature maps, and stores to their gradients."""
    return [access for access in accesses_in(scope) if is_image(access.memref)]


def map_stores(scope: Operation) -> list[memref.StoreOp]:
    return [access for access in map_accesses(scope) if isinstance(access, memref.StoreOp)]


def lane_distance(access: simd.AccessOp) -> int | None:
    """The elements in memory from one lane to the next, if they run along one axis whose stride is known."""
    moving = [pair for pair in zip(Buffer(access.buffer).strides, access.option("steps")) if pair[1]]
    if len(moving) != 1 or moving[0][0] is None or any(map(simd.lanes_of, access.at)):
        return None
    return moving[0][0] * moving[0][1]


def is_scratch(buffer: SSAValue) -> bool:
    """Whether a buffer is private to a thread."""
    return isinstance(buffer.owner, simd.AllocOp) and not isinstance(buffer.owner.parent_op(), func.FuncOp)


def defined_in(value: SSAValue, scope: Operation) -> bool:
    return scope.is_ancestor(value.owner)


def ops_of(block: Block) -> list[Operation]:
    ops, op = [], block.first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops


def inputs_of(op: Operation) -> Sequence[SSAValue]:
    """The operands of an op and of the ops in its regions."""
    return (
        [operand for inner in walk(op) for operand in operands_of(inner)] if op.regions else operands_of(op)
    )


def sources_of(values: Iterable[SSAValue], scope: Operation, stop: Iterable[SSAValue] = ()) -> set[Operation]:
    """The ops inside `scope` that compute the values, looking no further back than `stop`."""
    needed: set[Operation] = set()
    seen, pending, is_inside = set(stop), list(values), cache(scope.is_ancestor)
    while pending:
        value = pending.pop()
        if type(value) is OpResult and value not in seen and (op := value.op).parent and is_inside(op.parent):
            seen.add(value)
            needed.add(op)
            own = {result for inner in walk(op)[1:] for result in inner.results} if op.regions else ()
            pending += [operand for operand in inputs_of(op) if operand not in own]
    return needed


def slice_of(values: Iterable[SSAValue], scope: Operation, stop: Iterable[SSAValue] = ()) -> list[Operation]:
    """`sources_of` in order, which costs a walk through all of `scope`."""
    needed = sources_of(values, scope, stop)
    return [op for op in walk(scope) if op in needed] if len(needed) > 1 else list(needed)


def values_behind(values: Iterable[SSAValue], scope: Operation) -> set[SSAValue]:
    """The values, and all that the ops which compute them inside `scope` read."""
    found = set(values)
    return found.union(*map(inputs_of, sources_of(found, scope)))


def depends_on(values: Iterable[SSAValue], source: SSAValue, scope: Operation) -> bool:
    return source in values_behind(values, scope)


def is_invariant(values: Iterable[SSAValue], loop: scf.ForOp) -> bool:
    """Whether they depend on no index or running value of the loop, or of a loop inside it."""
    varying = {value for inner in loops_in(loop) for value in inner.body.block.args}
    return varying.isdisjoint(values_behind(values, loop))


def upper_bound(value: SSAValue) -> int | None:
    """A constant that an index never exceeds."""
    if isinstance(value.owner, simd.CasesOp):
        return upper_bound(value.owner.value)
    if isinstance(value.owner, arith.MinSIOp):
        return min((b for b in map(upper_bound, value.owner.operands) if b is not None), default=None)
    return known_int(value)


def count_images(image: simd.ImageOp) -> Value:
    """The number of images, over all levels of a pyramid."""
    return Buffer(image.batches[0]).size(0) * len(image.batches)


def largest_size(buffer: Buffer, axis: int) -> Value:
    """A bound on an axis's size that holds for the whole call. For an image, it covers every level."""
    if isinstance(image := buffer.ssa.owner, simd.ImageOp):
        return reduce(maximum, (Buffer(batch).size(axis + 1) for batch in image.batches))
    return buffer.size(axis)


@dataclass(frozen=True)
class Linear:
    """An index as offset + sum of coefficient*term."""

    terms: dict[SSAValue, int]
    offset: int = 0

    @classmethod
    def of(cls, value: SSAValue) -> "Linear":
        op = value.owner
        if (known := known_int(value)) is not None:
            return cls({}, known)
        if isinstance(op, arith.AddiOp | arith.SubiOp):
            return cls.of(op.lhs).plus(cls.of(op.rhs), 1 if isinstance(op, arith.AddiOp) else -1)
        if isinstance(op, arith.MuliOp):
            for factor, other in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
                if (known := known_int(factor)) is not None:
                    return cls({}).plus(cls.of(other), known)
        return cls({value: 1})

    def plus(self, other: "Linear", factor: int) -> "Linear":
        terms = Counter(self.terms)
        terms.update({term: coefficient * factor for term, coefficient in other.terms.items()})
        return Linear({term: c for term, c in terms.items() if c}, self.offset + other.offset * factor)

    def emit(self) -> Value:
        total = constant(self.offset)
        for term, coefficient in self.terms.items():
            total = total + Value(term) * coefficient
        return total


class EqualSizes:
    """The sizes that a function's checks require to be equal, as a union-find."""

    def __init__(self, function: func.FuncOp):
        self.parents: dict[object, object] = {}
        for op in function.body.ops:
            test = op.condition.owner if isinstance(op, simd.RequireOp) else None
            if isinstance(test, simd.CompareOp) and test.option("predicate") == "eq":
                self.join(*test.operands)

    def join(self, a: SSAValue, b: SSAValue) -> None:
        if self._root(a) != self._root(b):
            self.parents[self._root(a)] = self._root(b)

    def along(self, array: SSAValue, axis: int, size: SSAValue) -> bool:
        """Whether an axis of a tensor or a buffer has this size."""
        own: object = shape_of(array)[axis]
        if own is None and isinstance(
            array.owner, taps.MapOp | taps.ReshapeOp | simd.AllocOp | simd.ReshapeOp
        ):
            own = array.owner.sizes[axis]
        return self._root((array, axis) if own is None else own) == self._root(size)

    def _root(self, key: object) -> object:
        if isinstance(key, SSAValue):
            if isinstance(dim := key.owner, taps.DimOp):
                key = dim.tensor, dim.option("axis")
            elif isinstance(dim, memref.DimOp):
                key = dim.source, known_int(dim.index)
            elif (known := known_int(key)) is not None:
                key = known
        while key in self.parents:
            key = self.parents[key]
        return key
