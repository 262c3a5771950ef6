"""What the author of a new box op needs, in one place. examples/06_add_an_op.py shows all of it in use.

An op has three parts: a subclass of `BoxOp`, a geometry for the compiler, and a reference for the
interpreter. `apply_box_op` then runs or traces it.
"""

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, ceil, clamp, constant, maximum, minimum, where
from roicomp.ir.dual import plain
from roicomp.lowering.geometry import Points, Sample, Separable, Span, geometry_of
from roicomp.ops.sampling import apply_box_op
from roicomp.reference import Box, Taps
from roicomp.reference import register as reference_of
from roicomp_dialects.roi.box_ops import BoxOp

__all__ = [
    "INDEX",
    "Box",
    "BoxOp",
    "Points",
    "Sample",
    "Separable",
    "Span",
    "Taps",
    "Value",
    "apply_box_op",
    "ceil",
    "clamp",
    "constant",
    "geometry_of",
    "maximum",
    "minimum",
    "plain",
    "reference_of",
    "where",
]
