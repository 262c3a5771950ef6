"""From a Python call to a graph, and from the graph to its results. Only a compile imports xDSL.

`tracing.py` records a graph, `primitives/` has the tensor ops that it can record, and `numpy/` spells those
as NumPy does. `functions.py` and `gradients.py` trace the user's functions, and `execution.py` runs a graph.
"""
