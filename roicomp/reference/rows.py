"""Evaluating any sampling op, one row at a time, from its reference.

An op's reference lists the taps of one row. Summing them gives the forward, and adding a cotangent back along
them gives the maps' gradient. A maximum lists only the taps of each argmax. The gradient for the boxes or
another operand is again such a sum, with each weight replaced by its derivative.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from roicomp.errors import ArgumentError, IRError
from roicomp.reference.taps import BLOCK, REFERENCES, Box, Reference, Taps
from roicomp.reference.values import check_shape, geometry_type
from roicomp.runtime.arrays import FLOATS
from roicomp_dialects.declarations.sampling import Operand
from roicomp_dialects.limits import MAX_COORDINATE
from roicomp_dialects.roi.box_ops import BoxOp


class _Row(NamedTuple):
    """A row that reads a map."""

    number: int
    level: int
    image: int
    box: Box


def evaluate(op: BoxOp, values: Mapping[SSAValue, np.ndarray]) -> Sequence[np.ndarray]:
    if type(op) not in REFERENCES:
        raise IRError(f"{op.name} has no reference; give it one with roicomp.reference.register")
    reference = REFERENCES[type(op)]
    sizes = _axis_sizes(op, values)
    shape = op.definition.result_shape(values[op.maps[0]].shape[1], sizes)
    rows, bad = _rows(op, values, reference, sizes, shape[1:])
    if op.cotangent is None:
        return _forward(reference, rows, bad, shape, with_argmax=len(op.outputs) == 2)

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
        operand, gradient = declared[name], np.zeros(values[x].shape)
        for row in bad:
            _part(operand, gradient, row)[...] = np.nan
        for row, _, _, box in rows:
            _add_gradient(reference, box, operand, cotangent[row], _part(operand, gradient, row))
        gradients.append(gradient)
    return gradients


def _forward(
    reference: Reference, rows: list[_Row], bad: list[int], shape: tuple[int, ...], with_argmax: bool
) -> list[np.ndarray]:
    pooled, argmax = np.zeros(shape), np.full(shape if with_argmax else (), -1)
    pooled[bad] = np.nan
    for row, _, _, box in rows:
        pooled[row] = reference.result(box, _gather(box, reference.taps(box)) + reference.constant(box))
        invalid = np.any(_invalid_samples(reference, box), axis=0)
        pooled[row][np.repeat(invalid, shape[1] // box.groups, axis=0)] = np.nan
        if with_argmax:
            for bins, (_, y, x), _ in _entries(box, reference.taps(box)):
                argmax[row].flat[bins] = y * box.image.shape[2] + x
    return [pooled, argmax] if with_argmax else [pooled]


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
) -> tuple[list[_Row], list[int]]:
    """The rows that read a map, and the numbers of those that give NaN. The others give zeros."""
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
        levels, has_level = reference.levels(op, boxes, scalars)
    else:
        check_shape(values[op.levels], used.shape, "levels")
        levels, has_level = _indices(values[op.levels], used, len(maps), "level"), used

    rows, bad = [], []
    for row in np.flatnonzero(used).tolist():
        level, image = levels[row], images[row]
        operands = {each.name: _part(each, x, row) for each, x in zip(op.definition.operands, params)}
        box = Box(op, boxes[row], scalars[level], maps[level][image], operands, shape, sizes["G"])
        if not (np.abs(reference.magnitudes(box)) <= MAX_COORDINATE).all():
            bad.append(row)
        elif has_level[row]:
            rows.append(_Row(row, level, image, box))
    return rows, bad


def _indices(indices: np.ndarray, used: np.ndarray, count: int, name: str) -> np.ndarray:
    wide = indices.astype(np.float64)
    wrong = np.flatnonzero(used & ~((wide >= 0) & (wide < count) & (wide == np.floor(wide))))
    if len(wrong):
        row = wrong[0]
        raise ArgumentError(f"the {name} in row {row} must be an integer in [0, {count}), got {wide[row]:g}")
    return np.where(used, wide, 0).astype(int)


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
    """Each bin and group reads only its own elements of an operand, so one pass can move all of theirs."""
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
