"""Ops of upstream's that xDSL lacks, or cannot print with vector types."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from xdsl.dialects.builtin import UnregisteredOp
from xdsl.ir import Attribute, SSAValue

from roicomp.ir.builder import insert
from roicomp_dialects.syntax import to_attribute

_op_class = cache(UnregisteredOp.with_name)


def generic(
    name: str, operands: Sequence[SSAValue], result: Attribute | None = None, **properties: Any
) -> Any:
    """Emit an op that prints in MLIR's generic form. Gives its result, if it has one."""
    op = _op_class(name).create(
        operands=operands,
        result_types=[] if result is None else [result],
        properties={key: to_attribute(value) for key, value in properties.items()},
    )
    insert(op)
    return op.results[0] if op.results else None
