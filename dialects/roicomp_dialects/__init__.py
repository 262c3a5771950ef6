"""The `roi`, `taps` and `simd` dialects. They need xDSL alone, so other compilers can import them."""

import time

IMPORTED_AT = time.time_ns()
"""Tells a kernel cache whether the package's files have changed since."""
