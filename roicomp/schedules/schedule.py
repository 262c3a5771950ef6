"""`Schedule`: an immutable sequence of xDSL passes, built by chaining."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from xdsl.passes import ModulePass, PassPipeline
from xdsl.utils.exceptions import ArgSpecParseError

from roicomp.errors import ArgumentTypeError, ScheduleError
from roicomp.passes.base import NestPass
from roicomp.schedules import registry as passes


def is_ours(each: ModulePass) -> bool:
    return type(each).__module__.startswith("roicomp.")


@dataclass(frozen=True, eq=False)
class Schedule:
    """`Schedule()` is the plain scalar nest, and each method gives a schedule with one more pass.

    A pass applies to every nest with the axes it names, or to the nest labelled `on`. `str()` gives a
    pipeline for `roicomp opt -p` and `Schedule.parse`; `repr()` gives Python code. See docs/schedules.md.
    """

    passes: tuple[ModulePass, ...] = ()

    def then(self, *more: "ModulePass | Schedule") -> "Schedule":
        """Add passes or schedules. A pass sees the loops stage, unless its `stage` names another."""
        added: list[ModulePass] = []
        for item in more:
            if not isinstance(item, ModulePass | Schedule):
                raise ArgumentTypeError(
                    f"then() takes instances of xDSL's ModulePass, or schedules; got {item!r}"
                )
            added += item.passes if isinstance(item, Schedule) else [item]
        for each in added:
            if isinstance(each, NestPass):
                each.check()
        return Schedule((*self.passes, *added))

    def fuse(self) -> "Schedule":
        return self.then(passes.Fuse())

    def inline(self, label: str) -> "Schedule":
        return self.then(passes.Inline(label))

    def collapse(self) -> "Schedule":
        return self.then(passes.Collapse())

    def widen_sums(self) -> "Schedule":
        return self.then(passes.WidenSums())

    def join(self, *axes: str, on: str | None = None) -> "Schedule":
        return self.then(passes.Join(axes, on=on))

    def tile(self, axis: str, size: int, *, on: str | None = None) -> "Schedule":
        return self.then(passes.Tile(axis, size, on=on))

    def interchange(self, *axes: str, on: str | None = None) -> "Schedule":
        return self.then(passes.Interchange(axes, on=on))

    def sort(self, band: int | None = None, *, on: str | None = None) -> "Schedule":
        return self.then(passes.Sort(band, on=on))

    def group(
        self, band: int | None = None, *, parts: int | None = None, on: str | None = None
    ) -> "Schedule":
        return self.then(passes.Group(band, parts=parts, on=on))

    def place_plan(self, at: str = "r", *, on: str | None = None) -> "Schedule":
        return self.then(passes.PlacePlan(at, on=on))

    def pack(self, buffers: str, at: str, inner: str = "c_i", *, on: str | None = None) -> "Schedule":
        return self.then(passes.Pack(buffers, at, inner, on=on))

    def separate(self, at: str, widest: int | None = None, *, on: str | None = None) -> "Schedule":
        return self.then(passes.Separate(at, widest, on=on))

    def unroll(
        self, *axes: str, factor: int | None = None, at: str | None = None, on: str | None = None
    ) -> "Schedule":
        return self.then(passes.Unroll(axes, factor, at, on=on))

    def vectorize(self, axis: str, lanes: int | None = None, *, on: str | None = None) -> "Schedule":
        return self.then(passes.Vectorize(axis, lanes, on=on))

    def prefetch(
        self, at: str = "r", over: str = "p", *, rows: int | None = None, on: str | None = None
    ) -> "Schedule":
        return self.then(passes.Prefetch(at, over, rows, on=on))

    def expand_copies(self, lanes: int = 1, *, on: str | None = None) -> "Schedule":
        return self.then(passes.ExpandCopies(lanes, on=on))

    def stream(self, megabytes: int = 24, *, on: str | None = None) -> "Schedule":
        return self.then(passes.Stream(megabytes, on=on))

    def parallelize(self, *axes: str, on: str | None = None) -> "Schedule":
        return self.then(passes.Parallelize(axes, on=on))

    def own_output(self, rows: int, columns: int, channels: int, *, on: str | None = None) -> "Schedule":
        return self.then(passes.OwnOutput(rows, columns, channels, on=on))

    def stage_plan(self, at: str = "r", *, on: str | None = None) -> "Schedule":
        return self.then(passes.StagePlan(at, on=on))

    def gpu_map(
        self, *threads: str, blocks: Sequence[str] = (), size: int = 128, on: str | None = None
    ) -> "Schedule":
        outer = (blocks,) if isinstance(blocks, str) else tuple(blocks)
        return self.then(passes.GpuMap(threads, blocks=outer, size=size, on=on))

    @classmethod
    def parse(cls, pipeline: str) -> "Schedule":
        """The inverse of `str`, for our own passes."""
        known = {name: (lambda each=each: each) for name, each in passes.PASSES.items()}
        text = re.sub(r"\s*,\s*", ",", pipeline.removeprefix("\ufeff").strip())
        try:
            parsed = PassPipeline.parse_spec(known, text)  # type: ignore[arg-type]
        except (ArgSpecParseError, ValueError) as error:
            raise ScheduleError(
                f"cannot read the pipeline: {error}\nThe passes are {', '.join(known)}"
            ) from None
        return cls().then(*parsed.passes)

    @cached_property
    def _key(self) -> tuple[object, ...]:
        """Users' passes go by identity: a ModulePass that is no dataclass equals every other of its class."""
        return tuple(each if is_ours(each) else id(each) for each in self.passes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Schedule, (self.passes,)

    def __iter__(self) -> Iterator[ModulePass]:
        return iter(self.passes)

    def __str__(self) -> str:
        return ",".join(str(each.spec()) for each in self.passes)

    def __repr__(self) -> str:
        calls = list(map(_call, self.passes))
        if len(calls) < 4:
            return "".join(["rc.Schedule()", *calls])
        return "\n    ".join(["(", "rc.Schedule()", *calls]) + "\n)"


def _call(each: ModulePass) -> str:
    method = each.name.removeprefix("roi-").replace("-", "_")
    if passes.PASSES.get(each.name) is not type(each) or not hasattr(Schedule, method):
        return f".then({each!r})"
    arguments = []
    for field in sorted(fields(each), key=lambda field: field.kw_only is True):
        value = getattr(each, field.name)
        if field.kw_only is True:
            arguments += [f"{field.name}={value!r}"] * (value != field.default)
        elif isinstance(value, tuple):
            arguments += map(repr, value)
        elif value is not None:
            arguments.append(
                f"{field.name}={value!r}"
                if field.name in ("at", "factor", "inner", "over", "widest", "rows")
                else repr(value)
            )
    return f".{method}({', '.join(arguments)})"
