"""Add bicubic RoIAlign from outside the package. Its gradients, vectors and threads come for free."""

import numpy as np

import roicomp as rc
from roicomp import extend

SAMPLES = 2  # for each bin, along each axis
BICUBIC = extend.SamplingDef("example.bicubic", samples=SAMPLES)


@extend.geometry_of(BICUBIC)
class Bicubic(extend.Separable):
    """For the compiler: the taps of sample u of bin p, along one axis. The border repeats outwards."""

    def along(self, span, p, u):
        real = span.start.type
        position = (p.to(real) + (u.to(real) + 0.5) / SAMPLES) / span.bins
        t = span.start - 0.5 + (span.end - span.start) * position
        low = t.floor()
        f, g = t - low, 1 - (t - low)
        catmull_rom = [-f * g * g / 2, g * (1 + f - 1.5 * f * f), f * (1 + g - 1.5 * g * g), -g * f * f / 2]
        pixels = [extend.clamp(low.to(extend.INDEX) + k, 0, span.size - 1) for k in (-1, 0, 1, 2)]
        return extend.Sample(SAMPLES, [(pixel, w / SAMPLES) for pixel, w in zip(pixels, catmull_rom)])


@extend.reference_of(BICUBIC)
def reference(box):
    """For the interpreter: all of one box's taps, in NumPy. Another formula, so the two check each other."""

    def along(start, end, bins, size):
        sample = np.arange(bins * SAMPLES).repeat(4)
        t = start - 0.5 + (end - start) * (sample + 0.5) / (bins * SAMPLES)
        pixel = np.floor(t).astype(int) + np.resize([-1, 0, 1, 2], len(t))
        d = np.abs(t - pixel)
        weight = np.where(d <= 1, np.polyval([1.5, -2.5, 0, 1], d), np.polyval([-0.5, 2.5, -4, 2], d))
        return sample // SAMPLES, pixel.clip(0, size - 1), weight / SAMPLES

    x1, y1, x2, y2 = box.scaled
    p, y, down = (column[:, None] for column in along(y1, y2, box.size[0], box.image.shape[1]))
    q, x, across = along(x1, x2, box.size[1], box.image.shape[2])
    yield extend.Taps(p, q, y, x, down * across)


@rc.jit
def bicubic(features, boxes):
    return extend.apply_box_op(BICUBIC, features, boxes, output_size=7, spatial_scale=0.25)


rng = np.random.default_rng(0)
features = rng.standard_normal((1, 32, 24, 32), np.float32)
corners = rng.uniform(-8, 80, (12, 2))
boxes = np.c_[corners, corners + rng.uniform(8, 60, (12, 2))].astype(np.float32)
print(f"It gets the default schedule of any box op:\n{bicubic.lower(features, boxes).schedule!r}")


@rc.jit
def with_gradient(features, boxes):
    pooled, pull = rc.vjp(bicubic, features, boxes, argnums=0)  # argnums=1 gives the boxes' gradient
    return pooled, *pull(pooled)


results = with_gradient(features, boxes), rc.interpret(with_gradient)(features, boxes)
for name, compiled, expected in zip(("result", "gradient"), *results):
    error = np.abs(compiled - expected).max() / np.abs(expected).max()
    print(f"The {name} is within {error:.0e} of the interpreter's")
    assert error < 1e-4
