"""LICM, CSE and DCE in one, so that lowerings and passes can write each value where they need it."""

from collections import defaultdict
from functools import cache, partial

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from roicomp.ir.analysis import ops_of
from roicomp.ir.effects import WRITES, has_effects, is_pure, may_move, roots_of, written_in
from roicomp.ir.roles import is_plan
from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import operands_of, walk

LOOPS = (scf.ForOp, simd.ParallelOp)


def simplify(scope: Operation) -> None:
    simplifier = _Simplifier(scope)
    for region in scope.regions:
        simplifier.visit(region.block, 0, None if isinstance(scope, func.FuncOp) else scope)
        delete_unused(region.block)


def delete_unread_plans(function: func.FuncOp) -> None:
    for plan in [op for op in function.body.block.ops if is_plan(op)]:
        tables = written_in(plan)
        spills = [op for op in function.body.ops if type(op) is simd.SpillOp and op.operands[0] in tables]
        own = [plan, *spills]
        if all(any(op.is_ancestor(use.operation) for op in own) for table in tables for use in table.uses):
            for op in own:
                function.body.block.erase_op(op)
    delete_unused(function.body.block)


class _Simplifier:
    """Moves each op out of the loops that it does not depend on, and merges it with any twin there.

    The blocks around an op have depths 0, 1, ..., and what it depends on is a mask with a bit for each.
    Values and ops go by their ids, since xDSL hashes them slowly.
    """

    def __init__(self, scope: Operation):
        self.around: list[Operation] = []
        """For each depth, the op that holds the block."""
        self.depths: dict[int, int] = {}
        """Of those blocks."""
        self.bits: dict[int, int] = {}
        """For each value, the bit of the block that defines it."""
        self.known: dict[object, Operation] = {}
        self.writers = cache(partial(_writers_of, _holders_of_writes(scope)))

    def visit(self, block: Block, floor: int, nest: Operation | None) -> tuple[int, bool]:
        """Ops may rise to depth `floor`. Gives what they need from outside, and whether any has effects."""
        depth = self.depths[id(block)] = len(self.around)
        bits, all_inputs, any_effects, last = self.bits, 0, False, block.last_op
        self.around.append(block.parent_op())  # type: ignore[arg-type]
        bits.update(dict.fromkeys(map(id, block.args), 1 << depth))
        for op in ops_of(block):
            kind, inputs = type(op), 0
            merges, effects = is_pure(kind), not may_move(kind)
            for operand in operands_of(op):
                inputs |= bits.get(id(operand), 0)
            for region in op.regions:
                for inner in region.blocks:
                    rises_to = floor if kind in LOOPS else depth + 1
                    needs, acts = self.visit(inner, rises_to, op if kind is simd.NestOp else nest)
                    inputs, effects = inputs | needs, effects or (acts and not merges)
            if kind in simd.LOADS:  # they move too: an index from outside a loop is in bounds there
                writers = self.writers(operands_of(op)[0])
                merges = nest is not None and id(nest) not in writers
                if not merges:
                    inputs |= sum([1 << k for k, each in enumerate(self.around) if id(each) in writers])
                    # Two loads are also the same within a loop or a branch that leaves their buffer alone.
                    holder = self.around[max(inputs.bit_length() - 1, floor)]
                    merges = nest is not None and id(holder) not in writers
            home = depth if effects or op is last else max(inputs.bit_length() - 1, floor)
            if op.results and (merges or (kind is taps.MapOp and not effects)) and self.merge(op, home):
                continue
            if home < depth:
                loop = self.around[home + 1]
                loop.parent.insert_op_before(block.detach_op(op), loop)  # type: ignore[union-attr]
            for result in op.results:
                bits[id(result)] = 1 << home
            all_inputs, any_effects = all_inputs | inputs, any_effects or effects
        del self.around[-1], self.depths[id(block)]
        return all_inputs & ((1 << depth) - 1), any_effects

    def merge(self, op: Operation, home: int) -> bool:
        """Whether a twin takes the op's place. Types and attributes hash slowly, and seldom decide."""
        operands = operands_of(op)
        twin = self.first((type(op), *map(id, operands)), op, home) if operands and not op.regions else None
        if twin is None or (twin is not op and _options(twin) != _options(op)):
            twin = self.first(_fingerprint(op, {}), op, home)
        if twin is op or (type(op) is taps.MapOp and _is_returned(op) and _is_returned(twin)):
            return False
        for old, new in zip(op.results, twin.results):
            old.replace_all_uses_with(new)
        return True

    def first(self, key: object, op: Operation, home: int) -> Operation:
        """The first op with this key that can be seen from that depth."""
        twin = self.known.setdefault(key, op)
        if twin is not op and self.depths.get(id(twin.parent), home + 1) > home:
            twin = self.known[key] = op
        return twin


def _holders_of_writes(scope: Operation) -> dict[SSAValue, set[int]]:
    """For each argument or allocation, the ops that have a write to it inside them."""
    holders: dict[SSAValue, set[int]] = defaultdict(set)
    writes = {(operands_of(op)[WRITES[type(op)]], op.parent) for op in walk(scope) if type(op) in WRITES}
    for buffer, block in writes:
        for root in roots_of(buffer):
            op = block and block.parent_op()
            while op and id(op) not in holders[root]:
                holders[root].add(id(op))
                op = op.parent_op()
    return holders


def _writers_of(holders: dict[SSAValue, set[int]], buffer: SSAValue) -> set[int]:
    return set().union(*[holders[root] for root in roots_of(buffer)])


def _options(op: Operation) -> object:
    return op.attributes, op.properties, [result.type for result in op.results]


def _is_returned(op: Operation) -> bool:
    """Each result needs memory of its own, even if it equals another."""
    return any(
        isinstance(user, func.ReturnOp) or (isinstance(user, taps.ReshapeOp) and _is_returned(user))
        for user in (use.operation for result in op.results for use in result.uses)
    )


def _fingerprint(op: Operation, local: dict[SSAValue, int]) -> object:
    """Equal for ops that compute the same. Values defined inside the op go by their position."""
    inner = []
    for block in (block for region in op.regions for block in region.blocks):
        local.update((argument, len(local)) for argument in block.args)
        for nested in block.ops:
            inner.append(_fingerprint(nested, local))
            local.update((result, len(local)) for result in nested.results)
    options = [item for item in (*op.attributes.items(), *op.properties.items()) if item[0] != "label"]
    operands = [local.get(operand, operand) for operand in op.operands]
    return op.name, tuple(operands), tuple(options), tuple(op.result_types), tuple(inner)


def delete_unused(block: Block) -> None:
    for op in reversed(ops_of(block)):
        for result in op.results:
            if result.first_use is not None:
                unused = False
                break
        else:
            unused = type(op) is simd.AllocOp or not (has_effects(op) or _ends_block(type(op)))
        if unused:
            block.detach_op(op).drop_all_references()
        else:
            for region in op.regions:
                for inner in region.blocks:
                    delete_unused(inner)


@cache
def _ends_block(kind: type[Operation]) -> bool:
    return kind.has_trait(IsTerminator)
