"""What scheduling passes share: finding their loops, and refusing with a reason."""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields
from typing import ClassVar, NoReturn

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.utils.hints import isa, type_repr

from roicomp.errors import ScheduleError
from roicomp.ir.analysis import loops_in, nests_of
from roicomp.ir.builder import known_int
from roicomp.ir.program import expect_stage, function_of, stage_of
from roicomp.ir.roles import axis_of, is_sampling, role_of
from roicomp.ir.simplify import simplify
from roicomp.lowering.to_loops import LowerToLoops
from roicomp.lowering.to_taps import LowerToTaps
from roicomp_dialects import simd
from roicomp_dialects.syntax import enclosing, walk

STAGES = ("roi", "taps", "loops")
MAX_OPS = 50_000
"""In one nest. Past this, LLVM takes minutes."""


def lowerings_to(stage: str, module: ModuleOp) -> Iterator[ModulePass]:
    """The lowerings that a module still needs to reach a stage."""
    yield from (LowerToTaps(), LowerToLoops())[STAGES.index(stage_of(module)) : STAGES.index(stage)]


def lower_to(stage: str, ctx: Context, module: ModuleOp) -> None:
    for lowering in lowerings_to(stage, module):
        lowering.apply(ctx, module)


@dataclass(frozen=True)
class SchedulingPass(ModulePass):
    """Checks its options, and refuses with a reason."""

    def check_options(self) -> None:
        """Refuse options that can never work."""

    def check(self) -> None:
        for option in fields(self):
            if not isa(value := getattr(self, option.name), option.type):  # type: ignore[arg-type]
                raise ScheduleError(
                    f"{self.name}: {option.name} must be {type_repr(option.type)}, got {value!r}"
                )
            if value == () and option.default is MISSING:
                self.refuse("name one or more axes")
        self.check_options()

    def refuse(self, reason: str) -> NoReturn:
        raise ScheduleError(f"{self.spec()}: {reason}")

    def check_range(self, option: str, low: int, high: int) -> None:
        value = getattr(self, option)
        if value is not None and (isinstance(value, bool) or not low <= value <= high):
            self.refuse(f"{option} must be an int from {low} to {high}, got {value!r}")


@dataclass(frozen=True)
class TapsPass(SchedulingPass):
    """Rewrites the function on the taps stage. An earlier stage is lowered first."""

    stage: ClassVar[str] = "taps"

    def rewrite(self, function: func.FuncOp) -> None:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.check()
        lower_to("taps", ctx, op)
        function = expect_stage(op, "taps", self.name)
        self.rewrite(function)
        simplify(function)


@dataclass(frozen=True)
class NestPass(SchedulingPass):
    """Rewrites every nest that it matches, or the one labelled `on`. Earlier stages are lowered first."""

    stage: ClassVar[str] = "loops"

    NEEDS: ClassVar[str] = ""
    """What a nest needs to match, beyond its axes."""

    on: str | None = field(default=None, kw_only=True)

    def needs(self) -> tuple[str, ...]:
        """The axes that a nest must have to match."""
        return ()

    def matches(self, nest: simd.NestOp) -> bool:
        return set(self.needs()) <= set(map(axis_of, loops_in(nest)))

    def select(self, nests: list[simd.NestOp]) -> list[simd.NestOp]:
        return list(filter(self.matches, nests))

    def rewrite(self, nest: simd.NestOp) -> None:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.check()
        lower_to("loops", ctx, op)
        nests = nests_of(function_of(op))
        named = [nest for nest in nests if self.on in (None, nest.option("label"))]
        matched = self.select(named)
        if not matched:
            listing = "; ".join(map(_describe, named or nests))
            self.refuse(f"no nest matches. {self.why_none(named)}The nests and their axes are: {listing}")
        for nest in matched:
            self.rewrite(nest)
            simplify(nest)

    def why_none(self, nests: list[simd.NestOp]) -> str:
        if not nests:
            return f"None has the label {self.on}. "
        lacks = {nest: [axis for axis in self.needs() if axis not in _axes(nest)] for nest in nests}
        if near := [nest for nest in nests if not lacks[nest]]:
            return "".join(dict.fromkeys(map(self.why_not, near)))
        nest = min(nests, key=lambda nest: (len(lacks[nest]), not is_sampling(nest)))
        axis, last = lacks[nest][0], nest.body.block.last_op
        if f"{axis}_o" in _axes(nest):
            return f"In {nest.option('label')}, {axis} is already tiled. Name {axis}_o or {axis}_i. "
        if isinstance(last, simd.ParallelOp) and axis in last.option("axis").split("*"):
            return f"In {nest.option('label')}, threads already share {axis}. Apply this before parallelize. "
        return f"The nearest, {nest.option('label')}, has no loop {axis}. "

    def why_not(self, nest: simd.NestOp) -> str:
        """Why a nest that has the axes does not match."""
        return self.NEEDS

    def check_growth(self, op: Operation, copies: int) -> None:
        nest = enclosing(op, simd.NestOp) or op
        if len(walk(op)) * (copies - 1) + len(walk(nest)) > MAX_OPS:
            self.refuse(f"the nest would pass {MAX_OPS} ops. Make fewer copies of the loop's body")

    def loops(self, nest: Operation, axis: str) -> list[scf.ForOp]:
        """A nest's loops over an axis, innermost and last first, so that rewriting one keeps the rest."""
        found = [loop for loop in loops_in(nest) if axis_of(loop) == axis]
        if any(known_int(loop.lb) != 0 or known_int(loop.step) != 1 for loop in found):
            self.refuse(f"loop {axis} must run from 0 in steps of 1")
        return found[::-1]

    def only_loop(self, nest: simd.NestOp, axis: str) -> scf.ForOp:
        return self._only(nest, self.loops(nest, axis), axis)

    def loop_over(self, nest: simd.NestOp, role: str) -> scf.ForOp:
        """The nest's one loop that has this role."""
        axes = dict.fromkeys(axis_of(loop) for loop in loops_in(nest) if role_of(loop) == role)
        found = [loop for axis in axes for loop in self.loops(nest, axis) if role_of(loop) == role]
        return self._only(nest, found, " and ".join(axes) or simd.LOOP_ROLES[role])

    def _only(self, nest: simd.NestOp, found: list[scf.ForOp], axis: str) -> scf.ForOp:
        if len(found) != 1:
            self.refuse(
                f"{nest.option('label')} has {len(found)} loops over {axis}. Apply this before they split"
            )
        return found[0]


def _axes(nest: simd.NestOp) -> list[str]:
    return list(dict.fromkeys(map(axis_of, loops_in(nest))))


def _describe(nest: simd.NestOp) -> str:
    return f"{nest.option('label')} ({', '.join(_axes(nest))})"
