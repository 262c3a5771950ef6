"""Random crops, warps, pastings and suppressions, with every buffer against a guard page."""

from functools import partial

import numpy as np

import roicomp as rc
from roicomp.reference import evaluate
from roicomp.runtime import launch, threads
from tests.fuzzing.guards import Guards
from tests.fuzzing.harness import HOST_TARGETS
from tests.fuzzing.inputs import NOT_FINITE, wild_corners
from tests.fuzzing.programs import pick


class PictureTrial:
    """One kernel. Each case has new sizes, strides and rows, some of them empty, far away or not finite."""

    OPS = ("resized_crop", "warp", "paste_masks", "nms")

    def __init__(self, rng, op, monkeypatch):
        self.rng, self.op, self.monkeypatch, self.guards = rng, op, monkeypatch, Guards(rng)
        self.guards.install(monkeypatch)
        monkeypatch.setattr(launch, "SHARED_ELEMENTS", 1)
        self.channels, self.form = pick(rng, 1, 2, 3, 3, 3, 4, 5, 7), pick(rng, (2, 3), (3, 3), (4, 2))
        self.dtype = pick(rng, "uint8", "uint8", "uint16", "float16", "float32")
        self.options = self.random_options()
        self.width = pick(rng, None, None, 1, 3, 17)  # if it is fixed, so are the masks of remainders
        data, rows, size = self.arguments()
        layout = pick(rng, "contiguous", "strided_rows", "strided")
        fixed = [n if axis == self.channel_axis() else None for axis, n in enumerate(data.shape)]
        specs = [
            rc.Spec(fixed, data.dtype, layout),
            rc.Spec((None, *rows.shape[1:]), rows.dtype),
            rc.Spec((None, self.width, 0), size.dtype),
        ]
        target = pick(rng, "cpu", *HOST_TARGETS)
        self.notes = [self.options, specs, target]
        self.module = rc.jit(self.function).lower(*specs, schedule=rc.Schedule()).source
        self.kernel = rc.Lowered(self.module, target=target).compile()

    def random_options(self):
        choose = partial(pick, self.rng)
        if self.op == "nms":
            return {"iou_threshold": choose(0.0, 0.3, 0.8)}
        if self.op == "paste_masks":
            return {"threshold": choose(None, 99.5), "covers": choose("box", "image")}
        options = {"layout": choose("HWC", "HWC", "CHW"), "fill": choose(0, 77)}
        filters = ("nearest", "bilinear", "bilinear", "bicubic")
        if self.op == "warp":
            return options | {
                "filter": choose(*filters),
                "border": choose("constant", "replicate", "reflect"),
            }
        return options | {"filter": choose(*filters, "area"), "antialias": choose(True, False)}

    def channel_axis(self):
        return self.options.get("layout", "").find("C")

    def function(self, data, rows, size):
        if self.op == "nms":
            return rc.nms(rows, data[:, 0], classes=data[:, 1], max_output=size.shape[1], **self.options)
        return getattr(rc, self.op)(data, rows, size.shape[:2], **self.options)

    def arguments(self):
        rng, count = self.rng, pick(self.rng, 0, 1, 2, 5)
        sides = [pick(rng, 1, 2, 3, 9, 40), pick(rng, 1, 2, 3, 8, 43, 150, 270)]
        size = np.empty((pick(rng, 0, 1, 2, 17), self.width or pick(rng, 0, 1, 5, 16, 35), 0), "uint8")
        count = pick(rng, count, 40, 300) if self.op == "nms" else count
        frame = size.shape[:2] if self.op == "paste_masks" else sides
        boxes = wild_corners(rng, count, (1, 1, *np.maximum(frame, 1)), 300)[:, 1:].astype("float32")
        if self.op == "nms":
            return rng.choice([0, 1, 2.5, -0.0, *NOT_FINITE[:3]], (count, 2)).astype("float32"), boxes, size
        shape = [count, *sides] if self.op == "paste_masks" else list(sides)
        if self.op != "paste_masks":
            shape.insert(self.channel_axis(), self.channels)
        dtype = "float32" if self.op == "paste_masks" else self.dtype
        return (
            (rng.random(shape) * 255).astype(dtype),
            self.transforms(count) if self.op == "warp" else boxes,
            size,
        )

    def transforms(self, count):
        """Far from singular, so that float32 places their pixels well. Or just singular, or not finite."""
        rng = self.rng
        usual = [[0, 0], [30, 0], [30, 20], [0, 20]] if self.form == (4, 2) else np.eye(3)[: self.form[0]]
        spread = 3 if self.form == (4, 2) else np.array([[0.15, 0.15, 9], [0.15, 0.15, 9], [4e-4, 4e-4, 0]])
        rows = usual + rng.normal(size=(count, *self.form)) * np.resize(spread, self.form)
        for row in rows:
            match rng.integers(8):
                case 0:
                    row[:] = rng.integers(3)
                case 1:
                    row.flat[rng.integers(row.size)] = pick(rng, *NOT_FINITE[:3])
                case 2 | 3 | 4 if self.form == (2, 3):  # only scaled and shifted
                    row[:, :2] = np.diag(rng.choice([-1, 1], 2) * np.exp(rng.uniform(-2.5, 1, 2)))
        return rows.astype("float32")

    def run(self, values, thread_count):
        self.monkeypatch.setattr(threads, "_count", thread_count)
        self.guards.recycle()
        result = self.kernel(
            *(self.guards.copy(v, spec.layout) for v, spec in zip(values, self.kernel.inputs))
        )
        self.guards.recycle()
        return result.copy()

    def check(self):
        values = self.arguments()
        found, (wanted,) = self.run(values, 1), evaluate(self.module, *values)
        notes = [*self.notes, [v.shape for v in values], values[1].tolist()]
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), notes
        tolerance = 0 if self.op == "nms" or self.options.get("threshold") else 1
        close = np.isclose(found.astype(float), wanted.astype(float), rtol=0, atol=tolerance, equal_nan=True)
        # Rounding may tip a threshold, or the choice of the nearest pixel.
        jumps = self.options.get("threshold") or (self.op, self.options.get("filter")) == ("warp", "nearest")
        assert (~close).sum() <= (self.channels + close.size // 100 if jumps else 0), notes
        if values[1].size and self.op != "nms":
            values[1][0] *= pick(self.rng, 1, 1e3, 1e4, 1e12, 1e-20)  # too vast for the interpreter
            np.testing.assert_allclose(*(self.run(values, n).astype(float) for n in (1, 3)), rtol=0, atol=1)
