"""IR as text: the dialects that it may use, and errors that say where it is wrong."""

import io
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xdsl.context import Context
from xdsl.dialects import arith, builtin, func, math, memref, scf, vector
from xdsl.dialects.builtin import CallSiteLoc, ModuleOp, UnknownLoc
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from roicomp.errors import ArgumentTypeError, Error, IRError
from roicomp.ir.text.locations import source_of
from roicomp_dialects.roi import ROI
from roicomp_dialects.roi.box_ops import GEOMETRIES
from roicomp_dialects.simd import SIMD
from roicomp_dialects.syntax import location
from roicomp_dialects.taps import TAPS

DIALECTS = (
    builtin.Builtin,
    func.Func,
    arith.Arith,
    math.Math,
    scf.Scf,
    memref.MemRef,
    vector.Vector,
    ROI,
    TAPS,
    SIMD,
)
USERS_OPS: dict[str, type[Operation]] = {}
"""Those of `--load`, by name."""
EXCERPT = 200
"""The most characters of a line that an error quotes."""


def make_context() -> Context:
    """Our dialects, and users' own ops."""
    context = Context()
    for dialect in DIALECTS:
        context.load_dialect(dialect)
    load_users_ops(context)
    return context


def load_users_ops(context: Context) -> None:
    for op in (*USERS_OPS.values(), *GEOMETRIES):
        if context.get_optional_op(op.name) is None:
            context.load_op(op)


def _read_float_bits(
    number: Any, parser: Any, type: Any, to_type: Any = Parser._TensorLiteralElement.to_type
) -> Any:
    """In `dense<0xFF800000> : vector<4xf32>`, MLIR gives a float's bits, and xDSL would read an integer."""
    if isinstance(type, builtin.AnyFloat) and number.span.text.lower().startswith("0x"):
        return type.unpack(number.value.to_bytes(type.size, "little"), 1)[0]
    return to_type(number, parser, type)


# For every parser, since xDSL's `mlir-opt` pass makes its own.
Parser._TensorLiteralElement.to_type = _read_float_bits  # type: ignore[method-assign, assignment]


class _LocatingParser(Parser):
    """Gives each op its line and column, which its clones keep, after any location that it has."""

    line, counted = 1, 0

    def parse_operation(self) -> Operation:
        text, start = self.lexer.input.content, self.pos
        self.line, self.counted = self.line + text.count("\n", self.counted, start), start
        here = location(self.lexer.input.name, self.line, start - text.rfind("\n", 0, start))
        op = super().parse_operation()
        op.location = here if isinstance(op.location, UnknownLoc) else CallSiteLoc(op.location, here)
        return op


class Source:
    """The text of a program. Whatever goes wrong with it is reported at a line and a column."""

    def __init__(self, text: str | bytes, name: str = "<text>", lines_before: int = 0):
        if not isinstance(text, str | bytes):
            raise ArgumentTypeError(f"IR text must be a str or bytes, got {type(text).__name__}")
        try:
            text = text if isinstance(text, str) else text.decode()
        except UnicodeDecodeError as error:
            line, column = _place_after(error.object[: error.start].decode())
            raise IRError(f"{name}:{line}:{column}: save the file as UTF-8") from None
        self.text = "\n" * lines_before + io.StringIO(text.removeprefix("\ufeff"), newline=None).read()
        self.name, self.start = name, (1, 1)

    def parse(self, context: Context | None = None) -> ModuleOp:
        parser = None
        try:
            parser = _LocatingParser(context or make_context(), self.text, self.name)
            module = parser.parse_module()
        except Exception as error:  # attributes' constructors raise all sorts
            position = error.span.start if isinstance(error, ParseError) else parser.pos if parser else 0
            message = error.msg if isinstance(error, ParseError) else _reason(error)
            if message.startswith(" "):  # xDSL gives only the context, such as " in block definition"
                message = f"unexpected text{message}"
            raise self.error(*_place_after(self.text[:position]), message) from None
        self.start = _place(module.body.block.first_op if len(module.body.blocks) == 1 else None) or (1, 1)
        return module

    def error(self, line: int, column: int, message: str) -> IRError:
        start = max(column - 1 - EXCERPT // 2, 0)
        excerpt = self.text.split("\n")[line - 1][start : start + EXCERPT]
        excerpt = "".join(c if c.isprintable() else " " for c in excerpt)
        message = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)
        return IRError(f"{self.name}:{line}:{column}: {message}\n{excerpt}\n{'^':>{column - start}}")

    @contextmanager
    def blamed(self, *innocent: type[Exception]) -> Iterator[None]:
        """Report any other failure at the op that was being worked on, or else at the function."""
        try:
            yield
        except innocent:
            raise
        except Exception as error:  # edited IR can break what a lowering takes for granted
            place = next(filter(None, map(_place, _ops_at_work(error))), self.start)
            raise self.error(*place, _reason(error)) from error


def _place_after(text: str) -> tuple[int, int]:
    return text.count("\n") + 1, len(text) - text.rfind("\n")


def _place(op: Operation | None) -> tuple[int, int] | None:
    place = None if op is None else source_of(op.location)
    return None if place is None else (place.line.data, place.column.data)


def _ops_at_work(error: BaseException) -> list[Operation]:
    """Innermost first. xDSL's exceptions hold no op, but its verifiers call it `self`, and our code `op`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    named = [frame.f_locals.get(name) for frame in reversed(frames) for name in ("self", "op")]
    ops = [op for op in named if isinstance(op, Operation) and not isinstance(op, ModuleOp)]
    return _ops_at_work(error.__cause__) + ops if error.__cause__ else ops


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "this nests too deeply"
    expected = isinstance(error, Error) or type(error).__module__.startswith("xdsl.")
    return str(error).strip() if expected else f"cannot handle this ({type(error).__name__}: {error})"


def verify(module: ModuleOp, what: str) -> None:
    try:
        module.verify()
    except (DiagnosticException, ValueError) as error:
        vars(error).pop("__notes__", None)  # the whole program, which would bury the message
        culprit = "".join(f"{op.name}: " for op in _ops_at_work(error)[:1])
        raise IRError(f"{what} does not verify: {culprit}{str(error).strip()}") from error
