"""The plug-in through which stock `xdsl-opt` finds our dialects and passes.

Every xDSL tool in the environment loads this, so it names things without importing them.
"""

from functools import partial
from importlib import import_module
from typing import Any

from xdsl.universe import Universe

from roicomp.schedules.registry import our_passes

DIALECTS = ("roi", "taps", "simd")


def _dialect(name: str) -> Any:
    return getattr(import_module(f"roicomp_dialects.{name}"), name.upper())


UNIVERSE = Universe(
    all_dialects={name: partial(_dialect, name) for name in DIALECTS},
    all_passes=our_passes(),
)
