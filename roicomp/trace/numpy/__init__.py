"""The `Tracer` that stands for an array, and NumPy's functions on it, written with the primitives."""
