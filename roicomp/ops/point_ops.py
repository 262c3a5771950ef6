"""The public ops that sample at given points, with no boxes. docs/ops.md has the maths."""

from collections.abc import Sequence
from typing import Any, Literal

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.ops.sampling import SamplingCall, require_pixels
from roicomp.ops.types import Array, ArrayLike, ArrayT
from roicomp.runtime.arrays import FLOATS
from roicomp.trace.execution import call_op
from roicomp.trace.options import checked
from roicomp.trace.primitives.movement import as_tensor, pinned, reshaped, transpose
from roicomp.trace.pytorch import keep_symbolic, opaque
from roicomp.trace.sizes import Size, agree, example, shapes_agree, show, static
from roicomp.trace.tracing import Tensor, Trace
from roicomp_dialects.declarations.sampling_ops import DEFORMABLE_ATTENTION, GRID_SAMPLE, NUM_POINTS

_GRID_SAMPLE = SamplingCall(GRID_SAMPLE, refuses_pictures=False)
_ATTENTION = SamplingCall(DEFORMABLE_ATTENTION, maps=("value",), refuses_pictures=False)


@opaque
def grid_sample(
    input: ArrayT,
    grid: ArrayLike,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool | None = False,
    *,
    channels_last: bool = False,
    out: Array | None = None,
) -> ArrayT:
    """Sample each image at its own grid of points, as PyTorch does: [N, C, H, W] to [N, C, P, Q].

    Args:
        input: [N, C, H, W] with any strides, of floats or uint8. uint8 gives float32.
        grid: [N, P, Q, 2] points (x, y), where -1 and 1 are the two sides of the map.
        mode: how to interpolate.
        padding_mode: what lies beyond the map.
        align_corners: put -1 and 1 at the centres of the border pixels, rather than at their outer edges.
        channels_last: store the result as [N, P, Q, C]. Its shape stays [N, C, P, Q].
        out: an array to write the result to and return.
    """
    options = (None, mode, padding_mode, False if align_corners is None else align_corners)
    return _GRID_SAMPLE.apply({"input": input, "grid": grid}, None, None, options, False, channels_last, out)


def _fixed(trace: Trace, x: Tensor, name: str, *axes: int) -> tuple[Tensor, list[int]]:
    """`x` with static sizes on these axes, and those sizes."""
    for axis in axes:
        x = pinned(trace, x, axis, name)
    return x, [static(x.shape[axis]) or 0 for axis in axes]


def _points_of_levels(num_points: Any, levels: int, given: Sequence[int]) -> tuple[int, ...]:
    """`given` is the part of the locations' shape that counts points: (levels, points) or (total,)."""
    if num_points is None:
        if len(given) == 1:
            raise ArgumentError("sampling_locations of shape [B, Nq, M, T, 2] need num_points for each level")
        num_points = given[1]
    one_for_all = not isinstance(num_points, list | tuple) and not getattr(num_points, "shape", ())
    counts = checked(NUM_POINTS, [num_points] * levels if one_for_all else num_points)
    if len(counts) != levels:
        raise ArgumentError(f"num_points must have a count for each of the {levels} levels, got {counts}")
    if [sum(counts)] != given and counts != tuple(given[1:]) * given[0]:
        raise ArgumentError(
            f"sampling_locations must have {counts} points on the {levels} levels of spatial_shapes, "
            f"got {' x '.join(map(str, given))}"
        )
    return counts


def _record_attention(trace: Trace, operands: dict[str, Any], num_points: Any, method: Any) -> Tensor:
    """The levels, joined, are one channels-last map of a single row, and the heads are its channel groups."""
    value, shapes, locations, weights = (as_tensor(trace, x, name) for name, x in operands.items())
    if len(value.shape) != 4 or 0 in map(example, value.shape[1:3]):
        raise ArgumentError(
            f"value must have shape [B, S, M, D] with S and M of 1 or more, got {show(value.shape)}"
        )
    require_pixels(value, "value")
    value, (heads, depth) = _fixed(trace, value, "value", 2, 3)
    batch, pixels = value.shape[:2]
    if len(shapes.shape) != 2 or not agree(shapes.shape[1], 2):
        raise ArgumentError(f"spatial_shapes must hold one (H, W) for each level, got {show(shapes.shape)}")
    if shapes.element in (*FLOATS, "bool"):
        raise ArgumentTypeError(f"spatial_shapes must hold integers, got {shapes.element}")
    shapes, (levels,) = _fixed(trace, shapes, "spatial_shapes", 0)

    found = locations.shape
    if len(found) not in (5, 6) or not shapes_agree((found[0], found[2], found[-1]), (batch, heads, 2)):
        start = f"[{show([batch])[1:-1]}, Nq, {heads}"
        raise ArgumentError(
            f"sampling_locations must have shape {start}, levels, points, 2] or {start}, T, 2] "
            f"for a value of {show(value.shape)}; got {show(found)}"
        )
    locations, points = _fixed(trace, locations, "sampling_locations", *range(3, len(found) - 1))
    counts = _points_of_levels(num_points, levels, points)
    per_sample: tuple[Size, ...] = (batch, found[1], heads, sum(counts))
    if not shapes_agree(weights.shape, per_sample if len(weights.shape) == 4 else locations.shape[:-1]):
        raise ArgumentError(
            f"attention_weights must have shape {show(locations.shape[:-1])}, got {show(weights.shape)}"
        )

    operands = {
        "value": transpose(trace, reshaped(trace, value, (batch, 1, pixels, heads * depth)), (0, 3, 1, 2)),
        "spatial_shapes": shapes,
        "sampling_locations": reshaped(trace, locations, (*per_sample, 2)),
        "attention_weights": reshaped(trace, weights, per_sample),
    }
    attended = _ATTENTION.record(trace, operands, (counts, method), channels_last=True)
    return reshaped(trace, transpose(trace, attended, (0, 2, 3, 1)), (*per_sample[:2], heads * depth))


@opaque
def deformable_attention(
    value: ArrayT,
    spatial_shapes: ArrayLike,
    sampling_locations: ArrayLike,
    attention_weights: ArrayLike,
    *,
    num_points: int | Sequence[int] | None = None,
    method: Literal["default", "discrete"] = "default",
    out: Array | None = None,
) -> ArrayT:
    """Multi-scale deformable attention: a weighted sum of samples for each query and head, as [B, Nq, M*D].

    Args:
        value: [B, S, M, D], for M heads of D channels. The levels are flattened row by row, and joined.
        spatial_shapes: each level's (H, W), as a list or an integer array. Their areas add up to S.
        sampling_locations: [B, Nq, M, levels, points, 2], or [B, Nq, M, T, 2] with `num_points`. A location
            is (x, y), where 0 and 1 are the outer edges of its level.
        attention_weights: the same shape without the last axis, or [B, Nq, M, T].
        num_points: how many of the T points are on each level, in order; or one count for all levels.
        method: "default" interpolates bilinearly, with zeros around each level. "discrete" reads one pixel.
        out: an array to write the result to and return.
    """
    operands = {
        "value": value,
        "spatial_shapes": keep_symbolic(spatial_shapes),
        "sampling_locations": sampling_locations,
        "attention_weights": attention_weights,
    }
    return call_op(_record_attention, operands, (num_points, method), out)
