"""JAX support. There is nothing to import from here: the ops in `roicomp` itself take JAX arrays."""
