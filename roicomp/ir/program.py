"""A program is a module with one function. What every stage needs to know about it."""

from itertools import count

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import Operation

from roicomp.errors import IRError
from roicomp_dialects.syntax import from_attribute, to_attribute


def function_of(module: ModuleOp) -> func.FuncOp:
    match list(module.ops):
        case [func.FuncOp() as function] if len(function.body.blocks) == 1:
            if isinstance(function.body.block.last_op, func.ReturnOp):
                return function
    raise IRError("a program must be exactly one func.func, whose body is one block that ends in func.return")


def stage_of(module: ModuleOp) -> str:
    """Which of "roi", "taps" and "loops" a module is in."""
    function = function_of(module)
    dialects = {op.dialect_name() for op in function.body.block.ops}
    if "taps" in dialects:
        return "taps"
    signature = (*function.function_type.inputs, *function.function_type.outputs)
    return "roi" if any(isinstance(type, TensorType) for type in signature) else "loops"


def expect_stage(module: ModuleOp, stage: str, name: str) -> func.FuncOp:
    if (found := stage_of(module)) != stage:
        raise IRError(f"{name} works on the {stage} stage, but this program is in the {found} stage")
    return function_of(module)


def make_labels_unique(ops: list[Operation]) -> None:
    """The second "add" becomes "add_2", so that `on=` can name any one nest."""
    labelled = {op: from_attribute(op.attributes["label"]) for op in ops if "label" in op.attributes}
    taken, seen = set(labelled.values()), set()
    for op, name in labelled.items():
        if name in seen:
            name = next(new for k in count(2) if (new := f"{name}_{k}") not in taken)
            op.attributes["label"] = to_attribute(name)
            taken.add(name)
        seen.add(name)
