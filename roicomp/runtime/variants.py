"""Which default schedule suits a call. It depends on sizes alone, so never on the number of threads."""

from collections.abc import Iterable
from typing import NamedTuple

VARIANTS = ("dense", "sparse", "long", "tiny")
"""Many boxes; few boxes; maps too large to pad or to cache; softmaxes over maps too small to fill vectors."""

TINY_MAP, CACHED_MAP = 24, 2**15
FEW_CHANNELS = 4


class BoxWork(NamedTuple):
    boxes: int
    bins: int
    pixels: int
    channels: int
    position_sensitive: bool
    longest_side: int
    fixed_samples: bool
    outgrows_padding: bool

    def repays_packing(self) -> bool:
        """Measured: about how many pixels can be packed in the time that packing saves on one box."""
        saved = 32 if self.position_sensitive else 1000 + 2 * self.bins
        # A box cannot save more than it reads: a few pixels for each bin, and at most its image.
        read = (12 if self.channels <= FEW_CHANNELS else 24) * self.bins
        read += 20 if self.fixed_samples else 2 * self.longest_side**2
        return self.boxes * min(saved, read) >= self.pixels


class MapWork(NamedTuple):
    pixels: int


def choose_variant(workloads: Iterable[BoxWork | MapWork]) -> str:
    """A graph's largest box op decides, or failing that its largest map."""
    workloads = list(workloads)
    if box_ops := [work for work in workloads if isinstance(work, BoxWork)]:
        work = max(box_ops, key=lambda work: work.boxes * work.bins * work.channels)
        return "sparse" if not work.repays_packing() else "long" if work.outgrows_padding else "dense"
    pixels = max([work.pixels for work in workloads], default=TINY_MAP)
    return "tiny" if pixels < TINY_MAP else "long" if pixels > CACHED_MAP else "dense"
