"""Which CPU recipe a gather or scatter gets, where its boxes each have a fixed grid of bins."""

from roicomp.ir.roles import role_of
from roicomp.schedules.boxes.bins_in_lanes import along_bins, along_rows
from roicomp.schedules.boxes.channels_in_lanes import (
    bin_by_bin,
    in_place,
    line_by_line,
    packed_images,
    packed_once,
    packed_windows,
)
from roicomp.schedules.boxes.scalar import one_channel, scalars, through_pixels
from roicomp.schedules.boxes.traits import (
    computes_every_bin,
    is_interleaved,
    is_narrow,
    on_a_large_image,
    packs_few_features,
    searches_few,
)
from roicomp.schedules.images import transposed
from roicomp.schedules.recipes import SamplingNest, Table, always
from roicomp_dialects.declarations.size_classes import FEW_CHANNELS

LONG_LINE = 12
"""Bins. So many in a row repay putting bins in lanes."""
PEELED_LINES = 4


def _few_channels(nest: SamplingNest) -> bool:
    """They would leave most lanes idle."""
    return nest.channels <= FEW_CHANNELS


def _has_long_pixels(nest: SamplingNest) -> bool:
    """Whether each bin has many channels of a channels-last map, wherever they lie among the others."""
    return nest.features.strides[0] == 1 and nest.channels >= nest.line


def _bins_fill_lanes(nest: SamplingNest, fewest: int) -> bool:
    return not (nest.scatters or nest.has_argmax) and max(nest.rows, nest.columns) >= fewest


def _separable(nest: SamplingNest) -> bool:
    roles = list(map(role_of, nest.loops))
    if (
        nest.scatters
        or nest.has_argmax
        or nest.facts.per_bin
        or not (nest.stored and {"box", "bin_row", "bin_column"} <= set(roles))
    ):
        return False
    return nest.keeps_bins or (nest.reduces_bins and roles.index("bin_row") < roles.index("bin_column"))


def _rows_repay_separating(nest: SamplingNest) -> bool:
    """Of few channels. Interleaved ones must be picked apart, which only a very long row repays."""
    if is_interleaved(nest):
        return _separable(nest) and nest.columns >= 4 * LONG_LINE
    reads_windows = nest.facts.combiner == "max" and nest.channels < FEW_CHANNELS
    return _separable(nest) and (
        nest.sparse or nest.channels == 1 or reads_windows or nest.columns >= LONG_LINE
    )


def _rows_repay_transposing(nest: SamplingNest) -> bool:
    """Of few channels. It spares picking interleaved ones apart, and gathering the many taps of wide bins."""
    sums = nest.facts.combiner == "sum" and nest.is_whole and _separable(nest)
    if nest.adaptive:
        return sums and (nest.sparse or nest.channels == 1 or nest.columns >= LONG_LINE)
    return sums and is_interleaved(nest) and nest.columns >= 4 * LONG_LINE


def _windows_suffice(nest: SamplingNest) -> bool:
    """Only a box that taps all of its window is sure to repay copying it from a large image."""
    dense_taps = nest.variant == "large" and nest.adaptive and _few_channels(nest)
    # With windows, a 16-bit gradient would need a float32 copy of the maps to sum in. Whole images do not.
    return (nest.sparse or dense_taps) and not nest.rounded


def _has_many_lines(nest: SamplingNest) -> bool:
    """Of channels, in the maps and the result. Narrow types gain only if nearly all boxes can unroll."""
    channels_last = nest.maps_channels_last and nest.bins_channels_last and nest.keeps_bins
    long_pixels = nest.channels >= PEELED_LINES * nest.line
    suits_type = not is_narrow(nest) or nest.facts.samples[-1] in (1, 2)
    return channels_last and long_pixels and suits_type and _separable(nest) and not nest.sparse


RECIPES: Table[SamplingNest] = (
    (lambda n: n.loop("channel") is None, one_channel),
    (lambda n: n.position_sensitive and n.channels <= 2 and _bins_fill_lanes(n, LONG_LINE), along_bins),
    (lambda n: n.position_sensitive and n.channels > 2 and n.keeps_bins and not n.sparse, bin_by_bin),
    (lambda n: n.position_sensitive and n.scatters and _has_long_pixels(n), through_pixels),
    (lambda n: n.position_sensitive, scalars),
    (packs_few_features, packed_images),
    (lambda n: searches_few(n) and (n.rounded or is_interleaved(n)), in_place),
    (lambda n: searches_few(n) and n.sparse, packed_windows),
    (searches_few, packed_once),
    (lambda n: _few_channels(n) and computes_every_bin(n) and _bins_fill_lanes(n, 3), along_bins),
    (lambda n: n.channels == 1 and not n.stored and _bins_fill_lanes(n, 3), along_bins),
    (lambda n: _few_channels(n) and not n.stored and _bins_fill_lanes(n, LONG_LINE), along_bins),
    (lambda n: _few_channels(n) and _rows_repay_transposing(n), transposed),
    (lambda n: _few_channels(n) and _rows_repay_separating(n), along_rows),
    (lambda n: _few_channels(n) and is_interleaved(n) and not n.scatters, in_place),
    (lambda n: _few_channels(n) and (n.sparse or n.channels == 1), scalars),
    (lambda n: on_a_large_image(n) and is_interleaved(n), in_place),
    (_has_many_lines, line_by_line),
    (lambda n: n.maps_channels_last and (n.sparse or (n.bins_channels_last and not n.scatters)), in_place),
    (lambda n: n.sparse and _separable(n), along_rows),
    (_windows_suffice, packed_windows),
    (lambda n: on_a_large_image(n) and n.variant == "single", packed_once),
    (always, packed_images),
)
