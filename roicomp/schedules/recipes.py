"""What default schedules are made of: the facts of a nest, and tables of (condition, recipe) over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from roicomp.backend.targets import Target
from roicomp.ir.analysis import (
    Access,
    Linear,
    accesses_in,
    index_of,
    is_image,
    loops_in,
    map_accesses,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.roles import BIN_AXES, BIN_ROLES, Sampling, axis_of, kind_of, role_of
from roicomp.passes.base import NestPass
from roicomp.passes.memory.results import is_rounded
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd

MOST_UNROLLED = 3
"""Unrolling triples a sampling nest's compile time, so a graph with more of them goes without."""
STREAM_MEGABYTES = 16
"""A larger result would leave the shared cache before it is read, so it bypasses the caches."""


class Nest:
    """A nest that is not yet scheduled, with its target and the size class of the call."""

    def __init__(self, op: simd.NestOp, target: Target, variant: str):
        self.op, self.target, self.variant = op, target, variant
        self.role, self.loops = role_of(op), loops_in(op)
        self.sparse = variant == "sparse"
        self.taps = map_accesses(op)
        """Its loads from feature maps, and its stores to their gradients."""

    @property
    def features(self) -> Buffer:
        return Buffer(self.taps[0].memref)

    @property
    def lanes(self) -> int:
        """The features in a vector, once they are widened for arithmetic."""
        return self.target.vector_bits // max(32, self.features.element.bitwidth)

    @property
    def has_own_image(self) -> bool:
        """Whether row r samples image r, as opposed to being a box with a batch index."""
        image, rows = self.features.ssa.owner, self.loop("box")
        return isinstance(image, simd.ImageOp) and rows is not None and image.index is index_of(rows)

    def loop(self, role: str) -> scf.ForOp | None:
        """The last loop that has this role."""
        return next((loop for loop in reversed(self.loops) if role_of(loop) == role), None)

    def length(self, role: str) -> int | None:
        """A bound on that loop: 1 if there is no such loop, and None if it is known only at run time."""
        return upper_bound(loop.ub) if (loop := self.loop(role)) else 1

    def stride(self, access: Access, role: str) -> list[int | None]:
        """The strides of the buffer's axes that a loop indexes directly, forwards or backwards."""
        position = (loop := self.loop(role)) and index_of(loop)
        axes = zip(access.indices, Buffer(access.memref).strides)
        return [stride for v, stride in axes if Linear.of(v).terms in ({position: 1}, {position: -1})]


class SamplingNest(Nest):
    """A gather, a scatter or an indexed add."""

    def __init__(self, op: simd.NestOp, target: Target, variant: str):
        super().__init__(op, target, variant)
        self.facts = Sampling.of(op)
        self.scatters = self.role != "gather"
        self.stored = self.facts.plan == "stored"
        self.adaptive = self.facts.samples[-1] == 0
        self.has_argmax = any(kind_of(loop) == "ordered" for loop in self.loops)

        self.channels, self.rows, self.columns = (
            self.length(role) or 1 for role in ("channel", "bin_row", "bin_column")
        )
        self.position_sensitive = self.facts.channels == "bin" and self.rows * self.columns > 1
        outer = [f for f in self.loops if not f.iter_args and role_of(f) not in ("tap_row", "tap_column")]
        self.outer = list(map(axis_of, outer))
        """The loops over the nest's own elements, as opposed to taps and fused reductions."""
        kept = BIN_ROLES.intersection(map(role_of, outer))
        self.keeps_bins, self.reduces_bins = kept == BIN_ROLES, not kept
        self.is_whole = {axis.role for axis in self.outer} == {axis.role for axis in BIN_AXES}
        """Whether it runs over just the elements of the op's own result."""

        self.line = self.lanes * 512 // target.vector_bits
        """The numbers in a cache line."""

    @cached_property
    def maps_channels_last(self) -> bool:
        return all(self.stride(access, "channel") == [1] for access in self.taps)

    @cached_property
    def bins_channels_last(self) -> bool:
        """Of the result, the cotangent or any other array with an element for each bin."""
        return any(
            self.stride(access, "channel") == [1] and any(self.stride(access, role) for role in BIN_ROLES)
            for access in accesses_in(self.op)
            if self.stride(access, "box") and not is_image(access.memref)
        )

    @cached_property
    def rounded(self) -> bool:
        """Whether a scatter adds to sums that are wider than its result."""
        return self.scatters and is_rounded(self.op)

    def order(self, *first: str) -> list[str]:
        """These axes, then the outer ones that are neither boxes nor channels."""
        rest = [axis for axis in self.outer if axis.role not in ("box", "channel") and axis not in first]
        return [*first, *rest]


N = TypeVar("N", bound=Nest)
Recipe = Callable[[N], Schedule]
Table = Sequence[tuple[Callable[[N], object], Recipe[N]]]
"""The first row whose condition holds gives the recipe."""


def always(nest: Nest) -> bool:
    return True


def choose(table: Table[N], nest: N) -> Recipe[N]:
    return next(recipe for condition, recipe in table if condition(nest))


@dataclass(frozen=True)
class _Optional(ModulePass):
    name = "optional"

    step: NestPass

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        raise AssertionError("passes_of unwraps an optional step")


def optional(steps: Schedule) -> Schedule:
    """Steps for the arrays that a graph may or may not have fused into a nest: staging, fetching, streaming.

    Each is left out if the nest has nothing for it. Any other step that does not apply is an error.
    """
    return Schedule(tuple(_Optional(each) for each in steps if isinstance(each, NestPass)))


def passes_of(schedule: Schedule, nest: Nest) -> Iterator[ModulePass]:
    """A recipe's steps, aimed at its nest. Apply each before asking for the next."""
    for each in schedule:
        step = each.step if isinstance(each, _Optional) else each
        assert isinstance(step, NestPass)
        if step is each or step.matches(nest.op):
            yield replace(step, on=nest.op.option("label"))
