"""The public ops, tracing and differentiation. Only `to_ir`, `builder` and `autodiff` import xDSL."""

from roicomp.frontend.boxes import apply_box_op
from roicomp.frontend.functions import Compiled, Function
from roicomp.frontend.sizes import Dim
from roicomp.frontend.tracer import Tracer

__all__ = ["Compiled", "Dim", "Function", "Tracer", "apply_box_op"]
