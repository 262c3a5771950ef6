"""The `roi` dialect: whole-tensor ops, as users write them.

A program is one `func.func`. Its arguments are tensors and f64 scalars, and its results are tensors.
"""

from xdsl.ir import Dialect

from roicomp_dialects.roi import box_ops, nms, spatial_ops, tensor_ops
from roicomp_dialects.syntax import ops_in

ROI = Dialect(
    "roi",
    [*ops_in(tensor_ops, nms), *tensor_ops.CLASSES.values(), *spatial_ops.SPATIAL_OPS, *box_ops.SAMPLING_OPS],
)
