"""One file for each family of ops. Importing them registers their geometries."""

from roicomp.lowering.geometries import align, attention, crop, grid, pool, precise, rotated

__all__ = ["align", "attention", "crop", "grid", "pool", "precise", "rotated"]
