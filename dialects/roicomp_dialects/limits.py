"""The limits of ops and graphs. This module imports no xDSL, so that a frontend can check them without it."""

MAX_COORDINATE = 2**22
"""In pixels. Beyond it, float32 cannot hold a position to half a pixel."""
MAX_BINS = 16384
MAX_SAMPLING_RATIO = 1024
MAX_LEVELS = 16
MAX_POINTS = 64
"""The points of one attention head on one level."""
MAX_CANONICAL_LEVEL = 64
MAX_RANK = 8
MAX_STEP = 2**31 - 1
"""The step of a slice."""

MAX_TRACED_OPS = 4096
MAX_PROGRAM_OPS = 8 * MAX_TRACED_OPS
"""`roi` IR may have more ops, since it also holds gradients and arithmetic on sizes."""

BYTES_PER_THREAD = 2**21
"""A nest's threads may together keep one copy of its maps, and this much each."""
PADDING_BYTES = 4 * 1280 * 720
"""How far padded channels may take a tile beyond the size of its maps: a fourth channel at 720p."""
