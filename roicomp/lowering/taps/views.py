"""Reading a transposed, sliced or converted tensor where it lies in memory.

A map that moves data fuses into a reader of single elements. A gather takes whole tensors, so it gets views.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import f32, f64
from xdsl.ir import BlockArgument, SSAValue

from roicomp.ir.builder import emit
from roicomp.ir.dsl import Value, unwrap
from roicomp.ir.tensors import Tensor, are_same, sized_type
from roicomp_dialects import taps
from roicomp_dialects.roi import tensor_ops as roi
from roicomp_dialects.roi.types import DENSE_LAYOUTS, layout_of, memory_order
from roicomp_dialects.syntax import element_of

Tensors = dict[SSAValue, Tensor]


def origin_of(value: SSAValue) -> SSAValue:
    """The tensor before any reshapes and transposes that leave each element where it is in memory."""
    op = value.owner
    if not isinstance(op, roi.ReshapeOp | roi.TransposeOp) or layout_of(op.input) not in DENSE_LAYOUTS:
        return value
    if isinstance(op, roi.ReshapeOp):
        stays = layout_of(op.input) == layout_of(value) == "contiguous"
    else:
        stays = [op.option("axes")[axis] for axis in memory_order(value)] == list(memory_order(op.input))
    return origin_of(op.input) if stays else value


def maps_in_place(maps: Sequence[SSAValue], tensors: Tensors) -> Tensors:
    """Views of an op's maps. It widens each element as it reads it, so a cast to floats can be skipped."""
    found = [in_place(x, tensors, converts=element_of(x) in (f32, f64)) for x in maps]
    if len({x.element for x in found}) > 1:
        found = [in_place(x, tensors) for x in maps]
    return dict(zip(maps, found))


def in_place(value: SSAValue, tensors: Tensors, converts: bool = False) -> Tensor:
    """The value as a view of memory that exists anyway, if it can be. With `converts`, of any type."""
    op, copy = value.owner, tensors[value]
    if isinstance(op, roi.CastOp):
        same = element_of(op.input) == element_of(value)
        source = in_place(op.input, tensors, converts and same)
        # What is computed would otherwise be stored in the wider type.
        skips = same or (
            converts and (_is_argument(source) or source.element.bitwidth < copy.element.bitwidth)
        )
        return Tensor(source.ssa, copy.sizes) if skips else copy
    if not isinstance(op, roi.ReshapeOp | roi.TransposeOp | roi.SliceOp):
        return copy
    source = in_place(op.input, tensors, converts)
    if origin_of(value) is not value and source.layout == layout_of(op.input):
        return source.reshaped(copy.sizes, layout_of(value))
    if isinstance(op, roi.SliceOp):
        is_cut = [axis == op.option("axis") for axis in range(len(copy.sizes))]
        offsets = [Value(op.start) if cut else 0 for cut in is_cut]
        steps = [op.option("step") if cut else 1 for cut in is_cut]
        return _view(source, copy.sizes, range(len(is_cut)), offsets, steps)
    axes = op.option("axes") if isinstance(op, roi.TransposeOp) else _kept_axes(source.sizes, copy.sizes)
    return copy if axes is None else _view(source, copy.sizes, axes, [0] * len(source.sizes), [1] * len(axes))


def _view(
    source: Tensor,
    sizes: Sequence[Value],
    axes: Sequence[int],
    offsets: Sequence[Value | int],
    steps: list[int],
) -> Tensor:
    """A view, whose type promises nothing about its strides. The loops stage finds the static ones."""
    parts = {"offsets": unwrap(offsets), "sizes": unwrap(sizes), "axes": axes, "steps": steps}
    view = taps.ViewOp.make([sized_type(source.element, sizes, "strided")], tensor=source.ssa, **parts)
    return Tensor(emit(view)[0], tuple(sizes))


def _is_argument(x: Tensor) -> bool:
    ssa = x.ssa
    while isinstance(ssa.owner, taps.ViewOp | taps.ReshapeOp):
        ssa = ssa.owner.tensor
    return isinstance(ssa, BlockArgument)


def _kept_axes(old: Sequence[Value], new: Sequence[Value]) -> list[int] | None:
    """If a reshape only adds and drops axes of size 1: the old axis of each new one, or -1."""
    before, after = ([axis for axis, size in enumerate(sizes) if size.known != 1] for sizes in (old, new))
    # The number of elements stays, so if all sizes but one are the same, that one is too.
    if len(before) != len(after) or sum(not are_same(old[a], new[b]) for a, b in zip(before, after)) > 1:
        return None
    return [dict(zip(after, before)).get(axis, -1) for axis in range(len(new))]
