"""The schedules that users get without asking. Each nest is scheduled by what it reads and writes."""

from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.backend.targets import Target
from roicomp.ir.analysis import loops_in, map_accesses, nests_of, upper_bound
from roicomp.ir.program import function_of
from roicomp.ir.roles import axis_of, is_plan, role_of
from roicomp.passes import (
    Collapse,
    ExpandCopies,
    Fuse,
    Inline,
    Pack,
    Parallelize,
    Prefetch,
    Stream,
    Unroll,
    Vectorize,
)
from roicomp.passes.base import NestPass
from roicomp.passes.vectorize import power_of_two_above
from roicomp.schedules.box_nests import BoxNest
from roicomp.schedules.plain_nests import joins, plain_schedule
from roicomp_dialects import simd, taps

WHERE_POSSIBLE = (Pack, Prefetch, ExpandCopies, Stream)
MOST_UNROLLED = 3
"""Unrolling triples a box nest's compile time, which a graph with more of them would feel."""


def tensor_schedule(module: ModuleOp, variant: str) -> Iterator[ModulePass]:
    """The passes on the taps stage. Apply each before asking for the next."""
    yield Fuse()
    uncached = variant in ("tiny", "long")  # there no cache would hold one map at a time
    for op in [op for op in function_of(module).body.ops if isinstance(op, taps.MapOp)]:
        # Beside a copy of the input, the threads' masses could be a second.
        if role_of(op) == "exp" and (uncached or _reads_a_copy(op)):
            yield Inline(op.option("label"))
    yield Collapse()


def default_schedule(function: func.FuncOp, target: Target, variant: str) -> Iterator[ModulePass]:
    """For a function whose nests are still plain. Apply each pass before asking for the next."""
    yield from joins(function, variant)
    plain = [nest for nest in nests_of(function) if not is_plan(nest)]
    unrolling = sum(map(_has_maps, plain)) <= MOST_UNROLLED
    # Box nests go first, since packing a gradient can do away with the nests that clear and round it.
    for nest in sorted(plain, key=lambda nest: not _has_maps(nest)):
        if nest.parent is None or any(upper_bound(loop.ub) == 0 for loop in loops_in(nest)):
            continue
        if _has_maps(nest):
            chosen = BoxNest(nest, target, variant).schedule()
        else:
            chosen = plain_schedule(nest, target, variant)
        for each in chosen:
            assert isinstance(each, NestPass)
            useless = isinstance(each, WHERE_POSSIBLE) and not each.matches(nest)
            if not useless and (unrolling or not isinstance(each, Unroll)):
                yield replace(each, on=nest.option("label"))
    # Last, since a plan that was placed has no nest left.
    for nest in nests_of(function):
        loops = [loop for loop in loops_in(nest) if axis_of(loop) == "bin"]
        if (bins := max((upper_bound(loop.ub) or 0 for loop in loops), default=0)) > 1:
            lanes = min(power_of_two_above(bins), target.vector_bits // 32)
            yield Vectorize("bin", lanes, on=nest.option("label"))
        if _plans_boxes(nest):
            yield Parallelize(("b",), on=nest.option("label"))


def _reads_a_copy(op: taps.MapOp) -> bool:
    sources = [read.tensor.owner for read in op.walk() if isinstance(read, taps.ReadOp)]
    sources = [each.tensor.owner if isinstance(each, taps.ReshapeOp) else each for each in sources]
    return any(isinstance(each, taps.MapOp) and role_of(each) == "copy" for each in sources)


def _plans_boxes(nest: simd.NestOp) -> bool:
    return is_plan(nest) and any(axis_of(loop) == "b" for loop in loops_in(nest))


def _has_maps(nest: simd.NestOp) -> bool:
    return bool(map_accesses(nest))
