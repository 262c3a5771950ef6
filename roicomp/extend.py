"""What the author of a new sampling op needs, in one place. Examples 06 and 09 show it in use.

An op has three parts: a declaration (a `SamplingDef`), a geometry for the compiler, and a reference for the
interpreter. `apply_box_op` then runs or traces it. A subclass of `BoxOp` can stand for the declaration.
"""

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, ceil, clamp, constant, maximum, minimum, where
from roicomp.ir.dual import plain
from roicomp.lowering.geometries.align import linear_taps
from roicomp.lowering.geometry import Points, Sample, Separable, Span, geometry_of
from roicomp.ops.sampling import apply_box_op
from roicomp.reference import Box, Taps
from roicomp.reference import register as reference_of
from roicomp.schedules.registry import register_pass
from roicomp_dialects.declarations.base import Choice, Flag, Integer, Real
from roicomp_dialects.declarations.sampling import Operand, SamplingDef
from roicomp_dialects.roi.box_ops import BoxOp

__all__ = [
    "INDEX",
    "Box",
    "BoxOp",
    "Choice",
    "Flag",
    "Integer",
    "Operand",
    "Points",
    "Real",
    "Sample",
    "SamplingDef",
    "Separable",
    "Span",
    "Taps",
    "Value",
    "apply_box_op",
    "ceil",
    "clamp",
    "constant",
    "geometry_of",
    "linear_taps",
    "maximum",
    "minimum",
    "plain",
    "reference_of",
    "register_pass",
    "where",
]
