"""Size classes: the ranges of run-time sizes for which an op gets a default schedule of their own.

A class depends on sizes alone, so never on the number of threads. Where none of an op's classes holds, or its
sizes are not known, it is "dense".

A kernel that carries its variants evaluates the conditions itself, so they never branch on a size. They use
+, -, *, <, >, &, `largest` and `smallest`, in which a comparison counts as 0 or 1.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from roicomp_dialects.limits import BYTES_PER_THREAD, PADDING_BYTES

VARIANTS = ("dense", "sparse", "large", "tiny", "long", "crowded", "single")
"""A kernel's variant is one of these names. It is the size class of each of its ops that has such a class."""

FEW_CHANNELS, VECTOR_CHANNELS = 4, 16
FEW_BINS = 16
HANDFUL, GATHERED_CHANNELS = 64, 8
PIXELS_PER_POINT = 8
"""About how many pixels can be packed in the time that packing saves on one point."""
IDLE_LANES = 12
"""Points in lanes take whole vectors, however few they are."""
CACHED_ELEMENTS, CACHED_SUMS = 6 * 2**20, 2**20
SEARCHED_CROWD = 256
"""Bins for each pixel. With fewer, the census of a gradient that has a plan costs little."""
TINY_MAP, CACHED_MAP = 24, 2**15


def _select(condition: int, a: int, b: int) -> int:
    return b + condition * (a - b)


def largest(values: Iterable[int]) -> int:
    return reduce(lambda a, b: _select(a > b, a, b), values)


def smallest(values: Iterable[int]) -> int:
    return reduce(lambda a, b: _select(a < b, a, b), values)


class Sizes(NamedTuple):
    """Of one op in one call."""

    maps: Sequence[Sequence[int]]
    """The shape [N, C, H, W] of each level of its input."""
    result: Sequence[int]
    """The shape of what it gives, or of the cotangent if it is a gradient."""
    samples: int | None = None
    """Of a bin along each axis, if that is fixed."""
    is_gradient: bool = False
    searches: bool = False
    """Whether it is the gradient of a maximum, and must find where that lies."""
    has_argmax: bool = False
    """Whether it is a gradient that was given its op's argmax."""
    finds_argmax: bool = False
    """Whether it is a gradient that could have been, and searches for it instead."""

    @property
    def pixels(self) -> int:
        return sum(n * h * w for n, _, h, w in self.maps)

    @property
    def largest_map(self) -> int:
        return largest(h * w for _, _, h, w in self.maps)


SizeClasses = tuple[tuple[str, Callable[[Sizes], bool]], ...]
"""Names with their conditions. The first that holds is the op's class."""


def choose_variant(ops: Iterable[tuple[SizeClasses, Sizes]]) -> int:
    """The position in VARIANTS of the size class of the op that has the most work."""
    most = variant = 0
    for k, (classes, sizes) in enumerate(ops):
        own, work = 0, math.prod(sizes.result)
        for name, holds in reversed(classes):
            own = _select(holds(sizes), VARIANTS.index(name), own)
        is_most = k == 0 or work > most
        most, variant = _select(is_most, work, most), _select(is_most, own, variant)
    return variant


def is_handful(channels: int, bins: int, samples: int, by_bin: bool = False) -> bool:
    """Whether a box costs less to pool than to plan, given the samples of a bin, or 0 if their number varies.

    Then bins may be large, and a stored plan serves better unless each has channels of its own.
    """
    work = channels * bins * (samples or 4)
    return channels <= GATHERED_CHANNELS and work <= HANDFUL and (samples > 0 or by_bin)


def _crowds_small_maps(sizes: Sizes) -> bool:
    """Whether float64 sums for an argmax's adds fit the cache, and cost less than a census of the boxes."""
    if not (sizes.has_argmax or sizes.finds_argmax):
        return False
    boxes, channels, rows, columns = sizes.result
    crowd = sizes.pixels * (1 if sizes.has_argmax else SEARCHED_CROWD)
    return (sizes.pixels * channels < CACHED_SUMS // 4) & (boxes * rows * columns > crowd)


def _too_few_argmaxes(sizes: Sizes) -> bool:
    """Scalar adds win, unless there are many, of many channels, on maps that outgrow the cache."""
    boxes, channels, rows, columns = sizes.result
    if channels < VECTOR_CHANNELS or rows * columns < FEW_BINS:
        return True
    return largest([CACHED_SUMS - sizes.pixels * channels, sizes.pixels - 3 * boxes * rows * columns]) > 0


def _too_few_boxes(sizes: Sizes) -> bool:
    """To repay packing whole images. Both sides are measured costs, in the time that packs one pixel."""
    if sizes.has_argmax:
        return _too_few_argmaxes(sizes)
    boxes, channels, rows, columns = sizes.result
    shares_taps = channels == sizes.maps[0][1]
    saved = 1000 + 2 * rows * columns if shares_taps else 32
    # A box cannot save more than it reads: a few pixels for each bin, and at most its image.
    read = (12 if channels <= FEW_CHANNELS else 24) * rows * columns
    side = 0 if sizes.samples else largest(side for shape in sizes.maps for side in shape[2:])
    read += 20 if sizes.samples else 2 * side * side
    return boxes * smallest([saved, read]) < sizes.pixels


def _packs_one_tile(sizes: Sizes) -> bool:
    """Whether an image's features make one tile. A gradient packs them alone only to search few channels."""
    most = (GATHERED_CHANNELS - 1) * sizes.searches if sizes.is_gradient else VECTOR_CHANNELS
    return 1 < sizes.maps[0][1] <= most


def _too_large_to_pad(sizes: Sizes) -> bool:
    """Whether padding an image's few channels to a vector would pass the bound on scratch memory."""
    channels = sizes.maps[0][1]
    # A copy that threads share is not padded. But boxes that tap every pixel do better to pack their windows.
    by_windows = channels <= FEW_CHANNELS and not (sizes.samples or sizes.is_gradient)
    if sizes.has_argmax or (_packs_one_tile(sizes) and not by_windows):
        return False
    padded = (1 << (channels - 1).bit_length()) * sizes.largest_map
    return channels < VECTOR_CHANNELS and 4 * (padded - sum(map(math.prod, sizes.maps))) > PADDING_BYTES


def _one_large_tile(sizes: Sizes) -> bool:
    """Whether all the maps make one tile, so large that a second thread may not pack another."""
    (images, channels, *_), *_ = sizes.maps
    return _packs_one_tile(sizes) and (images < 2) & (4 * channels * sizes.pixels > 2 * BYTES_PER_THREAD)


def _too_few_samples(sizes: Sizes) -> bool:
    """To repay packing each group: under one for a pixel, or under a half if the maps outgrow the cache."""
    samples = math.prod(sizes.result[2:]) * (sizes.samples or 1)
    room = CACHED_ELEMENTS - sizes.pixels * sizes.result[1]
    return (samples < sizes.largest_map) & (largest([room, sizes.largest_map - 2 * samples]) > 0)


OF_BOXES: SizeClasses = (
    ("crowded", _crowds_small_maps),
    ("sparse", _too_few_boxes),
    ("large", _too_large_to_pad),
    ("single", _one_large_tile),
)

OF_POINTS: SizeClasses = (
    (
        "sparse",
        lambda sizes: PIXELS_PER_POINT * (math.prod(sizes.result[2:]) + IDLE_LANES) < sizes.largest_map,
    ),
)

OF_GROUPS: SizeClasses = (("sparse", _too_few_samples),)

OF_SOFTMAXES: SizeClasses = (
    ("tiny", lambda sizes: sizes.largest_map < TINY_MAP),  # too small to fill vectors
    ("long", lambda sizes: sizes.largest_map > CACHED_MAP),  # too large to stay in the cache
)
