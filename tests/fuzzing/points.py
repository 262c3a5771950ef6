"""Random calls of the ops that read further operands, with coordinates of every kind."""

import numpy as np

from tests.fuzzing.harness import Trial
from tests.fuzzing.inputs import NOT_FINITE, random_shape, wild_corners
from tests.fuzzing.programs import FLOATS, Program, pick
from tests.support import noise, random_map


def _wild(rng, coordinates):
    """Some move to round numbers, where pixels and borders are, and some far away."""
    draw = rng.random(coordinates.shape) * pick(rng, 0.2, 1, 1, 10)
    coordinates = np.where(draw < 0.1, np.round(coordinates * 4) / 4, coordinates)
    return np.where(draw < 0.02, rng.choice([*NOT_FINITE, 3e38, 40, -900], draw.shape), coordinates)


class PointTrial(Trial):
    """A program takes (x, coordinates, more, integers, cotangent, scale), and each op uses what it needs."""

    def __init__(self, rng, seed, monkeypatch):
        self.op = ("grid", "attention", "deform")[seed % 3]
        if self.op == "attention":  # in a layout with channels, the value's length would be static
            self.layouts = ("contiguous", "contiguous", "strided_rows", "strided")
        self.size, self.heads = (pick(rng, 1, 2, 5), pick(rng, 1, 3, 7)), pick(rng, 1, 2, 3)
        self.counts = [pick(rng, 1, 2, 4, 4, 7) for _ in range(pick(rng, 1, 2, 3, 4))]
        flag, layout = pick(rng, False, True), f"channels_last={pick(rng, False, True)}"
        mode, padding = (
            pick(rng, "bilinear", "bilinear", "nearest", "bicubic"),
            pick(rng, "zeros", "zeros", "border", "reflection"),
        )
        call = {
            "grid": f"rc.grid_sample(x, at, {mode!r}, {padding!r}, {flag}, {layout})",
            "attention": f"rc.deformable_attention(x, levels, at, more, num_points={self.counts}, "
            f"method={pick(rng, 'default', 'default', 'discrete')!r})",
            "deform": f"rc.deform_roi_pool(x, more, at, {self.size}, scale, {rng.integers(3)}, {layout})",
        }[self.op]
        dtype = pick(rng, *FLOATS, "float32", "float32", "uint8")
        floats = range(dtype == "uint8", 3 if self.op == "attention" else 2)
        if wrt := pick(rng, (), (), tuple(floats), tuple(floats), (pick(rng, *floats),)):
            call = f"rc.vjp(lambda x, at, more: {call}, x, at, more, argnums={wrt})[1](cotangent)"
        source = f"def program(x, at, more, levels, cotangent, scale):\n    return {call}"
        channels = pick(rng, 1, 2, 3, 5, 8, 16, 17, 32, 67)
        height, width = random_shape(rng, 1)[2:]
        if self.op == "attention":  # an example value of four pixels or fewer would fix its length
            height = max(height, 5)
        super().__init__(rng, Program(source, (2, channels, height, width), 3, dtype, False), monkeypatch)

    def arguments(self, shape, count, wild, reach=1000):
        rng, (images, channels, height, width) = self.rng, shape
        levels = np.array([(-(-height >> k), max(width >> k, 1)) for k in range(len(self.counts))])
        more, points = np.zeros(1), count * pick(rng, 1, 1, 7)
        if self.op == "grid":
            at = rng.uniform(-1.3, 1.3, (images, pick(rng, 1, 2, 3), points, 2))
            result = (images, channels, *at.shape[1:3])
        elif self.op == "attention":
            shape = (images, levels.prod(axis=1).sum(), self.heads, channels)
            at = rng.uniform(-0.2, 1.2, (images, points, self.heads, sum(self.counts), 2))
            more, result = rng.standard_normal(at.shape[:-1]), (images, points, self.heads * channels)
        else:
            at, more = 3 * rng.standard_normal((count, 2, *self.size)), wild_corners(rng, count, shape, reach)
            result = (count, channels, *self.size)
        dtype = self.program.dtype
        real = "float64" if dtype == "float64" else "float32"
        at, cotangent = (
            _wild(rng, at) if wild else at,
            noise(rng, result, real if dtype == "uint8" else dtype),
        )
        return [
            random_map(rng, shape, dtype),
            at.astype(real),
            more.astype(real),
            levels,
            cotangent,
            pick(rng, 1.0, 0.7),
        ]
