"""Faster ONNX models for onnxruntime: `optimize` puts our kernels in a model, and in a library for it."""

from roicomp.onnx.models import optimize
from roicomp.onnx.report import Report

__all__ = ["Report", "optimize"]
