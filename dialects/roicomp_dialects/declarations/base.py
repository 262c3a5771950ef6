"""The parts that the declarations of all ops share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias, TypeVar

from roicomp_dialects.declarations.size_classes import SizeClasses

T = TypeVar("T")

Options = Mapping[str, Any]
"""One use's attributes, by their names in the IR."""

Fact: TypeAlias = T | Callable[[Options], T]
"""A value, or a function that gives it from the options."""


def resolve(fact: Fact[T], options: Options) -> T:
    return fact(options) if callable(fact) else fact


@dataclass(frozen=True)
class Option:
    """A value that is known while tracing, and an attribute in the IR. Its subclasses have a range."""

    name: str
    _: KW_ONLY
    argument: str | None = None
    """What the public function calls it, if not `name`."""

    @property
    def keyword(self) -> str:
        return self.argument or self.name

    def violation(self, value: Any) -> str | None:
        """What the value must be, if it is out of range."""
        return None


@dataclass(frozen=True)
class Flag(Option):
    """True or False."""


@dataclass(frozen=True)
class Choice(Option):
    choices: tuple[str, ...]

    def violation(self, value: Any) -> str | None:
        return None if value in self.choices else f"{', '.join(self.choices[:-1])} or {self.choices[-1]}"


@dataclass(frozen=True)
class Integer(Option):
    low: int
    high: int
    saturates: bool = False
    """Whether the public function takes any smaller value to mean `low`."""

    def violation(self, value: Any) -> str | None:
        return None if self.low <= value <= self.high else f"{self.low} to {self.high}"


@dataclass(frozen=True)
class Integers(Option):
    """A tuple of 1 to `most` ints."""

    low: int
    high: int
    most: int

    def violation(self, value: Any) -> str | None:
        fits = 1 <= len(value) <= self.most and all(self.low <= n <= self.high for n in value)
        return None if fits else f"1 to {self.most} ints from {self.low} to {self.high}"


@dataclass(frozen=True)
class Real(Option):
    """A finite float."""

    positive: bool = False

    def violation(self, value: Any) -> str | None:
        if self.positive and not value > 0:
            return "positive"
        return None if math.isfinite(value) else "finite"


@dataclass(frozen=True, eq=False)
class OpDef:
    """An op's declaration. Each kind of op has a subclass."""

    name: str
    options: tuple[Option, ...] = ()
    _: KW_ONLY
    residual_flag: str | None = None
    """The flag that makes the op give its residual as a second result, if it needs telling."""
    size_classes: SizeClasses = ()

    def residual(
        self, options: Options, shape: Sequence[T], element: str
    ) -> tuple[Sequence[Any], str] | None:
        """The shape and element type of what the op can save for its gradient, given those of its result."""
        return None

    def gradient_ignores(self, options: Options, saved: bool) -> str | None:
        """An operand group whose own gradient needs its shapes alone, with or without the residual."""
        return None
