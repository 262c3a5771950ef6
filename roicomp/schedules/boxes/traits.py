"""What the box recipes and the choice among them both ask of a nest."""

from roicomp.lowering.loops.matrix_row import FEWEST_VISITING_CHANNELS
from roicomp.passes.vectors.vectorize import power_of_two_above
from roicomp.schedules.recipes import SamplingNest
from roicomp_dialects.declarations.size_classes import VECTOR_CHANNELS


def in_bands(nest: SamplingNest) -> bool:
    """Whether threads may share a gradient's rows, where its images and blocks of channels are too few."""
    packs_whole_features = nest.facts.searches and (
        nest.channels >= FEWEST_VISITING_CHANNELS or packs_few_features(nest)
    )
    return nest.scatters and not (packs_whole_features or nest.position_sensitive or nest.has_own_image)


def tasks_over(nest: SamplingNest, *axes: str) -> tuple[str, ...]:
    return (*axes, "band") if in_bands(nest) else axes


def on_a_large_image(nest: SamplingNest) -> bool:
    """Whether it gathers many boxes from an image that has few channels, but outgrows the cache."""
    return nest.variant in ("large", "single") and nest.channels <= VECTOR_CHANNELS and not nest.scatters


def searches_few(nest: SamplingNest) -> bool:
    """Such a gradient goes straight to each argmax, and needs no tile of its own."""
    return nest.facts.searches and 1 < nest.channels < FEWEST_VISITING_CHANNELS


def packs_few_features(nest: SamplingNest) -> bool:
    """Whether each thread packs whole images to search. The sums of a 16-bit gradient leave no room."""
    shared_or_windows = nest.variant in ("single", "sparse")
    return searches_few(nest) and not (nest.rounded or is_interleaved(nest) or shared_or_windows)


def is_interleaved(nest: SamplingNest) -> bool:
    return nest.maps_channels_last and nest.channels > 1


def is_narrow(nest: SamplingNest) -> bool:
    return nest.features.element.bitwidth < 32


def computes_every_bin(nest: SamplingNest) -> bool:
    """Whether it works out each bin's taps where it uses them, for all channels, and reduces nothing."""
    return nest.facts.plan == "computed" and nest.is_whole and not nest.position_sensitive


def widest_tile(nest: SamplingNest, lines: int) -> int:
    """A quarter of the registers hold a tile's sums."""
    return min(lines * nest.line, nest.lanes * nest.target.registers // 4, power_of_two_above(nest.channels))


def channel_tile(nest: SamplingNest, lines: int) -> int:
    """Up to this many cache lines of channels, but fewer where the last tile would be mostly padding."""
    width = widest_tile(nest, lines)
    while width > nest.lanes and -nest.channels % width > nest.channels // 8:
        width //= 2
    return width
