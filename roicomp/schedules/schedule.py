"""`Schedule`: an immutable sequence of xDSL passes, built by chaining."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from typing import TYPE_CHECKING, Any, get_origin

import numpy as np
from xdsl.passes import ModulePass, PassPipeline
from xdsl.utils.exceptions import ArgSpecParseError

from roicomp.errors import ArgumentTypeError, ScheduleError
from roicomp.passes.base import SchedulingPass
from roicomp.schedules.registry import PASSES, SCHEDULING, all_passes, find_pass, our_passes


def is_ours(each: ModulePass) -> bool:
    return type(each).__module__.startswith("roicomp.")


def is_stock(each: ModulePass) -> bool:
    return type(each).__module__.startswith("xdsl.")


@dataclass(frozen=True, eq=False)
class Schedule:
    """`Schedule()` is the plain scalar nest, and each method gives a schedule with one more pass.

    A pass applies to every nest with the axes it names, or to the nest labelled `on`. `str()` gives a
    pipeline for `roicomp opt -p` and `Schedule.parse`; `repr()` gives Python code. See docs/schedules.md.
    """

    passes: tuple[ModulePass, ...] = ()

    def then(self, *more: "ModulePass | Schedule") -> "Schedule":
        """Add passes or schedules. A pass of yours sees the loops stage, unless its `stage` names another."""
        added: list[ModulePass] = []
        for item in more:
            if not isinstance(item, ModulePass | Schedule):
                raise ArgumentTypeError(
                    f"then() takes instances of xDSL's ModulePass, or schedules; got {item!r}"
                )
            added += item.passes if isinstance(item, Schedule) else [item]
        for each in added:
            if isinstance(each, SchedulingPass):
                each.check()
        return Schedule((*self.passes, *added))

    def default(self) -> "Schedule":
        """Add the default schedule, for the program as it stands after the passes so far."""
        return self.then(find_pass("roi-default")())

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., "Schedule"]:
            """There is a method for each pass in `registry.SCHEDULING`."""

    @classmethod
    def parse(cls, pipeline: str, *, only_ours: bool = False) -> "Schedule":
        """The inverse of `str`. It knows our passes, xDSL's, and those given to `register_pass`.

        Text from elsewhere needs `only_ours`, since one of xDSL's passes runs any program that it is told to.
        """
        text = re.sub(r"\s*,\s*", ",", pipeline.removeprefix("\ufeff").strip())
        try:
            parsed = PassPipeline.parse_spec(our_passes() if only_ours else all_passes(), text)
        except (ArgSpecParseError, ValueError) as error:
            raise ScheduleError(
                f"cannot read the pipeline: {str(error).strip()}\nroicomp's passes are {', '.join(PASSES)}"
            ) from None
        return cls().then(*parsed.passes)

    @cached_property
    def _key(self) -> tuple[object, ...]:
        """Users' passes go by identity: a ModulePass that is no dataclass equals every other of its class."""
        return tuple(each if is_ours(each) or is_stock(each) else id(each) for each in self.passes)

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


def _method_name(pass_name: str) -> str:
    return pass_name.removeprefix("roi-").replace("-", "_")


def _method(kind: type[ModulePass]) -> Callable[..., Schedule]:
    """Takes the pass's options. If the first is a tuple of axes, they are given one by one."""
    options = list(inspect.signature(kind).parameters.values())
    tuples = {option.name for option in options if get_origin(option.annotation) is tuple}
    variadic = bool(options) and options[0].name in tuples

    def method(self: Schedule, *args: Any, **kwargs: Any) -> Schedule:
        args, kwargs = tuple(map(_plain, args)), {name: _plain(value) for name, value in kwargs.items()}
        for name in tuples.intersection(kwargs):
            kwargs[name] = (kwargs[name],) if isinstance(kwargs[name], str) else tuple(kwargs[name])
        return self.then(kind(*([args] if variadic else args), **kwargs))

    if variadic:
        axes = options[0].replace(kind=Parameter.VAR_POSITIONAL, annotation=str)
        options = [axes, *(option.replace(kind=Parameter.KEYWORD_ONLY) for option in options[1:])]
    method.__name__, method.__doc__ = _method_name(kind.name), kind.__doc__
    this = Parameter("self", Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([this, *options], return_annotation=Schedule)  # type: ignore[attr-defined]
    return method


def _plain(option: Any) -> Any:
    """A sweep over sizes often takes them from a NumPy array."""
    return option.item() if isinstance(option, np.generic) else option


class _Method:
    """Stands for a pass's method until its first use, since a compile needs only a few of the passes."""

    def __init__(self, pass_name: str):
        self.pass_name = pass_name

    def __get__(self, schedule: Schedule | None, owner: type) -> Callable[..., Schedule]:
        setattr(Schedule, _method_name(self.pass_name), method := _method(find_pass(self.pass_name)))
        return method.__get__(schedule, owner)


for _name in SCHEDULING:
    setattr(Schedule, _method_name(_name), _Method(_name))


def _call(each: ModulePass) -> str:
    """As Python code. The first option goes without its name, and so do sizes that follow it."""
    if str(each.spec()) == "roi-default":
        return ".default()"
    if not (is_ours(each) or is_stock(each)):
        return f".then({each!r})"
    if each.name not in SCHEDULING:
        return f".then(rc.Schedule.parse({str(each.spec())!r}))"
    arguments, positional = [], True
    for k, option in enumerate(inspect.signature(type(each)).parameters.values()):
        value = getattr(each, option.name)
        positional &= (
            option.kind != Parameter.KEYWORD_ONLY and value is not None and (k == 0 or type(value) is int)
        )
        if positional and isinstance(value, tuple):
            arguments, positional = list(map(repr, value)), False
        elif positional:
            arguments.append(repr(value))
        elif value != option.default:
            arguments.append(f"{option.name}={value!r}")
    return f".{_method_name(each.name)}({', '.join(arguments)})"
