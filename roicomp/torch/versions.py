"""The releases of PyTorch that roicomp supports."""

import re

import torch

from roicomp.errors import Error

OLDEST = (2, 9)


class VersionError(Error, RuntimeError):
    """The installed PyTorch is too old."""


def require_supported_torch() -> None:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST:
        raise VersionError(
            f"roicomp needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, got {torch.__version__}; upgrade it, "
            "or pass NumPy arrays"
        )
