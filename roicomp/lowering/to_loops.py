"""The second lowering: tensors become buffers, and each map, plan and accumulate a plain scalar nest."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, TensorType, f64
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from roicomp.ir.analysis import inputs_of, sources_of
from roicomp.ir.buffers import Buffer, nest
from roicomp.ir.builder import building, known_int
from roicomp.ir.dsl import Value, arithmetic_type, branch, constant, loop, maximum, product
from roicomp.ir.program import expect_stage, make_labels_unique
from roicomp.ir.reductions import sums_of
from roicomp.ir.rewriting import ValueMap, clone, replace, split
from roicomp.ir.roles import PLAN_BOX, Sampling, axes_of, axis_of
from roicomp.ir.simplify import simplify
from roicomp.lowering.loops.counted_crowding import CountedCrowding
from roicomp.lowering.loops.crowding import Crowding
from roicomp.lowering.loops.matrix_row import MatrixRow
from roicomp.lowering.loops.plans import InlinePlan, Plan, StoredPlan, can_store
from roicomp_dialects import simd, taps
from roicomp_dialects.roi.types import DENSE_LAYOUTS, layout_of, memory_order, unit_stride_axis
from roicomp_dialects.syntax import element_of, shape_of, terminator, to_attribute, walk

SUM_BLOCK = 4096
"""A longer sum is taken in blocks of this many terms."""


@dataclass(frozen=True)
class LowerToLoops(ModulePass):
    """taps.map { taps.gather }  ->  for r, c, p, q: for i, j: sum += weight * map[c, y, x].

    With `wide`, gradients are summed in float64 throughout: a GPU has no fallback for crowded pixels.
    """

    name = "roi-to-loops"

    wide: bool = False

    def lowering(self) -> "LoopLowering":
        """A subclass of this pass may lower plans and tensor ops in its own way."""
        return LoopLowering(self.wide)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = expect_stage(op, "taps", self.name)
        _bufferize_arguments(function)
        lowering = self.lowering()
        _put_plans_last(function)
        _sum_in_blocks(function)
        for is_plan, ops in groupby(list(function.body.block.ops), lambda op: isinstance(op, taps.PlanOp)):
            if is_plan:
                lowering.build_plans(list(ops))
            else:
                for tensor_op in ops:
                    lowering.lower(tensor_op)
        for plan in lowering.plans:
            Rewriter.erase_op(plan.owner)  # type: ignore[arg-type]
        for read in [op for op in function.walk() if isinstance(op, taps.ReadOp)]:
            with building(read):
                replace(read, [Buffer(read.tensor)[list(map(Value, read.at))]])
        function.update_function_type()
        simplify(function)
        make_labels_unique(list(function.body.block.ops))


def _sum_in_blocks(function: func.FuncOp) -> None:
    """For sums that are long, or may be."""
    for op in reversed(walk(function)):
        if isinstance(op, scf.ForOp) and known_int(op.ub) not in range(SUM_BLOCK + 1) and any(sums_of(op)):
            split(op, SUM_BLOCK, axis_of(op).part("block"), axis_of(op))


def _bufferize_arguments(function: func.FuncOp) -> None:
    """Strides say less than layouts do, so the function keeps the layouts for its callers."""
    layouts = []
    for argument in function.args:
        if not isinstance(argument.type, TensorType):
            layouts.append("scalar")
            continue
        shape, layout = shape_of(argument), layout_of(argument)
        unit_axis = unit_stride_axis(layout, len(shape))
        strides = tuple(1 if axis == unit_axis else None for axis in range(len(shape)))
        if layout in DENSE_LAYOUTS:
            strides = simd.dense_strides(shape, memory_order(argument))
        Rewriter.replace_value_with_new_type(argument, simd.buffer_type(element_of(argument), shape, strides))
        layouts.append(layout)
    if layouts:
        function.attributes["layouts"] = to_attribute(layouts)


def _put_plans_last(function: func.FuncOp) -> None:
    """Just before their first user, the plans of rows and columns are neighbours, and share a nest."""
    block, moved = function.body.block, set()
    for op in list(block.ops):
        for plan in (
            plan.owner for user in op.walk() if isinstance(user, taps.ApplyOp) for plan in user.plans
        ):
            if isinstance(plan, Operation) and plan not in moved:
                moved.add(plan)
                block.insert_op_before(block.detach_op(plan), op)


class LoopLowering:
    """Lowers one function's tensor ops, in order."""

    def __init__(self, wide: bool = False):
        self.wide = wide
        self.plans: dict[SSAValue, Plan] = {}

    def plan_for(self, op: taps.PlanOp) -> Plan:
        if can_store(op):
            return StoredPlan(op)
        return Plan(op) if op.unwindowed is None else InlinePlan(op)

    def build_plans(self, ops: list[Operation]) -> None:
        plan_ops = [op for op in ops if isinstance(op, taps.PlanOp)]
        for boxes, group in groupby(plan_ops, lambda op: op.rows):
            with building(ops[0]):
                plans = [self.plan_for(op) for op in group]
                with nest("plan", "plan"), loop(PLAN_BOX, "parallel", Value(boxes)) as box:
                    for plan in plans:
                        plan.build(box)
                        self.plans[plan.op.result] = plan
                for plan in plans:
                    plan.allow_spills()

    def lower(self, op: Operation) -> None:
        with building(op):
            match op:
                case taps.DimOp():
                    replace(op, [Buffer(op.tensor).size(op.option("axis"))])
                case taps.ReshapeOp():
                    sizes = list(map(Value, op.sizes))
                    replace(op, [Value(Buffer(op.tensor).reshaped(sizes, memory_order(op.result)).ssa)])
                case taps.ViewOp():
                    offsets, sizes = (list(map(Value, group)) for group in (op.offsets, op.sizes))
                    view = Buffer(op.tensor).view(offsets, sizes, op.option("steps"), op.option("axes"))
                    replace(op, [Value(view.ssa)])
                case taps.MapOp():
                    replace(op, list(map(Value, self.map(op))))
                case taps.TabulateOp():
                    replace(op, list(map(Value, self.tabulate(op))))
                case taps.AccumulateOp():
                    replace(op, list(map(Value, self.accumulate(op))))
                case taps.SerialOp():
                    replace(op, [Value(self.serial(op))])

    def serial(self, op: taps.SerialOp) -> SSAValue:
        result = Buffer.allocate(op.result.name_hint, element_of(op.result), list(map(Value, op.sizes)))
        with nest(op.option("label"), "serial"):
            clone(op.body.ops, {op.body.block.args[0]: result.ssa})
        return result.ssa

    def body(
        self, op: taps.DomainOp, loops: ExitStack, order: Sequence[int], kinds: Sequence[str]
    ) -> list[Value]:
        """Open the op's loops and copy its body in. Gives its indices, then what it yields."""
        mapping: ValueMap = {}
        arguments, end = op.body.block.args, terminator(op.body)
        for axis in order:
            position = loops.enter_context(loop(axes_of(op)[axis], kinds[axis], Value(op.sizes[axis])))
            mapping[arguments[axis]] = position.ssa
        clone((inner for inner in op.body.ops if inner is not end), mapping)
        return [Value(mapping.get(value, value)) for value in (*arguments, *end.operands)]

    def map(self, op: taps.MapOp) -> list[SSAValue]:
        sizes = list(map(Value, op.sizes))
        buffers = [Buffer.allocate(t.name_hint, element_of(t), sizes, memory_order(t)) for t in op.results]
        # The first failing row is the one to report.
        kind = "ordered" if any(isinstance(inner, simd.RequireOp) for inner in op.walk()) else "parallel"
        order = memory_order(op.results[0]) if op.results else range(len(sizes))
        with nest(op.option("label"), op.option("role")), ExitStack() as loops:
            values = self.body(op, loops, order, [kind] * len(sizes))
            for buffer, value in zip(buffers, values[len(sizes) :]):
                buffer[values[: len(sizes)]] = value
        self.expand_rows(op.prev_op, ())
        return [buffer.ssa for buffer in buffers]

    def tabulate(self, op: taps.TabulateOp) -> list[SSAValue]:
        buffers = allocate_results(op)
        with nest(op.option("label"), op.option("role")), ExitStack() as loops:
            self.body(op, loops, range(len(op.sizes)), ["parallel"] * len(op.sizes))
        assert op.prev_op is not None
        for inner in walk(op.prev_op):
            with building(inner):
                if isinstance(inner, taps.WriteOp):
                    buffers[inner.option("output")][list(map(Value, inner.at))] = Value(inner.value)
                    replace(inner)
                elif isinstance(inner, taps.PixelOp):
                    at = list(map(Value, (inner.channel, *inner.at)))
                    replace(inner, [Buffer.image(inner.maps, inner.image)[at].to(inner.result.type)])
        return [buffer.ssa for buffer in buffers]

    def accumulate(self, op: taps.AccumulateOp) -> list[SSAValue]:
        """Sums go to float32 buffers, which a narrower result is rounded from."""
        results, sums, crowding = allocate_results(op), [], None if self.wide else self.crowding_for(op)
        for result, tensor in zip(results, op.results):
            wide = arithmetic_type(result.element) if crowding else f64
            own = wide == result.element
            sums.append(
                result if own else Buffer.allocate("sums", wide, result.sizes(), memory_order(tensor))
            )
            _fill("clear", sums[-1], None)
        kinds = ["parallel" if axis in op.option("disjoint") else "accumulate" for axis in op.option("axes")]
        with nest(op.option("label")), ExitStack() as loops:
            self.body(op, loops, range(len(op.sizes)), kinds)
        self.expand_rows(op.prev_op, [buffer.ssa for buffer in sums])
        for result, wide_result in zip(results, sums):
            if result is not wide_result:
                _fill("round", result, wide_result)
        if crowding and any(buffer.element != f64 for buffer in sums):
            crowding(op, self.plans, results).emit()
        return [buffer.ssa for buffer in results]

    def crowding_for(self, op: taps.AccumulateOp) -> type[Crowding] | None:
        """What keeps its float32 sums accurate. With None, it is summed in float64 throughout."""
        add = only_add(op)
        plans = [self.plans[plan] for plan in add.plans] if isinstance(add, taps.ScatterOp) else []
        if add and adds_own_bin(op, add) and not any(isinstance(plan, InlinePlan) for plan in plans):
            return Crowding
        return CountedCrowding if plans and set(op.disjoint_axes()) <= {0, 1} else None

    def expand_rows(self, scope: Operation | None, sums: Sequence[SSAValue]) -> None:
        assert scope is not None
        for op in [op for op in scope.walk() if isinstance(op, taps.ApplyOp | taps.IndexedAddOp)]:
            scope.attributes["role"] = to_attribute(op.name.removeprefix("taps."))
            facts = Sampling("sum", "shared", "computed", (1, 1))
            if isinstance(op, taps.ApplyOp):
                facts = sampling_facts(op, [self.plans[plan] for plan in op.plans])
            scope.attributes["sampling"] = facts.attribute()
            with building(op):
                replace(op, self.expand(op, sums))

    def expand(self, op: taps.ApplyOp | taps.IndexedAddOp, sums: Sequence[SSAValue]) -> list[Value]:
        if isinstance(op, taps.IndexedAddOp):
            return _indexed_add(Buffer.image(sums, op.at[0]), list(map(Value, op.at[1:])), Value(op.value))
        row = MatrixRow(op, [self.plans[plan] for plan in op.plans])
        if isinstance(op, taps.GatherOp):
            return row.gather(Value(op.fill), with_argmax=len(op.results) == 2)
        assert isinstance(op, taps.ScatterOp)
        row.scatter(Value(op.value), sums, None if op.argmax is None else Value(op.argmax))
        return []


def sampling_facts(op: taps.ApplyOp, plans: Sequence[Plan]) -> Sampling:
    stored = [isinstance(plan, StoredPlan) for plan in plans]
    return Sampling(
        op.option("combiner"),
        op.option("channels") or "shared",
        "stored" if all(stored) else "mixed" if any(stored) else "computed",
        tuple(known_int(count) or 0 for plan in plans for count in plan.op.sample.counts),
        taps=len(plans[-1].op.sample.weights) or 1,
        groups=op.option("groups") or 1,
        per_bin=plans[0].op.lines is not None,
        windowed=not any(isinstance(plan, InlinePlan) for plan in plans),
        pictures=plans[0].op.unwindowed is not None,
        searches=isinstance(op, taps.ScatterOp) and bool(op.maps),
    )


def allocate_results(op: taps.AccumulateOp | taps.TabulateOp) -> list[Buffer]:
    sizes = map(Value, op.shapes)
    return [
        Buffer.allocate("gradient", element_of(y), [next(sizes) for _ in shape_of(y)], memory_order(y))
        for y in op.results
    ]


def only_add(op: taps.AccumulateOp) -> taps.ScatterOp | taps.IndexedAddOp | None:
    """The one op that adds, if the axes are (r, c, p, q), r picks the image and disjoint axes the channel."""
    adds = [inner for inner in op.body.ops if isinstance(inner, taps.ScatterOp | taps.IndexedAddOp)]
    indices = op.body.block.args
    if len(adds) != 1 or len(indices) != 4 or 1 not in op.disjoint_axes():
        return None

    def follows(value: SSAValue, allowed: Sequence[SSAValue]) -> bool:
        used = {value, *(v for source in sources_of([value], op) for v in inputs_of(source))}
        return used.intersection(indices) <= set(allowed)

    image, channel = adds[0].place()
    own = [indices[axis] for axis in op.disjoint_axes() if axis]
    return adds[0] if follows(image, indices[:1]) and follows(channel, own) else None


def adds_own_bin(op: taps.AccumulateOp, add: taps.ScatterOp | taps.IndexedAddOp) -> bool:
    """Whether bin (p, q) of box r uses row r of its plans, at bins p and q."""
    r, _, p, q = op.body.block.args
    return isinstance(add, taps.IndexedAddOp) or tuple(add.at) == (r, p, q)


def _indexed_add(image: Buffer, at: list[Value], value: Value) -> list[Value]:
    def add() -> list[Value]:
        image[at] = image[at] + value.to(image.element)
        return []

    # LLVM makes one comparison of the two, if it sees that the width is not negative.
    return branch((at[2] >= 0) & (at[2] < maximum(image.size(2), 0)), add)


def _fill(role: str, target: Buffer, source: Buffer | None) -> None:
    """Set a gapless buffer to zero, or to another of its layout."""
    size = product(target.sizes())
    with nest(role, role), loop("e", "parallel", size) as e:
        target.reshaped([size])[e] = source.reshaped([size])[e] if source else constant(0, target.element)
