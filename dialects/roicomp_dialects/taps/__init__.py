"""The `taps` dialect: tensors defined element by element, with sampling ops as sparse matrices.

A plan lists each bin's samples and each sample's taps, (pixel, weight). `gather` applies it and `scatter`
applies its transpose. Regions hold scalar arith, math and simd ops, and `scf.for` loops for reductions.
"""

from xdsl.ir import Dialect

from roicomp_dialects.syntax import ops_in
from roicomp_dialects.taps import sampling, tensors
from roicomp_dialects.taps.sampling import (
    AddToMapsOp,
    ApplyOp,
    GatherOp,
    IndexedAddOp,
    PixelOp,
    PlanOp,
    PlanType,
    SampleOp,
    ScatterOp,
)
from roicomp_dialects.taps.tensors import (
    AccumulateOp,
    DimOp,
    DomainOp,
    FillOp,
    MapOp,
    ReadOp,
    ReshapeOp,
    ViewOp,
    YieldOp,
)

TAPS = Dialect("taps", ops_in(tensors, sampling), [PlanType])
