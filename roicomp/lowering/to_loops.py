"""The second lowering: tensors become buffers, and each map, plan and accumulate a plain scalar nest."""

import math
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

from roicomp.errors import ScheduleError
from roicomp.ir.buffers import Buffer, nest
from roicomp.ir.builder import INDEX, building, known_int
from roicomp.ir.dsl import Value, arithmetic_type, constant, loop, maximum, product, when, wrap
from roicomp.ir.program import expect_stage, make_labels_unique
from roicomp.ir.reductions import sums_of
from roicomp.ir.rewriting import ValueMap, clone, replace, split
from roicomp.ir.roles import PLAN_BOX, Sampling, axes_of, axis_of
from roicomp.ir.simplify import simplify
from roicomp.lowering.loops.accumulation import adds_own_bin, only_add
from roicomp.lowering.loops.crowding import Census
from roicomp.lowering.loops.matrix_row import MOST_VISITED, MatrixRow, argmax_of
from roicomp.lowering.loops.plans import SHORT, InlinePlan, Plan, StoredPlan, can_store
from roicomp.lowering.loops.table_plan import TablePlan
from roicomp.lowering.loops.tap_census import TapCensus
from roicomp.lowering.loops.window_census import ArgmaxCensus, WindowCensus
from roicomp_dialects import simd, taps
from roicomp_dialects.roi.types import DENSE_LAYOUTS, layout_of, memory_order, unit_stride_axis
from roicomp_dialects.syntax import element_of, shape_of, to_attribute, walk

MOST_SHORT = math.isqrt(MOST_VISITED)
"""A larger bin finds its argmax by dividing by its own count, which must not have been rounded up."""
SUM_BLOCK = 4096
"""A longer sum is taken in blocks of this many terms."""


@dataclass(frozen=True)
class LowerToLoops(ModulePass):
    """taps.map { taps.gather }  ->  for r, c, p, q: for i, j: sum += weight * map[c, y, x].

    With `wide`, gradients are summed in float64 throughout: a GPU has no fallback for crowded pixels.
    With `computed`, no taps are stored: each is worked out where it is used.
    With `direct`, the gradient of a maximum goes straight to its argmax, in large bins or on few channels.
    A box whose bins have at most `short` taps along an axis is stored padded to one length, so it can unroll.
    """

    name = "roi-to-loops"

    wide: bool = False
    computed: bool = False
    direct: bool = False
    short: int = SHORT

    def lowering(self) -> "LoopLowering":
        """A subclass of this pass may lower plans and tensor ops in its own way."""
        return LoopLowering(self.wide, self.computed, self.direct, self.short)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = expect_stage(op, "taps", self.name)
        if self.short not in range(1, MOST_SHORT + 1):
            raise ScheduleError(f"{self.spec()}: short must be from 1 to {MOST_SHORT}")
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
        _lower_reads(function)
        function.update_function_type()
        simplify(function)
        make_labels_unique(list(function.body.block.ops))


def _lower_reads(function: func.FuncOp) -> None:
    for op in [op for op in walk(function) if isinstance(op, taps.ReadOp | taps.PixelOp)]:
        with building(op):
            if isinstance(op, taps.ReadOp):
                replace(op, [Buffer(op.tensor)[wrap(op.at)]])
            else:
                replace(op, [Buffer.image(op.maps, op.image)[wrap((op.channel, *op.at))].to(op.result.type)])


def _sum_in_blocks(function: func.FuncOp) -> None:
    """Split each sum that is long, or may be, so that its rounding error stays small."""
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
    """Move each plan to just before its first user, so that those of rows and columns can share a nest."""
    block, moved = function.body.block, set()
    for op in list(block.ops):
        users = [inner for inner in walk(op) if isinstance(inner, taps.ApplyOp)]
        for plan in (plan.owner for user in users for plan in user.plans):
            if isinstance(plan, Operation) and plan not in moved:
                moved.add(plan)
                block.insert_op_before(block.detach_op(plan), op)


class LoopLowering:
    """Lowers one function's tensor ops, in order."""

    def __init__(self, wide: bool = False, computed: bool = False, direct: bool = False, short: int = SHORT):
        self.wide, self.computed, self.direct, self.short = wide, computed, direct, short
        self.plans: dict[SSAValue, Plan] = {}

    def plan_for(self, op: taps.PlanOp) -> Plan:
        if all(isinstance(use.operation, taps.IndexedAddOp) for use in op.result.uses):
            return InlinePlan(op)
        if can_store(op) and not self.computed:
            return TablePlan(op, self.short)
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
            if isinstance(op, taps.DimOp):
                replace(op, [Buffer(op.tensor).size(op.option("axis"))])
            elif (buffers := self.buffers_for(op)) is not None:
                replace(op, [Value(buffer.ssa) for buffer in buffers])

    def buffers_for(self, op: Operation) -> list[Buffer] | None:
        """Emit the code of an op that gives tensors. None for any other op."""
        match op:
            case taps.ReshapeOp():
                return [Buffer(op.tensor).reshaped(wrap(op.sizes), memory_order(op.result))]
            case taps.ViewOp():
                offsets, sizes = wrap(op.offsets), wrap(op.sizes)
                return [Buffer(op.tensor).view(offsets, sizes, op.option("steps"), op.option("axes"))]
            case taps.MapOp():
                return self.map(op)
            case taps.AccumulateOp():
                return self.accumulate(op)
            case taps.FillOp():
                return self.fill(op)
        return None

    def fill(self, op: taps.FillOp) -> list[Buffer]:
        results = allocate_results(op)
        with nest(op.option("label"), op.option("role")):
            clone(op.body.ops, {argument: y.ssa for argument, y in zip(op.body.block.args, results)})
        return results

    def map(self, op: taps.MapOp) -> list[Buffer]:
        sizes = wrap(op.sizes)
        buffers = [Buffer.allocate(t.name_hint, element_of(t), sizes, memory_order(t)) for t in op.results]
        # The first failing row is the one to report.
        kind = "ordered" if any(isinstance(inner, simd.RequireOp) for inner in op.walk()) else "parallel"
        self.expand_rows(_emit_nest(op, [kind] * len(sizes), buffers), ())
        return buffers

    def accumulate(self, op: taps.AccumulateOp) -> list[Buffer]:
        """Sums are float32 if a census keeps them accurate. A narrower result is rounded from them."""
        results, sums = allocate_results(op), []
        census = None if self.wide else self.census_of(op, results)
        for result, tensor in zip(results, op.results):
            wide, order = arithmetic_type(result.element) if census else f64, memory_order(tensor)
            sums.append(
                result if wide == result.element else Buffer.allocate("sums", wide, result.sizes(), order)
            )
            _assign("clear", sums[-1], None)
        kinds = ["parallel" if axis in op.option("disjoint") else "accumulate" for axis in op.option("axes")]
        targets = sums
        if any(isinstance(inner, taps.IndexedAddOp) for inner in op.body.ops):
            targets = [_in_one_row(buffer, memory_order(tensor)) for buffer, tensor in zip(sums, op.results)]
        self.expand_rows(_emit_nest(op, kinds), [buffer.ssa for buffer in targets])
        for result, wide_result in zip(results, sums):
            if result is not wide_result:
                _assign("round", result, wide_result)
        if census and any(buffer.element != f64 for buffer in sums):
            census.emit()
        return results

    def census_of(self, op: taps.AccumulateOp, results: Sequence[Buffer]) -> Census | None:
        if (add := only_add(op)) is None:
            return None
        plans = [self.plans[plan] for plan in add.plans]
        if isinstance(add, taps.IndexedAddOp):
            return ArgmaxCensus(op, add, plans, results)
        if adds_own_bin(op, add) and not any(isinstance(plan, InlinePlan) for plan in plans):
            return WindowCensus(op, add, plans, results)
        return TapCensus(op, add, plans, results) if set(op.disjoint_axes()) <= {0, 1} else None

    def expand_rows(self, scope: Operation, sums: Sequence[SSAValue]) -> None:
        """Turn a nest's gathers and scatters into loops over taps, and note their facts on the nest."""
        for op in [op for op in scope.walk() if isinstance(op, taps.ApplyOp)]:
            scope.attributes["role"] = to_attribute(op.name.removeprefix("taps."))
            scope.attributes["sampling"] = sampling_facts(
                op, [self.plans[plan] for plan in op.plans]
            ).attribute()
            with building(op):
                replace(op, self.expand(op, sums))

    def expand(self, op: taps.ApplyOp, sums: Sequence[SSAValue]) -> list[Value]:
        if isinstance(op, taps.IndexedAddOp):
            _indexed_add(op, Buffer.image(sums, op.image))
            return []
        row = MatrixRow(op, [self.plans[plan] for plan in op.plans], self.direct)
        if isinstance(op, taps.GatherOp):
            return row.gather(Value(op.fill), with_argmax=len(op.results) == 2)
        assert isinstance(op, taps.ScatterOp)
        row.scatter(Value(op.value), sums, argmax_of(op))
        return []


def _emit_nest(op: taps.DomainOp, kinds: Sequence[str], results: Sequence[Buffer] = ()) -> Operation:
    """The op's loops around a copy of its body. It stores what that yields to `results`, in memory order."""
    mapping: ValueMap = {}
    indices, (*body, end) = op.body.block.args, op.body.ops
    with nest(op.option("label"), op.option("role")), ExitStack() as loops:
        for axis in memory_order(op.results[0]) if results else range(len(kinds)):
            position = loops.enter_context(loop(axes_of(op)[axis], kinds[axis], Value(op.sizes[axis])))
            mapping[indices[axis]] = position.ssa
        clone(body, mapping)
        for buffer, value in zip(results, end.operands):
            buffer[wrap(mapping[index] for index in indices)] = Value(mapping.get(value, value))
    assert op.prev_op is not None
    return op.prev_op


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


def allocate_results(op: taps.AccumulateOp | taps.FillOp) -> list[Buffer]:
    sizes = map(Value, op.shapes)
    return [
        Buffer.allocate(
            y.name_hint or "gradient", element_of(y), [next(sizes) for _ in shape_of(y)], memory_order(y)
        )
        for y in op.results
    ]


def _in_one_row(maps: Buffer, order: Sequence[int]) -> Buffer:
    """Where an argmax is a column."""
    images, channels, height, width = maps.sizes()
    return maps.reshaped([images, channels, constant(1), height * width], order)


def _indexed_add(op: taps.IndexedAddOp, image: Buffer) -> None:
    assert op.argmax
    at = Value(op.channel), constant(0), Value(op.argmax).to(INDEX)
    # LLVM makes one comparison of the two, if it sees that the width is not negative.
    with when((at[2] >= 0) & (at[2] < maximum(image.size(2), 0))):
        image[at] = image[at] + Value(op.value).to(image.element)


def _assign(role: str, target: Buffer, source: Buffer | None) -> None:
    """Set a gapless buffer to zero, or to the elements of another that has its layout."""
    size = product(target.sizes())
    with nest(role, role), loop("e", "parallel", size) as e:
        target.reshaped([size])[e] = source.reshaped([size])[e] if source else constant(0, target.element)
