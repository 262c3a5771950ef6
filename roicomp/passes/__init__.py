"""The scheduling passes. Each is an ordinary xDSL pass; schedules/registry.py lists them."""

from roicomp.passes.base import NestPass, TapsPass

__all__ = ["NestPass", "TapsPass"]
