"""Which default schedule suits a call. It depends on sizes alone, so never on the number of threads."""

from collections.abc import Iterable
from typing import NamedTuple

VARIANTS = ("dense", "sparse", "tiny")
"""Many boxes for their maps; few boxes; and, for softmax, maps too small to fill vectors."""

PIXELS_PER_BIN = 6
"""Where boxes have fewer bins than one for this many pixels, packing a map costs more than it saves."""
TINY_MAP = 24


class BoxWork(NamedTuple):
    boxes: int
    bins: int
    pixels: int
    channels: int


class MapWork(NamedTuple):
    pixels: int


def choose_variant(workloads: Iterable[BoxWork | MapWork]) -> str:
    """A graph's largest box op decides, or failing that its largest map."""
    workloads = list(workloads)
    if box_ops := [work for work in workloads if isinstance(work, BoxWork)]:
        work = max(box_ops, key=lambda work: work.boxes * work.bins * work.channels)
        # Whatever its bins, a box usually covers a few dozen pixels.
        return "sparse" if work.boxes * max(work.bins, 32) * PIXELS_PER_BIN < work.pixels else "dense"
    return "tiny" if workloads and max(work.pixels for work in workloads) < TINY_MAP else "dense"
