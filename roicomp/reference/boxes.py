"""What all box ops share: the rules for rows, and the three uses of a box's taps.

An op's reference lists the taps of one box. Summing them gives the forward, and spreading a cotangent back
along them gives the maps' gradient. A maximum lists only its winners' taps. The box gradient is another
such sum, with each weight replaced by its slope.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from xdsl.ir import SSAValue

from roicomp.errors import ArgumentError, IRError
from roicomp.reference.values import check_shape, geometry_type
from roicomp_dialects.roi.box_ops import BoxOp

MAX_COORDINATE = 2**22
BLOCK = 2**18
"""How many samples or products to hold at once. It bounds memory and nothing else."""


@dataclass(frozen=True)
class Box:
    """One row of a box op. `coordinates` and `scalar` (usually the scale) have the geometry's type."""

    op: BoxOp
    coordinates: np.ndarray
    scalar: np.floating
    image: np.ndarray
    """[C, H, W]: the image that the row names."""

    @property
    def size(self) -> tuple[int, int]:
        return self.op.option("size")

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


TapsFunction = Callable[[Box], Iterable[Taps]]


@dataclass(frozen=True)
class Reference:
    taps: TapsFunction
    slopes: Callable[[Box, np.ndarray], Iterable[Taps]] | None = None
    """The taps' derivative as the box's coordinates move in a direction. None takes a finite difference."""
    magnitudes: Callable[[Box], np.ndarray] = lambda box: box.scaled
    """The numbers that must stay within MAX_COORDINATE."""
    constant: Callable[[Box], ArrayLike] = lambda box: 0.0
    """[P, Q]: what each bin holds before its taps are added."""


_REFERENCES: dict[type[BoxOp], Reference] = {}


def register(*op_types: type[BoxOp], **extras: Any) -> Callable[[TapsFunction], TapsFunction]:
    """Make a function that yields one box's `Taps` the reference for an op, gradients included.

        @register(CornerOp)
        def corner(box):
            x, y = box.scaled[:2].astype(int)
            if 0 <= y < box.image.shape[1] and 0 <= x < box.image.shape[2]:
                yield Taps(p=0, q=0, y=y, x=x, weight=1.0)

    The function never sees a padded row or a box that is not finite. `extras` are `Reference`'s other fields.
    """

    def decorate(taps: TapsFunction) -> TapsFunction:
        _REFERENCES.update(dict.fromkeys(op_types, Reference(taps, **extras)))
        return taps

    return decorate


def evaluate(op: BoxOp, values: Mapping[SSAValue, np.ndarray]) -> Sequence[np.ndarray]:
    if type(op) not in _REFERENCES:
        raise IRError(f"{op.name} has no reference; give it one with roicomp.reference.register")
    reference = _REFERENCES[type(op)]
    rows, bad = _rows(op, values, reference)
    shape: Any = (len(bad), *op.pooled_shape()[1:])

    if op.cotangent is None:
        pooled = np.zeros(shape)
        argmax = np.full(shape if op.option("argmax") else (), -1)
        pooled[bad] = np.nan
        for row, _, _, box in rows:
            pooled[row] = _gather(box, reference.taps(box)) + reference.constant(box)
            if argmax.ndim:
                for bins, (_, y, x), _ in _entries(box, reference.taps(box)):
                    argmax[row].flat[bins] = y * box.image.shape[2] + x
        return [pooled, argmax][: len(op.outputs)]

    check_shape(values[op.cotangent], shape, "the cotangent")
    cotangent = values[op.cotangent].astype(np.float64, order="C")
    if op.option("wrt") == "maps":
        gradients = [np.zeros(values[level].shape) for level in op.maps]
        for row, level, image, box in rows:
            _scatter(box, reference.taps(box), cotangent[row], gradients[level][image])
        return gradients

    gradient = np.zeros(values[op.boxes].shape)
    gradient[bad] = np.nan
    for row, _, _, box in rows:
        for column, direction in enumerate(np.eye(op.definition.box_columns)):
            gradient[row, column] = (_derivative(reference, box, direction) * cotangent[row]).sum()
    return [gradient]


def _rows(
    op: BoxOp, values: Mapping[SSAValue, np.ndarray], reference: Reference
) -> tuple[list[tuple[int, int, int, Box]], np.ndarray]:
    """(row, level, image, box) for each row that reads a map, and a mask of the rows that give NaN."""
    maps = [values[level] for level in op.maps]
    for level_map in maps:
        check_shape(level_map, (*maps[0].shape[:2], None, None), "each level")
    real = geometry_type(maps[0])
    boxes = values[op.boxes].astype(real)
    check_shape(boxes, (None, op.definition.box_columns), "boxes")
    scalars = [real(values[scalar].item()) for scalar in op.scalars]
    used = np.ones(len(boxes), bool)
    check_shape(values[op.batch], used.shape, "the batch index")
    if op.option("padded"):
        used = values[op.batch].astype(np.float64) != -1
    images = _indices(values[op.batch], used, len(maps[0]), "batch index")
    if op.levels is None:
        levels, has_level = _assign_levels(op, boxes, scalars)
    else:
        check_shape(values[op.levels], used.shape, "levels")
        levels, has_level = _indices(values[op.levels], used, len(maps), "level"), used

    rows, bad = [], np.zeros(len(boxes), bool)
    for row in np.flatnonzero(used).tolist():
        level, image = levels[row], images[row]
        box = Box(op, boxes[row], scalars[level], maps[level][image])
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
    _, channels, rows, columns = box.op.pooled_shape()
    assert channels is not None and rows is not None and columns is not None
    for taps in all_taps:
        fields = np.broadcast_arrays(*(np.asarray(field) for field in taps if field is not None))
        flat = [field.ravel() for field in fields]
        step = BLOCK // max(channels, 1) + 1
        for start in range(0, len(flat[0]), step):
            p, q, y, x, weight, *own_channel = (field[start : start + step] for field in flat)
            c = own_channel[0] if own_channel else np.arange(channels)[:, None]
            bins = (c * rows + p) * columns + q
            yield bins, (bins if box.op.definition.channels == "bin" else c, y, x), weight.astype(np.float64)


def _gather(box: Box, taps: Iterable[Taps]) -> np.ndarray:
    shape: Any = box.op.pooled_shape()[1:]
    result = np.zeros(shape)
    for bins, pixels, weight in _entries(box, taps):
        np.add.at(result.reshape(-1), bins.ravel(), (weight * box.image[pixels].astype(np.float64)).ravel())
    return result


def _scatter(box: Box, taps: Iterable[Taps], cotangent: np.ndarray, gradient: np.ndarray) -> None:
    for bins, pixels, weight in _entries(box, taps):
        targets = np.ravel_multi_index(pixels, gradient.shape)
        np.add.at(gradient.reshape(-1), targets.ravel(), (weight * cotangent.reshape(-1)[bins]).ravel())


def _derivative(reference: Reference, box: Box, direction: np.ndarray) -> np.ndarray:
    """How the box's result changes as its coordinates move in `direction`."""
    if reference.slopes is not None:
        return _gather(box, reference.slopes(box, direction))
    step = 2.0**-24
    here = replace(box, coordinates=box.coordinates.astype(np.float64), scalar=np.float64(box.scalar))
    there = replace(here, coordinates=here.coordinates + step * direction)
    return (_gather(there, reference.taps(there)) - _gather(here, reference.taps(here))) / step


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Cuts a grid's rows into blocks of a size that is safe to hold."""
    step = BLOCK // max(columns, 1) + 1
    return [slice(start, start + step) for start in range(0, rows, step)]


def round_half_away(value: Any) -> np.ndarray:
    """Exact, where floor(value + 0.5) would round the float just below a half upwards."""
    whole = np.trunc(value)
    return (whole + np.sign(value) * (np.abs(value - whole) >= 0.5)).astype(int)
