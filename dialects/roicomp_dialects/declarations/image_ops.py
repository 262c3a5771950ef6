"""The sampling ops on images and masks. docs/images.md has the maths."""

from roicomp_dialects.declarations.base import Choice, Flag, Options
from roicomp_dialects.declarations.sampling import RUN_TIME_SIZE, Operand, SamplingDef

_FILL = Operand("fill", ("C",), differentiable=False)
_FILLED = Flag("filled")
_ROUNDED = Choice("rounded", ("no", "uint8", "uint16"))
_PIXELS = ("uint8", "uint16")

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
"""Along one axis, for each filter that keeps its width."""


def _rounded(options: Options) -> str | None:
    return None if options["rounded"] == "no" else options["rounded"]


def _crop_taps(options: Options) -> int | None:
    widens = options["antialias"] and options["filter"] != "nearest"
    return None if widens else TAPS.get(options["filter"])


RESIZED_CROP = SamplingDef(
    "roi.resized_crop",
    (
        Choice("filter", (*TAPS, "area")),
        Flag("antialias"),
        Choice("box_format", ("xyxy", "xywh", "cxcywh")),
        _FILLED,
        _ROUNDED,
    ),
    operands=(RUN_TIME_SIZE, _FILL),
    box_gradient=False,
    has_size=False,
    scalar=None,
    size_classes=(),
    samples=_crop_taps,
    integer_pixels=_PIXELS,
    integer_result=_rounded,
    constant_flag="filled",
)
"""Taps off the image are worth `fill` if `filled`, and otherwise 0."""


def _warp(name: str, columns: int, *options: Flag) -> SamplingDef:
    border = Choice("border", ("constant", "replicate", "reflect"))
    return SamplingDef(
        name,
        (Choice("filter", tuple(TAPS)), border, *options, _FILLED, _ROUNDED),
        box_columns=columns,
        operands=(RUN_TIME_SIZE, _FILL),
        has_size=False,
        scalar=None,
        size_classes=(),
        samples=1,
        integer_pixels=_PIXELS,
        integer_result=_rounded,
        constant_flag="filled",
    )


WARP_AFFINE = _warp("roi.warp_affine", 6, Flag("inverse"))
WARP_PERSPECTIVE = _warp("roi.warp_perspective", 9, Flag("inverse"))
"""A box is a matrix, row by row. It maps the image to the result, or back if `inverse`."""

WARP_CORNERS = _warp("roi.warp_corners", 8)
"""A box is the four points (x, y) that go to (0, 0), (Q, 0), (Q, P) and (0, P)."""

PASTE_MASKS = SamplingDef(
    "roi.paste_masks",
    (Choice("covers", ("box", "image")), Flag("thresholded")),
    box_columns=None,
    operands=(
        RUN_TIME_SIZE,
        Operand("places", ("K", 4), differentiable=False),
        Operand("threshold", (), differentiable=False),
    ),
    has_size=False,
    scalar=None,
    size_classes=(),
    samples=1,
    integer_result=lambda options: "uint8" if options["thresholded"] else None,
)
"""The maps are masks, the result is the image, and `places` are the masks' boxes in it."""
