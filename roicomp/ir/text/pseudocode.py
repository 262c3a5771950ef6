"""The `loops` stage as Python-like statements, with infix arithmetic. It is only for reading."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from xdsl.dialects import arith, func, memref, scf, vector
from xdsl.dialects.builtin import IndexType, ModuleOp, f32, i1
from xdsl.ir import Attribute, Block, Operation, SSAValue

from roicomp.ir.builder import known_int, known_number
from roicomp.ir.effects import has_effects
from roicomp.ir.program import function_of
from roicomp.ir.roles import kind_of
from roicomp.ir.text.names import SAME_VALUE, name_the_rest
from roicomp.ir.text.printing import nest_alone
from roicomp_dialects import simd
from roicomp_dialects.simd.values import PREDICATES
from roicomp_dialects.syntax import element_of, from_attribute, walk

CHOICE, COMPARISON, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(10)
"""Python's precedences, from the loosest."""

INFIX = {
    **dict.fromkeys(("addf", "addi"), ("+", SUM)),
    **dict.fromkeys(("subf", "subi"), ("-", SUM)),
    **dict.fromkeys(("mulf", "muli"), ("*", PRODUCT)),
    **dict.fromkeys(("divsi", "divui"), ("//", PRODUCT)),
    **dict.fromkeys(("shrsi", "shrui"), (">>", SHIFT)),
    "divf": ("/", PRODUCT),
    "shli": ("<<", SHIFT),
    "andi": ("&", AND),
    "xori": ("^", XOR),
    "ori": ("|", OR),
}
FUNCTIONS = {"minsi": "min", "maxsi": "max", "minimumf": "min", "maximumf": "max", "absf": "abs"}
REDUCTIONS = FUNCTIONS | {"addf": "sum", "addi": "sum", "ori": "any"}
ALIASES = (vector.BroadcastOp, *SAME_VALUE)

LONGEST = 56
"""Characters. A longer expression gets a line of its own."""


class Line(NamedTuple):
    depth: int
    text: str
    locations: list[Attribute]
    """That of its own op, and then those of the ops that are written inside it."""

    def __str__(self) -> str:
        return "    " * self.depth + self.text


class Expression(NamedTuple):
    text: str
    precedence: int = ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def pseudocode(module: ModuleOp, nest: str | None = None) -> list[Line]:
    """Of the whole function, or of the nest with this label."""
    module = module.clone()
    writer = _Writer({result for op in walk(module) for result in op.results if result.name_hint})
    name_the_rest(module)
    function = function_of(module)
    writer.line(function, f"def main({', '.join(writer.declare(function.args))}):")
    with writer.indented():
        writer.write_all(function.body.ops if nest is None else nest_alone(function, nest))
    return writer.lines


class _Writer:
    def __init__(self, variables: set[SSAValue]):
        self.variables = variables
        """The values that the Python which emitted them held in a variable."""
        self.lines: list[Line] = []
        self.depth = 0
        self.expressions: dict[SSAValue, Expression] = {}
        self.reads: set[SSAValue] = set()
        """The values whose expressions read memory, and so must not move past a store."""
        self.inlined: dict[SSAValue, list[Attribute]] = {}
        self.taken = {*REDUCTIONS.values(), "allocate", "floor", "int", "range"}

    def locations(self, op: Operation) -> list[Attribute]:
        return [op.location, *(each for operand in op.operands for each in self.inlined.get(operand, ()))]

    def line(self, op: Operation, text: str) -> None:
        self.lines.append(Line(self.depth, text, self.locations(op)))

    @contextmanager
    def indented(self) -> Iterator[None]:
        """Names are free again after the block that declares them."""
        taken, self.depth = set(self.taken), self.depth + 1
        yield
        self.taken, self.depth = taken, self.depth - 1

    def declare(self, values: Iterable[SSAValue]) -> list[str]:
        names = []
        for value in values:
            stem = re.sub(r"\W", "_", (value.name_hint or "").removesuffix(".at"))
            choices = (f"t{k + 1}" if not stem else f"{stem}_{k}" if k else stem for k in count())
            names.append(next(name for name in choices if name not in self.taken))
            self.taken.add(names[-1])
            self.expressions[value] = Expression(names[-1])
        return names

    def text(self, value: SSAValue, precedence: int = CHOICE) -> str:
        return self.expressions[value].within(precedence)

    def listed(self, values: Iterable[SSAValue]) -> str:
        return ", ".join(map(self.text, values))

    def assign(self, op: Operation, names: Sequence[str], values: Sequence[SSAValue]) -> None:
        """All at once, as a loop's running values change."""
        if changes := [(name, self.text(v)) for name, v in zip(names, values) if name != self.text(v)]:
            self.line(op, " = ".join(map(", ".join, zip(*changes))))

    def write_all(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            if op.regions:
                self.structure(op)
            elif len(op.results) == 1:
                self.value(op, self.expression(op))
            elif op.results:
                text = self.call(op).text
                self.line(op, f"{', '.join(self.declare(op.results))} = {text}")
            elif not isinstance(op, scf.YieldOp):
                self.line(op, self.statement(op))

    def value(self, op: Operation, expression: Expression) -> None:
        """It is written where it is used if it is trivial, or short and used once. Else it gets a line."""
        (result,) = op.results
        reads = type(op) in simd.LOADS or not self.reads.isdisjoint(op.operands)
        if (_is_trivial(op) and not reads) or (len(expression.text) <= LONGEST and self.moves(op, reads)):
            self.expressions[result] = expression
            self.inlined[result] = self.locations(op)[_is_trivial(op) :]
            self.reads.update([result] * reads)
        else:
            self.line(op, f"{self.declare(op.results)[0]} = {expression.text}")

    def moves(self, op: Operation, reads: bool) -> bool:
        """To its only user. Not into a loop, not past a store, and not if its name would be lost."""
        result = op.results[0]
        user = result.get_user_of_unique_use()
        if user is None or user.parent is not op.parent or isinstance(op, simd.AllocOp):
            return False
        if _is_trivial(user) and not self.moves(user, reads):
            return False
        named_again = isinstance(user, scf.YieldOp) or any(
            y.name_hint == result.name_hint for y in user.results
        )
        if result in self.variables and not (named_again or type(op) in simd.LOADS or _is_trivial(op)):
            return False
        between = op.next_op
        while reads and between is not None and between is not user:
            if has_effects(between):
                return False
            between = between.next_op
        return True

    def expression(self, op: Any) -> Expression:
        kind, operands = op.name.partition(".")[2], op.operands
        match op:
            case arith.ConstantOp():
                return _literal(op)
            case _ if isinstance(op, ALIASES):
                return self.expressions[operands[0]]
            case arith.XOrIOp() if element_of(op.result) == i1 and self.text(op.rhs) == "True":
                return Expression(f"~{self.text(op.lhs, UNARY)}", UNARY)
            case arith.NegfOp():
                return Expression(f"-{self.text(operands[0], UNARY)}", UNARY)
            case simd.CompareOp():
                a, b = (self.text(operand, OR) for operand in operands)
                return Expression(f"{a} {PREDICATES[op.option('predicate')]} {b}", COMPARISON)
            case simd.SelectOp() | arith.SelectOp():
                condition, a = (self.text(operand, COMPARISON) for operand in operands[:2])
                return Expression(f"{a} if {condition} else {self.text(operands[2])}", CHOICE)
            case simd.MulAddOp():
                a, b, c = map(self.text, operands, (PRODUCT, UNARY, SUM))
                return Expression(f"{c} + {a} * {b}", SUM)
            case simd.CastOp():
                element = "int" if isinstance(element_of(op.result), IndexType) else element_of(op.result)
                return Expression(f"{element}({self.text(op.input)})")
            case simd.IotaOp():
                return Expression(f"arange({simd.lanes_of(op.result)})")
            case simd.ReduceOp():
                return Expression(f"{REDUCTIONS[op.option('combiner')]}({self.text(op.input)})")
        if op.dialect_name() == "arith" and kind in INFIX:
            symbol, level = INFIX[kind]
            return Expression(f"{self.text(op.lhs, level)} {symbol} {self.text(op.rhs, level + 1)}", level)
        return self.memory(op)

    def memory(self, op: Operation) -> Expression:
        """Loads, buffers and their views. Any other op is written as a call."""
        match op:
            case memref.DimOp():
                return Expression(f"{self.text(op.source)}.shape[{self.text(op.index)}]")
            case memref.LoadOp():
                return Expression(f"{self.text(op.memref)}[{self.listed(op.indices) or '()'}]")
            case simd.LoadOp():
                return Expression(self.lanes(op))
            case simd.AllocOp():
                return Expression(f"allocate([{self.listed(op.sizes)}], {element_of(op.result)})")
            case simd.ReshapeOp():
                return Expression(f"{self.text(op.source)}.reshape({self.listed(op.sizes)})")
            case simd.ViewOp() if op.axes is None:
                parts = map(self.part, op.offsets, map(self.text, op.sizes), op.option("steps"))
                return Expression(f"{self.text(op.source)}[{', '.join(parts)}]")
            case simd.ViewOp():
                place = f"{self.text(op.source)}[{self.listed(op.offsets)}], [{self.listed(op.sizes)}]"
                return Expression(f"view({place}, axes={op.option('axes')}, steps={op.option('steps')})")
            case simd.ImageOp():
                batches = ("{}" if len(op.batches) == 1 else "chain({})").format(self.listed(op.batches))
                return Expression(f"{batches}[{self.text(op.index)}]")
        return self.call(op)

    def call(self, op: Operation) -> Expression:
        kind = op.name.partition(".")[2]
        return Expression(f"{FUNCTIONS.get(kind, kind)}({self.listed(op.operands)})")

    def part(self, start: SSAValue, length: str, step: int) -> str:
        """`start +: length` is that many elements from `start`, as in Verilog."""
        return f"{self.text(start, SUM)} +: {length}" + (f" by {step}" if step != 1 else "")

    def lanes(self, op: simd.AccessOp) -> str:
        steps = op.option("steps")
        at = [self.part(v, str(op.lanes), step) if step else self.text(v) for v, step in zip(op.at, steps)]
        at += [f"mask={self.text(op.mask)}"] if op.mask else []
        return f"{self.text(op.buffer)}[{', '.join(at)}]"

    def statement(self, op: Operation) -> str:
        match op:
            case memref.StoreOp():
                return f"{self.text(op.memref)}[{self.listed(op.indices) or '()'}] = {self.text(op.value)}"
            case simd.StoreOp():
                value = self.text(op.value)
                return f"{self.lanes(op)} = {value if op.stream is None else f'stream({value})'}"
            case simd.PrefetchOp():
                return f"prefetch({self.text(op.buffer)}[{self.listed(op.at)}])"
            case simd.CopyOp():
                return f"{self.text(op.to)}[...] = {self.text(op.source)}"
            case simd.ClearOp():
                return f"{self.text(op.buffer)}[...] = 0"
            case simd.RequireOp():
                return f"assert {self.text(op.condition)}, {op.option('message')!r}"
            case func.ReturnOp():
                return f"return {self.listed(op.operands)}"
        return self.call(op).text

    def structure(self, op: Any) -> None:
        match op:
            case scf.ForOp():
                names = self.declare(op.body.block.args[1:])
                self.assign(op, names, op.iter_args)
                self.expressions.update(zip(op.results, map(Expression, names)))
                plain = known_int(op.lb) == 0 and known_int(op.step) == 1
                bounds = self.listed([op.ub] if plain else [op.lb, op.ub, op.step])
                self.block(op, "for {} in range(" + bounds + f"):  # {kind_of(op)}", op.body.block, names)
            case scf.IfOp():
                self.branches(op, self.declare(op.results))
            case simd.ParallelOp() | simd.ThreadsOp():
                sharing = "blocks" if op.option("threads") else "threads"
                header = f"for {{}} in {sharing}({self.text(op.count)}):  # {_one_line(op.option('axis'))}"
                self.block(op, header, op.body.block)
            case simd.FallbackOp() | simd.SpillOp():
                self.line(op, f"{op.name.partition('.')[2]}(...)  # a rare path, which no schedule changes")
            case _:
                label = from_attribute(op.attributes.get("label"))
                header = f"nest {_one_line(label)}:" if label else f"with {self.call(op).text}:"
                self.declare((*op.results, *op.regions[0].block.args))
                self.block(op, header, op.regions[0].block)

    def block(self, op: Operation, header: str, block: Block, results: Sequence[str] = ()) -> None:
        """A header's {} stands for the block's index. What the block yields goes to `results`."""
        with self.indented():
            if header.startswith("for {}"):
                header = header.replace("{}", self.declare(block.args[:1])[0], 1)
            self.lines.append(Line(self.depth - 1, header, self.locations(op)))
            length = len(self.lines)
            self.write_all(block.ops)
            if isinstance(end := block.last_op, scf.YieldOp):
                self.assign(end, results, end.operands)
            if len(self.lines) == length:
                self.line(op, "pass")

    def branches(self, op: scf.IfOp, results: Sequence[str]) -> None:
        self.block(op, f"if {self.text(op.cond)}:", op.true_region.block, results)
        otherwise, start = op.false_region.first_block, len(self.lines)
        if otherwise is None or (len(otherwise.ops) == 1 and not results):
            return
        self.block(op, "else:", otherwise, results)
        own = [line.text for line in self.lines[start + 1 :] if line.depth == self.depth + 1]
        if own[0].startswith("if ") and all(text.startswith(("elif ", "else:")) for text in own[1:]):
            first, *rest = (line._replace(depth=line.depth - 1) for line in self.lines[start + 1 :])
            self.lines[start:] = [first._replace(text=f"el{first.text}"), *rest]


def _one_line(text: str) -> str:
    return repr(str(text))[1:-1]


def _literal(op: arith.ConstantOp) -> Expression:
    number, element = known_number(op.result), element_of(op.result)
    if number is None:
        return Expression(str(op.value))
    text = str(bool(number)) if element == i1 else repr(float(f"{number:.7g}") if element == f32 else number)
    return Expression(text, UNARY if text.startswith("-") else ATOM)


def _is_trivial(op: Operation) -> bool:
    if isinstance(op, simd.CastOp):
        return known_int(op.input) is not None
    if isinstance(op, simd.CompareOp):
        return op.option("predicate") == "eq" and known_int(op.inputs[1]) is not None
    return isinstance(op, (arith.ConstantOp, simd.IotaOp, memref.DimOp, *ALIASES))
