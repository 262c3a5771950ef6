"""The plug-in through which stock `xdsl-opt` finds our dialects and passes.

Every xDSL tool in the environment loads this, so it names things without importing them.
"""

from functools import partial
from importlib import import_module
from typing import Any

from xdsl.universe import Universe

DIALECTS = ("roi", "taps", "simd")
PASSES = (
    "roi-to-taps",
    "roi-fuse",
    "roi-inline",
    "roi-collapse",
    "roi-widen-sums",
    "roi-to-loops",
    "roi-join",
    "roi-tile",
    "roi-interchange",
    "roi-sort",
    "roi-group",
    "roi-place-plan",
    "roi-pack",
    "roi-separate",
    "roi-unroll",
    "roi-vectorize",
    "roi-prefetch",
    "roi-expand-copies",
    "roi-stream",
    "roi-parallelize",
    "roi-blank-bad-boxes",
    "roi-own-output",
    "roi-stage-plan",
    "roi-gpu-map",
    "roi-drop-checks",
    "roi-to-gpu-loops",
)


def _dialect(name: str) -> Any:
    return getattr(import_module(f"roicomp_dialects.{name}"), name.upper())


def _pass(name: str) -> Any:
    return import_module("roicomp.schedules.registry").PASSES[name]


UNIVERSE = Universe(
    all_dialects={name: partial(_dialect, name) for name in DIALECTS},
    all_passes={name: partial(_pass, name) for name in PASSES},
)
