"""The built-in sampling ops. docs/ops.md has the maths."""

from dataclasses import replace

from roicomp_dialects.declarations.base import Choice, Flag, Integer, Integers, Options, Real
from roicomp_dialects.declarations.sampling import RUN_TIME_SIZE, Operand, SamplingDef
from roicomp_dialects.declarations.size_classes import OF_GROUPS, OF_POINTS
from roicomp_dialects.limits import MAX_CANONICAL_LEVEL, MAX_LEVELS, MAX_POINTS, MAX_SAMPLING_RATIO

_RATIO = Integer("ratio", 0, MAX_SAMPLING_RATIO, saturates=True, argument="sampling_ratio")
_ALIGNED = Flag("aligned")
_ALIGN_COMBINERS = {"avg": "sum", "max": "max", "corner_max": "max_tap"}


def _ratio(options: Options) -> int | None:
    """A ratio of 0 takes as many samples as the bin has pixels."""
    return options["ratio"] or None


ALIGN = SamplingDef(
    "roi.align",
    (_RATIO, _ALIGNED, Choice("mode", tuple(_ALIGN_COMBINERS))),
    combiner=lambda options: _ALIGN_COMBINERS[options["mode"]],
    samples=_ratio,
)

MULTISCALE_ALIGN = SamplingDef(
    "roi.multiscale_align",
    (
        _RATIO,
        _ALIGNED,
        Real("canonical_scale", positive=True),
        Integer("canonical_level", -MAX_CANONICAL_LEVEL, MAX_CANONICAL_LEVEL),
    ),
    pyramid=True,
    samples=_ratio,
)
"""Without `levels`, a box of side z = sqrt(area) goes to the last level whose scale s has
z * s * 2^canonical_level / canonical_scale >= 2^-1e-6 (in float64), or else to the first.
With several levels, a box of negative area has no level and gives zeros."""

PS_ALIGN = SamplingDef("roi.ps_align", (_RATIO,), channels="bin", samples=_ratio)

ALIGN_ROTATED = SamplingDef(
    "roi.align_rotated", (_RATIO, _ALIGNED, Flag("clockwise")), box_columns=5, samples=_ratio
)
"""Boxes are (cx, cy, w, h, radians)."""

POOL = SamplingDef(
    "roi.pool", (Flag("argmax", argument="return_argmax"),), combiner="max", residual_flag="argmax"
)

PS_POOL = SamplingDef("roi.ps_pool", channels="bin", box_gradient=False)

PRECISE_POOL = SamplingDef("roi.precise_pool")

CROP_AND_RESIZE = SamplingDef(
    "roi.crop_and_resize",
    (Choice("method", ("bilinear", "nearest")),),
    box_gradient=lambda options: options["method"] == "bilinear",
    scalar="fill",
    samples=1,
)
"""Boxes are in [0, 1]."""


def _any_size(op: SamplingDef) -> SamplingDef:
    """The same op, for a channel count and an output size that are known only at run time."""
    name, operands = f"{op.name}_any_size", (RUN_TIME_SIZE,)
    return replace(op, name=name, operands=operands, has_size=False, any_channels=True, size_classes=())


ANY_SIZE = {op: _any_size(op) for op in (ALIGN, POOL, CROP_AND_RESIZE)}
"""What small calls and crops of few channels run, so that they share one kernel."""
ALIGN_ANY_SIZE, POOL_ANY_SIZE, CROP_ANY_SIZE = ANY_SIZE.values()

PIXEL_BOXES = (
    "crop_and_resize takes boxes as fractions of the map, from 0 to 1, and these integers look like pixels. "
    "Use rc.resized_crop for boxes in pixels, or divide them by (W - 1, H - 1, W - 1, H - 1)"
)
"""The error for integer boxes with a coordinate above 2."""

DEFORM_POOL = SamplingDef(
    "roi.deform_pool",
    (_RATIO, Real("gamma")),
    operands=(Operand("offset", ("K", 2, "P", "Q")),),
    box_gradient=False,
    samples=_ratio,
)
"""An aligned `roi.align` in which each bin moves by gamma * offset * the box's extent, x first."""

GRID_SAMPLE = SamplingDef(
    "roi.grid_sample",
    (
        Choice("mode", ("bilinear", "nearest", "bicubic")),
        Choice("padding_mode", ("zeros", "border", "reflection")),
        Flag("align_corners"),
    ),
    box_columns=None,
    operands=(Operand("grid", ("K", "P", "Q", 2)),),
    has_size=False,
    scalar=None,
    samples=1,
    size_classes=OF_POINTS,
)
"""The grid holds (x, y), from -1 to 1 across the map."""

NUM_POINTS = Integers("num_points", 0, MAX_POINTS, MAX_LEVELS)

DEFORMABLE_ATTENTION = SamplingDef(
    "roi.deformable_attention",
    (NUM_POINTS, Choice("method", ("default", "discrete"))),
    box_columns=None,
    operands=(
        Operand("spatial_shapes", ("L", 2), differentiable=False),
        Operand("sampling_locations", ("K", "P", "G", "S", 2)),
        Operand("attention_weights", ("K", "P", "G", "S")),
    ),
    fixed_sizes=lambda options: {"L": len(options["num_points"]), "S": sum(options["num_points"])},
    has_size=False,
    scalar=None,
    channels="group",
    size_classes=OF_GROUPS,
    samples=lambda options: sum(options["num_points"]),
)
"""The map is one row that holds all L levels, each flattened. P counts the queries and G the heads."""
