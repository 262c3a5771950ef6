"""A program is a module with one function. What every stage needs to know about it."""

from collections import Counter

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import Operation

from roicomp.errors import IRError
from roicomp_dialects.syntax import to_attribute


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
    """So that `on=` can name any one nest: the second "add" becomes "add_2"."""
    seen: Counter[str] = Counter()
    for op in ops:
        if (label := op.attributes.get("label")) is not None:
            name = label.data  # type: ignore[attr-defined]
            seen[name] += 1
            if seen[name] > 1:
                op.attributes["label"] = to_attribute(f"{name}_{seen[name]}")
