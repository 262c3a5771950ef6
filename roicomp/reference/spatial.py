"""Spatial softmax and soft-argmax, in float64."""

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.reference.values import check_shape, geometry_type
from roicomp_dialects.roi.spatial_ops import SpatialOp


def evaluate(
    op: SpatialOp, input: np.ndarray, temperature: np.ndarray, cotangent: np.ndarray | None = None
) -> list[np.ndarray]:
    height, width = input.shape[2:]
    if not height or not width:
        raise ArgumentError(f"{op.name}: H and W must be 1 or more, got {height} and {width}")
    check_shape(temperature, input.shape[1:2], "the temperature")
    x = input.astype(np.float64)
    t = temperature.astype(geometry_type(input)).astype(np.float64)[:, None, None]
    _check_temperature(t.ravel(), np.finfo(geometry_type(input)))
    domain = (1, 2, 3) if op.option("joint") else (2, 3)
    grid = _grid(op, height, width) if op.definition.gives_positions else None
    softmax = grid is None or op.option("softmax")

    weights = x / t
    if softmax:
        weights = np.exp(weights - weights.max(domain, keepdims=True, initial=-np.inf))
        weights /= weights.sum(domain, keepdims=True)
    if cotangent is None:
        result = weights if grid is None else np.einsum("bfhw,khw->bfk", weights, grid)
        if len(op.outputs) == 1 or grid is None:
            return [result] * len(op.outputs)  # a softmax's residual is its result
        lowest = np.finfo(geometry_type(input)).min
        peak = x.max((2, 3), initial=lowest)
        return [result, np.stack([peak, weights.max((2, 3), initial=0), *result.transpose(2, 0, 1)])]

    check_shape(cotangent, x.shape if grid is None else (*x.shape[:2], 2), "the cotangent")
    slope = cotangent.astype(np.float64)
    if grid is not None:
        slope = np.einsum("bfk,khw->bfhw", slope, grid)
    if softmax:
        slope = weights * (slope - (weights * slope).sum(domain, keepdims=True))
        x[np.isneginf(x)] = 0  # a masked logit adds nothing, but 0 * inf would be NaN
    return [slope / t if op.option("wrt") == "input" else -(slope * x / t**2).sum((0, 2, 3))]


def _check_temperature(temperature: np.ndarray, limits: np.finfo) -> None:
    for field, t in enumerate(temperature):
        if not limits.smallest_normal <= t <= limits.max:
            bounds = f"{limits.smallest_normal:.2g} to {limits.max:.2g}"
            raise ArgumentError(
                f"temperature must be finite and positive ({bounds}), got {t:g} for field {field}"
            )


def _grid(op: SpatialOp, height: int, width: int) -> np.ndarray:
    """[2, H, W]: each pixel's position, in the op's order."""
    axes = [np.linspace(-1, 1, n) if op.option("normalized") else np.arange(n) for n in (height, width)]
    y, x = np.meshgrid(*axes, indexing="ij")
    return np.stack([x, y] if op.option("order") == "xy" else [y, x])
