"""A linear box op's gradient for its map, as an op of its own. It takes only the map's shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.ops.sampling import SamplingCall
from roicomp.ops.types import Array, ArrayLike, Scalar
from roicomp.runtime.adapters import adapter_of
from roicomp.runtime.arrays import FLOATS
from roicomp.trace.options import as_python, integer, scalar
from roicomp.trace.primitives.movement import as_tensor, pinned
from roicomp.trace.pytorch import is_symbolic
from roicomp.trace.sizes import Dim, as_size, examples, show
from roicomp.trace.tracing import Trace

MAX_SIZE = 2**31 - 1


def _size(size: Any) -> Any:
    if isinstance(size, Dim):
        return as_size(size)
    return size if is_symbolic(size) else integer(size, "input_shape", 0, MAX_SIZE)


@dataclass(frozen=True, eq=False)
class Backward(SamplingCall):
    """Runs or traces the gradient. The output size comes from the shape of `grad`."""

    maps: tuple[str, ...] = ("input_shape",)
    refuses_pictures: bool = False

    def apply_to(
        self,
        grad: Array,
        boxes: ArrayLike,
        input_shape: Sequence[Any],
        spatial_scale: Scalar,
        options: tuple[Any, ...],
        batch_index: ArrayLike | None = None,
        padded: bool = False,
        channels_last: bool = False,
        out: Array | None = None,
    ) -> Any:
        if not isinstance(input_shape := as_python(input_shape), (tuple, list)) or len(input_shape) != 4:
            raise ArgumentError(f"input_shape must be (N, C, H, W), got {input_shape!r}")
        shape = [n if type(n) is int and 0 <= n <= MAX_SIZE else _size(n) for n in input_shape]
        traced = tuple(shape) if Dim in map(type, shape) else None
        shape_only: Any = None
        if traced is None:
            if math.prod([n for n in shape if type(n) is int and n]) > 2**56:
                raise ArgumentError(
                    f"input_shape must describe an array that fits in memory, got {input_shape}"
                )
            # An array with no elements takes N, H and W to the kernel as run-time values.
            shape_only = adapter_of(grad).shape_only(shape, grad)
        scale = scalar(spatial_scale, "spatial_scale")
        operands = {"grad": grad, "input_shape": shape_only, "spatial_scale": scale}
        return self.apply(operands, boxes, batch_index, (traced, *options), padded, channels_last, out)

    def __call__(
        self,
        trace: Trace,
        operands: dict[str, Any],
        padded: bool,
        channels_last: bool,
        shape: Any,
        *options: Any,
    ) -> Any:
        grad = as_tensor(trace, operands["grad"], "grad")
        if len(grad.shape) != 4:
            raise ArgumentError(f"grad must have shape [K, C, P, Q], got {show(grad.shape)}")
        if grad.element not in FLOATS:
            raise ArgumentTypeError(f"grad must hold one of {', '.join(FLOATS)}; got {grad.element}")
        for axis in (1, 2, 3):
            grad = pinned(trace, grad, axis, "grad")
        shape = shape or trace.tensor(operands["input_shape"], "input_shape").shape[:4]
        zeros = trace.full(0.0, shape, grad.element)  # the gradient ignores the map's values
        size = examples(grad.shape[2:])
        return self.record(
            trace, operands | {"input_shape": zeros}, options, size, padded, channels_last, grad
        )
