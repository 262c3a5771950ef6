"""How to declare a sampling op: one whose bins each combine a few weighted pixels of a feature map."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from roicomp_dialects.declarations.base import Fact, OpDef, Options, resolve
from roicomp_dialects.declarations.size_classes import OF_BOXES, SizeClasses

COMBINERS = ("sum", "max", "max_tap")
"""A bin is the sum of its samples, their maximum, or the maximum over single weighted taps."""


@dataclass(frozen=True)
class Operand:
    """A tensor that the geometry reads, beside any boxes.

    Each of `axes` is a fixed size or a name: K for the result's rows, P and Q for its bins, G for the channel
    groups and S for a bin's samples. Any other name is a free size, the same wherever it occurs.
    """

    name: str
    axes: tuple[str | int, ...]
    differentiable: Fact[bool] = True

    def shape(self, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.axes)


RUN_TIME_SIZE = Operand("size", ("P", "Q", 0), differentiable=False)
"""It has no elements. Its shape gives the result's size at run time."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SamplingDef(OpDef):
    """From maps [N, C, H, W] to a result [K, C, P, Q]. A geometry and a reference say where it samples."""

    box_columns: int | None = 4
    """None for an op with no boxes, whose row r reads image r."""
    box_gradient: Fact[bool] = True
    operands: tuple[Operand, ...] = ()
    has_size: bool = True
    """Whether P and Q are an attribute. If not, the operands' shapes give them; one that none has is 1."""
    any_channels: bool = False
    """Whether the channel count may be dynamic, which suits an op that has no vectors of channels."""
    scalar: Literal["scale", "fill"] | None = "scale"
    """The run-time number that comes with each map: a scale for the boxes, or the value of empty bins."""
    pyramid: bool = False
    """Whether the op takes several maps, and optionally `levels` [K] to choose among them."""
    channels: Literal["shared", "bin", "group"] = "shared"
    """All channels share their taps; or bin (p, q) of channel c reads channel (c*P + p)*Q + q; or each of G
    equal runs of channels has its own taps."""
    combiner: Fact[str | None] = "sum"
    """One of COMBINERS. None leaves it to the geometry."""
    samples: Fact[int | None] = None
    """The samples of a bin along each axis, or None if that depends on the operands."""
    size_classes: SizeClasses = OF_BOXES
    fixed_sizes: Callable[[Options], Mapping[str, int]] = lambda options: {}
    """The named sizes that the options decide."""
    integer_pixels: tuple[str, ...] = ("uint8",)
    """The types that the maps may hold, other than floats. They give float32."""
    integer_result: Fact[str | None] = None
    """The integer type that the op gives in place of floats, if any."""
    constant_flag: str | None = None
    """The flag that adds a term to the result that does not depend on the maps."""

    def result_element(self, options: Options, pixels: str) -> str:
        floats = "float32" if pixels in self.integer_pixels else pixels
        return resolve(self.integer_result, options) or floats

    @property
    def static_axes(self) -> tuple[str, ...]:
        """The named sizes for each value of which a kernel is compiled."""
        return ("G", "S", "P", "Q") if self.channels == "bin" else ("G", "S")

    def is_linear(self, options: Options) -> bool:
        """Whether the result is known to be a weighted sum of pixels, but for a fill value."""
        return resolve(self.combiner, options) == "sum"

    def residual(
        self, options: Options, shape: Sequence[Any], element: str
    ) -> tuple[Sequence[Any], str] | None:
        """Each bin's argmax, as h*W + w, or -1 if it is empty."""
        return (shape, "int32") if self.residual_flag else None

    def gradient_ignores(self, options: Options, saved: bool) -> str | None:
        return "maps" if self.is_linear(options) or (saved and self.residual_flag) else None

    def axis_sizes(self, rows: Any, options: Options, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """Each named size: K is `rows`, the options give some, and the first operand to know it any other.

        Sizes may be of any type, with None for unknown. The caller checks each operand against the outcome.
        """
        sizes = {"K": rows, **dict(zip("PQ", options.get("size", ()))), **self.fixed_sizes(options)}
        for operand, shape in zip(self.operands, shapes):
            for axis, found in zip(operand.axes, shape):
                if isinstance(axis, str) and sizes.get(axis) is None:
                    sizes[axis] = found
        return {"P": 1, "Q": 1, "G": 1} | sizes

    def channel_multiple(self, sizes: Mapping[str, Any]) -> int:
        """What the maps' channel count must be a multiple of."""
        if self.channels == "bin":
            return sizes["P"] * sizes["Q"]
        return sizes["G"] if self.channels == "group" else 1

    def result_shape(self, channels: Any, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
        if self.channels == "bin":
            channels //= self.channel_multiple(sizes)
        return sizes["K"], channels, sizes["P"], sizes["Q"]
