"""The public ops that normalise whole maps: spatial softmax and soft-argmax."""

from typing import Any, Literal

from roicomp.errors import ArgumentError
from roicomp.ops.sampling import require_pixels
from roicomp.ops.types import ArrayLike, ArrayT
from roicomp.runtime.arrays import FLOATS
from roicomp.trace.execution import call_op
from roicomp.trace.options import checked, scalar
from roicomp.trace.primitives.movement import as_tensor, broadcast_to, cast, pinned, reshaped
from roicomp.trace.pytorch import opaque
from roicomp.trace.sizes import Size, agree, example, examples, product, show
from roicomp.trace.tracing import Tensor, Trace, is_number
from roicomp_dialects.declarations.spatial_ops import (
    SOFT_ARGMAX,
    SPATIAL_SOFTMAX,
    SpatialDef,
    arithmetic_element,
)


def _per_field(trace: Trace, temperature: Any, fields: Size, element: str) -> Tensor:
    """The temperature as [F], in the type that the op computes in."""
    if is_number(temperature):
        return trace.full(temperature, (fields,), element)
    t = cast(trace, as_tensor(trace, temperature, "temperature"), element)
    given = examples(t.shape)
    # The fields' axis is 0 in [F] and [F, 1], and 1 in [1, F, 1] and [1, F, 1, 1]. kornia reads [F, 1, 1] as
    # one value for each image, where NumPy would read one for each field, so that is refused.
    axis = 0 if len(given) <= 2 else 1
    per_field = bool(given) and given[axis] != 1
    ones = [k for k in range(len(given)) if not (per_field and k == axis)]
    if any(given[k] not in (1, None) for k in ones) or (per_field and not agree(t.shape[axis], fields)):
        forms = f"{show([fields])}, {show([1, fields, 1])} or {show([1, fields, 1, 1])}"
        raise ArgumentError(f"temperature must be a number or one per field, {forms}; got {show(t.shape)}")
    for k in ones:
        t = pinned(trace, t, k, "temperature", 1)
    if per_field:
        return reshaped(trace, t, (t.shape[axis],))
    return broadcast_to(trace, reshaped(trace, t, (1,)), (fields,))


def _record(trace: Trace, operands: dict[str, Any], op: SpatialDef, *options: Any) -> Tensor:
    x = as_tensor(trace, operands["input"], "input")
    if len(x.shape) < 3 or 0 in examples(x.shape[-2:]):
        raise ArgumentError(
            f"input must have shape [..., F, H, W] with H and W of 1 or more, got {show(x.shape)}"
        )
    require_pixels(x, "input")
    element = x.element if x.element in FLOATS else "float32"
    if len(x.shape) == 4 and example(x.shape[1]) is not None:  # the schedule depends on the number of fields
        x = pinned(trace, x, 1, "input")
    *leading, fields, height, width = x.shape
    wide = arithmetic_element(element)
    temperature = _per_field(trace, operands["temperature"], fields, wide)
    attributes = tuple([(option.name, checked(option, value)) for option, value in zip(op.options, options)])
    maps = reshaped(trace, x, (product(leading), fields, height, width))
    result = (op.shape(maps.shape), wide if op.gives_positions else element, "contiguous")
    y = trace.emit(op.name, result, attributes, input=maps, temperature=temperature)
    return reshaped(trace, y, (*leading, *y.shape[1:]))


@opaque
def spatial_softmax(input: ArrayT, temperature: float | ArrayLike = 1.0, *, joint: bool = False) -> ArrayT:
    """The softmax of `input / temperature` over each map: [..., F, H, W] to the same shape.

    `temperature` is positive: a number, or an array with one value or one for each of the F fields.
    `joint` normalises the F maps together. uint8 input gives float32.
    """
    operands = {"input": input, "temperature": scalar(temperature, "temperature", above=0)}
    return call_op(_record, operands, (SPATIAL_SOFTMAX, joint))


@opaque
def spatial_soft_argmax(
    input: ArrayT,
    temperature: float | ArrayLike = 1.0,
    *,
    joint: bool = False,
    softmax: bool = True,
    normalized: bool = True,
    order: Literal["xy", "yx"] = "xy",
) -> ArrayT:
    """The expected position under `spatial_softmax`: [..., F, H, W] to [..., F, 2].

    Positions run from -1 to 1 across the map, or in pixels unless `normalized`; `order` is "xy" or "yx".
    Without `softmax`, the weights are `input / temperature` itself. The result is float32, unless the input
    is float64.
    """
    operands = {"input": input, "temperature": scalar(temperature, "temperature", above=0)}
    return call_op(_record, operands, (SOFT_ARGMAX, joint, softmax, normalized, order))
