"""The NumPy interpreter for `roi` IR: slow, plain, and the standard that compiled code is held to.

It shares no arithmetic with the compiler, so that the two cannot share a mistake.
"""

from roicomp.reference import images, points, pooling, sampling  # noqa: F401  (importing them registers their ops)
from roicomp.reference.interpreter import evaluate
from roicomp.reference.taps import Box, Taps, register

__all__ = ["Box", "Taps", "evaluate", "register"]
