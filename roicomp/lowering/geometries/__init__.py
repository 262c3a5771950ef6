"""One file for each family of ops. Importing them registers their geometries."""

from roicomp.lowering.geometries import align, crop, pool, precise, rotated

__all__ = ["align", "crop", "pool", "precise", "rotated"]
