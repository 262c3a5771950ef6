"""The schedule that a CPU kernel gets without asking. docs/schedules.md explains its recipes."""

from collections.abc import Container, Iterator

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.backend.targets import Target
from roicomp.ir.analysis import loops_in, nests_of, upper_bound
from roicomp.ir.builder import known_int
from roicomp.ir.program import function_of
from roicomp.ir.roles import axis_of, is_plan, is_sampling, role_of
from roicomp.passes.loops.unroll import Unroll
from roicomp.passes.tensors.add_at_argmax import AddAtArgmax, scatters_with_argmax
from roicomp.passes.tensors.collapse import Collapse
from roicomp.passes.tensors.fuse import Fuse
from roicomp.passes.tensors.inline import Inline
from roicomp.passes.tensors.inline_operands import InlineOperands, inlinable
from roicomp.passes.tensors.relayout import Relayout, planar_maps
from roicomp.passes.tensors.widen_sums import WidenSums
from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules import across_boxes, any_size, boxes, dots, groups, images, plain, points
from roicomp.schedules.boxes.lowering import scatters_a_maximum
from roicomp.schedules.boxes.scalar import to_argmax
from roicomp.schedules.recipes import MOST_UNROLLED, Nest, SamplingNest, Table, choose, passes_of
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import shape_of

SAMPLING_RECIPES: Table[SamplingNest] = (
    *any_size.RECIPES,
    (lambda nest: nest.role == "indexed_add", to_argmax),
    *images.RECIPES,
    *across_boxes.RECIPES,
    *groups.RECIPES,
    *points.RECIPES,
    *boxes.RECIPES,
)
"""For gathers and scatters, with the most particular conditions first."""

DOTS_RECIPES: Table[Nest] = (*points.DOTS_RECIPES, *dots.RECIPES)
"""For the gradients of geometries."""


def tensor_schedule(module: ModuleOp, variant: str) -> Iterator[ModulePass]:
    """The passes on the taps stage. Apply each before asking for the next."""
    yield Fuse()
    if inlinable(function_of(module)):
        yield InlineOperands()
    for op in [op for op in function_of(module).body.ops if isinstance(op, taps.MapOp)]:
        # Stored exponentials pay where a cache holds one map at a time, and no copy of the input exists yet.
        if role_of(op) == "exp" and (variant in ("tiny", "long") or _reads_a_copy(op)):
            yield Inline(op.option("label"))
    for each in [op for op in function_of(module).body.ops if isinstance(op, taps.FillOp)]:
        # Dot products want channels along memory, and all of them at once.
        channels = [shape_of(level)[1] or 0 for level in planar_maps(each)]
        if channels and channels[0] > dots.most_gathered_channels(each) and variant != "sparse":
            yield Relayout(each.option("label"))
    widens = variant == "crowded" and scatters_a_maximum(module)
    if variant in ("sparse", "crowded") and scatters_with_argmax(module):
        yield AddAtArgmax()
    if widens:
        yield WidenSums()
    yield Collapse()


def default_schedule(
    function: func.FuncOp, target: Target, variant: str, settled: Container[simd.NestOp] = ()
) -> Iterator[ModulePass]:
    """For all of a function's nests but the `settled` ones. Apply each pass before asking for the next."""
    yield from plain.joins([Nest(op, target, variant) for op in nests_of(function) if op not in settled])
    nests = [op for op in nests_of(function) if not is_plan(op) and op not in settled]
    unrolls = sum(map(is_sampling, nests)) <= MOST_UNROLLED
    # Sampling nests go first, since packing a gradient can do away with the nests that clear and round it.
    for op in sorted(nests, key=lambda op: not is_sampling(op)):
        if op.parent is None or any(upper_bound(loop.ub) == 0 for loop in loops_in(op)):
            continue
        nest = (SamplingNest if is_sampling(op) else Nest)(op, target, variant)
        passes = passes_of(_recipe_for(nest), nest)
        yield from (each for each in passes if unrolls or not isinstance(each, Unroll))
    # Last, since a plan that was placed has moved into the nest that reads it.
    for op in nests_of(function):
        nest = Nest(op, target, variant)
        yield from passes_of(_planning(nest), nest)


def _recipe_for(nest: Nest) -> Schedule:
    if isinstance(nest, SamplingNest):
        return choose(SAMPLING_RECIPES, nest)(nest)
    return choose(DOTS_RECIPES if nest.role == "dots" else plain.RECIPES, nest)(nest)


def _planning(nest: Nest) -> Schedule:
    """Plan a box's bins in vectors, and share the boxes among threads."""
    most = nest.target.vector_bits // 32
    bins = max((upper_bound(loop.ub) or most for loop in nest.loops if role_of(loop) == "bin"), default=0)
    lanes = min(power_of_two_above(bins), most)
    # The first sample finds its table empty, so most of its code folds away.
    few_samples = any(axis_of(loop) == "b_u" and known_int(loop.ub) == 2 for loop in nest.loops)
    schedule = Schedule().unroll("b_u") if few_samples and nest.role == "plan" and bins <= 4 else Schedule()
    schedule = schedule.vectorize("bin", lanes) if bins > 1 else schedule
    return schedule.parallelize("b") if nest.role == "plan" and nest.loop("box") else schedule


def _reads_a_copy(op: taps.MapOp) -> bool:
    sources = [read.tensor.owner for read in op.walk() if isinstance(read, taps.ReadOp)]
    sources = [each.tensor.owner if isinstance(each, taps.ReshapeOp) else each for each in sources]
    return any(isinstance(each, taps.MapOp) and role_of(each) == "copy" for each in sources)
