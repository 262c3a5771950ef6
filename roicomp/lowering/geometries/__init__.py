"""One file for each family of ops. Importing them registers their geometries."""

from roicomp.lowering.geometries import (
    align,
    attention,
    crop,
    grid,
    paste,
    pool,
    precise,
    resize,
    rotated,
    warp,
)

__all__ = ["align", "attention", "crop", "grid", "paste", "pool", "precise", "resize", "rotated", "warp"]
