"""Add an op that reads further tensors: warp an image by optical flow, and fade it by a visibility mask.

The declaration names the tensors and their axes. Their checks and their gradients follow from it.
"""

import numpy as np

import roicomp as rc
from roicomp import extend

FLOW_WARP = extend.SamplingDef(
    "example.flow_warp",
    (extend.Real("gain"),),
    # K counts the result's rows, and P and Q its pixels. All three may change without a new compile.
    operands=(extend.Operand("flow", ("K", 2, "P", "Q")), extend.Operand("visible", ("K", "P", "Q"))),
    box_columns=None,
    has_size=False,
    scalar=None,
)


@extend.geometry_of(FLOW_WARP)
class FlowWarp(extend.Points):
    """For the compiler: the four taps of one output pixel. `read` takes each operand at that pixel."""

    def at(self, box, sizes, bin, sample):
        dx, dy = (self.read("flow", axis) * self.op.option("gain") for axis in (0, 1))
        rows = extend.linear_taps(dy + bin[0].to(dy.type), sizes[0])
        columns = extend.linear_taps(dx + bin[1].to(dx.type), sizes[1])
        visible = self.read("visible")
        return extend.Sample((1, 1), [((y, x), visible * wy * wx) for y, wy in rows for x, wx in columns])


@extend.reference_of(FLOW_WARP)
def reference(row):
    """For the interpreter: all the taps of one image. It takes their derivatives by finite differences."""
    _, height, width = row.image.shape
    p, q = np.indices(row.size)
    dx, dy = row.operands["flow"] * row.op.option("gain")
    y, x = np.clip(p + dy, 0, height - 1), np.clip(q + dx, 0, width - 1)
    for i, j in np.ndindex(2, 2):
        pixel_y, pixel_x = np.floor(y).astype(int) + i, np.floor(x).astype(int) + j
        weight = row.operands["visible"] * (1 - np.abs(y - pixel_y)) * (1 - np.abs(x - pixel_x))
        yield extend.Taps(p, q, pixel_y.clip(max=height - 1), pixel_x.clip(max=width - 1), weight)


def flow_warp(image, flow, visible):
    return extend.apply_box_op(FLOW_WARP, image, flow=flow, visible=visible, gain=2.0)


@rc.jit
def with_gradients(image, flow, visible):
    warped, pull = rc.vjp(flow_warp, image, flow, visible)
    return warped, *pull(warped)


rng = np.random.default_rng(0)
image = rng.standard_normal((2, 3, 24, 32), np.float32)
flow, visible = rng.standard_normal((2, 2, 24, 32), np.float32), rng.random((2, 24, 32), np.float32)

results = with_gradients(image, flow, visible), rc.interpret(with_gradients)(image, flow, visible)
names = "result", "image's gradient", "flow's gradient", "mask's gradient"
for name, compiled, expected in zip(names, *results):
    error = np.abs(compiled - expected).max() / np.abs(expected).max()
    print(f"The {name} is within {error:.0e} of the interpreter's")
    assert error < 1e-4
