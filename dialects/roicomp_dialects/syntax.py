"""One syntax and one constructor for every op of our dialects.

    %y = dialect.op %a, %b group(%c, %d) {attribute = 1} : result_type do { region }

An op's first operand group is bare. Each further group goes by its name, and is left out when empty.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from types import ModuleType
from typing import Any, Self

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    BoolAttr,
    DenseArrayBase,
    FileLineColLoc,
    FloatAttr,
    IntAttr,
    IntegerAttr,
    IntegerType,
    StringAttr,
    f64,
    i1,
    i32,
    i64,
)
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import AttrSizedOperandSegments, IRDLOperation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

Shape = tuple[int | None, ...]
"""Sizes, with None for one that is known only at run time."""

SEGMENTS = "operandSegmentSizes"


def to_attribute(value: Any) -> Attribute:
    """A bool, int, float, str, or a sequence of ints or of strs, as an attribute."""
    match value:
        case Attribute():
            return value
        case bool():
            return BoolAttr.from_bool(value)
        case int():
            return IntegerAttr(value, i64)
        case float():
            return FloatAttr(value, f64)
        case str():
            return _string(value)
        case [str(), *_]:
            return ArrayAttr(map(StringAttr, value))
    return _integers(i64, *value)


# Making an attribute takes longer than making its op, and a few of them recur.
_string = lru_cache(maxsize=256)(StringAttr)


@lru_cache(maxsize=256)
def _integers(type: IntegerType, *values: int) -> Attribute:
    return DenseArrayBase.from_list(type, values)


def from_attribute(attribute: Attribute | None) -> Any:
    """The inverse of `to_attribute`; sequences come back as tuples, and None stays None."""
    match attribute:
        case None:
            return None
        case StringAttr():
            return attribute.data
        case DenseArrayBase():
            return _values(attribute.elt_type, attribute.data.data)
        case IntegerAttr():
            return bool(attribute.value.data) if attribute.type == i1 else attribute.value.data
        case FloatAttr():
            return attribute.value.data
        case ArrayAttr():
            return tuple(map(from_attribute, attribute))
    return attribute


@lru_cache(maxsize=256)
def _values(element: Any, data: bytes) -> tuple[Any, ...]:
    return tuple(element.iter_unpack(data))


@lru_cache(maxsize=4096)
def location(file: str, line: int, column: int = 0) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column))


def shape_of(value: SSAValue[Any]) -> Shape:
    return tuple(None if size == DYNAMIC_INDEX else size for size in value.type.get_shape())


def element_of(value: SSAValue[Any]) -> Any:
    """The element type of a tensor, memref or vector; a scalar's own type."""
    return getattr(value.type, "element_type", value.type)


def check(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


class Op(IRDLOperation):
    """Base of our ops. Attributes hold plain Python values: see `make` and `option`."""

    @classmethod
    def make(cls, results: Sequence[Attribute] = (), /, **parts: Any) -> Self:
        """Build from operand groups, regions and attributes, each under its name. None means absent.

        It leaves all checks to `verify`, and so takes half as long as xDSL's `build`.
        """
        definition = cls.get_irdl_definition()
        given = [parts.pop(name, None) for name, _ in definition.operands]
        groups = [(group,) if isinstance(group, SSAValue) else group or () for group in given]
        regions = [parts.pop(name) for name, _ in definition.regions]
        attributes = {name: to_attribute(value) for name, value in parts.items() if value is not None}
        if AttrSizedOperandSegments in map(type, definition.options):
            attributes[SEGMENTS] = _integers(i32, *map(len, groups))
        operands = [operand for group in groups for operand in group]
        return cls.create(operands=operands, result_types=results, attributes=attributes, regions=regions)

    def option(self, name: str) -> Any:
        """An attribute as a Python value, or None if it is absent."""
        return from_attribute(self.attributes.get(name))

    def operand_groups(self) -> dict[str, tuple[SSAValue, ...]]:
        groups = {name: getattr(self, name) for name, _ in self.get_irdl_definition().operands}
        return {
            name: (group,) if isinstance(group, SSAValue) else tuple(group or ())
            for name, group in groups.items()
        }

    def print(self, printer: Printer) -> None:
        for position, (name, group) in enumerate(self.operand_groups().items()):
            if group:
                printer.print_string(f" {name}(" if position else " ")
                printer.print_list(group, printer.print_operand)
                printer.print_string(")" if position else "")
        printer.print_op_attributes({k: v for k, v in self.attributes.items() if k != SEGMENTS})
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)
        for region in self.regions:
            printer.print_string(" do ")
            printer.print_region(region)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        definition = cls.get_irdl_definition()
        parts: dict[str, Any] = {}
        for position, (name, _) in enumerate(definition.operands):
            if position == 0:
                parts[name] = _parse_bare_operands(parser)
            elif parser.parse_optional_keyword(name):
                parts[name] = parser.parse_comma_separated_list(
                    parser.Delimiter.PAREN, lambda: _parse_operand(parser)
                )
        attributes = parser.parse_optional_attr_dict()
        results = []
        if parser.parse_optional_punctuation(":"):
            results = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        for name, _ in definition.regions:
            parser.parse_keyword("do")
            parts[name] = parser.parse_region()
        try:
            op = cls.build(
                operands=[parts.get(name, ()) for name, _ in definition.operands],
                result_types=[results] if definition.results else [],
                regions=[parts[name] for name, _ in definition.regions],
            )
        except ValueError as error:
            parser.raise_error(f"wrong number of operands or results: {error}", start)
        op.attributes.update(attributes)
        return op


def _parse_bare_operands(parser: Parser) -> list[SSAValue]:
    """Bare operands must start on the op's own line, since a value on the next is that op's result."""
    text = parser.lexer.input.content
    before = text[text.rfind("\n", 0, parser.pos) + 1 : parser.pos]
    if not before.strip() or not text.startswith("%", parser.pos):
        return []
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, lambda: _parse_operand(parser))


def _parse_operand(parser: Parser) -> SSAValue:
    """Types are not repeated at each use, so a value must be defined first."""
    operand = parser.parse_unresolved_operand()
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"{operand.span.text} is not defined", operand.span)
    return values[operand.index]


operands_of: Callable[[Operation], Sequence[SSAValue]] = attrgetter("_operands")
"""For loops over every op: `op.operands` builds a view at each use, and takes ten times as long."""


def walk(scope: Operation) -> list[Operation]:
    """An op and all the ops inside it, in order. Several times quicker than xDSL's nested generators."""
    found = [scope]
    for region in scope.regions:
        op = region.first_block.first_op if region.first_block is not None else None
        while op is not None:
            if op.regions:
                found += walk(op)
            else:
                found.append(op)
            op = op._next_op
    return found


def enclosing(op: Operation, kind: Any) -> Any:
    """The nearest op around this one that is an instance of `kind`, or None."""
    around = op.parent_op()
    while around is not None and not isinstance(around, kind):
        around = around.parent_op()
    return around


def terminator(region: Region) -> Operation:
    last = region.block.last_op
    assert last is not None
    return last


def ops_in(*modules: ModuleType) -> list[type[Operation]]:
    """The concrete ops that the modules define."""
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Op) and value.__module__ == module.__name__
        if "name" in vars(value)
    ]
