"""A loop nest in a few lines: its loops, and the memory that they touch."""

from collections.abc import Iterator
from itertools import groupby

from xdsl.dialects import func, memref, scf
from xdsl.ir import Block, Operation, SSAValue

from roicomp.ir.builder import known_int
from roicomp.ir.effects import roots_of
from roicomp.ir.roles import is_plan
from roicomp.ir.text.printing import nest_alone
from roicomp_dialects import simd
from roicomp_dialects.syntax import from_attribute


def outline(function: func.FuncOp, nest: str | None = None) -> str:
    return "\n".join(
        _block(function.body.block) if nest is None else _structure(nest_alone(function, nest)[-1])
    )


def _block(block: Block) -> Iterator[str]:
    """Neighbouring accesses share a line, in which repeats are counted."""
    for is_access, ops in groupby(filter(_shows, block.ops), lambda op: not op.regions):
        if is_access:
            names = list(map(_access, ops))
            yield ", ".join(_counted(name, names) for name in dict.fromkeys(names))
        else:
            yield from (line for op in ops for line in _structure(op))


def _counted(name: str, names: list[str]) -> str:
    return name if names.count(name) == 1 else f"{names.count(name)} x {name}"


def _shows(op: Operation) -> bool:
    """Single loads from plans and boxes would bury the rest."""
    if isinstance(op, memref.LoadOp):
        owner = op.memref.owner
        return isinstance(owner, simd.ImageOp) or (isinstance(owner, simd.AllocOp) and bool(owner.capacity))
    shown = (
        memref.StoreOp,
        simd.AccessOp,
        simd.LoadRunsOp,
        simd.CopyOp,
        simd.ClearOp,
        simd.PrefetchOp,
        simd.TransposeOp,
    )
    if isinstance(op, simd.FallbackOp | simd.SpillOp):  # no schedule can change these
        return False
    return bool(op.regions) or isinstance(op, (*shown, simd.BarrierOp))


def _name(buffer: SSAValue) -> str:
    return "|".join(sorted({root.name_hint or "buffer" for root in roots_of(buffer)}))


def _access(op: Operation) -> str:
    match op:
        case simd.CopyOp():
            return f"copy {_name(op.source)} to {_name(op.to)}"
        case simd.TransposeOp():
            return f"transpose {len(op.rows)}x{len(op.rows)}"
        case simd.LoadRunsOp():
            return f"load {_name(op.buffer)}[{simd.lanes_of(op.values[0])} runs of {len(op.values)}]"
        case simd.BarrierOp():
            return "barrier"
        case memref.StoreOp():
            return f"store {_name(op.memref)}"
        case simd.LoadOp() | simd.StoreOp():
            lanes = simd.lanes_of(op.value if isinstance(op, simd.StoreOp) else op.result)
            verb = "stream" if "stream" in op.attributes else op.name.removeprefix("simd.")
            return f"{verb} {_name(op.buffer)}[{lanes} lanes]"
    return f"{op.name.partition('.')[2]} {_name(op.operands[0])}"


def _structure(op: Operation) -> Iterator[str]:
    body = ["  " + line for line in _block(op.regions[0].block)]
    match op:
        case simd.NestOp():
            yield f"{op.option('label')}:"
            if is_plan(op):
                body = body[:1]
        case simd.ParallelOp() if op.threads:
            yield f"blocks of {op.option('threads')} threads share {op.option('axis')}:"
        case simd.ParallelOp() | simd.ThreadsOp():
            yield f"threads share {op.option('axis')}:"
        case scf.ForOp():
            count = known_int(op.ub)
            axis, kind = (from_attribute(op.attributes.get(name)) for name in ("axis", "kind"))
            yield f"for {axis}{'' if count is None else f' in {count}'} ({kind}):"
        case scf.IfOp():
            yield from _versions(op, body)
            return
    yield from body


def _versions(op: scf.IfOp, first: list[str]) -> Iterator[str]:
    """Of a chain of alternatives, such as unrolled versions, only the first and the last are shown."""
    others, rest = 0, op.false_region.first_block
    while rest and len(shown := list(filter(_shows, rest.ops))) == 1 and isinstance(shown[0], scf.IfOp):
        others, rest = others + 1, shown[0].false_region.first_block
    last = ["  " + line for line in _block(rest)] if rest else []
    yield from ["if ...:", *first] if first or last else []
    yield from [f"or {others} more versions"] if others else []
    yield from ["else:", *last] if last else []
