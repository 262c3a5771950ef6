"""The ops that normalise whole maps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from roicomp_dialects.declarations.base import Choice, Flag, OpDef, Options
from roicomp_dialects.declarations.size_classes import OF_SOFTMAXES, SizeClasses
from roicomp_dialects.declarations.tensor import Shape


def arithmetic_element(element: str) -> str:
    return "float64" if element == "float64" else "float32"


@dataclass(frozen=True, eq=False, kw_only=True)
class SpatialDef(OpDef):
    """Takes `input` [B, F, H, W] / `temperature` [F] as logits; `joint` normalises the F maps as one."""

    shape: Callable[[Shape], Shape]
    """The result's, from the input's."""
    saves: Callable[[Options, Shape], Shape | None]
    """The residual's shape, from the result's. It has the type of the op's arithmetic."""
    gives_positions: bool = False
    """Then the result has that type too: 16 bits cannot hold a position to a fraction of a pixel."""
    size_classes: SizeClasses = OF_SOFTMAXES

    def residual(self, options: Options, shape: Sequence[Any], element: str) -> tuple[Shape, str] | None:
        saved = self.saves(options, tuple(shape))
        return None if saved is None else (saved, arithmetic_element(element))


SPATIAL_SOFTMAX = SpatialDef(
    "roi.spatial_softmax", (Flag("joint"),), shape=lambda x: x, saves=lambda options, y: y
)
"""It saves the probabilities."""

SOFT_ARGMAX = SpatialDef(
    "roi.soft_argmax",
    (Flag("joint"), Flag("softmax"), Flag("normalized"), Choice("order", ("xy", "yx"))),
    shape=lambda x: (*x[:2], 2),
    saves=lambda options, y: (4, *y[:2]) if options["softmax"] else None,
    gives_positions=True,
)
"""Grid positions weighted by the softmax, or by the logits themselves without `softmax`.

It saves each map's most probable value, that value's probability, and the two results."""
