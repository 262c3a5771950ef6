"""Default schedules for nests that gather from maps or scatter to them. docs/schedules.md explains them."""

import math

from xdsl.dialects import memref

from roicomp.backend.targets import Target
from roicomp.ir.analysis import Access, Linear, accesses_in, index_of, loops_in, map_accesses, upper_bound
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import sources_of
from roicomp.ir.roles import axis_of, kind_of
from roicomp.passes.results import is_rounded
from roicomp.passes.vectorize import power_of_two_above
from roicomp.runtime.variants import FEW_CHANNELS
from roicomp.schedules.schedule import Schedule
from roicomp_dialects import simd

BAND = 4096
"""Pixels. A band of packed pixels, with the rows below it that its boxes reach, fits a second-level cache."""
BINS_TILE = 2**15
CHANNELS_AT_ONCE = 8
ENOUGH_BLOCKS = 16
IN_PLACE_LINES = 8
LONG_LINE = 12
PREFETCHED_CHANNELS = 384
ROWS_AHEAD = 8
ROWS_AT_ONCE = 16
STREAM_MEGABYTES = 16


class BoxNest:
    def __init__(self, nest: simd.NestOp, target: Target, variant: str):
        self.few_boxes, self.large_maps = variant == "sparse", variant == "long"
        loops, accesses = loops_in(nest), accesses_in(nest)
        self.loops = {axis_of(loop): loop for loop in loops}
        self.outer = [axis_of(f) for f in loops if not f.iter_args and axis_of(f) not in ("i", "j")]
        self.channels = self.length("c")

        taps = map_accesses(nest)
        bits = max(32, Buffer(taps[0].memref).element.bitwidth)
        self.lanes, self.line = target.vector_bits // bits, 512 // bits
        self.most_lanes = self.lanes * target.registers // 4

        self.scatters = any(isinstance(access, memref.StoreOp) for access in taps)
        self.tiles = len({access.memref for access in taps})
        """A gradient that searches its maps for winners packs both them and itself."""
        images = [access.memref.owner for access in taps if isinstance(access, memref.StoreOp)]
        self.rounded = any(is_rounded(nest, image) for image in images if isinstance(image, simd.ImageOp))
        self.planned = "j" in self.loops
        lengths = [self.loops["j"].ub] if self.planned else []
        self.stored = any(isinstance(op, simd.CasesOp) for op in sources_of(lengths, nest))
        self.adaptive = any(isinstance(op, simd.UnboundedOp) for op in sources_of(lengths, nest))
        self.few_samples = self.planned and all(upper_bound(self.loops[axis].ub) in (1, 2) for axis in "ij")
        self.ranks = any(kind_of(loop) == "ordered" for loop in loops)
        channel = Linear.of(taps[0].indices[0]).terms
        self.position_sensitive = any(index_of(loop) in channel for loop in loops if axis_of(loop) != "c")
        self.maps_channels_last = all(map(self.runs_along_channels, taps))
        bins = [access for access in accesses if len(access.indices) == 4]
        self.bins_channels_last = any(map(self.runs_along_channels, filter(self.has_bins, bins)))
        self.keeps_bins = {"p", "q"} <= set(self.outer)
        self.reduces = not {"p", "q"} & set(self.outer)

    def length(self, axis: str) -> int:
        return (upper_bound(self.loops[axis].ub) or 1) if axis in self.loops else 1

    def uses(self, access: Access, axis: str) -> list[int | None]:
        """The strides of the buffer's axes that a loop indexes directly."""
        position = index_of(self.loops[axis]) if axis in self.loops else None
        return [stride for v, stride in zip(access.indices, Buffer(access.memref).strides) if v is position]

    def runs_along_channels(self, access: Access) -> bool:
        return self.uses(access, "c") == [1]

    def has_bins(self, access: Access) -> bool:
        return bool(self.uses(access, "r"))

    def schedule(self) -> Schedule:
        few_boxes = self.few_boxes
        if not self.planned:
            return self.to_winners()
        if "c" not in self.loops:
            return Schedule().parallelize(self.outer[0])
        if self.position_sensitive:
            if self.channels <= 2:
                return self.along_bins() if self.bins_in_line() >= LONG_LINE else self.one_by_one()
            return self.bin_by_bin() if self.keeps_bins and not few_boxes else self.one_by_one()
        if self.tiles > 1 and 1 < self.channels < 2 * FEW_CHANNELS:
            return self.in_place()  # two tiles of whole vectors would be two copies of the maps
        if self.channels <= FEW_CHANNELS:
            return self.for_few_channels(few_boxes)
        if self.maps_channels_last and (few_boxes or (self.bins_channels_last and not self.scatters)):
            return self.in_place()
        return (
            self.along_rows() if few_boxes and self.can_separate() else self.packed(whole_maps=not few_boxes)
        )

    def for_few_channels(self, few_boxes: bool) -> Schedule:
        """Channels would leave most lanes idle, so bins fill them where there are enough in a line."""
        if not self.stored and self.bins_in_line() >= (3 if self.channels == 1 else LONG_LINE):
            return self.along_bins()
        interleaved = self.maps_channels_last and self.channels > 1
        # Rows of interleaved channels must be picked apart, which only a long line of bins repays.
        shortest = 4 * LONG_LINE if interleaved else 0 if few_boxes or self.channels == 1 else LONG_LINE
        if self.can_separate() and self.length("q") >= shortest:
            return self.along_rows()
        if interleaved and not self.scatters:
            return self.in_place()
        # Adding to an unpadded tile is slower than adding in place.
        if few_boxes or self.channels == 1 or (self.large_maps and self.scatters and not self.adaptive):
            return self.one_by_one()
        return self.packed(whole_maps=True)

    def bins_in_line(self) -> int:
        """How many of them could share a gather's vector."""
        return 0 if self.scatters or self.ranks else max(self.length("p"), self.length("q"))

    def can_separate(self) -> bool:
        plain = self.stored and not (self.scatters or self.ranks or self.position_sensitive)
        axes = list(self.loops)
        if not (plain and {"r", "c", "p", "q"} <= set(axes)):
            return False
        return self.keeps_bins or (self.reduces and axes.index("p") < axes.index("q"))

    def widest_tile(self, lines: int) -> int:
        return min(lines * self.line, self.most_lanes, power_of_two_above(self.channels))

    def channel_tile(self, lines: int) -> int:
        """Up to this many cache lines of channels, but fewer where the last tile would be mostly padding."""
        width = self.widest_tile(lines)
        while width > self.lanes and -self.channels % width > self.channels // 8:
            width //= 2
        return width

    def order(self, *first: str) -> list[str]:
        return [*first, *(axis for axis in self.outer if axis not in ("r", "c", *first))]

    def across_channels(self, width: int, at: str | None = None) -> Schedule:
        """Put channels in lanes. Unrolled taps pay only where a tap is too little work to hide its loop."""
        schedule = Schedule()
        # A few samples, once unrolled, share the geometry of their row and column.
        if self.few_samples or (self.stored and not self.ranks and width <= 2 * self.line):
            schedule = schedule.unroll("i", "j", at=at)
        return schedule.vectorize("c_i", width) if width > 1 else schedule

    def through_tiles(self, width: int, *outer: str, maps_at: str | None = None) -> Schedule:
        """Under the loops `outer`, stage a box's bins, or a row of them if they would overflow the cache."""
        by_rows = self.keeps_bins and self.length("p") * self.length("q") * width > BINS_TILE
        outer = (*outer, "p") if by_rows else outer
        schedule = Schedule().interchange(*self.order(*outer, "c_i"))
        if maps_at:
            schedule = schedule.pack("maps", at=maps_at)
        schedule = schedule.pack("bins", at=outer[-1]).then(self.across_channels(width, at=outer[-1]))
        if outer[-1] == "r":
            schedule = schedule.prefetch("r", "p")
        return schedule.expand_copies(self.lanes)

    def packed(self, whole_maps: bool) -> Schedule:
        """Copy a block of channels to [H, W, block], for a whole image or for one box's window."""
        if self.ranks:
            lines = 2  # each lane's winner needs a register too
        elif not self.stored or self.bins_channels_last:
            lines = 4  # to share each sample's geometry, or to touch longer runs of the bins
        else:
            lines = 2 if self.scatters or self.reduces or self.maps_channels_last else 1
        # Threads share blocks of channels, so one image needs at least two.
        width = min(
            self.channel_tile(lines), max(power_of_two_above(self.channels) // 2, self.channel_tile(1))
        )
        while self.tiles > 1 and self.tiles * width > self.channels:  # together, one copy of the maps
            width //= 2
        schedule = Schedule().tile("c", width)
        # Only a box that taps all of its window is sure to repay copying it.
        by_windows = self.large_maps and self.adaptive and (self.scatters or self.channels <= FEW_CHANNELS)
        # Whole tiles spare a 16-bit gradient its float32 sums, which would be a copy of their own.
        if self.rounded or (whole_maps and not by_windows):
            parts = ENOUGH_BLOCKS // math.ceil(self.channels / width)
            schedule = schedule.group(BAND, parts=parts if parts > 1 and not self.scatters else None)
            schedule = schedule.then(self.through_tiles(width, "n", "c_o", "r", maps_at="c_o"))
            return schedule.parallelize("n", "c_o")
        schedule = schedule.sort(BAND) if whole_maps else schedule
        schedule = schedule.then(self.through_tiles(width, "c_o", "r", maps_at="r"))
        return schedule.parallelize("c_o") if self.scatters else schedule.parallelize("c_o", "r")

    def in_place(self) -> Schedule:
        """Channels already lie along memory."""
        width = self.channel_tile(IN_PLACE_LINES)
        schedule = Schedule().tile("c", width)
        if self.scatters:
            return schedule.group().then(self.through_tiles(width, "n", "c_o", "r")).parallelize("n", "c_o")
        if not self.bins_channels_last:
            return schedule.then(self.through_tiles(width, "r", "c_o")).parallelize("r", "c_o")
        if self.channels > self.lanes and self.channels % width:
            # One loop with a fixed remainder wastes no lanes.
            schedule = Schedule().sort(BAND).interchange(*self.order("r"), "c")
            schedule = schedule.vectorize("c", self.widest_tile(IN_PLACE_LINES))
        else:
            schedule = schedule.sort(BAND) if self.channels > self.lanes else schedule
            schedule = schedule.interchange(*self.order("r"), "c_o", "c_i").then(self.across_channels(width))
        if self.channels % self.line == 0:
            schedule = schedule.stream(STREAM_MEGABYTES)
        elif self.channels > PREFETCHED_CHANNELS and self.keeps_bins:
            schedule = schedule.prefetch("q")  # bins that share cache lines cannot stream
        return schedule.parallelize("r")

    def along_rows(self) -> Schedule:
        """Blend source rows along x, then pick columns with bins in lanes. Nothing is transposed."""
        schedule, columns = Schedule().tile("p", ROWS_AT_ONCE), "q"
        # With many channels, a few go innermost, where they share the work of finding each tap.
        blocked = self.keeps_bins and self.channels > FEW_CHANNELS
        channel, inner = ("c_o", ["p_i", "c_i"]) if blocked else ("c", ["p_i"])
        if self.keeps_bins:
            schedule, columns = schedule.tile("q", self.lanes), "q_i"
            schedule = schedule.tile("c", CHANNELS_AT_ONCE) if blocked else schedule
            schedule = schedule.interchange("r", channel, "p_o", "q_o", "q_i", *inner)
        schedule = schedule.place_plan("r").separate("p_o", self.widest_window())
        schedule = schedule.interchange("x", "row_c_i") if blocked else schedule
        schedule = schedule.unroll("i", at="p_o").unroll("j", at="p_o").vectorize("x", self.lanes)
        if self.length("q") > 3:
            schedule = schedule.vectorize(columns, self.lanes)
        schedule = (
            schedule.prefetch(channel) if blocked else schedule.prefetch("p_o").prefetch("c", rows=ROWS_AHEAD)
        )
        return schedule.parallelize("r")

    def widest_window(self) -> int | None:
        """With a fixed number of samples, the width past which scalars on just their taps are quicker."""
        tables = [access.memref for access in accesses_in(self.loops["j"]) if len(access.indices) == 2]
        slots = Buffer(tables[0]).shape[1] if tables else None
        return slots and max(2 * slots * self.lanes // 3, 2 * self.lanes)

    def along_bins(self) -> Schedule:
        """Each lane gathers a bin's taps, so a line of bins works out its geometry at once."""
        axis, other = ("q", "p") if self.length("q") >= min(self.length("p"), self.lanes // 2) else ("p", "q")
        schedule, lanes = Schedule(), min(power_of_two_above(self.length(axis)), self.lanes)
        if self.keeps_bins:
            schedule = schedule.tile(axis, lanes).interchange("r", f"{axis}_o", f"{axis}_i", "c", other)
            axis = f"{axis}_i"
        schedule = schedule.unroll("i", "j") if self.stored else schedule
        return schedule.vectorize(axis, lanes).parallelize("r")

    def one_by_one(self) -> Schedule:
        """Scalars, where there is too little work on each pixel to repay moving it."""
        if self.scatters:
            schedule, shared = Schedule().group().interchange(*self.order("n", "c", "r")), ("n", "c")
        else:
            schedule, shared = Schedule().interchange(*self.order("c", "r")), ("c", "r")
        if self.stored and not self.ranks:
            schedule = schedule.unroll("i", "j")
        return schedule.parallelize(*shared)

    def to_winners(self) -> Schedule:
        """Each channel adds to a pixel of its own. A few take turns, so that no sum waits for the last."""
        schedule = Schedule().tile("c", self.line).group().interchange("n", "c_o", "r", "p", "q", "c_i")
        return schedule.prefetch("r").parallelize("n", "c_o")

    def bin_by_bin(self) -> Schedule:
        """Each bin has channels of its own, so pack those and visit every box."""
        width = self.channel_tile(1)
        width //= 2 if -self.channels % width >= width // 2 else 1  # the padding would be packed too
        schedule = Schedule().tile("c", width).group().interchange("n", "c_o", "p", "q", "r", "c_i")
        schedule = schedule.pack("maps", at="q").then(self.across_channels(width))
        return schedule.expand_copies(self.lanes).parallelize("n", "c_o", "p")
