"""What the references of all sampling ops share: the rules for rows, and the three uses of a row's taps.

An op's reference lists the taps of one row. Summing them gives the forward, and adding a cotangent back along
them gives the maps' gradient. A maximum lists only the taps of each argmax. The gradient for the boxes or
another operand is again such a sum, with each weight replaced by its derivative.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from xdsl.ir import SSAValue

from roicomp.errors import ArgumentError, IRError
from roicomp.reference.values import check_shape, geometry_type
from roicomp.runtime.arrays import FLOATS
from roicomp_dialects.declarations.sampling import Operand, SamplingDef
from roicomp_dialects.roi.box_ops import BoxOp, op_class

MAX_COORDINATE = 2**22
BLOCK = 2**18
"""How many samples or products to hold at once. It bounds memory and nothing else."""


@dataclass(frozen=True)
class Box:
    """One row of a sampling op. Its floats have the geometry's type, and `scalar` is usually the scale."""

    op: BoxOp
    coordinates: np.ndarray
    scalar: np.floating
    image: np.ndarray
    """[C, H, W]: the image that the row names."""
    operands: Mapping[str, np.ndarray]
    """The declared operands. Of one with a K axis, this is the row's part, without that axis."""
    shape: tuple[int, ...]
    """[C, P, Q]: that of the row's result."""
    groups: int

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[1], self.shape[2]

    @property
    def scaled(self) -> np.ndarray:
        return self.coordinates * self.scalar


class Taps(NamedTuple):
    """Bin (p, q) gains `weight` times pixel (y, x), which is on the map. The fields broadcast together."""

    p: ArrayLike
    q: ArrayLike
    y: ArrayLike
    x: ArrayLike
    weight: ArrayLike
    channel: ArrayLike | None = None
    """The one channel that each tap applies to; None for all of them."""
    group: ArrayLike | None = None
    """Or the one group of channels."""


TapsFunction = Callable[[Box], Iterable[Taps]]


@dataclass(frozen=True)
class Reference:
    taps: TapsFunction
    slopes: Callable[[Box, np.ndarray], Iterable[Taps]] | None = None
    """The taps' derivative as the box's coordinates move in a direction. None takes a finite difference."""
    contrast: Callable[[Box], np.ndarray] = lambda box: box.image
    """What `slopes` weigh: the image less the fill, where that takes the weight that the taps lose."""
    operand_slopes: Callable[[Box, Mapping[str, np.ndarray]], Iterable[Taps]] | None = None
    """The same, as the operands move in a direction each."""
    magnitudes: Callable[[Box], np.ndarray] = lambda box: box.scaled
    """The numbers that must stay within MAX_COORDINATE."""
    constant: Callable[[Box], ArrayLike] = lambda box: 0.0
    """[P, Q] or [C, P, Q]: what each bin holds before its taps are added."""
    result: Callable[[Box, np.ndarray], np.ndarray] = lambda box, values: values
    """The row's result from its bins' values, if it is not those: an op that gives integers rounds here."""
    invalid: Callable[[Box], np.ndarray] | None = None
    """[P, Q] or [P, Q, G, S]: the samples that have no taps, and make their bins and their gradients NaN."""


_REFERENCES: dict[type[BoxOp], Reference] = {}


def register(*ops: SamplingDef | type[BoxOp], **extras: Any) -> Callable[[TapsFunction], TapsFunction]:
    """Make a function that yields one box's `Taps` the reference for an op, gradients included.

        @register(CornerOp)
        def corner(box):
            x, y = box.scaled[:2].astype(int)
            if 0 <= y < box.image.shape[1] and 0 <= x < box.image.shape[2]:
                yield Taps(p=0, q=0, y=y, x=x, weight=1.0)

    The function never sees a padded row or a box that is not finite. `extras` are `Reference`'s other fields.
    """

    def decorate(taps: TapsFunction) -> TapsFunction:
        _REFERENCES.update(dict.fromkeys(map(op_class, ops), Reference(taps, **extras)))
        return taps

    return decorate


def evaluate(op: BoxOp, values: Mapping[SSAValue, np.ndarray]) -> Sequence[np.ndarray]:
    if type(op) not in _REFERENCES:
        raise IRError(f"{op.name} has no reference; give it one with roicomp.reference.register")
    reference = _REFERENCES[type(op)]
    sizes = _axis_sizes(op, values)
    shape = op.definition.result_shape(values[op.maps[0]].shape[1], sizes)
    rows, bad = _rows(op, values, reference, sizes, shape[1:])

    if op.cotangent is None:
        pooled, argmax = np.zeros(shape), np.full(shape if len(op.outputs) == 2 else (), -1)
        pooled[bad] = np.nan
        for row, _, _, box in rows:
            pooled[row] = reference.result(box, _gather(box, reference.taps(box)) + reference.constant(box))
            invalid = np.any(_invalid_samples(reference, box), axis=0)
            pooled[row][np.repeat(invalid, shape[1] // box.groups, axis=0)] = np.nan
            if argmax.ndim:
                for bins, (_, y, x), _ in _entries(box, reference.taps(box)):
                    argmax[row].flat[bins] = y * box.image.shape[2] + x
        return [pooled, argmax][: len(op.outputs)]

    check_shape(values[op.cotangent], shape, "the cotangent")
    cotangent = values[op.cotangent].astype(np.float64, order="C")
    if op.form == "maps":
        gradients = [np.zeros(values[level].shape) for level in op.maps]
        for row, level, image, box in rows:
            _scatter(box, reference.taps(box), cotangent[row], gradients[level][image])
        return gradients

    declared = {each.name: each for each in (Operand("boxes", ("K", "columns")), *op.definition.operands)}
    gradients = []
    for name, x in op.differentiable_operands().items():
        gradients.append(np.zeros(values[x].shape))
        for row in np.flatnonzero(bad).tolist():
            _part(declared[name], gradients[-1], row)[...] = np.nan
        for row, _, _, box in rows:
            _add_gradient(
                reference, box, declared[name], cotangent[row], _part(declared[name], gradients[-1], row)
            )
    return gradients


def _axis_sizes(op: BoxOp, values: Mapping[SSAValue, np.ndarray]) -> dict[str, int]:
    rows = len(values[op.maps[0] if op.boxes is None else op.boxes])
    sizes = op.definition.axis_sizes(rows, op.options, [values[x].shape for x in op.params])
    for operand, x in zip(op.definition.operands, op.params):
        check_shape(values[x], operand.shape(sizes), operand.name)
    return sizes


def _part(operand: Operand, array: np.ndarray, row: int) -> np.ndarray:
    """A view of what one row reads."""
    return array[(*(row if axis == "K" else slice(None) for axis in operand.axes), ...)]


def _rows(
    op: BoxOp,
    values: Mapping[SSAValue, np.ndarray],
    reference: Reference,
    sizes: Mapping[str, int],
    shape: tuple[int, ...],
) -> tuple[list[tuple[int, int, int, Box]], np.ndarray]:
    """(row, level, image, box) for each row that reads a map, and a mask of the rows that give NaN."""
    maps = [values[level] for level in op.maps]
    for level_map in maps:
        check_shape(level_map, (*maps[0].shape[:2], None, None), "each level")
    real, count = geometry_type(maps[0]), sizes["K"]
    scalars = [real(values[scalar].item()) for scalar in op.scalars] or [real(1)]
    params = [values[x].astype(real) if values[x].dtype.name in FLOATS else values[x] for x in op.params]
    boxes, images, used = np.zeros((count, 0), real), np.arange(count), np.ones(count, bool)
    if op.boxes is not None and op.batch is not None:
        boxes = values[op.boxes].astype(real)
        check_shape(boxes, (None, op.definition.box_columns), "boxes")
        check_shape(values[op.batch], used.shape, "the batch index")
        if op.option("padded"):
            used = values[op.batch].astype(np.float64) != -1
        images = _indices(values[op.batch], used, len(maps[0]), "batch index")
    if op.levels is None:
        levels, has_level = _assign_levels(op, boxes, scalars)
    else:
        check_shape(values[op.levels], used.shape, "levels")
        levels, has_level = _indices(values[op.levels], used, len(maps), "level"), used

    rows, bad = [], np.zeros(count, bool)
    for row in np.flatnonzero(used).tolist():
        level, image = levels[row], images[row]
        operands = {each.name: _part(each, x, row) for each, x in zip(op.definition.operands, params)}
        box = Box(op, boxes[row], scalars[level], maps[level][image], operands, shape, sizes["G"])
        bad[row] = not (np.abs(reference.magnitudes(box)) <= MAX_COORDINATE).all()
        if has_level[row] and not bad[row]:
            rows.append((row, level, image, box))
    return rows, bad


def _indices(indices: np.ndarray, used: np.ndarray, count: int, name: str) -> np.ndarray:
    wide = indices.astype(np.float64)
    wrong = np.flatnonzero(used & ~((wide >= 0) & (wide < count) & (wide == np.floor(wide))))
    if len(wrong):
        row = wrong[0]
        raise ArgumentError(f"the {name} in row {row} must be an integer in [0, {count}), got {wide[row]:g}")
    return np.where(used, wide, 0).astype(int)


def _assign_levels(op: BoxOp, boxes: np.ndarray, scales: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Each box's level by its size, and whether it has one."""
    levels = np.zeros(len(boxes), int)
    if len(scales) == 1:
        return levels, np.ones(len(boxes), bool)
    x1, y1, x2, y2 = boxes.astype(np.float64).T
    area = (x2 - x1) * (y2 - y1)
    for level, scale in enumerate(scales):
        side = np.sqrt(area) * float(scale) * 2.0 ** op.option("canonical_level")
        levels[side / op.option("canonical_scale") >= 2**-1e-6] = level
    return levels, area >= 0


def _entries(box: Box, all_taps: Iterable[Taps]) -> Iterator[tuple[np.ndarray, Any, np.ndarray]]:
    """The box's sparse matrix in blocks: flat indices into its result, (c, y, x) in its image, weights."""
    channels, rows, columns = box.shape
    depth = channels // box.groups
    for taps in all_taps:
        fields = np.broadcast_arrays(*(np.asarray(field) for field in taps if field is not None))
        flat = [field.ravel() for field in fields]
        step = BLOCK // max(channels, 1) + 1
        for start in range(0, len(flat[0]), step):
            p, q, y, x, weight, *own = (field[start : start + step] for field in flat)
            c = own[0] if own else np.arange(channels)[:, None]
            if taps.group is not None:
                c = c * depth + np.arange(depth)[:, None]
            bins = (c * rows + p) * columns + q
            yield bins, (bins if box.op.definition.channels == "bin" else c, y, x), weight.astype(np.float64)


def _gather(box: Box, taps: Iterable[Taps]) -> np.ndarray:
    result = np.zeros(box.shape)
    for bins, pixels, weight in _entries(box, taps):
        np.add.at(result.reshape(-1), bins.ravel(), (weight * box.image[pixels].astype(np.float64)).ravel())
    return result


def _scatter(box: Box, taps: Iterable[Taps], cotangent: np.ndarray, gradient: np.ndarray) -> None:
    for bins, pixels, weight in _entries(box, taps):
        targets = np.ravel_multi_index(pixels, gradient.shape)
        np.add.at(gradient.reshape(-1), targets.ravel(), (weight * cotangent.reshape(-1)[bins]).ravel())


def _invalid_samples(reference: Reference, box: Box) -> np.ndarray:
    """[S, G, P, Q], where S may be 1."""
    mask = reference.invalid(box) if reference.invalid else np.zeros(box.size, bool)
    return mask.transpose(3, 2, 0, 1) if mask.ndim == 4 else np.tile(mask, (1, box.groups, 1, 1))


def _add_gradient(
    reference: Reference, box: Box, operand: Operand, cotangent: np.ndarray, gradient: np.ndarray
) -> None:
    """Each bin and group reads only its own elements of an operand, so one derivative serves them all."""
    axes = [axis for axis in operand.axes if axis != "K"]
    parallel = [axis for axis in axes if axis in ("G", "P", "Q")]
    invalid = _invalid_samples(reference, box)
    choices: list[Any] = [
        [slice(None)] if axis in parallel else range(n) for axis, n in zip(axes, gradient.shape)
    ]
    for index in product(*choices):
        direction = np.zeros(gradient.shape)
        direction[index] = 1
        terms = _derivative(reference, box, operand.name, direction) * cotangent
        terms = terms.reshape(box.groups, len(terms) // box.groups, *box.size).sum(axis=1)
        own_sample = "S" in axes and len(invalid) > 1
        terms[invalid[index[axes.index("S")]] if own_sample else invalid.any(axis=0)] = np.nan
        gradient[index] += np.einsum(f"GPQ->{''.join(map(str, parallel))}", terms)


def _derivative(reference: Reference, box: Box, name: str, direction: np.ndarray) -> np.ndarray:
    """How the row's result changes as its box, or the operand of this name, moves in `direction`."""
    if name == "boxes" and reference.slopes:
        return _gather(replace(box, image=reference.contrast(box)), reference.slopes(box, direction))
    if name != "boxes" and reference.operand_slopes:
        still = {other: np.zeros(x.shape) for other, x in box.operands.items()}
        return _gather(box, reference.operand_slopes(box, still | {name: direction}))
    step = 2.0**-24
    wide = {other: x.astype(np.float64) if x.dtype.kind == "f" else x for other, x in box.operands.items()}
    here = replace(
        box, coordinates=box.coordinates.astype(np.float64), scalar=np.float64(box.scalar), operands=wide
    )
    if name == "boxes":
        there = replace(here, coordinates=here.coordinates + step * direction)
    else:
        there = replace(here, operands=wide | {name: wide[name] + step * direction})
    return (_gather(there, reference.taps(there)) - _gather(here, reference.taps(here))) / step


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Cuts a grid's rows into blocks of a size that is safe to hold."""
    step = BLOCK // max(columns, 1) + 1
    return [slice(start, start + step) for start in range(0, rows, step)]


def round_half_away(value: Any) -> np.ndarray:
    """Exact, where floor(value + 0.5) would round the float just below a half upwards."""
    whole = np.trunc(value)
    return (whole + np.sign(value) * (np.abs(value - whole) >= 0.5)).astype(int)
