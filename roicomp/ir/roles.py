"""What the lowering declares about loops and nests, so that no pass has to guess it back.

A name or a label is the user's handle and means nothing to the compiler. Passes and schedules read roles.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, Self

from xdsl.dialects import scf
from xdsl.dialects.builtin import DictionaryAttr
from xdsl.ir import Operation

from roicomp_dialects import simd, taps
from roicomp_dialects.syntax import from_attribute, to_attribute


class Axis(str):
    """A loop's name, with its role: one of `simd.LOOP_ROLES`. A plain `str` names a loop that has none."""

    role: str | None

    def __new__(cls, name: str, role: str | None = None) -> Self:
        axis = super().__new__(cls, name)
        axis.role = role
        return axis

    def part(self, suffix: str) -> "Axis":
        """The axis of a loop that this one is split into."""
        return Axis(f"{self}_{suffix}", self.role)


BOX, CHANNEL, GROUP = Axis("r", "box"), Axis("c", "channel"), Axis("g", "group")
BIN_ROW, BIN_COLUMN = Axis("p", "bin_row"), Axis("q", "bin_column")
TAP_ROW, TAP_COLUMN = Axis("i", "tap_row"), Axis("j", "tap_column")
BIN_AXES, TAP_AXES = (BOX, CHANNEL, BIN_ROW, BIN_COLUMN), (TAP_ROW, TAP_COLUMN)
BIN_ROLES = frozenset({"bin_row", "bin_column"})

PLAN_BOX, PLAN_BIN = Axis("b", "box"), Axis("bin", "bin")

IMAGE, FIELD = Axis("n", "image"), Axis("f", "channel")
CHUNK, PIXEL = Axis("u", "chunk"), Axis("s", "pixel")


def role_of(op: Operation) -> str | None:
    """The role of a loop, a nest or a map, if it has one."""
    return from_attribute(op.attributes.get("role"))


def axis_of(loop: scf.ForOp) -> Axis:
    return Axis(from_attribute(loop.attributes.get("axis")) or "?", role_of(loop))


def set_axis(loop: scf.ForOp, axis: str) -> None:
    loop.attributes["axis"] = to_attribute(str(axis))
    if isinstance(axis, Axis) and axis.role:
        loop.attributes["role"] = to_attribute(axis.role)


def kind_of(loop: scf.ForOp) -> str:
    kind = from_attribute(loop.attributes.get("kind"))
    return kind if kind in simd.LOOP_KINDS else "ordered"


def is_plan(op: Operation) -> bool:
    return isinstance(op, simd.NestOp) and role_of(op) == "plan"


def is_sampling(nest: simd.NestOp) -> bool:
    return role_of(nest) in ("gather", "scatter", "indexed_add")


def axes_of(op: taps.DomainOp) -> list[Axis]:
    names = op.option("axes") or ()
    return [Axis(name, role or None) for name, role in zip(names, op.option("roles") or [None] * len(names))]


def declared(axes: Sequence[str]) -> dict[str, list[str] | None]:
    """The attributes by which a `taps.map` or `taps.accumulate` names its axes and gives their roles."""
    roles = [getattr(axis, "role", None) or "" for axis in axes]
    return {"axes": list(map(str, axes)) or None, "roles": roles if any(roles) else None}


@dataclass(frozen=True)
class Sampling:
    """The facts of a nest that applies a plan or its transpose."""

    combiner: str
    channels: str
    """As in `SamplingDef`: whether channels share their taps, or have them by "bin" or by "group"."""
    plan: Literal["stored", "computed", "mixed"]
    """Whether taps are read from tables, are worked out where they are used, or differ so by axis."""
    samples: tuple[int, ...]
    """A bin's samples down and across, with 0 for a number that is known only at run time."""
    taps: int = 1
    """The taps of one sample: along the columns, if the plan is separable."""
    groups: int = 1
    """The groups of channels, each of which has taps of its own."""
    per_bin: bool = False
    """Whether a separable plan differs from one line of bins to the next."""
    windowed: bool = True
    """Whether the window of pixels that each box taps is known, and declared by `simd.within`."""
    pictures: bool = False
    """Whether a row's bins are the pixels of a whole picture, rather than the few of a pooled box."""
    searches: bool = False
    """Whether a scatter reads the features too, to find each bin's argmax again."""

    def attribute(self) -> DictionaryAttr:
        return DictionaryAttr({name: to_attribute(value) for name, value in asdict(self).items()})

    @classmethod
    def of(cls, nest: simd.NestOp) -> Self:
        assert nest.sampling is not None
        return cls(**{name: from_attribute(value) for name, value in nest.sampling.data.items()})
