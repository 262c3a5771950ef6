"""Graphs that only move data or apply one function, against the same function in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.compare import Case, Section
from benchmarks.timing import Contender
from benchmarks.workloads import Call, noise

FRAME, MAPS, BINS, ROWS = (1, 3, 720, 1280), (2, 64, 100, 136), (300, 256, 7, 7), (1, 84, 1, 8400)


@dataclass(frozen=True)
class Move(Call):
    interface: str = "graph"
    axes: str = "nchw"
    """Those of `shape` that the array has, in its order."""

    def operands(self) -> tuple[np.ndarray, ...]:
        x = noise(self.shape, self.dtype, "nchw", self.seed)
        kept = x[tuple(slice(None) if axis in self.axes else 0 for axis in "nchw")]
        return (
            kept.transpose([sorted(self.axes, key="nchw".index).index(axis) for axis in self.axes]).copy(),
        )

    def function(self, x: Any) -> Any:
        return FUNCTIONS[self.op](x)

    @property
    def share_read(self) -> float:
        (x,) = self.operands()
        return min(self.function(x).size / x.size, 1)


def frame(name: str, dtype: str = "uint8") -> Move:
    return Move(FRAME, op=name, dtype=dtype, axes="hwc")


def _some(count: Any) -> np.ndarray:
    return np.arange(count)[::-3]


FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "copy": lambda x: x.copy(),
    "to float32": lambda x: x.astype("float32"),
    "channels first": lambda x: x.transpose(2, 0, 1),
    "channels last": lambda x: np.moveaxis(x, -3, -1),
    "reversed channels": lambda x: x[..., ::-1],
    "reversed, first, float32": lambda x: x[..., ::-1].transpose(2, 0, 1).astype("float32"),
    "one channel": lambda x: x[..., 1],
    "listed channels": lambda x: x[..., [2, 0, 1]],
    "stacked channels": lambda x: np.stack([x[..., 0], x[..., 2]], -1),
    "window": lambda x: x[50:-70, 100:-30],
    "halved": lambda x: x[::2, ::2],
    "mirrored": lambda x: x[:, ::-1],
    "upside down": lambda x: x[::-1],
    "turned": lambda x: x.swapaxes(0, 1)[::-1],
    "letterbox": lambda x: np.pad(x, ((40, 40), (0, 0), (0, 0)), constant_values=114),
    "border": lambda x: np.pad(x, ((8, 8), (8, 8), (0, 0))),
    "side by side": lambda x: np.hstack([x, x]),
    "transposed": lambda x: x.T,
    "rows flipped": lambda x: x[..., ::-1],
    "trimmed": lambda x: x[:, 4:, 1:-1, 1:-1],
    "subsampled": lambda x: x[..., ::2, ::2],
    "joined": lambda x: np.concatenate([x, x[:, :8]], 1),
    "padded": lambda x: np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))),
    "reflected": lambda x: np.pad(x, ((0, 0), (0, 0), (2, 2), (2, 2)), "reflect"),
    "stacked": lambda x: np.stack([x, x]),
    "bins turned": lambda x: x.swapaxes(2, 3),
    "repeated": lambda x: x.repeat(2, -1),
    "picked channels": lambda x: x[:, _some(x.shape[1])],
    "picked rows": lambda x: x[_some(x.shape[0])],
    "picked columns": lambda x: x[:, _some(x.shape[1])],
    "first columns": lambda x: x[:, :4],
}
ELEMENTWISE: dict[str, Callable[[Any], Any]] = {
    "sin": lambda x: np.sin(x),
    "tanh": lambda x: np.tanh(x),
    "exp": lambda x: np.exp(x),
    "power": lambda x: 1.7**x,
}
FUNCTIONS |= ELEMENTWISE
MOVES = {
    "frame": [
        frame(name)
        for name in (
            *("copy", "to float32", "channels first", "reversed channels", "reversed, first, float32"),
            *("one channel", "listed channels", "stacked channels", "window", "halved", "mirrored"),
            *("upside down", "turned", "letterbox", "border", "side by side"),
        )
    ],
    "float frame": [frame(name, "float32") for name in ("channels first", "reversed channels", "window")],
    "planes": [Move(FRAME, op="channels last", dtype=dtype, axes="chw") for dtype in ("uint8", "float32")],
    "grey": [Move(FRAME, op=name, dtype="uint8", axes="hw") for name in ("transposed", "mirrored")],
    "maps": [
        Move(MAPS, op=name)
        for name in (
            *("copy", "channels last", "rows flipped", "trimmed", "subsampled", "joined", "padded"),
            *("reflected", "stacked", "repeated", "picked channels"),
        )
    ],
    "bins": [
        Move(BINS, op=name) for name in ("rows flipped", "trimmed", "subsampled", "padded", "bins turned")
    ],
    "scores": [Move(ROWS, op=name, axes="cw") for name in ("transposed", "picked columns")],
    "table": [Move(ROWS, op=name, axes="wc") for name in ("picked rows", "first columns")],
}


def numpy(p: Move) -> Contender:
    """Like ours, it gives a new C-contiguous array, where NumPy alone would give a view."""
    f, (x,) = FUNCTIONS[p.op], p.operands()
    return Contender("NumPy", lambda: np.ascontiguousarray(f(x)), tolerance=1e-6 * (p.op in ELEMENTWISE))


SECTIONS = [
    Section(
        "movement",
        "Graphs that only move data",
        [Case(f"{name} {p.dtype} {p.op}", p, [numpy], 1) for name, moves in MOVES.items() for p in moves],
    ),
    Section(
        "functions",
        "Elementwise functions in graphs",
        [Case(name, Move((1, 1, 400, 500), op=name), [numpy], 1) for name in ELEMENTWISE],
    ),
]
