"""IR as text: the dialects that it may use, and errors that say where it is wrong."""

from xdsl.context import Context
from xdsl.dialects import arith, builtin, func, math, memref, scf, vector
from xdsl.dialects.builtin import ModuleOp
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from roicomp.errors import ArgumentTypeError, IRError
from roicomp.lowering.geometry import GEOMETRIES
from roicomp_dialects.roi import ROI
from roicomp_dialects.simd import SIMD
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


def make_context() -> Context:
    """Our dialects, and users' own box ops."""
    context = Context()
    for dialect in DIALECTS:
        context.load_dialect(dialect)
    for op in GEOMETRIES:
        if context.get_optional_op(op.name) is None:
            context.load_op(op)
    return context


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"IR text must be a str, got {type(text).__name__}")
    try:
        return Parser(make_context(), text.removeprefix("\ufeff"), name).parse_module()
    except (ParseError, DiagnosticException) as error:
        raise IRError(str(error)) from None


def verify(module: ModuleOp, what: str) -> None:
    try:
        module.verify()
    except DiagnosticException as error:
        raise IRError(
            "\n".join([f"{what} does not verify: {error}", *getattr(error, "__notes__", ())])
        ) from None
