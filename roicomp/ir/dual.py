"""Dual numbers: running a geometry on them gives the derivative of its weights along one direction."""

from typing import Any

from xdsl.ir import Attribute

from roicomp.ir.dsl import Value, constant, where


def plain(number: Any) -> Any:
    """A number without its slope."""
    return number.value if isinstance(number, Dual) else number


def slope_of(number: Any) -> Value | None:
    """None for a number that does not vary."""
    return number.slope if isinstance(number, Dual) else None


class Dual:
    """value + slope*e, for a tiny positive e. Comparisons see e too, so kinks take the slope to the right."""

    def __init__(self, value: Value, slope: Value):
        self.value, self.slope = value, slope

    @property
    def type(self) -> Any:
        return self.value.type

    def lift(self, number: Any) -> "Dual":
        if isinstance(number, Dual):
            return number
        value = number if isinstance(number, Value) else constant(number, self.type)
        return Dual(value, constant(0, self.type))

    def select(self, condition: Value, a: Any, b: Any) -> "Dual":
        a, b = self.lift(a), self.lift(b)
        return Dual(where(condition, a.value, b.value), where(condition, a.slope, b.slope))

    def floor(self) -> Value:
        low = self.value.floor()
        return where(self < low, low - 1, low)

    def to(self, element: Attribute) -> Any:
        value = self.value.to(element)
        return Dual(value, self.slope.to(element)) if value.is_float else value

    def __add__(self, other: Any) -> "Dual":
        if not isinstance(other, Dual):
            return Dual(self.value + other, self.slope)
        return Dual(self.value + other.value, self.slope + other.slope)

    def __mul__(self, other: Any) -> "Dual":
        if not isinstance(other, Dual):
            return Dual(self.value * other, self.slope * other)
        return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)

    def __truediv__(self, other: Any) -> "Dual":
        if not isinstance(other, Dual):
            return Dual(self.value / other, self.slope / other)
        quotient = self.value / other.value
        return Dual(quotient, (self.slope - quotient * other.slope) / other.value)

    def __neg__(self) -> "Dual":
        return Dual(-self.value, -self.slope)

    def __abs__(self) -> "Dual":
        return where(self < 0, -self, self)

    def __sub__(self, other: Any) -> "Dual":
        if not isinstance(other, Dual):
            return Dual(self.value - other, self.slope)
        return Dual(self.value - other.value, self.slope - other.slope)

    def __rsub__(self, other: Any) -> "Dual":
        return Dual(other - self.value, -self.slope)

    def __rtruediv__(self, other: Any) -> "Dual":
        return self.lift(other) / self

    # Values keep the order of their operands, so that all directions compute them alike and share them.
    def __radd__(self, other: Any) -> "Dual":
        return Dual(other + self.value, self.slope)

    def __rmul__(self, other: Any) -> "Dual":
        return Dual(other * self.value, other * self.slope)

    def __lt__(self, other: Any) -> Value:
        other = self.lift(other)
        return where(self.value.equals(other.value), self.slope < other.slope, self.value < other.value)

    def equals(self, other: Any) -> Value:
        other = self.lift(other)
        return self.value.equals(other.value) & self.slope.equals(other.slope)

    def differs(self, other: Any) -> Value:
        return ~self.equals(other)

    def __gt__(self, other: Any) -> Value:
        return self.lift(other) < self

    def __le__(self, other: Any) -> Value:
        return ~(self > other)

    def __ge__(self, other: Any) -> Value:
        return ~(self < other)

    __eq__, __hash__ = Value.__eq__, object.__hash__
