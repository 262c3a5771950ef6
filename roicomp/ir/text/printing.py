"""IR as text for people: with names, and on request with locations, or one nest alone."""

import io

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.printer import Printer

from roicomp.errors import ArgumentError
from roicomp.ir.analysis import inputs_of
from roicomp.ir.program import function_of
from roicomp.ir.text.names import name_the_rest
from roicomp_dialects.syntax import from_attribute


def to_text(module: ModuleOp, nest: str | None = None, locations: bool = False) -> str:
    module, whole = module.clone(), io.StringIO()
    name_the_rest(module)
    printer = Printer(whole, print_debuginfo=locations)
    printer.print_op(module)
    if nest is None:
        return whole.getvalue()
    printer.stream = part = io.StringIO()  # the same printer, so that values keep their names
    for op in nest_alone(function_of(module), nest):
        printer.print_op(op)
        printer.print_string("\n")
    return part.getvalue().rstrip("\n")


def nest_alone(function: func.FuncOp, label: str) -> list[Operation]:
    """The op with this label, after the sizes, constants and buffers that it uses."""
    labels = {
        from_attribute(op.attributes["label"]): op for op in function.body.ops if "label" in op.attributes
    }
    if not isinstance(label, str) or label not in labels:
        known = f"one of {', '.join(labels)}" if labels else "None on a stage that has no nests"
        raise ArgumentError(f"nest must be {known}; got {label!r}")
    shown, needed = [labels[label]], set(inputs_of(labels[label]))
    for op in reversed(function.body.block.ops):
        if not op.regions and not needed.isdisjoint(op.results):
            shown.append(op)
            needed.update(op.operands)
    return shown[::-1]
