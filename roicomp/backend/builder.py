"""Loops and addresses in LLVM, built in the form that LLVM's loop passes would otherwise have to find."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from roicomp.backend.numbers import I64

SPECULATABLE = frozenset(
    (
        *("add", "sub", "mul", "and", "or", "xor", "shl", "lshr", "ashr", "icmp", "select"),
        *("fadd", "fsub", "fmul", "fdiv", "fneg", "fcmp", "insertelement", "extractelement", "shufflevector"),
        *("trunc", "zext", "sext", "bitcast", "sitofp", "uitofp", "fptosi", "fptoui", "fpext", "fptrunc"),
        *("getelementptr", "ptrtoint"),
    )
)
"""Instructions that cannot trap, and so may run although their loop or branch does not."""


def known(value: Any) -> int | None:
    return value.constant if type(value) is ir.Constant else None


class Builder(ir.IRBuilder):
    """Puts arithmetic outside the loops that it does not depend on.

    llvmlite offers LLVM's own loop-invariant code motion only as part of a whole, slow pipeline.
    """

    def __init__(self, block: Any):
        super().__init__(block)
        self.preheaders: list[Any] = []
        """For each loop that is being emitted, outermost first, the block that enters it."""
        self.depths: dict[int, int] = {}
        """By id, the number of loops around each instruction."""
        self.shared: dict[object, Any] = {}

    def depth_for(self, operands: Iterable[Any]) -> int:
        depths, deepest = self.depths, 0
        for operand in operands:
            if (depth := depths.get(id(operand), 0)) > deepest:
                deepest = depth
        return deepest

    def _insert(self, instruction: Any) -> None:
        depth = current = len(self.preheaders)
        if instruction.opname in SPECULATABLE:
            depth = self.depth_for(instruction.operands)
        self.depths[id(instruction)] = depth
        if depth == current:
            super()._insert(instruction)
        else:
            instruction.parent = self.preheaders[depth]
            instruction.parent.instructions.insert(-1, instruction)

    def counted_loop(
        self, name: str, bounds: Sequence[Any], initial: Sequence[Any], body: Callable[..., Sequence[Any]]
    ) -> list[Any]:
        """A test ahead of the loop, and one at its end. `body` gives the values that it carries on."""
        start, stop, step = bounds
        if list(map(known, bounds)) == [0, 1, 1]:
            return [*body(start, *initial)]
        runs, before = self.icmp_signed("<", start, stop), self.block
        preheader, inside = self.append_basic_block(f"{name}.entry"), self.append_basic_block(name)
        after = ir.Block(self.function, f"{name}.done")
        self.cbranch(runs, preheader, after)
        self.position_at_end(preheader)
        self.branch(inside)

        self.preheaders.append(preheader)
        self.position_at_end(inside)
        position, *carried = phis = [self.phi(value.type) for value in (start, *initial)]
        updated = [*body(position, *carried)]
        following, latch = self.add(position, step, flags=["nsw"]), self.block
        for phi, first, then in zip(phis, (start, *initial), (following, *updated)):
            phi.add_incoming(first, preheader)
            phi.add_incoming(then, latch)
        self.cbranch(self.icmp_signed("!=" if known(step) == 1 else "<", following, stop), inside, after)
        self.preheaders.pop()

        self.function.blocks.append(after)
        self.position_at_end(after)
        results = [self.phi(value.type) for value in initial]
        for phi, first, then in zip(results, initial, updated):
            phi.add_incoming(first, before)
            phi.add_incoming(then, latch)
        return results

    def address(self, base: Any, element: Any, terms: Iterable[tuple[Any, Any]]) -> Any:
        """`base` plus each index times its stride.

        What varies least is added first, so that it leaves the loops. Constants need no register if last.
        """
        fixed, offsets = 0, []
        for index, stride in (part for term in terms for part in self._parts(*term)):
            count, step = known(index), known(stride)
            if count is not None and (step is not None or count == 0):
                fixed += count * (step or 0)
            else:
                offsets.append(index if step == 1 else self._once(self.mul, index, stride))
        first = self.depth_for([base])
        for offset in sorted(offsets, key=lambda offset: max(self.depth_for([offset]), first)):
            base = self._once(self._advanced, base, offset, element)
        return self._advanced(base, I64(fixed), element) if fixed else base

    def _parts(self, index: Any, stride: Any) -> Iterator[tuple[Any, Any]]:
        """A sum is taken apart where that saves a product, or gives a constant offset."""
        if getattr(index, "opname", None) == "add":
            a, b = index.operands
            if known(a) is None and known(b) is None:
                splits = known(stride) != 1 and self.depth_for([a, stride]) != self.depth_for([b, stride])
            else:
                splits = known(stride) is not None
            if splits:
                yield from (*self._parts(a, stride), *self._parts(b, stride))
                return
        yield index, stride

    def _advanced(self, pointer: Any, offset: Any, element: Any) -> Any:
        return self.gep(pointer, [offset], source_etype=element)

    def _once(self, emit: Callable[..., Any], *operands: Any) -> Any:
        """`emit(*operands)`, unless the block where that would go has it already."""
        depth = self.depth_for(operands)
        key = (self.preheaders[depth] if depth < len(self.preheaders) else self.block, emit, *operands)
        if (value := self.shared.get(key)) is None:
            value = self.shared[key] = emit(*operands)
        return value
