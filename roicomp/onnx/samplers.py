"""Matching ONNX's three sampling ops, each on its own. An omitted attribute means what the opset says."""

from typing import Any

import numpy as np
import onnx_ir as ir

from roicomp.onnx.nodes import Match, Operator, attribute, float_type, is_op, map_spec, operand, require
from roicomp.ops.box_ops import roi_align, roi_pool
from roicomp.ops.point_ops import grid_sample
from roicomp.runtime.arrays import Spec

_ALIGN_MODES = {"avg": "avg", "max": "corner_max"}
_ALIGNED = {"half_pixel": True, "output_half_pixel": False}
_GRID_MODES = {"bilinear": "bilinear", "nearest": "nearest", "bicubic": "bicubic"}
_GRID_MODES_FROM_20 = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}

NEWEST_DEFINITION = 22
"""The opset that last changed these ops, as far as we know them."""


def is_sampler(node: ir.Node) -> bool:
    """Before opset 16, GridSample was one of onnxruntime's own ops."""
    is_contributed = (node.domain, node.op_type) == ("com.microsoft", "GridSample")
    return is_contributed or is_op(node, "RoiAlign", "MaxRoiPool", "GridSample")


def _choice(node: ir.Node, name: str, meanings: dict[str, Any], default: str) -> Any:
    word = attribute(node, name, default)
    require(word in meanings, f"its {name} is {word!r}")
    return meanings[word]


def align_options(node: ir.Node, opset: int) -> dict[str, Any]:
    convention = "half_pixel" if opset >= 16 else "output_half_pixel"
    require(attribute(node, "sampling_ratio", 0) >= 0, "its sampling_ratio is negative")
    return {
        "output_size": (attribute(node, "output_height", 1), attribute(node, "output_width", 1)),
        "spatial_scale": attribute(node, "spatial_scale", 1.0),
        "sampling_ratio": attribute(node, "sampling_ratio", 0),
        "aligned": _choice(node, "coordinate_transformation_mode", _ALIGNED, convention),
        "mode": _choice(node, "mode", _ALIGN_MODES, "avg"),
    }


def grid_options(node: ir.Node, opset: int) -> dict[str, Any]:
    modes = _GRID_MODES_FROM_20 if opset >= 20 and not node.domain else _GRID_MODES
    return {
        "mode": _choice(node, "mode", modes, next(iter(modes))),
        "padding_mode": attribute(node, "padding_mode", "zeros"),
        "align_corners": attribute(node, "align_corners", 0) != 0,
    }


def _roi_align(x: Any, rois: Any, batch_indices: Any, **options: Any) -> Any:
    return roi_align(x, rois, batch_index=batch_indices, **options)


def _max_roi_pool(x: Any, rois: Any, **options: Any) -> Any:
    """onnxruntime truncates a fractional batch index."""
    return roi_pool(x, rois[:, 1:], batch_index=rois[:, 0].astype(np.int64), **options)


def _grid_sample(x: Any, grid: Any, **options: Any) -> Any:
    """At a border, our op gives NaN for a huge coordinate. From this far out, the value no longer changes."""
    if options["padding_mode"] == "border":
        grid = np.clip(grid, -8, 8)
    return grid_sample(x, grid, **options)


def match_sampler(node: ir.Node, opset: int) -> Match:
    x = map_spec(operand(node, 0))
    if node.op_type == "RoiAlign":
        specs = [x, Spec((None, 4), x.dtype), Spec((None,), "int64")]
        operator = Operator.of("RoiAlign", _roi_align, specs, align_options(node, opset))
    elif node.op_type == "MaxRoiPool":
        options = {
            "output_size": attribute(node, "pooled_shape", ()),
            "spatial_scale": attribute(node, "spatial_scale", 1.0),
        }
        operator = Operator.of("MaxRoiPool", _max_roi_pool, [x, Spec((None, 5), x.dtype)], options)
    else:
        grid = Spec((None, None, None, 2), float_type(operand(node, 1), "its grid"))
        operator = Operator.of("GridSample", _grid_sample, [x, grid], grid_options(node, opset))
    inputs = [operand(node, position) for position in range(len(operator.specs))]
    return Match(operator, node.outputs[0], [node], lambda _: inputs)
