"""The `simd` dialect: what loop nests need beyond scf, arith, math, memref and vector.

Every `scf.for` of a nest runs from 0 in steps of 1, and carries an `axis` name and one of `LOOP_KINDS`.
It may have a `role`, one of `LOOP_ROLES`.
"""

from xdsl.ir import Dialect

from roicomp_dialects.simd import accesses, buffers, nests, values
from roicomp_dialects.simd.accesses import (
    INTERLEAVED,
    LOADS,
    AccessOp,
    ClearOp,
    CopyOp,
    LoadOp,
    LoadRunsOp,
    PrefetchOp,
    StoreOp,
)
from roicomp_dialects.simd.buffers import (
    AllocOp,
    DenseOp,
    FlatOp,
    ImageOp,
    LineOffsetOp,
    ReshapeOp,
    StrideOp,
    ViewOp,
    buffer_type,
    dense_strides,
    strides_of,
)
from roicomp_dialects.simd.nests import (
    LOOP_KINDS,
    LOOP_ROLES,
    BarrierOp,
    FallbackOp,
    NestOp,
    ParallelOp,
    RequireOp,
    SpillOp,
    ThreadsOp,
)
from roicomp_dialects.simd.values import (
    CasesOp,
    CastOp,
    CompareOp,
    InterleaveOp,
    IotaOp,
    MulAddOp,
    ReduceOp,
    SelectOp,
    SpecialOp,
    ThreadCountOp,
    TransposeOp,
    UnboundedOp,
    WithinOp,
    lanes_of,
)
from roicomp_dialects.syntax import ops_in

SIMD = Dialect("simd", ops_in(values, buffers, accesses, nests))
