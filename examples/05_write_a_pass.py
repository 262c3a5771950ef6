"""Write a pass of your own, put it in a schedule, read its diff, and let rc.verify catch a wrong one."""

from dataclasses import dataclass

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, f64
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

import roicomp as rc
from roicomp_dialects.roi.tensor_ops import DivOp, FullOp, MulOp


@dataclass(frozen=True)
class MultiplyByReciprocal(ModulePass):
    """x / constant  ->  x * (1 / constant). It is not exact, so the compiler never does it unasked."""

    name = "multiply-by-reciprocal"
    stage = "roi"  # whole tensors. The others are "taps" and "loops", which is the default

    decimals: int = 17

    def apply(self, ctx, module):
        for op in [op for op in module.walk() if isinstance(op, DivOp)]:
            x, divisor = op.inputs
            full = divisor.owner
            if isinstance(full, FullOp) and isinstance(full.value.owner, arith.ConstantOp):
                number = round(1 / full.value.owner.value.value.data, self.decimals)
                constant = arith.ConstantOp(FloatAttr(number, f64))
                reciprocal = FullOp.make([divisor.type], value=constant.result, sizes=full.sizes)
                product = MulOp.make(op.result_types, inputs=[x, reciprocal.result])
                Rewriter.replace_op(op, [constant, reciprocal, product])


@rc.jit
def crops(image, boxes):
    return rc.roi_align(image, boxes, 8, sampling_ratio=2) / 255


def schedule_with(own):
    return rc.Schedule().then(own).fuse().vectorize("q")


image = np.random.default_rng(0).integers(0, 256, (1, 3, 48, 64), np.uint8)
boxes = np.array([[4, 4, 40, 28], [20, 8, 60, 44]], np.float32)

schedule = schedule_with(MultiplyByReciprocal())
for step in crops.lower(image, boxes, schedule=schedule).steps:
    if step.name.startswith(MultiplyByReciprocal.name):
        print(step.diff)
print(rc.verify(crops, image, boxes, schedule=schedule))

try:
    rc.verify(crops, image, boxes, schedule=schedule_with(MultiplyByReciprocal(decimals=3)))
except rc.MismatchError as error:
    print(f"\nWith the reciprocal rounded to 3 decimals:\n{error}")
else:
    raise SystemExit("rc.verify missed the wrong pass")
