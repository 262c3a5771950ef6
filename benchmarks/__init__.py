"""roicomp beside its peers. `python -m benchmarks --help` describes the method."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything here can import onnxruntime
