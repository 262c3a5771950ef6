"""Scalar formulas that emit IR, so that geometry and loop bodies read as arithmetic.

Python numbers take the type of the value they meet. Nothing is fused or reordered unless `muladd` says so.
`//` and `%` truncate, as in C.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from typing import Any, NoReturn

from xdsl.dialects import arith, math, scf, vector
from xdsl.dialects.builtin import StringAttr, VectorType, f32, f64, i1, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from roicomp.errors import TraceError
from roicomp.ir.builder import INDEX, emit, inside, known_int, literal
from roicomp.ir.roles import set_axis
from roicomp_dialects import simd
from roicomp_dialects.elements import FLOATS, is_unsigned
from roicomp_dialects.syntax import element_of


@cache
def vector_of(element: Attribute, lanes: int) -> VectorType[Any]:
    return VectorType(element, [lanes])


def _binary(symbol: str, on_ints: Any, on_floats: Any = None, flip: bool = False) -> Callable[..., Any]:
    def method(self: "Value", other: Any) -> Any:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        if (op := on_floats if self.is_float else on_ints) is None:
            raise TraceError(f"{symbol} does not apply to {self.type}; convert the value with .to(type)")
        a, b = _unify(other, self) if flip else _unify(self, other)
        return _lanewise(op, a, b)

    return method


def _comparison(predicate: str) -> Callable[..., Any]:
    def method(self: "Value", other: Any) -> Any:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        a, b = _unify(self, other)
        return result_of(simd.CompareOp.make([a.holding(i1)], inputs=[a.ssa, b.ssa], predicate=predicate))

    return method


class Value:
    """A number, a condition or a vector of them, in the IR being built."""

    def __init__(self, ssa: SSAValue[Any]):
        self.ssa = ssa

    @property
    def type(self) -> Any:
        return element_of(self.ssa)

    @property
    def is_float(self) -> bool:
        return self.type in FLOATS

    @property
    def known(self) -> int | None:
        """The value of an integer constant."""
        return known_int(self.ssa)

    def holding(self, element: Attribute) -> Attribute:
        lanes = simd.lanes_of(self.ssa)
        return element if lanes is None else vector_of(element, lanes)

    def to(self, element: Attribute) -> "Value":
        if element == self.type:
            return self
        if self.known is not None and element in (f32, f64, INDEX):
            return constant(self.known, element)
        return result_of(simd.CastOp.make([self.holding(element)], input=self.ssa))

    def floor(self) -> "Value":
        return result_of(math.FloorOp(self.ssa))

    def where(self, a: Any, b: Any) -> "Value":
        a, b = _unify(a, b)
        return result_of(simd.SelectOp.make([a.ssa.type], inputs=[self.ssa, a.ssa, b.ssa]))

    __add__ = _binary("+", arith.AddiOp, arith.AddfOp)
    __radd__ = _binary("+", arith.AddiOp, arith.AddfOp, flip=True)
    __sub__ = _binary("-", arith.SubiOp, arith.SubfOp)
    __rsub__ = _binary("-", arith.SubiOp, arith.SubfOp, flip=True)
    __mul__ = _binary("*", arith.MuliOp, arith.MulfOp)
    __rmul__ = _binary("*", arith.MuliOp, arith.MulfOp, flip=True)
    __truediv__ = _binary("/", None, arith.DivfOp)
    __rtruediv__ = _binary("/", None, arith.DivfOp, flip=True)
    __floordiv__ = _binary("//", arith.DivSIOp)
    __lshift__ = _binary("<<", arith.ShLIOp)
    __rshift__ = _binary(">>", arith.ShRSIOp)
    __and__ = _binary("&", arith.AndIOp)
    __or__ = _binary("|", arith.OrIOp)
    __xor__ = _binary("^", arith.XOrIOp)
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")
    equals = _comparison("eq")
    differs = _comparison("ne")

    def __mod__(self, other: Any) -> "Value":
        return self - self // other * other

    def __neg__(self) -> "Value":
        return result_of(arith.NegfOp(self.ssa)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ (True if self.type == i1 else -1)

    def __abs__(self) -> "Value":
        return result_of(math.AbsFOp(self.ssa)) if self.is_float else maximum(self, -self)

    def __bool__(self) -> NoReturn:
        raise TraceError("this value exists only at run time, so Python cannot branch on it; use where()")

    def __eq__(self, other: object) -> bool:
        """Python's own answer, by identity, would silently take one side of a branch."""
        if isinstance(other, type(self) | Value | int | float):
            raise TraceError("== and != cannot compare run-time values; use .equals() or .differs()")
        return NotImplemented

    __hash__ = object.__hash__


def result_of(op: Operation) -> Value:
    return Value(emit(op)[0])


def constant(number: float, type: Attribute = INDEX) -> Value:
    if is_unsigned(type) and type != i1:  # arith's constants are signless
        return constant(number, i64).to(type)
    return Value(literal(number, type))


def index(value: Value | int) -> Value:
    return value if isinstance(value, Value) else constant(value)


def wrap(values: Iterable[SSAValue]) -> list[Value]:
    return list(map(Value, values))


def unwrap(values: Sequence[Value | int]) -> list[SSAValue]:
    return [index(value).ssa for value in values]


def splat(value: Value, lanes: int | None) -> Value:
    if lanes is None or simd.lanes_of(value.ssa):
        return value
    return result_of(
        vector.BroadcastOp.create(operands=[value.ssa], result_types=[vector_of(value.type, lanes)])
    )


def iota(lanes: int) -> Value:
    return result_of(simd.IotaOp.make([VectorType(INDEX, [lanes])]))


def _unify(*operands: Any) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    type = values[0].type if values else INDEX
    truncates = type not in FLOATS and any(isinstance(operand, float) for operand in operands)
    if truncates or any(value.type != type for value in values):
        kinds = [str(o.type) if isinstance(o, Value) else repr(o) for o in operands]
        raise TraceError(f"cannot combine {' and '.join(kinds)}; convert one with .to(type)")
    lanes = max((simd.lanes_of(value.ssa) or 0 for value in values), default=0) or None
    return [splat(o if isinstance(o, Value) else constant(o, type), lanes) for o in operands]


def where(condition: Value, a: Any, b: Any) -> Any:
    for branch in (a, b):
        if not isinstance(branch, Value | int | float):
            return branch.select(condition, a, b)
    return condition.where(a, b)


def choose(position: Value, options: Sequence[Value]) -> Value:
    chosen = options[0]
    for k, option in enumerate(options[1:], 1):
        chosen = where(position.equals(k), option, chosen)
    return chosen


def _is_integer(*operands: Any) -> bool:
    return all(isinstance(o, int) or (isinstance(o, Value) and not o.is_float) for o in operands)


def _lanewise(kind: type[Operation], a: Value, b: Value) -> Value:
    """`create` is twice as quick as xDSL's constructors, which check what they are given."""
    return result_of(kind.create(operands=[a.ssa, b.ssa], result_types=[a.ssa.type]))


def minimum(a: Any, b: Any) -> Any:
    """A NaN in `a` stays."""
    return _lanewise(arith.MinSIOp, *_unify(a, b)) if _is_integer(a, b) else where(a > b, b, a)


def maximum(a: Any, b: Any) -> Any:
    """A NaN in `a` stays."""
    return _lanewise(arith.MaxSIOp, *_unify(a, b)) if _is_integer(a, b) else where(a < b, b, a)


def maximum_or_nan(a: Value, b: Value) -> Value:
    return result_of(arith.MaximumfOp(a.ssa, b.ssa))


def clamp(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


def ceil(value: Any) -> Any:
    return -(-value).floor()


def ceil_div(a: Value, b: Value | int) -> Value:
    return (a + (b - 1)) // b


def is_nan(value: Value) -> Value:
    return value.differs(value)


def beats(value: Value, best: Value) -> Value:
    """Whether a value replaces the best so far. The first maximum wins, and so does the first NaN."""
    return ~(value <= best) & ~is_nan(best)


def sqrt(value: Value) -> Value:
    return result_of(math.SqrtOp(value.ssa))


def muladd(a: Any, b: Any, c: Any) -> Value:
    operands = unwrap(_unify(a, b, c))
    return result_of(simd.MulAddOp.make([operands[0].type], inputs=operands))


def bitcast(value: Value, element: Attribute) -> Value:
    return result_of(arith.BitcastOp(value.ssa, value.holding(element)))


def product(sizes: Sequence[Value]) -> Value:
    return reduce(Value.__mul__, sizes, constant(1))


def flatten(indices: Sequence[Value], sizes: Sequence[Value]) -> Value:
    position = constant(0)
    for index, size in zip(indices, sizes):
        position = position * size + index
    return position


def unflatten(position: Value, sizes: Sequence[Value]) -> list[Value]:
    indices = []
    for size in reversed(sizes[1:]):
        indices.append(position % size)
        position = position // size
    return [position, *reversed(indices)][: len(sizes)]


def arithmetic_type(storage: Attribute) -> Attribute:
    """The float type that sums and geometry use for a storage type."""
    return f64 if storage == f64 else f32


def require(condition: Value, message: str, *values: Value) -> None:
    if not condition.known:
        emit(simd.RequireOp.make(condition=condition.ssa, values=unwrap(values), message=message))


Step = Callable[..., Sequence[Value]]
"""The body of a loop that carries values."""


def fori_loop(axis: str, kind: str, count: Value | int, initial: Sequence[Value], step: Step) -> list[Value]:
    """A loop that carries values: `step(index, *carried)` gives the next ones."""
    body = _loop_body(axis, initial)
    with inside(body):
        emit(scf.YieldOp(*unwrap(step(*map(Value, body.args)))))
    return _emit_loop(axis, kind, count, initial, body)


@contextmanager
def loop(axis: str, kind: str, count: Value | int) -> Iterator[Value]:
    body = _loop_body(axis, ())
    with inside(body):
        yield Value(body.args[0])
        emit(scf.YieldOp())
    _emit_loop(axis, kind, count, (), body)


@contextmanager
def nested_loops(axes: Iterable[str], kind: str, counts: Iterable[Value | int]) -> Iterator[list[Value]]:
    """A `loop` for each count, outermost first. Gives their indices."""
    with ExitStack() as stack:
        yield [stack.enter_context(loop(axis, kind, count)) for axis, count in zip(axes, counts)]


def nested_fori(
    axes: Sequence[str], kind: str, counts: Sequence[Value], initial: Sequence[Value], step: Step, *at: Value
) -> list[Value]:
    """A `fori_loop` for each count, outermost first: `step(indices, *carried)`."""
    if len(at) == len(counts):
        return list(step(at, *initial))

    def inner(k: Value, *carried: Value) -> list[Value]:
        return nested_fori(axes, kind, counts, carried, step, *at, k)

    return fori_loop(axes[len(at)], kind, counts[len(at)], initial, inner)


def nested_sum(
    stem: str, counts: Sequence[Value], zero: Value, term: Callable[..., Value], *at: Value
) -> Value:
    """The sum of `term(*indices)`. Each loop, named `stem` and a number, starts afresh for accuracy."""
    if len(at) == len(counts):
        return term(*at)

    def add(k: Value, total: Value) -> list[Value]:
        return [total + nested_sum(stem, counts, zero, term, *at, k)]

    return fori_loop(f"{stem}{len(at)}", "reduce", counts[len(at)], [zero], add)[0]


def _loop_body(axis: str, initial: Sequence[Value]) -> Block:
    body = Block(arg_types=[INDEX, *(value.ssa.type for value in initial)])
    body.args[0].name_hint = str(axis) if SSAValue.is_valid_name(axis) else None
    return body


def _emit_loop(
    axis: str, kind: str, count: Value | int, initial: Sequence[Value], body: Block
) -> list[Value]:
    start, stop, step = unwrap([0, count, 1])
    op = scf.ForOp(start, stop, step, unwrap(initial), body)
    set_axis(op, axis)
    op.attributes["kind"] = StringAttr(kind)
    return wrap(emit(op))


def branch(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]] = tuple
) -> list[Value]:
    """Like `where`, but only the chosen side runs."""
    if condition.known is not None:
        return list((then if condition.known else otherwise)())
    regions = []
    for side in (then, otherwise):
        regions.append(Region(Block()))
        with inside(regions[-1].block):
            values = unwrap(side())
            emit(scf.YieldOp(*values))
    return list(
        map(Value, emit(scf.IfOp(condition.ssa, [value.type for value in values], regions[0], regions[1])))
    )


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """A `branch` with one side, which gives no values."""
    body = Block()
    with inside(body):
        yield
        emit(scf.YieldOp())
    emit(scf.IfOp(condition.ssa, [], Region(body), Region(Block([scf.YieldOp()]))))
