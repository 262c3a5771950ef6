"""The scheduling passes. Each is an ordinary xDSL pass, and schedules/registry.py lists them all."""

from roicomp.passes.base import NestPass, TapsPass

__all__ = ["NestPass", "TapsPass"]
