"""The limits of the box ops. This module imports no xDSL, so that a frontend can check them without it."""

MAX_BINS = 16384
MAX_SAMPLING_RATIO = 1024
MAX_LEVELS = 16
MAX_CANONICAL_LEVEL = 64
