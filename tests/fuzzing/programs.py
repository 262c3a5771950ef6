"""Random programs, as Python source, so that a failure prints what to run.

Each takes a map `x`, its boxes as `corners`, `rotated` and `normalized`, and a float `scale`.
"""

import math
from dataclasses import dataclass

import numpy as np

import roicomp as rc

ARGUMENTS = ("x", "corners", "rotated", "normalized", "scale")
FLOATS = ("float32", "float64", "float16", "bfloat16")


def pick(rng, *options):
    return options[rng.integers(len(options))]


@dataclass(frozen=True)
class BoxCall:
    """A template for calling a box op. It may use {x}, {size}, {ratio} and {flag}."""

    template: str
    box_gradient: bool = True

    @property
    def position_sensitive(self):
        return self.template.startswith("ps_")

    @property
    def boxes(self):
        return next(name for name in ARGUMENTS[1:] if f" {name}," in self.template)

    def source(self, rng, x, size, padded):
        call = self.template.format(
            x=x, size=size, ratio=pick(rng, -1, -1, 1, 2, 3), flag=pick(rng, False, True)
        )
        return f"rc.{call}, padded={padded}, channels_last={pick(rng, False, True)})"


_ALIGN = "roi_align({x}, corners, {size}, scale, {ratio}, {flag}"
BOX_CALLS = (
    BoxCall(_ALIGN),
    BoxCall(_ALIGN + ", mode='max'", False),
    BoxCall(_ALIGN + ", mode='corner_max'", False),
    BoxCall("roi_align_rotated({x}, rotated, {size}, scale, {ratio}, {flag}"),
    BoxCall(
        "multiscale_roi_align([{x}, {x}[:, :, ::2, ::2]], corners, {size}, [1.0, 0.5], {ratio}, {flag},"
        " canonical_scale=4, canonical_level=0"
    ),
    BoxCall("ps_roi_align({x}, corners, {size}, scale, {ratio}"),
    BoxCall("roi_pool({x}, corners, {size}, scale", False),
    BoxCall("ps_roi_pool({x}, corners, {size}, scale", False),
    BoxCall("precise_roi_pool({x}, corners, {size}, scale"),
    BoxCall("crop_and_resize({x}, normalized, {size}, fill=0.5"),
    BoxCall("crop_and_resize({x}, normalized, {size}, method='nearest'", False),
)


@dataclass(frozen=True)
class Program:
    source: str
    shape: tuple[int, ...]
    """Of `x`, in a call that is valid."""
    boxes: int
    dtype: str
    padded: bool

    def function(self):
        scope = {"np": np, "rc": rc}
        exec(self.source, scope)
        return rc.jit(scope["program"])


def _source(lines, result, wrt):
    """With `wrt`, the program gives the gradients for those arguments instead."""
    names = ", ".join(ARGUMENTS)
    source = [f"def forward({names}):", *(f"    {line}" for line in lines), f"    return {result}"]
    if not wrt:
        return "\n".join([*source, "program = forward"])
    argnums = tuple(map(ARGUMENTS.index, wrt))
    source += [f"def program({names}):", f"    y, pull = rc.vjp(forward, {names}, argnums={argnums})"]
    return "\n".join([*source, "    return pull(y)"])


def one_op(rng):
    """A box op or a spatial op, forward or backward, with sizes that fit no vector or tile."""
    dtype, padded = pick(rng, *FLOATS, "float32", "float32", "uint8"), rng.random() < 0.3
    channels = pick(rng, 1, 2, 3, 4, 5, 7, 13, 16, 17, 31, 64, 67, 131)
    if rng.random() < 0.12:
        result, wrt = _spatial_call(rng, "x"), pick(rng, (), ("x",), ("scale",))
    else:
        call, size = (
            pick(rng, *BOX_CALLS[:1], *BOX_CALLS),
            (pick(rng, 1, 2, 3, 5, 17), pick(rng, 1, 2, 3, 7, 19)),
        )
        if rng.random() < 0.06:  # past a tile of bins
            size = (41, 53)
        if call.position_sensitive:
            size = min(size[0], 3), min(size[1], 3)
            channels = min(channels, 19) * size[0] * size[1]
        result = call.source(rng, "x", size, padded)
        wrt = pick(rng, (), (), ("x",), ("x",), (call.boxes,) * call.box_gradient)
        if result.startswith("rc.roi_pool") and not wrt and rng.random() < 0.5:
            result = f"{result[:-1]}, return_argmax=True)"
    wrt = () if dtype == "uint8" and wrt == ("x",) else wrt
    return Program(_source([], result, wrt), (2, channels, 7, 11), 3, dtype, padded)


def _spatial_call(rng, x):
    options = f"{x}, scale, joint={pick(rng, False, True)}"
    extra = pick(rng, "", ", order='yx'", ", normalized=False", ", softmax=False")
    return pick(rng, f"rc.spatial_softmax({options})", f"rc.spatial_soft_argmax({options}{extra})")


class _Graph:
    """Grows a program a line at a time. Running each line on NumPy arrays gives its shape."""

    def __init__(self, rng):
        self.rng, self.lines, self.padded = rng, [], rng.random() < 0.3
        self.shape = (
            pick(rng, 1, 2, 3),
            pick(rng, 1, 2, 3, 6, 17),
            pick(rng, 1, 2, 5, 9),
            pick(rng, 1, 4, 7, 18),
        )
        self.boxes = pick(rng, 0, 1, 2, 3, 5)
        self.shapes = {"x": self.shape}
        self.calls, self.unused = [], []

    def operand(self, fits=lambda shape: True):
        """Usually the latest value that fits, so that chains grow."""
        names = [name for name, shape in self.shapes.items() if fits(shape)]
        name = pick(self.rng, *names) if self.rng.random() < 0.25 else names[-1]
        return name, self.shapes[name]

    def add(self, expression, shape=None):
        """Without a shape, the expression must run on NumPy arrays."""
        if shape is None:
            arrays = {name: np.ones(sizes) for name, sizes in self.shapes.items()}
            shape = np.shape(eval(expression, {"np": np, "scale": 1.0, **arrays}))
        if len(shape) <= 6 and math.prod(shape) <= 30_000:
            name = f"t{len(self.lines)}"
            self.lines.append(f"{name} = {expression}")
            self.shapes[name] = tuple(shape)
            self.unused = [*(other for other in self.unused if other not in expression), name]

    def unary(self):
        x, shape = self.operand()
        forms = (
            "rc.relu({})",
            "rc.sigmoid({})",
            "rc.exp(-abs({}))",
            "rc.sqrt({} ** 2 + 1)",
            "-{}",
            "{} * scale",
        )
        self.add(pick(self.rng, *forms, "{}.clip(-0.5, 0.7)", "{} / (x.shape[2] + 1)").format(x), shape)

    def cast(self):
        x, shape = self.operand()
        self.add(f"{x}.astype({pick(self.rng, *FLOATS, 'float64', 'float32')!r})", shape)

    def binary(self):
        a, shape = self.operand()

        def broadcasts(other):
            return all(m == n or 1 in (m, n) for m, n in zip(shape[::-1], other[::-1]))

        b = pick(self.rng, *(name for name, other in self.shapes.items() if broadcasts(other)))
        forms = (
            "{} + {}",
            "{} - 0.5 * {}",
            "{} * {}",
            "{} / (1 + {} ** 2)",
            "np.maximum({}, {})",
            "np.minimum({}, {})",
        )
        self.add(pick(self.rng, *forms).format(a, b))

    def reduce(self):
        x, shape = self.operand()
        axes = tuple(axis for axis in range(len(shape)) if self.rng.random() < 0.4)
        op = pick(self.rng, "sum", "mean", "max") if all(shape[axis] for axis in axes) else "sum"
        self.add(f"{x}.{op}(axis={axes}, keepdims={pick(self.rng, False, True)})")

    def transpose(self):
        x, shape = self.operand()
        axes = tuple(self.rng.permutation(len(shape)).tolist())
        if len(shape) == 4:
            axes = pick(self.rng, axes, (0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2))
        self.add(f"{x}.transpose({axes})")

    def reshape(self):
        x, shape = self.operand(len)
        sizes = [f"{x}.shape[{axis}]" for axis in range(len(shape))]
        at = int(self.rng.integers(len(shape)))
        factor = pick(self.rng, *(k for k in (1, 2, 3, 7) if shape[at] % k == 0))
        merged, split = [" * ".join(sizes[at : at + 2])], [f"{sizes[at]} // {factor}", str(factor)]
        sizes[at : at + 2] = pick(self.rng, merged, split + sizes[at + 1 : at + 2], sizes[at : at + 2][::-1])
        self.add(f"{x}.reshape(({', '.join(sizes)},))")

    def index(self):
        x, shape = self.operand(len)
        slices = (":",) * 9 + ("1:", ":-1", "::2", "::-1", "-2::-3", ":1", "1:3", "None, :")
        items = [pick(self.rng, *slices, *("0", "-1") * (size > 0)) for size in shape]
        self.add(f"{x}[{', '.join(items)}]")

    def concatenate(self):
        x, shape = self.operand(len)
        axis = int(self.rng.integers(len(shape)))

        def rest(sizes):
            return len(sizes), sizes[:axis], sizes[axis + 1 :]

        names = [name for name, other in self.shapes.items() if rest(other) == rest(shape)]
        parts = [x, *(pick(self.rng, *names) for _ in range(pick(self.rng, 1, 1, 2)))]
        self.add(f"np.concatenate([{', '.join(parts)}], {axis})")

    def box_op(self):
        x, shape = self.operand(lambda s: len(s) == 4 and s[0] >= self.shape[0] and s[2] and s[3])
        call, size = (
            pick(self.rng, *BOX_CALLS[:1] * 3, *BOX_CALLS),
            (pick(self.rng, 1, 2, 3), pick(self.rng, 1, 2, 5)),
        )
        channels = shape[1]
        if call.position_sensitive:
            size = pick(
                self.rng, *(s for s in ((1, 1), (2, 1), (1, 3), (2, 3)) if channels % math.prod(s) == 0)
            )
            channels //= math.prod(size)
        elif self.rng.random() < 0.03:
            size = (0, 2)
        self.calls.append(call)
        self.add(call.source(self.rng, x, size, self.padded), (self.boxes, channels, *size))

    def spatial_op(self):
        x, shape = self.operand(lambda s: len(s) > 2 and s[-1] and s[-2])
        call = _spatial_call(self.rng, x)
        self.add(call, (*shape[:-2], 2) if "argmax" in call else shape)


def graph(rng):
    """Tensor ops around box ops and spatial ops, or the gradient of that."""
    grown = _Graph(rng)
    steps = [grown.unary, grown.binary, grown.reduce, grown.transpose, grown.reshape, grown.index] * 2
    steps += [grown.concatenate, grown.cast, grown.reduce, grown.box_op, grown.spatial_op]
    chosen = [pick(rng, *steps) for _ in range(rng.integers(1, 7))]
    chosen.insert(pick(rng, 0, 0, 0, 1, 2), pick(rng, *[grown.box_op] * 4, grown.spatial_op, grown.binary))
    for step in chosen:
        step()
    wrt = pick(rng, (), (), ("x",))
    if wrt and grown.calls and all(call.box_gradient for call in grown.calls) and rng.random() < 0.3:
        wrt = ("x", grown.calls[0].boxes)
    dtype = pick(rng, "float64", "float64", "float32", "float32", "float32", "float16")
    results = grown.unused + [pick(rng, *grown.shapes) for _ in range(pick(rng, 0, 0, 0, 1, 2))]
    source = _source(grown.lines, ", ".join(results or ["x"]), wrt)
    return Program(source, grown.shape, grown.boxes, dtype, grown.padded)
